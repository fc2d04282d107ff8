"""The squared residuals of a linear model add up to a few terms, however many rows there are.

Take Σ w (Au + f)², for data A, and f the same within each group of rows. With Ā the groups' means,
it is Σ W (Āu + f)² over the groups, plus ‖Ru‖², where R is the triangular factor of √w (A − Ā).
Unlike AᵀA, the factor loses no digits to collinear columns.
"""

from collections.abc import Sequence

import numpy as np

from ..graph import Array, DType, data
from ..structure import concatenate, total
from ..terms import PRODUCT
from .rows import LEAST_ROWS, Groups, Rows
from .summands import Summand, sum_of, summands, times, together, varies

_ROWS_AT_ONCE = 2**13


def sum_of_squares(weight: Array, residual: Array, rows: Rows, dtype: DType) -> Array | None:
    """Σ weight · residual², or None if the residual has no such form, or little would be saved."""
    if residual.ndim != 1 or residual.shape[0] < LEAST_ROWS or not (weight.node.detail >= 0).all():
        return None
    columns, coefficients, others = [], [], []
    for term in summands(residual, lambda x: True):
        if (linear := _as_product(term)) is None:
            others.append(term)
        else:
            columns.append(linear[0])
            coefficients.append(linear[1].to(residual.dtype))
    if not 0 < sum(x.shape[1] for x in columns) <= residual.shape[0] // 4:
        return None
    rest = together(others) if others else None
    groups = rows.groups([rest]) if rest else None
    if (rest and not groups) or (factored := _factored(columns, weight.numpy(), groups)) is None:
        return None
    u = concatenate(coefficients, 0)
    within, means = (total(data(a, u.dtype) * u, [1]).select(1, 0) for a in factored)
    result = sum_of(within * within, dtype)
    if rest is None or groups is None:
        return result
    means = means + rows.on_first(rest, groups)
    return result + sum_of(data(groups.sums(weight.numpy()), u.dtype) * (means * means), dtype)


def _as_product(term: Summand) -> tuple[np.ndarray, Array] | None:
    """The term as a matrix of data times a vector that all rows share, if it is that."""
    scale, weight, x = term
    if x is None:
        return weight.numpy()[:, None], scale.unsqueeze(0)
    if x.node.term == PRODUCT and x.is_whole and len(x.node.detail) == 1:
        for matrix, vector in (x.node.args, x.node.args[::-1]):
            if matrix.is_constant and not vector.varies_along(0):
                if varies(weight):
                    return matrix.numpy() * weight.numpy()[:, None], times(
                        scale, vector.select(0, 0)
                    )
                return matrix.numpy(), times(scale * weight.arrange([]), vector.select(0, 0))
    return None


def _factored(
    columns: Sequence[np.ndarray], weights: np.ndarray, groups: Groups | None
) -> tuple[np.ndarray, np.ndarray] | None:
    """R and Ā, in float64, from a block of rows at a time. None if some number is not finite."""
    width = sum(x.shape[1] for x in columns)
    means, factor = np.zeros((1, width)), np.zeros((0, width))
    with np.errstate(all="ignore"):
        if groups is not None:
            counts = np.maximum(groups.sums(weights), np.finfo(float).tiny)
            means = np.stack([groups.sums(weights * c) / counts for x in columns for c in x.T], 1)
        for start in range(0, len(weights), _ROWS_AT_ONCE):
            rows = slice(start, start + _ROWS_AT_ONCE)
            block = np.concatenate([x[rows] for x in columns], 1, dtype=float)
            block -= 0 if groups is None else means[groups.of_row[rows]]
            block *= np.sqrt(weights[rows, None], dtype=float)
            if not np.isfinite(block).all():
                return None
            factor = np.asarray(np.linalg.qr(np.concatenate([factor, block]), "r"))
    return factor, means
