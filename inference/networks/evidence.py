"""Set prior and noise scales by the evidence (MacKay 1992).

With h the scales, and γ held at its value at the mode w, each update maximises

    Σ_i −γ_i log σ_i(h) − w_i² / 2σ_i(h)²    −(N − Σγ) log σ(h) − Σ residual² / 2σ(h)²    + log p(h)

For one scale to a group and a flat p(h) this is α = γ / |w|² and β = (N − Σγ) / Σ residual². It
also covers weights with several scales, such as a layer's and an input's. Weights that shape only
the noise use up no residuals, so they are left out of N − Σγ.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributions import Normal, constraints

from ..model.batching import map_rows
from ..model.joint import LogJoint
from ..model.sites import Site, is_data, sample_sites, unwrapped
from .curvature import Fisher, gauss_newton, left_out_variance, row_chunks, sampled_rows

_STEP = 1e-3  # of the finite differences in h
_MOST_FREED = 512  # scales: an update takes memory in proportion to them times the weights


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


class Assessment(NamedTuple):
    z: Tensor
    log_evidence: float  # with log p(h), and up to a constant
    well_determined: float  # Σγ
    counts: Tensor  # γ of each scaled weight, and N − Σγ for the noise
    terms: dict[str, Tensor]


class Scales:
    """The scale sites of a model, from a map of each to the Normal sites that it scales."""

    def __init__(
        self, joint: LogJoint, scales: Mapping[str, Sequence[str]], fisher: Fisher
    ) -> None:
        self.joint, self.names, self._fisher = joint, list(scales), fisher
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
        self._noise = {name for name in scales if set(scales[name]) - set(self.weights)}
        self.of_weights = [name for name in scales if name not in self._noise]
        self.single = [name for name in self.of_weights if joint.latents[name].shape.numel() == 1]
        self.is_scale = self.mask(self.names)
        self._sample = sampled_rows(joint) if self._noise else joint.on_rows(slice(1))

    def mask(self, names: Collection[str]) -> Tensor:
        """Which coordinates of z belong to these sites."""
        result = torch.zeros(self.joint.size, dtype=torch.bool)
        for name in names:
            result[self.joint.latents[name].span] = True
        return result

    def noise_weights(self, z: Tensor) -> list[str]:
        """The Normal sites that move a declared noise from row to row, and leave the mean alone."""
        if not self._noise:
            return []
        few = self.joint.on_rows(slice(16))
        with few.context(z), torch.enable_grad():
            z = z.clone().requires_grad_()
            (fn,) = (site["fn"] for site in sample_sites(few.run_at(z)).values() if is_data(site))
            of_mean, of_spread = (
                torch.autograd.grad(x.square().sum() + 0 * z.sum(), z, retain_graph=True)[0]
                for x in (fn.mean, fn.stddev)
            )
        return [
            name
            for name, latent in self.joint.latents.items()
            if name not in self.names and _is_normal(self.joint.sites[name])
            if of_spread[latent.span].any() and not of_mean[latent.span].any()
        ]

    def prior_spread(self, z: Tensor) -> Tensor:
        """It is 0 for the scales themselves."""
        return prior_spread(self.joint, z).masked_fill(self.is_scale, 0)

    def directions(self, *, every: bool = False) -> list[Tensor]:
        """Ever freer ways to move the scales, each a matrix of (directions, scales).

        First all the single weight scales move as one, then each alone, and then also those that
        come in vectors, such as one for each input. Noise scales are always free.

        With classes only the first way is open, unless `every` way is asked for. The others raise
        the evidence by sharpening the outputs, which makes a single network overconfident.
        """
        spans = [(name, latent.shape.numel()) for name, latent in self.joint.latents.items()]
        kinds = [(name, size) for name, size in spans if name in self.names for _ in range(size)]
        is_noise = torch.tensor([name in self._noise for name, _ in kinds])
        is_single = torch.tensor([size == 1 for _, size in kinds]) & ~is_noise
        is_few = is_noise | is_single

        def each(chosen: Tensor) -> Tensor:
            return (chosen.nonzero() == torch.arange(len(kinds))).double()

        ways = []
        if is_single.sum() > 1:
            ways.append(torch.cat([each(is_noise), is_single[None].double()]))
        if is_few.any():
            ways.append(each(is_few))
        if not is_few.all() and len(kinds) <= _MOST_FREED:
            ways.append(each(torch.ones_like(is_few)))
        ways = ways or [torch.ones((1, len(kinds)), dtype=torch.float64)]
        sites = self.joint.sites.values()
        has_classes = any(is_data(site) and site["fn"].support.is_discrete for site in sites)
        return ways[:1] if has_classes and not every else ways

    def assess(self, z: Tensor, log_density: float, held: Collection[str] = ()) -> Assessment:
        """The evidence at the mode z, whose log density has no Jacobian terms."""
        spread = self.prior_spread(z)
        gamma, log_determinant, gamma_of_mean = gauss_newton(
            self.joint, self._fisher, z, spread * ~self.mask(held)
        )
        counts = [
            gamma[self.joint.latents[name].span]
            if name in self.weights
            else z.new_tensor([max(self.joint.sites[name]["value"].numel() - gamma_of_mean, 1)])
            for name in self.scaled
        ]
        terms = self._terms(z)
        if self._noise and self._sample is not self.joint:
            terms["squares"] = self._squares_of_all_rows(z)
        log_occam = spread[~self.is_scale].log().sum() - log_determinant / 2
        log_evidence = log_density + float(terms["log_jacobian"] + log_occam)
        return Assessment(z, log_evidence, float(gamma.sum()), torch.cat(counts), terms)

    def change(self, at: Assessment, directions: Tensor) -> Tensor:
        """How far one update moves z, along the given directions of the scales."""
        moves = at.z.new_zeros((len(directions), len(at.z)))
        moves[:, self.is_scale] = directions
        both = map_rows(self._terms, at.z + _STEP * torch.cat([moves, -moves]))
        (wider, narrower), (up, down) = (both[k].chunk(2) for k in ("log_spread", "log_prior"))
        slopes, pull = (wider - narrower) / (2 * _STEP), (up - down) / (2 * _STEP)
        stiffness = ((2 * at.terms["log_prior"] - up - down) / _STEP**2).clamp(min=1e-2)
        change = torch.zeros_like(pull)
        for _ in range(10):  # Newton's method, on a concave function
            squares = at.terms["squares"] * (-2 * change @ slopes).exp()
            gradient = slopes @ (squares - at.counts) + pull - stiffness * change
            curvature = 2 * (slopes * squares) @ slopes.T + stiffness.diag()
            move = torch.linalg.solve(curvature, gradient)
            change += move / (2 * move.abs().max()).clamp(min=1)
        return change / change.abs().max().clamp(min=1) @ moves  # γ is only local

    def all_noise(self, z: Tensor) -> Tensor:
        """z with the noise as wide as the data. From less, a network fits the noise and stays."""
        if not self._noise:
            return z
        (values,) = (site["value"] for site in self.joint.sites.values() if is_data(site))
        spread = float(values.double().std(0, correction=0).log().mean())
        return z + self._noise_move(z, spread) if math.isfinite(spread) else z

    def widening(self, z: Tensor, held: Collection[str]) -> tuple[float, Tensor]:
        """The factor by which errors on new rows exceed the noise, and the move that applies it.

        The factor is 1 unless the weights' uncertainty outweighs the noise.
        """
        spread = self.prior_spread(z) * ~self.mask(held)
        variance = left_out_variance(self.joint, self._fisher, z, spread) if self._noise else 1
        if not 2 < variance < math.inf:
            return 1.0, torch.zeros_like(z)
        move = self._noise_move(z, self._log_noise(z) + math.log(variance) / 2)
        return math.exp(self._log_noise(z + move) - self._log_noise(z)), move

    def _noise_move(self, z: Tensor, log_noise: float) -> Tensor:
        """By Newton's method, since a noise site may be a variance, or be added to a floor."""
        move, direction = torch.zeros_like(z), self.mask(self._noise).to(z)
        for _ in range(8):
            here = self._log_noise(z + move)
            slope = (self._log_noise(z + move + _STEP * direction) - here) / _STEP
            if not (slope and abs(log_noise - here) > 1e-9):
                break
            move += min(max((log_noise - here) / slope, -3), 3) * direction
        return move

    def _log_noise(self, z: Tensor) -> float:
        with self.joint.context(z):
            sites = sample_sites(self._sample.run_at(z)).values()
            return next(float(site["fn"].stddev.log().mean()) for site in sites if is_data(site))

    def _squares_of_all_rows(self, z: Tensor) -> Tensor:
        parts = [self._terms(z, some)["squares"] for some in row_chunks(self.joint)]
        sizes = [
            self.joint.latents[k].shape.numel() if k in self.weights else 1 for k in self.scaled
        ]
        is_weight = torch.tensor([name in self.weights for name in self.scaled])
        return torch.where(is_weight.repeat_interleave(torch.tensor(sizes)), parts[0], sum(parts))

    def _terms(self, z: Tensor, rows: LogJoint | None = None) -> dict[str, Tensor]:
        log_spreads, squares = [], []
        with self.joint.context(z):
            sites = sample_sites((rows or self._sample).run_at(z))
            for site in (sites[name] for name in self.scaled):
                fn = site["fn"]
                log_spread, square = fn.stddev.log(), ((site["value"] - fn.mean) / fn.stddev) ** 2
                log_spreads.append((log_spread.mean() if is_data(site) else log_spread).flatten())
                squares.append((square.sum() if is_data(site) else square).flatten())
            scales = [sites[name] for name in self.names]
            log_jacobian = torch.stack([site["log_jacobian"].sum() for site in scales]).sum()
            priors = [site["fn"].log_prob(site["value"]).sum() for site in scales]
        return {
            "log_spread": torch.cat(log_spreads),
            "squares": torch.cat(squares),
            "log_jacobian": log_jacobian,
            "log_prior": torch.stack(priors).sum() + log_jacobian,
        }
