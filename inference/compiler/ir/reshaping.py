"""Reshapes that leave the rows an axis of their own, so that they can go through in blocks.

Splitting an axis is a view, and merging axes is a copy. Torch merges the rows with other axes
before a matrix product, and splits them again after it. `unmerged` undoes both.
"""

import math
from collections.abc import Sequence

from .graph import POINTWISE, Array, Node, make, whole
from .indexing import Indexing, Shape, identity, row_major
from .structure import embed, merge_leading, split_leading

_REBUILT = (POINTWISE - {"with_backward", "free_sign", "selection"}) | {"sum", "max", "dot"}
_DEEPEST = 100


def split_view(x: Array, axis: int, parts: Shape) -> Array:
    first = x.move(axis, 0)
    split, count = first.view(split_leading(first.shape, parts)), len(parts)
    return split.arrange(
        [*range(count, count + axis), *range(count), *range(count + axis, split.ndim)]
    )


def merged(x: Array, axis: int, count: int) -> Array:
    """Reshape, so that `count` axes from this one on become one."""
    run = x.shape[axis : axis + count]
    shape = (*x.shape[:axis], math.prod(run), *x.shape[axis + count :])
    if math.prod(run) == max(run):
        longest = axis + run.index(max(run))
        return x.arrange([*range(axis), longest, *range(axis + count, x.ndim)])
    return embed(shape, [(_splitting(shape, axis, run), x)], x.dtype)


def regrouped(x: Array, shape: Shape) -> Array:
    """Reshape by merging runs of axes, none of which has length one."""
    if len(shape) == 1:
        return merge_leading(x, x.ndim)
    place = _in_digits(split_leading((math.prod(shape),), x.shape), 0, shape)
    assert place is not None
    return embed(shape, [(place, x)], x.dtype)


def _splitting(shape: Shape, axis: int, parts: Shape) -> Indexing:
    return split_view(
        Array(Node("input", (), shape, "bool"), identity(shape)), axis, parts
    ).indexing


def _in_digits(view: Indexing, axis: int, parts: Shape) -> Indexing | None:
    """The same view, once an axis of its source is split. None if it runs across the parts."""

    def digits(vector: Shape) -> Shape:
        found = (
            vector[axis] // radix % n for radix, n in zip(row_major(parts), parts, strict=True)
        )
        return (*vector[:axis], *found, *vector[axis + 1 :])

    steps, offset = tuple(map(digits, view.steps)), digits(view.offset)
    for k, extent in enumerate(parts, axis):
        reach = sum(step[k] * (n - 1) for step, n in zip(steps, view.shape, strict=True))
        if offset[k] + reach >= extent:
            return None
    is_forward = all(step[axis] >= 0 for step in view.steps)
    return Indexing(view.shape, steps, offset) if is_forward else None


def unmerged(x: Array, axis: int, parts: Shape) -> Array:
    """`split_view`, with the products behind x made anew, so that the merged axis never arises."""
    return _Unmerging(parts).array(x, axis, 0)[0]


class _Unmerging:
    def __init__(self, parts: Shape) -> None:
        self._parts = parts
        self._nodes: dict[tuple[Node, int], Array | None] = {}

    def array(self, x: Array, axis: int, depth: int) -> tuple[Array, bool]:
        """x with the axis split, and whether its node was made anew."""
        view = split_view(x, axis, self._parts)
        own = [k for k, n in enumerate(x.node.shape) if x.indexing.axis_over(k, n) == axis]
        if not own or depth > _DEEPEST:
            return view, False
        if (key := (x.node, own[0])) not in self._nodes:
            self._nodes[key] = self._node(*key, depth + 1)
        if (new := self._nodes[key]) is None:
            return view, False
        indexing = _in_digits(view.indexing, own[0], self._parts)
        assert indexing is not None
        return new.view(indexing), True

    def _node(self, node: Node, axis: int, depth: int) -> Array | None:
        shape = (*node.shape[:axis], *self._parts, *node.shape[axis + 1 :])
        if node.op == "embed":
            return self._embed(node, axis, shape, depth)
        if node.op not in _REBUILT or node.exactness or node.band:
            return None
        along, detail = axis, node.detail
        if node.op not in POINTWISE:
            along = [k for k in range(node.args[0].ndim) if k not in detail][axis]
            detail = tuple(k + (len(self._parts) - 1) * (k > along) for k in detail)
        args, are_new = zip(*(self.array(x, along, depth) for x in node.args), strict=True)
        if not any(are_new) and node.op != "dot":
            return None
        if node.op == "with_slopes":
            detail = tuple(tuple(self.array(x, axis, depth)[0] for x in pair) for pair in detail)
        if (written := node.as_written) is None:
            return make(node.op, args, shape, node.dtype, detail, node.term)
        twin = Node(node.op, args, shape, node.dtype, detail, node.term)
        twin.as_written = lambda: unmerged(written(), axis, self._parts)
        return whole(twin)

    def _embed(self, node: Node, axis: int, shape: Shape, depth: int) -> Array | None:
        pieces: list[tuple[Indexing, Array]] = []
        for place, piece in zip(node.detail, node.args, strict=True):
            if (along := place.axis_over(axis, node.shape[axis])) is not None:
                place = place.then(_splitting(place.shape, along, self._parts))
                piece = self.array(piece, along, depth)[0]
            if (place := _in_digits(place, axis, self._parts)) is None:
                return None
            pieces.append((place, piece))
        return _only_piece(shape, pieces) or embed(shape, pieces, node.dtype)


def _only_piece(shape: Shape, pieces: Sequence[tuple[Indexing, Array]]) -> Array | None:
    """What an `embed` holds, if it would only copy it."""
    (place, piece), *others = pieces
    order = [place.axis_over(k, n) for k, n in enumerate(shape)]
    return None if others or None in order else piece.arrange(order)
