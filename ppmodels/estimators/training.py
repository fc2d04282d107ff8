"""What a method is given: a process, its data, and the estimator's settings."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np
import torch
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from ppmodels import limits
from ppmodels.estimators.long_tables import has_nan
from ppmodels.estimators.stand_ins import stand_in_pairs
from ppmodels.inference.density.backends import check_backend
from ppmodels.inference.methods.variational import COVARIANCES
from ppmodels.inference.model.chunks import at_once
from ppmodels.inference.model.isolation import isolated
from ppmodels.inference.model.starts import Start
from ppmodels.inference.networks.committee import SAMPLERS
from ppmodels.inference.networks.row_model import RowModel
from ppmodels.inference.networks.rows import Weighted
from ppmodels.inference.options import check_choice, check_count
from ppmodels.inference.parallel.tasks import worker_count
from ppmodels.inference.samplers.base import Sampler
from ppmodels.likelihoods.table import likelihood_of
from ppmodels.process.contract import Process, Theta, in_float64
from ppmodels.process.incomplete import IncompleteModel, is_labelled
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
    log_unit: float  # the log Jacobian from a row's c to its y, on average
    settings: Settings
    weights: Tensor | None = None  # how many times each row counts

    @property
    def rows(self) -> tuple[Tensor, ...]:
        """The arguments of the model. Under the joint objective, x and c may be incomplete."""
        return (self.x, self.c) if self.weights is None else (self.x, self.c, self.weights)

    def on_rows(self, rows: Tensor) -> "Training":
        weights = None if self.weights is None else self.weights[rows]
        return replace(self, x=self.x[rows], c=self.c[rows], weights=weights)

    def labelled(self) -> "Training":
        has_label = is_labelled(self.c)
        return self if has_label.all() else self.on_rows(has_label)

    def row_model(self, *, sets_scales: bool = False) -> RowModel:
        """The process's `conditional` or, under the joint objective, its `model`.

        Under the joint objective a method that `sets_scales` is told of none, and so holds them at
        their prior medians.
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
        likelihood = likelihood_of(process, self.sizes)
        model: Any = process.model if is_joint else process.conditional
        has_missing_inputs = is_joint and has_nan(self.x)
        has_unlabelled = not is_labelled(self.c).all()
        if has_missing_inputs or has_unlabelled:
            model = IncompleteModel(process, has_missing_inputs)
        is_unit_target = self.sizes.task == "classify" or process.standardise_target
        return RowModel(
            model=model if self.weights is None else Weighted(model),
            rows=self.rows,
            options={"sizes": self.sizes},
            fixed=fixed,
            scales=scales,
            fisher=likelihood.fisher,
            start=self._start,
            is_standardised=process.has_unit_weights
            and (is_unit_target or likelihood.has_unit_outputs),
            device=settings.device,
            backend=settings.backend,
            seed=settings.seed,
            needs_float64=has_missing_inputs or not is_unit_target or process.needs_float64,
            # From the prior, unlabelled rows would pull half the starts to swapped classes.
            first_rows=self.labelled().rows if has_unlabelled else None,
            start_on=self._start_on,
            batch_size=settings.batch_size,
            noise_weights=frozenset({"weight_noise"}),
        )

    @cached_property
    def _fixed(self) -> Theta:
        (x, c), seed = self._stand_ins, self.settings.seed
        with isolated(seed=seed):
            own = self.process.fixed_sites(x, c, self.sizes, seed)
            return likelihood_of(self.process, self.sizes).fixed_sites(c) | own

    @cached_property
    def _stand_ins(self) -> tuple[Tensor, Tensor]:
        return stand_in_pairs(*self.rows)

    def _start_on(self, rows: Tensor) -> Start:
        return self.on_rows(rows)._start

    def _start(self, seed: int) -> Theta:
        with isolated(seed=seed):
            proposed = self.process.start(*self._stand_ins, self.sizes, seed)
        return {name: value for name, value in proposed.items() if name not in self._fixed}


def order_with_copies(x: Tensor, c: Tensor) -> Tensor | None:
    """An order that depends on the rows alone, if some are copies of others.

    A weight of 3 then gives the very same fit as three copies, wherever in the table those stand.
    """
    generator, keys = np.random.default_rng(0), torch.zeros(len(x), dtype=torch.float64)
    for table in (x.flatten(1), c.reshape(len(c), -1)):
        direction = torch.from_numpy(generator.standard_normal(table.shape[1]))
        blocks = table.split(at_once(4 * table.shape[1]))
        keys += torch.cat([(rows.double().nan_to_num(0.1) * direction).sum(1) for rows in blocks])
    keys, order = keys.sort(stable=True)
    # Shuffled, so that no run of rows is unlike the rest.
    return order[generator.permutation(len(x))] if (keys.diff() == 0).any() else None


class _CountWeights(Messenger):
    """Adds up the sizes of the latent sites, each before it is drawn."""

    weights = 0

    def _pyro_sample(self, msg: Any) -> None:
        if not (msg["is_observed"] or site_is_subsample(msg)):
            self.weights += math.prod(msg["fn"].shape())
            limits.check_weights(self.weights)


def check_size(process: Process, sizes: Sizes, rows: int) -> None:
    """Refuse a fit that is beyond the limits, before anything of its size is allocated."""
    (limits.check_array if process.takes_arrays else limits.check_table)(rows, sizes.inputs)
    limits.check_classes(sizes.classes or 0)
    with in_float64(seed=0), _CountWeights():
        process.prior(sizes)
