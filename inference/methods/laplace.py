"""Laplace's method: a Gaussian at the mode z* of the unconstrained posterior, with its curvature H.

log evidence ≈ log p(data, z*) + (size / 2) log 2π − ½ log det H
"""

import numpy as np

from ..results.runs import Run
from .base import Method, Options
from .engine import Engine
from .importance import first_draws, weighted_draws
from .modes import describe, find_modes, jump_advice, other_modes_advice, restarts

LARGEST = 3000  # dimensions


class Laplace(Method):
    def run(self, engine: Engine, options: Options) -> Run:
        if engine.joint.size > LARGEST:
            raise ValueError(
                f"Laplace's method needs the whole Hessian, and its limit is {LARGEST:,} latent "
                f"numbers; this model has {engine.joint.size:,}. Use method='variational'."
            )
        density, starts = engine.prepare(restarts(engine, options.num_chains))
        modes = find_modes(engine.joint, density, starts, options, LARGEST)
        mode = next((mode for mode in modes if mode.laplace), modes[0])
        if mode.laplace is None:
            fault = "The density has a kink at its mode, or no curvature."
            raise ValueError(
                "There is no Laplace approximation, which needs a peak with a positive definite "
                f"Hessian. {fault if mode.is_peak else mode.fault(engine.joint)} The methods "
                "'nuts', 'variational' and 'pathfinder' need none."
            )
        draws = weighted_draws(density, [mode.laplace], options, np.random.default_rng(engine.seed))
        return draws.run(
            engine.joint,
            density,
            first_draws(options),
            describe(modes),
            advice=[*draws.unweighted_advice(), *other_modes_advice(modes), *jump_advice(density)],
            log_evidence=mode.log_density + float(mode.laplace.log_volume),
        )
