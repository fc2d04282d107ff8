"""What a method is given: a process, its data, and the estimator's settings."""

import math
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from typing import Any

from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from ppmodels import limits
from ppmodels.inference.density.backends import check_backend
from ppmodels.inference.methods.variational import COVARIANCES
from ppmodels.inference.model.isolation import isolated
from ppmodels.inference.networks.committee import SAMPLERS
from ppmodels.inference.networks.row_model import RowModel
from ppmodels.inference.options import check_choice, check_count
from ppmodels.inference.parallel.tasks import worker_count
from ppmodels.inference.samplers.base import Sampler
from ppmodels.likelihoods.table import likelihood_of
from ppmodels.process.contract import Process, Theta, in_float64
from ppmodels.process.sizes import Sizes

# A committee keeps about a thousand members however long it runs, so memory sets it no limit.
_COUNTS = {
    "num_chains": (1, 10_000),
    "num_warmup": (0, 10_000_000),
    "num_samples": (1, 10_000_000),
    "batch_size": (1, None),
}


@dataclass(frozen=True)
class Settings:
    """An estimator's arguments but for the process, with a seed in place of its random state."""

    method: str = "committee"
    objective: str = "conditional"
    sampler: str | Sampler = "mclmc"
    num_chains: int | None = None
    num_warmup: int | None = None
    num_samples: int | None = None
    validation_fraction: float = 0.2
    autoguide: str = "diagonal"
    batch_size: int | None = None
    backend: str = "auto"
    device: str = "cpu"
    n_jobs: int | None = None
    progress: bool = True
    seed: int = 0

    def check(self) -> None:
        if not isinstance(self.sampler, Sampler) and self.sampler not in list(SAMPLERS):
            raise ValueError(
                f"sampler must be one of {list(SAMPLERS)} or an instance of a Sampler, not "
                f"{self.sampler!r}."
            )
        check_choice("autoguide", self.autoguide, COVARIANCES)
        fraction = self.validation_fraction
        if not (isinstance(fraction, Real) and 0 < float(fraction) < 1):
            raise ValueError(f"validation_fraction must lie between 0 and 1, not {fraction!r}.")
        for name, (least, most) in _COUNTS.items():
            if (count := getattr(self, name)) is not None:
                check_count(name, count, least)
                if most and count > most:
                    raise ValueError(f"{name} is {count:,}, and the limit is {most:,}.")
        check_backend(self.backend, self.device)
        worker_count(self.n_jobs)


def sampler_name(sampler: str | Sampler) -> str:
    """What a file or a report says, since neither can hold a sampler's code."""
    return sampler if isinstance(sampler, str) else type(sampler).__name__


@dataclass(frozen=True)
class Training:
    process: Process
    sizes: Sizes
    x: Tensor
    c: Tensor
    log_unit: float  # the log Jacobian from one row's c to its y
    settings: Settings

    def row_model(self, *, sets_scales: bool = False) -> RowModel:
        """The process's `conditional` or, under the joint objective, its `model`.

        A method that `sets_scales` by the evidence needs the head's curvature, so under the joint
        objective it is told of none.
        """
        process, settings, fixed = self.process, self.settings, self._fixed
        is_joint = settings.objective == "joint"
        left_out = {*fixed, "c"} if is_joint else set(fixed)
        declared = {} if is_joint and sets_scales else process.scales(self.sizes)
        scales = {
            scale: kept
            for scale, scaled in declared.items()
            if scale not in fixed and (kept := [name for name in scaled if name not in left_out])
        }
        return RowModel(
            model=process.model if is_joint else process.conditional,
            rows=(self.x, self.c),
            options={"sizes": self.sizes},
            fixed=fixed,
            scales=scales,
            fisher=likelihood_of(process, self.sizes).fisher,
            start=self._start,
            is_standardised=process.standardise_inputs
            and (self.sizes.task == "classify" or process.standardise_target),
            device=settings.device,
            backend=settings.backend,
            seed=settings.seed,
        )

    @cached_property
    def _fixed(self) -> Theta:
        with isolated(seed=self.settings.seed):
            return self.process.fixed_sites(self.x, self.c, self.sizes, self.settings.seed)

    def _start(self, seed: int) -> Theta:
        with isolated(seed=seed):
            proposed = self.process.start(self.x, self.c, self.sizes, seed)
        return {name: value for name, value in proposed.items() if name not in self._fixed}


class _CountWeights(Messenger):
    """Adds up the sizes of the latent sites, each before it is drawn."""

    weights = 0

    def _pyro_sample(self, msg: Any) -> None:
        if not (msg["is_observed"] or site_is_subsample(msg)):
            self.weights += math.prod(msg["fn"].shape())
            limits.check_weights(self.weights)


def check_size(process: Process, sizes: Sizes, rows: int) -> None:
    """Refuse a fit that is beyond the limits, before anything of its size is allocated."""
    limits.check_table(rows, sizes.inputs)
    limits.check_classes(sizes.classes or 0)
    with in_float64(seed=0), _CountWeights():
        process.prior(sizes)
