"""From a regression's y to the c that its process sees, and back."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ppmodels.estimators.scaling import Scaling
from ppmodels.estimators.stand_ins import stand_in
from ppmodels.likelihoods.closed_form import mixture_moments
from ppmodels.likelihoods.table import has_default_noise, likelihood_of
from ppmodels.process.contract import Process
from ppmodels.process.likelihood import Likelihood
from ppmodels.process.sizes import Sizes

# A later target may be negative after all. It is charged this much, in nats, and not infinitely.
_SURPRISE = math.log(1000)


@dataclass(frozen=True)
class Target:
    """y = bend(u), or exp(u) if `is_log`, where u = mean + scale × c.

    The bend keeps a target positive: bend(u) is u above the knee, and knee × exp(u / knee − 1)
    below. No training target lies below the knee, so the fit is the same as without it. A knee at
    0 makes it max(u, 0), and one at −∞ leaves that column alone.
    """

    scaling: Scaling
    is_log: bool = False
    knee: Tensor | None = None

    @classmethod
    def learn(cls, process: Process, y: Tensor, weights: NDArray[np.float64] | None) -> "Target":
        """From the labelled rows."""
        likelihood, y = stated_likelihood(process), y.reshape(len(y), -1)
        if len(bad := y[~likelihood.allows(y)]):
            raise ValueError(
                f"The likelihood {type(likelihood).__name__} is for {likelihood.allowed}, but y "
                f"has the value {float(bad[0]):g}. Correct it, or choose another likelihood."
            )
        if not process.standardise_target:
            return cls(Scaling.none(y.shape[1]))
        values = stand_in(y.double().log() if likelihood.log_target else y, weights)
        scaling, least = Scaling.of(likelihood.typical(values)), y.amin(0).double()
        if not (has_default_noise(process) and (least >= 0).any()):
            return cls(scaling, likelihood.log_target)
        knee = torch.where(least >= 0, least.minimum(scaling.scale), -math.inf)
        return cls(scaling, knee=knee)

    @classmethod
    def saved(cls, process: Process, scaling: Scaling, knee: Tensor | None) -> "Target":
        return cls(scaling, stated_likelihood(process).log_target, knee)

    def for_training(self, y: Tensor) -> Tensor:
        # Exact zeros would drive the noise scale to zero. A constant's scale is its rounding
        # error, so unit noise stands for a constant that is known to within that error.
        noise = torch.tensor(np.random.default_rng(0).standard_normal(tuple(y.shape)))
        return torch.where(self.scaling.constant, noise, self.standardise(y))

    def for_scoring(self, y: Tensor, process: Process) -> tuple[Tensor, Tensor]:
        """c, and what to add to its log density for that of y: −∞ if y is impossible."""
        is_allowed = stated_likelihood(process).allows(y)
        log_slope = self.log_slope(y).where(is_allowed.reshape(len(y), -1).all(1), -math.inf)
        return self.standardise(y.where(is_allowed, 1)), log_slope

    def standardise(self, y: Tensor) -> Tensor:
        u = y.double().log() if self.is_log else y.double()
        if self.knee is not None:
            u = torch.where((y > 0) & (y < self.knee), self.knee * (1 + (u / self.knee).log()), u)
        return self.scaling.standardise(u)

    def restore(self, c: Tensor) -> Tensor:
        u = self.scaling.restore(c)
        return u.exp() if self.is_log else self.bend(u)

    def log_slope(self, y: Tensor) -> Tensor:
        """(rows,): log |dc/dy|, which turns a density of c into one of y."""
        y = y.double().reshape(len(y), -1)
        slope = -y.log() if self.is_log else torch.zeros_like(y)
        if self.knee is not None:
            below = torch.where(y > 0, (self.knee / y).log(), -_SURPRISE)
            slope = torch.where(y < self.knee, below, slope)
        return (slope - self.scaling.scale.log()).sum(-1)

    def log_unit(self, c: Tensor, weights: NDArray[np.float64] | None) -> float:
        """The mean of log |dy/dc| over the training rows."""
        if not self.is_log:
            return float(self.scaling.scale.log().sum())
        return -float(np.average(self.log_slope(self.restore(c)).numpy(), weights=weights))

    def bend(self, u: Tensor) -> Tensor:
        if self.knee is None:
            return u
        return torch.where(u < self.knee, self.knee * (u / self.knee - 1).exp(), u)

    def moments(self, outputs: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The members' means and standard deviations, and the origin and unit that these are in."""
        means, stds = outputs[..., 0], outputs[..., 1]
        origin, unit = self.scaling.mean, self.scaling.scale
        if not self.is_log:
            return means, stds, origin, unit
        variances = (unit * stds).square()
        means = (unit * means + variances / 2).exp()
        return means, means * variances.expm1().sqrt(), 0 * origin, origin.exp()

    def mean_and_std(self, outputs: Tensor) -> Tensor:
        """Of the members' mixture, in y's units, on a last axis.

        The fit matched both to y's own, so the bend has no say but to keep the mean positive.
        """
        means, stds, origin, unit = self.moments(outputs)
        mean, std = mixture_moments(means, stds)
        return torch.stack([self.bend(origin + unit * mean), unit * std], -1)


def stated_likelihood(process: Process) -> Likelihood:
    """The one that was asked for by name or as an object. Any other takes y as it is."""
    if getattr(process, "likelihood", None) is None:
        return Likelihood()
    return likelihood_of(process, Sizes(1))
