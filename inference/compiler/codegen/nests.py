"""Code for a fused nest of pointwise operations and reductions, and for `embed`."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from itertools import product

import numpy as np

from ..ir.graph import Array, Exactness, Node
from ..ir.indexing import row_major
from ..ir.structure import REDUCTIONS
from ..ir.terms import LOG1P, evaluate
from .assembler import Code, Index, Vec, select
from .buffers import Buffer, Space, Storage
from .vector_math import ELEMENTARY, FUNCTIONS, called, maximum

_UNROLLED_WORK = 64
_INTERLEAVED = 4
_MOST_FACTORS = 120  # of at most 2 each, so that their product fits in float32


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


def _index(code: Code, storage: Storage, node: Node, at: Sequence[Index]) -> Index:
    """Where a `take` reads or a `scatter` writes, which is never outside its buffer."""
    indices = node.args[0]
    index = storage.of_indices(indices).load_index(code, at)
    length = (node.args[1].shape if node.op == "take" else node.shape)[0]
    if indices.is_checked(0, length):
        return index
    args = [("i64", index.terms[0][0]), ("i64", str(length - 1))]
    return Index.of(code.call("llvm.umin.i64", "i64", args))


def _in_each_lane(
    code: Code, storage: Storage, node: Node, at: Sequence[Index], rest: Sequence[Index]
) -> list[list[Index]]:
    """`_index` where the lanes differ, each followed by the other axes."""
    last = (node.args[1].shape if node.op == "take" else node.shape)[0] - 1
    x = storage.of(node.args[0]).load(code, at)
    x = select(x > 0, select(x < last, x, last), 0).convert("fptosi", "int32")
    narrow = (code.pure(f"extractelement {x}, i32 {lane}") for lane in range(code.module.lanes))
    return [[Index.of(code.pure(f"zext i32 {i} to i64")), *rest] for i in narrow]


class Nest:
    def __init__(self, nodes: Sequence[Node], space: Space, storage: Storage) -> None:
        self.nodes, self.space, self.storage, self.code = nodes, space, storage, space.code
        self.reductions = [node for node in nodes if node.op in REDUCTIONS]
        self.slots: dict[Node, str] = {}
        self.products: dict[Node, str] = {}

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
        if depth == rank:
            self._body([index])
            return
        opening = [node for node in self.reductions if _register_depth(node) == depth]
        for node in opening:
            start = self.code.constant(neutral(node), node.dtype)
            self.slots[node] = self.code.slot(start.kind)
            start.store(self.slots[node])
        if depth < rank - 1:
            for i in self.space.along(depth):
                self._level([*index, i])
        else:
            self._innermost(index)
        for node in opening:
            self._add_into_result(node, index, self.code.load(self.slots[node], node.dtype))

    def _innermost(self, index: list[Index]) -> None:
        """Where it can, a sum of logarithms is taken as the logarithm of a product."""
        code, space, depth = self.code, self.space, len(index)
        most = space.most(depth)
        for node in self.reductions:
            if node.term == LOG1P and most <= _MOST_FACTORS:
                one = code.constant(1, node.args[0].dtype)
                self.products[node] = code.slot(one.kind)
                one.store(self.products[node])
        for tile in space.tiles(depth, self._together()):
            self._body([[*index, i] for i in tile])
        for node in list(self.products):
            factors = code.load(self.products.pop(node), node.args[0].dtype)
            self._accumulate(node, index, called("log", FUNCTIONS["log"], factors.to(node.dtype)))

    def _together(self) -> int:
        """How many passes of the innermost loop to write side by side."""
        work = sum(10 if node.op in ELEMENTARY else 1 for node in self.nodes)
        extent = self.space.extent(len(self.space.shape) - 1)[1]
        if isinstance(extent, int) and extent <= 4 and extent * work <= _UNROLLED_WORK:
            return max(extent, 1)
        has_chains = any(node.op in ELEMENTARY for node in self.nodes)
        is_hot = self.space.row_axis is not None and work <= _UNROLLED_WORK
        return _INTERLEAVED if has_chains and is_hot else 1

    def _add_into_result(self, node: Node, index: list[Index], value: Vec) -> None:
        place = [i for k, i in enumerate(index) if k not in node.detail]
        target = self.storage.buffers[node]
        if node.op == "scatter" and not node.args[0].is_shared:
            places = _in_each_lane(self.code, self.storage, node, index, place)
            target.scatter(places, target.gather(self.code, places) + value)
            return
        if node.op == "scatter":
            place.insert(0, _index(self.code, self.storage, node, index))
        if self._adds_in_memory(node):
            value = _combine(node)(target.load(self.code, place), value)
        target.store(place, value)

    def _body(self, indices: list[list[Index]]) -> None:
        loaded: dict[Buffer, Vec] = {}
        passes = [_Pass(self.code, self.storage, index, loaded) for index in indices]
        for node in self.nodes:
            if node.op in REDUCTIONS:
                for each in passes:
                    self._reduce(node, each.index, each.read(node.args[-1]))
                continue
            if node.op not in ELEMENTARY:
                values = [each.value(node) for each in passes]
            elif self.space.shape:
                args = [each.read(node.args[0]) for each in passes]
                values = self.code.interleaved(FUNCTIONS[node.op], args)
            else:  # run once, so not worth compiling again
                values = [called(node.op, FUNCTIONS[node.op], passes[0].read(node.args[0]))]
            for each, value in zip(passes, values, strict=True):
                each.computed[node] = value.to(node.dtype)
                if node in self.storage.buffers:
                    self.storage.buffers[node].store(each.index, each.computed[node])

    def _reduce(self, node: Node, index: list[Index], value: Vec) -> None:
        if node in self.products:
            factors = self.code.load(self.products[node], value.dtype)
            (factors * value + factors).store(self.products[node])
        elif node.term == LOG1P:
            self._accumulate(node, index, FUNCTIONS["log1p"](value).to(node.dtype))
        else:
            self._accumulate(node, index, value)

    def _accumulate(self, node: Node, index: list[Index], value: Vec) -> None:
        if node in self.slots:
            _combine(node)(self.code.load(self.slots[node], node.dtype), value).store(
                self.slots[node]
            )
        else:
            self._add_into_result(node, index, value)


@dataclass
class _Pass:
    """The values of a nest at one index."""

    code: Code
    storage: Storage
    index: list[Index]
    loaded: dict[Buffer, Vec]
    computed: dict[Node, Vec] = field(default_factory=dict)

    def read(self, array: Array, at: Sequence[Index] | None = None) -> Vec:
        if array.node in self.computed:
            return self.computed[array.node]
        place = self.storage.of(array).at(self.index if at is None else at)
        if place not in self.loaded:
            self.loaded[place] = place.load(self.code)
        return self.loaded[place]

    def value(self, node: Node) -> Vec:
        if node.op == "take" and not node.args[0].is_shared:
            places = _in_each_lane(self.code, self.storage, node, self.index, self.index)
            return self.storage.of(node.args[1]).gather(self.code, places)
        if node.op == "take":
            chosen = _index(self.code, self.storage, node, self.index)
            return self.read(node.args[1], [chosen, *self.index])
        if node.op == "dot":
            inner = product(*map(range, node.args[0].shape[len(self.index) :]))
            places = [[*self.index, *map(Index, k)] for k in inner]
            terms = [evaluate(node.term, [self.read(x, at) for x in node.args]) for at in places]
            return reduce(Vec.__add__, terms)
        if node.exactness == Exactness.VALUE and node.op in ("add", "sub", "mul"):
            a, b = map(self.read, node.args)
            return a.binary(f"f{node.op}", b)  # which LLVM may not fuse
        return FUNCTIONS[node.op](*map(self.read, node.args))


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
