"""Sequential Monte Carlo that adds patterns one at a time. The volume is Π surviving fractions."""

import math
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from ..parallel.progress import progress_bar
from .workers import Floats

_FEWEST_SURVIVORS = 0.25  # a pattern that would leave a smaller share is brought in by stages
_MOVE_BELOW = 0.6
_PATTERNS_AT_ONCE = 64


class Population(Protocol):
    """Equally weighted draws from the prior, given the patterns that have been added."""

    points: Floats

    def scores(self, start: int, stop: int) -> Floats:
        """(points, patterns): positive where a point classifies a pattern, and higher is nearer."""

    def move(self, patterns: int, level: float = 0.0) -> None:
        """Mix, keeping the first `patterns` scores above 0; but the last of them above `level`."""


class OutOfReach(ValueError):
    """No particle could be brought to classify a pattern."""

    def __init__(self, pattern: int) -> None:
        super().__init__(f"No weights were found that classify row {pattern} and those before it.")
        self.pattern = pattern


@dataclass(frozen=True)
class Volumes:
    """The log volume after 0, 1, …, p patterns, with standard errors."""

    logs: Floats
    errors: Floats


def add_patterns(
    population: Population,
    patterns: int,
    most_nats: float,
    generator: np.random.Generator,
    progress: bool,
) -> Volumes:
    """Leave the population in the version space. No pattern may cost more than `most_nats`."""
    survivors = _Survivors(population, generator)
    logs, errors = np.zeros((2, patterns + 1))
    with progress_bar("volume", patterns, progress) as bar:
        n = 0
        while n < patterns:
            for scores in population.scores(n, min(n + _PATTERNS_AT_ONCE, patterns)).T:
                if np.mean(survivors.is_alive & (scores > 0)) < _FEWEST_SURVIVORS:
                    survivors.bring_in(n, logs[n] - most_nats)
                    has_moved = True
                else:
                    survivors.keep(scores > 0)
                    has_moved = False
                n += 1
                logs[n], errors[n] = survivors.log_volume, survivors.error()
                bar.update()
                if survivors.is_alive.mean() < _MOVE_BELOW or n == patterns:
                    survivors.renew(n)
                    has_moved = True
                if has_moved:
                    break
    return Volumes(logs, errors)


class _Survivors:
    def __init__(self, population: Population, generator: np.random.Generator) -> None:
        self.population, self.generator = population, generator
        self.size = len(population.points)
        self.is_alive = np.ones(self.size, dtype=bool)
        self.founders = np.arange(self.size)
        self.log_volume = self.least_variance = self.copying_variance = 0.0

    def keep(self, survives: NDArray[np.bool_]) -> None:
        before = self.is_alive.sum()
        self.is_alive &= survives
        self.log_volume += math.log(self.is_alive.sum() / before)
        self.least_variance += 1 / self.is_alive.sum() - 1 / before

    def renew(self, patterns: int, level: float = 0.0) -> None:
        """Copy the survivors as evenly as possible, and move the copies apart."""
        survivors = self.generator.permutation(np.flatnonzero(self.is_alive))
        parents = np.resize(survivors, self.size)
        extra = self.size / len(survivors) % 1
        self.copying_variance += len(survivors) * extra * (1 - extra) / self.size**2
        self.population.points = self.population.points[parents]
        self.founders, self.is_alive[:] = self.founders[parents], True
        self.population.move(patterns, level)

    def bring_in(self, pattern: int, least_log_volume: float) -> None:
        """Raise a level under the pattern's score, losing half the points a time, until it is 0."""
        if not self.is_alive.all():
            self.renew(pattern)
        while True:
            scores = self.population.scores(pattern, pattern + 1)[:, 0]
            if np.mean(scores > 0) >= _FEWEST_SURVIVORS:
                return self.keep(scores > 0)
            # Midway between two scores, so that rounding cannot put a survivor below the level.
            level = float(np.sort(scores)[self.size // 2 - 1 :][:2].mean())
            if self.log_volume < least_log_volume or not np.any(scores > level):
                raise OutOfReach(pattern)
            self.keep(scores > level)
            self.renew(pattern + 1, level)

    def error(self) -> float:
        """From how unevenly the survivors descend from the first points (Chan and Lai, 2013).

        That shows slow mixing too. It is never put below the error of independent draws.
        """
        shares = np.bincount(self.founders[self.is_alive]) / self.is_alive.sum()
        unevenness = min(shares @ shares, 1 - 1 / self.size)
        variance = math.log((1 - 1 / self.size) / (1 - unevenness)) - self.copying_variance
        return math.sqrt(max(variance, self.least_variance))
