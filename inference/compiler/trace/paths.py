"""Trace a function that branches in Python, by running it once down each of its branches.

Where the model itself raises an error, as a failed `assert` does, the density is zero.
"""

import dis
import math
import warnings
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import reduce
from operator import and_
from typing import Any, NamedTuple

from torch import Tensor

from ...errors import NotTraceable
from ...model.cholesky import cholesky
from ...model.isolation import isolated
from ...model.rejections import is_rejection, origin
from ..ir.graph import Array, by_path, literal, placeholder
from .backward import users_backward
from .decisions import Decision, Decisions
from .memory import graph_dtype
from .tracer import MAX_OPERATIONS, tracing

MAX_PATHS = 32  # that return a value; each is compiled
_MOST_WORK = 5 * MAX_OPERATIONS  # in all the runs together

Function = Callable[[Tensor], Tensor]


class _Run(NamedTuple):
    decisions: list[Decision]
    outcome: Array | Exception
    operations: int


def trace_paths(function: Function, example: Tensor) -> tuple[Array, Array]:
    """The graph of a log density, and the placeholder that stands for its argument."""
    variable = placeholder(tuple(example.shape), graph_dtype(example.dtype))
    paths: list[tuple[Array, Array]] = []
    rejections: list[Exception] = []
    plain_checks: set[Any] = set()
    waiting: deque[list[Decision]] = deque([[]])
    in_scans: dict[Any, bool] = {}  # where a step of a scan may check, but not choose
    work = 0
    while waiting:
        forced = waiting.popleft()
        if forced and (forced[-1].place, forced[-1].answer) in plain_checks:
            continue
        made, outcome, operations = _run(function, example, variable, forced)
        for k in range(len(forced), len(made)):
            waiting.append([*made[:k], made[k]._replace(answer=not made[k].answer)])
        if isinstance(outcome, Exception):
            rejections.append(outcome)
            if made and _raises_at_once(made, outcome):
                plain_checks.add((made[-1].place, made[-1].answer))
        else:
            answers = ((step.place, step.answer) for step in made if step.is_in_scan)
            if any(in_scans.setdefault(place, answer) != answer for place, answer in answers):
                raise NotTraceable("Python branches on a value inside the step of a scan")
            held = (step.holds for step in made if not step.is_in_scan)
            paths.append((reduce(and_, held, literal(1, "bool")), outcome))
        work += operations
        if len(paths) > MAX_PATHS or (waiting and work > _MOST_WORK):
            raise NotTraceable("Python branches on latent values in too many ways")
    if not paths:
        raise rejections[0]
    return by_path(paths), variable


def _run(function: Function, example: Tensor, variable: Array, forced: Sequence[Decision]) -> _Run:
    def attempt(skips_long: bool) -> _Run:
        decisions = Decisions([step.answer for step in forced])
        with ExitStack() as stack:
            stack.enter_context(isolated())
            if forced:  # its warnings would be about values that no chain has
                stack.enter_context(warnings.catch_warnings(action="ignore"))
            stack.enter_context(users_backward())
            tracer = stack.enter_context(tracing(skips_long=skips_long, decisions=decisions))
            try:
                z = tracer.stand_in(example, variable)
                outcome: Array | Exception = tracer.result(function(z), -math.inf)
            except Exception as error:
                if not (tracer.refusal or _is_ruled_out(decisions.made, error)):
                    raise
                outcome = error
        if tracer.refusal:  # even if the model has caught it
            raise tracer.refusal
        return _Run(decisions.made, outcome, tracer.operations)

    try:
        with suppress(RuntimeError, IndexError):  # a later operation may refuse the zeros
            return attempt(skips_long=True)
        return attempt(skips_long=False)
    except Exception as error:
        if not forced or isinstance(error, NotTraceable):
            raise
        raise NotTraceable(
            f"Python branches on a latent value, and one branch fails: {error}"
        ) from None


def _is_ruled_out(made: Sequence[Decision], error: Exception) -> bool:
    """A model whose every retry of a factorisation has failed may stop with any error."""
    if not made:
        return False
    is_factor = any(code is cholesky.__code__ for code, _ in made[-1].place)
    return is_rejection(error) or (is_factor and made[-1].answer)


def _raises_at_once(made: Sequence[Decision], error: Exception) -> bool:
    """Whether the code goes straight from the last answer to the `raise`, and so always will."""
    *earlier, last = made
    end = origin(error)
    if last.asker is None or last.asker[0] is not end.tb_frame.f_code:
        return False
    if any((step.place, step.answer) == (last.place, last.answer) for step in earlier):
        return False  # as in `assert any(...)`
    code, at = last.asker
    between = [step for step in dis.get_instructions(code) if at <= step.offset < end.tb_lasti]
    jumps = [k for k, step in enumerate(between) if step.opcode in dis.hasjrel]
    return len(jumps) == 1 and all(
        step.offset == at or step.opname in ("TO_BOOL", "EXTENDED_ARG")
        for step in between[: jumps[0]]
    )
