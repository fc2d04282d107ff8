"""The relatives of the gamma function: incomplete gamma, polygamma and Hurwitz's zeta."""

import math
from functools import partial

from ..ir.graph import BERNOULLI, Array, Operand, apply, broadcast, literal, where, with_slopes
from ..ir.structure import concatenate, everywhere, iterate, positions, total
from .declaration import on_graph
from .pointwise import eq, exp, floor, log, sqrt

_MOST_TERMS = 100_000  # about 9√a are needed
_DIRECT_TERMS = 12


def _series(a: Array, x: Array) -> Array:
    """γ(a, x) exp(x) / xᵃ, for x < a + 1."""

    def step(n: Array, term: Array, sums: Array) -> tuple[list[Array], Array]:
        term = term * x / (a + n)
        return [n + 1, term, sums + term], everywhere([~(term > 1e-17 * sums)])

    return iterate(step, [literal(1, "float64"), 1 / a, 1 / a], _MOST_TERMS)[-1]


def _fraction(a: Array, x: Array) -> Array:
    """Γ(a, x) exp(x) / xᵃ, for x ≥ a + 1: Legendre's continued fraction, by Lentz's method."""

    def step(n: Array, c: Array, d: Array, product: Array) -> tuple[list[Array], Array]:
        above, below = n * (a - n), x - a + (2 * n + 1)
        c, d = below + above / c, 1 / (below + above * d)
        return [n + 1, c, d, product * c * d], everywhere([~(abs(c * d - 1) > 1e-15)])

    first = 1 / (x - a + 1)
    starts = [literal(1, "float64"), literal(math.inf, "float64").expand(a.shape), first, first]
    return iterate(step, starts, _MOST_TERMS)[-1]


def _incomplete_gamma(is_upper: bool, concentration: Array, point: Array) -> Array:
    """Regularised. It has a slope in the concentration too, which torch's lacks."""
    a, x = broadcast(concentration.to("float64"), point.to("float64"))
    is_lower, is_valid = x < a + 1, (a > 0) & (x >= 0)
    is_inside = is_valid & (x > 0) & (x < math.inf) & (a < math.inf)

    def expansion(a: Array) -> Array:
        near = _series(a, where(is_inside & is_lower, x, 0))
        return where(is_lower, near, _fraction(a, where(is_inside & ~is_lower, x, 1e100)))

    front = where(is_inside, exp(a * log(x) - x - apply("lgamma", a)), 0)
    tail = where(is_inside, front * expansion(a), 0)
    step = 1e-5 * where(a < 1, a, sqrt(a))  # the expansion's log is smooth on this scale
    rise = log(expansion(a + step) / expansion(a - step)) / (2 * step)
    in_a = where(is_inside, tail * (log(x) - apply("digamma", a) + rise), 0)
    in_x = where(is_inside, front / x, 0)
    is_other_tail = is_lower if is_upper else ~is_lower
    value = where(is_valid, where(is_other_tail, 1 - tail, tail), math.nan)
    slopes = where(is_other_tail, -in_a, in_a), -in_x if is_upper else in_x
    pairs = zip((concentration, point), (y.to(point.dtype) for y in slopes), strict=True)
    return with_slopes(value.to(point.dtype), *pairs)


def _hurwitz(s: Array, q: Array) -> Array:
    """Σ (q + k)⁻ˢ for q > 0: the first terms, and Euler and Maclaurin's formula for the rest."""
    s, q = broadcast(s, q)
    terms = exp(-s * log(q + positions(_DIRECT_TERMS, q.ndim)))
    far = q + _DIRECT_TERMS
    rest, factor = far / (s - 1) + 0.5, s / far
    for k, number in enumerate(BERNOULLI, 1):
        rest = rest + factor * (number / math.factorial(2 * k))
        factor = factor * (s + (2 * k - 1)) * (s + 2 * k) / (far * far)
    return total(terms, [0]).select(0, 0) + rest * exp(-s * log(far))


def _zeta(power: Operand, start: Operand) -> Array:
    s, q = (
        x.to("float64") if isinstance(x, Array) else literal(x, "float64") for x in (power, start)
    )
    s, q = broadcast(s, q)
    # Below zero, which torch allows for a whole s, the terms up to zero are a difference of sums.
    part = q - floor(q)
    starts = concatenate([y.unsqueeze(0) for y in (where(q > 0, q, part), 1 - part, 1 - q)], 0)
    ahead, near, far = map(partial(_hurwitz(s, where(starts > 0, starts, 1)).select, 0), range(3))
    reflected = ahead + (near - far) * (1 - 2 * (s - 2 * floor(0.5 * s)))
    negative = where(eq(part, 0), math.inf, where(eq(s, floor(s)), reflected, math.nan))
    return where(s < 1, math.nan, where(q > 0, ahead, negative))


def _polygamma(order: int, x: Array) -> Array:
    def derivative(n: int) -> Array:
        return (_zeta(n + 1, x) * ((-1.0) ** (n + 1) * math.factorial(n))).to(x.dtype)

    if not order:
        return apply("digamma", x)
    return with_slopes(derivative(order), (x, derivative(order + 1)))


GAMMA = on_graph(
    {
        "igamma": partial(_incomplete_gamma, False),
        "igammac": partial(_incomplete_gamma, True),
        "special_zeta": _zeta,
        "polygamma": _polygamma,
    }
)
