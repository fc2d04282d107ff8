"""Code for a fused nest of pointwise operations and reductions, and for `embed`."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce
from itertools import product

import numpy as np

from .assembler import Index, Vec
from .buffers import Buffer, Space, Storage
from .graph import Array, Node
from .indexing import row_major
from .structure import REDUCTIONS
from .vector_math import ELEMENTARY, FUNCTIONS, called, maximum

_UNROLLED_WORK = 64


def neutral(node: Node) -> float:
    return -math.inf if node.op == "max" else -0.0


def _combine(node: Node) -> Callable[[Vec, Vec], Vec]:
    return maximum if node.op == "max" else Vec.__add__


def _register_depth(node: Node) -> int:
    """The depth inside which every loop of a reduction adds into one register."""
    depth = len(node.args[0].shape)
    while node.op != "scatter" and depth - 1 in node.detail:
        depth -= 1
    return depth


class Nest:
    def __init__(self, nodes: Sequence[Node], space: Space, storage: Storage) -> None:
        self.nodes, self.space, self.storage, self.code = nodes, space, storage, space.code
        self.reductions = [node for node in nodes if node.op in REDUCTIONS]
        self.slots: dict[Node, str] = {}
        work = sum(10 if node.op in ELEMENTARY else 1 for node in nodes)
        self.unroll = min(max(_UNROLLED_WORK // work, 1), 4)

    def emit(self) -> None:
        for node in self.reductions:
            if self._adds_in_memory(node) and self.space.row_axis not in node.detail:
                self._result_space(node).fill(self.storage.buffers[node], neutral(node))
        self._level([])

    def _adds_in_memory(self, node: Node) -> bool:
        is_split = min(node.detail, default=-1) < _register_depth(node)
        return is_split or node.op == "scatter" or self.space.row_axis in node.detail

    def _result_space(self, node: Node) -> Space:
        kept = [k for k in range(len(self.space.shape)) if k not in node.detail]
        axis = self.space.row_axis
        axis = None if axis is None else kept.index(axis) + (node.op == "scatter")
        return replace(self.space, shape=node.shape, row_axis=axis)

    def _level(self, index: list[Index]) -> None:
        depth, rank = len(index), len(self.space.shape)
        opening = [node for node in self.reductions if _register_depth(node) == depth]
        for node in opening:
            start = self.code.constant(neutral(node), node.dtype)
            self.slots[node] = self.code.slot(start.kind)
            start.store(self.slots[node])
        if depth == rank:
            self._body(index)
        else:
            for i in self.space.along(depth, self.unroll if depth == rank - 1 else 1):
                self._level([*index, i])
        for node in opening:
            place = [i for k, i in enumerate(index) if k not in node.detail]
            if node.op == "scatter":
                place.insert(0, self.storage.of(node.args[0]).load_index(self.code, index))
            value, target = self.code.load(self.slots[node], node.dtype), self.storage.buffers[node]
            if self._adds_in_memory(node):
                value = _combine(node)(target.load(self.code, place), value)
            target.store(place, value)

    def _body(self, index: list[Index]) -> None:
        computed: dict[Node, Vec] = {}
        loaded: dict[Buffer, Vec] = {}

        def read(array: Array, at: Sequence[Index] = index) -> Vec:
            if array.node in computed:
                return computed[array.node]
            place = self.storage.of(array).at(at)
            if place not in loaded:
                loaded[place] = place.load(self.code)
            return loaded[place]

        for node in self.nodes:
            if node.op in REDUCTIONS:
                so_far = self.code.load(self.slots[node], node.dtype)
                _combine(node)(so_far, read(node.args[-1])).store(self.slots[node])
                continue
            if node.op == "take":
                chosen = self.storage.of(node.args[0]).load_index(self.code, index)
                value = read(node.args[1], [chosen, *index])
            elif node.op == "dot":
                a, b = node.args
                terms = (
                    [*index, *map(Index, k)] for k in product(*map(range, a.shape[len(index) :]))
                )
                value = reduce(Vec.__add__, [read(a, at) * read(b, at) for at in terms])
            elif node.op in ELEMENTARY and not index:  # run once, so not worth compiling again
                value = called(node.op, FUNCTIONS[node.op], read(node.args[0]))
            else:
                value = FUNCTIONS[node.op](*map(read, node.args))
            computed[node] = value.to(node.dtype)
            if node in self.storage.buffers:
                self.storage.buffers[node].store(index, computed[node])


def _coverage(node: Node, row_axis: int | None) -> tuple[bool, bool]:
    """Whether the pieces of an `embed` overlap, and whether they leave gaps."""
    shape = tuple(1 if k == row_axis else n for k, n in enumerate(node.shape))
    strides = np.array([0 if k == row_axis else s for k, s in enumerate(row_major(shape))], int)
    hits = np.zeros(math.prod(shape), int)
    for place in node.detail:
        positions = np.array(np.dot(place.offset, strides), int)
        for extent, step in zip(place.shape, place.steps, strict=True):
            if row_axis is None or not step[row_axis]:
                positions = np.add.outer(positions, np.arange(extent) * int(np.dot(step, strides)))
        np.add.at(hits, positions, 1)
    return bool((hits > 1).any()), not hits.all()


def emit_embed(node: Node, space: Space, storage: Storage) -> None:
    target, rows = storage.buffers[node], space.row_axis
    overlaps, has_gaps = _coverage(node, rows)
    if overlaps or has_gaps:
        space.fill(target, 0)
    for arg, place in zip(node.args, node.detail, strict=True):
        source, window = storage.of(arg), target.view(place)
        axis = None if rows is None else place.axis_over(rows, node.shape[rows])
        for index in replace(space, shape=place.shape, row_axis=axis).everywhere():
            value = source.load(space.code, index)
            window.store(index, value + window.load(space.code, index) if overlaps else value)
