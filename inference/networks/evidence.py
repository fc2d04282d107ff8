"""A model's prior and noise scales, and the values that give a linear model the most evidence."""

import math
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress

import numpy as np
import torch
from scipy import optimize
from torch import Tensor
from torch.distributions import Normal, constraints

from ..compiler.contract import Density
from ..model.joint import LogJoint
from ..model.sites import Site, is_data, sample_sites, unwrapped
from ..optimisers.curvature import evaluate
from .curvature import Fisher, left_out_variance, sampled_rows

_STEP = 1e-3  # of a finite difference in a scale's coordinate


def _is_normal(site: Site) -> bool:
    return isinstance(unwrapped(site["fn"]), Normal)


def is_real(site: Site) -> bool:
    support = site["fn"].support
    while isinstance(support, constraints.independent):
        support = support.base_constraint
    return support is constraints.real


def hyperparameters(joint: LogJoint, z: Tensor) -> set[str]:
    """The latent sites that set the spread of another one's prior."""
    joint = joint.on_rows(slice(1))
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
    """The prior's standard deviation or, where that is infinite or unknown, its scale parameter."""
    with suppress(NotImplementedError):
        if (deviation := site["fn"].stddev).isfinite().all():
            return deviation
    return getattr(unwrapped(site["fn"]), "scale", None)


def prior_spread(joint: LogJoint, z: Tensor) -> Tensor:
    """The spread of each coordinate's prior; 1 where that is not known."""
    spread = torch.ones_like(z)
    with joint.context(z):
        sites = sample_sites(joint.on_rows(slice(1)).run_at(z))
        for name, latent in joint.latents.items():
            if is_real(sites[name]) and (known := _spread(sites[name])) is not None:
                spread[latent.span] = known.flatten().nan_to_num(1, 1)
    return spread


class Scales:
    """The scale sites of a model, from a map of each to the sites that it scales."""

    def __init__(
        self, joint: LogJoint, scales: Mapping[str, Sequence[str]], fisher: Fisher
    ) -> None:
        self.joint, self.names, self._fisher = joint, list(scales), fisher
        scaled = list(dict.fromkeys(name for names in scales.values() for name in names))
        for name in self.names:
            if name not in joint.latents:
                raise ValueError(
                    f"The scale {name!r} is not one of the sites {list(joint.latents)}."
                )
        for name in scaled:
            site = joint.sites.get(name)
            if site is None or not (is_data(site) or _is_normal(site)):
                raise ValueError(f"A scale is declared for {name!r}, which is not a Normal site.")
        self.weights = [name for name in scaled if name in joint.latents]
        self.of_noise = [name for name in scales if set(scales[name]) - set(self.weights)]
        self.of_weights = [name for name in scales if name not in self.of_noise]

    def mask(self, names: Collection[str]) -> Tensor:
        """Which coordinates of z belong to these sites."""
        result = torch.zeros(self.joint.size, dtype=torch.bool)
        for name in names:
            result[self.joint.latents[name].span] = True
        return result

    def mean_squares(self, z: Tensor) -> Tensor:
        """For each scale's coordinate, the mean square of its weights in units of their prior."""
        one = self.joint.on_rows(slice(1))
        with one.context(z), torch.enable_grad():
            z = z.clone().requires_grad_()
            sites = list(map(sample_sites(one.run_at(z)).__getitem__, self.weights))
            logs = torch.cat([site["fn"].stddev.log().flatten() for site in sites]) + 0 * z.sum()
            gaps = torch.cat([(site["value"] - site["fn"].mean).flatten() for site in sites])
            total, count = (
                torch.autograd.grad(logs, z, each.detach(), retain_graph=True)[0]
                for each in ((gaps / logs.exp()).square(), torch.ones_like(logs))
            )
        return (total / count).nan_to_num(1)

    def is_gaussian(self, points: Tensor, held: Collection[str]) -> bool:
        """Whether the posterior is, given the `held` sites. Its gradient is then linear."""
        few, is_free = self.joint.on_rows(slice(16)), ~self.mask(held)
        gradients = []
        for share in (0.0, 0.4, 1.0):
            with torch.enable_grad():
                z = points[0].lerp(points[-1] + 0.3, share * is_free.to(points)).requires_grad_()
                gradients.append(torch.autograd.grad(few(z), z)[0][is_free])
        start, between, end = gradients
        bend = (between - start.lerp(end, 0.4)).abs()
        return bool((bend <= 1e-9 * (start.abs() + end.abs())).all())

    def most_evident(self, density: Density, z: Tensor, held: Collection[str]) -> Tensor:
        """The mode of a Gaussian posterior, at the scales h with the greatest evidence × p(h).

        The evidence's gradient by h is the posterior mean of the density's. That is quadratic in
        the weights, so two points on each of the posterior's axes give its mean exactly.
        """
        is_scale, is_free = self.mask(self.names), ~self.mask(held)
        z, axes = z.clone(), prior_spread(self.joint, z).diag()[is_free]
        best, most = z, -math.inf

        def cost(h: np.ndarray) -> tuple[float, np.ndarray]:
            nonlocal axes, best, most
            point = torch.where(is_scale, 0, best).masked_scatter(is_scale, torch.tensor(h))
            slope = evaluate(density, point)[1]
            curvature = (slope - evaluate(density, point + axes)[1]) @ axes.T
            values, vectors = torch.linalg.eigh((curvature + curvature.T).nan_to_num(0, 0, 0) / 2)
            turned = (vectors * values.clamp(min=1e-15 * values[-1]).rsqrt()).T @ axes
            point = point + turned @ slope @ turned
            value, slope = evaluate(density, point)
            around = evaluate(density, point + torch.cat([turned, -turned]))[1]
            value = value + torch.linalg.slogdet(turned[:, is_free])[1]
            slope = slope + (around - slope).sum(0) / 2
            if not (value + slope.sum()).isfinite():
                return -most + 1e3, np.zeros_like(h)
            if value > most:
                axes, best, most = turned, point, float(value)
            return -float(value), -slope[is_scale].numpy()

        for _ in range(10):  # a box about each start keeps the line search from overflowing
            h = best[is_scale].numpy()
            box = optimize.Bounds(h - 4, h + 4)
            optimize.minimize(cost, h, jac=True, bounds=box, options={"gtol": 1e-2, "ftol": 1e-8})
            if abs(best[is_scale].numpy() - h).max() < 3.9:
                break
        return best

    def left_out_variance(self, z: Tensor, held: Collection[str]) -> float:
        """The variance with which a row is predicted from the others, over that of its noise."""
        spread = prior_spread(self.joint, z).masked_fill(self.mask(held), 0)
        return left_out_variance(self.joint, self._fisher, z, spread)

    def widened(self, z: Tensor, factor: float) -> Tensor:
        """By Newton's method, since a noise site may be a variance, or be added to a floor."""
        direction, wanted = self.mask(self.of_noise).to(z), self._log_noise(z) + math.log(factor)
        for _ in range(8):
            here = self._log_noise(z)
            slope = (self._log_noise(z + _STEP * direction) - here) / _STEP
            if not (slope and abs(wanted - here) > 1e-9):
                break
            z = z + min(max((wanted - here) / slope, -3), 3) * direction
        return z

    def _log_noise(self, z: Tensor) -> float:
        with self.joint.context(z):
            sites = sample_sites(sampled_rows(self.joint).run_at(z)).values()
            return next(float(site["fn"].stddev.log().mean()) for site in sites if is_data(site))
