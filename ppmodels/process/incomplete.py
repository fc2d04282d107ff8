"""The joint model of rows that lack some inputs (NaN in x), or their target (NaN or −1 in c)."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Distribution, constraints

from ppmodels.process.contract import Process, theta_for
from ppmodels.process.sizes import Sizes, Theta

UNLABELLED = -1


def is_labelled(c: Tensor) -> Tensor:
    """(rows,)"""
    is_known = ~c.isnan() if c.is_floating_point() else c != UNLABELLED
    return is_known.all(-1) if c.ndim > 1 else is_known


@dataclass(frozen=True)
class IncompleteModel:
    """p(θ) Π Q(known inputs) q(c | known inputs), with no second factor for an unlabelled row."""

    process: Process
    has_missing_inputs: bool

    def __call__(self, x: Tensor, c: Tensor | None = None, *, sizes: Sizes) -> Tensor:
        theta = theta_for(self.process, x, c, sizes, None)
        values, known = _split(x) if self.has_missing_inputs else (x, None)
        log_density, head = self.process.marginalised(values, known, theta)
        with pyro.plate("rows", len(x), dim=-1):
            if c is None:  # to be drawn, given the known inputs
                return pyro.sample("c", head)  # type: ignore[arg-type]
            pyro.sample("c", head.mask(is_labelled(c)), obs=c)  # type: ignore[attr-defined]
            pyro.sample("x", _Evaluated(log_density, x.shape[1:]), obs=x)
        return c


def head_for(process: Process, x: Tensor) -> Callable[[Tensor, Theta], Distribution]:
    """The process's head, or if x has missing values, the one that sums them out."""
    if not x.isnan().any():
        return process.head

    def head(x: Tensor, theta: Theta) -> Distribution:
        values, known = _split(x)
        summed = process.marginalised(values, known, theta)[1]
        if not isinstance(summed, torch.distributions.Categorical):
            return summed
        # A process's own head may be simpler than Bayes' rule, and it decides for complete rows.
        own: Any = process.head(values, theta)
        is_complete = known.all(-1, keepdim=True)
        return dist.Categorical(logits=torch.where(is_complete, own.logits, summed.logits))

    return head


def _split(x: Tensor) -> tuple[Tensor, Tensor]:
    known = ~x.isnan()
    return torch.where(known, x, 0), known


class _Evaluated(dist.TorchDistribution):
    """A density that has already been computed at the rows that it will be given."""

    arg_constraints: dict[str, constraints.Constraint] = {}  # noqa: RUF012
    support = constraints.real_vector

    def __init__(self, log_density: Tensor, event_shape: torch.Size) -> None:
        self.log_density = log_density
        super().__init__(log_density.shape, event_shape, validate_args=False)

    def log_prob(self, value: Tensor) -> Tensor:
        return self.log_density
