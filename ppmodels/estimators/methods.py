"""The ways to fit a process: to its `conditional`, or under the joint objective to its `model`."""

from typing import Any, NamedTuple

import torch
from pyro import poutine
from torch import Tensor

from ppmodels.estimators.holdout import validation_rows
from ppmodels.estimators.members import member_outputs
from ppmodels.estimators.perceptron import fit_exactly
from ppmodels.estimators.settings import Settings
from ppmodels.inference.errors import advise
from ppmodels.inference.model.isolation import isolated
from ppmodels.inference.networks.committee import draw_committee
from ppmodels.inference.networks.early_stopping import stop_early
from ppmodels.inference.networks.modes import MOST_STEPS, ModeSearch
from ppmodels.inference.networks.problem import Problem
from ppmodels.inference.networks.variational import fit_guide
from ppmodels.inference.options import check_choice
from ppmodels.inference.parallel.progress import progress_bar
from ppmodels.inference.results.posterior import Posterior
from ppmodels.process.contract import Process, Theta
from ppmodels.process.sizes import Sizes

CHAINS = 16  # two AVX2 cores' worth
ROWS_JUDGED = 32


class Fit(NamedTuple):
    """For "laplace" this is the MAP fit, around which the estimator then puts a Gaussian."""

    posterior: Posterior
    restarts: tuple[Theta, Tensor] | None = None  # a MAP fit's modes, and their log densities
    mode: Theta | None = None  # the best, with the noise that the evidence set
    freed: Theta | None = None  # the mode once the evidence has set every scale on its own


def fit_posterior(process: Process, x: Tensor, c: Tensor, sizes: Sizes, settings: Settings) -> Fit:
    """Fit to standardised data, and warn if the result is doubtful."""
    if (own := fit_exactly(process, x, c, sizes, settings)) is not None:
        return Fit(own)
    check_choice("method", settings.method, Process.methods)
    if settings.method == "early_stopping":
        is_held = validation_rows(c, settings.validation_fraction, settings.seed)
        held_out, x, c = (x[is_held], c[is_held]), x[~is_held], c[~is_held]
    with isolated(seed=settings.seed):
        fixed = process.fixed_sites(x, c, sizes, settings.seed)
    problem = _problem(process, x, c, sizes, settings, fixed)
    if settings.method == "committee":
        posterior = _committee(problem, process, sizes, settings, fixed)
    elif settings.method == "early_stopping":
        posterior = stop_early(problem, held_out, settings.num_chains or CHAINS, settings.progress)
        advise(posterior.diagnostics["advice"])
    elif settings.method == "variational":
        counts = settings.batch_size, settings.num_warmup, settings.num_samples
        posterior = fit_guide(problem, settings.autoguide, *counts, settings.progress)
        advise(posterior.diagnostics["advice"])
    else:
        return _modes(problem, settings, fixed)
    posterior.samples = _with_fixed(posterior.samples, fixed)
    return Fit(posterior)


def _problem(
    process: Process, x: Tensor, c: Tensor, sizes: Sizes, settings: Settings, fixed: Theta
) -> Problem:
    def start(seed: int) -> Theta:
        with isolated(seed=seed):
            proposed = process.start(x, c, sizes, seed)
        return {name: value for name, value in proposed.items() if name not in fixed}

    model: Any = process.model if settings.objective == "joint" else process.conditional
    if fixed:
        # Hidden as well, or the fixed sites would count as data.
        model = poutine.block(poutine.condition(model, data=fixed), hide=list(fixed))
    scales = _scales(process, sizes, settings, fixed)
    # Gradients are float32: twice the chains fit a vector, and sums are still float64.
    like = torch.empty(0, dtype=torch.float32, device=settings.device)
    options = {"sizes": sizes}
    return Problem(model, (x, c), options, scales, start, like, settings.backend, settings.seed)


