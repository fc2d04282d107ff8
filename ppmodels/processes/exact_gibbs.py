"""The Gibbs model with any prior for a continuous c, inverted without dropping Z(c)."""

import math
from typing import Any, Self

import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.poutine.runtime import am_i_wrapped
from torch import Tensor
from torch.distributions import Distribution

from ppmodels.distributions.gibbs.exact_head import ExactHead, base_draws
from ppmodels.distributions.gibbs.quadrature import check_covered, check_prior
from ppmodels.distributions.gibbs.tilted import TiltedNormal
from ppmodels.inference.model.isolation import isolated
from ppmodels.inference.options import check_count
from ppmodels.process import rules
from ppmodels.process.contract import Process, Theta, with_settings
from ppmodels.process.sizes import Sizes
from ppmodels.processes.gibbs import Gibbs
from ppmodels.processes.rbf import RBF

# Z(c) cancels a bias, and Q(c) takes the place of the noise.
UNUSED = (
    *("bias_out", "noise_scale", "noise_ratio", "weight_noise"),
    *("scale_path", "weight_path", "output_curve"),
)
STANDARD_NORMALS = {1: dist.Normal(0.0, 1.0), 2: dist.Normal(torch.zeros(2), 1.0).to_event(1)}
ROWS_CHECKED = 2000
SETTINGS = {
    "family": rules.optional(rules.must_be("a Network or an RBF", lambda f: isinstance(f, Gibbs))),
    "draws": rules.count,
    "nodes": rules.optional(rules.count),
}


class ExactGibbs(Process):
    """Q(x|c) = b(x) exp(c · a(x)) / Z(c), with a(x) = U(x) W, so that W stands for −S. Then

        q(c|x) ∝ Q(c) exp(c · a(x)) / Z(c)

    Args:
        family: The `Network` or `RBF` that supplies U. None means `RBF(8)`.
        cause_prior: Q(c): a continuous distribution over a number or a pair. None means a standard
            normal, for a standardised target. One that is given is in y's own units.
        draws: From b, for Z(c). Time grows with draws × (rows + all nodes).
        nodes: On each axis of c. None takes the fewest, from 64 or 32², that resolve Q(c).
        target_moments: A mean and a scale, by which c is standardised where it multiplies a(x).
            `Regressor` takes them from y, if there is a `cause_prior`.

    Example:
        exact = pp.ExactGibbs(pp.RBF(3), cause_prior=dist.Uniform(0.0, 100.0))
        regressor = pp.Regressor(exact, "map").fit(X, percentages)
    """

    tasks = ("regress",)
    objectives = ("conditional",)
    vector_targets = True
    standardise_inputs = True
    robust_to = Gibbs.robust_to

    def __init__(
        self,
        family: Gibbs | None = None,
        cause_prior: Distribution | None = None,
        *,
        draws: int = 1024,
        nodes: int | None = None,
        target_moments: Any = None,
    ) -> None:
        self.family = family
        self.cause_prior = cause_prior
        self.draws = draws
        self.nodes = nodes
        self.target_moments = target_moments

    def prior(self, sizes: Sizes) -> Theta:
        rules.check_settings(self, SETTINGS)
        check_prior(self.cause_prior, sizes.targets)
        placeholders = {name: torch.ones(()) for name in UNUSED}
        with poutine.block(hide=list(UNUSED)), poutine.condition(data=placeholders):
            theta = self._family.prior(sizes)
        return {name: value for name, value in theta.items() if name not in UNUSED}

    def cause(self, theta: Theta) -> Distribution:
        if self.cause_prior is None:
            return STANDARD_NORMALS[theta["weight_out"].shape[-1]]
        return self.cause_prior

    def effect(self, c: Tensor, theta: Theta) -> Distribution:
        weight = theta["weight_out"]
        c = c if self.cause(theta).event_shape else c.unsqueeze(-1)
        tilt = self._standardised(c.to(weight.dtype)) @ weight.T
        return TiltedNormal.of(self._family.potentials_at(theta), tilt)

    def head(self, x: Tensor, theta: Theta) -> ExactHead:
        """Its `effective_sample_size` is that of Z(c), for each row."""
        base = x.new_tensor(base_draws(self.draws, x.shape[-1]))
        a, at_base = (self._family.potentials(v, theta) @ theta["weight_out"] for v in (x, base))
        head = ExactHead(self.cause(theta), a, at_base, self.nodes, self._standardised)
        # A fit passes through poor θ on its way, and is judged at its end.
        if dist.is_validation_enabled() and not am_i_wrapped():
            head.warn_if_inexact()
        return head

    def cost_of_dropping_z(
        self, theta: Theta, *, rows: int = 2000, seed: int = 0
    ) -> tuple[float, float]:
        """G of q ∝ Q(c) exp(c · a(x)) at this θ, in nats, with its standard error."""
        check_count("rows", rows, 2)
        prior = self.cause(theta)
        with isolated(seed=seed), torch.no_grad():
            x = self.effect(prior.sample(torch.Size([rows])), theta).sample()
            exact = self.head(x, theta)
            dropped = ExactHead(prior, exact.a, None, self.nodes, self._standardised)
        exact.warn_if_inexact()
        dropped.warn_if_inexact()
        G = (exact.log_weights.exp() * (dropped.log_weights - exact.log_weights)).sum(-1)
        return float(G.mean()), float(G.std()) / math.sqrt(rows)

    def start(self, x: Tensor, c: Tensor, sizes: Sizes, seed: int) -> Theta:
        start = self._family.start(x, c, sizes, seed)
        return {name: value for name, value in start.items() if name not in UNUSED}

    def for_data(self, x: Tensor, c: Tensor, sizes: Sizes, target_scale: Tensor) -> Self:
        rules.check_settings(self, SETTINGS)
        check_prior(self.cause_prior, sizes.targets)
        self._family.scales(sizes)  # refuses threshold units
        family = self._family.for_data(x, c, sizes, target_scale)
        if self.cause_prior is None:
            return with_settings(self, family=family)
        check_covered(self.cause_prior, self.nodes, c)
        scale = c.std(0, correction=0)
        moments = c.mean(0).tolist(), torch.where(scale > 0, scale, 1).tolist()
        return with_settings(self, family=family, target_moments=self.target_moments or moments)

    def fixed_sites(self, x: Tensor, c: Tensor, sizes: Sizes, seed: int) -> Theta:
        return self._family.fixed_sites(x, c, sizes, seed)

    def check_inputs(self, x: Tensor, sizes: Sizes, theta: Theta | None = None) -> None:
        if theta is not None:
            with isolated():
                self.head(x[:: math.ceil(len(x) / ROWS_CHECKED)], theta).warn_if_inexact()

    @property
    def standardise_target(self) -> bool:  # type: ignore[override]
        return self.cause_prior is None

    def _standardised(self, c: Tensor) -> Tensor:
        if self.target_moments is None:
            return c
        mean, scale = map(c.new_tensor, self.target_moments)
        return (c - mean) / scale

    @property
    def _family(self) -> Gibbs:
        return RBF(8) if self.family is None else self.family
