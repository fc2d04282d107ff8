"""R-hat and effective sample sizes, from ArviZ."""

import warnings
from collections.abc import Collection
from functools import cache
from typing import Any

import numpy as np
from arviz_stats.base import array_stats  # ArviZ's own numerics, without its plots

_AXES = ("chain", "draw")


@cache
def arviz() -> Any:
    """ArviZ, imported on first use because it is slow, and without its notices to its own users."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        import arviz

    return arviz


def from_groups(
    groups: dict[str, dict[str, np.ndarray]],
    dims: dict[str, list[str]] | None = None,
    taken: Collection[str] = (),
) -> Any:
    """ArviZ's structure. `taken` holds the names of the sites, if the groups have only some."""
    names = exported_names([*taken, *(name for group in groups.values() for name in group)])
    groups = {kind: {names[k]: x for k, x in group.items()} for kind, group in groups.items()}
    reserved = {*_AXES, *names.values()}
    dims = {
        names[name]: [_free(axis, reserved, "_plate") for axis in axes]
        for name, axes in (dims or {}).items()
        if name in names
    }
    if arviz().__version__.startswith("0."):  # the call of ArviZ 1 would build nonsense there
        return arviz().from_dict(**groups, dims=dims)
    return arviz().from_dict(groups, dims=dims)


def exported_names(sites: Collection[str]) -> dict[str, str]:
    """Each site's name in ArviZ, which reads a slash as a path, and keeps two names for axes."""
    names = {site: site for site in sites if "/" not in site and site not in _AXES}
    for site in sites:
        if site not in names:
            names[site] = _free(site, {*_AXES, *names.values()}, "_")
    return names


def _free(name: str, reserved: Collection[str], suffix: str) -> str:
    name = name.replace("/", "|")
    return _free(name + suffix, reserved, suffix) if name in reserved else name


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
