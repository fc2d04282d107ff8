"""Where the values of a graph live while a kernel runs."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ..ir.graph import Array, DType, Node
from ..ir.indexing import Indexing, Shape, row_major
from .assembler import BYTES, INTEGERS, SCALARS, Code, Index, Vec

_ALIGNMENT = 64


@dataclass(frozen=True)
class Buffer:
    """Strided memory. Data hold one number for all lanes; everything else holds a vector."""

    base: str | int | None  # a pointer, an entry of the run-time table (data), or a literal
    offset: Index
    strides: Shape
    stored: str  # a boolean is stored as 0 or 1 in the kernel's own float
    dtype: DType
    literal: float = 0

    def at(self, index: Sequence[Index]) -> Buffer:
        """Fix the leading axes."""
        offset = self.offset
        for i, stride in zip(index, self.strides, strict=False):
            offset = offset + i * stride
        return Buffer(
            self.base, offset, self.strides[len(index) :], self.stored, self.dtype, self.literal
        )

    def view(self, indexing: Indexing) -> Buffer:
        def distance(step: Shape) -> int:
            return sum(a * b for a, b in zip(step, self.strides, strict=True))

        strides = tuple(map(distance, indexing.steps))
        offset = self.offset + distance(indexing.offset)
        return Buffer(self.base, offset, strides, self.stored, self.dtype, self.literal)

    def _address(self, code: Code, index: Sequence[Index]) -> str:
        base = table_entry(code, self.base, "ptr") if isinstance(self.base, int) else self.base
        assert base is not None
        return code.address(base, self.at(index).offset)

    def load(self, code: Code, index: Sequence[Index] = ()) -> Vec:
        if self.base is None:
            return code.constant(self.literal, self.dtype)
        read = code.broadcast if isinstance(self.base, int) else code.load
        return read(self._address(code, index), self.stored).to(self.dtype)

    def load_index(self, code: Code, index: Sequence[Index]) -> Index:
        """An integer that all lanes share."""
        if self.base is None:
            return Index(int(self.literal))
        if self.stored == "int32":
            narrow = code.pure(f"load i32, ptr {self._address(code, index)}")
            return Index.of(code.pure(f"sext i32 {narrow} to i64"))
        number = code.value(f"load double, ptr {self._address(code, index)}")
        return Index.of(code.value(f"fptosi double {number} to i64"))

    def _in_lanes(
        self, code: Code, indices: Sequence[Sequence[Index]]
    ) -> Iterator[tuple[int, str]]:
        width = 0 if isinstance(self.base, int) else BYTES[self.stored]
        for lane, index in enumerate(indices):
            yield lane, code.address(self._address(code, index), Index(lane * width))

    def gather(self, code: Code, indices: Sequence[Sequence[Index]]) -> Vec:
        """Each lane's number, from that lane's own index."""
        kind, scalar, vector = code.module.vector(self.stored), SCALARS[self.stored], "poison"
        for lane, pointer in self._in_lanes(code, indices):
            number = code.value(f"load {scalar}, ptr {pointer}")
            vector = code.value(f"insertelement {kind} {vector}, {scalar} {number}, i32 {lane}")
        return Vec(code, vector, self.stored).to(self.dtype)

    def scatter(self, indices: Sequence[Sequence[Index]], value: Vec) -> None:
        code = value.code
        for lane, pointer in self._in_lanes(code, indices):
            number = code.value(f"extractelement {value}, i32 {lane}")
            code.do(f"store {SCALARS[self.stored]} {number}, ptr {pointer}")

    def store(self, index: Sequence[Index], value: Vec) -> None:
        value.to(self.stored).store(self._address(value.code, index))

    def pointer(self, code: Code) -> str:
        return self._address(code, ())


def table_entry(code: Code, position: int, kind: str = "i64") -> str:
    entry = code.at_entry(f"getelementptr i64, ptr %table, i64 {position}")
    return code.at_entry(f"load {kind}, ptr {entry}")


class Storage:
    """The buffer of each node, the workspace that they share, and the table of run-time inputs."""

    def __init__(self, lanes: int, dtype: DType) -> None:
        self.lanes, self.dtype = lanes, dtype
        self.buffers: dict[Node, Buffer] = {}
        self.table: list[np.ndarray | int] = []
        self.workspace = 0
        self._copies: dict[tuple[Node, object], Buffer] = {}
        self._taken: dict[Node, tuple[int, int]] = {}

    def stored(self, dtype: DType) -> str:
        return self.dtype if dtype == "bool" else dtype

    def vector_bytes(self, dtype: DType) -> int:
        return self.lanes * BYTES[self.stored(dtype)]

    def entry(self, value: np.ndarray | int) -> int:
        self.table.append(value)
        return len(self.table) - 1

    def packed(self, base: str, offset: int, shape: Shape, dtype: DType) -> Buffer:
        strides = tuple(self.vector_bytes(dtype) * s for s in row_major(shape))
        return Buffer(base, Index(offset), strides, self.stored(dtype), dtype)

    def allocate(self, node: Node, shape: Shape) -> Buffer:
        """Room in the workspace, in the first gap that is large enough."""
        width = size = self.vector_bytes(node.dtype)
        strides = []
        for extent in reversed(shape):
            strides.append(
                size + width * (size % 512 == 0)
            )  # or a column would fill few cache sets
            size = strides[-1] * extent
        size, start = math.ceil(size / _ALIGNMENT) * _ALIGNMENT, 0
        for low, high in sorted(self._taken.values()):
            if start + size <= low:
                break
            start = high
        self._taken[node] = start, start + size
        self.workspace = max(self.workspace, start + size)
        self.buffers[node] = Buffer(
            "%work", Index(start), tuple(strides[::-1]), self.stored(node.dtype), node.dtype
        )
        return self.buffers[node]

    def release(self, node: Node) -> None:
        del self._taken[node], self.buffers[node]

    def of(self, array: Array) -> Buffer:
        node = array.node
        if node not in self.buffers:
            stored = self.stored(node.dtype)
            if node.op == "literal":
                self.buffers[node] = Buffer(
                    None, Index(), (), stored, node.dtype, float(node.detail)
                )
            else:
                assert node.op == "data" or node.source is not None, node.op
                values = node.detail if node.source is None else node.source
                values = values.view(np.uint8) if values.dtype == bool else values
                if node.source is not None and values.dtype.name in INTEGERS:
                    stored = values.dtype.name  # a table of bytes would grow eightfold as floats
                values = values.astype(stored, copy=False)
                self.buffers[node] = Buffer(
                    self.entry(values), Index(), values.strides, stored, node.dtype
                )
        return self.buffers[node].view(array.indexing)

    def of_indices(self, array: Array) -> Buffer:
        """For `load_index`. Data are stored again as integers, which need no conversion."""
        if array.node.op != "data":
            return self.of(array)
        return self._copy(array, "int32", lambda values: values.astype(np.int32))

    def by_rows(self, array: Array, axis: int | None) -> Buffer:
        """Data are stored with their rows first, so that a block of rows lies together."""
        first = [k for k, step in enumerate(array.indexing.steps[axis or 0]) if step]
        if axis is None or array.node.op != "data" or len(first) != 1 or first == [0]:
            return self.of(array)

        def rearranged(values: np.ndarray) -> np.ndarray:
            moved = np.moveaxis(values, first[0], 0).astype(self.stored(array.dtype), order="C")
            return np.moveaxis(moved, 0, first[0])

        return self._copy(array, first[0], rearranged)

    def _copy(self, array: Array, kind: object, made: Callable[[np.ndarray], np.ndarray]) -> Buffer:
        if (key := (array.node, kind)) not in self._copies:
            values = made(array.node.detail)
            place = self.entry(values), Index(), values.strides
            self._copies[key] = Buffer(*place, values.dtype.name, array.dtype)
        return self._copies[key].view(array.indexing)


@dataclass(frozen=True)
class Space:
    """The indices that a stage runs over. Along `row_axis` they are the current block's only."""

    code: Code
    shape: Shape
    row_axis: int | None = None
    first_row: str = ""
    row_count: str = ""
    block: int = 0

    def extent(self, axis: int) -> tuple[Index, int | str]:
        if axis == self.row_axis:
            return Index.of(self.first_row), self.row_count
        return Index(), self.shape[axis]

    def most(self, axis: int) -> int:
        return self.block if axis == self.row_axis else self.shape[axis]

    def along(self, axis: int, unroll: int = 1) -> Iterator[Index]:
        start, count = self.extent(axis)
        return (start + i for i in self.code.each(count, unroll))

    def tiles(self, axis: int, size: int) -> Iterator[list[Index]]:
        """The indices of each tile along an axis: full tiles in a loop, then what is left over."""
        code, (start, count) = self.code, self.extent(axis)
        if isinstance(count, int):
            for tile in code.each(count // size):
                yield [tile * size + k for k in range(size)]
            if count % size:
                yield [Index(k) for k in range(count - count % size, count)]
            return
        if size == 1:
            yield from ([i] for i in self.along(axis))
            return
        covered = code.pure(f"sub i64 {count}, {code.pure(f'urem i64 {count}, {size}')}")
        for low, high, step in (("0", covered, size), (covered, count, 1)):
            with (
                code.when(code.value(f"icmp slt i64 {low}, {high}")),
                code.loop(high, low, step) as i,
            ):
                yield [start + Index.of(i) + k for k in range(step)]

    def over(self, axes: Sequence[int], unroll: int = 4) -> Iterator[list[Index]]:
        """Loops over these axes; the innermost is written out if it is short."""
        if not axes:
            yield []
            return
        for i in self.along(axes[0], unroll if len(axes) == 1 else 1):
            for rest in self.over(axes[1:], unroll):
                yield [i, *rest]

    def everywhere(self) -> Iterator[list[Index]]:
        return self.over(range(len(self.shape)))

    def fill(self, buffer: Buffer, number: float) -> None:
        for index in self.everywhere():
            buffer.store(index, self.code.constant(number, buffer.stored))

    def copy(self, source: Buffer, target: Buffer) -> None:
        for index in self.everywhere():
            target.store(index, source.load(self.code, index))