def _scales(
    process: Process, sizes: Sizes, settings: Settings, fixed: Theta
) -> dict[str, tuple[str, ...]]:
    left_out = set(fixed)
    if settings.objective == "joint":
        if settings.method not in ("committee", "variational"):
            return {}  # the evidence is found from the head's curvature, which is not this fit's
        left_out.add("c")
    scales = {
        scale: tuple(name for name in scaled if name not in left_out)
        for scale, scaled in process.scales(sizes).items()
    }
    return {scale: scaled for scale, scaled in scales.items() if scaled and scale not in fixed}


def _with_fixed(samples: Theta, fixed: Theta) -> Theta:
    draws = next(iter(samples.values())).shape[:2]
    return samples | {name: value.expand(*draws, *value.shape) for name, value in fixed.items()}


def _modes(problem: Problem, settings: Settings, fixed: Theta) -> Fit:
    is_single = settings.method != "ensemble"
    starts = settings.num_chains or (CHAINS if is_single else CHAINS - 1)  # odd: votes cannot tie
    with progress_bar(settings.method, MOST_STEPS, settings.progress) as bar:
        search = ModeSearch(problem, starts, bar)
        modes = search.best_mode() if is_single else search.independent_modes()
        freed = search.mode_with_every_scale_free() if settings.method == "laplace" else None
    converged = modes.last_gain < 0.5 + 1e-3 * len(problem.rows[0])
    advice = []
    if not converged:
        advice.append(
            f"The network was still improving when training stopped (by {modes.last_gain:.2g} nats "
            "in its last round). Try a smaller network, or method='committee'."
        )
    shown, widening = search.widened(modes) if settings.method == "map" else (modes.samples, 1.0)
    c, used = problem.rows[1], modes.well_determined or 0.0
    if (
        settings.method == "map"
        and c.is_floating_point()
        and widening == 1
        and used > c.numel() / 2
    ):
        advice.append(
            f"The network has fitted {used:.0f} weights to {c.numel()} target values. Its spread "
            "is the noise alone, which will be too narrow on new rows. Use method='laplace'."
        )
    advise(advice)
    scales = {*modes.scales_by_evidence, *modes.scales_held}
    diagnostics = {
        "converged": converged,
        "advice": advice,
        "log_density": float(modes.log_density[0]),
        "restarts": starts,
        "priors": "set by the evidence" if modes.scales_by_evidence else "fixed",
        "held_at_prior_median": modes.scales_held,
        "fitted_sites": [name for name in modes.samples if name not in scales],
        "well_determined": modes.well_determined,
        "noise_widened_by": widening,
    }

    def best(samples: Theta, count: int) -> Theta:
        return _with_fixed(
            {name: values[:count].clone() for name, values in samples.items()}, fixed
        )

    finite = int(modes.log_density.isfinite().sum())
    posterior = Posterior(best(shown, 1 if is_single else finite), modes.backend, diagnostics)
    if not is_single:
        return Fit(posterior)
    restarts = best(shown, finite), modes.log_density[:finite]
    return Fit(posterior, restarts, best(modes.samples, 1), best((freed or modes).samples, 1))


def _committee(
    problem: Problem, process: Process, sizes: Sizes, settings: Settings, fixed: Theta
) -> Posterior:
    x, c = problem.rows
    rows = torch.linspace(0, len(x) - 1, min(len(x), ROWS_JUDGED)).long()

    def predictions(samples: dict[str, Tensor]) -> Tensor:
        outputs = member_outputs(process, sizes, _with_fixed(samples, fixed), x[rows])
        if sizes.classes is None:
            return outputs[..., 0].flatten(1)
        return outputs[:, range(len(rows)), c[rows]].exp()

    return draw_committee(
        problem,
        predictions,
        settings.sampler,
        settings.num_chains or CHAINS,
        settings.num_warmup,
        settings.num_samples,
        settings.progress,
        settings.n_jobs,
    )
