"""Code for convolution and pooling: a tile of rows and channels, in registers, at each place.

The ties of a place are evenly spaced, so a table need only say where they start and how many there
are. Neither the image nor the filter is written out, and the code does not grow with them.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ..ir.graph import Node, whole
from ..ir.windows import Role, Slide, Window, result_shape
from .assembler import Code, Index, Vec, select
from .buffers import Buffer, Space, Storage
from .matrices import register_tiles
from .vector_math import maximum


def _first(best: Vec, x: Vec, top: Vec, position: Vec) -> Vec:
    candidate = select(x < top, math.inf, position)
    return select(candidate < best, candidate, best)


# Where each kind of reduction starts, and how it takes in one more term.
_REDUCTIONS: dict[str, tuple[float, Callable[..., Vec]]] = {
    "product": (-0.0, lambda total, a, b: total + a * b),
    "sum": (-0.0, lambda total, x: total + x),
    "max": (-math.inf, maximum),
    "first": (math.inf, _first),
    "chosen": (-0.0, lambda total, g, at, here: total + select(at.compare("oeq", here), g, 0)),
}


class _Runs(NamedTuple):
    """The ties along one axis, for each place of the result."""

    table: Buffer  # a row for each place: where its first tie lies for each role, then the count
    steps: list[int]  # from one tie to the next, for each role
    counts: np.ndarray

    @classmethod
    def of(cls, slide: Slide, result: Role, storage: Storage) -> "_Runs":
        ties = slide.ties()
        ties = ties[np.argsort(ties[:, result], kind="stable")]
        places, firsts, counts = np.unique(ties[:, result], return_index=True, return_counts=True)
        rows = np.zeros((slide[result], len(Role) + 1), np.int32)
        rows[places] = np.column_stack([ties[firsts], counts])
        gaps = np.diff(ties, axis=0)
        steps = [*gaps[gaps[:, result] == 0].tolist(), [0] * len(Role)][0]
        table = Buffer(storage.entry(rows), Index(), rows.strides, "int32", "float64")
        return cls(table, steps, rows[:, -1])

    def at(self, code: Code, place: Index) -> Iterator[list[Index]]:
        """A loop over the ties of one place, each as an index for each role."""
        *starts, count = (self.table.load_index(code, [place, Index(k)]) for k in range(4))

        def loop(stop: int | str) -> Iterator[list[Index]]:
            for k in code.each(stop):
                yield [start + k * step for start, step in zip(starts, self.steps, strict=True)]

        if self.counts.min() == self.counts.max():
            yield from loop(int(self.counts[0]))
        elif self.counts.min():
            yield from loop(code.number(count))
        else:
            with code.when(code.value(f"icmp sgt i64 {code.number(count)}, 0")):
                yield from loop(code.number(count))


def _ties(code: Code, runs: Sequence[_Runs], place: Sequence[Index]) -> Iterator[list[list[Index]]]:
    if not runs:
        yield []
        return
    for tie in runs[0].at(code, place[0]):
        for rest in _ties(code, runs[1:], place[1:]):
            yield [tie, *rest]


def _terms(
    node: Node, space: Space, runs: Sequence[_Runs], place: Sequence[Index]
) -> Iterator[tuple[list[Index], list[list[Index]]]]:
    """Loops over the summed axes and over the ties, with the longer innermost."""
    summed = math.prod(space.most(k) for k in node.detail)
    if summed >= runs[-1].counts.max():
        for tie in _ties(space.code, runs, place):
            yield from ((term, tie) for term in space.over(node.detail, unroll=1))
    else:
        for term in space.over(node.detail, unroll=1):
            yield from ((term, tie) for tie in _ties(space.code, runs, place))


def emit_window(node: Node, space: Space, storage: Storage) -> None:
    window: Window = node.term
    code, (start, include) = space.code, _REDUCTIONS[window.kind]
    operands = [storage.by_rows(arg, space.row_axis) for arg in node.args]
    target = storage.of(whole(node, result_shape(node)))
    runs = [_Runs.of(slide, window.result, storage) for slide in window.slides]
    places = Space(code, window.places(window.result))
    kept, is_product = len(space.shape) - len(node.detail), window.kind == "product"
    # The filter's tile changes least often, so that it stays in the nearest cache.
    by_role = sorted(range(len(operands)), key=lambda k: window.roles[k] != Role.FILTER)
    for tile in register_tiles(space, kept, [operands[k] for k in by_role], is_product, fills=True):
        for place in places.over(range(len(runs)), unroll=1):
            neutral = code.constant(start, node.dtype)
            slots = [code.slot(neutral.kind) for _ in tile]
            for slot in slots:
                neutral.store(slot)
            for term, tie in _terms(node, space, runs, place):
                loaded: dict[Buffer, Vec] = {}
                for slot, at in zip(slots, tile, strict=True):
                    read = [
                        x.at([*at, *term, *(along[role] for along in tie)])
                        for x, role in zip(operands, window.roles, strict=True)
                    ]
                    loaded.update((x, x.load(code)) for x in read if x not in loaded)
                    include(code.load(slot, node.dtype), *map(loaded.get, read)).store(slot)
            for slot, at in zip(slots, tile, strict=True):
                value = code.load(slot, node.dtype)
                if space.row_axis in node.detail:
                    value += target.load(code, [*at, *place])
                target.store([*at, *place], value)
