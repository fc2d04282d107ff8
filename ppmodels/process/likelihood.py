"""The contract of a likelihood: what stands between a network's outputs and its targets."""

from typing import Any, ClassVar

import numpy as np
import torch
from sklearn.base import BaseEstimator
from torch import Tensor
from torch.distributions import Distribution, constraints

from ppmodels.process.sizes import Sizes, Theta

_NODES = 11  # of Gauss-Hermite quadrature; the outermost quantile is still below 1 in float32


class Likelihood(BaseEstimator):
    """Makes the head q(c|x,θ) from a network's outputs, and says what methods need to know of it.

    A subclass must write `head`, and may leave the rest as it is.

    Example:
        >>> class Counts(Likelihood):
        ...     def head(self, outputs, theta, hidden):
        ...         return dist.Poisson(outputs.squeeze(-1).exp())
        >>> pp.Regressor(pp.Network(likelihood=Counts()))
    """

    task: ClassVar[str] = "regress"
    standardise_target: ClassVar[bool] = False
    """Whether the estimators shift and scale y, for a head that suits any units."""
    log_target: ClassVar[bool] = False
    """Whether they take its logarithm before that."""
    has_unit_outputs: ClassVar[bool] = False
    """Whether outputs of about unit size suit any y, although it is not standardised."""
    allowed: ClassVar[str] = "numbers"
    """What `allows` lets through, in words."""

    def allows(self, y: Tensor) -> Tensor:
        """Which values are possible. A fit refuses any other."""
        return torch.ones_like(y, dtype=torch.bool)

    def typical(self, y: Tensor) -> Tensor:
        """The (rows, targets) values whose mean and standard deviation standardise y."""
        return y

    def on_link(self, c: Tensor) -> Tensor:
        """The targets on about the scale of the outputs, for judging how inputs bear on them."""
        return c

    def fixed_sites(self, c: Tensor) -> Theta:
        """Sites of `prior` that a fit holds at values taken from the targets."""
        return {}

    def outputs(self, sizes: Sizes) -> int:
        """How many outputs the network needs."""
        return sizes.targets or 1

    def output_units(
        self, sizes: Sizes, theta: Theta, mean: Tensor, scale: Tensor
    ) -> tuple[Tensor, Tensor] | None:
        """An offset and a unit for each output, which turn it to y's own units, on the link.

        y, or its logarithm, is mean + scale × c. None means that the outputs have no such units.
        """
        are_means = self.standardise_target and self.outputs(sizes) == (sizes.targets or 1)
        return (mean, scale) if are_means else None

    def prior(self, sizes: Sizes, hidden: int) -> Theta:
        """Draw the likelihood's own parameters, above a last hidden layer of so many units."""
        return {}

    def scales(self, sizes: Sizes) -> dict[str, tuple[str, ...]]:
        """As `Process.scales`, for those parameters."""
        return {}

    def head(self, outputs: Tensor, theta: Theta, hidden: Tensor) -> Distribution:
        """q(c|x,θ), from (rows, outputs) outputs and the (rows, units) layer that gave them."""
        raise NotImplementedError(f"{type(self).__name__} must define head().")

    def fisher(self, head: Any) -> list[Tensor] | None:
        """Functions of θ whose Jacobian J makes JᵀJ the Fisher information, the mean's first.

        None means that it is not known, and the methods then use the true curvature.
        """
        return None

    def summary(self, head: Any) -> Tensor:
        """What one member predicts: the mean and the standard deviation, on a last axis."""
        try:
            return torch.stack([head.mean, head.stddev], dim=-1)
        except NotImplementedError:
            return _moments_from_quantiles(head)

    def linearised(self, head: Any) -> list[Tensor] | None:
        """What Laplace's method takes to be linear in θ: the mean, then a root of the covariance.

        None means that a head which was moved and widened would not be valid, as for counts.
        """
        support = head.support
        while isinstance(support, constraints.independent):
            support = support.base_constraint
        if support is not constraints.real:
            return None
        mean, spread = self.summary(head).unbind(-1)
        return [mean, spread.detach().flatten().diag_embed()]


def _moments_from_quantiles(head: Any) -> Tensor:
    nodes, weights = map(torch.tensor, np.polynomial.hermite_e.hermegauss(_NODES))
    try:
        values = torch.stack([head.icdf(level) for level in torch.special.ndtr(nodes)], -1)
    except NotImplementedError:
        raise ValueError(
            f"A prediction is the mean of the head, but {type(head).__name__} has neither moments "
            "nor quantiles. Use a distribution that has `mean` and `variance`, or `icdf`."
        ) from None
    weights = (weights / weights.sum()).to(values)
    mean = values @ weights
    return torch.stack([mean, ((values - mean[..., None]).square() @ weights).sqrt()], -1)
