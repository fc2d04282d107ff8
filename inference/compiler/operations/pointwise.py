"""ATen's pointwise operations, in terms of the graph's."""

import math
from collections.abc import Callable
from functools import partial, reduce
from operator import mul
from typing import Any

from ...errors import NotLowerable
from ..ir.graph import (
    CYLINDER,
    LIBM,
    Array,
    Operand,
    apply,
    broadcast,
    copied,
    faster,
    literal,
    where,
    with_slopes,
)
from .declaration import Operation, on_graph

COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")

exp, log1p, sqrt, floor = (partial(apply, f) for f in ("exp", "log1p", "sqrt", "floor"))
eq, maximum, minimum = (partial(apply, f) for f in ("eq", "maximum", "minimum"))


def log(x: Operand) -> Array:
    """A rate or a scale is often an exponential, whose logarithm then costs nothing."""
    if isinstance(x, Array) and x.node.op == "exp":
        return faster(copied(x.operands()[0]), apply, "log", x)
    return apply("log", x)


def trunc(x: Array) -> Array:
    return where(x < 0, -floor(-x), floor(x))


def sign(x: Array) -> Array:
    return where(x > 0, literal(1, x.dtype), where(x < 0, literal(-1, x.dtype), 0))


def _copysign(x: Array, other: Operand) -> Array:
    is_negative = apply("lt", other, 0) | (apply("div", 1, other) < 0)  # −0 counts
    return where(is_negative, -abs(x), abs(x))


def _round(x: Array) -> Array:
    below = floor(x)
    is_odd = apply("ne", floor(0.5 * below), 0.5 * below)
    return where((x - below > 0.5) | (eq(x - below, 0.5) & is_odd), below + 1, below)


def _remainder(a: Operand, b: Operand) -> Array:
    rest = apply("fmod", a, b)
    return where(apply("ne", rest, 0) & apply("ne", rest < 0, apply("lt", b, 0)), rest + b, rest)


def _div(a: Array, b: Operand, *, rounding_mode: str | None = None) -> Array:
    if rounding_mode is None:
        return a / b
    if rounding_mode == "trunc":
        return trunc(apply("div", a, b))
    return where(eq(b, 0), apply("div", a, b), _round(apply("div", a - _remainder(a, b), b)))


def _is_positive(x: Array, depth: int = 6) -> bool:
    """Whether the way in which x is made shows that it is."""
    if x.is_constant:
        return bool(((x.node.detail > 0) & (x.node.detail < math.inf)).all())
    if x.node.op in ("add", "mul", "div", "sqrt", "take") and depth:
        return all(_is_positive(y, depth - 1) for y in x.node.args[x.node.op == "take" :])
    return x.node.op == "exp"


def _real_power(base: Operand, exponent: Operand) -> Array:
    """The C library's `pow` takes one lane at a time. In float32, exp and log lose too much."""
    exact = apply("pow", base, exponent)
    x = exact.operands()[0]
    if exact.dtype != "float64" or not _is_positive(x):
        return exact
    return faster(copied(exp(log(x) * exponent)), apply, "pow", base, exponent)


def _pow(base: Operand, exponent: Operand) -> Array:
    if not isinstance(base, Array) or isinstance(exponent, Array):
        return _real_power(base, exponent)
    if exponent in (0.5, -0.5):
        return sqrt(base) if exponent > 0 else 1 / sqrt(base)
    if exponent not in range(-4, 9):
        return _real_power(base, exponent)
    power = reduce(mul, [base] * abs(int(exponent)), literal(1, base.dtype))
    if exponent in (-1, -2):
        return 1 / power
    if exponent < 0:  # the power alone might overflow
        power = reduce(mul, [1 / base] * -int(exponent))
    return power if exponent in range(4) else faster(power, apply, "pow", base, exponent)


def _hyperbolic(x: Array) -> tuple[Array, Array]:
    """cosh and sinh, which are still finite a little beyond where exp overflows."""
    root = exp(0.5 * abs(x))
    far = 0.5 * root * root
    cosh = where(abs(x) > 40, far, 0.5 * (exp(x) + exp(-x)))
    sinh = where(abs(x) > 40, sign(x) * far, 0.5 * (apply("expm1", x) - apply("expm1", -x)))
    return with_slopes(cosh, (x, sinh)), with_slopes(sinh, (x, cosh))


def _logistic(x: Array) -> tuple[Array, Array, Array]:
    """σ(x), its slope, and log(1 + exp(−|x|)), all from one exponential that cannot overflow."""
    small = exp(-abs(x))
    large = 1 / (1 + small)
    return where(x < 0, small * large, large), small * large * large, log1p(small)


def sigmoid(x: Array) -> Array:
    value, slope, _ = _logistic(x)
    return with_slopes(value, (x, slope))


def softplus(x: Array) -> Array:
    slope, _, excess = _logistic(x)
    return with_slopes(where(x < 0, 0, x) + excess, (x, slope))


