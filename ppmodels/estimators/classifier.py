"""A scikit-learn classifier from any process."""

import copy
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from sklearn.base import ClassifierMixin
from sklearn.exceptions import DataConversionWarning
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from ppmodels.estimators.base import Estimator
from ppmodels.estimators.fits import log_mean_exp
from ppmodels.estimators.members import member_class_priors
from ppmodels.inference.errors import warn
from ppmodels.tables.targets import class_numbers, note_similar_classes


class Classifier(ClassifierMixin, Estimator):
    """Classify by the mean of the members' probabilities q(c|x,θ).

    Args:
        process: How the data arise: a `Process`, or a Pyro `model(x, y=None)`. None
            means `Network()`.
        method: "committee" (posterior draws), "map" (one network), "laplace" (that network with
            moderated outputs), "ensemble" (networks trained from independent starts),
            "early_stopping" or "variational".
        objective: "conditional" fits q(c|x); "joint" fits Q(x, c), as a generative baseline.
        sampler: The committee's: "mclmc"; "nuts", which is slower and exact; or your own `Sampler`.
        num_chains, num_warmup, num_samples: None takes the method's default. For "variational"
            the last two are its steps and the draws from its Gaussian.
        validation_fraction: The share of rows that "early_stopping" holds out.
        autoguide: The "variational" Gaussian's covariance: "diagonal", "low_rank" or "full".
        batch_size: Rows in a minibatch. None takes minibatches where they pay; len(X) never does.
        backend: "auto", "native" or "torch".
        device: Where to fit. Predictions are made on the CPU, in float64.
        n_jobs: How many processes share the work, as in joblib.
        progress: Whether long fits show a progress bar.
        random_state: The same integer gives the same fit. None leaves global generators alone.

    Attributes:
        classes_: The labels, sorted.
        posterior_: The members' parameters, for the data as the process sees them.
        evidence_, relevance_: Of a "laplace" fit: the evidence, and each column's relevance.
        process_, sizes_: The process as fitted, and the sizes that its prior was given.

    Example:
        fitted = pp.Classifier(pp.Network(8), random_state=0).fit(X, y)
        probability, spread = fitted.predict_proba(X_new, return_std=True)
    """

    _task = "classify"

    def predict(self, X: Any) -> NDArray[Any]:
        """(rows,): the label with the greatest mean probability; the smallest, in a tie.

        Example:
            labels = classifier.predict(X_new)
        """
        best = self.predict_log_proba(X).argmax(1)
        return self.classes_[best]

    def predict_log_proba(self, X: Any) -> NDArray[np.float64]:
        """(rows, classes): the log of `predict_proba`, finite even where that underflows to zero.

        Example:
            log_odds = np.diff(classifier.predict_log_proba(X_new))
        """
        return self._summarise_predictive(self._rows(X), self._log_mean).numpy()

    def predict_proba(self, X: Any, return_std: bool = False) -> Any:
        """(rows, classes) mean probabilities and, if asked, their spread over the members.

        Example:
            probability, spread = classifier.predict_proba(X_new, return_std=True)
        """
        if not return_std:
            return np.exp(self.predict_log_proba(X))

        def mean_and_spread(log_q: Tensor) -> Tensor:
            shares, log_q = self._reweighted(log_q)
            mean = (shares * (q := log_q.exp())).sum(0)
            variance = q.sub_(mean).square_().mul_(shares).sum(0)
            return torch.stack([mean, variance.sqrt()], -1)

        x = self._rows(X)
        mean, spread = self._summarise(x, mean_and_spread).unbind(-1)
        if self._result.has_closed_form:
            mean = torch.from_numpy(np.exp(self._summarise_predictive(x, self._log_mean).numpy()))
        return mean.numpy(), spread.numpy()

    def votes(self, X: Any, soft: bool = False) -> NDArray[Any]:
        """(members, rows): each member's label. If `soft`, its probabilities on a last axis.

        Example:
            agreement = (classifier.votes(X_new) == classifier.predict(X_new)).mean(0)
        """
        if soft:
            x = self._rows(X)
            q = self._summarise(x, lambda log_q: self._weighted(log_q).softmax(-1).movedim(0, 1))
            return q.movedim(0, 1).numpy()
        best = self._summarise(self._rows(X), lambda log_q: self._weighted(log_q).argmax(-1).T)
        return self.classes_[best.T.numpy()]

    def log_predictive(self, X: Any, y: Any) -> NDArray[np.float64]:
        """(rows,): the log probability given to each row's own label.

        Example:
            log_loss = -classifier.log_predictive(X_test, y_test).mean()
        """
        x = self._rows(X)
        c = class_numbers(self._checked_target(y, len(x)), self.classes_)
        log_q = self._summarise_predictive(x, self._log_mean).numpy()
        return log_q[np.arange(len(x)), c]

    def with_class_prior(self, prior: Any) -> Self:
        """A copy that predicts for other class frequencies, without training again.

        q(c|x) is multiplied by the new prior over the one in training, and renormalised. `prior`
        maps each label to a positive weight, or lists weights in the order of `classes_`, or is
        "uniform".

        Example:
            screening = classifier.with_class_prior({"healthy": 0.99, "ill": 0.01})
        """
        check_is_fitted(self)
        log_prior = _class_weights(prior, self.classes_.tolist()).log()
        if self._settings.objective == "joint":
            # A generative fit's Q(c) may be fixed, and so need not follow the frequencies.
            samples = self.posterior_.samples
            trained = member_class_priors(self.process_, self.sizes_, samples).mean(0)
        else:
            trained = self._class_frequencies
        swapped = copy.copy(self)
        swapped._log_class_weights = log_prior.log_softmax(0) - trained.log()
        return swapped

    def _weighted(self, log_q: Tensor) -> Tensor:
        return log_q if self._log_class_weights is None else log_q + self._log_class_weights

    def _reweighted(self, log_q: Tensor) -> tuple[Tensor, Tensor]:
        """Each member's share in the prediction, and its log probabilities under a new prior."""
        if self._log_class_weights is None:
            return log_q.new_tensor(1 / len(log_q)), log_q
        totals = self._weighted(log_q).logsumexp(-1, keepdim=True)
        return totals.softmax(0), self._weighted(log_q) - totals

    def _log_mean(self, log_q: Tensor) -> Tensor:
        return self._weighted(log_mean_exp(log_q)).log_softmax(-1)

    def _fit_target(self, y: NDArray[Any], weights: NDArray[np.float64] | None) -> Tensor:
        check_classification_targets(y)
        self.classes_, c = np.unique(y, return_inverse=True)
        for note in note_similar_classes(self.classes_):
            warn(note, DataConversionWarning)
        if len(self.classes_) == 1:
            raise ValueError(
                f"y has only one class, {self.classes_.tolist()[0]!r}; at least two are needed."
            )
        counts = np.bincount(c, weights)
        self._class_frequencies = torch.tensor(counts / counts.sum())
        self._log_class_weights = None
        return torch.tensor(c, dtype=torch.int64)


def _class_weights(prior: Any, labels: list[Any]) -> Tensor:
    if isinstance(prior, str):
        if prior != "uniform":
            raise ValueError(f"The only named prior is 'uniform', not {prior!r}.")
        prior = np.ones(len(labels))
    if isinstance(prior, Mapping | pd.Series):
        prior = dict(prior.items())
        if set(prior) != set(labels):
            raise ValueError(
                f"The prior has the labels {list(prior)}, but the classes are {labels}."
            )
        prior = [prior[label] for label in labels]
    weights = np.array(prior, dtype=float)
    if weights.shape != (len(labels),) or not (np.isfinite(weights) & (weights > 0)).all():
        raise ValueError(f"The prior must give a positive weight to each of {labels}, not {prior}.")
    return torch.tensor(weights)
