"""A network's version space, by elliptical slice sampling (Murray et al., 2010) inside SMC."""

import math
from typing import Any

import numpy as np
from torch import Tensor

from ..errors import ConvergenceWarning, warn
from .networks import Networks
from .smc import OutOfReach, Volumes, add_patterns
from .workers import Floats

FEWEST_PARTICLES = 1000
_MOST_NATS = 20.0
_STEPS, _MOST_STEPS = 8, 48
_TRIES_AT_ONCE = 128


def sample_networks(
    networks: Networks, x: Tensor, c: Tensor, particles: int, seed: int, progress: bool
) -> tuple[Floats, Volumes, dict[str, Any]]:
    """(particles, size) coordinates that classify every row, the volumes, and diagnostics."""
    _refuse_contradictions(x, c)
    generator = np.random.default_rng(seed)
    population = _NetworkParticles(networks, x, c, particles, generator)
    try:
        volumes = add_patterns(population, len(x), _MOST_NATS, generator, progress)
    except OutOfReach as error:
        raise ValueError(
            f"{error} The data are not separable by this network, or only by a share of its prior "
            "too small to find. Use more hidden units, or a noise model: Classifier(Network())."
        ) from None
    converged = bool(volumes.errors[-1] < 0.75)
    if not converged:
        warn(
            "The particles mix slowly: they descend from a few of the first, and the log volume is "
            f"uncertain by {volumes.errors[-1]:.1f} nats or more. Raise num_particles, standardise "
            "the columns, or use fewer rows.",
            ConvergenceWarning,
        )
    diagnostics = {"converged": converged, "evaluations": population.evaluations}
    return generator.permutation(population.points), volumes, diagnostics


def _refuse_contradictions(x: Tensor, c: Tensor) -> None:
    _, first, group = np.unique(x.flatten(1), axis=0, return_index=True, return_inverse=True)
    twins = first[group.ravel()]
    if len(rows := np.flatnonzero(c.numpy() != c.numpy()[twins])):
        raise ValueError(
            f"The data are not separable: rows {twins[rows[0]]} and {rows[0]} are equal but their "
            "labels differ. Use a noise model, such as Classifier(Network())."
        )


class _NetworkParticles:
    def __init__(
        self, networks: Networks, x: Tensor, c: Tensor, count: int, generator: np.random.Generator
    ) -> None:
        self.networks, self.x, self.c, self.generator = networks, x, c, generator
        self.points = generator.standard_normal((count, networks.size))
        self.width, self.evaluations = 2 * math.pi, 0
        self.rows_compiled = 0

    def scores(self, start: int, stop: int) -> Floats:
        return self.networks.margins(self.points, self.x[start:stop], self.c[start:stop])

    def move(self, patterns: int, level: float = 0.0) -> None:
        """Step until the points have half forgotten where they were, or the steps run out."""
        if patterns > self.rows_compiled:  # most moves come early, when few rows are needed
            rows = self.rows_compiled = max(4 * patterns, 64)
            self.errors = self.networks.error_counter(self.x[:rows], self.c[:rows])
        before = self.points - self.points.mean(0)
        for _ in range(0, _MOST_STEPS, _STEPS):
            self._steps(patterns, level)
            if np.mean(before * self.points) < 0.3 * np.mean(before**2):
                return

    def _steps(self, patterns: int, level: float) -> None:
        """Each point takes the same number of steps, at its own pace, so that none waits.

        Stopping after a number of tries instead would favour the places where steps are slow.
        """
        z, random = self.points, self.generator
        other, (low, high) = np.empty_like(z), np.empty((2, len(z)))
        steps_left, is_fresh = np.full(len(z), _STEPS), np.ones(len(z), dtype=bool)
        tries = 0
        while len(busy := np.flatnonzero(steps_left)):
            fresh = busy[is_fresh[busy]]
            other[fresh] = random.standard_normal((len(fresh), z.shape[1]))
            low[fresh] = -self.width * random.random(len(fresh))
            high[fresh] = low[fresh] + self.width
            # The angles that follow a failure are known in advance, so stragglers try several.
            angles = np.empty((min(max(_TRIES_AT_ONCE // len(busy), 1), 8), len(busy)))
            for angle in angles:
                angle[:] = random.uniform(low[busy], high[busy])
                low[busy] = np.where(angle < 0, angle, low[busy])
                high[busy] = np.where(angle < 0, high[busy], angle)
            tried = z[busy] * np.cos(angles)[..., None] + other[busy] * np.sin(angles)[..., None]
            errors = self.errors(tried.reshape(-1, z.shape[1]), patterns, level)
            is_inside = (errors == 0).reshape(angles.shape)
            first, has_moved = is_inside.argmax(0), is_inside.any(0)
            z[busy[has_moved]] = tried[first, np.arange(len(busy))][has_moved]
            is_fresh[busy] = has_moved | (high[busy] - low[busy] < 1e-14)
            steps_left[busy] -= is_fresh[busy]
            tries += int(np.where(has_moved, first + 1, len(angles)).sum())
        self.evaluations += tries
        # A bracket that is shrunk about once a step wastes few tries, and still reaches far.
        self.width = min(self.width * math.exp(2.0 - tries / (_STEPS * len(z))), 2 * math.pi)
