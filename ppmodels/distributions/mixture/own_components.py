"""A pool of mixture components from a Pyro distribution of the user's."""

from collections.abc import Mapping
from typing import Any

import pyro
import torch
from torch import Tensor
from torch.distributions import Distribution, constraints

from ppmodels.inference.model.isolation import isolated
from ppmodels.process.sizes import Theta

_TAKEN = ("class_logit", "log_weight", "weight_spread", "rows", "x", "c")


class OwnComponents:
    """Component i is `family(**arguments[i])`, with each argument drawn from its prior.

    A scalar prior is drawn for every input, and a prior of any other shape once a component. A
    scalar family makes the inputs independent within a component.
    """

    def __init__(self, family: Any, priors: Any) -> None:
        if not (
            callable(family)
            and not isinstance(family, Distribution)
            and isinstance(priors, Mapping)
            and priors
            and all(isinstance(prior, Distribution) for prior in priors.values())
        ):
            raise ValueError(
                "family must be a distribution class or a function that makes a distribution, and "
                "priors must give a distribution for each of its arguments, as in "
                "Mixture(family=dist.Poisson, priors={'rate': dist.Gamma(2.0, 0.5)})."
            )
        if clash := [name for name in priors if name in _TAKEN]:
            raise ValueError(f"Mixture uses the name {clash[0]!r} itself: rename that argument.")
        self.family, self.priors = family, priors

    def prior(self, count: int, inputs: int) -> Theta:
        theta = {}
        for name, prior in self.priors.items():
            shape = prior.batch_shape if prior.batch_shape or prior.event_shape else (inputs,)
            each = pyro.distributions.Independent(prior.expand((count, *shape)), 1 + len(shape))
            theta[name] = pyro.sample(name, each)
        return theta

    def pool(self, theta: Theta) -> Distribution:
        pool = self.family(**{name: theta[name] for name in self.priors})
        return pool if pool.event_shape else pyro.distributions.Independent(pool, 1)

    def check(self, x: Tensor) -> None:
        """Refuse a family whose event is not a row of x, and values that no component allows."""
        with isolated(seed=0):
            pool = self.pool(self.prior(2, x.shape[-1]))
        if (pool.batch_shape, pool.event_shape) != ((2,), x.shape[-1:]):
            raise ValueError(
                f"Each component must be one distribution over a row of {x.shape[-1]} inputs, but "
                f"two of them have batch shape {tuple(pool.batch_shape)} and event shape "
                f"{tuple(pool.event_shape)}. Check the shapes of the priors."
            )
        support: Any = pool.support
        bounds = support
        while isinstance(bounds, constraints.independent):
            bounds = bounds.base_constraint
        ends = (getattr(bounds, f"{end}_bound", None) for end in ("lower", "upper"))
        if not bounds.is_discrete and any(isinstance(end, Tensor) for end in ends):
            return  # the support moves with the parameters
        is_missing = x.isnan()
        if is_missing.any():  # a value from another row cannot be what is wrong with this one
            x = torch.where(is_missing, x.nanmedian(0).values.nan_to_num(1), x)
        allowed = support.check(x.unsqueeze(-2)).any(-1)
        if not allowed.all():
            row = int(torch.nonzero(~allowed)[0])
            raise ValueError(
                f"Row {row} of X, {x[row].tolist()}, is outside the components' support, {bounds}."
            )
