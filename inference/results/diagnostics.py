"""R-hat and effective sample sizes as ArviZ defines them, and ArviZ's data structure."""

import warnings
from collections.abc import Collection, Mapping
from functools import cache
from typing import Any

import numpy as np
import torch

_AXES = ("chain", "draw")
_VALUES_IN_CACHE = 2**16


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
    coords: Mapping[str, Any] | None = None,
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
    coords = {_free(axis, reserved, "_plate"): labels for axis, labels in (coords or {}).items()}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "More chains")  # its guess that the axes are swapped
        if arviz().__version__.startswith("0."):  # the call of ArviZ 1 would build nonsense there
            return arviz().from_dict(**groups, dims=dims, coords=coords)
        return arviz().from_dict(groups, dims=dims, coords=coords)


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

    See Vehtari and others (2021). The figures are ArviZ's, which takes ten times as long.
    Runs too short to judge get R-hat ∞ and ESS 0. A constant column has nothing to mix.
    """
    chains, length, columns = draws.shape
    if length < (4 if chains > 1 else 8):
        return np.full(columns, np.inf), np.zeros(columns)
    if chains == 1:
        draws = draws[0, length % 2 :].reshape(2, -1, columns)
    r_hat, ess = np.ones(columns), np.full(columns, float(chains * length))
    half = draws.shape[1] // 2
    scores = _normal_scores(2 * len(draws) * half)
    together = max(_VALUES_IN_CACHE // (chains * length), 1)
    with np.errstate(all="ignore"):
        for start in range(0, columns, together):
            block = np.moveaxis(draws[..., start : start + together], -1, 0)
            block = np.ascontiguousarray(block, dtype=np.float64)
            spread = np.ptp(block, axis=(1, 2))
            if len(moving := np.flatnonzero(spread != 0)):
                halves = np.concatenate([block[moving, :, :half], block[moving, :, -half:]], 1)
                bulk, folded = _rank_normalised(halves, scores)
                r_hat[start + moving] = np.fmax(_r_hat(bulk), _r_hat(folded))
                ess[start + moving] = _effective_size(bulk)
            r_hat[start + np.flatnonzero(np.isnan(block).any((1, 2)))] = np.nan
    is_lost = np.isnan(r_hat)
    return np.where(is_lost, np.inf, r_hat), np.where(is_lost, 0, np.nan_to_num(ess))


def standard_errors(draws: np.ndarray) -> np.ndarray:
    """The Monte Carlo standard error of the mean of each column of (chain, draw, column)."""
    half, errors = draws.shape[1] // 2, np.full(draws.shape[-1], np.nan)
    for k in range(len(errors) if half > 1 else 0):
        halves = np.concatenate([draws[:, :half, k], draws[:, -half:, k]])
        spread = halves.std()
        errors[k] = spread and spread / np.sqrt(_effective_size(halves[None])[0])
    return errors


def _normal_scores(count: int) -> np.ndarray:
    """Blom's scores of the ranks 1, 1½, 2, …, count."""
    ranks = 1 + np.arange(2 * count - 1) / 2
    return torch.special.ndtri(torch.from_numpy((ranks - 3 / 8) / (count + 1 / 4))).numpy()


def _rank_normalised(x: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The scores of (column, chain, draw), and those of its distances from the median."""
    values = x.reshape(len(x), -1)
    bulk, folded = np.empty_like(values), np.empty_like(values)
    for k, column in enumerate(values):
        order = column.argsort()
        ordered = column[order]
        bulk[k, order] = _scores_in_order(ordered, scores)
        middle = len(ordered) // 2
        distances = np.abs(ordered - (ordered[middle - 1] + ordered[middle]) / 2)
        merged = distances.argsort(kind="stable")  # two sorted runs, so this takes one pass
        folded[k, order[merged]] = _scores_in_order(distances[merged], scores)
    return bulk.reshape(x.shape), folded.reshape(x.shape)


def _scores_in_order(ordered: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Equal values share their mean rank."""
    edges = np.flatnonzero(np.concatenate([[True], ordered[1:] != ordered[:-1], [True]]))
    return scores[edges[:-1] + edges[1:] - 1].repeat(np.diff(edges))


def _r_hat(x: np.ndarray) -> np.ndarray:
    between, within = x.mean(-1).var(-1, ddof=1), x.var(-1, ddof=1).mean(-1)
    return np.sqrt(between / within + 1 - 1 / x.shape[-1])


def _effective_size(x: np.ndarray) -> np.ndarray:
    """Of (column, chain, draw), by Geyer's initial monotone sequence."""
    _, chains, length = x.shape
    means, padded = x.mean(-1, keepdims=True), 2 ** (2 * length - 1).bit_length()
    spectra = np.fft.rfft(x - means, padded)
    power = (spectra.real**2 + spectra.imag**2).mean(1)
    covariances = np.fft.irfft(power, padded)[:, :length] / length
    within = covariances[:, :1] * length / (length - 1)
    correlations = 1 - (within - covariances) / (covariances[:, :1] + means.var(1, ddof=1))
    correlations[:, 0] = 1

    count = max((length - 1) // 2, 1)
    even = correlations[:, : 2 * count : 2]
    pairs = even + correlations[:, 1 : 2 * count : 2]
    is_summed = np.logical_and.accumulate(pairs > 0, axis=1) & (np.arange(count) < count - 1)
    total = np.minimum.accumulate(pairs, axis=1).sum(1, where=is_summed)
    following = np.arange(len(x)), is_summed.sum(1)
    rest = np.where(pairs[following] >= 0, even[following], even[following].clip(min=0))
    size = chains * length
    return size / np.maximum(2 * total - 1 + rest, 1 / np.log10(size))
