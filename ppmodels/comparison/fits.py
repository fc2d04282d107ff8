"""Each fit to one split as a job of its own, and the running of many under one progress bar."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from pandas.api.types import is_numeric_dtype
from sklearn.base import clone, is_classifier
from sklearn.exceptions import DataConversionWarning
from torch import Tensor

from ppmodels.comparison.arrays import as_columns
from ppmodels.comparison.baselines import as_features, predict_baseline
from ppmodels.comparison.learners import Examples
from ppmodels.comparison.predictions import INTERVAL, Predictions, class_predictions
from ppmodels.comparison.scores import Fold, main_scores
from ppmodels.comparison.splits import Split
from ppmodels.estimators.base import refined
from ppmodels.estimators.fits import log_mean_exp
from ppmodels.estimators.inspection import map_search_of, member_log_densities, predicts_counts
from ppmodels.estimators.methods import method_of
from ppmodels.estimators.uncertainty import (
    moments_and_quantiles,
    noise_and_ignorance,
    predictive_cdf,
)
from ppmodels.inference.errors import ConvergenceWarning, HeldWarning, held_warnings, warn
from ppmodels.inference.parallel.progress import progress_bar, reporting_to
from ppmodels.inference.parallel.tasks import run_tasks, worker_count
from ppmodels.inference.parallel.threads import single_threaded
from ppmodels.process.contract import Process
from ppmodels.tables.weights import weighted_rows

_BASELINES_COST = 0.3  # in the unit of a method's
_SECONDS_TO_ESTIMATE = 10
_TRAINING_ROWS_SCORED = 500


class Fitting(NamedTuple):
    """`run` returns a Fold for each method that it fits."""

    run: Callable[[], dict[str, Fold]]
    name: str
    cost: float


def method_jobs(
    estimator: Any,
    methods: Sequence[str],
    X: Any,
    y: np.ndarray,
    split: Split,
    keep: bool,
    weights: np.ndarray | None = None,
) -> list[Fitting]:
    """Unless `keep`, the fitted estimators are dropped, since many folds' draws fill memory."""
    own = {name: method_of(estimator.process, name) for name in methods}
    jobs = []
    # The longest goes first, since its steps are the best guide to the time left.
    for name, method in sorted(own.items(), key=lambda item: -item[1].cost):
        if method.builds_on not in own:
            later = [other for other in own if own[other].builds_on == name]
            run = partial(_fit, estimator, name, later, Examples(X, y, weights), split, keep)
            jobs.append(Fitting(run, name, method.cost))
    return jobs


def baseline_job(
    baselines: Mapping[str, Any], rows: Examples, split: Split, counts: bool, tokens: bool
) -> Fitting:
    run = partial(_fit_baselines, baselines, rows, split, counts, tokens)
    return Fitting(run, "baselines", _BASELINES_COST)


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
    """Unnamed columns stay so, and reach a `prepare` of the process's own as an array.

    A process that takes tables gets rows of any other shape flat.
    """
    if isinstance(X, np.ndarray):
        is_flattened = X.ndim > 2 and process is not None and not process.takes_arrays
        return X[rows].reshape(len(rows), -1) if is_flattened else X[rows]
    if list(X.columns) != [str(column) for column in range(X.shape[1])]:
        return X.iloc[rows]
    if process is not None and type(process).prepare is not Process.prepare:
        return X.iloc[rows].to_numpy()
    return X.iloc[rows].set_axis(range(X.shape[1]), axis=1)


