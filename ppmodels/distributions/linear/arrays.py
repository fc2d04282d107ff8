"""Checks on the matrices that the closed forms take. All of them compute in float64."""

from contextlib import suppress
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def finite(name: str, values: Any) -> Tensor:
    """A tensor keeps its gradient."""
    if not isinstance(values, Tensor):
        values = torch.tensor(np.ascontiguousarray(values).reshape(np.shape(values)))
    if values.is_complex() or not values.isfinite().all():
        raise ValueError(f"{name} must be real and finite, but it holds a NaN, ∞ or complex value.")
    return values.double()


def rounding_error(values: Any) -> float:
    """A little above the relative error that storing and averaging these numbers leaves."""
    dtype = values.dtype if isinstance(values, Tensor) else np.asarray(values).dtype
    return 5e-7 if str(dtype).endswith("float32") else 1e-14


def paired_rows(x: Any, c: Any, name: str = "x") -> tuple[Tensor, Tensor]:
    """x as (rows, inputs) and c as (rows, outputs), from a c that may be (rows,)."""
    x, c = finite(name, x), finite("c", c)
    if x.ndim != 2 or c.ndim not in (1, 2) or len(x) != len(c) or 0 in (*x.shape, *c.shape):
        raise ValueError(
            f"{name} must have shape (rows, inputs) and c (rows,) or (rows, outputs), with at "
            f"least one row. They have {tuple(x.shape)} and {tuple(c.shape)}."
        )
    return x, c.reshape(len(c), -1)


def known_root(name: str, values: Any, size: int) -> NDArray[np.float64]:
    """The Cholesky factor of a covariance. A number stands for that multiple of I.

    In NumPy, so that a prior can check it while it is being traced.
    """
    matrix = np.array(values.tolist() if isinstance(values, Tensor) else values, dtype=np.float64)
    if matrix.ndim == 0:
        matrix = np.diag(np.full(size, matrix))
    if matrix.shape != (size, size):
        raise ValueError(
            f"{name} must be a number or a ({size}, {size}) matrix, not {matrix.shape}."
        )
    spread = np.sqrt(np.abs(matrix.diagonal()))
    if (
        np.isfinite(matrix).all()
        and (abs(matrix - matrix.T) <= 1e-5 * np.outer(spread, spread)).all()
    ):
        with suppress(np.linalg.LinAlgError):
            return np.linalg.cholesky(matrix).astype(np.float64)
    raise ValueError(f"{name} must be finite, symmetric and positive definite.")


def covariance(name: str, values: Any, size: int) -> Tensor:
    root = known_root(name, values, size)
    return torch.tensor(root @ root.T)
