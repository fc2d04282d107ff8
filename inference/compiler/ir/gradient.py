"""Reverse-mode differentiation of the graph.

It differentiates the value that was computed, which is what a sampler needs: `detach` and
`no_grad` in a model change nothing. Only a node with stated slopes, or with a backward pass of its
own, is treated otherwise.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import reduce
from operator import add

import numpy as np

from ...errors import NotLowerable
from .graph import (
    BERNOULLI,
    Array,
    Node,
    apply,
    data,
    literal,
    ordered,
    placeholder,
    polynomial,
    where,
    whole,
)
from .indexing import Indexing, unsqueezing
from .structure import (
    Loop,
    embed,
    invert_lower,
    loop_results,
    lower_product,
    lower_triangle,
    matmul,
    scan,
    scatter,
    take,
    total,
)
from .terms import Term, evaluate
from .windows import window_flows

Flow = tuple[Array, Array]  # an operand, and the cotangent that reaches it


_LINEAR = ("add", "sub", "neg", "where", "relu", "cast", "sum", "embed", "take", "scatter")


def _share(wins: Array, ties: Array, g: Array) -> Array:
    return where(wins, g, where(ties, 0.5 * g, 0))


def _unless_zero(guard: Array, value: Array) -> Array:
    """0, and not 0 · ∞, where the guard is 0."""
    return where(apply("eq", guard, 0), 0, value)


def _bell(x: Array) -> Array:
    return 2 / math.sqrt(math.pi) * apply("exp", -x * x)


def _trigamma(x: Array) -> Array:
    """Ten steps of the recurrence, then the asymptotic series; reflection below 0."""
    y = where(x < 0, 1 - x, x)
    inverse = 1 / (y + 10)
    square = inverse * inverse
    value = inverse + square * (0.5 + inverse * polynomial(square, BERNOULLI))
    for k in range(10):
        value = value + 1 / ((y + k) * (y + k))
    sine = apply("sin", math.pi * (x - apply("floor", x + 0.5)))
    return where(x < 0, math.pi**2 / (sine * sine) - value, value)


# From the cotangent g, the result y and the operands, to each operand's cotangent.
_POINTWISE: dict[str, Callable[..., Sequence[Array | None]]] = {
    "add": lambda g, y, a, b: (g, g),
    "sub": lambda g, y, a, b: (g, -g),
    "mul": lambda g, y, a, b: (g * b, g * a),
    "div": lambda g, y, a, b: (g / b, -(g / b) * y),
    "neg": lambda g, y, x: (-g,),
    "abs": lambda g, y, x: (where(x > 0, g, where(x < 0, -g, 0)),),
    "sqrt": lambda g, y, x: (_unless_zero(g, 0.5 * g / y),),
    "relu": lambda g, y, x: (where(y <= 0, 0, g),),
    "floor": lambda g, y, x: (None,),
    "maximum": lambda g, y, a, b: (_share(a > b, a >= b, g), _share(b > a, b >= a, g)),
    "minimum": lambda g, y, a, b: (_share(a < b, a <= b, g), _share(b < a, b <= a, g)),
    "exp": lambda g, y, x: (g * y,),
    "expm1": lambda g, y, x: (g * apply("exp", x),),
    "log": lambda g, y, x: (_unless_zero(g, g / x),),
    "log1p": lambda g, y, x: (_unless_zero(g, g / (1 + x)),),
    "tanh": lambda g, y, x: (g * (1 - y * y),),
    "lgamma": lambda g, y, x: (g * apply("digamma", x),),
    "digamma": lambda g, y, x: (g * _trigamma(x),),
    "where": lambda g, y, mask, a, b: (None, where(mask, g, 0), where(mask, 0, g)),
    "cast": lambda g, y, x: (None if x.dtype == "bool" else g.to(x.dtype),),
    "selection": lambda g, y, x: (g,),
    "sin": lambda g, y, x: (g * apply("cos", x),),
    "cos": lambda g, y, x: (-g * apply("sin", x),),
    "tan": lambda g, y, x: (g * (1 + y * y),),
    "asin": lambda g, y, x: (g / apply("sqrt", 1 - x * x),),
    "acos": lambda g, y, x: (-g / apply("sqrt", 1 - x * x),),
    "atan": lambda g, y, x: (g / (1 + x * x),),
    "atan2": lambda g, y, a, b: (g * b / (a * a + b * b), -g * a / (a * a + b * b)),
    "erf": lambda g, y, x: (g * _bell(x),),
    "erfc": lambda g, y, x: (-g * _bell(x),),
    "j0": lambda g, y, x: (-g * apply("j1", x),),
    "j1": lambda g, y, x: (g * (apply("j0", x) - where(abs(x) > 0, y / x, 0.5)),),
    "y0": lambda g, y, x: (-g * apply("y1", x),),
    "y1": lambda g, y, x: (g * (apply("y0", x) - y / x),),
    "hypot": lambda g, y, a, b: (g * a / y, g * b / y),
    "log2": lambda g, y, x: (_unless_zero(g, g / (x * math.log(2))),),
    "log10": lambda g, y, x: (_unless_zero(g, g / (x * math.log(10))),),
    "fmod": lambda g, y, a, b: (g, g * (y - a) / b),
    "pow": lambda g, y, a, b: (
        _unless_zero(b, g * b * apply("pow", a, b - 1)),
        _unless_zero(y, g * y * apply("log", a)),
    ),
}


def _over_operand(node: Node, x: Array, leading: int = 0) -> Array:
    """A reduction's result or cotangent, repeated along the axes that were reduced."""
    shape = node.args[0].shape
    kept = iter(range(leading, x.ndim))
    axes = [None if k in node.detail else next(kept) for k in range(len(shape))]
    return x.arrange([*range(leading), *axes], (*x.shape[:leading], *shape))


