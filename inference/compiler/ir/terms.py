"""The term that a `dot` adds up: a product, or a little more arithmetic on broadcast operands.

In Σ ((x − μ) a)², the differences outnumber x and μ together. They are cheaper to compute again,
in registers, than to store.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from .graph import Array

# The position of an operand, or an operation followed by its terms.
Term = int | tuple[Any, ...]
PRODUCT: Term = ("mul", 0, 1)
LOG1P: Term = ("log1p", 0)  # for a `sum`, whose operand then lies in [0, 1]; it has no gradient

_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
}
_MOST_OPERATIONS = 7

Value = TypeVar("Value")


def evaluate(term: Term, operands: Sequence[Value]) -> Value:
    if isinstance(term, int):
        return operands[term]
    return _ARITHMETIC[term[0]](*(evaluate(part, operands) for part in term[1:]))


def _is_as_large(part: Array, x: Array) -> bool:
    return all(part.varies_along(k) for k in range(x.ndim) if x.varies_along(k))


def as_term(x: Array) -> tuple[Term, list[Array]] | None:
    """x as brief arithmetic on operands that are all smaller than it is, if it is that."""
    operands: list[Array] = []
    budget = _MOST_OPERATIONS

    def written_out(part: Array) -> Term | None:
        nonlocal budget
        if not _is_as_large(part, x):
            if part not in operands:
                operands.append(part)
            return operands.index(part)
        budget -= 1
        if part.node.op not in _ARITHMETIC or budget < 0:
            return None
        terms = [written_out(operand) for operand in part.operands()]
        return None if None in terms else (part.node.op, *terms)

    term = written_out(x)
    return None if term is None else (term, operands)


def factors(x: Array, whole: Array) -> Iterator[Array]:
    """The factors of a product, and theirs in turn where they are as large as the whole."""
    if x.node.op == "mul" and _is_as_large(x, whole):
        for operand in x.operands():
            yield from factors(operand, whole)
    else:
        yield x
