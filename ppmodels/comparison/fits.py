"""Each fit to one split as a job of its own, and the running of many under one progress bar."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import clone, is_classifier
from sklearn.exceptions import DataConversionWarning
from torch import Tensor

from ppmodels.comparison.baselines import as_features, predict_baseline
from ppmodels.comparison.predictions import INTERVAL, Predictions, class_predictions
from ppmodels.comparison.scores import Fold
from ppmodels.comparison.splits import Split
from ppmodels.estimators.base import refined
from ppmodels.estimators.fits import log_mean_exp
from ppmodels.estimators.inspection import map_search_of, member_log_densities
from ppmodels.estimators.methods import method_of
from ppmodels.estimators.uncertainty import (
    noise_and_ignorance,
    predictive_cdf,
    predictive_quantiles,
)
from ppmodels.inference.errors import ConvergenceWarning, HeldWarning, held_warnings, warn
from ppmodels.inference.parallel.progress import progress_bar, reporting_to
from ppmodels.inference.parallel.tasks import run_tasks, worker_count
from ppmodels.process.contract import Process

_BASELINES_COST = 0.3  # in the unit of a method's
_SECONDS_TO_ESTIMATE = 10


class Fitting(NamedTuple):
    """`run` returns a Fold for each method that it fits."""

    run: Callable[[], dict[str, Fold]]
    name: str
    cost: float


def method_jobs(
    estimator: Any, methods: Sequence[str], X: Any, y: np.ndarray, split: Split, keep: bool
) -> list[Fitting]:
    """Unless `keep`, the fitted estimators are dropped, since many folds' draws fill memory."""
    own = {name: method_of(estimator.process, name) for name in methods}
    jobs = []
    # The longest goes first, since its steps are the best guide to the time left.
    for name, method in sorted(own.items(), key=lambda item: -item[1].cost):
        if method.builds_on not in own:
            later = [other for other in own if own[other].builds_on == name]
            run = partial(_fit, estimator, name, later, X, y, split, keep)
            jobs.append(Fitting(run, name, method.cost))
    return jobs


def baseline_job(names: Sequence[str], X: Any, y: np.ndarray, split: Split, seed: int) -> Fitting:
    return Fitting(partial(_fit_baselines, names, X, y, split, seed), "baselines", _BASELINES_COST)


def run_jobs(jobs: Sequence[Fitting], n_jobs: int | None, progress: bool) -> list[dict[str, Fold]]:
    """The jobs' results. A warning that many fits give is given once."""
    ends = np.cumsum([job.cost for job in jobs])
    with progress_bar("compare", ends[-1], progress) as bar:
        began = time.perf_counter()
        bar.smoothing = 0  # the jobs differ, so only the mean rate tells the time left

        def reach(index: int, share: float = 1.0) -> None:
            if not index and share < 0.1 and time.perf_counter() - began < _SECONDS_TO_ESTIMATE:
                return  # the time so far is mostly compilation
            start = ends[index - 1] if index else 0.0
            bar.update(max(start + share * (ends[index] - start) - bar.n, 0))

        def run_here(index: int) -> dict[str, Fold]:
            with reporting_to(jobs[index].name, partial(reach, index)):
                return jobs[index].run()

        tasks = [job.run for job in jobs]
        if worker_count(n_jobs) == 1:
            tasks = [partial(run_here, index) for index in range(len(jobs))]
        results = run_tasks(tasks, n_jobs, on_done=reach)
    _warn_once([(method, fold) for result in results for method, fold in result.items()])
    return results


def take(X: Any, rows: np.ndarray, process: Process | None) -> Any:
    """Unnamed columns stay so, and reach a `prepare` of the process's own as an array."""
    if isinstance(X, np.ndarray):
        return X[rows]
    if list(X.columns) != [str(column) for column in range(X.shape[1])]:
        return X.iloc[rows]
    if process is not None and type(process).prepare is not Process.prepare:
        return X.iloc[rows].to_numpy()
    return X.iloc[rows].set_axis(range(X.shape[1]), axis=1)


