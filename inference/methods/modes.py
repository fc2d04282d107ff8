"""Climb from several starts, and tell which modes they reached and whether those are peaks."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize

from ..compiler.contract import Density
from ..model.chunks import at_once
from ..model.joint import LogJoint
from ..model.starts import ImproperPrior, first_points, prior_draws
from ..optimisers.climb import newton, rounds
from ..optimisers.curvature import coordinate_scales, evaluate
from ..optimisers.lbfgs import LbfgsState
from ..parallel.progress import progress_bar
from .base import Options
from .engine import Engine
from .gaussian import GaussianFit

DENSE_UP_TO = 1000  # dimensions, for a whole Hessian
_STEPS_PER_DRAW = 10  # so that num_warmup allows about as many gradients as it does for NUTS
_PROBED = 1000  # coordinates
_RISING_ABOVE, _LEVEL = 1e-3, 1e-4  # nats


@dataclass(frozen=True)
class Mode:
    position: Tensor
    log_density: float
    restarts: list[int]  # those that ended here
    is_rising: bool  # the climb was cut short
    degenerate: Tensor  # the coordinates in which the density does not fall both ways
    is_level: bool  # a peak or a plateau, unlike a funnel's neck, which rises until it overflows
    laplace: GaussianFit | None  # at a peak whose curvature was measured, and is positive definite

    @property
    def is_peak(self) -> bool:
        return not (self.is_rising or self.degenerate.any())

    def fault(self, joint: LogJoint) -> str:
        """Why this is not a peak."""
        if self.is_rising:
            return (
                "The mode was not reached: the density was still rising when the search stopped. "
                "Raise num_warmup. If a scale is shrinking to 0, as in the neck of a funnel, the "
                "mode is degenerate: non-centre the prior."
            )
        names = [k for k, latent in joint.latents.items() if self.degenerate[latent.span].any()]
        return (
            f"The mode is degenerate in the sites {names}: the density does not fall on every "
            "side of it. It lies on a boundary, in the neck of a funnel, or on a flat ridge. "
            "Non-centre hierarchical priors, or use priors that keep these sites from their limits."
        )


def restarts(engine: Engine, count: int) -> Tensor:
    """Proposed starts. Every second one is from the prior, which knows the model's units."""
    z = first_points(engine.joint, count, engine.seed, engine.init_values)
    if count > 1 and not engine.init_values:
        with suppress(ImproperPrior):
            z[1::2] = prior_draws(engine.joint, count // 2, engine.seed)
    return z


def find_modes(
    joint: LogJoint,
    density: Density,
    starts: Tensor,
    options: Options,
    dense_up_to: int = DENSE_UP_TO,
    watch: Callable[[LbfgsState], None] | None = None,
) -> list[Mode]:
    """The distinct modes, the highest first. `watch` sees each round of the climb."""
    steps = _STEPS_PER_DRAW * options.num_warmup
    newton_steps = min(options.num_warmup + 1, 30, max(6000 // density.size, 3))
    with progress_bar("climbing", max(steps, 1), options.progress) as bar:
        for last in rounds(density, starts, steps, bar=bar):
            if watch:
                watch(last.state)
    modes: list[Mode] = []
    for restart in last.state.log_density.argsort(descending=True, stable=True).tolist():
        z = _on_one_circle(joint, last.state.position[restart])
        if (mode := _on_the_hill_of(density, z, modes)) is None:
            scale, gain = last.state.variance[restart].sqrt(), float(last.gains[restart])
            found = _finish(density, z, scale, gain, newton_steps * (density.size <= dense_up_to))
            if (mode := _on_the_hill_of(density, found.position, modes)) is None:
                modes.append(mode := found)
        mode.restarts.append(restart)
    return sorted(modes, key=lambda mode: -mode.log_density)


def _on_one_circle(joint: LogJoint, z: Tensor) -> Tensor:
    """Angles that differ by whole turns are one mode."""
    values = joint.latent_values(z)
    turns = (z - joint.unconstrain(lambda site: values[site["name"]])) / (2 * math.pi)
    return torch.where((turns - turns.round()).abs() < 1e-9, z - 2 * math.pi * turns.round(), z)


def _on_the_hill_of(density: Density, z: Tensor, modes: list[Mode]) -> Mode | None:
    """A mode that is no lower than z, with no valley on the straight way there."""
    shares = torch.linspace(0, 1, 16, dtype=torch.float64)[:, None]
    for mode in modes:
        values = evaluate(density, z.lerp(mode.position, shares))[0]
        if values.min() > values[0] - 0.01:
            return mode
    return None


def _finish(density: Density, z: Tensor, scale: Tensor, gain: float, newton_steps: int) -> Mode:
    laplace, ridges = None, z.new_zeros((0, len(z)))
    if newton_steps:
        z, root, is_concave, gain = newton(density, z, scale, newton_steps)
        laplace, ridges = GaussianFit.full(z, root) if is_concave else None, root.T
    scale = coordinate_scales(density, z[None], scale[None])[0]
    # At a boundary or in a funnel's neck, the unconstrained value has run far out.
    probed = z.abs().argsort(descending=True, stable=True)[:_PROBED]
    ridges = ridges[(ridges / scale).norm(dim=1) > 0.5]
    axes = (scale * (torch.arange(len(z)) == k[:, None]) for k in probed.split(at_once(2 * len(z))))
    value, degenerate, is_level = evaluate(density, z)[0], torch.zeros_like(z).bool(), True
    for ways in chain(axes, [ridges] if len(ridges) else []):
        # A quarter of a standard deviation from a Gaussian's peak, the drop is 0.03.
        drops = value - evaluate(density, z + 0.25 * torch.stack([ways, -ways]))[0]
        shares = normalize(ways[~((drops > _LEVEL) & drops.isfinite()).all(0)] / scale).square()
        degenerate |= (shares > 0.5 / len(z)).any(0)
        is_level &= bool(((drops > -_LEVEL) & drops.isfinite()).all())
    mode = Mode(z, float(value), [], gain > _RISING_ABOVE, degenerate, is_level, None)
    # Across a kink, the curvature grows without limit as the step that measures it shrinks.
    is_smooth = laplace is not None and bool((laplace.scale > 0.1 * scale).all())
    return replace(mode, laplace=laplace) if mode.is_peak and is_smooth else mode


def describe(modes: list[Mode]) -> dict[str, Any]:
    return {
        "restarts": sum(len(mode.restarts) for mode in modes),
        "mode_log_densities": [mode.log_density for mode in modes],
    }


def other_modes_advice(modes: list[Mode]) -> list[str]:
    """For a single Gaussian, whose importance weights cannot see another mode."""
    peaks = [mode for mode in modes if mode.is_peak]
    # A lower mode can still hold the mass, by being wider in every dimension.
    if len(peaks) < 2 or peaks[0].log_density - peaks[1].log_density > 10 + len(peaks[0].position):
        return []
    return [
        f"The restarts disagree: they found {len(peaks)} modes, and the Gaussian covers only one. "
        "Unless the others only swap units or components, use method='smc' or 'pathfinder'."
    ]


def jump_advice(density: Density) -> list[str]:
    if not density.may_jump:
        return []
    return [
        "The model's density may jump, as it does at a threshold on a latent value. This method "
        "follows gradients, which do not see a jump, so its answer may be wrong. Use NUTS or SMC."
    ]
