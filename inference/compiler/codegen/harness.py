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
        self.sections: list[Span] = []
        self.bytes = 0
        for stored in ("float64", "float32"):
            start, width = self.bytes, storage.lanes * BYTES[stored]
            for k, (shape, dtype) in enumerate(fields):
                if storage.stored(dtype) == stored:
                    self.spans[k] = Span(self.bytes, math.prod(shape), stored)
                    self.bytes += width * math.prod(shape)
            self.sections.append(Span(start, (self.bytes - start) // width, stored))
        self.bytes = math.ceil(self.bytes / 64) * 64
        self.length = sum(section.length for section in self.sections)


def _in_lane(code: Code, port: str, span: Span, lane: str, element: Index) -> str:
    size = BYTES[span.stored]
    return code.address(
        port, Index.of(lane) * size + element * (size * code.module.lanes) + span.offset
    )


def _move(code: Code, source: str, kind: str, target: str, target_kind: str) -> None:
    number = code.value(f"load {SCALARS[kind]}, ptr {source}")
    if kind != target_kind:
        cast = "fpext" if kind == "float32" else "fptrunc"
        number = code.value(f"{cast} {SCALARS[kind]} {number} to {SCALARS[target_kind]}")
    code.do(f"store {SCALARS[target_kind]} {number}, ptr {target}")


def _transfer(
    code: Code,
    port: str,
    spans: Sequence[Span],
    lane: str,
    rows: str,
    kind: str,
    row: str,
    *,
    out: bool,
) -> None:
    """Copy between one lane of some spans and one row of a matrix, which has them side by side."""
    column = Index.of(row) * sum(span.length for span in spans)
    for span in spans:
        for i in code.each(span.length):
            ends = [
                (code.address(rows, (column + i) * BYTES[kind]), kind),
                (_in_lane(code, port, span, lane, i), span.stored),
            ]
            _move(code, *ends[out], *ends[not out])
        column = column + span.length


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
    """`_transfer` for all the lanes, a square at a time."""
    lanes, size = code.module.lanes, BYTES[span.stored]
    if span.length < lanes:
        with code.loop(lanes) as lane:
            _transfer(
                code, port, [span], lane, rows, span.stored, _chain(code, group, lane), out=out
            )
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


ADVANCE_POINTERS = (
    "states",
    "normal",
    "uniform",
    "records",
    "progress",
    "halt",
    "ports",
    "work",
    "table",
)
ADVANCE_COUNTS = ("start", "stop", "draws", "before", "thin", "kept")


def write_advance(
    module: Module, state: Port, noise: Port, finished: int | None, recordable: Sequence[int]
) -> int:
    """`advance` steps chains start to stop until each has finished `draws` more draws.

    A lane that is done is copied out and then ignored, so no step has to mask its results.
    Returns the bytes that its ports take.
    """
    parameters = [*(f"ptr %{p}" for p in ADVANCE_POINTERS), *(f"i64 %{c}" for c in ADVANCE_COUNTS)]
    with module.function("advance", parameters) as code:
        even, odd, randoms = (code.address("%ports", Index(k * state.bytes)) for k in range(3))
        counts, busy, current = (
            code.slot(f"[{module.lanes} x i64]"),
            code.slot("i64"),
            code.slot("ptr"),
        )

        def add(slot: str, amount: int) -> str:
            total = code.value(f"add i64 {code.value(f'load i64, ptr {slot}')}, {amount}")
            code.do(f"store i64 {total}, ptr {slot}")
            return total

        def row(chain: str, width: str, column: str) -> str:
            return code.value(f"add i64 {code.value(f'mul i64 {chain}, {width}')}, {column}")

        def load_noise(lane: str, chain: str, draw: str) -> None:
            position = row(code.value(f"sub i64 {chain}, %start"), "%draws", draw)
            for k, source in enumerate(("%normal", "%uniform")):
                _transfer(
                    code, randoms, [noise.spans[k]], lane, source, "float64", position, out=False
                )

        def record(port: str, lane: str, chain: str, done: str) -> None:
            total = code.value(f"add i64 %before, {done}")
            with code.when(code.value(f"icmp eq i64 {code.value(f'urem i64 {total}, %thin')}, 0")):
                slot = code.value(f"sub i64 {code.value(f'udiv i64 {total}, %thin')}, 1")
                position = row(chain, "%kept", slot)
                for k, span in enumerate(state.spans[field] for field in recordable):
                    target = code.value(f"load ptr, ptr {code.address('%records', Index(8 * k))}")
                    with code.when(code.value(f"icmp ne ptr {target}, null")):
                        _transfer(code, port, [span], lane, target, span.stored, position, out=True)

        def finish_draw(port: str, group: str, lane: str, count: str) -> None:
            chain, done = _chain(code, group, lane), add(count, 1)
            add("%progress", 1)
            record(port, lane, chain, done)
            with code.when(code.value(f"icmp slt i64 {done}, %draws")):
                load_noise(lane, chain, done)
            with code.when(code.value(f"icmp eq i64 {done}, %draws")):
                _transfer(code, port, state.sections, lane, "%states", "float64", chain, out=True)
                add(busy, -1)

        def goes_on() -> str:
            has_work = code.value(f"icmp sgt i64 {add(busy, 0)}, 0")
            may_run = code.value(f"icmp eq i64 {code.value('load volatile i64, ptr %halt')}, 0")
            return code.value(f"and i1 {has_work}, {may_run}")

        with code.loop("%stop", "%start", module.lanes) as group:
            left = code.value(f"sub i64 %stop, {group}")
            real = code.least(left, module.lanes)
            with code.loop(module.lanes) as lane:
                chain = _chain(code, group, lane)
                for port in (even, odd):  # a field that no step changes is never copied again
                    _transfer(
                        code, port, state.sections, lane, "%states", "float64", chain, out=False
                    )
                load_noise(lane, chain, "0")
                code.do(f"store i64 0, ptr {code.address(counts, Index.of(lane) * 8)}")
            code.do(f"store i64 {real}, ptr {busy}")
            code.do(f"store ptr {even}, ptr {current}")
            with code.repeat(goes_on):
                old = code.value(f"load ptr, ptr {current}")
                new = code.value(
                    f"select i1 {code.value(f'icmp eq ptr {old}, {even}')}, ptr {odd}, ptr {even}"
                )
                _call_kernel(code, old, randoms, new)
                code.do(f"store ptr {new}, ptr {current}")
                with code.loop(real) as lane:
                    count = code.address(counts, Index.of(lane) * 8)
                    counts_now = code.value(
                        f"icmp slt i64 {code.value(f'load i64, ptr {count}')}, %draws"
                    )
                    if finished is not None:
                        span = state.spans[finished]
                        kind, place = SCALARS[span.stored], _in_lane(code, new, span, lane, Index())
                        flag = code.value(
                            f"fcmp une {kind} {code.value(f'load {kind}, ptr {place}')}, 0.0"
                        )
                        counts_now = code.value(f"and i1 {counts_now}, {flag}")
                    with code.when(counts_now):
                        finish_draw(new, group, lane, count)
    return 2 * state.bytes + noise.bytes
