"""What a method returns: a posterior, and the way to predict from it, a few rows at a time."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from ppmodels.estimators.members import (
    member_chunks,
    member_log_density_chunks,
    member_output_chunks,
    member_thetas,
)
from ppmodels.inference.model.chunks import at_once
from ppmodels.inference.model.isolation import isolated
from ppmodels.inference.networks.laplace import Evidence
from ppmodels.inference.results.posterior import Posterior
from ppmodels.likelihoods.table import likelihood_of
from ppmodels.process.contract import Process, Theta, in_float64
from ppmodels.process.sizes import Sizes

_DRAWS = 4096  # from heads that are not normal; a 5% tail's mass is then right to 0.0034


@dataclass(frozen=True)
class Fit:
    """Predicts by the equal mixture of the draws. Chunks are (members, rows, ...).

    It holds no training data, apart from what a pickled posterior leaves behind.
    """

    process: Process
    sizes: Sizes
    posterior: Posterior
    evidence: Evidence | None = None
    relevance: Tensor | None = None  # each input's squared slope

    has_closed_form: ClassVar[bool] = False  # if so, the prediction is not the members' mean

    def member_chunks(self, x: Tensor) -> Iterator[Tensor]:
        """Each member's own outputs, as in `member_outputs`."""
        return member_output_chunks(self.process, self.sizes, self.posterior.samples, x)

    def predictive_chunks(self, x: Tensor) -> Iterator[Tensor]:
        """Outputs whose equal mixture is the prediction."""
        return self.member_chunks(x)

    def log_density_chunks(self, x: Tensor, c: Tensor) -> Iterator[Tensor]:
        """The log densities of that mixture's components."""
        return member_log_density_chunks(self.process, self.sizes, self.posterior.samples, x, c)

    def normal_chunks(self, x: Tensor) -> Iterator[Tensor]:
        """The prediction as a mixture of normals. Other heads give draws, which have no spread."""
        thetas = member_thetas(self.process, self.sizes, self.posterior.samples)
        with in_float64():
            head = self.process.head(x[:1], {name: value[0] for name, value in thetas.items()})
        if likelihood_of(self.process, self.sizes).is_normal(head):
            yield from self.predictive_chunks(x)
            return
        for seed, rows in enumerate(x.split(at_once(2 * _DRAWS))):
            with isolated(seed=seed):
                draws = self._draws(thetas, rows)
            yield torch.stack([draws, torch.zeros_like(draws)], -1)

    def _draws(self, thetas: Theta, x: Tensor) -> Tensor:
        each = -(-_DRAWS // len(next(iter(thetas.values()))))

        def draw(theta: Theta, x: Tensor) -> Tensor:
            return self.process.head(x, theta).sample((each,)).movedim(0, 1)

        return torch.cat(list(member_chunks(draw, thetas, x)), dim=1).movedim(2, 1).flatten(0, 1)


@dataclass(frozen=True, kw_only=True)
class MapFit(Fit):
    restarts: Theta  # where each start ended, as (starts, 1, ...), the most probable first
    log_densities: Tensor  # of those
    mode: Posterior  # the best, with the noise that the evidence set and no wider


def summarise(chunks: Iterable[Tensor], summary: Callable[[Tensor], Tensor], rows: int) -> Tensor:
    """Join the summaries of (members, rows, ...) chunks, and refuse a chunk that holds a NaN."""
    joined, start = torch.empty(0), 0
    for chunk in chunks:
        if chunk.isnan().any():
            row = start + int(chunk.isnan().nonzero()[:, 1].min())
            raise ValueError(
                f"The prediction for row {row} is NaN. Is that row far outside the training data, "
                "or outside what the process allows?"
            )
        part = summary(chunk)
        if start == 0:
            # One buffer: small results kept between large temporaries would fragment the heap.
            joined = part.new_empty(rows, *part.shape[1:])
        joined[start : start + len(part)] = part
        start += len(part)
    return joined


def log_mean_exp(values: Tensor) -> Tensor:
    """The log of the members' mean, from their logs."""
    return values.logsumexp(0) - math.log(len(values))
