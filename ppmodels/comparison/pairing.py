"""The difference between two methods' losses on the same rows, and how much of it may be chance."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

from ppmodels.comparison.splits import Split

_MANY_GROUPS = 60  # beyond this, Student's t is within 2% of the normal
_MOST_SHARING = 3.0  # that of two folds; smaller training sets overlap less, not more


class Difference(NamedTuple):
    mean: float
    standard_error: float

    @property
    def is_clear(self) -> bool:
        return abs(self.mean) > 2 * self.standard_error


@dataclass(frozen=True, eq=False)
class Pairing:
    """How much each tested row counts, and which rows' losses are not independent."""

    tested: np.ndarray
    shares: np.ndarray  # of the total weight
    groupings: list[np.ndarray]  # each numbers the tested rows' groups
    folds: np.ndarray  # the first that tested each row
    sharing: float  # Nadeau and Bengio's (2003) factor, for folds that share training rows

    @classmethod
    def of(
        cls,
        splits: list[Split],
        weights: np.ndarray | None = None,
        groups: np.ndarray | None = None,
        times: np.ndarray | None = None,
    ) -> "Pairing":
        """`times` are the rows' ranks. Neighbours in time are alike, so they count in blocks."""
        tests = np.concatenate([split.test for split in splits])
        tested, first, repeats = np.unique(tests, return_index=True, return_counts=True)
        shares = repeats * (1.0 if weights is None else weights[tested])
        groupings = [tested if groups is None else groups[tested]]
        if times is not None:
            groupings.append((times[tested] - times[tested].min()) // int(np.sqrt(len(tested))))
        folds = np.repeat(range(len(splits)), [len(split.test) for split in splits])[first]
        trained = np.mean([len(split.training) for split in splits]).clip(min=1)
        sharing = min(1 + len(tested) / trained, _MOST_SHARING) if len(splits) > 1 else 1.0
        groupings = [np.unique(each, return_inverse=True)[1] for each in groupings]
        return cls(tested, shares / shares.sum(), groupings, folds, float(sharing))

    def mean(self, values: np.ndarray) -> Any:
        """Over the tested rows, which are on the first axis."""
        return self.shares @ values[self.tested]

    def difference(self, losses: np.ndarray, others: np.ndarray) -> Difference:
        gaps = losses - others
        mean = float(self.mean(gaps))
        deviations = self.shares * (gaps[self.tested] - mean)
        errors = [
            self._jackknife(deviations, groups) * self._allowance_for_few(groups)
            for groups in self.groupings
        ]
        if self.folds.any():  # one unlucky fit moves all the rows of its fold
            errors.append(self._jackknife(deviations, self.folds))
        return Difference(mean, float(max(errors) * np.sqrt(self.sharing)))

    def _jackknife(self, deviations: np.ndarray, groups: np.ndarray) -> float:
        """The standard error of the mean, from leaving out each group in turn."""
        if not groups.any():
            return np.inf
        shifts = np.bincount(groups, deviations) / (1 - np.bincount(groups, self.shares))
        return float(np.hypot.reduce(shifts) * np.sqrt(1 - 1 / len(shifts)))

    def _allowance_for_few(self, groups: np.ndarray) -> float:
        """The factor that makes two standard errors as rare by chance as with many groups."""
        effective = 1 / np.square(np.bincount(groups, self.shares)).sum()
        if effective > _MANY_GROUPS:
            return 1.0
        return float(stats.t.ppf(stats.norm.cdf(2), max(effective - 1, 1)) / 2)
