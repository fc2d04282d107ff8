"""Rows that hold the same data have the same value, so a sum need visit only one of each."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..graph import POINTWISE, Array, Node, data, make, spread

LEAST_ROWS = 256  # fewer would save less than the search for a shorter form costs
_SAMPLE = 4096  # rows that show whether it is worth sorting them all
_DEEPEST = 150
_FOLLOWED = (POINTWISE - {"with_backward", "free_sign"}) | {"take", "sum", "max", "dot"}

Along = tuple[Array, int]  # an array, and its axis of rows


class Groups(NamedTuple):
    first: np.ndarray  # the first row of each group
    of_row: np.ndarray

    def sums(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self.of_row, values, len(self.first))


def _own_axis(x: Array, axis: int) -> int | None:
    """The axis of the node that an axis of the view runs over."""
    found = (k for k, n in enumerate(x.node.shape) if x.indexing.axis_over(k, n) == axis)
    return next(found, None)


def _operands(node: Node, axis: int) -> list[Along]:
    """What a node reads, stated slopes included."""
    if node.op == "take":
        return [(node.args[0], axis), (node.args[1], axis + 1)]
    if node.op in ("sum", "max"):
        axis = [k for k in range(node.args[0].ndim) if k not in node.detail][axis]
    slopes = [x for pair in node.detail for x in pair] if node.op == "with_slopes" else []
    return [(x, axis) for x in (*node.args, *slopes)]


def _compact(x: Array, axis: int) -> tuple[np.ndarray, list[int]]:
    """A constant's values with the rows first, less the axes along which it repeats."""
    axes = [axis, *(k for k in range(x.ndim) if k != axis and x.varies_along(k))]
    return x.arrange(axes).numpy(), axes


class Rows:
    """Finds which rows of a vector must be equal, and builds it anew on one row of each group."""

    def __init__(self) -> None:
        self._data: dict[tuple[Node, int], frozenset[Along] | None] = {}
        self._groups: dict[frozenset[Along], Groups | None] = {}
        self._built: dict[tuple[Node, int, int], Array] = {}

    def groups(self, vectors: Sequence[Array]) -> Groups | None:
        """None unless the vectors have far fewer distinct rows than rows."""
        if any(x.ndim != 1 or x.shape[0] < LEAST_ROWS for x in vectors):
            return None
        columns = self._union([(x, 0) for x in vectors], 0)
        if not columns:
            return None
        if columns not in self._groups:
            self._groups[columns] = _grouped([_compact(*column)[0] for column in columns])
        return self._groups[columns]

    def _union(self, arrays: Sequence[Along], depth: int) -> frozenset[Along] | None:
        """The data through which rows differ, or None if they may differ in some other way."""
        found: frozenset[Along] = frozenset()
        for x, axis in arrays:
            if not x.varies_along(axis):
                continue
            if x.is_constant:
                found |= {(x, axis)}
                continue
            own = _own_axis(x, axis)
            if own is None or x.node.op not in _FOLLOWED or depth > _DEEPEST:
                return None
            if (x.node, own) not in self._data:
                self._data[x.node, own] = self._union(_operands(x.node, own), depth + 1)
            if (columns := self._data[x.node, own]) is None:
                return None
            found |= columns
        return found

    def on_first(self, x: Array, groups: Groups, axis: int = 0) -> Array:
        shape = (*x.shape[:axis], len(groups.first), *x.shape[axis + 1 :])
        if not x.varies_along(axis):
            return x.arrange(range(x.ndim), shape)
        if x.is_constant:
            values, axes = _compact(x, axis)
            return spread(data(values[groups.first], x.dtype), axes, shape)
        own = _own_axis(x, axis)
        assert own is not None
        key = x.node, own, id(groups)
        if key not in self._built:
            self._built[key] = self._node_on_first(x.node, groups, own)
        return self._built[key].view(x.indexing._replace(shape=shape))

    def _node_on_first(self, node: Node, groups: Groups, axis: int) -> Array:
        operands = [self.on_first(x, groups, k) for x, k in _operands(node, axis)]
        args, slopes = operands[: len(node.args)], operands[len(node.args) :]
        detail = tuple(zip(slopes[::2], slopes[1::2], strict=True)) if slopes else node.detail
        shape = (*node.shape[:axis], len(groups.first), *node.shape[axis + 1 :])
        result = make(node.op, args, shape, node.dtype, detail, node.term)
        result.node.exactness = max(result.node.exactness, node.exactness)
        return result


def _grouped(columns: Sequence[np.ndarray]) -> Groups | None:
    def distinct(rows: slice) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        parts = [x[rows].reshape(len(x[rows]), -1) for x in columns]
        table = np.ascontiguousarray(np.concatenate(parts, 1))
        as_bytes = table.view(f"V{table.strides[0]}")[:, 0]
        return np.unique(as_bytes, return_index=True, return_inverse=True)

    count = len(columns[0])
    if count > _SAMPLE and len(distinct(slice(_SAMPLE))[0]) > 0.98 * _SAMPLE:
        return None
    _, first, of_row = distinct(slice(None))
    if not 1 < len(first) <= count // 2:
        return None
    order = np.argsort(first)  # so that nothing depends on the order of the columns
    return Groups(first[order], np.argsort(order)[of_row])
