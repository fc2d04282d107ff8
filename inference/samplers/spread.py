"""Chains that take their steps in joblib's workers, and give the serial result.

Only `run` is shared out. Whatever couples the chains, such as a pooled warm-up or SMC's
resampling, happens between runs and in the caller, which always holds the whole state.
"""

import pickle
import threading
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from ..compiler.contract import Density, State, with_tensors
from ..density.backends import rebuilt
from ..density.torch_backend import EagerDensity
from ..errors import warn
from ..parallel.tasks import pickled, run_tasks, worker_count
from .driver import Chains


def spread(chains: Chains, n_jobs: int | None) -> Chains:
    """Chains that take the place of these, and run on the workers if there are any."""
    if worker_count(n_jobs) == 1 or chains.density.backend == "torch":
        return chains
    twin = object.__new__(_SpreadChains)
    vars(twin).update(vars(chains), n_jobs=n_jobs)
    return twin


def warn_if_not_spread(backend: str, n_jobs: int | None) -> None:
    if backend == "torch" and worker_count(n_jobs) > 1:
        warn(
            "The chains ran in this process, and not on the workers. The torch back end computes "
            "them all in one batch, and splitting it would change the draws."
        )


class _Job(NamedTuple):
    """What a worker builds chains from. It is kept as bytes, by which they are found again."""

    source: bytes
    backend: str
    sampler: bytes
    size: int
    own: range  # the chains that matter, if there are others


class _SpreadChains(Chains):
    n_jobs: int | None

    def run(self, draws: int, thin: int = 1, fields: tuple[str, ...] = ()) -> dict[str, Tensor]:
        count = len(self.state.position)
        workers = min(worker_count(self.n_jobs), count)
        if workers == 1 or not draws:
            return super().run(draws, thin, fields)
        recipe = pickled(self.density.source), self.density.backend, pickled(self.sampler)
        places, tasks = self.streams.places(), []
        for share in np.array_split(np.arange(count), workers):
            rows, own = share, range(len(share))
            if self.density.backend == "eager":
                rows, own = np.arange(count).clip(*share[[0, -1]]), range(share[0], share[-1] + 1)
            state = tree_map(lambda x, rows=rows: x[rows], self.state)
            job = _Job(*recipe, len(rows), own)
            tasks.append(partial(_advance, job, state, places[rows], (draws, thin, fields)))
        results = run_tasks(tasks, self.n_jobs)
        tensors, records = tree_map(lambda *parts: torch.cat(parts), *(x[0] for x in results))
        self.state = with_tensors(self.state, tensors)
        self.streams.move_to(np.concatenate([x[1] for x in results]))
        self.draws += draws * thin
        self._count(sum(x[2] for x in results))
        if self.bar is not None:
            self.bar.update(min(self.worth * draws * thin, self.bar.total - self.bar.n))
        return records


class _OwnRows(EagerDensity):
    """Torch rounds a batch differently for each size. So a worker steps a batch of the full size,
    filled up with copies of its own chains, and runs the model, which is the work, only for those.
    """

    def __call__(self, z: Tensor) -> tuple[Tensor, Tensor]:
        values, gradients = super().__call__(z[self.counted])
        rows = (torch.arange(len(z)) - self.counted.start).clamp(0, len(values) - 1)
        return values[rows], gradients[rows]


@lru_cache(maxsize=1)
def _density(source: bytes, backend: str) -> Density:
    return rebuilt(pickle.loads(source), backend)


@lru_cache(maxsize=8)
def _chains(job: _Job, thread: int) -> Chains:
    """Built once for many runs. Each thread has its own, since a run moves them."""
    density = _density(job.source, job.backend)
    function, points = density.source
    if job.backend == "eager":
        density = _OwnRows(function, points[0])
        density.counted = slice(job.own.start, job.own.stop)
    return Chains(density, pickle.loads(job.sampler), points[0].expand(job.size, -1))


def _advance(
    job: _Job, state: State, places: np.ndarray, request: Any
) -> tuple[Any, np.ndarray, int]:
    chains, own = _chains(job, threading.get_ident()), slice(job.own.start, job.own.stop)
    chains.state = state
    chains.streams.move_to(places)
    chains.gradients = 0
    records = chains.run(*request)
    found = tree_map(lambda x: x[own].clone(), (tree_leaves(chains.state), records))
    return found, chains.streams.places()[own], chains.gradients
