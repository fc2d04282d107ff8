"""Draw x from a density ∝ b(x) exp(t · U(x)), with b a standard normal and one tilt t a row."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice

import torch
from torch import Tensor

from ppmodels.inference.errors import ConvergenceWarning, warn
from ppmodels.inference.model.chunks import at_once

BASE_DRAWS = 20_000
LEAST_ACCEPTANCE = 1 / 5000  # below this, MCMC is the cheaper way
PROPOSALS_IN_A_ROUND = 16_384
PILOT_TILTS = 32
PILOT_CHAINS = 16
PILOT_STEPS = (256, 512, 1024, 2048, 4096, 8192)
MOST_R_HAT = 1.05


@dataclass(frozen=True)
class Potentials:
    """U(x) at a fixed θ. Each potential lies between `low` and `high`."""

    function: Callable[[Tensor], Tensor]
    inputs: int
    low: float
    high: float
    dtype: torch.dtype
    device: torch.device

    def draw_base(self, *shape: int) -> Tensor:
        return torch.randn(*shape, self.inputs, dtype=self.dtype, device=self.device)

    def base_draws(self) -> Tensor:
        """The same draws of b every time, so that estimates are smooth functions of θ."""
        generator = torch.Generator().manual_seed(0)
        draws = torch.randn(BASE_DRAWS, self.inputs, generator=generator, dtype=torch.float32)
        return draws.to(self.device, self.dtype)

    def at_base_draws(self) -> Tensor:
        return self.function(self.base_draws())

    def exponent(self, x: Tensor, tilts: Tensor) -> Tensor:
        return (self.function(x) * tilts).sum(-1)

    def ceiling(self, tilts: Tensor) -> Tensor:
        """A bound on t · U(x) over all x."""
        return torch.maximum(tilts * self.low, tilts * self.high).sum(-1)


def can_reject(potentials: Potentials, tilts: Tensor) -> bool:
    """Whether rejection sampling would accept often enough, at each of these tilts."""
    if not math.isfinite(potentials.high - potentials.low):
        return False
    at_base = potentials.at_base_draws()
    return all(
        (at_base @ part.T - potentials.ceiling(part)).exp().mean(0).min() >= LEAST_ACCEPTANCE
        for part in tilts.split(at_once(len(at_base)))
    )


def by_rejection(potentials: Potentials, tilts: Tensor) -> Tensor:
    """Exact draws: propose x from b, and keep it with probability exp(t · U(x) − ceiling)."""
    x = tilts.new_empty(len(tilts), potentials.inputs)
    ceiling = potentials.ceiling(tilts)
    waiting = torch.arange(len(tilts), device=tilts.device)
    while len(waiting):
        proposals = potentials.draw_base(max(PROPOSALS_IN_A_ROUND // len(waiting), 1), len(waiting))
        log_chance = potentials.exponent(proposals, tilts[waiting]) - ceiling[waiting]
        accepted = torch.rand_like(log_chance).log() < log_chance
        done, first = accepted.max(0)
        x[waiting[done]] = proposals[first[done], done]
        waiting = waiting[~done]
    return x


def by_mcmc(potentials: Potentials, tilts: Tensor) -> Tensor:
    """The ends of independent chains, one a row, run for as long as pilot chains took to mix."""
    if not tilts.isfinite().all() or potentials.at_base_draws().isnan().any():
        raise ValueError("Cannot simulate x: c or θ holds a NaN or an infinite value.")
    steps = _steps_to_mix(potentials, _spread_of(tilts))
    states = _walk(potentials, tilts, potentials.draw_base(len(tilts)))
    x, _ = next(islice(states, steps, None))
    return x


def _walk(potentials: Potentials, tilts: Tensor, x: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Metropolis steps x′ = √(1 − β²) x + β ε, which preserve b, and so need only the tilt.

    β is drawn afresh, from 0.01 to 1, in place of tuning. β = 1 jumps between modes.
    """
    exponent = potentials.exponent(x, tilts)
    while True:
        yield x, exponent
        beta = (10 ** (3 * torch.rand_like(exponent) - 2)).clamp(max=1).unsqueeze(-1)
        proposal = (1 - beta**2).sqrt() * x + beta * torch.randn_like(x)
        proposed = potentials.exponent(proposal, tilts)
        accepted = torch.rand_like(exponent).log() < proposed - exponent
        x = torch.where(accepted.unsqueeze(-1), proposal, x)
        exponent = torch.where(accepted, proposed, exponent)


def _spread_of(tilts: Tensor) -> Tensor:
    """A few distinct tilts. Those of a scalar c lie on a line, and both ends are kept."""
    distinct = tilts.unique(dim=0)
    picks = torch.linspace(0, len(distinct) - 1, min(len(distinct), PILOT_TILTS))
    return distinct[picks.round().long()]


def _steps_to_mix(potentials: Potentials, tilts: Tensor) -> int:
    """The steps after which several chains at each tilt agree on x and on t · U(x)."""
    # Half start at the best base draws, so that a mode which the rest cannot reach shows up.
    best = (potentials.at_base_draws() @ tilts.T).topk(PILOT_CHAINS // 2, dim=0).indices
    start = torch.cat([potentials.base_draws()[best], potentials.draw_base(*best.shape)])
    states = _walk(potentials, tilts, start)
    for steps in PILOT_STEPS:
        # Each round runs as long again as all before it, and judges 128 thinned states.
        recent = islice(states, 0, steps // 2, steps // 256)
        r_hat = _r_hat(torch.stack([torch.cat([x, e.unsqueeze(-1)], -1) for x, e in recent]))
        if r_hat <= MOST_R_HAT:
            return steps
    warn(
        f"MCMC for x has not converged after {steps} steps (R-hat {r_hat:.2f}), so the simulated "
        "rows may not follow Q(x|c). Use smaller output weights or more noise.",
        ConvergenceWarning,
    )
    return steps


def _r_hat(states: Tensor) -> float:
    """The worst R-hat of (step, chain, ...) states. A quantity that never varies counts as 1."""
    within, between = states.var(0).mean(0), states.mean(0).var(0)
    return float((1 + torch.where(between == 0, 0, between / within)).sqrt().max())
