"""ATen's reads and writes at tensors of indices, in terms of the graph's."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...errors import NotLowerable, NotTraceable
from ..ir.graph import Array, Operand, broadcast, data, literal, spread, where
from ..ir.indexing import Shape, identity, row_major
from ..ir.structure import (
    concatenate,
    embed,
    largest,
    merge_leading,
    positions,
    scatter,
    split_leading,
    take,
)
from .declaration import Operation
from .pointwise import maximum
from .reductions import product, smallest

_COMBINED = {"amax": (largest, -math.inf), "amin": (smallest, math.inf), "prod": (product, 1)}


def _aligned(x: Array, dim: int, index: Array) -> Array:
    """x as `take` wants it for `gather`: the indexed axis first, then the index's shape."""
    axes = [None if k == dim else k for k in range(x.ndim)]
    return x.arrange([dim, *axes], (x.shape[dim], *index.shape))


def _gather(x: Array, dim: int, index: Array, *, sparse_grad: bool = False) -> Array:
    return take(_aligned(x, dim % x.ndim, index), index) if x.ndim else x


def looked_up(table: Array, index: Array) -> Array:
    """The rows of a matrix, at indices of any shape."""
    shape = (*index.shape, table.shape[1])
    source = table.arrange([0, *[None] * index.ndim, 1], (table.shape[0], *shape))
    return take(source, index.unsqueeze(-1).expand(shape))


def _scatter_sums(shape: Shape, dim: int, index: Array, values: Operand, like: Array) -> Array:
    if isinstance(values, Array):
        values = values.arrange(range(values.ndim), index.shape)
    else:
        values = literal(values, like.dtype)
    sums = scatter(values, index, shape[dim], [dim]).select(dim + 1, 0).move(0, dim)
    return sums if sums.shape == shape else embed(shape, [(identity(sums.shape), sums)], sums.dtype)


def _scatter_add(x: Array, dim: int, index: Array, src: Array) -> Array:
    return x + _scatter_sums(x.shape, dim % x.ndim, index, src, x)


def _scatter(x: Array, dim: int, index: Array, src: Operand) -> Array:
    hits = _scatter_sums(x.shape, dim % x.ndim, index, 1, index)
    if not isinstance(src, Array):
        return where(hits > 0, src, x)
    _refuse_repeats(index, dim)
    return where(hits > 0, _scatter_sums(x.shape, dim % x.ndim, index, src, x), x)


def _scatter_reduce(
    x: Array, dim: int, index: Array, src: Array, reduce: str, *, include_self: bool = True
) -> Array:
    dim %= x.ndim
    hits = _scatter_sums(x.shape, dim, index, 1, index)
    if reduce in ("sum", "mean"):
        sums = _scatter_sums(x.shape, dim, index, src, x) + (x if include_self else 0)
        result = sums if reduce == "sum" else sums / maximum(hits + include_self, 1)
        return where(hits > 0, result, x)
    # Each value gets a slot of its own in its group's row, and the rows are reduced.
    ranks = _ranks(index, dim)
    width = int(ranks.numpy().max()) + 1
    shape = (*x.shape[:dim], x.shape[dim] * width, *x.shape[dim + 1 :])
    slots = index * width + ranks
    combine, neutral = _COMBINED[reduce]
    is_filled = _scatter_sums(shape, dim, slots, 1, index) > 0
    rows = where(is_filled, _scatter_sums(shape, dim, slots, src, x), neutral).move(dim, 0)
    rows = rows.view(split_leading(rows.shape, (x.shape[dim], width)))
    if include_self:
        rows = concatenate([rows, x.move(dim, 0).unsqueeze(1)], 1)
    return where(hits > 0, combine(rows, [1]).select(1, 0).move(0, dim), x)


def _ranks(index: Array, dim: int) -> Array:
    """Small numbers that differ wherever two indices along an axis may be equal."""
    order = positions(index.shape[dim], index.ndim - dim - 1)
    if not index.is_constant:
        return order
    by_value = np.argsort(index.numpy(), dim)
    is_first = np.diff(np.take_along_axis(index.numpy(), by_value, dim), 1, dim, -1) != 0
    ranks = order.numpy() - np.maximum.accumulate(is_first * order.numpy(), dim)
    return data(np.take_along_axis(ranks, np.argsort(by_value, dim), dim), "float64")


def _index_reduce(
    x: Array, dim: int, index: Array, source: Array, reduce: str, *, include_self: bool = True
) -> Array:
    index = spread(index, [dim % x.ndim], source.shape)
    return _scatter_reduce(x, dim, index, source, reduce, include_self=include_self)


def _refuse_repeats(index: Array, axis: int) -> None:
    if index.shape[axis] > 1 and not (
        index.is_constant and np.diff(np.sort(index.numpy(), axis), axis=axis).all()
    ):
        raise NotLowerable("indices that may repeat")


