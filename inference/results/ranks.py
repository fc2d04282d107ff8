"""Ranks of the truth among draws, and a test that they are uniform (Säilynoja et al. 2022).

If the draws come from the posterior, the number of ranks below any threshold is binomial. The test
takes the threshold at which that number is least likely, and allows exactly for the search.
"""

from dataclasses import dataclass
from functools import cached_property
from html import escape

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
from scipy.stats import binom, poisson

LEVEL = 0.01  # the chance of doubting a right sampler, over all the quantities together
_MOST_THRESHOLDS, _ROWS_SHOWN = 50, 12


def rank_among(truth: ArrayLike, draws: ArrayLike, rng: np.random.Generator) -> NDArray[np.int64]:
    """How many of the draws, on their first axis, are below the truth. Ties fall at random."""
    truth, draws = np.asarray(truth), np.asarray(draws)
    return (draws < truth).sum(0) + rng.integers((draws == truth).sum(0) + 1)


@dataclass(frozen=True, eq=False, repr=False)
class Ranks:
    """`ranks` has a row for each simulation and a column for each quantity, from 0 to `draws`."""

    ranks: pd.DataFrame
    draws: int

    @property
    def is_calibrated(self) -> bool:
        """Whether no quantity's ranks are too far from uniform. A right sampler passes 99%."""
        return bool(self._p_values.min() >= self._level)

    def to_frame(self) -> pd.DataFrame:
        """For each quantity: its p-value, how often two central intervals held it, and any fault.

        Example:
            result.to_frame().sort_values("p_value")
        """
        place = (self.ranks + 0.5) / (self.draws + 1) - 0.5
        # Each is in standard errors of a uniform variable's own mean, and of its mean distance.
        shift, spread = place.mean() * 12**0.5, (place.abs().mean() - 0.25) * 48**0.5
        fault = np.where(
            shift.abs() > spread.abs(),
            np.where(shift > 0, "too low", "too high"),
            np.where(spread > 0, "too narrow", "too wide"),
        )
        return pd.DataFrame(
            {
                "p_value": self._p_values,
                "within_50": (place.abs() < 0.25).mean(),
                "within_90": (place.abs() < 0.45).mean(),
                "draws_are": np.where(self._p_values < self._level, fault, ""),
            }
        )

    @property
    def _level(self) -> float:
        return LEVEL / self.ranks.shape[1]

    @cached_property
    def _p_values(self) -> pd.Series:
        shares, counts = ecdf(self)
        least = _tails(counts, len(self.ranks), shares[:, None]).min(0)
        values, which = np.unique(least, return_inverse=True)
        chances = np.array([_chance_of(value, len(self.ranks), shares) for value in values])
        return pd.Series(chances[which], self.ranks.columns)

    def _lines(self) -> list[str]:
        runs, count = self.ranks.shape
        if self.is_calibrated:
            return [f"No miscalibration found in {count} quantities, over {runs} simulations."]
        table = self._worst_first()
        return [
            f"Miscalibrated in {(table['draws_are'] != '').sum()} of {count} quantities, over "
            f"{runs} simulations. At worst, the draws of {table.index[0]} are "
            f"{table['draws_are'].iloc[0]}."
        ]

    def _worst_first(self) -> pd.DataFrame:
        return self.to_frame().sort_values("p_value", kind="stable")

    def __repr__(self) -> str:
        table = self._worst_first()[:_ROWS_SHOWN].to_string(float_format="{:.3g}".format)
        return "\n".join([*self._lines(), table])

    def _repr_html_(self) -> str:
        notes = "".join(f"<p>{escape(line)}</p>" for line in self._lines())
        table = self._worst_first()[:_ROWS_SHOWN].to_html(float_format="{:.3g}".format)
        return f'<div class="tex2jax_ignore mathjax_ignore">{notes}{table}</div>'


def ecdf(result: Ranks) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
    """The share of ranks expected below each threshold, and each quantity's count below it."""
    places = result.draws + 1
    thresholds = np.linspace(0, places, min(places, _MOST_THRESHOLDS) + 1).round()[1:-1]
    ranks = result.ranks.to_numpy()
    return thresholds / places, np.stack([(ranks < each).sum(0) for each in thresholds])


def band(result: Ranks) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The least and greatest count at each threshold with which the result is calibrated."""
    runs, shares = len(result.ranks), ecdf(result)[0]
    tails = _tails(np.arange(runs + 1), runs, shares[:, None])
    low, high = np.log(result._level / (2 * len(shares))) - 1, 0.0
    for _ in range(30):
        middle = (low + high) / 2
        is_doubted = _chance_of(np.exp(middle), runs, shares) < result._level
        low, high = (middle, high) if is_doubted else (low, middle)
    is_inside = tails > np.exp(low)
    return is_inside.argmax(1), runs - is_inside[:, ::-1].argmax(1)


def _tails(counts: ArrayLike, runs: int, shares: ArrayLike) -> NDArray[np.float64]:
    return np.minimum(binom.cdf(counts, runs, shares), binom.sf(np.add(counts, -1), runs, shares))


def _chance_of(tail: float, runs: int, shares: NDArray[np.float64]) -> float:
    """That uniform ranks are so far out at some threshold.

    They are a Poisson process, given its total. Each path is followed until it first leaves.
    """
    counts, rates = np.arange(runs + 1), runs * np.diff(shares, prepend=0)[:, None]
    is_out = _tails(counts, runs, shares[:, None]) <= tail * (1 + 1e-9)
    steps = poisson.pmf(counts, rates)
    to_the_end = poisson.pmf(runs - counts, runs * (1 - shares[:, None])) / poisson.pmf(runs, runs)
    inside, chance = (counts == 0).astype(float), 0.0
    for step, out, rest in zip(steps, is_out, to_the_end, strict=True):
        inside = np.convolve(inside, np.trim_zeros(step, "b"))[: runs + 1]
        chance += inside[out] @ rest[out]
        inside[out] = 0
    return min(chance, 1.0)
