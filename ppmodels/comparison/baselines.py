"""Cheap models from scikit-learn, which any network has to beat, and the user's own."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from sklearn.base import clone, is_classifier, is_regressor
from sklearn.dummy import DummyRegressor
from sklearn.ensemble import (
    HistGradientBoostingClassifier,
    HistGradientBoostingRegressor,
    RandomForestClassifier,
    RandomForestRegressor,
)
from sklearn.linear_model import LogisticRegression, PoissonRegressor, RidgeCV

from ppmodels.comparison.arrays import summarise_tokens
from ppmodels.comparison.learners import Examples, boosted, cross_fitted, weight_keyword
from ppmodels.comparison.predictions import Predictions, class_predictions
from ppmodels.comparison.sequences import summarise_sequences
from ppmodels.comparison.spreads import count_predictions, normal_predictions
from ppmodels.estimators.methods import METHODS
from ppmodels.estimators.scaling import Scaling
from ppmodels.tables.inputs import encode_fold

BASELINES = {
    "classify": ("frequencies", "linear", "forest", "boosting"),
    "regress": ("mean", "linear", "forest", "boosting"),
}
TREES = 300
_TREES_AT_ONCE = 25  # a whole forest of deep trees can take gigabytes
_LARGEST_FEATURE = 1e30  # trees compute in float32
_PENALTIES = np.logspace(-4, 5, 10)

# Test means, residuals of left-out training rows, and each test row's multiple of their covariance.
_Regression = tuple[np.ndarray, np.ndarray, np.ndarray]


def all_baselines(own: Any, task: str, *, weighted: bool) -> dict[str, Any]:
    """Ours, each of which is its own name, and then the user's estimators."""
    if not isinstance(own, Mapping | None):
        raise ValueError('baselines must be a dict such as {"neighbours": KNeighborsClassifier()}.')
    baselines: dict[str, Any] = {name: name for name in BASELINES[task]}
    for key, model in (own or {}).items():
        if (name := str(key)) in baselines or name in METHODS or name in BASELINES["classify"]:
            raise ValueError(f"The name {name!r} is one of ours. Give your baseline another.")
        if isinstance(model, type) or not all(hasattr(model, a) for a in ("fit", "get_params")):
            raise ValueError(f"Baseline {name!r} must be a scikit-learn estimator, not {model!r}.")
        is_of_other_task = is_regressor if task == "classify" else is_classifier
        if hasattr(model, "__sklearn_tags__") and is_of_other_task(model):
            raise ValueError(f"Baseline {name!r} cannot {task}, which is the task.")
        if task == "classify" and not hasattr(model, "predict_proba"):
            raise ValueError(
                f"Baseline {name!r} gives no probabilities. Wrap it in CalibratedClassifierCV."
            )
        if weighted and not weight_keyword(model):
            raise ValueError(f"Baseline {name!r} takes no sample_weight.")
        baselines[name] = model
    return baselines


def as_features(X: Any, training: np.ndarray, are_tokens: bool = False) -> np.ndarray:
    """Standardised numbers for every row, by what the training rows teach."""
    if isinstance(X, np.ndarray) and X.ndim > 1 and not are_tokens:
        numbers = torch.from_numpy(X.reshape(len(X), -1).astype(float))
    else:
        encode = summarise_sequences if X.ndim == 1 else encode_fold
        numbers = torch.tensor((summarise_tokens if are_tokens else encode)(X, training))
    scaling = Scaling.of_inputs(numbers[training])
    x = scaling.standardise(numbers).masked_fill(scaling.constant, 0).numpy()
    return x.clip(-_LARGEST_FEATURE, _LARGEST_FEATURE)


