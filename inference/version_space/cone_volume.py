"""The volume of a perceptron's version space, by SMC whose moves are exact flights."""

import math
from functools import partial

import numpy as np

from .bounces import travel, walls_of
from .chains import QUARTER_TURN, add_up, flight_time
from .cone import Cone
from .smc import Volumes, add_patterns
from .workers import Floats, generators, run_all

TARGET_ERROR = 0.05
_PILOT, _FEWEST = 512, 4096
_MOST_WORK = 6e10  # margins updated: about half a minute on one core
_MOST_NUMBERS = 2**24
_MOST_NOISY_PATTERNS = 1000
_PARTS = 16


def cone_volumes(cone: Cone, particles: int | None, seed: int, progress: bool) -> Volumes:
    """`particles=None` lets a small run say how many reach the target error, within a budget."""
    normals, noise = cone.unit_walls()
    if cone.noise:
        if len(normals) > _MOST_NOISY_PATTERNS:
            raise ValueError(
                f"With noise each row adds a dimension, so volumes stop at {_MOST_NOISY_PATTERNS} "
                "rows. For the evidence, give the process's `conditional` to sample(method='smc')."
            )
        normals = np.hstack([normals, np.diag(noise)])

    def run(count: int, stream: int) -> tuple[Volumes, float]:
        streams = np.random.SeedSequence([seed, stream])
        population = _ConeParticles(normals, count, streams)
        generator = generators(streams, 1)[0]
        return add_patterns(population, len(normals), 200, generator, progress), population.work

    if particles is None:
        pilot, work = run(_PILOT, 1)
        wanted = max(_FEWEST, _PILOT * (pilot.errors[-1] / TARGET_ERROR) ** 2)
        particles = int(min(wanted, _PILOT * _MOST_WORK / work, _MOST_NUMBERS / normals.shape[1]))
        if particles < 2 * _PILOT:
            return pilot
    return run(particles, 2)[0]


class _ConeParticles:
    """A pattern's score is its margin over the sum of the margins before it. A level under that
    score is then one more wall through the origin, and the space is a cone at every stage.
    """

    def __init__(self, normals: Floats, count: int, seed: np.random.SeedSequence) -> None:
        self.normals, self.sums = normals, np.cumsum(normals, axis=0) - normals
        self.generators = generators(seed, _PARTS)
        self.points = self.generators[0].standard_normal((count, normals.shape[1]))
        self.duration, self.work = QUARTER_TURN, 0.0

    def scores(self, start: int, stop: int) -> Floats:
        if stop > start + 1 or start == 0:  # only the signs of these are used
            return self.points @ self.normals[start:stop].T
        # Not by BLAS: a level becomes a wall, so its last digit must not vary with the threads.
        margin, total = np.einsum("ki,ni->nk", self.points, [self.normals[start], self.sums[start]])
        return (margin / total)[:, None]

    def move(self, patterns: int, level: float = 0.0) -> None:
        normals = self.normals[:patterns].copy()
        normals[-1] -= level * self.sums[patterns - 1]
        normals[-1] /= np.hypot.reduce(normals[-1])
        walls, d = walls_of(normals), normals.shape[1]
        bounces = 10 * d + 50  # enough to forget a direction
        loops = [
            partial(
                travel, walls, part, np.empty((len(part), 1, d)), self.duration, 20 * bounces, rng
            )
            for part, rng in zip(np.array_split(self.points, _PARTS), self.generators, strict=True)
        ]
        tally = add_up(run_all(loops))
        self.duration = flight_time(tally, bounces)
        overhead = len(self.points) * (math.prod(normals.shape) / 2 + 40 * d)
        self.work += tally.bounces * (patterns + d + 64) + overhead
