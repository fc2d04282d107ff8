"""Special functions that densities seldom use, built from the graph's own operations."""

import math
from functools import partial

from ..ir.graph import Array, apply, polynomial, where, with_slopes
from .declaration import on_graph

_exp, _log, _log1p, _sqrt = (partial(apply, f) for f in ("exp", "log", "log1p", "sqrt"))
_TAIL_SERIES = (1, -1, 3, -15, 105, -945, 10395, -135135)
_LOG_ROOT_TWO_PI = 0.5 * math.log(2 * math.pi)


def asinh(x: Array) -> Array:
    size, root = abs(x), _sqrt(1 + x * x)
    value = where(size > 1e8, _log(size) + math.log(2), _log1p(size + x * x / (1 + root)))
    return with_slopes(where(x < 0, -value, value), (x, 1 / where(size > 1e8, size, root)))


def acosh(x: Array) -> Array:
    root = _sqrt(x - 1) * _sqrt(x + 1)
    value = where(x > 1e8, _log(x) + math.log(2), _log1p(x - 1 + root))
    return with_slopes(value, (x, 1 / root))


def _log_normal_cdf(x: Array) -> tuple[Array, Array]:
    """log Φ(x) and its slope, in float64. Below −30, where erfc underflows, a series."""
    log_bell = -0.5 * x * x - _LOG_ROOT_TWO_PI
    tail = 0.5 * apply("erfc", abs(x) * math.sqrt(0.5))
    series = polynomial(1 / (x * x), _TAIL_SERIES)
    near = where(x < 0, _log(tail), _log1p(-tail))
    return (
        where(x < -30, log_bell + _log(series / -x), near),
        where(x < -30, -x / series, _exp(log_bell - near)),
    )


def log_ndtr(x: Array) -> Array:
    value, slope = _log_normal_cdf(x.to("float64"))
    return with_slopes(value.to(x.dtype), (x, slope.to(x.dtype)))


def erfcx(x: Array) -> Array:
    """exp(x²) erfc(x). Beyond 20, where its slope would lose its digits, the asymptotic series."""
    wide, root_pi = x.to("float64"), math.sqrt(math.pi)
    small = 0.5 / (wide * wide)
    excess = small * polynomial(small, (*_TAIL_SERIES[1:], 2027025))
    near = _exp(wide * wide) * apply("erfc", wide)
    value = where(wide > 20, (1 + excess) / (root_pi * wide), near)
    slope = where(wide > 20, 2 / root_pi * excess, 2 * wide * near - 2 / root_pi)
    return with_slopes(value.to(x.dtype), (x, slope.to(x.dtype)))


def _lower_quantile(p: Array) -> Array:
    """Φ⁻¹(p) for p ≤ ½: Abramowitz and Stegun's 26.2.23, then Newton's method."""
    t = _sqrt(-2 * _log(p))
    x = polynomial(t, (2.515517, 0.802853, 0.010328))
    x = x / polynomial(t, (1, 1.432788, 0.189269, 0.001308)) - t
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


SPECIAL = on_graph(
    {
        "asinh": asinh,
        "acosh": acosh,
        "erfinv": erfinv,
        "special_erfcx": erfcx,
        "special_ndtri": ndtri,
        "special_log_ndtr": log_ndtr,
    }
)
