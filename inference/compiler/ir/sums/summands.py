"""What a long sum adds up, as a list of terms that differ in what they depend on."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import reduce
from operator import add
from typing import NamedTuple

from ..graph import Array, DType, literal
from ..structure import total

_MOST_TERMS = 128


class Summand(NamedTuple):
    """scale · weight · factor, in every row."""

    scale: Array  # a scalar
    weight: Array  # data
    factor: Array | None  # depends on the chain and on the row


def varies(x: Array) -> bool:
    return any(map(x.varies_along, range(x.ndim)))


def sum_of(x: Array, dtype: DType) -> Array:
    return total(x.to(dtype), range(x.ndim)).squeeze()


def times(weight: Array, x: Array) -> Array:
    return weight.to(x.dtype) * x


def together(terms: Iterable[Summand]) -> Array:
    """The terms added up row by row, each in the dtype in which the model computed it."""
    by_weight: dict[Array, list[Array]] = defaultdict(list)
    for scale, weight, factor in terms:
        by_weight[weight].append(scale if factor is None else times(scale, factor))
    return reduce(add, (times(w, reduce(add, parts)) for w, parts in by_weight.items()))


def summands(x: Array, may_split: Callable[[Array], bool]) -> list[Summand]:
    one = literal(1, x.dtype)
    found, waiting = list[Summand](), [(one, one.expand(x.shape), x)]
    while waiting:
        scale, weight, y = waiting.pop()
        if not varies(y):
            found.append(Summand(times(scale, y.arrange([])), weight, None))
        elif y.is_constant:
            found.append(Summand(scale, times(weight, y), None))
        elif (
            may_split(y)
            and len(found) + len(waiting) < _MOST_TERMS
            and (parts := _split(scale, weight, y))
        ):
            waiting += parts
        else:
            found.append(Summand(scale, weight, y))
    return found


def _split(scale: Array, weight: Array, x: Array) -> list[tuple[Array, Array, Array]]:
    """One step of writing scale · weight · x as several terms, or as one with a simpler factor."""
    op = x.node.op
    operands = x.operands() if op in ("add", "sub", "neg", "mul", "cast") else []
    if op in ("add", "sub"):
        signs = scale, scale if op == "add" else -scale
        return [(sign, weight, y) for sign, y in zip(signs, operands, strict=True)]
    if op == "neg" or (op == "cast" and operands[0].dtype != "bool" and x.dtype == "float64"):
        return [(-scale if op == "neg" else scale, weight, operands[0])]
    for own, other in (operands, operands[::-1]) if op == "mul" else ():
        if not varies(own):
            return [(times(scale, own.arrange([])), weight, other)]
        if own.is_constant and (product := times(weight, own)).is_constant:
            return [(scale, product, other)]
    return []