def targets_for(split: Split, y: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    """Every row's target as that split's fits know it, and the classes that they number in turn."""
    if y.dtype.kind == "f":
        return y, None
    seen = np.unique(y[split.training])
    return seen.searchsorted(y), seen


def _fit(
    estimator: Any, method: str, later: list[str], rows: Examples, split: Split, keep: bool
) -> dict[str, Fold]:
    """The `later` methods build on this one's fit, and their times include its time."""
    y = targets_for(split, rows.y)[0]
    training = take(rows.x, split.training, estimator.process), y[split.training]
    options = {} if rows.weights is None else {"sample_weight": rows.weights[split.training]}
    with held_warnings() as held:
        start = time.perf_counter()
        fitted = clone(estimator).set_params(method=method, progress=False)
        fitted.fit(*training, **options)
        seconds = time.perf_counter() - start
        folds = {method: _fold(fitted, rows, split, seconds, keep)}
        for name in later:
            start = time.perf_counter() - seconds
            further = refined(fitted, name, *training, **options)
            folds[name] = _fold(further, rows, split, time.perf_counter() - start, keep)
    return folds | {method: replace(folds[method], warnings=held)}


def _fold(fitted: Any, rows: Examples, split: Split, seconds: float, keep: bool) -> Fold:
    start, search = time.perf_counter(), map_search_of(fitted)
    (y, seen), test, trained = targets_for(split, rows.y), split.test, _some_training_rows(split)
    found = predict_held_out(fitted, take(rows.x, test, fitted.process), y[test])
    seconds += time.perf_counter() - start

    X = take(rows.x, trained, fitted.process)
    is_mass, rounded = seen is None and predicts_counts(fitted, X), None
    if seen is None:
        losses = -fitted.log_predictive(X, y[trained])
        fit = Predictions(row_losses=losses, predictions=fitted.predict(X))
        others = np.random.default_rng(0).permutation(test) if len(test) > 1 else trained[:1]
        shuffled = fitted.log_predictive(take(rows.x, others, fitted.process), y[test])
        found = replace(found, _shuffled_losses=-shuffled)
        if may_be_counts(y) and not is_mass:
            rounded = _rounded_losses(fitted, take(rows.x, test, fitted.process), y[test], found)
    else:
        fit = class_predictions(fitted.predict_log_proba(X), y[trained])
        found = found._among(seen, rows.y.max() + 1)
    return Fold(
        predictions=found,
        seconds=seconds,
        backend=fitted.posterior_.backend,
        diagnostics=fitted.posterior_.diagnostics,
        estimator=fitted if keep else None,
        restart_log_posteriors=None if search is None else search.log_densities.numpy(),
        training=main_scores(fit, y[trained], rows.of_rows(trained).weights),
        members=next(iter(fitted.posterior_.samples.values())).shape[:2].numel(),
        is_mass=is_mass,
        rounded_losses=rounded,
    )


def may_be_counts(y: np.ndarray) -> bool:
    return y.dtype.kind == "f" and y.ndim == 1 and y.min() >= 0 and not (y % 1).any()


def _rounded_losses(fitted: Any, X: Any, y: np.ndarray, found: Predictions) -> np.ndarray:
    """A count of 0 also gets all that lies below it. Far in a tail, the density stands in."""
    mass = predictive_cdf(fitted, X, y + 0.5) - (y > 0) * predictive_cdf(fitted, X, abs(y - 0.5))
    return np.where(mass > 1e-9, -np.log(mass.clip(min=1e-9)), found.row_losses)


def _some_training_rows(split: Split) -> np.ndarray:
    return np.random.default_rng(0).permutation(split.training)[:_TRAINING_ROWS_SCORED]


def predict_held_out(fitted: Any, X: Any, y: np.ndarray) -> Predictions:
    if is_classifier(fitted):
        found = class_predictions(fitted.predict_log_proba(X), y)
    else:
        mean, _, lower, upper = moments_and_quantiles(fitted, X, INTERVAL)
        found = Predictions(
            row_losses=-fitted.log_predictive(X, y),
            predictions=mean,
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
    baselines: Mapping[str, Any], rows: Examples, split: Split, counts: bool, tokens: bool
) -> dict[str, Fold]:
    (y, seen), trained = targets_for(split, rows.y), _some_training_rows(split)
    scored, tests = np.r_[split.test, trained], len(split.test)
    with held_warnings():  # the methods' fits give the same one
        weights = rows.of_rows(split.training).weights
        counted = weighted_rows(split.training, split.training, weights)[0]
    encoded = replace(rows, x=as_features(rows.x, counted, tokens), y=y)

    def predict(model: Any, table: Examples) -> Predictions:
        examples, held = table.of_rows(split.training), table.of_rows(scored)
        return predict_baseline(model, examples, held.x, held.y, counts)

    def predict_own(model: Any) -> Predictions:
        """From X as it is, unless it refuses text, missing values, or rows that are not flat."""
        table = take(rows.x, np.arange(len(y)), None)
        try:
            return predict(model, replace(encoded, x=table))
        except Exception:  # each library has errors of its own
            if table.ndim > 2:
                return predict(model, replace(encoded, x=table.reshape(len(y), -1)))
            columns = as_columns(table)
            is_numeric = columns is not None and all(map(is_numeric_dtype, columns.dtypes))
            if is_numeric and pd.notna(table).all(axis=None):
                raise
        return predict(model, encoded)

    folds = {}
    for name, model in baselines.items():
        start, is_ours = time.perf_counter(), isinstance(model, str)
        with single_threaded():
            both = predict(model, encoded) if is_ours else predict_own(model)
        found, fit = both._of_rows(slice(tests)), both._of_rows(slice(tests, None))
        folds[name] = Fold(
            found if seen is None else found._among(seen, rows.y.max() + 1),
            time.perf_counter() - start,
            training=main_scores(fit, y[trained], rows.of_rows(trained).weights),
        )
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
