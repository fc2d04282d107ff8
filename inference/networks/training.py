"""Trained networks, at which a committee's chains or a variational fit can start.

Adam moves every coordinate at one rate, which suits standardised data only. With data in their own
units, L-BFGS climbs instead, and the curvature where it ends gives each coordinate its unit.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..compiler.contract import Density
from ..methods.engine import Engine
from ..model.joint import LogJoint
from ..optimisers.adam import Adam
from ..optimisers.climb import climb
from ..optimisers.curvature import coordinate_scales, curvature_times
from ..parallel.progress import progress_bar
from ..samplers.driver import Chains
from .evidence import Scales, hyperparameters
from .row_model import RowModel
from .rows import RowJoint

_STEPS = 300
_FAR_BEHIND = 0.2  # nats a row
_LARGEST_DENSE = 300  # coordinates; the whitening costs their square in every gradient


class Trained(NamedTuple):
    engine: Engine
    density: Density
    z: Tensor


def train(model: RowModel, joint: LogJoint, scales: Scales, count: int, progress: bool) -> Trained:
    """Prior scales stay put. Training would swell a non-centred one, and collapse a centred one."""
    engine = model.engine(joint)
    undeclared = set() if model.is_standardised else hyperparameters(joint, engine.points[0])
    density, z = engine.prepare(model.prior_points(joint, count, {*scales.names, *undeclared}))
    is_free = ~scales.mask({*scales.of_weights, *undeclared})
    with progress_bar("training", _STEPS, progress) as bar:
        if not model.is_standardised:
            ends = climb(density, model.tamed(joint, density, z), _STEPS, is_free, bar)
            margin = _FAR_BEHIND * len(joint.args[0]) + joint.size
            return Trained(
                engine, density, without_stragglers(ends.position, ends.log_density, margin)
            )
        chains = Chains(density, Adam(), z, bar=bar)
        chains.set(rate=Adam.rate * is_free)
        chains.run(_STEPS)
    return Trained(engine, density, chains.state.position)


def without_stragglers(z: Tensor, log_density: Tensor, margin: float) -> Tensor:
    """A start from a vague prior can be stranded on a plateau. It joins one that has arrived."""
    has_arrived = log_density >= log_density.max() - margin
    arrived = z[has_arrived]
    copies = arrived[torch.arange(len(has_arrived)) % len(arrived)]
    return torch.where(has_arrived[:, None], z, copies)


def units(density: Density, z: Tensor) -> Tensor:
    """About each coordinate's posterior standard deviation given the others, near the points z."""
    return coordinate_scales(density, z, torch.ones_like(z)).median(0).values


def whitened(joint: RowJoint, trained: Trained) -> tuple[RowJoint, Trained]:
    """The same networks, in coordinates in which the posterior around them is about round."""
    engine, density, z = trained
    unit, centre = units(density, z), z.median(0).values
    root, inverse = whitening(density, z, unit)
    points = (z - centre) / unit
    points = points if inverse is None else points @ inverse
    joint = joint.in_basis(centre, root)
    engine = Engine(joint, engine.like, engine.backend, engine.seed)
    return joint, Trained(engine, *engine.prepare(points))


def whitening(density: Density, z: Tensor, unit: Tensor) -> tuple[Tensor, Tensor | None]:
    """A root of the covariance, or its diagonal; and for a matrix, its inverse in those units.

    The curvature is averaged over the networks z, so that it suits those in different modes. Its
    symmetric root keeps each new coordinate close to an old one, for a diagonal metric to adapt to.
    """
    if len(unit) > _LARGEST_DENSE:
        return unit, None
    curvatures = [curvature_times(density, point, unit.diag()) * unit for point in z]
    mean = torch.stack([_power(each.nan_to_num(0, 0, 0), 1) for each in curvatures]).mean(0)
    mean += (unit == 0).diag()  # held coordinates
    return unit[:, None] * _power(mean, -0.5), _power(mean, 0.5)


def _power(matrix: Tensor, exponent: float) -> Tensor:
    """A power of a symmetric matrix's absolute value."""
    values, vectors = torch.linalg.eigh((matrix + matrix.T) / 2)
    return vectors * values.abs().clamp(min=1e-14) ** exponent @ vectors.T
