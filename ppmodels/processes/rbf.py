"""Radial basis functions, as the Gibbs family whose potentials are bumps."""

import math

import pyro.distributions as dist
import torch
from torch import Tensor

from ppmodels.distributions.gaussian import COVARIANCES, free_entries, unit_triangles
from ppmodels.distributions.gibbs.simulation import Potentials
from ppmodels.distributions.k_means import k_means
from ppmodels.process import rules
from ppmodels.process.likelihood import Likelihood
from ppmodels.process.sites import draw, normal
from ppmodels.process.sizes import Sizes, Theta
from ppmodels.processes.gibbs import Gibbs

BASES = {"gaussian": lambda d: torch.exp(-d / 2), "cauchy": lambda d: 1 / (1 + d / 2)}
USUAL_LOG_DEPARTURE = -1.0
SETTINGS = {
    "units": rules.count,
    "covariance": rules.one_of(COVARIANCES),
    "centres": rules.one_of(("trained", "fixed")),
    "basis": rules.one_of(BASES),
    "prior_scale": rules.scale,
}


class RBF(Gibbs):
    """U_j(x) = φ((x − m_j)ᵀ B_j (x − m_j)), with B_j = R_jᵀ R_j and R_j = shear_j / width_j.

    Each unit departs from a common width, and from its anchor, which a fit puts at a k-means
    centre. Each kind of departure has a scale, so the data say how much freedom the units get.

    Args:
        units: How many bumps.
        covariance: The form of each B_j: "spherical", "diagonal" or "full".
        centres: "trained", or "fixed" at the anchors.
        basis: φ(d): "gaussian" for exp(−d/2), or "cauchy" for 1 / (1 + d/2).
        prior_scale: A number fixes the standard deviation of the output weights' prior.
        likelihood: As for `Network`.

    Example:
        classifier = pp.Classifier(pp.RBF(8, covariance="spherical")).fit(X, y)
    """

    def __init__(
        self,
        units: int = 16,
        *,
        covariance: str = "diagonal",
        centres: str = "trained",
        basis: str = "gaussian",
        prior_scale: float | None = None,
        likelihood: str | Likelihood | None = None,
    ) -> None:
        self.units = units
        self.covariance = covariance
        self.centres = centres
        self.basis = basis
        self.prior_scale = prior_scale
        self.likelihood = likelihood

    def prior(self, sizes: Sizes) -> Theta:
        rules.check_settings(self, SETTINGS)
        units, inputs, likelihood = self.units, sizes.inputs, self.likelihood_for(sizes)
        anchor = normal("anchor", 1.0, units, inputs)
        usual = dist.Normal(self._usual_log_width(inputs), 1.0)
        common = draw("log_common_width", usual, self._departures(inputs)["stretch"])
        own: Theta = {}
        for name, count in self._departures(inputs).items():
            spread = draw(f"scale_{name}", dist.LogNormal(USUAL_LOG_DEPARTURE, 1.0))
            own[name] = normal(name, spread, units, count)

        theta = {"centre": anchor + own.get("shift", 0), "log_width": common + own["stretch"]}
        if "shear" in own:
            theta["shear"] = own["shear"]
        scale = self.prior_scale or draw("scale_out", dist.LogNormal(0.5, 1.0))
        theta["weight_out"] = normal("weight_out", scale, units, likelihood.outputs(sizes))
        theta["bias_out"] = normal("bias_out", 1.0, likelihood.outputs(sizes))
        return theta | likelihood.prior(sizes, 0)

    def potentials(self, x: Tensor, theta: Theta) -> Tensor:
        # Subtract first: expanding the square would cost a narrow unit its digits.
        r = (x.unsqueeze(-2) - theta["centre"]) * torch.exp(-theta["log_width"])
        if "shear" in theta:
            shear = unit_triangles(theta["shear"], x.shape[-1])
            r = torch.einsum("jki,...ji->...jk", shear, r)
        return BASES[self.basis](r.square().sum(-1))

    def scales(self, sizes: Sizes) -> dict[str, tuple[str, ...]]:
        scales: dict[str, tuple[str, ...]] = {
            f"scale_{name}": (name,) for name in self._departures(sizes.inputs)
        }
        if self.prior_scale is None:
            scales["scale_out"] = ("weight_out",)
        return scales | self.likelihood_for(sizes).scales(sizes)

    def start(self, x: Tensor, c: Tensor, sizes: Sizes, seed: int) -> Theta:
        """The medians of the hidden layer's priors: far from them, a unit may see no data."""
        inputs = sizes.inputs
        spread = x.new_tensor(math.exp(USUAL_LOG_DEPARTURE))
        common = x.new_full((self._departures(inputs)["stretch"],), self._usual_log_width(inputs))
        start = {f"scale_{name}": spread for name in self._departures(inputs)}
        # All noise at first. From less, the units fit single rows and stay on them.
        start |= dict.fromkeys(self.likelihood_for(sizes).scales(sizes), x.new_ones(()))
        return start | {"log_common_width": common}

    def fixed_sites(self, x: Tensor, c: Tensor, sizes: Sizes, seed: int) -> Theta:
        rules.check_settings(self, SETTINGS)
        return {"anchor": k_means(x, self.units, seed)}

    def _departures(self, inputs: int) -> dict[str, int]:
        """How many numbers of each kind a unit has."""
        stretch, shear = free_entries(self.covariance, inputs)
        counts = {"shift": inputs * (self.centres == "trained"), "stretch": stretch, "shear": shear}
        return {name: count for name, count in counts.items() if count}

    def _usual_log_width(self, inputs: int) -> float:
        """Neighbours overlap: rows lie about √inputs apart, and each axis holds ᵈ√units centres."""
        return math.log(3 * math.sqrt(inputs) / (1 + self.units ** (1 / inputs)))

    def potentials_at(self, theta: Theta) -> Potentials:
        return self._bounded(theta, theta["centre"].shape[-1], 0.0, 1.0)

    def hidden_sites(self, theta: Theta) -> list[str]:
        shapes = ["log_width", "shear"]
        return ["centre"] * (self.centres == "trained") + [name for name in shapes if name in theta]