def predict_baseline(
    model: Any, examples: Examples, x_test: Any, y_test: np.ndarray, counts: bool = False
) -> Predictions:
    """`model` is one of our names, or an estimator. For `counts` the scores are probabilities."""
    y, is_ours = examples.y, isinstance(model, str)
    model = model if is_ours else _seeded(model, examples.seed)
    if y.dtype.kind != "f":
        return class_predictions(_log_probabilities(model, examples, x_test), y_test)
    if counts:
        return count_predictions(
            *_count_means(model, examples, x_test), y, examples.weights, y_test
        )

    scaling = Scaling.of(torch.tensor(y.reshape(len(y), -1)))
    centre, scale = scaling.mean.numpy(), scaling.scale.numpy()
    c = (y.reshape(len(y), -1) - centre) / scale
    if is_ours:
        regress = {"mean": _mean, "linear": _ridge, "forest": _forest, "boosting": _boosting}[model]
        found = regress(replace(examples, y=c), x_test)
    else:
        parts = cross_fitted(model, examples, x_test)
        mean, left_out = ((part.reshape(len(part), -1) - centre) / scale for part in parts)
        found = mean, c - left_out, np.ones(len(mean))
    return normal_predictions(*found, examples.weights, scaling, y_test)


def _seeded(model: Any, seed: int) -> Any:
    unset = [k for k, v in model.get_params().items() if k.endswith("random_state") and v is None]
    return clone(model).set_params(**dict.fromkeys(unset, seed)) if unset else clone(model)


def _log_probabilities(model: Any, examples: Examples, x_test: Any) -> np.ndarray:
    if not isinstance(model, str):
        with np.errstate(divide="ignore"):
            return np.log(np.asarray(examples.fit(model).predict_proba(x_test), dtype=float))
    if model == "frequencies":
        totals = np.bincount(examples.y, examples.weights)
        return np.tile(np.log(totals / totals.sum()), (len(x_test), 1))
    if model == "forest":  # one more tree votes evenly: a class that no tree chose is only rare
        forests = _forests(RandomForestClassifier, examples)
        votes = sum(_TREES_AT_ONCE * forest.predict_proba(x_test) for forest in forests)
        return np.log((votes + 1 / (examples.y.max() + 1)) / (TREES + 1))
    if model == "linear":
        logits = examples.fit(LogisticRegression(max_iter=1000)).decision_function(x_test)
    else:
        logits = boosted(HistGradientBoostingClassifier(), examples)[0].decision_function(x_test)
    if logits.ndim == 1:
        logits = np.column_stack([np.zeros_like(logits), logits])
    return torch.tensor(logits).log_softmax(1).numpy()  # predict_log_proba underflows


def _count_means(model: Any, examples: Examples, x_test: Any) -> tuple[np.ndarray, np.ndarray]:
    """For the test rows, and for each training row when left out."""
    if not isinstance(model, str):
        mean, left_out = cross_fitted(model, examples, x_test)
        return mean.ravel(), left_out
    examples = replace(
        examples, y=examples.y + 1e-9
    )  # a Poisson fit refuses rows that are all zero
    if model == "boosting":
        fitted, left_out = boosted(HistGradientBoostingRegressor(loss="poisson"), examples)
        return fitted.predict(x_test), left_out
    total = len(examples.y) if examples.weights is None else examples.weights.sum()
    models = {
        "mean": DummyRegressor(),
        "linear": PoissonRegressor(alpha=1 / total, max_iter=1000),  # as C=1 is for classes
        "forest": _small_forest(examples),
    }
    mean, left_out = cross_fitted(models[model], examples, x_test)
    most = 10 * examples.y.max()  # one far input would otherwise be exponentiated without limit
    return mean.clip(max=most), left_out.clip(max=most)


def _mean(examples: Examples, x_test: np.ndarray) -> _Regression:
    c, weights = (
        examples.y,
        np.ones(len(examples.y)) if examples.weights is None else examples.weights,
    )
    if examples.groups is not None:
        return _by_inner_folds(DummyRegressor(), examples, x_test)
    mean = np.average(c, 0, weights)
    left_out = (c - mean) / (1 - weights / weights.sum())[:, None]
    return np.tile(mean, (len(x_test), 1)), left_out, np.ones(len(x_test))


