"""Minibatch training that is judged on some held-out rows, which lie in batches of their own."""

from collections.abc import Callable
from typing import Self

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from ..methods.engine import Engine
from ..model.chunks import at_once
from ..model.joint import LogJoint
from .batch_plan import BatchPlan
from .batches import Batches
from .descent import Descent
from .evidence import Scales, hyperparameters
from .training import train, units

_MOST_SHARES = 1.3  # that the runs of one fit add up to
_COPIES_BY_CHANCE = 20  # rows for each distinct x, on average


class HeldOutFit:
    """Starts, and the means to train and to score them. The prior's scales are never climbed."""

    def __init__(
        self, plan: BatchPlan, scales: Scales, batches: Batches, starts: int, bar: tqdm
    ) -> None:
        self.plan, self.scales, self.batches, self._bar = plan, scales, batches, bar
        sample, joint = plan.sample, scales.joint
        self.training, self.held_out = batches.deal.parts
        self.rows = float(batches.deal.shares[self.held_out.start :].sum()) / batches.count
        self.held = hyperparameters(joint, batches.engine.points[0]) | {*scales.of_weights}
        late = sample.noise_weights & joint.latents.keys()
        self._is_late, self.is_noise = scales.mask(late), scales.mask(scales.of_noise)
        if sample.is_standardised:
            self.starts = plan.small_points(scales, joint, starts, {*self.held, *late})
            unit = batches.prior_scales(self.starts).clamp(max=1)
        else:
            _, self.sample_density, z = train(sample, joint, scales, starts, progress=False)
            self.starts, unit = z, units(self.sample_density, z)
        is_held = scales.mask(self.held)
        self.starts, self.unit = torch.where(is_held, self.starts[0], self.starts), unit * ~is_held
        self.descent = Descent(batches, self.starts, bar)

    @classmethod
    def of(
        cls,
        plan: BatchPlan,
        engine: Engine,
        objective: Callable[[LogJoint, Tensor], Tensor],
        fraction: float,
        starts: int,
        bar: tqdm,
    ) -> Self | None:
        """None if the model needs every row after all. The engine is that of the plan's sample."""
        is_out = held_out(plan.model.rows[0], fraction, plan.model.seed)
        deal = plan.deal((~is_out).nonzero()[:, 0], is_out.nonzero()[:, 0])
        batches = plan.compile(engine, deal, objective, starts)
        scales = plan.sample.scales_of(engine.joint)
        return cls(plan, scales, batches, starts, bar) if batches else None

    def unit_at(self, share: float) -> Tensor:
        """After that share of a run. The noise may vary only once the mean has been fitted."""
        return self.unit if share >= 0.5 else self.unit * ~self._is_late

    def trained(self, z: Tensor, share: float, rate: float = 1, *, on_all: bool = False) -> Tensor:
        """After a run that spends that share of the plan's passes."""
        worth = share * self._bar.total / _MOST_SHARES
        self.descent.begin(
            z, share * self.plan.epochs, worth, rate, None if on_all else self.training
        )
        self.descent.go_on(0.5, self.unit_at(0))
        return self.descent.go_on(0.5, self.unit_at(0.5))

    def scores(self, z: Tensor) -> Tensor:
        """The log likelihood of the held-out rows."""
        return self.batches.log_likelihood(z, self.held_out)

    def with_honest_noise(self, z: Tensor) -> Tensor:
        """The points, with the noise that suits their errors on the held-out rows."""
        if not self.is_noise.any():
            return z
        self.descent.begin(z, 2, 0, among=self.held_out)
        return self.descent.go_on(1, self.unit * self.is_noise)


def held_out(x: Tensor, fraction: float, seed: int) -> Tensor:
    """Rows with equal inputs stay together, unless so many do that new rows will recur too."""
    generator, keys = np.random.default_rng(seed), torch.empty(len(x), dtype=torch.float64)
    direction = torch.from_numpy(generator.standard_normal(x[0].numel()))
    size = at_once(4 * len(direction))
    for rows, found in zip(x.split(size), keys.split(size), strict=True):
        found.copy_((rows.flatten(1).double().nan_to_num(0.1) * direction).sum(1))
    group = np.unique(keys.numpy(), return_inverse=True)[1]
    if _COPIES_BY_CHANCE * group.max() < len(x):
        group = np.arange(len(x))
    count = group.max() + 1
    wanted = min(max(round(fraction * count), 1), count - 1)
    return torch.from_numpy(generator.permutation(count)[group] < wanted)
