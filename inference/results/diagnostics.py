"""R-hat and effective sample sizes, from ArviZ."""

import warnings
from functools import cache
from typing import Any

import numpy as np
from arviz_stats.base import array_stats  # ArviZ's own numerics, without its plots


@cache
def arviz() -> Any:
    """ArviZ, imported on first use because it is slow, and without its notices to its own users."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        import arviz

    return arviz


def from_groups(
    groups: dict[str, dict[str, np.ndarray]], dims: dict[str, list[str]] | None = None
) -> Any:
    # The call of ArviZ 1 succeeds on ArviZ 0 too, and builds nonsense.
    if arviz().__version__.startswith("0."):
        return arviz().from_dict(**groups, dims=dims)
    return arviz().from_dict(
        {kind: {_unslashed(k): x for k, x in group.items()} for kind, group in groups.items()},
        dims={_unslashed(k): list(map(_unslashed, names)) for k, names in (dims or {}).items()},
    )


def _unslashed(name: str) -> str:
    """Pyro's scopes put a slash in a name, which a DataTree would read as a path."""
    return name.replace("/", "|")


def mixing(draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Rank-normalised split R-hat and bulk ESS of each column of (chain, draw, column).

    Runs too short to judge get R-hat ∞ and ESS 0. A constant column has nothing to mix.
    """
    chains, length, columns = draws.shape
    if length < (4 if chains > 1 else 8):
        return np.full(columns, np.inf), np.zeros(columns)
    if chains == 1:
        draws = draws[0, length % 2 :].reshape(2, -1, columns)
    r_hat, ess = np.ones(columns), np.full(columns, float(chains * length))
    with np.errstate(all="ignore"):
        for k in np.flatnonzero(np.ptp(draws, axis=(0, 1)) != 0):
            column = np.ascontiguousarray(draws[..., k], dtype=np.float64)
            r_hat[k], ess[k] = array_stats.rhat(column), array_stats.ess(column)
    return np.where(np.isnan(r_hat), np.inf, r_hat), np.nan_to_num(ess)
