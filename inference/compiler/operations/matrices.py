"""ATen's matrix products, factors and solves, in terms of the graph's."""

import math
from collections.abc import Callable

import numpy as np

from ..ir.graph import Array, data, literal, placeholder, where
from ..ir.structure import (
    cholesky,
    concatenate,
    invert_lower,
    largest,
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
    inverse = invert_lower(a.T).T if upper else invert_lower(a)
    return matmul(inverse, b) if left else matmul(b, inverse)


def _cholesky_inverse(factor: Array, upper: bool = False) -> Array:
    inverse = invert_lower(factor.T if upper else factor)
    return matmul(inverse.T, inverse)


def _cholesky_solve(b: Array, factor: Array, upper: bool = False) -> Array:
    inverse = invert_lower(factor.T if upper else factor)
    return matmul(inverse.T, matmul(inverse, b))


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


def _inverse(a: Array, *, check_errors: bool = False) -> tuple[Array, None]:
    return _eliminate(a, data(np.eye(a.shape[-1]), a.dtype))[0], None


def _solve(
    a: Array, b: Array, *, left: bool = True, check_errors: bool = False
) -> tuple[Array | None, ...]:
    if b.ndim == 1 or b.shape == a.shape[:-1]:
        solution = _solve_matrices(a if left else a.T, b.unsqueeze(-1)).select(-1, 0)
    else:
        solution = _solve_matrices(a, b) if left else _solve_matrices(a.T, b.T).T
    return solution, None, None, None


def _solve_matrices(a: Array, b: Array) -> Array:
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    if batch != a.shape[:-2] or b.shape[-1] > a.shape[-1]:
        return matmul(_inverse(a)[0], b)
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
        "linalg_inv_ex": _inverse,
        "_linalg_solve_ex": _solve,
        "_linalg_det": lambda a: (reduction(product)(_pivots(a), 0), None, None),
        "_linalg_slogdet": _log_determinant,
    }
)
