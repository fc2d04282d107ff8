"""A scikit-learn classifier from any process."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.base import ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets
from torch import Tensor

from ppmodels.estimators.base import Estimator, log_mean_exp


class Classifier(ClassifierMixin, Estimator):
    """Classify by the mean of the members' probabilities q(c|x,θ).

    Args:
        process: How the data arise. None means `Network()`.
        method: "committee" (posterior draws), "map" (one network) or "ensemble" (networks trained
            from independent starts).
        objective: "conditional" fits q(c|x); "joint" fits Q(x, c), as a generative baseline.
        sampler: The committee's: "mclmc", or "nuts", which is slower and exact.
        num_chains, num_warmup, num_samples: None takes the method's default.
        backend: "auto", "native" or "torch".
        device: Where to fit. Predictions are made on the CPU, in float64.
        progress: Whether long fits show a progress bar.
        random_state: The same integer gives the same fit. None leaves global generators alone.

    Attributes:
        classes_: The labels, sorted.
        posterior_: The members' parameters, for standardised inputs, and the diagnostics.
        process_, sizes_: The process as fitted, and the sizes that its prior was given.
    """

    _task = "classify"

    def predict(self, X: Any) -> NDArray[Any]:
        """The label with the greatest mean probability, for each row; the smallest, in a tie."""
        best = self.predict_log_proba(X).argmax(1)
        return self.classes_[best]

    def predict_log_proba(self, X: Any) -> NDArray[np.float64]:
        """The log of `predict_proba`, finite even where that underflows to zero."""
        return self._summarise(self._inputs(X), log_mean_exp).numpy()

    def predict_proba(self, X: Any, return_std: bool = False) -> Any:
        """(rows, classes) mean probabilities and, if asked, their spread over the members."""
        if not return_std:
            return np.exp(self.predict_log_proba(X))

        def mean_and_spread(log_q: Tensor) -> Tensor:
            return torch.stack([log_mean_exp(log_q).exp(), log_q.exp().std(0, correction=0)], -1)

        mean, spread = self._summarise(self._inputs(X), mean_and_spread).unbind(-1)
        return mean.numpy(), spread.numpy()

    def votes(self, X: Any) -> NDArray[Any]:
        """(members, rows): the label that each member finds most probable."""
        best = self._summarise(self._inputs(X), lambda log_q: log_q.argmax(-1).T)
        return self.classes_[best.T.numpy()]

    def log_predictive(self, X: Any, y: Any) -> NDArray[np.float64]:
        """(rows,): the log probability given to each row's own label."""
        x = self._inputs(X)
        labels = self._checked_target(y, len(x)).tolist()
        index = {label: c for c, label in enumerate(self.classes_.tolist())}
        for label in labels:
            if label not in index:
                raise ValueError(
                    f"y has the label {label!r}, which was not seen in training. "
                    f"The classes are {list(index)}."
                )
        log_q = self._summarise(x, log_mean_exp).numpy()
        return log_q[np.arange(len(x)), [index[label] for label in labels]]

    def _fit_target(self, y: NDArray[Any]) -> Tensor:
        check_classification_targets(y)
        self.classes_, c = np.unique(y, return_inverse=True)
        if len(self.classes_) == 1:
            raise ValueError(
                f"y has only one class, {self.classes_.tolist()[0]!r}; at least two are needed."
            )
        return torch.tensor(c, dtype=torch.int64)
