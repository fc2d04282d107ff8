"""Special functions that densities seldom use, built from the graph's own operations."""

import math
from collections.abc import Sequence
from functools import partial

from .graph import Array, apply, where, with_slopes

_exp, _log, _log1p, _sqrt = (partial(apply, f) for f in ("exp", "log", "log1p", "sqrt"))
_LOG_ROOT_TWO_PI = 0.5 * math.log(2 * math.pi)
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)


def _polynomial(x: Array, coefficients: Sequence[float]) -> Array:
    result = x * coefficients[-1]
    for coefficient in coefficients[-2:0:-1]:
        result = (result + coefficient) * x
    return result + coefficients[0]


def hypot(a: Array, b: Array) -> Array:
    large, small = apply("maximum", abs(a), abs(b)), apply("minimum", abs(a), abs(b))
    ratio = where(large > 0, apply("div", small, large), 0)
    is_infinite = apply("eq", abs(a), math.inf) | apply("eq", abs(b), math.inf)
    value = where(is_infinite, math.inf, large * _sqrt(1 + ratio * ratio))
    return with_slopes(value, (a, a / value), (b, b / value))


def asinh(x: Array) -> Array:
    size, root = abs(x), _sqrt(1 + x * x)
    value = where(size > 1e8, _log(size) + math.log(2), _log1p(size + x * x / (1 + root)))
    return with_slopes(where(x < 0, -value, value), (x, 1 / where(size > 1e8, size, root)))


def acosh(x: Array) -> Array:
    root = _sqrt(x - 1) * _sqrt(x + 1)
    value = where(x > 1e8, _log(x) + math.log(2), _log1p(x - 1 + root))
    return with_slopes(value, (x, 1 / root))


def trigamma(x: Array) -> Array:
    """Ten steps of the recurrence, then the asymptotic series; reflection below 0."""
    y = where(x < 0, 1 - x, x)
    inverse = 1 / (y + 10)
    square = inverse * inverse
    value = inverse + square * (0.5 + inverse * _polynomial(square, _BERNOULLI))
    for k in range(10):
        value = value + 1 / ((y + k) * (y + k))
    sine = apply("sin", math.pi * (x - apply("floor", x + 0.5)))
    return where(x < 0, math.pi**2 / (sine * sine) - value, value)


def _log_normal_cdf(x: Array) -> tuple[Array, Array]:
    """log Φ(x) and its slope, in float64. Below −30, where erfc underflows, a series."""
    log_bell = -0.5 * x * x - _LOG_ROOT_TWO_PI
    tail = 0.5 * apply("erfc", abs(x) * math.sqrt(0.5))
    series = _polynomial(1 / (x * x), (1, -1, 3, -15, 105, -945, 10395, -135135))
    near = where(x < 0, _log(tail), _log1p(-tail))
    return (
        where(x < -30, log_bell + _log(series / -x), near),
        where(x < -30, -x / series, _exp(log_bell - near)),
    )


def log_ndtr(x: Array) -> Array:
    value, slope = _log_normal_cdf(x.to("float64"))
    return with_slopes(value.to(x.dtype), (x, slope.to(x.dtype)))


def _lower_quantile(p: Array) -> Array:
    """Φ⁻¹(p) for p ≤ ½: Abramowitz and Stegun's 26.2.23, then Newton's method."""
    t = _sqrt(-2 * _log(p))
    x = _polynomial(t, (2.515517, 0.802853, 0.010328))
    x = x / _polynomial(t, (1, 1.432788, 0.189269, 0.001308)) - t
    for _ in range(3):
        value, slope = _log_normal_cdf(x)
        x = x - (value - _log(p)) / slope
    return where(apply("eq", p, 0), -math.inf, x)


def _inverse_erf(y: Array, tail: Array) -> Array:
    """erf⁻¹(y), given (1 − |y|)/2 as well, since either may have lost its digits."""
    x = _lower_quantile(tail) * -math.sqrt(0.5)
    x = where(abs(y) < 1e-4, 0.5 * math.sqrt(math.pi) * y, where(y < 0, -x, x))
    polished = x - (apply("erf", x) - y) * 0.5 * math.sqrt(math.pi) * _exp(x * x)
    return where(abs(y) < 0.5, polished, x)


def erfinv(y: Array) -> Array:
    wide = y.to("float64")
    x = _inverse_erf(wide, 0.5 * (1 - abs(wide))).to(y.dtype)
    return with_slopes(x, (y, 0.5 * math.sqrt(math.pi) * _exp(x * x)))


def ndtri(p: Array) -> Array:
    wide = p.to("float64")
    x = (math.sqrt(2) * _inverse_erf(2 * wide - 1, apply("minimum", wide, 1 - wide))).to(p.dtype)
    return with_slopes(x, (p, _exp(0.5 * x * x + _LOG_ROOT_TWO_PI)))
