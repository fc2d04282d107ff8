"""Each fit to one split as a job of its own, and the running of many under one progress bar."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import clone
from sklearn.exceptions import DataConversionWarning

from ppmodels.comparison.baselines import as_features, predict_baseline
from ppmodels.comparison.held_out import predict_held_out, restarts_of
from ppmodels.comparison.scores import Fold
from ppmodels.comparison.splits import Split
from ppmodels.inference.errors import ConvergenceWarning, warn
from ppmodels.inference.parallel.hearing import Heard, heard_warnings
from ppmodels.inference.parallel.progress import progress_bar, reporting_to
from ppmodels.inference.parallel.tasks import run_tasks, worker_count
from ppmodels.process.contract import Process

# Rough shares of the time, for the progress bar. Other methods have 1.
_COSTS = {"committee": 2.5, "baselines": 0.3}
_SECONDS_TO_ESTIMATE = 10


class Job(NamedTuple):
    """`run` returns a Fold for each method that it fits."""

    run: Callable[[], dict[str, Fold]]
    name: str


def method_jobs(
    estimator: Any, methods: Sequence[str], X: Any, y: np.ndarray, split: Split, keep: bool
) -> list[Job]:
    """Unless `keep`, the fitted estimators are dropped, since many folds' draws fill memory."""
    is_shared = {"map", "laplace"} <= set(methods)  # one search finds both
    return [
        Job(
            partial(_fit, estimator, method, is_shared and method == "map", X, y, split, keep),
            method,
        )
        # The committee goes first, since its steps are the best guide to the time left.
        for method in sorted(methods, key=lambda method: method != "committee")
        if not (is_shared and method == "laplace")
    ]


def baseline_job(names: Sequence[str], X: Any, y: np.ndarray, split: Split, seed: int) -> Job:
    return Job(partial(_fit_baselines, names, X, y, split, seed), "baselines")


def run_jobs(jobs: Sequence[Job], n_jobs: int | None, progress: bool) -> list[dict[str, Fold]]:
    """The jobs' results. A warning that many fits give is given once."""
    ends = np.cumsum([_COSTS.get(job.name, 1.0) for job in jobs])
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
    estimator: Any, method: str, moderate: bool, X: Any, y: np.ndarray, split: Split, keep: bool
) -> dict[str, Fold]:
    training, test = ((take(X, rows, estimator.process), y[rows]) for rows in split)
    with heard_warnings() as heard:
        start = time.perf_counter()
        fitted = clone(estimator).set_params(method=method, progress=False).fit(*training)
        seconds = time.perf_counter() - start
        folds = {method: _fold(fitted, *test, seconds, keep)}
        if moderate:
            start = time.perf_counter() - seconds
            fitted = fitted._moderated(*training)
            folds["laplace"] = _fold(fitted, *test, time.perf_counter() - start, keep)
    return folds | {method: replace(folds[method], warnings=heard)}


def _fold(fitted: Any, X: Any, y: np.ndarray, seconds: float, keep: bool) -> Fold:
    start, restarts = time.perf_counter(), restarts_of(fitted)
    return Fold(
        predictions=predict_held_out(fitted, X, y),
        seconds=seconds + time.perf_counter() - start,
        backend=fitted.posterior_.backend,
        diagnostics=fitted.posterior_.diagnostics,
        estimator=fitted if keep else None,
        restart_log_posteriors=None if restarts is None else restarts[1].numpy(),
    )


def _fit_baselines(
    names: Sequence[str], X: Any, y: np.ndarray, split: Split, seed: int
) -> dict[str, Fold]:
    x, x_test = as_features(X, split)
    folds = {}
    for name in names:
        start = time.perf_counter()
        with heard_warnings() as heard:
            found = predict_baseline(name, x, y[split.training], x_test, y[split.test], seed)
        folds[name] = Fold(found, time.perf_counter() - start, warnings=heard)
    return folds


def _warn_once(folds: list[tuple[str, Fold]]) -> None:
    """Advice on convergence quotes each fit's own figures, so its opening words identify it."""
    distinct: dict[object, Heard] = {}
    for method, fold in folds:
        for warning in fold.warnings:
            is_advice = issubclass(warning.category, ConvergenceWarning)
            key = (method, warning.message[:20]) if is_advice else warning.message
            # What there is to say about the columns is in the result's notes.
            if not issubclass(warning.category, DataConversionWarning):
                distinct.setdefault(key, warning)
    for warning in distinct.values():
        if warning.category is ConvergenceWarning:
            warn(warning.message, ConvergenceWarning)
        else:
            warning.repeat()
