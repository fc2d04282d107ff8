"""ATen's matrix products, factors and solves, in terms of the graph's."""

import math
from collections.abc import Callable

import numpy as np

from ..ir.graph import Array, data, distinct, literal, placeholder, where, with_backward
from ..ir.structure import (
    cholesky,
    concatenate,
    invert_lower,
    largest,
    lower_triangle,
    matmul,
    positions,
    scan,
    total,
)
from .declaration import on_graph
from .pointwise import eq, log, sign
from .reductions import first_position, product, reduction, smallest


def _cholesky(a: Array, *, upper: bool = False, check_errors: bool = False) -> tuple[Array, Array]:
    factor = cholesky(a.T if upper else a)
    order = data(np.arange(1, a.shape[-1] + 1)[:, None], "float64")
    failed = reduction(smallest)(where(eq(factor, factor), math.inf, order), [-2, -1])
    return (factor.T if upper else factor), where(failed < math.inf, failed, 0)


def _solve_triangular(
    a: Array, b: Array, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Array:
    if unitriangular:
        a = where(data(np.eye(a.shape[-1]), "bool"), 1, a)
    return _substituted(a, b, upper) if left else _substituted(a.T, b.T, not upper).T


def _substituted(a: Array, b: Array, is_upper: bool) -> Array:
    """a⁻¹b for a triangular matrix. For one column, its backward pass takes only n² steps."""
    if a.node.op == "where" and a.shape[-1] > 1:
        holds, factor, other = a.operands()  # a Cholesky factor, or NaN: share the factor's inverse
        is_nan = other.is_constant and np.isnan(other.node.detail).all()
        if is_nan and not (holds.varies_along(-1) or holds.varies_along(-2)):
            return where(holds.narrow(-1, 0, 1), _substituted(factor, b, is_upper), math.nan)
    inverse = invert_lower(a.T).T if is_upper else invert_lower(a)
    if a.is_constant or a.shape[-1] == 1:
        return matmul(inverse, b)
    b = b if b.is_constant else distinct("cast", b)
    x = matmul(inverse, b)
    is_read = lower_triangle(a.shape).T if is_upper else lower_triangle(a.shape)

    def pull(g: Array) -> list[Array]:
        # A column or a matrix that is masked out may hold NaN.
        to_b = where(eq(total(abs(g), [g.ndim - 2]), 0), 0, matmul(inverse.T, g))
        return [where(is_read, -matmul(to_b, where(abs(x) < math.inf, x, 0).T), 0), to_b]

    return with_backward(x, [a.expand((*x.shape[:-1], a.shape[-1])), b.expand(x.shape)], pull)


def _cholesky_inverse(factor: Array, upper: bool = False) -> Array:
    inverse = invert_lower(factor.T if upper else factor)
    return matmul(inverse.T, inverse)


def _cholesky_solve(b: Array, factor: Array, upper: bool = False) -> Array:
    lower = factor.T if upper else factor
    return _substituted(lower.T, _substituted(lower, b, False), True)


def _mv(a: Array, b: Array) -> Array:
    return total(a * b, [a.ndim - 1]).select(-1, 0)


def _plus(multiply: Callable[[Array, Array], Array]) -> Callable[..., Array]:
    def rule(bias: Array, a: Array, b: Array, *, beta: float = 1, alpha: float = 1) -> Array:
        return multiply(a, b) * alpha + (bias * beta if beta else 0)

    return rule


def _eliminate(a: Array, b: Array) -> tuple[Array, Array]:
    """a⁻¹b, and pivots whose product is det a, by Gauss and Jordan with partial pivoting."""
    size, row_axis = a.shape[-1], a.ndim - 2
    start = concatenate([a, b.expand((*a.shape[:-1], b.shape[-1]))], a.ndim - 1)
    rows, k = placeholder(start.shape, a.dtype), placeholder((), "float64")
    order = positions(size, 1)
    column = total(where(eq(positions(start.shape[-1]), k), rows, 0), [a.ndim - 1])
    best = first_position(largest, where(order < k, -1, abs(column)), [row_axis])

    def row(x: Array, at: Array) -> Array:
        return total(where(eq(order, at), x, 0), [row_axis])

    def swapped(x: Array) -> Array:
        return where(eq(order, best), row(x, k), x)

    pivot = row(column, best)
    scaled = row(rows, best) / where(eq(pivot, 0), 1, pivot)
    update = where(eq(order, k), scaled, swapped(rows) - swapped(column) * scaled)
    signed = where(eq(best, k), pivot, -pivot)
    (last,), (pivots,) = scan(size, [(rows, start, update)], [(k, positions(size))], [signed])
    is_singular = total(eq(pivots, 0), [0]).select(0, 0) > 0
    solution = where(is_singular, math.nan, last.narrow(-1, size, b.shape[-1]))
    return solution, pivots.select(-1, 0).select(-1, 0)


def _first_zero_pivot(a: Array) -> Array:
    """Counted from 1, or 0 if there is none: LAPACK's report of a singular matrix."""
    order = positions(a.shape[-1], a.ndim - 2) + 1
    first = reduction(smallest)(where(eq(_pivots(a), 0), order, math.inf), 0)
    return where(first < math.inf, first, 0)


def _inverse(a: Array) -> Array:
    return _eliminate(a, data(np.eye(a.shape[-1]), a.dtype))[0]


def _solve(
    a: Array, b: Array, *, left: bool = True, check_errors: bool = False
) -> tuple[Array | None, ...]:
    if b.ndim == 1 or b.shape == a.shape[:-1]:
        solution = _solve_matrices(a if left else a.T, b.unsqueeze(-1)).select(-1, 0)
    else:
        solution = _solve_matrices(a, b) if left else _solve_matrices(a.T, b.T).T
    return solution, None, None, _first_zero_pivot(a)


def _solve_matrices(a: Array, b: Array) -> Array:
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    if batch != a.shape[:-2] or b.shape[-1] > a.shape[-1]:
        return matmul(_inverse(a), b)
    return _eliminate(a, b)[0]


def _pivots(a: Array) -> Array:
    return _eliminate(a, literal(0, a.dtype).expand((a.shape[-1], 1)))[1]


def _log_determinant(a: Array) -> tuple[Array | None, ...]:
    pivots = _pivots(a)
    return reduction(product)(sign(pivots), 0), reduction(total)(log(abs(pivots)), 0), None, None


MATRICES = on_graph(
    {
        "mm": matmul,
        "bmm": matmul,
        "mv": _mv,
        "dot": _mv,
        "addmm": _plus(matmul),
        "baddbmm": _plus(matmul),
        "addmv": _plus(_mv),
        "linalg_cholesky_ex": _cholesky,
        "linalg_solve_triangular": _solve_triangular,
        "cholesky_inverse": _cholesky_inverse,
        "cholesky_solve": _cholesky_solve,
        "linalg_inv_ex": lambda a, check_errors=False: (_inverse(a), _first_zero_pivot(a)),
        "_linalg_solve_ex": _solve,
        "_linalg_det": lambda a: (reduction(product)(_pivots(a), 0), None, None),
        "_linalg_slogdet": _log_determinant,
    }
)
