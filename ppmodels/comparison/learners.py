"""Fit scikit-learn's estimators to weighted rows, and test them on rows left out of the fit."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from sklearn import get_config
from sklearn.base import clone, is_classifier
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import has_fit_parameter

from ppmodels.comparison.splits import (
    Split,
    grouped_folds,
    stratified_folds,
    with_learnable_classes,
)

_ROUNDS = (25, 50, 100, 200, 400)  # of boosting
_PATIENCE = 10
_ENOUGH_HELD = 100  # rows, to choose the number of rounds by


@dataclass(frozen=True)
class Examples:
    """Rows to fit to. Classes are numbered from 0."""

    x: Any
    y: np.ndarray
    weights: np.ndarray | None = None
    groups: np.ndarray | None = None
    seed: int = 0

    def of_rows(self, rows: np.ndarray) -> "Examples":
        weights, groups = (None if v is None else v[rows] for v in (self.weights, self.groups))
        x = self.x[rows] if isinstance(self.x, np.ndarray) else self.x.iloc[rows]
        return replace(self, x=x, y=self.y[rows], weights=weights, groups=groups)

    def fit(self, model: Any) -> Any:
        """Fit the model itself, not a clone."""
        options = {} if self.weights is None else {weight_keyword(model): self.weights}
        model.fit(self.x, self.y, **options)
        return model

    def inner_folds(self, count: int) -> list[Split]:
        """They keep groups apart. With too few rows, the one split tests its training rows."""
        rows, classifies = np.arange(len(self.y)), self.y.dtype.kind != "f"
        strata = self.y if classifies else np.zeros_like(rows)
        if self.groups is not None and (groups := len(np.unique(self.groups))) > 1:
            splits = grouped_folds(strata, self.groups, min(count, groups), self.seed)
        elif (testable := (np.bincount(strata)[strata] > 1).sum()) > 1:
            splits = stratified_folds(strata, min(count, testable), self.seed)
        else:
            splits = []
        splits = with_learnable_classes(splits, strata) if classifies else splits
        is_enough = splits and min(len(split.training) for split in splits) > 1
        return splits if is_enough else [Split(rows, rows)]


def weight_keyword(model: Any) -> str:
    """The keyword by which its `fit` takes weights, or "" if there is none."""
    if isinstance(model, Pipeline) and not get_config()["enable_metadata_routing"]:
        name, last = model.steps[-1]
        return (inner := weight_keyword(last)) and f"{name}__{inner}"
    passes_on = isinstance(model, Pipeline) or hasattr(model, "refit")  # as a search does
    return "sample_weight" * (passes_on or has_fit_parameter(model, "sample_weight"))


def cross_fitted(model: Any, examples: Examples, x_test: Any) -> tuple[np.ndarray, np.ndarray]:
    """A regressor's predictions for the test rows, and for each training row when left out."""
    left_out = np.empty(examples.y.shape)
    for training, test in examples.inner_folds(5):
        found = examples.of_rows(training).fit(clone(model)).predict(examples.of_rows(test).x)
        left_out[test] = np.reshape(found, left_out[test].shape)
    return np.asarray(examples.fit(clone(model)).predict(x_test)), left_out


def boosted(model: Any, examples: Examples) -> tuple[Any, np.ndarray]:
    """Fit with the number of trees that does best on left-out rows; and those rows' predictions.

    scikit-learn's own early stopping would split groups, and fails on a rare class.
    """
    leaf = int(np.clip(len(examples.y) // 20, 2, 20))
    model = clone(model).set_params(
        early_stopping=False, min_samples_leaf=leaf, max_leaf_nodes=15, l2_regularization=1.0
    )
    model.set_params(random_state=examples.seed)
    splits = examples.inner_folds(3)
    if is_classifier(model) and len(splits[0].test) >= _ENOUGH_HELD:
        splits = splits[:1]  # only a regressor needs every row's residual, for its spread
    growing = [clone(model).set_params(warm_start=True) for _ in splits]
    held = examples.of_rows(tested := np.concatenate([split.test for split in splits]))
    for rounds in _ROUNDS:
        parts = [
            _stages(examples.of_rows(a).fit(each.set_params(max_iter=rounds)), examples.of_rows(b))
            for each, (a, b) in zip(growing, splits, strict=True)
        ]
        stages = np.concatenate(parts, axis=1)
        losses = -np.log(stages + 1e-300) if is_classifier(model) else np.square(stages - held.y)
        best = int(np.average(losses, 1, held.weights).argmin())
        if best < rounds - _PATIENCE:
            break
    return examples.fit(model.set_params(max_iter=best + 1)), stages[best, tested.argsort()]


def _stages(model: Any, held: Examples) -> np.ndarray:
    """(rounds, rows): the prediction, or the probability of the row's own class."""
    if not is_classifier(model):
        return np.array(list(model.staged_predict(held.x)))
    own = np.arange(len(held.y)), model.classes_.searchsorted(held.y)
    return np.array([q[own] for q in model.staged_predict_proba(held.x)])