def _through_term(term: Term, args: Sequence[Array], g: Array) -> Iterator[tuple[int, Array]]:
    """The cotangent that reaches each operand of a term, by its position."""
    if isinstance(term, int):
        yield term, g
        return
    op, *parts = term
    flows = _POINTWISE[op](g, None, *(evaluate(part, args) for part in parts))
    for part, flow in zip(parts, flows, strict=True):
        assert flow is not None
        yield from _through_term(part, args, flow)


def _finite(x: Array) -> Array:
    return where(abs(x) < math.inf, x, 0)


def _unless_idle(g: Array, flow: Array) -> Array:
    """A flow with the cotangent's shape is taken to come from it element by element."""
    if flow.squeeze().shape == g.shape:
        guard = g.view(unsqueezing(flow.shape))
    else:
        guard = total(abs(g), range(g.ndim)).squeeze()
    return where(apply("eq", guard, 0), _finite(flow), flow)


def _guarded_flows(node: Node, g: Array) -> Iterator[Flow]:
    """`_flows`, in which a cotangent of zero passes on zero, even through a NaN."""
    if node.op == "dot":
        finite = [_finite(x) for x in node.args]
        flows = _through_term(node.term, finite, _over_operand(node, g))
        return ((node.args[k], flow) for k, flow in flows)
    if node.op == "window":
        is_product = node.term.kind == "product"
        return window_flows(node, [_finite(x) if is_product else x for x in node.args], g)
    flows_in = _flows(node, g)
    if node.op in _LINEAR:
        return flows_in
    if node.op == "with_backward":
        return ((x, _unless_idle(g, flow)) for x, flow in flows_in)
    guard = _over_operand(node, g) if node.op == "max" else g
    if node.op in ("cholesky", "invert_lower"):
        guard = total(abs(g), [g.ndim - 2, g.ndim - 1])
    return ((x, _unless_zero(guard, flow)) for x, flow in flows_in)


