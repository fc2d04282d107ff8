"""Draws from a perceptron's version space, by chains of exact flights."""

import math
from functools import partial
from typing import Any

import numpy as np
from scipy import special
from tqdm import tqdm

from ..errors import ConvergenceWarning, warn
from ..parallel.progress import progress_bar
from ..results.diagnostics import mixing
from .bounces import Tally, Walls, travel, walls_of
from .cone import Cone
from .workers import Floats, generators, run_all

CHAINS, WARMUP = 8, 24
FEWEST_DRAWS = 32  # in a chain: fewer cannot be judged
QUARTER_TURN = math.pi / 2
_WORK_OF_A_FLIGHT = 10**7  # margins updated: about 5 ms
_WARMUP_ROUNDS = 6


def sample_cone(
    cone: Cone, chains: int, warmup: int, draws: int, seed: int, progress: bool
) -> tuple[Floats, dict[str, Any]]:
    """(chains, draws, d) weights, and diagnostics. Warns if the chains mix slowly."""
    with progress_bar("version space", chains * (warmup + draws), progress) as bar:
        sampler = _Flights(cone, chains, seed, bar)
        for part in np.array_split(np.arange(warmup), _WARMUP_ROUNDS):
            if len(part):
                sampler.adapt(sampler.run(len(part))[1])
        path, tally = sampler.run(draws)
    diagnostics = _judge(path) | {
        "flight_time": sampler.duration,
        "bounces_per_draw": tally.bounces / (chains * draws),
        "refused": tally.refused / (chains * draws),
    }
    if not diagnostics["converged"]:
        advice = "Draw more samples."
        if sampler.duration < QUARTER_TURN:
            advice = (
                "The space is so thin that flights were cut short. Put the columns on one scale, "
                "or use more noise."
            )
        warn(
            f"The chains mix slowly (R-hat {diagnostics['r_hat']:.2f}, {diagnostics['ess']:.0f} "
            f"effective draws of {chains * draws}), so the draws may not cover the version space. "
            + advice,
            ConvergenceWarning,
        )
    return path, diagnostics


def add_up(tallies: list[Tally]) -> Tally:
    return Tally(*map(sum, zip(*tallies, strict=True)))  # type: ignore[arg-type]


def flight_time(tally: Tally, bounces: float) -> float:
    """A quarter turn, or the shorter time in which about this many bounces occur."""
    return min(QUARTER_TURN, max(tally.time, 1e-15) * bounces / max(tally.bounces, 1e-300))


class _Flights:
    """With many patterns, few walls are ever hit. The flights then bounce off those alone, and one
    that ends beyond another wall is refused: a Metropolis step, so the draws are still exact.
    """

    def __init__(self, cone: Cone, count: int, seed: int, bar: tqdm) -> None:
        self.normals, noise = cone.unit_walls()
        p, d = self.normals.shape
        self.bar, self.duration = bar, QUARTER_TURN
        self.generators = generators(np.random.SeedSequence(seed), count)
        self.points = self._starts(cone, noise)
        self.strays = self.points[:, :d].copy()
        self.is_near = np.full(p, cone.noise > 0 or p <= 12 * d + 256)
        self.walls = walls_of(self.normals, noise) if self.is_near.all() else self._nearest_walls()

    @property
    def bounces(self) -> int:
        """What a flight may take. In a cone that is not thin it takes about p / 2."""
        work = sum(self.walls.normals.shape) + 64
        return max(4 * len(self.normals), _WORK_OF_A_FLIGHT // work)

    def run(self, flights: int) -> tuple[Floats, Tally]:
        path = np.empty((len(self.points), flights, self.normals.shape[1]))
        settings = self.duration, 5 * self.bounces
        loops = [
            partial(travel, self.walls, point[None], own[None], *settings, rng, strays=stray[None])
            for point, own, rng, stray in zip(
                self.points, path, self.generators, self.strays, strict=True
            )
        ]
        return path, add_up(run_all(loops, self.bar))

    def adapt(self, tally: Tally) -> None:
        if not self.is_near.all():
            self.walls = self._nearest_walls()
        self.duration = flight_time(tally, self.bounces)

    def _nearest_walls(self) -> Walls:
        """Add the walls that are closest to each chain, and those that its flights went beyond."""
        d = self.normals.shape[1]
        for margins in np.vstack([self.points, self.strays]) @ self.normals.T:
            self.is_near[np.argsort(margins, kind="stable")[: 4 * d + 32]] = True
        return walls_of(self.normals[self.is_near], distant=self.normals[~self.is_near])

    def _starts(self, cone: Cone, noise: Floats) -> Floats:
        d = self.normals.shape[1]
        if not cone.noise:
            lengths = [math.sqrt(generator.chisquare(d)) for generator in self.generators]
            return np.outer(lengths, cone.inner_point())
        w = cone.best_point().astype(np.float32).astype(np.float64)  # as in inner_point
        log_room = special.log_ndtr(np.einsum("ni,i->n", self.normals, w) / noise)
        tails = [log_room - generator.exponential(size=len(noise)) for generator in self.generators]
        return np.array([np.r_[w, -special.ndtri_exp(tail)] for tail in tails])


def _judge(path: Floats) -> dict[str, Any]:
    """R-hat and ESS of the weight that moves least from one draw to the next, and of |w|."""
    chains, draws, _ = path.shape
    centred = path - path.mean((0, 1))
    with np.errstate(all="ignore"):
        persistence = np.einsum("cti,cti->i", centred[:, 1:], centred[:, :-1]) / np.einsum(
            "cti,cti->i", centred, centred
        )
    length = np.sqrt(np.einsum("cti,cti->ct", path, path))
    r_hat, ess = mixing(np.stack([path[..., persistence.argmax()], length], axis=-1))
    if np.all(path[:, 0] == path[:, -1], axis=1).any():  # a frozen chain
        r_hat, ess = r_hat * np.inf, ess * 0
    is_mixed = r_hat.max() < 1.05 + 6 / draws and ess.min() > min(100, chains * draws / 16)
    return {"converged": bool(is_mixed), "r_hat": float(r_hat.max()), "ess": float(ess.min())}
