"""The perceptron: x causes c, by the side of a hyperplane that it falls on."""

import math
from collections.abc import Mapping

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Distribution

from ppmodels.process import rules
from ppmodels.process.arguments import count_rows
from ppmodels.process.contract import Process, Theta, theta_for
from ppmodels.process.sites import normal
from ppmodels.process.sizes import Sizes

SETTINGS = {"noise": rules.not_negative, "fit_intercept": rules.flag}


class Perceptron(Process):
    """Two classes, and a posterior that is the version space.

        weight, bias ~ N(0, 1)      x ~ N(0, I)      c = [weight · x + bias + noise × ε > 0]

    The methods are "committee" (exact draws), "gibbs" (one draw), "bayes_point" (their mean
    direction), "ensemble" (the perceptron rule, from independent starts) and "map". Without noise
    "map" is the perceptron of maximum margin, which is its limit as the noise vanishes.

    Args:
        noise: 0 is the 0/1 likelihood, for separable data. Above 0 it is probit regression.
        fit_intercept: Whether there is a bias. Without one the inputs are not standardised, since
            that would move the origin.

    Example:
        classifier = pp.Classifier(pp.Perceptron(noise=1.0), "bayes_point").fit(X, y)
    """

    methods = ("committee", "map", "ensemble", "bayes_point", "gibbs")
    objectives = ("conditional",)
    robust_to = ("wild_cells", "collinearity")

    def __init__(self, *, noise: float = 0.0, fit_intercept: bool = True) -> None:
        self.noise = noise
        self.fit_intercept = fit_intercept

    def prior(self, sizes: Sizes) -> Theta:
        rules.check_settings(self, SETTINGS)
        if sizes.classes != 2:
            raise ValueError(
                f"A Perceptron separates two classes, not {sizes.classes}. For more, use a Network."
            )
        theta = {"weight": normal("weight", 1.0, sizes.inputs)}
        if self.fit_intercept:
            theta["bias"] = normal("bias", 1.0)
        return theta

    def head(self, x: Tensor, theta: Theta) -> Distribution:
        a = x @ theta["weight"] + theta.get("bias", 0.0)
        if self.noise:
            logits = _log_normal_cdf(torch.stack([-a, a], dim=-1) / self.noise)
        else:
            logits = torch.stack([a <= 0, a > 0], dim=-1).to(a.dtype).log()
        return dist.Categorical(logits=logits)

    def model(
        self,
        x: Tensor | None = None,
        c: Tensor | None = None,
        *,
        sizes: Sizes | None = None,
        theta: Mapping[str, Tensor] | None = None,
        rows: int | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Draw θ, then x, then c, holding fixed whichever are given. Returns (x, c)."""
        if x is None and c is not None:
            raise ValueError("In a Perceptron x causes c, so c cannot be given without x.")
        rows = count_rows(x, c, rows)
        parameters = theta_for(self, x, c, sizes, theta)
        inputs = dist.Normal(torch.zeros_like(parameters["weight"]), 1.0).to_event(1)
        with pyro.plate("rows", rows, dim=-1):
            x = pyro.sample("x", inputs, obs=x)
            return x, pyro.sample("c", self.head(x, parameters), obs=c)  # type: ignore[arg-type]

    @property
    def standardise_inputs(self) -> bool:  # type: ignore[override]
        return self.fit_intercept


def is_a_cone(process: Process) -> bool:
    """The exact methods do not read `prior` or `head`, so overriding either forgoes them."""
    return type(process).prior is Perceptron.prior and type(process).head is Perceptron.head


def _log_normal_cdf(t: Tensor) -> Tensor:
    """log Φ(t). Torch's log_ndtr cannot be vectorised over members."""
    distance = torch.where(t < 0, -t, t)
    tail = (torch.special.erfcx(distance / math.sqrt(2)) / 2).log() - distance**2 / 2
    return torch.where(t < 0, tail, torch.log1p(-tail.exp()))
