"""Three cheap models from scikit-learn, which any network has to beat.

A regression baseline predicts a normal density. Its spread comes from rows that were left out of
the fit that predicted them, since training residuals would make it overconfident.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from scipy import stats
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from sklearn.linear_model import LogisticRegression, RidgeCV

from ppmodels.comparison.predictions import INTERVAL, Predictions, class_predictions
from ppmodels.comparison.sequences import summarise_sequences
from ppmodels.comparison.splits import Split
from ppmodels.estimators.scaling import Scaling
from ppmodels.tables.inputs import encode_fold

BASELINES = {
    "classify": ("frequencies", "linear", "forest"),
    "regress": ("mean", "linear", "forest"),
}
TREES = 300
_TREES_AT_ONCE = 25  # a whole forest of deep trees can take gigabytes
_LARGEST_FEATURE = 1e30  # trees compute in float32

# Test means, residuals of left-out training rows, and each test row's multiple of their covariance.
_Regression = tuple[np.ndarray, np.ndarray, np.ndarray]


def as_features(X: Any, split: Split) -> tuple[np.ndarray, np.ndarray]:
    """Standardised numbers for the training and the test rows, by what the former teach."""
    numbers = torch.tensor((summarise_sequences if X.ndim == 1 else encode_fold)(X, split.training))
    scaling = Scaling.of_inputs(numbers[split.training])
    x = scaling.standardise(numbers).masked_fill(scaling.constant, 0).numpy()
    return x[split.training], x[split.test].clip(-_LARGEST_FEATURE, _LARGEST_FEATURE)


def predict_baseline(
    name: str, x: np.ndarray, y: np.ndarray, x_test: np.ndarray, y_test: np.ndarray, seed: int
) -> Predictions:
    if y.dtype.kind != "f":
        classify = {"frequencies": _frequencies, "linear": _logistic, "forest": _forest_votes}[name]
        return class_predictions(classify(x, y, x_test, seed), y_test)

    scaling = Scaling.of(torch.tensor(y.reshape(len(y), -1)))
    centre, scale = scaling.mean.numpy(), scaling.scale.numpy()
    c, c_test = ((values.reshape(len(values), -1) - centre) / scale for values in (y, y_test))
    regress = {"mean": _mean, "linear": _ridge, "forest": _forest_mean}[name]
    mean, residuals, widening = regress(x, c, x_test, seed)
    # One more row, with no correlations, keeps the covariance of many targets invertible. As in
    # the Regressor, a constant target is known to within its rounding error.
    variances = np.square(residuals).mean(0) + 1e-12 + scaling.constant.numpy() * len(c)
    covariance = (residuals.T @ residuals + np.diag(variances)) / (len(residuals) + 1)
    whitened = np.linalg.solve(np.linalg.cholesky(covariance), (c_test - mean).T).T
    log_determinant = np.linalg.slogdet(covariance)[1] + c.shape[1] * np.log(2 * np.pi * widening)
    losses = (np.square(whitened).sum(1) / widening + log_determinant) / 2 + np.log(scale).sum()

    spread = scale * np.sqrt(np.outer(widening, covariance.diagonal()))
    normal = stats.norm((centre + scale * mean).reshape(y_test.shape), spread.reshape(y_test.shape))
    lower, upper = map(normal.ppf, INTERVAL)
    return Predictions(
        row_losses=losses,
        predictions=normal.mean(),
        lower=lower,
        upper=upper,
        pit=normal.cdf(y_test),
    )


def _frequencies(x: np.ndarray, y: np.ndarray, x_test: np.ndarray, seed: int) -> np.ndarray:
    return np.tile(np.log(np.bincount(y) / len(y)), (len(x_test), 1))


def _logistic(x: np.ndarray, y: np.ndarray, x_test: np.ndarray, seed: int) -> np.ndarray:
    logits = LogisticRegression(max_iter=1000).fit(x, y).decision_function(x_test)
    if logits.ndim == 1:
        logits = np.column_stack([np.zeros_like(logits), logits])
    return torch.tensor(logits).log_softmax(1).numpy()  # predict_log_proba underflows


def _forest_votes(x: np.ndarray, y: np.ndarray, x_test: np.ndarray, seed: int) -> np.ndarray:
    """One more tree votes evenly: a class that no tree chose is rare, not impossible."""
    forests = _forests(RandomForestClassifier, x, y, seed)
    votes = sum(_TREES_AT_ONCE * forest.predict_proba(x_test) for forest in forests)
    return np.log((votes + 1 / (y.max() + 1)) / (TREES + 1))


def _mean(x: np.ndarray, c: np.ndarray, x_test: np.ndarray, seed: int) -> _Regression:
    left_out = (c - c.mean(0)) * len(c) / (len(c) - 1)
    return np.tile(c.mean(0), (len(x_test), 1)), left_out, np.ones(len(x_test))


def _ridge(x: np.ndarray, c: np.ndarray, x_test: np.ndarray, seed: int) -> _Regression:
    """The penalty is the one with the least leave-one-out error."""
    penalties = np.logspace(-4, 5, 10)
    # With a `scoring`, the stored results are the leave-one-out predictions.
    ridge = RidgeCV(penalties, scoring="neg_mean_squared_error", store_cv_results=True).fit(x, c)
    left_out = ridge.cv_results_[..., np.argmax(penalties == ridge.alpha_)].reshape(c.shape)
    return ridge.predict(x_test).reshape(len(x_test), -1), c - left_out, np.ones(len(x_test))


def _forest_mean(x: np.ndarray, c: np.ndarray, x_test: np.ndarray, seed: int) -> _Regression:
    """The density widens where the trees disagree, as far as the out-of-bag rows bear that out."""
    rows, both = len(x), np.concatenate([x, x_test]).astype(np.float32)
    counts, sums, squares = np.zeros(len(both)), np.zeros((len(both), c.shape[1])), 0.0
    for forest in _forests(RandomForestRegressor, x, c.squeeze(1) if c.shape[1] == 1 else c, seed):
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


def _forests(kind: Any, x: np.ndarray, y: np.ndarray, seed: int) -> Iterator[Any]:
    stream = np.random.RandomState(seed)
    for _ in range(TREES // _TREES_AT_ONCE):
        yield kind(_TREES_AT_ONCE, random_state=stream).fit(x, y)
