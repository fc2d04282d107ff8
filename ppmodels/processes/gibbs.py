"""The Gibbs family: a network's hidden layer is the vector of potentials of a density."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Distribution

from ppmodels.distributions.gibbs.simulation import Potentials
from ppmodels.distributions.gibbs.tilted import NormalMixture, TiltedNormal, log_tilts
from ppmodels.likelihoods.categorical import for_each_class
from ppmodels.likelihoods.normal import constant_noise
from ppmodels.likelihoods.table import DEFAULTS, as_likelihood, task_of
from ppmodels.process.contract import Process
from ppmodels.process.likelihood import Likelihood
from ppmodels.process.sizes import Sizes, Theta

PATH_REACH = 10.0  # standard deviations, past which a linear path is flat, so that a(x) is bounded


class Gibbs(Process):
    """Q(x, c) ∝ b(x) exp(logit_c(x)), where b is a standard normal and a(x) = U(x) W + bias.

        classes       logit_c = a_c(x)                     q(c|x) = softmax(a(x))
        continuous    logit_c = Σ (c a(x) − c²/2) / σ²     q(c|x) = N(a(x), σ²)

    Both heads invert Q exactly, because Q(c) carries the factor Z(c) that normalises Q(x|c).
    Two classes have the logits [0, a]. See Luttrell, "Error measures in adaptive networks" (1990).

    A member of the family supplies the potentials U, and a prior that holds W as "weight_out",
    the bias as "bias_out", and the likelihood's own parameters. If it also holds "weight_path", the
    inputs themselves are further potentials, with those weights. If it holds "output_curve", κ,
    a continuous c has the mean a exp(κ tanh(a/3)) in place of a.
    """

    objectives = ("conditional",)
    vector_targets = True
    standardise_inputs = True
    robust_to = ("wild_cells", "long_tails", "collinearity")
    likelihood: str | Likelihood | None = None

    def potentials(self, x: Tensor, theta: Theta) -> Tensor:
        """U(x), of shape (rows, potentials)."""
        raise NotImplementedError

    def potentials_at(self, theta: Theta) -> Potentials:
        """U as a function of x alone, with its number of inputs and its bounds."""
        raise NotImplementedError

    def hidden_sites(self, theta: Theta) -> list[str]:
        """The entries of θ that training the hidden layer may move. All are unconstrained."""
        raise NotImplementedError

    def noise_inputs(self, U: Tensor) -> Tensor:
        """What the likelihood sees of the potentials, to vary its noise by."""
        return U

    def head(self, x: Tensor, theta: Theta) -> Distribution:
        U = self.potentials(x, theta)
        likelihood = self._likelihood(task_of(theta))
        return likelihood.head(_outputs(x, U, theta), theta, self.noise_inputs(U))

    def cause(self, theta: Theta) -> Distribution:
        """Q(c) ∝ E_b exp(logit_c(x)), by Monte Carlo."""
        x = self.potentials_at(theta).base_draws()
        if self._generative_task(theta) == "classify":
            a = _outputs(x, self.potentials(x, theta), theta)
            return dist.Categorical(logits=log_tilts(for_each_class(a)).logsumexp(0))
        # Completing the square in c leaves N(c; a, σ²) σ exp(a²/2σ²) for each draw of x.
        a, noise = self._moments(x, theta)
        log_weights = log_tilts((noise.log() + (a / noise).square() / 2).sum(-1))
        return NormalMixture(log_weights, a, noise, constant_noise(theta).ndim > 0)

    def effect(self, c: Tensor, theta: Theta) -> Distribution:
        """Q(x|c) = b(x) exp(tilt_c · U(x)) / Z(c)."""
        potentials, weight = self.potentials_at(theta), theta["weight_out"]
        if "weight_path" in theta:
            potentials = _with_path(potentials)
            weight = torch.cat([weight, PATH_REACH * theta["weight_path"]])
        if self._generative_task(theta) == "classify":
            return TiltedNormal(potentials, for_each_class(weight).T, c)
        noise = constant_noise(theta)
        c = (c if noise.ndim else c.unsqueeze(-1)).to(weight.dtype)
        if not theta.keys() & {"weight_noise", "output_curve"}:
            return TiltedNormal.of(potentials, (c / noise**2).to(weight.dtype) @ weight.T)

        def natural_parameters(x: Tensor) -> Tensor:
            a, noise = self._moments(x, theta)
            return torch.cat([a / noise**2, -0.5 / noise**2], dim=-1)

        # A varying σ or a curved a is not linear in U. The logit is in these, with tilt (c, c²).
        potentials = replace(potentials, function=natural_parameters, low=-math.inf, high=math.inf)
        return TiltedNormal.of(potentials, torch.cat([c, c**2], dim=-1))

    def likelihood_for(self, sizes: Sizes) -> Likelihood:
        return self._likelihood(sizes.task)

    @property
    def tasks(self) -> tuple[str, ...]:  # type: ignore[override]
        return tuple(task for task in DEFAULTS if self._likelihood(task).task == task)

    @property
    def standardise_target(self) -> bool:  # type: ignore[override]
        return self._likelihood("regress").standardise_target

    def _likelihood(self, task: str) -> Likelihood:
        return as_likelihood(self.likelihood or DEFAULTS[task])

    def _generative_task(self, theta: Theta) -> str:
        if self.likelihood not in (None, *DEFAULTS.values()):
            raise NotImplementedError(
                f"Only the likelihoods {list(DEFAULTS.values())} have a Gibbs model to simulate."
            )
        return task_of(theta)

    def _moments(self, x: Tensor, theta: Theta) -> tuple[Tensor, Tensor]:
        """a(x) and σ(x), with the targets on a last axis."""
        head: Any = Gibbs.head(self, x, theta)
        if head.event_shape:
            return head.mean, head.stddev
        return head.mean.unsqueeze(-1), head.stddev.unsqueeze(-1)

    def _bounded(self, theta: Theta, inputs: int, low: float, high: float) -> Potentials:
        function, weight = partial(self.potentials, theta=theta), theta["weight_out"]
        return Potentials(function, inputs, low, high, weight.dtype, weight.device)


def _outputs(x: Tensor, U: Tensor, theta: Theta) -> Tensor:
    a = U @ theta["weight_out"] + theta["bias_out"]
    if "weight_path" in theta:
        a = a + x.clamp(-PATH_REACH, PATH_REACH) @ theta["weight_path"]
    if "output_curve" in theta:
        a = a * (theta["output_curve"] * (a / 3).tanh()).exp()
    return a


def _with_path(potentials: Potentials) -> Potentials:
    """The inputs are in units of their reach, since all potentials share one pair of bounds."""

    def function(x: Tensor) -> Tensor:
        return torch.cat([potentials.function(x), (x / PATH_REACH).clamp(-1, 1)], dim=-1)

    low, high = min(potentials.low, -1.0), max(potentials.high, 1.0)
    return replace(potentials, function=function, low=low, high=high)
