"""Run each sampler on each target, for the same number of gradients."""

import math
import threading
import time
from collections import Counter
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from ppmodels.inference.errors import warn
from ppmodels.inference.methods.mcmc import Mcmc
from ppmodels.inference.options import check_count
from ppmodels.inference.parallel.threads import single_threaded
from ppmodels.inference.results.diagnostics import mixing
from ppmodels.inference.results.posterior import Posterior
from ppmodels.inference.sample import method_for, sample
from ppmodels.inference.samplers.base import Sampler
from ppmodels.sampler_studies.moments import columns, errors, moments
from ppmodels.sampler_studies.result import SamplerStudy
from ppmodels.sampler_studies.runs import one_task, run_all, whole
from ppmodels.sampler_studies.target import Target, answers, judged

_FIRST_DRAWS = 20  # which show what a draw costs
_OVERSPENT = 1.25
_CLOCK = threading.Lock()  # CPU time is counted for a whole process


def samplers(
    targets: Any,
    samplers: Any = ("nuts", "mams", "mclmc"),
    *,
    gradients: int = 200_000,
    seed: int = 0,
    n_jobs: int | None = None,
    progress: bool = True,
    **settings: Any,
) -> SamplerStudy:
    """Run every sampler on every target at equal cost, and measure its efficiency and its error.

    Args:
        targets: A `Target`, a list of them, or a dict of them by name. A Pyro model that takes no
            arguments will do as a target.
        samplers: Likewise, one or more of: a method's name, a `Sampler`, or a dict of arguments of
            `sample`, such as `{"method": "nuts", "num_warmup": 200}`.
        gradients: What each run may spend over all its chains, warm-up included. A method without
            chains, such as "smc" or "pathfinder", runs once, as it is set.
        n_jobs: How many runs go at once. Only the times depend on it.
        settings: Further arguments of `sample`, for every run.

    Returns:
        A `SamplerStudy`: a table with a row for each pair, and a plot.

    Example:
        study = pp.studies.samplers(pp.targets.standard(), ["nuts", "mclmc"])
        study.plot()
    """
    check_count("gradients", gradients, 1)
    goals = _named("targets", targets, lambda each: _as_target(each).name)
    if isinstance(samplers, Mapping) and "method" in samplers:
        samplers = [samplers]
    entries = _named("samplers", samplers, _label)
    arguments = {
        name: _arguments(each, settings | {"seed": seed}) for name, each in entries.items()
    }
    tasks = {
        (goal, name): partial(_cell, _as_target(target), given, gradients, f"{name} on {goal}")
        for goal, target in goals.items()
        for name, given in arguments.items()
    }
    rows, details = zip(*run_all(list(tasks.values()), "study", n_jobs, progress), strict=True)
    index = pd.MultiIndex.from_tuples(tasks, names=["target", "sampler"])
    table = pd.DataFrame(rows, index)
    spent = table["gradients"][[_has_chains(arguments[name]) for _, name in tasks]]
    if (spent > _OVERSPENT * gradients).any():
        goal, name = spent.idxmax()
        warn(
            f"The costs are not equal: {name} took {spent.max():,.0f} gradients on {goal}, to warm "
            f"up and make its first draws. Raise gradients from {gradients:,}, or lower num_warmup."
        )
    known = {key: each for key, each in zip(tasks, details, strict=True) if each is not None}
    return SamplerStudy(table, pd.concat(known, names=index.names) if known else pd.DataFrame())


def _cell(
    target: Target, arguments: dict[str, Any], budget: int, title: str
) -> tuple[dict[str, Any], pd.DataFrame | None]:
    with one_task(f"the run of {title}"):
        with _CLOCK, single_threaded(1):
            started = time.process_time()
            posterior = _spend(target, arguments, budget)
            seconds = time.process_time() - started
        draws = judged(target, posterior.samples)
        right = answers(target, draws)
    values, found = columns(draws)[1], posterior.diagnostics
    r_hat, ess = mixing(values)
    spent = found.get("gradients", math.nan)
    compiling = seconds * posterior.seconds["compile"] / sum(posterior.seconds.values())
    row = {
        "draws": math.prod(values.shape[:2]),
        "gradients": spent,
        "cpu_seconds": seconds,
        "compile_seconds": compiling,
        "ess": ess.min(),
        "ess_per_1000_gradients": 1000 * ess.min() / spent,
        "ess_per_second": ess.min() / (seconds - compiling),
        "r_hat": r_hat.max(),
        "divergences": found.get("divergences", math.nan),
        "converged": found["converged"],
        **dict.fromkeys(["error", "monte_carlo_error", "worst_z"], math.nan),
        "advice": " ".join(found["advice"]),
    }
    if right is None:
        return row, None
    table = errors(moments({k: draws[k] for k in draws if k in target.mean} or draws), right)
    for name in ("error", "monte_carlo_error"):
        row[name] = np.sqrt(np.mean(table[name].to_numpy() ** 2))
    return row | {"worst_z": table["z"].abs().max(skipna=False)}, table


def _spend(target: Target, arguments: dict[str, Any], budget: int) -> Posterior:
    run = partial(sample, target.model, *target.args, model_kwargs=target.model_kwargs, **arguments)
    if not _has_chains(arguments):
        return whole(run(progress=False))
    posterior = whole(run(num_samples=_FIRST_DRAWS, progress=False))
    if "gradients" not in posterior.diagnostics:  # no latent is continuous, so no chain ran
        return whole(run(progress=False))
    made, warm_up = _FIRST_DRAWS, posterior.diagnostics["warmup_gradients"]
    for share in (0.2, 1.0):  # the first part prices a draw better
        spent = posterior.diagnostics["gradients"]
        if (more := int(share * (budget - spent) * made / max(spent - warm_up, made))) > 0:
            posterior, made = whole(posterior.extended(more)), made + more
    return posterior


def _has_chains(arguments: Mapping[str, Any]) -> bool:
    return isinstance(method_for(arguments.get("method", "nuts")), Mcmc)


def _arguments(entry: Any, shared: dict[str, Any]) -> dict[str, Any]:
    arguments = shared | (dict(entry) if isinstance(entry, Mapping) else {"method": entry})
    if _has_chains(arguments) and "num_samples" in arguments:
        raise ValueError("A study sets num_samples from its budget. Change `gradients` instead.")
    return arguments


def _label(entry: Any) -> str:
    if isinstance(entry, Mapping):
        others = [f"{name}={value}" for name, value in entry.items() if name != "method"]
        return ", ".join([_label(entry.get("method", "nuts")), *others])
    if not isinstance(entry, Sampler):
        return str(entry)
    kind = type(entry)
    changed = [
        f"{name}={value}"
        for name, value in vars(entry).items()
        if isinstance(value, str | int | float) and value != getattr(kind, name, None)
    ]
    return f"{kind.__name__}({', '.join(changed)})" if changed else kind.__name__


def _as_target(entry: Any) -> Target:
    return entry if isinstance(entry, Target) else Target(entry)


def _named(argument: str, entries: Any, label: Any) -> dict[str, Any]:
    if isinstance(entries, Mapping):
        named = {str(name): each for name, each in entries.items()}
    else:
        is_many = isinstance(entries, Iterable) and not isinstance(entries, str)
        named, seen = {}, Counter[str]()
        for each in entries if is_many else [entries]:
            seen[name := label(each)] += 1
            named[name if seen[name] == 1 else f"{name} ({seen[name]})"] = each
    if not named:
        raise ValueError(f"{argument} must hold at least one.")
    return named
