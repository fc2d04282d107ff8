"""The one driver: many chains of any sampler or optimiser, on any back end."""

import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from ..compiler.contract import Density, Job, Streams
from .base import Sampler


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
        self.density, self.sampler, self.bar, self._worth = density, sampler, bar, worth
        self.restart(positions)
        if not hasattr(self.state, "_replace") or not hasattr(self.state, "position"):
            raise TypeError("A sampler's state must be a named tuple with a field `position`.")
        if missing := [name for name in sampler.statistics if name not in self.state._fields]:
            raise ValueError(f"The statistic {missing[0]!r} is not a field of the sampler's state.")
        if not isinstance(seed, Streams):
            seed = Streams(seed or np.random.SeedSequence(0), len(positions))
        self._streams = seed
        self.switch(sampler)

    def switch(self, sampler: Sampler) -> None:
        """Step with another sampler that has the same kind of state."""
        wanted = dict.fromkeys(("position", "gradient", *sampler.statistics))
        self.sampler, self._recordable = sampler, [k for k in wanted if k in self.state._fields]
        self._runner = self.density.runner(
            sampler.step, self.state, sampler.noise(self.density.size), self._recordable
        )

    def restart(self, positions: Tensor) -> None:
        positions = positions.to(self.density.device, self.density.dtype)
        self.state = self.density.over_chains(self.sampler.init)(positions)

    def set(self, **fields: Any) -> None:
        """Replace fields of the state, with one value for all chains or one for each."""
        for name, value in fields.items():
            old = getattr(self.state, name)
            new = torch.as_tensor(value, dtype=old.dtype, device=old.device).expand(old.shape)
            self.state = self.state._replace(**{name: new})

    def run(self, draws: int, thin: int = 1, fields: tuple[str, ...] = ()) -> dict[str, Tensor]:
        """Go on for `draws × thin` draws, and return the fields of each `thin`-th."""
        if unknown := [name for name in fields if name not in self._recordable]:
            raise ValueError(f"To record {unknown[0]!r}, name it in the sampler's `statistics`.")
        before = self.bar.n if self.bar is not None else 0

        def report(finished: float) -> None:
            if self.bar is not None:
                reached = min(before + self._worth * finished, self.bar.total)
                self.bar.update(reached - self.bar.n)

        job = Job(draws, thin, fields, self._streams, report)
        try:
            with torch.no_grad():
                self.state, records = self._runner(self.state, job)
        except RuntimeError as error:
            if not str(error).startswith("vmap:"):
                raise
            raise ValueError(
                "A sampler's step must branch by torch.where, not in Python, take its random "
                "numbers from `noise`, and not write into tensors."
            ) from error
        report(draws * thin)
        return records

    def fork(self) -> "Chains":
        """A copy that goes on without moving this one."""
        twin = copy.copy(self)
        twin._streams = copy.deepcopy(self._streams)
        return twin
