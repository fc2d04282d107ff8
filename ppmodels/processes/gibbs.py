"""The Gibbs family: a network's hidden layer is the vector of potentials of a density."""

from functools import partial

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Distribution

from ppmodels.process import Process, Theta
from ppmodels.processes.simulation import Potentials
from ppmodels.processes.tilted import NormalMixture, TiltedNormal, log_tilts


class Gibbs(Process):
    """Q(x, c) ∝ b(x) exp(logit_c(x)), where b is a standard normal and a(x) = U(x) W + bias.

        classes       logit_c = a_c(x)                     q(c|x) = softmax(a(x))
        continuous    logit_c = (c a(x) − c²/2) / σ²       q(c|x) = N(a(x), σ²)

    Both heads invert Q exactly, because Q(c) carries the factor Z(c) that normalises Q(x|c).
    Two classes have the logits [0, a]. See Luttrell, "Error measures in adaptive networks" (1990).

    A member of the family supplies the potentials U, and a prior that holds W as "weight_out",
    the bias as "bias_out" and, if c is continuous, σ as "noise_scale".
    """

    tasks = ("classify", "regress")

    def _potentials(self, x: Tensor, theta: Theta) -> Tensor:
        """U(x), of shape (rows, potentials)."""
        raise NotImplementedError

    def _potential_range(self, theta: Theta) -> tuple[float, float]:
        """Bounds on every potential, which make rejection sampling possible if finite."""
        raise NotImplementedError

    def _inputs(self, theta: Theta) -> int:
        raise NotImplementedError

    def head(self, x: Tensor, theta: Theta) -> Distribution:
        a = self._outputs(x, theta)
        if "noise_scale" in theta:
            return dist.Normal(a.squeeze(-1), theta["noise_scale"])
        return dist.Categorical(logits=_for_each_class(a))

    def cause(self, theta: Theta) -> Distribution:
        """Q(c) ∝ E_b exp(logit_c(x)), by Monte Carlo."""
        a = self._outputs(self._potentials_at(theta).base_draws(), theta)
        if "noise_scale" in theta:
            # Completing the square in c leaves N(c; a, σ²) exp(a²/2σ²) for each draw of x.
            noise = theta["noise_scale"]
            return NormalMixture(log_tilts((a / noise) ** 2 / 2).squeeze(-1), a.squeeze(-1), noise)
        return dist.Categorical(logits=log_tilts(_for_each_class(a)).logsumexp(0))

    def effect(self, c: Tensor, theta: Theta) -> Distribution:
        """Q(x|c) = b(x) exp(tilt_c · U(x)) / Z(c)."""
        if "noise_scale" in theta:
            tilts = c.reshape(-1, 1) * theta["weight_out"].T / theta["noise_scale"] ** 2
            return TiltedNormal(
                self._potentials_at(theta), tilts, torch.arange(c.numel()).view(c.shape)
            )
        return TiltedNormal(self._potentials_at(theta), _for_each_class(theta["weight_out"]).T, c)

    def _outputs(self, x: Tensor, theta: Theta) -> Tensor:
        return self._potentials(x, theta) @ theta["weight_out"] + theta["bias_out"]

    def _potentials_at(self, theta: Theta) -> Potentials:
        """U as a function of x alone."""
        function = partial(self._potentials, theta=theta)
        weight = theta["weight_out"]
        low, high = self._potential_range(theta)
        return Potentials(function, self._inputs(theta), low, high, weight.dtype, weight.device)


def _for_each_class(outputs: Tensor) -> Tensor:
    """One output stands for two classes, of which the first has logit 0."""
    if outputs.shape[-1] > 1:
        return outputs
    return torch.cat([torch.zeros_like(outputs), outputs], dim=-1)