def _fit(
    estimator: Any, method: str, later: list[str], X: Any, y: np.ndarray, split: Split, keep: bool
) -> dict[str, Fold]:
    """The `later` methods build on this one's fit, and their times include its time."""
    training, test = ((take(X, rows, estimator.process), y[rows]) for rows in split)
    with held_warnings() as held:
        start = time.perf_counter()
        fitted = clone(estimator).set_params(method=method, progress=False).fit(*training)
        seconds = time.perf_counter() - start
        folds = {method: _fold(fitted, *test, seconds, keep)}
        for name in later:
            start = time.perf_counter() - seconds
            further = refined(fitted, name, *training)
            folds[name] = _fold(further, *test, time.perf_counter() - start, keep)
    return folds | {method: replace(folds[method], warnings=held)}


def _fold(fitted: Any, X: Any, y: np.ndarray, seconds: float, keep: bool) -> Fold:
    start, search = time.perf_counter(), map_search_of(fitted)
    return Fold(
        predictions=predict_held_out(fitted, X, y),
        seconds=seconds + time.perf_counter() - start,
        backend=fitted.posterior_.backend,
        diagnostics=fitted.posterior_.diagnostics,
        estimator=fitted if keep else None,
        restart_log_posteriors=None if search is None else search.log_densities.numpy(),
    )


def predict_held_out(fitted: Any, X: Any, y: np.ndarray) -> Predictions:
    if is_classifier(fitted):
        found = class_predictions(fitted.predict_log_proba(X), y)
    else:
        lower, upper = predictive_quantiles(fitted, X, INTERVAL)
        found = Predictions(
            row_losses=-fitted.log_predictive(X, y),
            predictions=fitted.predict(X),
            lower=lower,
            upper=upper,
            pit=predictive_cdf(fitted, X, y),
        )
    noise, ignorance = noise_and_ignorance(fitted, X)
    found = replace(found, noise=noise, ignorance=ignorance)
    if (search := map_search_of(fitted)) is not None:
        return replace(found, _restart_losses=_chain_losses(fitted, search.restarts, X, y))
    samples = fitted.posterior_.samples
    if min(next(iter(samples.values())).shape[:2]) > 1:  # several chains, of several draws
        return replace(found, _chain_losses=_chain_losses(fitted, samples, X, y))
    return found


def _chain_losses(fitted: Any, samples: Mapping[str, Tensor], X: Any, y: np.ndarray) -> np.ndarray:
    chains, draws = next(iter(samples.values())).shape[:2]
    losses = [
        -log_mean_exp(chunk.unflatten(0, (chains, draws)).movedim(1, 0)).T.numpy()
        for chunk in member_log_densities(fitted, samples, X, y)
    ]
    return np.concatenate(losses)


def _fit_baselines(
    names: Sequence[str], X: Any, y: np.ndarray, split: Split, seed: int
) -> dict[str, Fold]:
    x, x_test = as_features(X, split)
    folds = {}
    for name in names:
        start = time.perf_counter()
        found = predict_baseline(name, x, y[split.training], x_test, y[split.test], seed)
        folds[name] = Fold(found, time.perf_counter() - start)
    return folds


def _warn_once(folds: list[tuple[str, Fold]]) -> None:
    """Advice quotes each fit's own figures, so only a method's most doubtful fit gives its own."""
    advice: dict[str, list[HeldWarning]] = {}
    others = []
    for method, fold in folds:
        doubts = [each for each in fold.warnings if issubclass(each.category, ConvergenceWarning)]
        advice[method] = max(advice.get(method, []), doubts, key=len)
        others += [each for each in fold.warnings if each not in doubts]
    for each in dict.fromkeys(chain(others, *advice.values())):
        # What there is to say about the columns is in the result's notes.
        if not issubclass(each.category, DataConversionWarning):
            warn(*each)
