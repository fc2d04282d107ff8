"""The one driver: many chains of any sampler or optimiser, on any back end."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map
from tqdm import tqdm

from ..compiler.contract import Density, DrawRequest, State, Streams, named_tensors
from ..density.noncentring import NoncentredJoint
from .base import Sampler, Window
from .centring import Centring


class Chains:
    """A run that can always go on from where it stopped. Results depend only on the seed."""

    def __init__(
        self,
        density: Density,
        sampler: Sampler,
        positions: Tensor,
        seed: np.random.SeedSequence | Streams | None = None,
        bar: tqdm | None = None,
        worth: float = 1.0,
    ) -> None:
        """A draw moves the `bar` on by `worth`."""
        self.density, self.sampler, self.bar, self.worth = density, sampler, bar, worth
        self.draws = self.gradients = 0  # so far: of each chain, and of all
        # It may change the density's coordinates, and then returns the window in the new ones.
        self.after_window: Callable[[Chains, Window], Window] | None = None
        self.centring: Centring | None = None
        if isinstance(joint := density.source[0], NoncentredJoint):
            self.centring = Centring(joint, density.source[1][0])
            self.after_window = self.centring.after_window
        self.restart(positions)
        if not isinstance(seed, Streams):
            seed = Streams(seed or np.random.SeedSequence(0), len(positions))
        self.streams = seed
        self.switch(sampler)

    def switch(self, sampler: Sampler) -> None:
        """Step with another sampler that has the same kind of state."""
        paths = {path.removeprefix("statistics."): path for path in named_tensors(self.state)}
        if missing := [name for name in sampler.statistics if name not in paths]:
            raise ValueError(f"The statistic {missing[0]!r} is not a field of the sampler's state.")
        wanted = (*Window._fields, *sampler.statistics)
        self.sampler, self._paths = sampler, {k: paths[k] for k in wanted if k in paths}
        self._runner = self.density.runner(
            sampler.step, self.state, sampler.noise(self.density.size)
        )

    def become(self, sampler: Sampler) -> None:
        """Go on from the same positions with another kind of sampler, in its first state."""
        self.sampler = sampler
        self.restart(self.state.position)
        self.switch(sampler)

    def restart(self, positions: Tensor) -> None:
        positions = positions.to(self.density.device, self.density.dtype)
        self.state = self.density.over_chains(self.sampler.init)(positions)
        if "position" not in getattr(self.state, "_fields", ()):
            raise TypeError("A sampler's state must be a named tuple with a field `position`.")

    def set(self, **fields: Any) -> None:
        """Replace fields of the state, with one value for all chains or one for each.

        A `metric` has a value for each chain, and may be of another kind or rank than the old.
        """
        if "metric" in fields:
            like = self.state.position
            metric = tree_map(lambda x: x.to(like.device, like.dtype), fields.pop("metric"))
            self.state = self.state._replace(metric=metric)
        self.state = _replaced(self.state, fields)

    def set_in(self, part: str, **fields: Any) -> None:
        """`set`, for the fields of a named tuple inside the state."""
        self.state = self.state._replace(**{part: _replaced(getattr(self.state, part), fields)})

    def run(self, draws: int, thin: int = 1, fields: tuple[str, ...] = ()) -> dict[str, Tensor]:
        """Go on for `draws × thin` draws, and return the fields of each `thin`-th."""
        if unknown := [name for name in fields if name not in self._paths]:
            raise ValueError(f"To record {unknown[0]!r}, name it in the sampler's `statistics`.")
        before = self.bar.n if self.bar is not None else 0

        def report(finished: float) -> None:
            if self.bar is not None:
                reached = min(before + self.worth * finished, self.bar.total)
                self.bar.update(reached - self.bar.n)

        paths = [self._paths[k] for k in fields]
        request = DrawRequest(draws, thin, paths, self.streams, report, self._count)
        with torch.no_grad():
            self.state, records = self._runner(self.state, request)
        self.draws += draws * thin
        report(draws * thin)
        return {name: records[self._paths[name]] for name in fields}

    def _count(self, gradients: int) -> None:
        self.gradients += gradients
        self.density.gradients += gradients

    def fork(self) -> "Chains":
        """A copy that goes on without moving this one."""
        twin = copy.copy(self)
        twin.streams = copy.deepcopy(self.streams)
        return twin


def _replaced(state: State, fields: dict[str, Any]) -> State:
    def like(old: Tensor, new: Any) -> Tensor:
        return torch.as_tensor(new, dtype=old.dtype, device=old.device).expand(old.shape)

    return state._replace(**{k: tree_map(like, getattr(state, k), x) for k, x in fields.items()})
