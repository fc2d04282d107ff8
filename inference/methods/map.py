"""The maximum a posteriori fit: the mode of the constrained values, so with no Jacobian term."""

from dataclasses import replace

import numpy as np
import torch

from ..compiler.contract import Density
from ..optimisers.curvature import evaluate
from ..results.runs import Run
from .base import Method, Options
from .engine import Engine
from .gaussian import GaussianFit, standard_normal
from .modes import describe, find_modes, jump_advice, restarts

_PROBES = 64
_TYPICAL_WITHIN = 3.0  # standard deviations


class Map(Method):
    def checked(self, options: Options) -> Options:
        return replace(super().checked(options), num_samples=1)

    def run(self, engine: Engine, options: Options) -> Run:
        density, starts = engine.prepare(
            restarts(engine, options.num_chains), engine.without_jacobian
        )
        modes = find_modes(engine.joint, density, starts, options)
        # The neck of a funnel rises without end. A true mode below it is the better answer.
        best = next((mode for mode in modes if mode.is_level), modes[0])
        rivals = [mode for mode in modes if mode is not best and (mode.is_peak or mode.is_rising)]
        advice = []
        if not best.is_peak:
            advice.append(f"{best.fault(engine.joint)} Or sample the posterior with NUTS.")
        elif best is not modes[0]:
            advice.append(
                "The restarts disagree: this is a local mode, and some climbed higher without "
                "reaching one. They may be in the degenerate neck of a funnel: non-centre the "
                "prior, or sample the posterior with NUTS."
            )
        elif rivals:
            gap = best.log_density - rivals[0].log_density
            advice.append(
                f"The restarts disagree: {len(best.restarts)} of {options.num_chains} reached this "
                f"mode, and the next is {gap:.2f} nats lower. Unless they only swap units or "
                "components, a higher one may have been missed: raise num_chains."
            )
        elif best.laplace and _distance_to_mass(density, best.laplace) > _TYPICAL_WITHIN:
            advice.append(
                "The mode is degenerate: it lies in a narrow neck, as of a funnel, and nearly all "
                "the posterior's mass is elsewhere. Non-centre the prior, or sample with NUTS."
            )
        z = best.position[None, None].to(density.dtype)
        statistics = {"log_density": torch.tensor([[best.log_density]], dtype=torch.float64)}
        advice += jump_advice(density)
        return Run(engine.joint, z, density.backend, statistics, describe(modes), advice)


def _distance_to_mass(density: Density, peak: GaussianFit) -> float:
    """How many standard deviations the mean is from the mode, as the third derivatives tell.

    Around the mode of a Gaussian, the gradients at opposite points cancel.
    """
    signs = standard_normal(_PROBES, density.size, np.random.default_rng(0)).sign()
    values, gradients = evaluate(density, peak.at(0.5 * torch.stack([signs, -signs])))
    pull = 4 * gradients[:, values.isfinite().all(0)].mean((0, 1))
    return float(((peak.at(peak.whitened(pull)) - peak.mean) / peak.scale).abs().max())
