"""A committee's chains, run in this process or else in groups through joblib.

Each chain has its own random numbers and adapts alone, so the grouping changes no result.
"""

import copy
import math
from functools import partial
from operator import itemgetter

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map
from tqdm import tqdm

from ..compiler.contract import State, Streams
from ..methods.engine import Engine
from ..parallel.tasks import run_tasks, worker_count
from ..samplers.base import Sampler
from ..samplers.driver import Chains
from .row_model import CHAINS_IN_A_VECTOR

Records = dict[str, Tensor]


class ChainGroups:
    """Stands in for `chains`, and keeps their state up to date wherever they have run."""

    def __init__(self, engine: Engine, chains: Chains, n_jobs: int | None) -> None:
        self._engine, self._chains, self._n_jobs = engine, chains, n_jobs
        self.bar: tqdm | None = None
        count = len(chains.state.position)
        size = CHAINS_IN_A_VECTOR * math.ceil(count / CHAINS_IN_A_VECTOR / worker_count(n_jobs))
        self._groups = [slice(first, first + size) for first in range(0, count, size)]
        streams = Streams(np.random.SeedSequence(engine.seed), count)
        self._streams = [streams.only(range(count)[group]) for group in self._groups]

    @property
    def sampler(self) -> Sampler:
        return self._chains.sampler

    @property
    def state(self) -> State:
        return self._chains.state

    def fork(self) -> "ChainGroups":
        twin = copy.copy(self)
        twin._chains = self._chains.fork()
        return twin

    def run(self, draws: int, thin: int, fields: tuple[str, ...], warmup: int = 0) -> Records:
        """As `Chains.run`, after so many draws of warm-up."""
        stretch = warmup, draws, thin, fields
        if len(self._groups) == 1:
            self._chains.bar = self.bar
            return _advance(self._chains, *stretch)
        states = [tree_map(itemgetter(group), self.state) for group in self._groups]
        tasks = [
            partial(_advance_in_a_worker, self._engine, self.sampler, state, streams, stretch)
            for state, streams in zip(states, self._streams, strict=True)
        ]
        share = (warmup + draws * thin) / len(tasks)
        results = run_tasks(tasks, self._n_jobs, lambda _: self.bar and self.bar.update(share))
        samplers, streams, found = zip(*results, strict=True)
        self._chains.state, records = tree_map(lambda *parts: torch.cat(parts), *found)
        self._streams = list(streams)
        if samplers[0] != self.sampler:  # a warm-up may hand over to another
            self._chains.switch(samplers[0])
        return records


def _advance(
    chains: Chains, warmup: int, draws: int, thin: int, fields: tuple[str, ...]
) -> Records:
    if warmup:
        chains.sampler.warm_up(chains, warmup)
    return chains.run(draws, thin, fields)


def _advance_in_a_worker(
    engine: Engine,
    sampler: Sampler,
    state: State,
    streams: Streams,
    stretch: tuple[int, int, int, tuple[str, ...]],
) -> tuple[Sampler, Streams, tuple[State, Records]]:
    """It compiles for its own processor, and leaves its arguments as they were."""
    streams = copy.deepcopy(streams)
    chains = Chains(engine.compile(), sampler, state.position, streams)
    chains.state = state
    records = _advance(chains, *stretch)
    return chains.sampler, streams, (chains.state, records)
