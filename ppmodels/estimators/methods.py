"""The ways to fit a process, and the table that finds each by its name."""

from abc import ABC, abstractmethod
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from ppmodels.estimators.copies import with_copies_discounted
from ppmodels.estimators.fits import Fit, MapFit
from ppmodels.estimators.members import member_log_density_chunks
from ppmodels.estimators.moderated import approximate
from ppmodels.estimators.relevance import squared_slopes
from ppmodels.estimators.training import Training
from ppmodels.inference.networks.committee import CHAINS, draw_committee
from ppmodels.inference.networks.early_stopping import stop_early
from ppmodels.inference.networks.modes import MOST_STEPS, Modes, find_modes
from ppmodels.inference.networks.variational import fit_guide
from ppmodels.inference.options import check_choice
from ppmodels.inference.parallel.progress import progress_bar
from ppmodels.inference.results.posterior import Posterior
from ppmodels.inference.results.runs import check_size
from ppmodels.process.contract import Process
from ppmodels.process.sizes import Sizes, Theta
from ppmodels.processes.perceptron import is_a_cone

RESTARTS = 8
ROWS_JUDGED = 128


class NetworkMethod(ABC):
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


class BayesCommittee(NetworkMethod):
    title = "Committee"
    cost = 2.5

    def fit(self, training: Training) -> Fit:
        process, sizes, settings = training.process, training.sizes, training.settings
        x, c, *_ = training.labelled().rows
        rows = torch.linspace(0, len(x) - 1, min(len(x), ROWS_JUDGED)).long()
        judged = partial(_log_densities, process, sizes, x[rows], c[rows])
        may_cool = process.may_be_cooled and sizes.classes and settings.sampler == "mclmc"
        posterior = draw_committee(
            with_copies_discounted(training).row_model(),
            judged,
            settings.sampler,
            settings.num_chains,
            settings.num_warmup,
            settings.num_samples,
            settings.progress,
            settings.n_jobs,
            partial(_log_densities, process, sizes, x, c) if may_cool else None,
        )
        return Fit(process, sizes, posterior)


class MapNetwork(NetworkMethod):
    title = "MAP network"
    is_one_network, has_members = True, False

    def fit(self, training: Training) -> Fit:
        modes = _modes(training, RESTARTS)
        z, found, doubts = modes.for_prediction()
        return MapFit(
            training.process,
            training.sizes,
            modes.posterior(z[:1], found, doubts),
            restarts=modes.posterior(z).samples,
            log_densities=modes.log_density,
            mode=modes.posterior(modes.z[:1]),
        )


class LaplaceNetwork(NetworkMethod):
    title = "Laplace approximation"
    objectives = ("conditional",)  # the curvature is the head's, which a joint fit does not climb
    is_one_network = True
    builds_on = "map"

    def fit(self, training: Training) -> Fit:
        modes = _modes(training, RESTARTS)
        return self._around(modes.posterior(modes.z[:1]), training)

    def refine(self, fit: MapFit, training: Training) -> Fit:
        return self._around(fit.mode, training)

    @staticmethod
    def _around(mode: Posterior, training: Training) -> Fit:
        slopes = squared_slopes(training, mode.samples)
        return replace(approximate(training, mode), relevance=slopes)


class Ensemble(NetworkMethod):
    title = "Ensemble"

    def fit(self, training: Training) -> Fit:
        modes = _modes(training, CHAINS - 1, afresh=True)  # odd, so that votes cannot tie
        return Fit(training.process, training.sizes, modes.posterior(modes.z))


class VariationalNetwork(NetworkMethod):
    title = "Variational fit"

    def fit(self, training: Training) -> Fit:
        settings = training.settings
        counts = settings.num_warmup, settings.num_samples
        posterior = fit_guide(training.row_model(), settings.autoguide, *counts, settings.progress)
        return Fit(training.process, training.sizes, posterior)


class EarlyStopping(NetworkMethod):
    title = "Early stopping"
    is_one_network, has_members = True, False

    def fit(self, training: Training) -> Fit:
        model, settings = training.row_model(sets_scales=True), training.settings
        starts = settings.num_chains or CHAINS
        posterior = stop_early(model, settings.validation_fraction, starts, settings.progress)
        return Fit(training.process, training.sizes, posterior)


class OnACone(NetworkMethod):
    """Any method of a Perceptron. They use the geometry of its version space, and no gradients."""

    def fit(self, training: Training) -> Fit:
        from ppmodels.inference.version_space.perceptrons import fit  # numba is slow to import

        process: Any = training.process
        settings = training.settings
        if training.weights is not None and process.noise:
            if settings.method not in METHODS:
                raise ValueError(f"With noise, {settings.method!r} needs whole sample weights.")
            return METHODS[settings.method].fit(training)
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
METHODS: dict[str, NetworkMethod] = {
    "committee": BayesCommittee(),
    "map": MapNetwork(),
    "laplace": LaplaceNetwork(),
    "ensemble": Ensemble(),
    "variational": VariationalNetwork(),
    "early_stopping": EarlyStopping(),
}


def method_of(process: Process, name: str) -> NetworkMethod:
    """The method of that name, if the process declares it."""
    if name not in process.methods:
        raise ValueError(
            f"{type(process).__name__} has no method {name!r}: choose from {process.methods}."
        )
    if is_a_cone(process):
        return OnACone()
    check_choice("method", name, METHODS)
    return METHODS[name]


def _log_densities(
    process: Process, sizes: Sizes, x: Tensor, c: Tensor, samples: Theta, rows: Any = slice(None)
) -> Tensor:
    chunks = member_log_density_chunks(process, sizes, samples, x[rows], c[rows])
    return torch.cat(list(chunks), dim=1)


def _modes(training: Training, starts: int, *, afresh: bool = False) -> Modes:
    model, settings = training.row_model(sets_scales=True), training.settings
    with progress_bar(settings.method, MOST_STEPS, settings.progress) as bar:
        return find_modes(model, settings.num_chains or starts, bar, afresh=afresh)
