"""Code for matrix products, Cholesky factors and triangular inverses."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import product

from ..ir.graph import Node
from ..ir.terms import PRODUCT, evaluate
from .assembler import Code, Index, Vec, select
from .buffers import Buffer, Space, Storage

_REGISTERS = 16
_FOR_ARITHMETIC = 4  # registers left free if a term is more than a product
_LATENCY = 4  # cycles before an accumulator can take another term


def _best_tile(rows: int, columns: int, registers: int) -> tuple[int, int]:
    """The tile of sums, held in registers, that takes fewest cycles: two loads or FMAs each."""

    def parts(extent: int, size: int) -> list[tuple[int, int]]:
        return [(extent // size, size), (int(extent % size > 0), extent % size)]

    def cycles(tile: tuple[int, int]) -> float:
        pieces = product(parts(rows, tile[0]), parts(columns, tile[1]))
        return sum(
            many * more * (max(m * n / 2, (m + n) / 2, _LATENCY) + 0.15 * (m + n + 2))
            for (many, m), (more, n) in pieces
        )

    tiles = product(range(1, min(rows, 12) + 1), range(1, min(columns, 12) + 1))
    return min(((m, n) for m, n in tiles if m * n + min(m, n) < registers), key=cycles)


def emit_dot(node: Node, space: Space, storage: Storage) -> None:
    kept = range(len(node.shape))
    operands = [storage.of(arg) for arg in node.args]

    def extent(axis: int | None) -> int:
        return 1 if axis is None else space.block if axis == space.row_axis else node.shape[axis]

    # Along `across` the first operand is reused, and along `down` another.
    first, *rest = operands
    reuses = [k for k in kept if first.strides[k] and not all(x.strides[k] for x in rest)]
    down = max(reuses, key=extent, default=None)
    across = max((k for k in kept if not first.strides[k]), key=extent, default=None)
    spare = 0 if node.term == PRODUCT else _FOR_ARITHMETIC
    height, width = _best_tile(extent(down), extent(across), _REGISTERS - spare)
    others = [k for k in kept if k not in (down, across)]
    for fixed in space.over(others, unroll=1):
        for rows in [[Index()]] if down is None else space.tiles(down, height):
            for columns in [[Index()]] if across is None else space.tiles(across, width):
                # The shorter side's operands stay in registers while the longer streams past.
                pairs = list(product(rows, columns))
                if len(rows) < len(columns):
                    pairs = [(i, j) for j in columns for i in rows]
                at = [
                    dict(zip(others, fixed, strict=True)) | {down: i, across: j} for i, j in pairs
                ]  # type: ignore[dict-item]
                places = [[a[k] for k in kept] for a in at]
                _tile(node, space, operands, storage.buffers[node], places)


def _tile(
    node: Node, space: Space, operands: list[Buffer], target: Buffer, places: list[list[Index]]
) -> None:
    code, zero = space.code, space.code.constant(-0.0, node.dtype)
    slots = [code.slot(zero.kind) for _ in places]
    for slot in slots:
        zero.store(slot)
    for term in space.over(node.detail, unroll=1):
        loaded: dict[Buffer, Vec] = {}
        for slot, place in zip(slots, places, strict=True):
            factors = [buffer.at([*place, *term]) for buffer in operands]
            loaded.update((x, x.load(code)) for x in factors if x not in loaded)
            value = evaluate(node.term, [loaded[x] for x in factors])
            (code.load(slot, node.dtype) + value).store(slot)
    for slot, place in zip(slots, places, strict=True):
        value = code.load(slot, node.dtype)
        target.store(
            place, value + target.load(code, place) if space.row_axis in node.detail else value
        )


def _between(code: Code, low: str, high: str) -> Iterator[Index]:
    with code.when(code.value(f"icmp slt i64 {low}, {high}")), code.loop(high, low) as k:
        yield Index.of(k)


def _less_products(start: Vec, low: str, high: str, term: Callable[[Index], Vec]) -> Vec:
    code = start.code
    slot = code.slot(start.kind)
    start.store(slot)
    for k in _between(code, low, high):
        (code.load(slot, start.dtype) - term(k)).store(slot)
    return code.load(slot, start.dtype)


def _cholesky(code: Code, a: Buffer, factor: Buffer, size: int) -> None:
    with code.loop(size) as column:
        j = Index.of(column)

        def remainder(i: Index) -> Vec:
            return _less_products(
                a.load(code, [i, j]),
                "0",
                column,
                lambda k: factor.load(code, [i, k]) * factor.load(code, [j, k]),
            )

        pivot = remainder(j)
        root = select(pivot > 0, pivot.intrinsic("sqrt"), math.nan)
        factor.store([j, j], root)
        inverse = 1 / root
        for i in _between(code, code.value(f"add i64 {column}, 1"), str(size)):
            factor.store([i, j], remainder(i) * inverse)


def _invert_lower(code: Code, a: Buffer, inverse: Buffer, size: int) -> None:
    with code.loop(size) as row:
        i = Index.of(row)
        reciprocal = 1 / a.load(code, [i, i])
        inverse.store([i, i], reciprocal)
        for j in _between(code, "0", row):

            def term(k: Index, j: Index = j) -> Vec:
                return a.load(code, [i, k]) * inverse.load(code, [k, j])

            inverse.store(
                [i, j], _less_products(reciprocal.like(0), j.terms[0][0], row, term) * reciprocal
            )


def emit_triangular(node: Node, space: Space, storage: Storage) -> None:
    source, target = storage.of(node.args[0]), storage.buffers[node]
    space.fill(target, 0)
    batch: Sequence[int] = range(len(node.shape) - 2)
    for index in space.over(batch, unroll=1):
        emit = _cholesky if node.op == "cholesky" else _invert_lower
        emit(space.code, source.at(index), target.at(index), node.shape[-1])
