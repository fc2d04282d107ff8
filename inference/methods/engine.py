"""What every method starts from: a model's verified density, and points at which it is finite."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..compiler.contract import Density
from ..density.backends import build_density
from ..density.noncentring import NoncentredJoint, hierarchical_sites
from ..errors import FallbackWarning, NotLowerable, warn
from ..model.joint import LogJoint
from ..model.sites import batch_shape, sample_sites
from ..model.starts import finite_points, first_points, starting_points
from ..samplers.base import Sampler
from ..samplers.driver import Chains
from ..samplers.spread import spread

Objective = Callable[[Tensor], Tensor]


class Engine:
    """Compiles functions of one model's latents, in the dtype and on the device of `like`.

    It holds no machine code, so it can be sent to a worker, which then builds its own.
    """

    def __init__(
        self,
        joint: LogJoint,
        like: Tensor,
        backend: str,
        seed: int,
        init_values: Sequence[Mapping[str, Any]] = (),
        n_jobs: int | None = 1,
    ) -> None:
        self.joint, self.like, self.backend, self.seed = joint, like, backend, seed
        self.init_values, self.n_jobs = init_values, n_jobs  # a dict for each chain, or none
        self.compile_seconds = 0.0
        with self._compiling():
            # Each build is verified at these.
            self.points = finite_points(joint, seed, init_values[0] if init_values else None)

    def noncentre(self, earlier: Mapping[str, Any] | None = None) -> NoncentredJoint | None:
        """From now on work in coordinates without the model's funnels, if it has any.

        `earlier` has the "sites" of another run, and what was "learnt" of them.
        """
        with self._compiling():
            if not (names := hierarchical_sites(self.joint, self.points)):
                return None
            joint = NoncentredJoint(self.joint, names, self.like)
            if joint.is_too_large(self.points[0]):
                return None
            if earlier and list(earlier["sites"]) == names:
                joint.learnt.copy_(earlier["learnt"])
            self.joint, self.points = joint, torch.stack([joint.from_model(z) for z in self.points])
        return joint

    def prepare(
        self, starts: int | Tensor, objective: Objective | None = None
    ) -> tuple[Density, Tensor]:
        """The density, and starts at which it and its gradient are finite.

        `starts` is how many to draw at random, or proposed points, of which the bad are replaced.
        """
        density = self.compile(objective)
        if not isinstance(starts, Tensor):
            starts = first_points(self.joint, starts, self.seed, self.init_values)
        points = starts.to(self.like), self.points[0].to(self.like)
        return density, starting_points(self.joint, density, *points, self.seed, self.init_values)

    def compile(
        self,
        objective: Objective | None = None,
        appended: float | None = None,
        chains: int | None = None,
    ) -> Density:
        """The density of the log joint, or of another function of z.

        The function may take one more coordinate after z, and is then verified at `appended`.
        """
        points = self.points.to(self.like)
        if appended is not None:
            points = torch.nn.functional.pad(points, (0, 1), value=appended)
        with self._compiling():
            return build_density(objective or self.joint, points, self.backend, chains)

    def chains(self, density: Density, sampler: Sampler, starts: Tensor) -> Chains:
        """Chains on the log joint's density. A step with no native code moves them to torch."""
        try:
            with self._compiling():
                seed = np.random.SeedSequence(self.seed)
                return spread(Chains(density, sampler, starts, seed), self.n_jobs)
        except NotLowerable as error:
            reason = f"The sampler's step cannot run on the native back end, because of {error}."
        if self.backend == "native":
            raise ValueError(f"{reason} Use backend='auto' or 'torch'.")
        warn(f"{reason} It runs in torch, which is slower.", FallbackWarning)
        self.backend = "torch"
        return self.chains(self.compile(), sampler, starts)

    def without_jacobian(self, z: Tensor) -> Tensor:
        """The log joint as a density of the constrained values. Its peak is the MAP fit."""
        trace = self.joint.scored(z)
        for name, site in sample_sites(trace).items():
            if "is_used" in site["infer"]:  # obs_mask's unused elements would shrink the noise
                idle = -site["z"].reshape(*batch_shape(self.joint.sites[name]), -1).square().sum(-1)
                site["log_prob"] = torch.where(site["infer"]["is_used"], site["log_prob"], idle)
        return self.joint.total(trace, jacobian=lambda site: False)

    @contextmanager
    def _compiling(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.compile_seconds += time.perf_counter() - started
