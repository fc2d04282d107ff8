"""Bessel functions of orders 0 and 1. The modified ones are built here, in float64."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from numpy.polynomial import chebyshev
from torch import Tensor

from ..ir.graph import CYLINDER, Array, apply, data, where, with_slopes
from ..ir.structure import total
from .declaration import on_graph
from .pointwise import eq, exp, sign, sqrt
from .special import acosh

_TERMS, _JOIN = 30, 8.0
_NODES, _DECAY = 96, 40.0  # the integral for K ends where its integrand is down to exp(−40)


def _chebyshev(function: Callable[[Tensor], Tensor], u: Array) -> Array:
    """A function that is smooth on [0, 1], interpolated, and summed by Clenshaw's recurrence."""
    t = chebyshev.chebpts1(_TERMS)
    values = function(torch.from_numpy(0.5 * (t + 1))).numpy()
    first, *others, last = chebyshev.chebfit(t, values, _TERMS - 1).tolist()
    twice = 4 * u - 2
    later, sooner = last, twice * last + others.pop()
    for coefficient in reversed(others):
        later, sooner = sooner, twice * sooner + (coefficient - later)
    return 0.5 * twice * sooner + (first - later)


def _scaled_i(x: Array) -> tuple[Array, Array, Array]:
    """I₀(x), I₁(x) and I₁(x)/x, each times exp(−|x|)."""
    size, special = abs(x), torch.special

    def far(function: Callable[[Tensor], Tensor]) -> Array:
        series = _chebyshev(lambda u: function(_JOIN / u) * (_JOIN / u).sqrt(), _JOIN / size)
        return series / sqrt(size)

    near = _chebyshev(lambda u: special.i0e(_JOIN * u), size / _JOIN)
    ratio = _chebyshev(lambda u: special.i1e(_JOIN * u) / (_JOIN * u), size / _JOIN)
    is_near = size < _JOIN
    return (
        where(is_near, near, far(special.i0e)),
        where(is_near, x * ratio, sign(x) * far(special.i1e)),
        where(is_near, ratio, far(special.i1e) / size),
    )


def _first_kind(order: int, is_scaled: bool, x: Array) -> Array:
    wide = x.to("float64")
    zeroth, first, ratio = _scaled_i(wide)
    value, slope = (first, zeroth - ratio) if order else (zeroth, first)
    if is_scaled:
        slope = slope - sign(wide) * value
    else:
        value, slope = value * exp(abs(wide)), slope * exp(abs(wide))
    return with_slopes(value.to(x.dtype), (x, slope.to(x.dtype)))


def _second_kind(order: int, is_scaled: bool, x: Array) -> Array:
    """exp(x) Kₙ(x) = ∫ exp(−x (cosh t − 1)) cosh(nt) dt over t > 0, by the midpoint rule."""
    wide = x.to("float64")
    width = acosh(1 + _DECAY / wide) / _NODES
    rise = apply("expm1", width.unsqueeze(-1) * data(np.arange(_NODES) + 0.5, "float64"))
    excess = 0.5 * rise * rise / (1 + rise)  # cosh t − 1
    terms = exp(-wide.unsqueeze(-1) * excess)
    zeroth, gap = (width * total(y, [x.ndim]).select(-1, 0) for y in (terms, terms * excess))
    value, slope = (zeroth + gap, gap - (zeroth + gap) / wide) if order else (zeroth, -gap)
    if not is_scaled:
        value, slope = value * exp(-wide), (slope - value) * exp(-wide)
    value = where(eq(x, 0), math.inf, value)
    return with_slopes(value.to(x.dtype), (x, slope.to(x.dtype)))


BESSEL = on_graph(
    {
        **{f"special_bessel_{name}": partial(apply, name) for name in CYLINDER},
        "i0": partial(_first_kind, 0, False),
        "special_i0e": partial(_first_kind, 0, True),
        "special_i1": partial(_first_kind, 1, False),
        "special_i1e": partial(_first_kind, 1, True),
        **{f"special_modified_bessel_i{n}": partial(_first_kind, n, False) for n in (0, 1)},
        **{f"special_modified_bessel_k{n}": partial(_second_kind, n, False) for n in (0, 1)},
        **{f"special_scaled_modified_bessel_k{n}": partial(_second_kind, n, True) for n in (0, 1)},
    }
)
