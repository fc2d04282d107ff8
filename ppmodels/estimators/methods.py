"""The ways to fit a process, and the table that finds each by its name."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from ppmodels.estimators.fits import Fit, MapFit
from ppmodels.estimators.members import member_log_density_chunks
from ppmodels.estimators.moderated import approximate
from ppmodels.estimators.relevance import squared_slopes
from ppmodels.estimators.training import Training
from ppmodels.inference.networks.committee import draw_committee
from ppmodels.inference.networks.early_stopping import stop_early, validation_rows
from ppmodels.inference.networks.modes import ModeSearch, searching
from ppmodels.inference.networks.variational import fit_guide
from ppmodels.inference.options import check_choice
from ppmodels.inference.results.runs import check_size
from ppmodels.process.contract import Process
from ppmodels.processes.perceptron import is_a_cone

CHAINS = 16  # two AVX2 cores' worth
ROWS_JUDGED = 128


class Method(ABC):
    """A new one needs an entry in `METHODS`, and its name in the processes' `methods`."""

    title: ClassVar[str]
    objectives: ClassVar[tuple[str, ...]] = ("conditional", "joint")
    cost: ClassVar[float] = 1.0  # roughly, in MAP searches
    is_one_network: ClassVar[bool] = False
    has_members: ClassVar[bool] = True  # whose disagreement shows what the data leave open
    builds_on: ClassVar[str | None] = None  # the method whose fit `refine` takes

    @abstractmethod
    def fit(self, training: Training) -> Fit:
        """Any doubt goes into the posterior's advice, which the estimator gives as warnings."""

    def refine(self, fit: Any, training: Training) -> Fit:
        """This method's fit, for less work than `fit` takes."""
        return self.fit(training)


class Committee(Method):
    title = "Committee"
    cost = 2.5

    def fit(self, training: Training) -> Fit:
        process, sizes, settings = training.process, training.sizes, training.settings
        x, c, *_ = training.labelled().rows
        rows = torch.linspace(0, len(x) - 1, min(len(x), ROWS_JUDGED)).long()
        x, c = x[rows], c[rows]

        def predictions(samples: dict[str, Tensor]) -> Tensor:
            return torch.cat(list(member_log_density_chunks(process, sizes, samples, x, c)), dim=1)

        posterior = draw_committee(
            training.row_model(),
            predictions,
            settings.sampler,
            settings.num_chains or CHAINS,
            settings.num_warmup,
            settings.num_samples,
            settings.progress,
            settings.n_jobs,
        )
        return Fit(process, sizes, posterior)


class Map(Method):
    title = "MAP network"
    is_one_network, has_members = True, False

    def fit(self, training: Training) -> Fit:
        with _searching(training, CHAINS) as search:
            return self.best(search, training)

    @staticmethod
    def best(search: ModeSearch, training: Training) -> MapFit:
        modes = search.best_mode()
        z, widening = search.widened(modes)
        used, values, doubts = modes.well_determined or 0.0, training.c.numel(), []
        if training.sizes.task == "regress" and widening == 1 and used > values / 2:
            doubts.append(
                f"The network has fitted {used:.0f} weights to {values} target values. Its spread "
                "is the noise alone, which will be too narrow on new rows. Use method='laplace'."
            )
        is_finite = modes.log_density.isfinite()
        return MapFit(
            training.process,
            training.sizes,
            search.posterior(modes, z[:1], widening, *doubts),
            restarts=search.posterior(modes, z[is_finite]).samples,
            log_densities=modes.log_density[is_finite],
            mode=search.posterior(modes, modes.z[:1]),
        )


class Laplace(Method):
    title = "Laplace approximation"
    objectives = ("conditional",)  # the curvature is the head's, which a joint fit does not climb
    is_one_network = True
    builds_on = "map"

    def fit(self, training: Training) -> Fit:
        with _searching(training, CHAINS) as search:
            modes = search.best_mode()
            mode = search.posterior(modes, modes.z[:1])
            freed = search.mode_with_every_scale_free() or modes
        slopes = squared_slopes(training, search.posterior(freed, freed.z[:1]).samples)
        return replace(approximate(training, mode), relevance=slopes)

    def refine(self, fit: MapFit, training: Training) -> Fit:
        """It has no relevance, which would take a further search."""
        return approximate(training, fit.mode)


class Ensemble(Method):
    title = "Ensemble"

    def fit(self, training: Training) -> Fit:
        with _searching(training, CHAINS - 1) as search:  # odd, so that votes cannot tie
            modes = search.independent_modes()
        posterior = search.posterior(modes, modes.z[modes.log_density.isfinite()])
        return Fit(training.process, training.sizes, posterior)


class Variational(Method):
    title = "Variational fit"

    def fit(self, training: Training) -> Fit:
        settings = training.settings
        counts = settings.batch_size, settings.num_warmup, settings.num_samples
        posterior = fit_guide(training.row_model(), settings.autoguide, *counts, settings.progress)
        return Fit(training.process, training.sizes, posterior)


class EarlyStopping(Method):
    title = "Early stopping"
    is_one_network, has_members = True, False

    def fit(self, training: Training) -> Fit:
        x, c, settings = training.x, training.c, training.settings
        strata = c if training.sizes.task == "classify" else torch.zeros(len(c))
        is_held = validation_rows(strata, settings.validation_fraction, settings.seed)
        model = replace(training, x=x[~is_held], c=c[~is_held]).row_model(sets_scales=True)
        starts = settings.num_chains or CHAINS
        posterior = stop_early(model, (x[is_held], c[is_held]), starts, settings.progress)
        return Fit(training.process, training.sizes, posterior)


class OnACone(Method):
    """Any method of a Perceptron. They use the geometry of its version space, and no gradients."""

    def fit(self, training: Training) -> Fit:
        from ppmodels.inference.version_space.perceptrons import fit  # numba is slow to import

        process: Any = training.process
        settings = training.settings
        if settings.device != "cpu":
            raise ValueError("A Perceptron is fitted on the CPU: leave device at 'cpu'.")
        model = training.row_model()
        check_size(joint := model.joint(), settings.num_chains or 1, settings.num_samples or 1)
        counts = settings.num_chains, settings.num_warmup, settings.num_samples
        data = training.x.numpy(), training.c.numpy(), process.fit_intercept, process.noise
        found = fit(*data, settings.method, *counts, settings.seed, settings.progress)
        z = torch.cat([found.samples[name][..., None].flatten(2) for name in joint.latents], -1)
        posterior = model.posterior(joint, z, found.backend, found.diagnostics, [])
        return Fit(process, training.sizes, posterior)


# In the order of their colours in plots.
METHODS: dict[str, Method] = {
    "committee": Committee(),
    "map": Map(),
    "laplace": Laplace(),
    "ensemble": Ensemble(),
    "variational": Variational(),
    "early_stopping": EarlyStopping(),
}


def method_of(process: Process, name: str) -> Method:
    """The method of that name, if the process declares it."""
    if name not in process.methods:
        raise ValueError(
            f"{type(process).__name__} has no method {name!r}: choose from {process.methods}."
        )
    if is_a_cone(process):
        return OnACone()
    check_choice("method", name, METHODS)
    return METHODS[name]


def _searching(training: Training, starts: int) -> AbstractContextManager[ModeSearch]:
    model, settings = training.row_model(sets_scales=True), training.settings
    return searching(model, settings.num_chains or starts, settings.method, settings.progress)