def _flows(node: Node, g: Array) -> Iterator[Flow]:
    y, args = whole(node), node.args
    match node.op:
        case op if op in _POINTWISE:
            parts = zip(args, _POINTWISE[op](g, y, *args), strict=True)
            yield from ((arg, part) for arg, part in parts if part is not None)
        case "with_slopes":
            yield from ((x, g * slope) for x, slope in node.detail)
        case "with_backward":
            inputs, pull, shape, _ = node.detail
            yield from zip(inputs, pull(g.view(unsqueezing(shape))), strict=True)
        case "sum":
            yield args[0], _over_operand(node, g)
        case "dot":
            flows = _through_term(node.term, args, _over_operand(node, g))
            yield from ((args[k], flow) for k, flow in flows)
        case "window":
            yield from window_flows(node, args, g)
        case "max":
            is_top = apply("eq", args[0], _over_operand(node, y)).to(g.dtype)
            share = g / total(is_top, node.detail).squeeze()
            yield args[0], is_top * _over_operand(node, share)
        case "embed":
            yield from ((arg, g.view(at)) for arg, at in zip(args, node.detail, strict=True))
        case "take":
            index, source = args
            shared = [k for k in range(index.ndim) if not source.varies_along(k + 1)]
            sums = scatter(g, index, source.shape[0], shared)
            yield source.arrange(range(source.ndim), sums.shape), sums
        case "scatter":
            yield args[1], take(_over_operand(node, g, leading=1), args[0])
        case "invert_lower":
            yield args[0], where(lower_triangle(y.shape), -matmul(matmul(y.T, g), y.T), 0)
        case "cholesky":
            yield args[0], _cholesky_cotangent(y, g)
        case "opaque":
            raise NotLowerable(node.detail.reason)
        case op:
            raise NotLowerable(f"the derivative of {op}")


def _cholesky_cotangent(factor: Array, g: Array) -> Array:
    """Murray (2016): with S = L⁻ᵀ Φ(Lᵀ L̄) L⁻¹, it is Φ(S + Sᵀ); Φ halves the diagonal."""
    from_lower = data(np.tri(factor.shape[-1]) - 0.5 * np.eye(factor.shape[-1]), g.dtype)
    inverse = invert_lower(factor)
    inner = from_lower * lower_product(
        factor, where(lower_triangle(g.shape), g, 0), transposes=True
    )
    s = lower_product(inverse, lower_product(inner, inverse), transposes=True)
    return from_lower * (s + s.T)


def _collect(node: Node, flows: Iterable[Flow]) -> Array:
    """Add up what reaches a node through its views."""
    terms: list[Array] = []
    pieces: list[tuple[Indexing, Array]] = []
    for view, g in flows:
        moving = [k for k in range(view.ndim) if view.varies_along(k)]
        g = total(g.expand(view.shape), set(range(view.ndim)) - set(moving)).arrange(moving)
        at = view.arrange(moving).indexing
        order = [at.axis_over(k, n) for k, n in enumerate(node.shape)]
        if None in order:
            pieces.append((at, g))
        else:
            terms.append(g.arrange(order))
    if pieces:
        terms.append(embed(node.shape, pieces, node.dtype))
    return reduce(add, terms).to(node.dtype)


