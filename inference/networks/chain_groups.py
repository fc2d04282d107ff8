"""A committee's chains, run in this process or else in groups through joblib.

Each chain has its own random numbers and adapts alone, so the grouping changes no result.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map
from tqdm import tqdm

from ..compiler.contract import Density, State, Streams
from ..density.backends import build_density
from ..optimisers.adam import Adam
from ..parallel.tasks import run_tasks, worker_count
from ..samplers.base import Sampler
from ..samplers.driver import Chains
from .problem import Problem

TRAINING_STEPS = 300
_CHAINS_IN_A_VECTOR = 8  # fewer would take as long


@dataclass(frozen=True)
class Recipe:
    """All that a worker needs to build the density for its own processor, and to sample it."""

    problem: Problem
    noncentred: Collection[str]
    checked_at: Tensor  # points at which a build is verified
    is_trained: Tensor  # the coordinates that Adam moves before the sampler starts
    sampler: Sampler
    gradients_per_draw: int

    @property
    def training_cost(self) -> float:
        """In draws."""
        return TRAINING_STEPS / self.gradients_per_draw


@dataclass
class _Group:
    recipe: Recipe
    starts: Tensor
    streams: Streams
    density: Density | None
    state: State | None = None
    chains: Chains | None = field(default=None, repr=False)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"density": None, "chains": None}  # machine code stays where it is

    def run(
        self, warmup: int, kept: int, thin: int, bar: tqdm | None
    ) -> tuple["_Group", dict[str, Tensor]]:
        chains = self.chains = self.chains or self._resumed(bar)
        if warmup:
            self.recipe.sampler.warm_up(chains, warmup)
        records = chains.run(kept, thin, ("position", "log_density"))
        self.state = chains.state
        return self, records

    def _resumed(self, bar: tqdm | None) -> Chains:
        recipe, z = self.recipe, self.starts
        density = self.density or build_density(
            recipe.problem.joint(recipe.noncentred), recipe.checked_at, recipe.problem.backend
        )
        if self.state is None:
            training = Chains(density, Adam(), z, bar=bar, worth=1 / recipe.gradients_per_draw)
            training.set(rate=Adam.rate * recipe.is_trained)
            training.run(TRAINING_STEPS)
            z = training.state.position
        chains = Chains(density, recipe.sampler, z, self.streams, bar)
        chains.state = self.state or chains.state
        return chains


class ChainGroups:
    def __init__(
        self, recipe: Recipe, density: Density, starts: Tensor, n_jobs: int | None, bar: tqdm
    ) -> None:
        self._n_jobs, self._bar, count = n_jobs, bar, len(starts)
        vectors = math.ceil(count / _CHAINS_IN_A_VECTOR)
        size = _CHAINS_IN_A_VECTOR * math.ceil(vectors / worker_count(n_jobs))
        streams = Streams(np.random.SeedSequence(recipe.problem.seed), count)
        self._groups = [
            _Group(recipe, starts[k : k + size].clone(), streams.only(range(k, k + size)), density)
            for k in range(0, count, size)
        ]

    @property
    def state(self) -> State:
        states: list[Any] = [group.state for group in self._groups]
        return tree_map(lambda *parts: torch.cat(parts), *states)

    def run(self, warmup: int, kept: int, thin: int) -> dict[str, Tensor]:
        """Warm up, then keep the position and log density of every `thin`-th draw."""
        if len(self._groups) == 1:
            return self._groups[0].run(warmup, kept, thin, self._bar)[1]
        share = (self._bar.total - self._bar.n) / len(self._groups)
        tasks = [partial(group.run, warmup, kept, thin, None) for group in self._groups]
        results = run_tasks(tasks, self._n_jobs, lambda _: self._bar.update(share))
        self._groups = [group for group, _ in results]
        return {name: torch.cat([part[name] for _, part in results]) for name in results[0][1]}
