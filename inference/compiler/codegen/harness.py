"""The native loops around a kernel. They move chains between rows of memory and lanes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..ir.graph import DType
from ..ir.indexing import Shape
from .assembler import BYTES, SCALARS, Code, Index, Module
from .buffers import Storage


@dataclass(frozen=True)
class Span:
    """A run of vectors in a port."""

    offset: int
    length: int
    stored: str


class Port:
    """Fields packed for the lanes: the float64 ones first, then the float32 ones."""

    def __init__(self, storage: Storage, fields: Sequence[tuple[Shape, DType]]) -> None:
        self.spans: dict[int, Span] = {}
        self.bytes = 0
        for stored in ("float64", "float32"):
            width = storage.lanes * BYTES[stored]
            for k, (shape, dtype) in enumerate(fields):
                if storage.stored(dtype) == stored:
                    self.spans[k] = Span(self.bytes, math.prod(shape), stored)
                    self.bytes += width * math.prod(shape)
        self.bytes = math.ceil(self.bytes / 64) * 64


def _chain(code: Code, group: str, lane: str) -> str:
    """The chain in a lane. Spare lanes repeat the last chain."""
    return code.least(code.pure(f"add i64 {group}, {lane}"), code.pure("sub i64 %stop, 1"))


def _call_kernel(code: Code, *ports: str) -> None:
    code.do(f"call void @kernel({', '.join(f'ptr {p}' for p in (*ports, '%work', '%table'))})")


def _transposed(code: Code, vectors: list[str], kind: str) -> list[str]:
    """A square of vectors, transposed by swapping ever larger blocks."""
    lanes, span = len(vectors), 1
    while span < lanes:
        for low in (k for k in range(lanes) if not k & span):
            pair = f"{kind} {vectors[low]}, {kind} {vectors[low + span]}"
            for row, shift in ((low, 0), (low + span, span)):
                picks = (shift + (lanes + k - span if k & span else k) for k in range(lanes))
                mask = f"<{lanes} x i32> <{', '.join(f'i32 {k}' for k in picks)}>"
                vectors[row] = code.value(f"shufflevector {pair}, {mask}")
        span *= 2
    return vectors


def _transfer_group(code: Code, port: str, span: Span, rows: str, group: str, *, out: bool) -> None:
    """Copy between the lanes of a span and rows of a matrix, a square at a time."""
    lanes, size = code.module.lanes, BYTES[span.stored]
    if span.length < lanes:
        with code.loop(lanes) as lane:
            row, kind = Index.of(_chain(code, group, lane)) * span.length, SCALARS[span.stored]
            for i in code.each(span.length):
                pair = [
                    code.address(rows, (row + i) * size),
                    code.address(port, (i * lanes + Index.of(lane)) * size),
                ]
                number = code.value(f"load {kind}, ptr {pair[out]}")
                code.do(f"store {kind} {number}, ptr {pair[not out]}")
        return
    kind, chains = (
        code.module.vector(span.stored),
        [_chain(code, group, str(k)) for k in range(lanes)],
    )
    starts = [code.address(rows, Index.of(chain) * (span.length * size)) for chain in chains]
    with code.loop(span.length, step=lanes) as column:
        first = Index.of(code.least(column, span.length - lanes))  # the last square overlaps
        ends = [
            [code.address(start, first * size) for start in starts],
            [code.address(port, (first + k) * (lanes * size)) for k in range(lanes)],
        ]
        square = [code.value(f"load {kind}, ptr {place}, align {size}") for place in ends[out]]
        for vector, place in zip(_transposed(code, square, kind), ends[not out], strict=True):
            code.do(f"store {kind} {vector}, ptr {place}, align {size}")


def write_evaluate(module: Module, size: int, dtype: DType) -> int:
    """`evaluate` runs a density on chains start to stop. Returns the bytes that its ports take.

    They lie at the start of `scratch`, and the workspace follows them.
    """
    width = math.ceil(module.lanes * BYTES[dtype] * size / 64) * 64
    ports = 2 * width + math.ceil(module.lanes / 8) * 64
    vector, scalar = Span(0, size, dtype), Span(0, 1, "float64")
    pointers = [f"ptr %{name}" for name in ("z", "values", "gradients", "table", "scratch")]
    with module.function("evaluate", [*pointers, "i64 %start", "i64 %stop"]) as code:
        z, gradient, value = (code.address("%scratch", Index(k * width)) for k in range(3))
        code.do(f"%work = getelementptr i8, ptr %scratch, i64 {ports}")
        with code.loop("%stop", "%start", module.lanes) as group:
            _transfer_group(code, z, vector, "%z", group, out=False)
            _call_kernel(code, z, value, gradient)
            _transfer_group(code, value, scalar, "%values", group, out=True)
            _transfer_group(code, gradient, vector, "%gradients", group, out=True)
    return ports


def write_map(module: Module, fields: Port, result: Span) -> int:
    """`map` runs the kernel on members start to stop. Returns the bytes that its ports take.

    `sources` points to one matrix for each field, with a row for each member.
    """
    ports = fields.bytes + math.ceil(module.lanes * BYTES[result.stored] * result.length / 64) * 64
    pointers = [f"ptr %{name}" for name in ("sources", "results", "table", "scratch")]
    with module.function("map", [*pointers, "i64 %start", "i64 %stop"]) as code:
        output = code.address("%scratch", Index(fields.bytes))
        code.do(f"%work = getelementptr i8, ptr %scratch, i64 {ports}")
        with code.loop("%stop", "%start", module.lanes) as group:
            for k, span in fields.spans.items():
                rows = code.value(f"load ptr, ptr {code.address('%sources', Index(8 * k))}")
                port = code.address("%scratch", Index(span.offset))
                _transfer_group(code, port, replace(span, offset=0), rows, group, out=False)
            _call_kernel(code, "%scratch", output, "null")
            _transfer_group(code, output, result, "%results", group, out=True)
    return ports
