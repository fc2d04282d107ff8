"""Set prior and noise scales by the evidence (MacKay 1992).

With h the scales, and γ held at its value at the mode w, each update maximises

    Σ_i −γ_i log σ_i(h) − w_i² / 2σ_i(h)²    −(N − Σγ) log σ(h) − Σ residual² / 2σ(h)²    + log p(h)

For one scale to a group and a flat p(h) this is α = γ / |w|² and β = (N − Σγ) / Σ residual². It
also covers weights with several scales, such as a layer's and an input's.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.distributions import Independent, Normal, constraints
from torch.nn.functional import one_hot

from .batching import map_rows
from .curvature import well_determined
from .joint import LogJoint, Site, is_data, sample_sites

_STEP = 1e-3  # of the finite differences in h


def _is_normal(site: Site) -> bool:
    fn = site["fn"]
    while isinstance(fn, Independent):
        fn = fn.base_dist
    return isinstance(fn, Normal)


def _is_real(site: Site) -> bool:
    support = site["fn"].support
    while isinstance(support, constraints.independent):
        support = support.base_constraint
    return support is constraints.real


def hyperparameters(joint: LogJoint, z: Tensor) -> set[str]:
    """The latent sites that set the spread of another one's prior."""
    with torch.enable_grad():
        z = z.clone().requires_grad_()
        with joint.context(z):
            sites = sample_sites(joint.run_at(z))
            spreads = [_spread(sites[name]) for name in joint.latents]
        total = sum(spread.log().sum() for spread in spreads if spread is not None)
        if not isinstance(total, Tensor) or not total.requires_grad:
            return set()
        (gradient,) = torch.autograd.grad(total, z)
    return {name for name, latent in joint.latents.items() if gradient[latent.span].any()}


def _spread(site: Site) -> Tensor | None:
    try:
        return site["fn"].stddev
    except NotImplementedError:
        return None


class Scales:
    """The scale sites of a model, from a map of each to the Normal sites that it scales."""

    def __init__(self, joint: LogJoint, scales: Mapping[str, Sequence[str]]) -> None:
        self.joint, self.names = joint, list(scales)
        self.scaled = list(dict.fromkeys(name for names in scales.values() for name in names))
        for name in self.names:
            if name not in joint.latents:
                raise ValueError(
                    f"The scale {name!r} is not one of the sites {list(joint.latents)}."
                )
        for name in self.scaled:
            if name not in joint.sites or not _is_normal(joint.sites[name]):
                raise ValueError(f"A scale is declared for {name!r}, which is not a Normal site.")
        self.weights = [name for name in self.scaled if name in joint.latents]
        self.is_scale = torch.zeros(joint.size, dtype=torch.bool)
        for name in self.names:
            self.is_scale[joint.latents[name].span] = True

    def prior_spread(self, z: Tensor) -> Tensor:
        """Each coordinate's prior standard deviation; 1 where that is unknown, 0 for a scale."""
        spread = torch.ones_like(z)
        with self.joint.context(z):
            sites = sample_sites(self.joint.run_at(z))
            for name, latent in self.joint.latents.items():
                if _is_real(sites[name]) and (known := _spread(sites[name])) is not None:
                    spread[latent.span] = known.flatten().nan_to_num(1, 1)
        return spread.masked_fill(self.is_scale, 0)

    def change(self, z: Tensor) -> Tensor:
        """How far one update moves each scale, at the mode z."""
        gamma = well_determined(self.joint, z, self.prior_spread(z))
        counts = torch.cat(
            [
                gamma[self.joint.latents[name].span]
                if name in self.weights
                else (self.joint.sites[name]["value"].numel() - gamma.sum()).clamp(min=1)[None]
                for name in self.scaled
            ]
        )
        moves = _STEP * one_hot(self.is_scale.nonzero()[:, 0], len(z)).to(z.dtype)
        here, (up, down) = self._terms(z), (map_rows(self._terms, z + m) for m in (moves, -moves))
        slopes = (up["log_spread"] - down["log_spread"]) / (2 * _STEP)
        pull = (up["log_prior"] - down["log_prior"]) / (2 * _STEP)
        stiffness = (2 * here["log_prior"] - up["log_prior"] - down["log_prior"]) / _STEP**2
        stiffness = stiffness.clamp(min=1e-2)
        change = torch.zeros_like(pull)
        for _ in range(10):  # Newton's method, on a concave function
            squares = here["squares"] * (-2 * change @ slopes).exp()
            gradient = slopes @ (squares - counts) + pull - stiffness * change
            move = torch.linalg.solve(
                2 * (slopes * squares) @ slopes.T + stiffness.diag(), gradient
            )
            change += move / (2 * move.abs().max()).clamp(min=1)
        return change / change.abs().max().clamp(min=1)  # γ is only local

    def _terms(self, z: Tensor) -> dict[str, Tensor]:
        log_spreads, squares = [], []
        with self.joint.context(z):
            sites = sample_sites(self.joint.run_at(z))
            for site in (sites[name] for name in self.scaled):
                fn = site["fn"]
                log_spread, square = fn.stddev.log(), ((site["value"] - fn.mean) / fn.stddev) ** 2
                log_spreads.append((log_spread.mean() if is_data(site) else log_spread).flatten())
                squares.append((square.sum() if is_data(site) else square).flatten())
            priors = [
                site["fn"].log_prob(site["value"]).sum() + site["log_jacobian"].sum()
                for site in (sites[name] for name in self.names)
            ]
        return {
            "log_spread": torch.cat(log_spreads),
            "squares": torch.cat(squares),
            "log_prior": torch.stack(priors).sum(),
        }
