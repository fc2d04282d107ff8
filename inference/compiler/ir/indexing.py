"""Affine maps between index spaces: every slice, transpose, broadcast and split is one."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

Shape = tuple[int, ...]


class Indexing(NamedTuple):
    """Element i of a view is element `offset + Σ_k i[k] · steps[k]` of its source."""

    shape: Shape
    steps: tuple[Shape, ...]
    offset: Shape

    def then(self, outer: Indexing) -> Indexing:
        """The map from a view of this view straight to the source."""
        return _compose(self, outer)

    def is_constant_along(self, axis: int) -> bool:
        return not any(self.steps[axis])

    def axis_over(self, source_axis: int, extent: int) -> int | None:
        """The one axis that runs over the whole of a source axis, in order, if there is one."""
        moving = [k for k, step in enumerate(self.steps) if step[source_axis]]
        if len(moving) != 1 or self.offset[source_axis] or self.shape[moving[0]] != extent:
            return None
        return moving[0] if self.steps[moving[0]] == _unit(source_axis, len(self.offset)) else None


@lru_cache(maxsize=4096)
def _compose(inner: Indexing, outer: Indexing) -> Indexing:
    def through(vector: Shape, start: Sequence[int]) -> Shape:
        moved = list(start)
        for count, step in zip(vector, inner.steps, strict=True):
            if count:
                moved = [m + count * s for m, s in zip(moved, step, strict=True)]
        return tuple(moved)

    still = (0,) * len(inner.offset)
    steps = tuple(through(step, still) for step in outer.steps)
    return Indexing(outer.shape, steps, through(outer.offset, inner.offset))


def _unit(axis: int | None, rank: int) -> Shape:
    return tuple(int(k == axis) for k in range(rank))


@lru_cache(maxsize=4096)
def arrange(rank: int, axes: tuple[int | None, ...], shape: Shape) -> Indexing:
    """Axis k runs along source axis `axes[k]`, or repeats where that is None."""
    steps = (_unit(axis if n > 1 else None, rank) for axis, n in zip(axes, shape, strict=True))
    return Indexing(shape, tuple(steps), (0,) * rank)


@lru_cache(maxsize=4096)
def rearranged(view: Indexing, axes: tuple[int | None, ...], shape: Shape | None) -> Indexing:
    shape = tuple(1 if k is None else view.shape[k] for k in axes) if shape is None else shape
    still = (0,) * len(view.offset)
    steps = (
        still if k is None or n == 1 else view.steps[k] for k, n in zip(axes, shape, strict=True)
    )
    return Indexing(shape, tuple(steps), view.offset)


def identity(shape: Shape) -> Indexing:
    return arrange(len(shape), tuple(range(len(shape))), shape)


@lru_cache(maxsize=4096)
def unsqueezing(shape: Shape) -> Indexing:
    """The view with this shape of a source that lacks its axes of length one."""
    long = [k for k, n in enumerate(shape) if n != 1]
    axes = tuple(long.index(k) if k in long else None for k in range(len(shape)))
    return arrange(len(long), axes, shape)


def window(shape: Shape, axis: int, start: int, length: int, step: int = 1) -> Indexing:
    whole = identity((*shape[:axis], length, *shape[axis + 1 :]))
    steps = list(whole.steps)
    steps[axis] = tuple(step * s for s in steps[axis])
    return Indexing(whole.shape, tuple(steps), tuple(start * u for u in _unit(axis, len(shape))))


def row_major(shape: Shape) -> Shape:
    strides = [1] * len(shape)
    for k in reversed(range(len(shape) - 1)):
        strides[k] = strides[k + 1] * shape[k + 1]
    return tuple(strides)


@lru_cache(maxsize=4096)
def strided(source: Shape, shape: Shape, strides: Shape, start: int) -> Indexing | None:
    """A strided view of row-major memory, or None where it runs across the source's axes."""
    radices = row_major(source)

    def digits(position: int) -> Shape | None:
        found = []
        for radix in radices:
            digit, position = divmod(position, radix)
            found.append(digit)
        return None if position else tuple(found)

    offset = digits(start)
    moves = [digits(stride if n > 1 else 0) for n, stride in zip(shape, strides, strict=True)]
    steps = tuple(move for move in moves if move is not None)
    if offset is None or len(steps) < len(shape):
        return None
    for axis, extent in enumerate(source):
        reach = sum(step[axis] * (n - 1) for step, n in zip(steps, shape, strict=True))
        if offset[axis] + reach >= extent:
            return None
    return Indexing(shape, steps, offset)
