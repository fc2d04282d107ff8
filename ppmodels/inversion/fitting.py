"""From pairs to the two parts of a guide: how it reads the effects, and its chain of factors."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ppmodels import limits
from ppmodels.inference.errors import ConvergenceWarning, warn
from ppmodels.inference.model.sites import unwrapped
from ppmodels.inference.parallel.progress import progress_bar, reporting_to
from ppmodels.inference.parallel.tasks import run_tasks
from ppmodels.inference.parallel.threads import single_threaded
from ppmodels.inversion.chain import Chain
from ppmodels.inversion.effects import Effects, Summary, fit_effects
from ppmodels.inversion.factors import Factor, fit_factor
from ppmodels.inversion.priors import describe_causes
from ppmodels.inversion.programs import Program, Sites, Values
from ppmodels.inversion.simulation import stream

FEWEST_PAIRS = 20
MOST_CAUSES = 200
_MOST_LABELS = 32  # of an effect that becomes indicators
_UNSETTLED = 0.2  # nats of Monte Carlo error in one factor


class Lesson(NamedTuple):
    """All that a fit needs but its method."""

    effects: Effects
    inputs: Tensor
    chain: Chain  # with no factors yet
    values: Values
    seed: int


def prepare(
    values: Values,
    causes: list[str],
    forms: dict[str, Summary],
    program: Program | None,
    sites: Sites,
    seed: int,
) -> Lesson:
    rows = len(values[causes[0]])
    if rows < FEWEST_PAIRS:
        raise ValueError(f"There are {rows} valid pairs, and a guide needs {FEWEST_PAIRS} or more.")
    if (count := sum(values[name][0].numel() for name in causes)) > MOST_CAUSES:
        raise ValueError(
            f"The causes are {count:,} numbers, and the limit is {MOST_CAUSES}. Name only those "
            "that you need: the simulation sums the other latents out."
        )
    with single_threaded():
        described = describe_causes({name: values[name] for name in causes}, program, sites)
        chain, coded = Chain(tuple(described), {}, program), torch.empty(rows, 0).double()
        for cause in chain.causes:
            coded = chain.links(cause, coded, values)[2]
        effects, inputs = fit_effects(values, coded, forms, _labels(sites, forms))
    limits.check_table(rows, inputs.shape[1])
    return Lesson(effects, inputs, chain, values, seed)


def fit_chain(lesson: Lesson, method: str, n_jobs: int | None, progress: bool) -> Chain:
    """Each factor is fitted alone, since the pairs give it the true causes before it."""
    chain, inputs = lesson.chain, lesson.inputs
    tasks: list[partial[Factor]] = []
    for cause in chain.causes:
        links, _, inputs = chain.links(cause, inputs, lesson.values)
        for coordinate, own, cuts, coded in links:
            seed = stream(lesson.seed, 100 + len(tasks))
            rows = own, cuts, coded.target
            tasks.append(
                partial(fit_factor, coordinate.kind, coordinate.classes, *rows, method, seed)
            )
    with (
        progress_bar("fitting", len(tasks), progress) as bar,
        reporting_to(method, lambda share: bar.update(int(bar.n) + 0.99 * share - bar.n)),
    ):
        fitted = iter(run_tasks(tasks, n_jobs, lambda k: bar.update(k + 1 - bar.n)))
    factors = {c.name: tuple(next(fitted) for _ in c.coordinates) for c in chain.causes}
    for name, each in factors.items():
        if not (loss := max(factor.monte_carlo_loss for factor in each)) < _UNSETTLED:
            warn(
                f"The committee for {name!r} has not settled: Monte Carlo error adds about "
                f"{loss:.2g} nats to E. Its answers may be wider than they need be. Look at "
                "guide.check(), and simulate more rows or supply a summary.",
                ConvergenceWarning,
            )
    return replace(chain, factors=factors)


def _labels(sites: Sites, forms: dict[str, Summary]) -> dict[str, int]:
    """The number of classes of each effect that is a label."""
    found = {name: unwrapped(sites[name]["fn"]) for name in forms if name in sites}
    return {
        name: fn.param_shape[-1]
        for name, fn in found.items()
        if isinstance(fn, torch.distributions.Categorical)
        and 2 < fn.param_shape[-1] <= _MOST_LABELS
    }
