"""The Gibbs family: a network's hidden layer is the vector of potentials of a density."""

import math
from dataclasses import replace
from functools import partial

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Distribution

from ppmodels.distributions.simulation import Potentials
from ppmodels.distributions.tilted import NormalMixture, TiltedNormal, log_tilts
from ppmodels.process.contract import Process, Theta
from ppmodels.processes.layers import for_each_class


class Gibbs(Process):
    """Q(x, c) ∝ b(x) exp(logit_c(x)), where b is a standard normal and a(x) = U(x) W + bias.

        classes       logit_c = a_c(x)                     q(c|x) = softmax(a(x))
        continuous    logit_c = Σ (c a(x) − c²/2) / σ²     q(c|x) = N(a(x), σ²)

    Both heads invert Q exactly, because Q(c) carries the factor Z(c) that normalises Q(x|c).
    Two classes have the logits [0, a]. See Luttrell, "Error measures in adaptive networks" (1990).

    A member of the family supplies the potentials U, and a prior that holds W as "weight_out",
    the bias as "bias_out" and, if c is continuous, the sites of `draw_noise`. If it also holds V as
    "weight_noise", σ becomes σ exp(U(x) V).
    """

    tasks = ("classify", "regress")
    objectives = ("conditional",)
    vector_targets = True

    def potentials(self, x: Tensor, theta: Theta) -> Tensor:
        """U(x), of shape (rows, potentials)."""
        raise NotImplementedError

    def _potential_range(self, theta: Theta) -> tuple[float, float]:
        """Bounds on every potential, which make rejection sampling possible if finite."""
        raise NotImplementedError

    def _hidden_sites(self, theta: Theta) -> list[str]:
        """The sites that training the hidden layer may move. All are unconstrained."""
        raise NotImplementedError

    def _inputs(self, theta: Theta) -> int:
        raise NotImplementedError

    def head(self, x: Tensor, theta: Theta) -> Distribution:
        a, noise = self._outputs(x, theta)
        if noise is None:
            return dist.Categorical(logits=for_each_class(a))
        if "noise_ratio" in theta:
            return dist.Normal(a, noise).to_event(1)
        return dist.Normal(a.squeeze(-1), noise.squeeze(-1))

    def cause(self, theta: Theta) -> Distribution:
        """Q(c) ∝ E_b exp(logit_c(x)), by Monte Carlo."""
        a, noise = self._outputs(self._potentials_at(theta).base_draws(), theta)
        if noise is None:
            return dist.Categorical(logits=log_tilts(for_each_class(a)).logsumexp(0))
        # Completing the square in c leaves N(c; a, σ²) σ exp(a²/2σ²) for each draw of x.
        log_weights = log_tilts((noise.log() + (a / noise).square() / 2).sum(-1))
        return NormalMixture(log_weights, a, noise.expand_as(a), "noise_ratio" in theta)

    def effect(self, c: Tensor, theta: Theta) -> Distribution:
        """Q(x|c) = b(x) exp(tilt_c · U(x)) / Z(c)."""
        potentials, weight = self._potentials_at(theta), theta["weight_out"]
        if (noise := _noise(theta)) is None:
            return TiltedNormal(potentials, for_each_class(weight).T, c)
        c = (c if noise.ndim else c.unsqueeze(-1)).to(weight.dtype)
        if "weight_noise" not in theta:
            return TiltedNormal.of(potentials, (c / noise**2).to(weight.dtype) @ weight.T)

        def natural_parameters(x: Tensor) -> Tensor:
            a, noise = self._outputs(x, theta)
            assert noise is not None
            return torch.cat([a / noise**2, -0.5 / noise**2], dim=-1)

        # The logit is no longer linear in U, but it is in these, with the tilt (c, c²).
        potentials = replace(potentials, function=natural_parameters, low=-math.inf, high=math.inf)
        return TiltedNormal.of(potentials, torch.cat([c, c**2], dim=-1))

    def _outputs(self, x: Tensor, theta: Theta) -> tuple[Tensor, Tensor | None]:
        """a(x), and σ(x) if c is continuous."""
        U, noise = self.potentials(x, theta), _noise(theta)
        if noise is not None and "weight_noise" in theta:
            noise = noise * (U @ theta["weight_noise"]).exp()
        return U @ theta["weight_out"] + theta["bias_out"], noise

    def _potentials_at(self, theta: Theta) -> Potentials:
        """U as a function of x alone."""
        function = partial(self.potentials, theta=theta)
        weight = theta["weight_out"]
        low, high = self._potential_range(theta)
        return Potentials(function, self._inputs(theta), low, high, weight.dtype, weight.device)


def _noise(theta: Theta) -> Tensor | None:
    """σ in the shape of c, with `noise_scale` as its geometric mean. None for classes."""
    if "noise_ratio" not in theta:
        return theta.get("noise_scale")
    log_ratio = theta["noise_ratio"].log()
    return theta["noise_scale"] * (log_ratio - log_ratio.mean()).exp()
