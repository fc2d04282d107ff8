"""One step along a trajectory, of Hamiltonian or of isokinetic dynamics."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..compiler.contract import ChainDensity
from .metric import Metric

OUTER_KICK = 0.1931833275037836  # the two-stage splitting of least error (McLachlan 1995)


class Phase(NamedTuple):
    """A point in phase space."""

    position: Tensor
    log_density: Tensor
    gradient: Tensor
    momentum: Tensor

    def reversed(self) -> "Phase":
        return self._replace(momentum=-self.momentum)

    def hamiltonian(self) -> Tensor:
        return 0.5 * self.momentum.square().sum(dtype=torch.float64) - self.log_density


def leapfrog(density: ChainDensity, metric: Metric, start: Phase, step_size: Tensor) -> Phase:
    size = step_size.to(start.position.dtype)
    momentum = start.momentum + 0.5 * size * metric.force(start.gradient)
    position = start.position + size * metric.velocity(momentum)
    value, gradient = density(position)
    return Phase(position, value, gradient, momentum + 0.5 * size * metric.force(gradient))


def isokinetic_step(
    density: ChainDensity, metric: Metric, start: Phase, step_size: Tensor
) -> tuple[Phase, Tensor]:
    """A step of two gradients that keeps the momentum at length 1, and its energy error."""
    momentum, kinetic = isokinetic_kick(
        start.momentum, metric.force(start.gradient), OUTER_KICK * step_size
    )
    position = start.position
    for share in (1 - 2 * OUTER_KICK, OUTER_KICK):
        position = position + 0.5 * step_size * metric.velocity(momentum)
        value, gradient = density(position)
        momentum, gained = isokinetic_kick(momentum, metric.force(gradient), share * step_size)
        kinetic = kinetic + gained
    error = kinetic - (value - start.log_density).to(kinetic.dtype)
    return Phase(position, value, gradient, momentum), error


def isokinetic_kick(momentum: Tensor, force: Tensor, time: Tensor) -> tuple[Tensor, Tensor]:
    """Turn the momentum towards a constant force, exactly; also the kinetic energy gained."""
    freedom = len(momentum) - 1
    norm = force.norm().clamp(min=1e-30)
    along = ((momentum * force).sum() / norm).clamp(-1, 1)
    angle = time * norm / freedom
    turn = -torch.expm1(-angle)
    turned = force * (turn * (2 - turn + along * turn) / norm) + 2 * (1 - turn) * momentum
    kinetic = freedom * (angle + torch.log1p(-0.5 * (1 - along) * turn * (2 - turn)))
    return unit(turned), kinetic


def unit(vector: Tensor) -> Tensor:
    return vector * vector.norm().reciprocal()
