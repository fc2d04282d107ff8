"""The objective of every fit (Luttrell, "Error measures in adaptive networks", 1990).

    E = −E_{x,c} log q(c|x)          G = −E_x KL(P(c|x) ‖ q(c|x)) = H(c|x) − E ≤ 0

E needs only pairs (x, c). G needs the true posterior P(c|x), as a simulation has.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.distributions import Categorical, Distribution, kl_divergence

from ppmodels.estimators.classifier import Classifier
from ppmodels.estimators.regressor import Regressor
from ppmodels.frames import as_pandas
from ppmodels.inference.options import check_count
from ppmodels.process.contract import in_float64


class Estimate(NamedTuple):
    """A mean over rows, in nats."""

    value: float
    standard_error: float

    def __repr__(self) -> str:
        return f"{self.value:.4g} ± {self.standard_error:.2g}"


def cross_entropy(q: Any, X: Any, y: Any) -> Estimate:
    """E: the mean of −log q(y|x) over the rows.

    Args:
        q: A fitted estimator, or a distribution over c with one entry for each row of X.

    Returns:
        An estimate with a `value` and a `standard_error`, in nats a row.

    Example:
        pp.cross_entropy(classifier, X_test, y_test).value
    """
    return mean_of(-_log_q(q, X, y))


def relative_entropy(q: Any, X: Any, truth: Any, *, draws: int = 16, seed: int = 0) -> Estimate:
    """G: the mean of −KL(truth ‖ q) over the rows. It is 0 at best.

    Args:
        q: As for `cross_entropy`.
        truth: P(c|x) at each row of X: a distribution, such as a simulation's `posterior`, or
            (rows, classes) probabilities. Classes are in the order of `q.classes_`, except that
            a data frame's columns are matched by label.
        draws: How many c to draw for each row, where the divergence has no closed form.

    Returns:
        An estimate with a `value` and a `standard_error`, in nats a row.

    Example:
        data = pp.Linear().simulate(200, pp.Sizes(inputs=2))
        regressor = pp.Regressor(pp.Linear(), "map").fit(data.X[:100], data.y[:100])
        pp.relative_entropy(regressor, data.X, data.posterior).value
    """
    check_count("draws", draws, 1)
    if isinstance(truth, Categorical) or not isinstance(truth, Distribution):
        return mean_of(-_class_divergences(_probabilities(truth, q, _rows(X)), q, X))
    _check_batch(truth, _rows(X), "truth")
    if isinstance(q, Categorical | Classifier):
        raise ValueError(f"q predicts classes, but the truth is a {type(truth).__name__}.")
    if isinstance(q, Distribution):
        _check_batch(q, _rows(X), "q")
        if q.event_shape != truth.event_shape:
            shapes = f"{tuple(q.event_shape)}, but the truth's is {tuple(truth.event_shape)}"
            raise ValueError(f"q's event shape is {shapes}.")
        try:
            return mean_of(-kl_divergence(truth, q))
        except NotImplementedError:
            pass
    with in_float64(seed):
        causes = [truth.sample() for _ in range(draws)]
        log_truths = torch.stack([truth.log_prob(c) for c in causes])
    log_qs = torch.stack([_log_q(q, X, c.numpy()) for c in causes])
    return mean_of((log_qs - log_truths).mean(0))


def _log_q(q: Any, X: Any, y: Any) -> Tensor:
    if not isinstance(q, Distribution):
        return torch.from_numpy(_estimator(q).log_predictive(X, y))
    _check_batch(q, _rows(X), "q")
    c = y if isinstance(y, Tensor) else torch.tensor(np.asarray(as_pandas(y)))
    if c.shape != (shape := (*q.batch_shape, *q.event_shape)):
        raise ValueError(f"y has shape {tuple(c.shape)}, but q needs {shape}.")
    if isinstance(q, Categorical) and not q.support.check(c).all():
        raise ValueError(f"y must hold class numbers, from 0 to {q.param_shape[-1] - 1}.")
    with in_float64():
        return q.log_prob(c)


def _class_divergences(p: Tensor, q: Any, X: Any) -> Tensor:
    if isinstance(q, Categorical):
        _check_batch(q, len(p), "q")
        log_q = q.logits.double().log_softmax(-1)
    elif isinstance(q, Distribution) or not isinstance(_estimator(q), Classifier):
        raise ValueError(f"The truth is over classes, but q is a {type(q).__name__}.")
    else:
        log_q = torch.from_numpy(q.predict_log_proba(X))
    if log_q.shape != p.shape:
        raise ValueError(f"The truth has {p.shape[1]} classes, but q has {log_q.shape[1]}.")
    return torch.where(p > 0, p * (p.log() - log_q), 0).sum(-1)


def _probabilities(truth: Any, q: Any, rows: int) -> Tensor:
    truth = as_pandas(truth)
    if isinstance(truth, pd.DataFrame) and hasattr(q, "classes_"):
        if set(truth.columns) != set(labels := q.classes_.tolist()):
            raise ValueError(f"The truth has the columns {list(truth)}, but q has {labels}.")
        truth = truth.loc[:, pd.Index(labels, dtype=object)]
    if isinstance(truth, Categorical):
        truth = truth.probs
    p = truth.double() if isinstance(truth, Tensor) else torch.tensor(np.array(truth, dtype=float))
    if p.ndim != 2 or len(p) != rows:
        raise ValueError(f"The truth must have shape ({rows}, classes), not {tuple(p.shape)}.")
    if not ((p >= 0).all() and ((p.sum(-1) - 1).abs() < 1e-4).all()):
        raise ValueError("Each row of the truth must hold probabilities that sum to one.")
    return p / p.sum(-1, keepdim=True)


def _estimator(q: Any) -> Classifier | Regressor:
    if not isinstance(q, Classifier | Regressor):
        raise TypeError(
            f"q must be a Classifier, a Regressor or a distribution, not {type(q).__name__}."
        )
    return q


def _rows(X: Any) -> int:
    if len(X) < 2:
        raise ValueError("A standard error needs at least two rows.")
    return len(X)


def _check_batch(distribution: Distribution, rows: int, name: str) -> None:
    if tuple(distribution.batch_shape) != (rows,):
        raise ValueError(
            f"{name} must have batch shape ({rows},), one entry for each row of X, not "
            f"{tuple(distribution.batch_shape)}."
        )


def mean_of(values: Tensor) -> Estimate:
    values = values.detach().double()
    if values.isnan().any():
        raise ValueError(f"The score of row {int(values.isnan().nonzero()[0])} is NaN.")
    if values.isinf().any():  # q rules out something that happens
        return Estimate(float(values.mean()), math.inf)
    return Estimate(float(values.mean()), float(values.std() / math.sqrt(_rows(values))))
