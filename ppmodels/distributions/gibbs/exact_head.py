"""q(c|x) ∝ Q(c) exp(c · a(x)) / Z(c), with Z by Monte Carlo and the whole by quadrature."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache

import numpy as np
import pyro.distributions as dist
import torch
from numpy.typing import NDArray
from scipy import stats
from torch import Tensor
from torch.distributions import Distribution, constraints

from ppmodels.distributions.gibbs.quadrature import quadrature
from ppmodels.inference.errors import ConvergenceWarning, warn
from ppmodels.inference.model.promotion import Promotion

LEAST_EFFECTIVE_DRAWS = 100
MOST_MASS_AT_A_NODE = 0.6  # a normal's, when the trapezium rule is off by 0.03%
MOST_MASS_AT_THE_EDGE = 1e-3
DRAWS_AT_ONCE = 512  # each is set against every row, for every member of a committee
METROPOLIS_STEPS = 12


@lru_cache(maxsize=4)
def base_draws(count: int, inputs: int) -> NDArray[np.float64]:
    """Scrambled Sobol points under b, the same every time, so that Z is smooth in θ."""
    sobol = torch.quasirandom.SobolEngine(inputs, scramble=True, seed=0)
    uniform = sobol.draw(count, dtype=torch.float64).numpy().astype(np.float64)
    return stats.norm.ppf(uniform.clip(1e-9, 1 - 1e-9))


class ExactHead(dist.TorchDistribution):
    """`a` is (rows, outputs), and `at_base` is a at the draws of b. None there drops Z(c).

    `statistic` gives the function of c that multiplies a.
    """

    arg_constraints: dict[str, constraints.Constraint] = {}  # noqa: RUF012

    def __init__(
        self,
        prior: Distribution,
        a: Tensor,
        at_base: Tensor | None,
        count: int | None,
        statistic: Callable[[Tensor], Tensor],
    ) -> None:
        self.prior, self.a, self.at_base, self.count = prior, a, at_base, count
        self.grid, nodes, log_mass = quadrature(prior, count)
        self.statistic, self.nodes = statistic, nodes.to(a)
        log_terms = log_mass.to(a) + a @ statistic(self.nodes).T - self._log_z(self.nodes)
        self.log_normaliser = log_terms.logsumexp(-1)
        self.log_weights = log_terms - self.log_normaliser.unsqueeze(-1)
        super().__init__(a.shape[:-1], prior.event_shape, validate_args=False)

    @property
    def support(self) -> constraints.Constraint | None:  # type: ignore[override]
        return self.prior.support

    def expand(self, batch_shape: Sequence[int], _instance: None = None) -> "ExactHead":
        a = self.a.expand(*batch_shape, -1)
        return ExactHead(self.prior, a, self.at_base, self.count, self.statistic)

    def log_prob(self, value: Tensor) -> Tensor:
        with Promotion(self.a.dtype, self.a.device):
            log_prior = self.prior.log_prob(value)
        c = (value if self.event_shape else value.unsqueeze(-1)).to(self.a.dtype)
        return log_prior + self._log_ratio(c) - self.log_normaliser

    @property
    def mean(self) -> Tensor:
        return (self.log_weights.exp() @ self.nodes).reshape(self.shape())

    @property
    def variance(self) -> Tensor:
        weights, centred = self.log_weights.exp(), self.nodes - self.nodes.mean(0)
        return (weights @ centred.square() - (weights @ centred).square()).reshape(self.shape())

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """Propose a cell by its weight and a point within it; Metropolis steps remove the error."""
        shape = torch.Size(sample_shape) + self.batch_shape
        with torch.no_grad():
            c, log_ratio = self._proposal(shape)
            for _ in range(METROPOLIS_STEPS):
                proposed, proposed_ratio = self._proposal(shape)
                accepted = torch.rand_like(log_ratio).log() < proposed_ratio - log_ratio
                c = torch.where(accepted.unsqueeze(-1), proposed, c)
                log_ratio = torch.where(accepted, proposed_ratio, log_ratio)
        return c.reshape(shape + self.event_shape)

    @cached_property
    def effective_sample_size(self) -> Tensor:
        """For each row, that of Z(c): its geometric mean over the values that c may take."""
        if self.at_base is None:
            return torch.full_like(self.log_normaliser, math.inf)
        log_sizes = 2 * self._log_z(self.nodes) - self._log_z(self.nodes, power=2)
        return len(self.at_base) * (self.log_weights.exp() @ log_sizes).exp()

    def warn_if_inexact(self) -> None:
        weights = self.log_weights.detach().exp().reshape(-1, *self.grid.shape)
        axes = [weights.movedim(axis, 1) for axis in range(1, weights.ndim)]
        peak = max(w.amax(1).reshape(len(w), -1).sum(1).max() for w in axes)
        edge = max(w[:, [0, -1]].flatten(1).sum(1).max() for w in axes)
        if not (size := self.effective_sample_size.min()) >= LEAST_EFFECTIVE_DRAWS:
            doubt = f"Z(c) has an effective sample size of {size:.0f}. Raise draws"
        elif peak > MOST_MASS_AT_A_NODE:
            doubt = "it is narrower than the spacing of its nodes. Raise nodes"
        elif edge > MOST_MASS_AT_THE_EDGE:
            doubt = "it lies beyond the far tail of the prior for c. Widen that prior"
        else:
            return
        warn(
            f"The exact head is unreliable for some rows: {doubt}, or use smaller output weights.",
            ConvergenceWarning,
        )

    def _log_ratio(self, c: Tensor) -> Tensor:
        """log Q(x|c) / b(x)."""
        return (self.statistic(c) * self.a).sum(-1) - self._log_z(c)

    def _log_z(self, c: Tensor, power: int = 1) -> Tensor:
        if self.at_base is None:
            return torch.zeros_like(c[..., 0])
        tilt = power * self.statistic(c)
        parts = [(tilt @ part.T).logsumexp(-1) for part in self.at_base.split(DRAWS_AT_ONCE)]
        return torch.stack(parts, -1).logsumexp(-1) - math.log(len(self.at_base))

    def _proposal(self, shape: torch.Size) -> tuple[Tensor, Tensor]:
        cells = dist.Categorical(logits=self.log_weights).expand(shape)
        cell = cells.sample()
        indices = self.grid.indices()[cell.flatten().cpu()]
        c, log_mass = (v.to(self.a) for v in self.grid.at(indices + torch.rand_like(indices) - 0.5))
        c = c.reshape(*shape, -1)
        log_target = log_mass.reshape(shape) + self._log_ratio(c)
        return c, log_target - cells.log_prob(cell)