class _Advanced:
    """NumPy's advanced indexing, as one index into the indexed axes merged."""

    def __init__(self, x: Array, indices: Sequence[Array | None]) -> None:
        chosen: list[Array | None] = []
        for index in indices:
            if index is None or index.dtype != "bool":
                chosen.append(index)
            elif index.is_constant:
                chosen.extend(data(found, "float64") for found in np.nonzero(index.numpy()))
            else:
                raise NotTraceable("it selects elements by a mask that depends on a latent value")
        self.axes = [k for k, index in enumerate(chosen) if index is not None]
        self.others = [k for k in range(x.ndim) if k not in self.axes]
        self.extents = tuple(x.shape[k] for k in self.axes)
        self.index = literal(0, "float64")
        parts = broadcast(*(index for index in chosen if index is not None))
        for part, extent, stride in zip(parts, self.extents, row_major(self.extents), strict=True):
            self.index = where(part < 0, part + extent, part) * stride + self.index
        rank = self.rank = self.index.ndim
        rest = tuple(x.shape[k] for k in self.others)
        self.shape = (*self.index.shape, *rest)
        self.spread = self.index.arrange([*range(rank), *[None] * len(rest)], self.shape)
        first = self.axes[0] if self.axes[-1] - self.axes[0] < len(self.axes) else 0
        self.order = [
            *range(rank, rank + first),
            *range(rank),
            *range(rank + first, len(self.shape)),
        ]

    def read(self, x: Array) -> Array:
        source = merge_leading(x.arrange(self.axes + self.others), len(self.axes))
        axes = [0, *[None] * self.rank, *range(1, source.ndim)]
        taken = take(source.arrange(axes, (source.shape[0], *self.shape)), self.spread)
        return taken.arrange(self.order)

    def sums(self, values: Array) -> Array:
        values = values.expand(tuple(self.shape[k] for k in self.order))
        values = values.arrange(np.argsort(self.order).tolist())
        sums = scatter(values, self.spread, math.prod(self.extents), range(self.rank))
        sums = sums.arrange([0, *range(1 + self.rank, sums.ndim)])
        sums = sums.view(split_leading(sums.shape, self.extents))
        return sums.arrange(np.argsort(self.axes + self.others).tolist())


def _index(x: Array, indices: Sequence[Array | None]) -> Array:
    return _Advanced(x, indices).read(x)


def _index_put(x: Array, indices: Sequence[Any], values: Array, accumulate: bool = False) -> Array:
    (first, mask), *others = [(k, index) for k, index in enumerate(indices) if index is not None]
    is_one_value = math.prod(values.shape) == 1
    if not others and mask.dtype == "bool" and is_one_value:
        mask = mask.arrange([*range(mask.ndim), *[None] * (x.ndim - first - mask.ndim)])
        return where(mask, x + values.squeeze() if accumulate else values.squeeze(), x)
    places = _Advanced(x, indices)
    if accumulate:
        return x + places.sums(values)
    is_hit = places.sums(literal(1, "float64")) > 0
    if is_one_value:
        return where(is_hit, values.squeeze(), x)
    if places.index.is_constant:
        _refuse_repeats(data(places.index.numpy().reshape(-1), "float64"), 0)
    elif math.prod(places.index.shape) > 1:
        raise NotLowerable("indices that may repeat")
    return where(is_hit, places.sums(values), x)


def _along(x: Array, dim: int, index: Array) -> list[Array | None]:
    return [*[None] * (dim % x.ndim), index if index.ndim else index.unsqueeze(0)]


def _index_add(x: Array, dim: int, index: Array, source: Array, *, alpha: float = 1) -> Array:
    return _index_put(x, _along(x, dim, index), source * alpha, accumulate=True)


def _index_fill(x: Array, dim: int, index: Array, value: Operand) -> Array:
    value = value if isinstance(value, Array) else literal(value, x.dtype)
    return _index_put(x, _along(x, dim, index), value)


def within(index: Array, least: int, length: int) -> list[Array]:
    return [] if index.is_checked(least, length) else [(index >= least) & (index < length)]


def _on_axis(x: Array, dim: int, index: Array, *rest: Any, **options: Any) -> list[Array]:
    return within(index, 0, x.shape[dim] if x.ndim else 1)


def _from_either_end(x: Array, indices: Sequence[Array | None], *rest: Any) -> list[Array]:
    valid, axis = [], 0
    for index in indices:
        is_mask = index is not None and index.dtype == "bool"
        if index is not None and not is_mask:
            valid += within(index, -x.shape[axis], x.shape[axis])
        axis += index.ndim if index is not None and is_mask else 1
    return valid


def _index_select(x: Array, dim: int, index: Array) -> Array:
    return _index(x, _along(x, dim, index))


def _index_copy(x: Array, dim: int, index: Array, source: Array) -> Array:
    return _index_put(x, _along(x, dim, index), source)


def _masked_select(x: Array, mask: Array) -> Array:
    x, mask = broadcast(x, mask)
    return _index(x, [mask])


INDEXING = {
    "gather": Operation(_gather, in_range=_on_axis),
    "scatter": Operation(_scatter, in_range=_on_axis),
    "scatter_add": Operation(_scatter_add, in_range=_on_axis),
    "scatter_reduce": Operation(_scatter_reduce, in_range=_on_axis),
    "index_reduce": Operation(_index_reduce, in_range=_on_axis),
    "index": Operation(_index, in_range=_from_either_end),
    "index_put": Operation(_index_put, in_range=_from_either_end),
    "index_select": Operation(_index_select, in_range=_on_axis),
    "index_add": Operation(_index_add, in_range=_on_axis),
    "index_copy": Operation(_index_copy, in_range=_on_axis),
    "index_fill": Operation(
        _index_fill, in_range=lambda x, dim, index, _: _from_either_end(x, _along(x, dim, index))
    ),
    "masked_select": Operation(_masked_select, in_range=lambda x, mask: []),
}
