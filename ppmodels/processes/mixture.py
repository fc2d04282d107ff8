"""The mixture model: all classes draw on one pool of components."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Self

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Distribution

from ppmodels.distributions.gaussian import (
    COVARIANCES,
    Gaussian,
    free_entries,
    rounding_widths,
    scale_of,
    width,
)
from ppmodels.distributions.mixture.em import mixture_start
from ppmodels.distributions.mixture.own_components import OwnComponents
from ppmodels.distributions.mixture.pools import GivenTarget, LinearFilters, Pooled
from ppmodels.likelihoods.table import task_of
from ppmodels.process import rules
from ppmodels.process.contract import Process, Theta, with_settings
from ppmodels.process.sites import normal, spread
from ppmodels.process.sizes import Sizes

SETTINGS = {"components": rules.optional(rules.count), "covariance": rules.one_of(COVARIANCES)}


class Mixture(Process):
    """A two-layer network that mixes probabilities, where a Gibbs network mixes potentials.

        classes       Q(x|c) = Σᵢ Q_ci Qᵢ(x) / Z_c      q(c|x) ∝ Q(c) Q(x|c)
        continuous    Q(x,c) = Σᵢ Qᵢ Qᵢ(x) Qᵢ(c|x)      q(c|x) ∝ Σᵢ Qᵢ Qᵢ(x) Qᵢ(c|x)

    Here Z_c = Σᵢ Q_ci, and each Qᵢ(c|x) is a linear filter, so q(c|x) can have several modes.

    Args:
        components: The size of the pool. None means 8, or two for each class if that is more.
        covariance: Of each Gaussian Qᵢ(x): "spherical", "diagonal" or "full".
        family: A Pyro distribution, such as `dist.Poisson`, to take the Gaussian's place.
        priors: The prior of each argument of `family`, such as `{"rate": dist.Gamma(2.0, 0.5)}`.
        least_widths: Of the Gaussians, for each standardised input. A joint fit sets them for
            inputs with few values, such as the indicators of a category.

    Example:
        classifier = pp.Classifier(pp.Mixture(4, covariance="full")).fit(X, y)
    """

    standardise_target = True
    robust_to = ("wild_cells", "long_tails", "collinearity")
    _is_joint = False

    def __init__(
        self,
        components: int | None = None,
        *,
        covariance: str = "diagonal",
        family: Callable[..., Distribution] | None = None,
        priors: Mapping[str, Distribution] | None = None,
        least_widths: Sequence[float] | None = None,
    ) -> None:
        self.components = components
        self.covariance = covariance
        self.family = family
        self.priors = priors
        self.least_widths = least_widths

    def prior(self, sizes: Sizes) -> Theta:
        rules.check_settings(self, SETTINGS)
        count, own = self._count(sizes), self._own()
        theta = own.prior(count, sizes.inputs) if own else self._gaussians(count, sizes.inputs)
        if classes := sizes.classes:
            return theta | {
                "class_logit": normal("class_logit", 2.0, classes),
                "log_weight": normal("log_weight", spread("weight_spread", 3.0), classes, count),
            }
        return theta | {
            "log_weight": normal("log_weight", 1.0, count),
            "intercept": normal("intercept", 1.0, count),
            "slope": normal("slope", spread("slope_spread", 0.5), count, sizes.inputs),
            "noise": width(normal("log_noise_shared", 1.5) + normal("log_noise", 1.0, count)),
        }

    def cause(self, theta: Theta) -> Distribution:
        """Q(c), or for a continuous c, Σᵢ Qᵢ Qᵢ(c)."""
        if self._classifies(theta):
            return dist.Categorical(logits=theta["class_logit"])
        which = dist.Categorical(logits=theta["log_weight"])
        return dist.MixtureSameFamily(which, self._filters(theta).target())

    def effect(self, c: Tensor, theta: Theta) -> Distribution:
        """Σᵢ Q_ci Qᵢ(x) / Z_c, or for a continuous c, Σᵢ Qᵢ Qᵢ(x) Qᵢ(c|x) / Q(c)."""
        if self._classifies(theta):
            return Pooled(theta["log_weight"].log_softmax(-1)[c], self._pool(theta))
        return GivenTarget(theta["log_weight"], self._filters(theta), c)

    def head(self, x: Tensor, theta: Theta) -> Distribution:
        """Bayes' rule over the classes, or for a continuous c, over the components."""
        if self._classifies(theta):
            each_class = Pooled(theta["log_weight"].log_softmax(-1), self._pool(theta))
            return dist.Categorical(logits=theta["class_logit"] + each_class.log_ratios(x))
        filters = self._filters(theta)
        which = dist.Categorical(logits=theta["log_weight"] + filters.log_density_of(x))
        return dist.MixtureSameFamily(which, filters.targets_at(x))

    def marginalised(
        self, x: Tensor, known: Tensor | None, theta: Theta
    ) -> tuple[Tensor, Distribution]:
        if self._classifies(theta):
            return super().marginalised(x, known, theta)
        filters = self._filters(theta)
        if known is None:
            log_densities, targets = filters.log_density_of(x), filters.targets_at(x)
        else:
            log_densities, targets = filters.given_known(x, known)
        logits = theta["log_weight"].log_softmax(-1) + log_densities
        which = dist.Categorical(logits=logits)
        return torch.logsumexp(logits, -1), dist.MixtureSameFamily(which, targets)

    def scales(self, sizes: Sizes) -> dict[str, tuple[str, ...]]:
        scales = {"weight_spread": "log_weight"} if sizes.classes else {"slope_spread": "slope"}
        if self.family is None:
            scales |= {"mean_spread": "mean", "width_spread": "log_width"}
            if free_entries(self.covariance, sizes.inputs)[1]:
                scales["shear_spread"] = "shear"
        return {scale: (site,) for scale, site in scales.items()}

    def start(self, x: Tensor, c: Tensor, sizes: Sizes, seed: int) -> Theta:
        """The generative fit, by a few rounds of EM."""
        if self.family is not None:
            return {}
        shape = self._count(sizes), self.covariance, self.least_widths
        return mixture_start(x, c, sizes.classes, *shape, seed)

    def for_objective(self, objective: str) -> Self:
        return with_settings(self, _is_joint=objective == "joint")

    def for_data(self, x: Tensor, c: Tensor, sizes: Sizes, target_scale: Tensor) -> Self:
        least = self.least_widths
        if least is None and self._is_joint and self.family is None:
            least = rounding_widths(x)
        if least is not None and len(least) != sizes.inputs:
            raise ValueError(f"least_widths must have {sizes.inputs} entries, one for each input.")
        return with_settings(self, components=self._count(sizes), least_widths=least)

    def check_inputs(self, x: Tensor, sizes: Sizes, theta: Theta | None = None) -> None:
        if own := self._own():
            own.check(x)

    @property
    def tasks(self) -> tuple[str, ...]:  # type: ignore[override]
        return ("classify", "regress") if self.family is None else ("classify",)

    @property
    def standardise_inputs(self) -> bool:  # type: ignore[override]
        return self.family is None

    def _classifies(self, theta: Theta) -> bool:
        return self.family is not None or task_of(theta) == "classify"

    def _gaussians(self, count: int, inputs: int) -> Theta:
        widths, shears = free_entries(self.covariance, inputs)
        mean = normal("mean", spread("mean_spread", 1.0), count, inputs)
        log_width = normal("log_width", spread("width_spread", 0.5), count, widths)
        shear = None
        if shears:
            shear = normal("shear", spread("shear_spread", 1 / math.sqrt(inputs)), count, shears)
        scale = scale_of(log_width, shear, inputs, self.covariance, self.least_widths)
        return {"mean": mean, "scale": scale}

    def _pool(self, theta: Theta) -> Distribution:
        own = self._own()
        return own.pool(theta) if own else Gaussian(theta["mean"], theta["scale"])

    def _filters(self, theta: Theta) -> LinearFilters:
        inputs = Gaussian(theta["mean"], theta["scale"])
        return LinearFilters(inputs, theta["intercept"], theta["slope"], theta["noise"])

    def _own(self) -> OwnComponents | None:
        if self.family is None and self.priors is None:
            return None
        return OwnComponents(self.family, self.priors)

    def _count(self, sizes: Sizes) -> int:
        return max(8, 2 * (sizes.classes or 0)) if self.components is None else self.components
