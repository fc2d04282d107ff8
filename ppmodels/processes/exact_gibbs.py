"""The Gibbs model with any prior for a continuous c, inverted without dropping Z(c)."""

import math

import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.poutine.runtime import am_i_wrapped
from torch import Tensor
from torch.distributions import Distribution

from ppmodels.distributions.exact_head import ExactHead, base_draws
from ppmodels.distributions.tilted import TiltedNormal
from ppmodels.inference.model.isolation import isolated
from ppmodels.inference.options import check_count
from ppmodels.process.contract import Process, Theta
from ppmodels.process.sizes import Sizes
from ppmodels.processes.gibbs import Gibbs
from ppmodels.processes.rbf import RBF

# Z(c) cancels a bias, and Q(c) takes the place of the noise.
UNUSED = ("bias_out", "noise_scale", "noise_ratio", "weight_noise")
STANDARD_NORMALS = {1: dist.Normal(0.0, 1.0), 2: dist.Normal(torch.zeros(2), 1.0).to_event(1)}
ROWS_CHECKED = 2000


class ExactGibbs(Process):
    """Q(x|c) = b(x) exp(c · a(x)) / Z(c), with a(x) = U(x) W, so that W stands for −S. Then

        q(c|x) ∝ Q(c) exp(c · a(x)) / Z(c)

    Args:
        family: The `Network` or `RBF` that supplies U. None means `RBF(8)`.
        cause_prior: Q(c): a continuous distribution over a number or a pair. None means a standard
            normal. Under `Regressor` it is the prior of the standardised target.
        draws: From b, for Z(c). Time grows with draws × (rows + all nodes).
        nodes: On each axis of c. None takes the fewest, from 64 or 32², that resolve Q(c).
    """

    tasks = ("regress",)
    objectives = ("conditional",)
    vector_targets = True

    def __init__(
        self,
        family: Gibbs | None = None,
        cause_prior: Distribution | None = None,
        *,
        draws: int = 1024,
        nodes: int | None = None,
    ) -> None:
        self.family = family
        self.cause_prior = cause_prior
        self.draws = draws
        self.nodes = nodes

    def prior(self, sizes: Sizes) -> Theta:
        self._check_settings(sizes)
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
        return TiltedNormal.of(self._family._potentials_at(theta), c.to(weight.dtype) @ weight.T)

    def head(self, x: Tensor, theta: Theta) -> ExactHead:
        """Its `effective_sample_size` is that of Z(c), for each row."""
        base = x.new_tensor(base_draws(self.draws, x.shape[-1]))
        a, at_base = (self._family.potentials(v, theta) @ theta["weight_out"] for v in (x, base))
        head = ExactHead(self.cause(theta), a, at_base, self.nodes)
        # A fit passes through poor θ on its way, and is judged at its end.
        if dist.is_validation_enabled() and not am_i_wrapped():
            head.warn_if_inexact()
        return head

    def cost_of_dropping_z(
        self, theta: Theta, *, rows: int = 2000, seed: int = 0
    ) -> tuple[float, float]:
        """G of q ∝ Q(c) exp(c · a(x)) at this θ, in nats, with its standard error."""
        if rows < 2:
            raise ValueError(f"rows must be at least 2, not {rows!r}.")
        prior = self.cause(theta)
        with isolated(seed=seed), torch.no_grad():
            x = self.effect(prior.sample(torch.Size([rows])), theta).sample()
            exact = self.head(x, theta)
            dropped = ExactHead(prior, exact.a, None, self.nodes)
        exact.warn_if_inexact()
        dropped.warn_if_inexact()
        G = (exact.log_weights.exp() * (dropped.log_weights - exact.log_weights)).sum(-1)
        return float(G.mean()), float(G.std()) / math.sqrt(rows)

    def start(self, x: Tensor, c: Tensor, sizes: Sizes, seed: int) -> Theta:
        start = self._family.start(x, c, sizes, seed)
        return {name: value for name, value in start.items() if name not in UNUSED}

    def _fixed_sites(self, x: Tensor, c: Tensor, sizes: Sizes, seed: int) -> Theta:
        self._check_settings(sizes)
        self._family.scales(sizes)  # refuses threshold units
        if self.cause_prior is not None and not self.cause_prior.support.check(c).all():  # type: ignore[union-attr]
            raise ValueError(
                f"The standardised target runs from {c.min():.3g} to {c.max():.3g}, outside the "
                f"support of cause_prior, {self.cause_prior.support}."
            )
        return self._family._fixed_sites(x, c, sizes, seed)

    def _check_fit(self, x: Tensor, theta: Theta) -> None:
        self._true_posterior(x[:: math.ceil(len(x) / ROWS_CHECKED)], theta)

    def _true_posterior(self, x: Tensor, theta: Theta) -> Distribution:
        with isolated():
            head = self.head(x, theta)
        head.warn_if_inexact()
        return head

    @property
    def _family(self) -> Gibbs:
        return RBF(8) if self.family is None else self.family

    def _check_settings(self, sizes: Sizes) -> None:
        if not isinstance(self._family, Gibbs):
            raise ValueError(f"family must be a Network or an RBF, not {self.family!r}.")
        check_count("draws", self.draws, 1)
        if self.nodes is not None:
            check_count("nodes", self.nodes, 1)
        if sizes.targets not in (None, 2):
            raise ValueError(f"c must be a number or a pair, but it has length {sizes.targets}.")
        prior, shape = self.cause_prior, (2,) if sizes.targets else ()
        if prior is not None and not (
            isinstance(prior, dist.torch_distribution.TorchDistributionMixin)
            and (prior.batch_shape, prior.event_shape) == ((), shape)
        ):
            raise ValueError(
                f"cause_prior must be a Pyro distribution with no batch shape and event shape "
                f"{shape}, not {prior!r}."
            )
