"""Sorting, searching and running extremes. None of them branches, so lanes stay in step."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ...errors import NotLowerable
from ..ir.graph import Array, Operand, data, literal, placeholder, where
from ..ir.structure import accumulate, concatenate, positions, scan, scatter, take, total
from .declaration import on_graph
from .pointwise import eq, floor, maximum, minimum

_FEW_TO_SORT, _FEW_TO_SEARCH = 64, 32  # so few that comparing every pair is fastest


def _at(x: Array, index: Array) -> Array:
    """x[index] along the first axis; the two share their other axes."""
    return take(x.unsqueeze(1).expand((x.shape[0], *index.shape)), index)


def _is_less(a: Array, b: Array) -> Array:
    return (a < b) | (eq(a, a) & ~eq(b, b))  # NaN comes last


def sort(
    x: Array, dim: int = -1, descending: bool = False, *, stable: bool | None = None
) -> tuple[Array, Array]:
    if not x.ndim:
        return x, literal(0, "float64")
    size, x = x.shape[dim], x.move(dim, 0)
    order = positions(size, x.ndim - 1)
    if size > _FEW_TO_SORT:
        places = _bitonic_order(x, descending)
        return _at(x, places).move(0, dim), places.move(0, dim)
    a, b = x.unsqueeze(1), x.unsqueeze(0)
    is_before, is_after = (_is_less(b, a), _is_less(a, b))[:: 1 if descending else -1]
    rank = total(where(order.unsqueeze(1) < order, ~is_after, is_before), [0]).select(0, 0)
    values, places = (scatter(y, rank, size, [0]).select(1, 0).move(0, dim) for y in (x, order))
    return values, places


def _bitonic_order(x: Array, descending: bool) -> Array:
    """The stable order along the first axis, by Batcher's network. Tags settle the ties."""
    size, rest, sign = x.shape[0], x.shape[1:], -1 if descending else 1
    bits, order = (size - 1).bit_length(), positions(size, len(rest))
    padding = literal(math.inf, "float64").expand((2**bits - size, *rest))
    starts = [
        concatenate([where(eq(x, x), number, for_nan).to("float64"), padding], 0)
        for number, for_nan in ((x * sign, sign * math.inf), (order, order + sign * size))
    ]
    own = np.arange(2**bits)
    rounds = [(2 << run, 1 << gap) for run in range(bits) for gap in range(run, -1, -1)]
    partners = np.stack([own ^ gap for _, gap in rounds])
    takes_less = np.stack([(own & run == 0) == (own & gap == 0) for run, gap in rounds])

    key, tag = slots = [placeholder(start.shape, "float64") for start in starts]
    partner = placeholder(own.shape, "float64", is_shared=True)
    wants_less = placeholder(own.shape, "bool")
    column = [0, *[None] * len(rest)]
    others = [_at(y, partner.arrange(column, y.shape)) for y in slots]
    is_less = (others[0] < key) | (eq(others[0], key) & (others[1] < tag))
    swaps = eq(is_less, wants_less.arrange(column))
    carries = [
        (slot, start, where(swaps, other, slot))
        for slot, start, other in zip(slots, starts, others, strict=True)
    ]
    steps = [(partner, data(partners, "float64")), (wants_less, data(takes_less, "bool"))]
    tags = scan(len(rounds), carries, steps, [])[0][1].narrow(0, 0, size)
    tags.node.extremes = -size, 2 * size  # but for the padding, which nothing reads
    return where((tags < 0) | (tags >= size), tags - sign * size, tags)


def _search(
    knots: Array,
    x: Operand,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Any = None,
) -> Array:
    if sorter is not None:
        raise NotLowerable("a sorter")
    values = x if isinstance(x, Array) else literal(x, knots.dtype)
    size, knots = knots.shape[-1], knots.move(-1, 0)
    knots = knots.arrange([*range(knots.ndim), *[None] * (values.ndim + 1 - knots.ndim)])

    def is_passed(knot: Array) -> Array:
        return ~(knot > values) if right or side == "right" else ~(knot >= values)

    if knots.is_constant and size <= _FEW_TO_SEARCH:
        return total(is_passed(knots), [0]).select(0, 0)
    # Torch's own bisection, so that the two agree even where latent knots are out of order.
    knots = knots.expand((size, *values.shape))
    low, high = slots = [placeholder(values.shape, "float64") for _ in range(2)]
    middle = floor(0.5 * (low + high))
    rises = is_passed(take(knots, minimum(middle, size - 1))) & (low < high)
    updates = where(rises, middle + 1, low), where(rises, high, middle)
    starts = literal(0, "float64"), literal(size, "float64")
    (found, _), _ = scan(size.bit_length(), list(zip(slots, starts, updates, strict=True)), [], [])
    found.node.extremes = 0, size
    return found


def _running_extreme(
    gives_way: Callable[[Array, Array], Array], start: float, x: Array, dim: int
) -> tuple[Array, Array]:
    if not x.ndim or x.shape[dim] == 1:
        return x, literal(0, "float64")

    def keep_better(best: Array, new: Array) -> Array:
        return where(gives_way(best, new) | ~eq(new, new), new, best)

    x, dim = x.to("float64") if x.dtype == "bool" else x, dim % x.ndim
    values, order = (
        accumulate(keep_better, start, x, dim),
        positions(x.shape[dim], x.ndim - dim - 1),
    )
    return values, accumulate(maximum, 0, where(eq(x, values) | ~eq(x, x), order, 0), dim)


ORDERING = on_graph(
    {
        "sort": sort,
        "searchsorted": _search,
        "bucketize": lambda x, boundaries, **options: _search(boundaries, x, **options),
        "cummax": partial(_running_extreme, Array.__le__, -math.inf),
        "cummin": partial(_running_extreme, Array.__ge__, math.inf),
    }
)
