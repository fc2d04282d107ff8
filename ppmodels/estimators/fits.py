"""What a method returns: a posterior, and the way to predict from it, a few rows at a time."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution

from ppmodels.estimators.long_tables import Rows
from ppmodels.estimators.members import (
    eager_chunks,
    member_chunks,
    member_log_density_chunks,
    member_output_chunks,
    member_outputs,
    member_thetas,
)
from ppmodels.inference.errors import BadRow
from ppmodels.inference.model.chunks import at_once
from ppmodels.inference.model.isolation import isolated
from ppmodels.inference.networks.laplace import Evidence
from ppmodels.inference.results.posterior import Posterior
from ppmodels.likelihoods.closed_form import ClosedForm
from ppmodels.likelihoods.own_head import closed_form_of
from ppmodels.likelihoods.table import likelihood_of
from ppmodels.process.contract import Process, Theta, in_float64
from ppmodels.process.incomplete import head_for
from ppmodels.process.sizes import Sizes

_DRAWS = 4096  # from heads with no closed form; a 5% tail's mass is then right to 0.0034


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

    def components(self, x: Tensor) -> tuple[ClosedForm | None, Iterator[Tensor]]:
        """A regression's mixture, as a closed form and its parameters; or else None, and draws."""
        form = closed_form_of(likelihood_of(self.process, self.sizes), self.first_head(x))
        if form is None:
            return None, self.draw_chunks(x, _DRAWS, seed=0)
        head = head_for(self.process, x)
        chunks = member_chunks(lambda theta, x: form.parameters(head(x, theta)), self._thetas, x)
        if not self.has_closed_form:
            return form, chunks
        moments = torch.cat(list(self.predictive_chunks(x)), 1)
        return form, iter([torch.cat([moments, torch.cat(list(chunks), 1)[..., 2:]], -1)])

    def first_head(self, x: Tensor) -> Distribution:
        """One member's head at one row, to tell of what kind they all are."""
        first = {name: values[:1, :1] for name, values in self.posterior.samples.items()}
        thetas = member_thetas(self.process, self.sizes, first)
        with in_float64():
            return head_for(self.process, x)(x[:1], {k: v[0] for k, v in thetas.items()})

    def draw_chunks(self, x: Rows, count: int, seed: int) -> Iterator[Tensor]:
        """(count, rows, ...) draws of c. A draw is from the same member in every row."""
        generator, thetas = np.random.default_rng(seed), self._thetas
        members = len(next(iter(thetas.values())))
        used, each = generator.permutation(members)[:count], -(-count // members)
        thetas = {name: values[used] for name, values in thetas.items()}

        def draw(head: Callable[..., Distribution], theta: Theta, x: Tensor) -> Tensor:
            return head(x, theta).sample((each,)).movedim(0, 1)

        for rows in x.split(at_once(4 * count)):
            with isolated(seed=int(generator.integers(2**31))):
                from_head = partial(draw, head_for(self.process, rows))
                draws = torch.cat(list(eager_chunks(from_head, thetas, [rows])), 1)
            draws = draws.movedim(2, 0).flatten(0, 1)[:count]
            yield self._widened(draws, rows) if self.has_closed_form else draws

    def _widened(self, draws: Tensor, x: Tensor) -> Tensor:
        """From the only member's head to the closed form, which is that head stretched."""
        mean, wide = torch.cat(list(self.predictive_chunks(x)), 1)[0].unbind(-1)
        narrow = member_outputs(self.process, self.sizes, self.posterior.samples, x)[0, ..., 1]
        return mean + (draws - mean) * wide / narrow

    @property
    def _thetas(self) -> Theta:
        return member_thetas(self.process, self.sizes, self.posterior.samples)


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
            raise BadRow(
                "The prediction for {row} is NaN. Is that row far outside the training data, or "
                "outside what the process allows?",
                start + int(chunk.isnan().nonzero()[:, 1].min()),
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
