"""Make the long sums of a log density cheaper, by algebra that changes only their rounding.

A sum is split into terms. What all rows share is taken out of it, equal rows are counted and not
visited, and the squared residuals of a linear model are reduced to a triangular factor.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import reduce
from operator import add

from ..graph import (
    LIBM,
    Array,
    DType,
    Node,
    data,
    literal,
    make,
    ordered,
    with_backward,
    with_slopes,
)
from ..structure import MANY_ROWS
from ..terms import LOG1P
from .rows import Groups, Rows
from .squares import sum_of_squares
from .summands import Summand, sum_of, summands, times, together, varies

_FUNCTIONS = LIBM | {"lgamma", "digamma"}
_ABOVE_SUMS = ("add", "sub", "neg", "mul", "cast", "where")


def simplified(value: Array) -> Array:
    """A scalar that equals `value`, with its outermost sums rewritten."""
    nodes = ordered([value])
    wanted = {value.node}
    for node in reversed(nodes):
        if node in wanted and node.op in _ABOVE_SUMS:
            operands = node.args[1:] if node.op == "where" else node.args
            wanted.update(x.node for x in operands if not x.node.shape)
    sums = _Sums(Counter(x for node in nodes for x in {arg.node for arg in node.args}))
    new: dict[Node, Array] = {}
    for node in nodes:
        if node not in wanted or node.exactness:
            continue
        if node.op == "sum" and math.prod(node.args[0].shape) >= MANY_ROWS:
            new[node] = sums.rewritten(node.args[0], node.dtype)
        elif node.op in _ABOVE_SUMS and any(x.node in new for x in node.args):
            args = [new.get(x.node, x) for x in node.args]
            new[node] = make(node.op, args, (), node.dtype, node.detail)
    return new.get(value.node, value)


class _Sums:
    def __init__(self, users: Counter[Node]) -> None:
        self._users, self._rows = users, Rows()

    def rewritten(self, x: Array, dtype: DType) -> Array:
        """The sum of all of x."""
        done, constants, by_row = list[Summand](), list[Summand](), list[Summand]()
        for term in summands(x, self._is_free):
            scale, weight, factor = term
            if factor is None:
                (constants if varies(weight) and scale.is_constant else done).append(term)
            elif (closed := self._in_closed_form(weight, factor, dtype)) is not None:
                done.append(Summand(scale, closed, None))
            else:
                by_row.append(term)
        loops: dict[object, list[Summand]] = defaultdict(list)
        for term, groups in zip(by_row, self._groupings(by_row), strict=True):
            if groups is not None:
                loops[id(groups)].append(self._counted(term, groups))
            else:
                plain, closed_forms = _without_logarithm(term, dtype)
                loops[_axes(term)] += plain
                done += closed_forms
        # A constant stays beside the terms that it cancels, or the running sum would lose digits.
        if constants and len(full := loops[(True,) * x.ndim]) > 1:
            narrowest = min(term.factor.dtype for term in full if term.factor)
            full.append(Summand(literal(1, narrowest), together(constants), None))
        else:
            done += constants
        sums = [scale.to(dtype) * sum_of(weight, dtype) for scale, weight, _ in done]
        sums += [_in_one_loop(terms, dtype) for terms in loops.values() if terms]
        return reduce(add, sums).to(dtype)

    def _is_free(self, x: Array) -> bool:
        """Whether nothing else needs a value, which therefore need not be computed as it is."""
        return self._users[x.node] <= 1

    def _groupings(self, terms: Sequence[Summand]) -> list[Groups | None]:
        """One grouping for all the terms if there is one, since they share most of their work."""
        factors = [term.factor for term in terms if term.factor]
        common = self._rows.groups(factors)
        return [common or (self._rows.groups([x]) if _is_costly(x) else None) for x in factors]

    def _counted(self, term: Summand, groups: Groups) -> Summand:
        assert term.factor is not None
        weights = data(groups.sums(term.weight.numpy()), "float64")
        return Summand(term.scale, weights, self._rows.on_first(term.factor, groups))

    def _in_closed_form(self, weight: Array, x: Array, dtype: DType) -> Array | None:
        """Σ weight · x, if x is an inner sum, or a square that least squares can shorten."""
        is_inner_sum = x.node.op == "sum" and x.is_whole and self._is_free(x)
        if is_inner_sum and not varies(weight) and self._rows.groups([x]) is None:
            return weight.arrange([]) * self.rewritten(x.node.args[0], dtype)
        if x.node.op == "mul" and len(roots := set(x.operands())) == 1:
            return sum_of_squares(weight, roots.pop(), self._rows, dtype)
        return None


def _in_one_loop(terms: Sequence[Summand], dtype: DType) -> Array:
    (scale, weight, factor), *others = terms
    if others or factor is None:
        return sum_of(together(terms), dtype)
    return scale.to(dtype) * sum_of(times(weight, factor), dtype)


def _axes(term: Summand) -> tuple[bool, ...]:
    assert term.factor is not None
    both = term.weight, term.factor
    return tuple(any(x.varies_along(k) for x in both) for k in range(term.weight.ndim))


def _is_costly(x: Array) -> bool:
    return any(node.op in _FUNCTIONS and node.shape for node in ordered([x]))


def _operand_of(x: Array, *ops: str) -> Array | None:
    """What is left after these operations are undone, each by way of its last operand."""
    for op in ops:
        if x.node.op != op or not x.is_whole:
            return None
        x = x.node.args[-1]
    return x


def _without_logarithm(term: Summand, dtype: DType) -> tuple[list[Summand], list[Summand]]:
    """Σ log(1 + exp(−|x|)) is the log of a product, which needs one logarithm for many rows."""
    scale, weight, x = term
    assert x is not None
    is_softplus = x.node.op == "with_slopes"
    small = _operand_of(x, *(("with_slopes", "add") if is_softplus else ()), "log1p")
    if varies(weight) or small is None or _operand_of(small, "exp", "neg", "abs") is None:
        return [term], []
    logarithms = make("sum", [small], (), dtype, tuple(range(x.ndim)), LOG1P)
    if is_softplus:  # its other half takes the whole slope
        rest = [Summand(scale, weight, with_slopes(x.operands()[0].operands()[0], *x.node.detail))]
        logarithms = with_slopes(logarithms)
    else:
        rest = []
        logarithms = with_backward(logarithms, [small], lambda g: [g.to(x.dtype) / (1 + small)])
    return rest, [Summand(scale, weight.arrange([]) * logarithms, None)]