def _torch_softplus(x: Array, beta: float = 1, threshold: float = 20) -> Array:
    is_linear, scaled = x * beta > threshold, x * beta
    value = where(is_linear, x, softplus(scaled) / beta)
    if threshold < 20:  # low enough for the two branches to part visibly
        return value
    return with_slopes(value, (x, where(is_linear, 1, _logistic(scaled)[0])))


def logaddexp(a: Array, b: Array) -> Array:
    a, b = broadcast(a, b)
    gap = where(eq(a, b), 0, a - b)  # two equal infinities would give NaN
    share, _, excess = _logistic(gap)
    return with_slopes(maximum(a, b) + excess, (a, share), (b, 1 - share))


def _clamp(x: Array, min: Operand | None = None, max: Operand | None = None) -> Array:
    for bound, op in ((min, "lt"), (max, "gt")):
        if bound is not None:
            is_beyond = x < bound if op == "lt" else x > bound
            x = where(apply("ne", bound, bound), bound, where(is_beyond, bound, x))
    return x


def _times_log(log_y: Array, x: Operand, y: Operand) -> Array:
    value = where(eq(x, 0) & eq(y, y), 0, log_y * x)
    if not isinstance(x, Array) or x.is_constant:
        return value
    # The guard must not hide the slope in x at x = 0, where Gamma(1, ·) and Beta(1, ·) sit.
    return where(abs(log_y) < math.inf, log_y * x, value)


def _copy(
    x: Array,
    *,
    dtype: Any = None,
    layout: Any = None,
    device: Any = None,
    pin_memory: Any = None,
    non_blocking: bool = False,
    memory_format: Any = None,
) -> Array:
    return x


def _on_booleans(op: str) -> Callable[..., Array]:
    def rule(*args: Operand) -> Array:
        if any(isinstance(x, Array) and x.dtype != "bool" for x in args):
            raise NotLowerable("integer operands")
        return apply(op, *args)

    return rule


_SAME_NAME = {"neg", "abs", "sqrt", "exp", "expm1", "log1p", "tanh", "lgamma"}
_SAME_NAME |= {"digamma", "maximum", "minimum", "mul", "lt", "le", "eq", "ne"} | (LIBM - CYLINDER)

_WITHOUT_STEPS = {
    **{name: partial(apply, name) for name in _SAME_NAME},
    **{f"logical_{op}": partial(apply, op) for op in ("and", "or", "not")},
    **{f"bitwise_{op}": _on_booleans(op) for op in ("and", "or", "not")},
    "logical_xor": lambda a, b: apply("ne", a.to("bool"), b.to("bool")),
    "bitwise_xor": _on_booleans("ne"),
    "add": lambda a, b, alpha=1: a + b * alpha,
    "sub": lambda a, b, alpha=1: a - b * alpha,
    "rsub": lambda a, b, alpha=1: b - a * alpha,
    "log": log,
    "div": _div,
    "pow": _pow,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / sqrt(x),
    "gt": lambda a, b: a > b,
    "ge": lambda a, b: a >= b,
    "isnan": lambda x: apply("ne", x, x),
    "isinf": lambda x: eq(abs(x), math.inf),
    "log2": lambda x: faster(log(x) * (1 / math.log(2)), apply, "log2", x),
    "log10": lambda x: faster(log(x) * (1 / math.log(10)), apply, "log10", x),
    "exp2": lambda x: apply("pow", 2, x),
    "cosh": lambda x: _hyperbolic(x)[0],
    "sinh": lambda x: _hyperbolic(x)[1],
    "atanh": lambda x: 0.5 * (log1p(x) - log1p(-x)),
    "sigmoid": sigmoid,
    "softplus": _torch_softplus,
    "log_sigmoid_forward": lambda x: (-softplus(-x), None),
    "logaddexp": logaddexp,
    "xlogy": lambda x, y: _times_log(log(y), x, y),
    "special_xlog1py": lambda x, y: _times_log(log1p(y), x, y),
    "relu": partial(apply, "relu"),
    "clamp": _clamp,
    "clamp_min": lambda x, bound: _clamp(x, min=bound),
    "clamp_max": lambda x, bound: _clamp(x, max=bound),
    "where": where,
    "masked_fill": lambda x, mask, value: where(mask, value, x),
    "clone": _copy,
    "_to_copy": _copy,
    "copy": lambda target, source, non_blocking=False: source,
    "fill": lambda x, value: value if isinstance(value, Array) else literal(value, x.dtype),
    "zero": lambda x: literal(0, x.dtype),
}
_STEPS = {
    **{name: partial(apply, name) for name in ("floor", "fmod", "atan2")},
    "ceil": lambda x: -floor(-x),
    "trunc": trunc,
    "round": _round,
    "sign": sign,
    "sgn": sign,
    "copysign": _copysign,
    "div.Tensor_mode": _div,
    "div.Scalar_mode": _div,
    "floor_divide": partial(_div, rounding_mode="floor"),
    "remainder": _remainder,
    **dict.fromkeys(("angle", "frexp", "histc", "histogram")),  # these are left to torch
}

POINTWISE: dict[str, Operation] = on_graph(_WITHOUT_STEPS) | on_graph(_STEPS, has_steps=True)
