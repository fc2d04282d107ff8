"""The questions that Python asks about traced values in one run, and the answers that it gets."""

import inspect
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

from torch import Tensor

from ...errors import NotTraceable
from ...model.callers import Call, model_calls, model_may_catch
from ..ir.graph import Array

_MOST_DECISIONS = 5000


class Decision(NamedTuple):
    condition: Array
    answer: bool
    place: tuple[Call, ...]  # the stack of calls that asked
    asker: Call | None  # the model's innermost, unless the model may catch an error there
    is_in_scan: bool

    @property
    def holds(self) -> Array:
        return self.condition if self.answer else ~self.condition


class Decisions:
    """The first answers are forced. The others are those that are true of the example."""

    def __init__(self, forced: Sequence[bool]) -> None:
        self.made: list[Decision] = []
        self._forced, self._known = forced, dict[Array, Decision]()

    def decide(self, condition: Array, at_example: bool, is_in_scan: bool) -> Decision:
        if condition not in self._known:
            if (count := len(self.made)) == _MOST_DECISIONS:
                raise NotTraceable("Python branches on latent values too often")
            answer = self._forced[count] if count < len(self._forced) else at_example
            asker = None if model_may_catch() else next(model_calls(), None)
            self.made.append(Decision(condition, answer, _stack(), asker, is_in_scan))
            self._known[condition] = self.made[-1]
        return self._known[condition]


def _stack() -> tuple[Call, ...]:
    """The calls in progress, as far out as the search for paths."""
    frame, calls = inspect.currentframe(), []
    while frame is not None and frame.f_globals.get("__name__") != f"{__package__}.paths":
        calls.append((frame.f_code, frame.f_lasti))
        frame = frame.f_back
    return tuple(calls)


def _compared(comparison: Callable[[Any, Any], Tensor]) -> Any:
    return lambda a, b: bool(comparison(a.tensor, b.tensor if isinstance(b, Item) else b))


class Item:
    """What `item()` gives for a traced value. Python may compare it and print it, but no more."""

    def __init__(self, tensor: Tensor, refuse: Callable[[str], NoReturn]) -> None:
        self.tensor, self._refuse = tensor, refuse

    __lt__, __le__, __gt__, __ge__, __eq__, __ne__ = map(
        _compared, (operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne)
    )

    def __bool__(self) -> bool:
        return bool(self.tensor)

    def __abs__(self) -> "Item":
        return Item(self.tensor.abs(), self._refuse)

    def __format__(self, style: str) -> str:
        return format(self.tensor, style)

    def __repr__(self) -> str:
        return format(self)

    def refuse(self, *args: Any) -> NoReturn:
        self._refuse("Python calls item on a value that depends on a latent")

    @classmethod
    def __torch_function__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotTraceable("Python calls item on a value that depends on a latent")


_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
for _name in ("float", "int", "index", "hash", "round", "neg", "array", "getattr", *_ARITHMETIC):
    setattr(Item, f"__{_name}__", Item.refuse)
for _name in _ARITHMETIC:
    setattr(Item, f"__r{_name}__", Item.refuse)