def _ridge(examples: Examples, x_test: np.ndarray) -> _Regression:
    """The penalty is the one with the least leave-one-out error."""
    c = examples.y
    if examples.groups is not None or examples.weights is not None:
        return _by_inner_folds(RidgeCV(_PENALTIES), examples, x_test)
    # With a `scoring`, the stored results are the leave-one-out predictions.
    ridge = RidgeCV(_PENALTIES, scoring="neg_mean_squared_error", store_cv_results=True)
    ridge.fit(examples.x, c)
    left_out = ridge.cv_results_[..., np.argmax(ridge.alpha_ == _PENALTIES)].reshape(c.shape)
    return ridge.predict(x_test).reshape(len(x_test), -1), c - left_out, np.ones(len(x_test))


def _boosting(examples: Examples, x_test: np.ndarray) -> _Regression:
    fits = [boosted(HistGradientBoostingRegressor(), replace(examples, y=c)) for c in examples.y.T]
    mean = np.column_stack([fitted.predict(x_test) for fitted, _ in fits])
    return (
        mean,
        examples.y - np.column_stack([left_out for _, left_out in fits]),
        np.ones(len(mean)),
    )


def _forest(examples: Examples, x_test: np.ndarray) -> _Regression:
    """The density widens where the trees disagree, as far as the out-of-bag rows bear that out."""
    if examples.groups is not None or examples.weights is not None:
        return _by_inner_folds(_small_forest(examples), examples, x_test)
    c, rows, both = (
        examples.y,
        len(examples.y),
        np.concatenate([examples.x, x_test]).astype(np.float32),
    )
    counts, sums, squares = np.zeros(len(both)), np.zeros((len(both), c.shape[1])), 0.0
    for forest in _forests(RandomForestRegressor, _with_flat_target(examples)):
        for tree, bag in zip(forest.estimators_, forest.estimators_samples_, strict=True):
            unseen = np.bincount(bag, minlength=len(both)) == 0
            votes = tree.predict(both, check_input=False).reshape(sums.shape) * unseen[:, None]
            counts, sums, squares = counts + unseen, sums + votes, squares + np.square(votes)
    counts = counts.clip(min=1)[:, None]
    means = sums / counts
    disagreement = (squares / counts - np.square(means)).mean(1).clip(min=1e-12)
    disagreement /= disagreement[:rows].mean()

    residuals = c - means[:rows]

    def misfit(widening: np.ndarray) -> float:
        variances = (np.square(residuals) / widening[:rows, None]).mean(0)
        return np.log(variances + 1e-12).mean() + np.log(widening[:rows]).mean()

    shares = (1.0, 0.7, 0.5, 0.3, 0.1, 0.03, 0.01)  # of the variance that is the same everywhere
    widening = min((share + (1 - share) * disagreement for share in shares), key=misfit)
    return means[rows:], residuals / np.sqrt(widening[:rows, None]), widening[rows:]


def _by_inner_folds(model: Any, examples: Examples, x_test: np.ndarray) -> _Regression:
    """Leaving out one row at a time would leave in the rest of its group."""
    mean, left_out = cross_fitted(model, _with_flat_target(examples), x_test)
    residuals = examples.y - left_out.reshape(examples.y.shape)
    return mean.reshape(len(x_test), -1), residuals, np.ones(len(x_test))


def _with_flat_target(examples: Examples) -> Examples:
    return replace(examples, y=examples.y[:, 0]) if examples.y.shape[1] == 1 else examples


def _small_forest(examples: Examples) -> RandomForestRegressor:
    """For inner folds, which fit it six times."""
    return RandomForestRegressor(TREES // 3, min_samples_leaf=3, random_state=examples.seed)


def _forests(kind: Any, examples: Examples) -> Iterator[Any]:
    stream = np.random.RandomState(examples.seed)
    for _ in range(TREES // _TREES_AT_ONCE):
        yield examples.fit(kind(_TREES_AT_ONCE, random_state=stream))
