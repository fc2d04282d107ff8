"""Decisions by members that each give one label to every query."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit

from ppmodels.inference.parallel.progress import progress_bar

Labels = NDArray[np.intp]
Floats = NDArray[Any]  # NumPy's stubs take a weighted bincount for integers

MOST_LABELLINGS = 2**22
TIE = 1e-12  # masses this close differ only by rounding


def first_best(values: Floats) -> Labels:
    """The first index on the last axis that ties with the greatest value."""
    return np.argmax(values >= values.max(-1, keepdims=True) * (1 - TIE), axis=-1)


class Cells:
    """Members that agree on every query form a cell. Cells are in dictionary order."""

    def __init__(self, votes: Labels, mass: Floats, classes: int) -> None:
        order = np.lexsort(votes.T[::-1])
        votes = votes[order]
        starts = np.flatnonzero(np.r_[True, (votes[1:] != votes[:-1]).any(1)])
        self.labels, self.mass = votes[starts], np.add.reduceat(mass[order], starts)
        self.members = np.diff(starts, append=len(votes))
        self.queries, self.classes = votes.shape[1], classes

    def number_right(self, labels: Labels) -> Floats:
        return np.bincount((self.labels == labels).sum(1), self.mass, self.queries + 1)

    def marginal(self) -> Labels:
        return first_best(self._tally(self.mass))

    def sequential(self) -> Labels:
        labels, mass = self.labels, self.mass
        for query in range(self.queries):
            agree = labels[:, query] == first_best(np.bincount(labels[:, query], mass))
            labels, mass = labels[agree], mass[agree]
        return labels[0]

    def best(self, misses: int, progress: bool) -> tuple[Labels, bool]:
        """The labelling with most mass within `misses` of it, and whether that is proved."""
        if misses == 0:
            return self.labels[first_best(self.mass)], True
        if misses == self.queries:
            return np.zeros(self.queries, dtype=np.intp), True
        voted = [np.flatnonzero(tally) for tally in self._tally(self.mass)]
        # A label that nobody gives can only tie with the best, and then class 0 does so too.
        for options in ([np.union1d(labels, [0]) for labels in voted], voted):
            if math.prod(map(len, options)) <= MOST_LABELLINGS:
                return self._lowered(self._search_all(options, misses), misses), True
        starts = [self.marginal(), self.sequential(), self.best(0, False)[0]]
        found = []
        with progress_bar("decide", len(starts), progress) as bar:
            for start in starts:
                # A blurred edge feels the cells outside the ball, where a sharp one has no slope.
                blurred = self._climb(self._climb(start, misses, 2.0), misses, 0.5)
                found += [self._climb(start, misses), self._climb(blurred, misses)]
                bar.update()
        found = sorted((self._lowered(labels, misses) for labels in found), key=tuple)
        masses = np.array([self.mass[self._misses(labels) <= misses].sum() for labels in found])
        return found[first_best(masses)], False

    def is_too_small(self, labels: Labels, misses: int) -> bool:
        """Nearly every member is alone in a light cell, and few stand behind the answer."""
        alone = (self.members == 1).sum() / self.members.sum()
        behind = self.members[self._misses(labels) <= misses].sum()
        is_few = behind < min(10, self.members.sum() / 2)
        return bool(alone >= 0.8 and self.mass.max() < 0.2 - TIE and is_few)

    def _misses(self, labels: Labels) -> Labels:
        return (self.labels != labels).sum(1)

    def _tally(self, mass: Floats) -> Floats:
        """(queries, classes): the mass that gives each query each label."""
        return np.stack([np.bincount(column, mass, self.classes) for column in self.labels.T])

    def _search_all(self, options: Sequence[Labels], misses: int) -> Labels:
        """The mass near every labelling is the cells' masses convolved with a Hamming ball."""
        sizes = [len(labels) for labels in options]
        place = np.zeros(len(self.labels), dtype=np.intp)
        distance = np.zeros(1, dtype=np.int8)
        for column, labels in zip(self.labels.T, options, strict=True):
            place = place * len(labels) + np.searchsorted(labels, column)
        for size in reversed(sizes):
            distance = np.concatenate([distance] + [distance + 1] * (size - 1))
        spectrum = _transform(np.bincount(place, self.mass, len(distance)), sizes)
        spectrum *= _transform((distance <= misses) * math.sqrt(len(distance)), sizes)
        rest, answer = int(first_best(_transform(spectrum, sizes))), []
        for labels in reversed(options):
            rest, digit = divmod(rest, len(labels))
            answer.append(labels[digit])
        return np.array(answer[::-1])

    def _climb(self, labels: Labels, misses: int, blur: float = 0.0) -> Labels:
        """Change one label at a time, for as long as the mass within `misses` grows."""
        excess = np.arange(self.queries + 1) - misses - 0.5
        worth = expit(-excess / blur) if blur else (excess < 0).astype(np.float64)
        labels, wrong, changed = labels.copy(), self._misses(labels), True
        while changed:
            changed = False
            for query, column in enumerate(self.labels.T):
                others = wrong - (column != labels[query])
                stake = self.mass * (worth[others] - worth[others + 1])
                gain = np.bincount(column, stake, self.classes)
                if gain.max() > gain[labels[query]] * (1 + TIE):
                    labels[query], changed = gain.argmax(), True
                    wrong = others + (column != labels[query])
        return labels

    def _lowered(self, labels: Labels, misses: int) -> Labels:
        """Lower each label in turn as far as costs nothing."""
        labels, wrong = labels.copy(), self._misses(labels)
        for query, column in enumerate(self.labels.T):
            others = wrong - (column != labels[query])
            labels[query] = first_best(
                np.bincount(column, self.mass * (others == misses), self.classes)
            )
            wrong = others + (column != labels[query])
        return labels


def _transform(values: Floats, sizes: Sequence[int]) -> Floats:
    """The Walsh-Hadamard transform, for axes of any size. It is its own inverse.

    Several axes go into each matrix product, which also moves them to the back.
    """
    groups: list[list[int]] = [[]]
    for size in (size for size in sizes if size > 1):
        if math.prod(groups[-1]) * size > 32 and groups[-1]:
            groups.append([])
        groups[-1].append(size)
    for group in groups:
        matrix: Floats = np.ones((1, 1))
        for size in group:
            matrix = np.kron(matrix, _mirror(size))
        values = (values.reshape(len(matrix), -1).T @ matrix).ravel()
    return values


def _mirror(size: int) -> Floats:
    """The reflection that swaps the first axis with the diagonal: Hadamard's matrix, for 2."""
    normal = np.full(size, -1 / math.sqrt(size))
    normal[0] += 1
    return np.eye(size) - 2 * np.outer(normal, normal) / (normal @ normal)