class _Backward:
    """One sweep back through the nodes that depend on the variables."""

    def __init__(self, active: set[Node], is_guarded: bool) -> None:
        self.active, self.is_guarded = active, is_guarded
        self.waiting: dict[Node, list[Flow]] = defaultdict(list)

    def send(self, flows: Iterable[Flow]) -> None:
        for view, g in flows:
            if view.node in self.active and 0 not in view.shape:
                self.waiting[view.node].append((view, g))

    def sweep(self, nodes: Sequence[Node]) -> None:
        of_results: dict[Node, dict[int, Array]] = defaultdict(dict)
        for node in reversed(nodes):
            if node in of_results:
                self.send(self._through_loop(node, of_results[node]))
            elif node in self.waiting and node.op != "input":
                g = _collect(node, self.waiting.pop(node))
                if node.op == "result":
                    of_results[node.args[0].node][node.detail] = g
                else:
                    self.send((_guarded_flows if self.is_guarded else _flows)(node, g))

    def pop(self, variable: Array) -> Array:
        flows = self.waiting.pop(variable.node, None)
        if flows is None:
            return literal(0, variable.dtype).expand(variable.shape)
        return _collect(variable.node, flows).view(variable.indexing)

    def _through_loop(self, node: Node, arriving: dict[int, Array]) -> Iterator[Flow]:
        """Run time backwards, computing each step again from the carries that it received."""
        loop: Loop = node.detail
        count, outputs = len(loop.carries), loop_results(node)
        arriving = {k: g.view(outputs[k].indexing) for k, g in arriving.items()}
        steps = node.args[count : count + len(loop.slices)]
        inner = _Backward(_active_inside(node, self.active), self.is_guarded)
        sequences = [
            *zip(loop.carries, outputs[len(outputs) - count :], strict=True),
            *zip(loop.slices, steps, strict=True),
        ]
        carried = [k for k, slot in enumerate(loop.carries) if slot.node in inner.active]
        slots = {k: placeholder(loop.carries[k].shape, loop.carries[k].dtype) for k in carried}
        inner.send((loop.updates[k], slot) for k, slot in slots.items())
        for k, y in enumerate(loop.emitted, count):
            if k in arriving:
                sequences.append((placeholder(y.shape, y.dtype), arriving[k]))
                inner.send([(y, sequences[-1][0])])
        inner.sweep([n for n in ordered([*loop.updates, *loop.emitted]) if n in loop.body])

        carries = [
            (slot, arriving.get(k, literal(0, slot.dtype)), inner.pop(loop.carries[k]))
            for k, slot in slots.items()
        ]
        sliced = [k for k, slot in enumerate(loop.slices) if slot.node in inner.waiting]
        emitted = [inner.pop(loop.slices[k]).squeeze() for k in sliced]
        shared = [whole(outer) for outer in inner.waiting]
        for x in shared:
            slot = placeholder(x.shape, x.dtype)
            carries.append((slot, literal(0, x.dtype), slot + inner.pop(x)))
        finals, stacked = scan(
            loop.length, carries, [(s, x.flip(0)) for s, x in sequences], emitted
        )
        starts = [node.args[k] for k in carried]
        yield from zip([*starts, *shared], (g.squeeze() for g in finals), strict=True)
        yield from ((steps[k], g.flip(0)) for k, g in zip(sliced, stacked, strict=True))


def _active(nodes: Iterable[Node], seeds: set[Node]) -> set[Node]:
    """The seeds, and the real-valued nodes that depend on them."""
    active = set(seeds)
    for node in nodes:
        args = node.detail.inputs if node.op == "with_backward" else node.args
        if node.dtype != "bool" and any(arg.node in active for arg in args):
            active.add(node)
    return active


def _active_inside(node: Node, outside: set[Node]) -> set[Node]:
    loop: Loop = node.detail
    steps = node.args[len(loop.carries) :]
    seeds = {slot.node for slot in loop.carries if slot.dtype != "bool"}
    seeds |= {slot.node for slot, x in zip(loop.slices, steps, strict=False) if x.node in outside}
    return _active(ordered([*loop.updates, *loop.emitted]), outside | seeds)


def gradient(value: Array, variable: Array, *, is_guarded: bool = False) -> Array:
    """The gradient of a scalar with respect to a placeholder.

    If it `is_guarded`, a NaN that the value does not use, as in a masked row, does not spoil it.
    """
    nodes = ordered([value])
    is_guarded |= any(node.op == "selection" for node in nodes)
    backward = _Backward(_active(nodes, {variable.node}), is_guarded)
    backward.send([(value, literal(1, value.dtype))])
    backward.sweep(nodes)
    return backward.pop(variable)
