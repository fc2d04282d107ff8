"""Cut a module in two: a frozen front that makes features, and the rest.

One run is recorded as a list of steps. A submodule that is all frozen or all trainable is a single
step, whatever it does inside, so only the code that joins such parts has to be the same each time.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from ppmodels.modules.outputs import main_output

_FEWER, _MORE = 2, 3  # rows in the two recordings, which show what depends on their number
_X = 0  # the slot of the input
_READS_NO_VALUES = {"__get__", "__len__", "__hash__", "size", "dim", "ndimension", "numel"}
_READS_NO_VALUES |= {"is_floating_point", "is_complex", "is_contiguous", "stride"}


class Unsplittable(Exception):
    """The code between the submodules is not the same for all rows."""


@dataclass(frozen=True)
class _Slot:
    """Stands for a tensor: a parameter by its name, or else a result by its number."""

    key: int | str


@dataclass(frozen=True)
class _Length:
    """A whole number that grows with the rows."""

    each: int
    more: int


class _Step(NamedTuple):
    function: Callable[..., Any]
    arguments: Any  # (args, kwargs), with slots in place of tensors
    reads: list[int | str]
    writes: list[int]


class _Feature(NamedTuple):
    """A result of the front that the rest reads."""

    slot: int
    axis: int  # that of the rows
    shape: tuple[int, ...]  # for one row, with that axis moved to the front
    dtype: torch.dtype


class Split:
    def __init__(
        self, module: nn.Module, trainable: Mapping[str, Tensor], ones: Callable[[int], Tensor]
    ) -> None:
        """`ones(rows)` is an input. `trainable` holds the tensors that are now in the module."""
        fewer, more = (_Recorder(module, trainable, ones(rows)) for rows in (_FEWER, _MORE))
        steps = _merged(fewer.steps, more.steps)
        self._output = fewer.output
        frozen = fewer.from_x - fewer.from_theta
        self._rest = _needed(steps, {self._output}, given=frozen)
        read = {slot for step in self._rest for slot in step.reads if isinstance(slot, int)}
        self._features = [
            _feature(slot, fewer.values[slot], more.values[slot]) for slot in sorted(read & frozen)
        ]
        self._front = _needed(steps, read & frozen, given={_X})
        if not self._front:
            raise Unsplittable

    def front(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        """(rows, features)"""
        values = _run(self._front, {_X: x}, len(x))
        parts = [values[each.slot].movedim(each.axis, 0) for each in self._features]
        return torch.cat([part.reshape(len(x), -1).to(dtype) for part in parts], 1)

    def rest(self, parameters: Mapping[str, Tensor], features: Tensor) -> Tensor:
        values: dict[int | str, Tensor] = {**parameters}  # type: ignore[dict-item]
        parts = features.split([math.prod(each.shape) for each in self._features], 1)
        for each, part in zip(self._features, parts, strict=True):
            part = part.reshape(-1, *each.shape[1:]).movedim(0, each.axis)
            part = part.clone(memory_format=torch.contiguous_format)  # a step may write into it
            values[each.slot] = part if each.dtype.is_floating_point else part.to(each.dtype)
        return _run(self._rest, values, len(features))[self._output]


class _Recorder(TorchFunctionMode):
    """The steps of one run. A tensor that a step overwrites gets a new slot."""

    def __init__(self, module: nn.Module, trainable: Mapping[str, Tensor], x: Tensor) -> None:
        super().__init__()
        self.steps: list[_Step] = []
        self.values = [x]  # they are kept alive, so that no id is used twice
        self.from_x: set[int | str] = {_X}
        self.from_theta: set[int | str] = {*trainable}
        self._trainable = {id(value) for value in trainable.values()}
        self._slots: dict[int, int | str] = {id(v): name for name, v in trainable.items()}
        self._slots[id(x)] = _X
        self._entered: list[Any] = []
        with ExitStack() as stack:
            for part in filter(self._is_one_step, [*module.modules()][1:]):
                before = part.register_forward_pre_hook(self._enter, prepend=True, with_kwargs=True)
                stack.enter_context(before)
                stack.enter_context(part.register_forward_hook(self._leave))
            with self:
                output = main_output(module(x))
        if id(output) not in self._slots:
            raise Unsplittable
        self.output = self._slots[id(output)]

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        written = [] if self._entered else _written(func, args, result)
        if written or not (self._entered or getattr(func, "__name__", "") in _READS_NO_VALUES):
            self._record(func, self._with_slots(args, kwargs or {}), written)
        return result

    def _is_one_step(self, part: nn.Module) -> bool:
        is_layer = isinstance(part, nn.MultiheadAttention) or not [*part.children()]
        return is_layer or len({id(value) in self._trainable for value in part.parameters()}) < 2

    def _enter(self, part: nn.Module, args: Any, kwargs: Any) -> None:
        self._entered.append(None if self._entered else self._with_slots(args, kwargs))

    def _leave(self, part: nn.Module, args: Any, result: Any) -> None:
        if (arguments := self._entered.pop()) is not None:
            is_trainable = any(id(value) in self._trainable for value in part.parameters())
            self._record(part, arguments, _written(part, args, result), is_trainable)

    def _with_slots(self, *arguments: Any) -> Any:
        def slot(leaf: Any) -> Any:
            return _Slot(self._slots[id(leaf)]) if id(leaf) in self._slots else leaf

        return _mapped(slot, arguments)

    def _record(
        self, function: Any, arguments: Any, results: list[Tensor], is_trainable: bool = False
    ) -> None:
        reads = [leaf.key for leaf in _leaves(arguments) if isinstance(leaf, _Slot)]
        if reads and not results:  # a value has left torch, perhaps for an `if`
            raise Unsplittable
        writes = list(range(len(self.values), len(self.values) + len(results)))
        self.values += results
        self._slots |= dict(zip(map(id, results), writes, strict=True))
        if self.from_x.intersection(reads):
            self.from_x.update(writes)
        if is_trainable or self.from_theta.intersection(reads):
            self.from_theta.update(writes)
        self.steps.append(_Step(function, arguments, reads, writes))


def _written(function: Any, args: Sequence[Any], result: Any) -> list[Tensor]:
    if function is Tensor.__setitem__:
        return [args[0]]
    return [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]


def _needed(steps: list[_Step], wanted: set[Any], given: Collection[int | str]) -> list[_Step]:
    """The steps that lead from the `given` slots to the `wanted` ones."""
    kept, wanted = [], wanted - set(given)
    for step in reversed(steps):
        if wanted.intersection(step.writes):
            kept.append(step)
            wanted |= {slot for slot in step.reads if slot not in given}
    return kept[::-1]


def _run(steps: list[_Step], values: dict[Any, Tensor], rows: int) -> dict[Any, Tensor]:
    def value(leaf: Any) -> Any:
        if isinstance(leaf, _Length):
            return leaf.each * rows + leaf.more
        return values[leaf.key] if isinstance(leaf, _Slot) else leaf

    for step in steps:
        args, kwargs = _mapped(value, step.arguments)
        results = _written(step.function, args, step.function(*args, **kwargs))
        values |= dict(zip(step.writes, results, strict=True))
    return values


def _feature(slot: int, fewer: Tensor, more: Tensor) -> _Feature:
    axes = [axis for axis in range(fewer.ndim) if fewer.shape[axis] != more.shape[axis]]
    if len(axes) != 1 or fewer.is_complex():
        raise Unsplittable
    length, *rest = fewer.movedim(axes[0], 0).shape
    return _Feature(slot, axes[0], (length // _FEWER, *rest), fewer.dtype)


def _merged(fewer: Any, more: Any) -> Any:
    """What two recordings share, with a `_Length` for each whole number in which they differ."""
    first, second = _leaves(fewer), _leaves(more)
    if len(first) != len(second):
        raise Unsplittable
    others = iter(second)

    def merge(one: Any) -> Any:
        other = next(others)
        if type(one) is int and type(other) is int and one != other:
            return _Length(other - one, one - _FEWER * (other - one))
        if one is other or (not isinstance(one, Tensor) and (one == other) is True):
            return one
        raise Unsplittable

    return _mapped(merge, fewer)


def _mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """Like torch's `tree_map`, but it also looks inside slices and sizes."""
    if isinstance(value, slice):
        return slice(*_mapped(function, (value.start, value.stop, value.step)))
    if isinstance(value, dict):
        return {key: _mapped(function, item) for key, item in value.items()}
    if not isinstance(value, tuple | list):
        return function(value)
    items = [_mapped(function, item) for item in value]
    if hasattr(value, "_make"):
        return value._make(items)
    return items if isinstance(value, list) else tuple(items)


def _leaves(value: Any) -> list[Any]:
    found: list[Any] = []
    _mapped(found.append, value)
    return found
