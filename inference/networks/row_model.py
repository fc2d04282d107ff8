"""A model of independent rows, with all that the methods of this package need to know of it."""

import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from pyro import poutine
from torch import Tensor

from ..compiler.contract import Density
from ..methods.engine import Engine
from ..model.batching import map_rows
from ..model.joint import LogJoint
from ..model.sites import Site, unwrapped
from ..model.starts import Start, prior_points
from ..optimisers.climb import climb
from ..optimisers.curvature import evaluate
from ..results.posterior import Posterior, from_run
from ..results.runs import Run
from .curvature import Fisher
from .evidence import Scales, is_real
from .rows import RowJoint, row_count

CHAINS_IN_A_VECTOR = 8  # of the native code; fewer would take as long
_FIRST_STEPS = 50


@dataclass(frozen=True)
class RowModel:
    model: Callable[..., Any]
    rows: tuple[Tensor, ...]  # the model's arguments, each with rows on its first axis
    options: Mapping[str, Any]  # its keyword arguments
    fixed: Mapping[str, Tensor]  # sites that are held at these values
    scales: Mapping[str, Sequence[str]]  # each prior or noise scale, and the Normal sites it scales
    fisher: Fisher
    start: Start | None
    is_standardised: bool  # whether the data, and so the weights, are of about unit size
    device: str
    backend: str
    seed: int
    needs_float64: bool = False  # even so, as log factorials and marginal covariances do
    first_rows: tuple[Tensor, ...] | None = None  # easier ones, to train what `start` leaves open
    start_on: Callable[[Tensor], Start] | None = None  # `start`, from the rows that a mask keeps
    batch_size: int | None = sys.maxsize  # rows in a gradient; None leaves it to `plan_batches`
    noise_weights: frozenset[str] = frozenset()  # any sites by which the noise varies with x

    def joint(self, noncentred: Collection[str] = ()) -> RowJoint:
        return RowJoint(holding(self.model, self.fixed), self.rows, self.options, noncentred)

    def engine(self, joint: LogJoint) -> Engine:
        """float32 fits twice the chains in a vector, but is too coarse for data in any units."""
        dtype = torch.float32 if self.is_standardised and not self.needs_float64 else torch.float64
        return Engine(
            joint, torch.empty(0, dtype=dtype, device=self.device), self.backend, self.seed
        )

    def scales_of(self, joint: LogJoint) -> Scales:
        return Scales(joint, self.scales, self.fisher)

    def prior_points(
        self, joint: LogJoint, count: int, held: Collection[str], turn: int = 0
    ) -> Tensor:
        """Proposed starts, with the `held` sites at their medians. Each `turn` gives others."""
        z = prior_points(joint, count, self.seed + turn, held, self.start)
        if self.first_rows is None:
            return z
        is_free = torch.ones(joint.size, dtype=torch.bool)
        for name in {*held, *(self.start(self.seed) if self.start else ())}:
            is_free[joint.latents[name].span] = False
        if not is_free.any():
            return z
        first = joint.with_arguments(self.first_rows, joint.kwargs)
        density, z = self.engine(first).prepare(z)
        return climb(density, self.tamed(first, density, z), _FIRST_STEPS, is_free).position

    def tamed(self, joint: LogJoint, density: Density, z: Tensor) -> Tensor:
        """Starts from the prior, each drawn in towards its centre until the data allow it.

        A vague prior on data in their own units gives logits of millions, where no optimiser finds
        its way. Sites that `start` proposes, and those whose prior has no centre, stay.
        """
        if self.is_standardised:
            return z
        proposed = self.start(self.seed) if self.start else {}
        is_moved = torch.zeros(joint.size, dtype=torch.bool)

        def centre_of(site: Site) -> Tensor:
            name, prior = site["name"], unwrapped(site["fn"])
            if name in proposed or not (is_real(site) and hasattr(prior, "loc")):
                return joint.sites[name]["value"]
            is_moved[joint.latents[name].span] = True
            return prior.loc.expand(site["fn"].shape())

        centre = joint.unconstrain(centre_of, self.seed)
        offsets = torch.where(is_moved, z.cpu() - centre, 0)
        shares = 0.1 ** torch.arange(12, dtype=torch.float64)[:, None, None]
        tried = z.cpu() - (1 - shares) * offsets
        values = evaluate(density, tried)[0]
        widest = (values >= values.amax(0) - row_count(joint)).int().argmax(0)
        return tried[widest, range(len(z))].to(z)

    def posterior(
        self, joint: LogJoint, z: Tensor, backend: str, found: dict[str, Any], advice: list[str]
    ) -> Posterior:
        """Of draws z, (chain, draw, size), that come from no Markov chain."""
        return from_run(
            RowRun(joint, z.cpu().double(), backend, {}, found, advice, fixed=self.fixed)
        )


def holding(model: Callable[..., Any], values: Mapping[str, Tensor]) -> Callable[..., Any]:
    """The model with some sites held at values. They are hidden too, or they would be data."""
    if not values:
        return model
    return poutine.block(poutine.condition(model, data=dict(values)), hide=list(values))


@dataclass(frozen=True, kw_only=True)
class RowRun(Run):
    """Its samples are the latent and the fixed sites, in float64."""

    fixed: Mapping[str, Tensor]

    def samples(self) -> dict[str, Tensor]:
        latents = map_rows(self.joint.latent_values, self.z.flatten(0, 1).double())
        fixed = {name: x.expand(*self.z.shape[:2], *x.shape) for name, x in self.fixed.items()}
        return self.over_draws(latents) | fixed
