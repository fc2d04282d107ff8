"""Code for matrix products, Cholesky factors and triangular inverses."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import product
from typing import Any

from ..ir.graph import Node
from ..ir.terms import PRODUCT, evaluate
from .assembler import Code, Index, Vec, select
from .buffers import Buffer, Space, Storage

_REGISTERS = 16
_FOR_ARITHMETIC = 4  # registers left free if a term is more than a product
_SIDE_BY_SIDE = 6
_TERMS_OF_A_SHARE = 24
_CACHED = 4096  # vectors of an operand that can be read again at little cost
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


def register_tiles(
    space: Space, rank: int, operands: Sequence[Buffer], is_product: bool, *, fills: bool = False
) -> Iterator[list[list[Index]]]:
    """Loops over the first `rank` axes, in tiles whose sums fit in the registers.

    If it `fills` them, a tile also runs along an axis where no operand is reused.
    """
    kept = range(rank)

    def extent(axis: int | None) -> int:
        return 1 if axis is None else space.most(axis)

    # Along `across` the first operand is reused, and along `down` another.
    first, *rest = operands
    moves = [k for k in kept if first.strides[k]]
    reuses = [k for k in moves if not all(x.strides[k] for x in rest)]
    down = max(reuses or (moves if fills else []), key=extent, default=None)
    across = max((k for k in kept if k not in moves), key=extent, default=None)
    spare = 0 if is_product else _FOR_ARITHMETIC
    height, width = _best_tile(extent(down), extent(across), _REGISTERS - spare)
    sizes = {k: 1 for k in kept if k not in (down, across)} | {down: height, across: width}
    order = list(sizes)
    if across is not None and _is_streamed(space, first, rest, across):
        order.insert(0, order.pop())
    for at in _nested_tiles(space, [(k, sizes[k]) for k in order if k is not None]):
        rows, columns = (at.get(k, [Index()]) for k in (down, across))
        # The shorter side's operands stay in registers while the longer streams past.
        pairs = list(product(rows, columns))
        if len(rows) < len(columns):
            pairs = [(i, j) for j in columns for i in rows]
        yield [[i if k == down else j if k == across else at[k][0] for k in kept] for i, j in pairs]


def _is_streamed(space: Space, first: Buffer, rest: Sequence[Buffer], across: int) -> bool:
    """Whether the other operands are so large that each of their tiles should be read only once."""
    largest = max((_size(space, x) for x in rest if x.strides[across]), default=0)
    return largest > max(_size(space, first), _CACHED)


def _nested_tiles(
    space: Space, sizes: Sequence[tuple[int, int]]
) -> Iterator[dict[Any, list[Index]]]:
    if not sizes:
        yield {}
        return
    for tile in space.tiles(*sizes[0]):
        for inner in _nested_tiles(space, sizes[1:]):
            yield {sizes[0][0]: tile} | inner


def emit_dot(node: Node, space: Space, storage: Storage) -> None:
    operands = [storage.by_rows(arg, space.row_axis) for arg in node.args]
    for share in _shares(node, space, operands):
        for places in register_tiles(space, len(node.shape), operands, node.term == PRODUCT):
            terms = share() if share else _terms(node, space, places)
            _tile(node, space, operands, storage.buffers[node], places, terms)


def _size(space: Space, x: Buffer) -> int:
    return math.prod(space.most(k) for k in range(len(space.shape)) if x.strides[k])


def _shares(
    node: Node, space: Space, operands: Sequence[Buffer]
) -> Iterator[Callable[[], Iterator[list[Index]]] | None]:
    """A sum over rows and steps is taken a few terms at a time, so that they stay in cache.

    Each share gives its own loops over the terms. None stands for them all.
    """
    is_long = sum(_size(space, x) for x in operands) > 2 * _CACHED
    if not (is_long and space.row_axis in node.detail and len(node.detail) > 1):
        yield None
        return
    outer, *inner = sorted(node.detail, key=lambda k: -max(abs(x.strides[k]) for x in operands))
    code, (start, count) = space.code, space.extent(outer)
    step = math.ceil(_TERMS_OF_A_SHARE / math.prod(map(space.most, inner)))

    def terms() -> Iterator[list[Index]]:
        with code.loop(high, low) as i:
            for rest in space.over(inner, unroll=1):
                at = dict(zip([outer, *inner], [start + Index.of(i), *rest], strict=True))
                yield [at[k] for k in node.detail]

    with code.loop(count, step=step) as low:
        high = code.least(code.number(Index.of(low) + step), count)
        yield terms


def _terms(node: Node, space: Space, places: list[list[Index]]) -> Iterator[list[Index]]:
    """The indices that a tile adds up over, less those at which a triangular factor is zero."""
    if node.band is None or space.row_axis in node.detail:
        yield from space.over(node.detail, unroll=1)
        return
    code, (starts, ends) = space.code, node.band
    low, high = "0", str(space.shape[-1])
    for axis in starts:
        low = code.call(
            "llvm.smax.i64", "i64", [("i64", low), ("i64", code.number(places[0][axis]))]
        )
    for axis in ends:
        high = code.least(high, code.number(places[-1][axis] + 1))
    yield from ([k] for k in _between(code, low, high))


def _tile(
    node: Node,
    space: Space,
    operands: list[Buffer],
    target: Buffer,
    places: list[list[Index]],
    terms: Iterator[list[Index]],
) -> None:
    code, zero = space.code, space.code.constant(-0.0, node.dtype)
    slots = [code.slot(zero.kind) for _ in places]
    for slot in slots:
        zero.store(slot)
    for term in terms:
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


def _between(code: Code, low: str, high: str, step: int = 1) -> Iterator[Index]:
    with code.when(code.value(f"icmp slt i64 {low}, {high}")), code.loop(high, low, step) as k:
        yield Index.of(k)


def _several(code: Code, low: str, high: str, size: int) -> Iterator[list[Index]]:
    """Runs of indices whose sums need not wait for each other. The last index may be repeated."""
    step = _SIDE_BY_SIDE if size > _SIDE_BY_SIDE else 1
    last = code.pure(f"sub i64 {high}, 1")
    for i in _between(code, low, high, step):
        yield [i, *(Index.of(code.least(code.number(i + k), last)) for k in range(1, step))]


def _less_products(
    starts: Sequence[Vec], low: str, high: str, terms: Callable[[Index], Sequence[Vec]]
) -> list[Vec]:
    code = starts[0].code
    slots = [code.slot(start.kind) for start in starts]
    for slot, start in zip(slots, starts, strict=True):
        start.store(slot)
    for k in _between(code, low, high):
        for slot, term in zip(slots, terms(k), strict=True):
            (code.load(slot, term.dtype) - term).store(slot)
    return [code.load(slot, starts[0].dtype) for slot in slots]


def _cholesky(code: Code, a: Buffer, factor: Buffer, size: int) -> None:
    with code.loop(size) as column:
        j = Index.of(column)

        def remainders(rows: Sequence[Index]) -> list[Vec]:
            def terms(k: Index) -> list[Vec]:
                shared = factor.load(code, [j, k])
                return [factor.load(code, [i, k]) * shared for i in rows]

            return _less_products([a.load(code, [i, j]) for i in rows], "0", column, terms)

        (pivot,) = remainders([j])
        root = select(pivot > 0, pivot.intrinsic("sqrt"), math.nan)
        factor.store([j, j], root)
        inverse = 1 / root
        for rows in _several(code, code.number(j + 1), str(size), size):
            for i, remainder in zip(rows, remainders(rows), strict=True):
                factor.store([i, j], remainder * inverse)


def _invert_lower(code: Code, a: Buffer, inverse: Buffer, size: int) -> None:
    with code.loop(size) as row:
        i = Index.of(row)
        reciprocal = 1 / a.load(code, [i, i])
        inverse.store([i, i], reciprocal)
        for columns in _several(code, "0", row, size):

            def terms(k: Index, columns: Sequence[Index] = columns) -> list[Vec]:
                shared = a.load(code, [i, k])
                return [shared * inverse.load(code, [k, j]) for j in columns]

            zeros = [reciprocal.like(0)] * len(columns)
            sums = _less_products(zeros, code.number(columns[0]), row, terms)
            for j, value in zip(columns, sums, strict=True):
                inverse.store([i, j], value * reciprocal)


def emit_triangular(node: Node, space: Space, storage: Storage) -> None:
    source, target = storage.of(node.args[0]), storage.buffers[node]
    space.fill(target, 0)
    batch: Sequence[int] = range(len(node.shape) - 2)
    for index in space.over(batch, unroll=1):
        emit = _cholesky if node.op == "cholesky" else _invert_lower
        emit(space.code, source.at(index), target.at(index), node.shape[-1])
