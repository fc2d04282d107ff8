"""Run a function of one draw over many draws, in bounded memory."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map, tree_unflatten

from ..errors import FallbackWarning, NotTraceable, warn
from .branches import by_paths
from .chunks import at_once
from .counting import TensorCount
from .isolation import isolated
from .tape import record

Flat = Callable[..., Any]  # of tensors alone

_warn_of_slow_rules = torch._C._functorch._set_vmap_fallback_warning_enabled  # type: ignore[attr-defined]


@contextmanager
def slow_rules_allowed() -> Iterator[None]:
    """Where `vmap` has no rule it loops, and would ask the user to write to torch's authors."""
    _warn_of_slow_rules(False)
    try:
        yield
    finally:
        _warn_of_slow_rules(True)


def map_rows(
    function: Callable[[Tensor], dict[str, Tensor]], rows: Tensor, seed: int = 0
) -> dict[str, Tensor]:
    """Stack `function(row)` over the rows. Each row gets random numbers of its own."""
    with isolated(seed=seed), torch.no_grad():
        with TensorCount() as counted:
            function(rows[0])
        return vectorised(function, rows, together=at_once(counted.largest))


def pruned(function: Flat, *examples: Tensor) -> Flat:
    """The function without the work that its results do not need, such as a likelihood's."""
    try:
        with isolated(seed=0), torch.no_grad():
            replay = _taped(function, examples)
            _by_vmap(replay, [x[None] for x in examples], 1)
    except (NotTraceable, RuntimeError):  # it branches on values, or only the original vectorises
        return function
    return replay


def vectorised(function: Callable[..., Any], *batched: Any, together: int | None = None) -> Any:
    """Map over the first axis of tensors, or of dicts and tuples of them, and stack the results.

    `vmap` refuses old-style autograd functions and writes into plain tensors, but takes a tape of
    them. A function that branches is run down each path. What remains is left to a loop.
    """
    leaves, layout = tree_flatten(batched)

    def flat(*one: Tensor) -> Any:
        return function(*tree_unflatten(one, layout))

    for is_taped, branches in (False, False), (True, False), (False, True):
        try:
            prepared = _taped(flat, [x[0] for x in leaves]) if is_taped else flat
            return _by_vmap(prepared, leaves, together or len(leaves[0]), branches)
        except Exception as error:  # a fault of the function's own recurs in the loop
            reason = str(error)
    first, *others = zip(*leaves, strict=True)
    results = [flat(*first)]
    if others:
        warn(f"The model cannot be vectorised, so a slow loop runs it: {reason}.", FallbackWarning)
    results += [flat(*one) for one in others]
    return tree_map(lambda *parts: torch.stack(parts), *_regular(results))


def from_tape(function: Callable[..., Any], *batched: Any, together: int) -> Any:
    """`vectorised`, by a tape alone: the function itself runs once, on ordinary tensors.

    Raises NotTraceable if Python reads a value that differs between the rows.
    """
    leaves, layout = tree_flatten(batched)
    taped = _taped(lambda *one: function(*tree_unflatten(one, layout)), [x[0] for x in leaves])
    return _by_vmap(taped, leaves, together, False)


def _by_vmap(
    function: Flat, leaves: Sequence[Tensor], together: int, branches: bool = False
) -> Any:
    batched = by_paths(function) if branches else torch.vmap(function, randomness="different")
    count = len(leaves[0])
    with slow_rules_allowed():
        first = batched(*(x[:together] for x in leaves))
        if together >= count:
            return tree_map(lambda x: x.clone(memory_format=torch.contiguous_format), first)
        results, layout = tree_flatten(first)
        results = [x.new_empty((count, *x.shape[1:])) for x in results]
        for start in range(0, count, together):
            part = slice(start, start + together)
            found = batched(*(x[part] for x in leaves)) if start else first
            for whole, x in zip(results, tree_flatten(found)[0], strict=True):
                whole[part] = x
    return tree_unflatten(results, layout)


def _taped(function: Flat, example: Sequence[Tensor]) -> Flat:
    layouts = []

    def outputs(*one: Tensor) -> list[Tensor]:
        leaves, layout = tree_flatten(function(*one))
        layouts.append(layout)
        return leaves

    replay = record(outputs, *example)
    return lambda *one: tree_unflatten(replay(*one), layouts[0])


def _regular(results: list[Any]) -> list[Any]:
    """Without the sites that a Python branch gives to some draws only."""
    if not isinstance(results[0], dict):
        return results
    shapes = [{(name, x.shape) for name, x in result.items()} for result in results]
    irregular = {name for name, _ in set.union(*shapes) - set.intersection(*shapes)}
    if irregular:
        warn(
            f"The sites {sorted(irregular)} are left out, since they appear in only some draws, "
            "or change shape."
        )
    names = [name for name in results[0] if name not in irregular]
    return [{name: result[name] for name in names} for result in results]
