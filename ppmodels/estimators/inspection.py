"""What the packages above may ask of a fitted estimator, beyond what its users can."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppmodels.estimators.base import Estimator
from ppmodels.estimators.classifier import Classifier
from ppmodels.estimators.fits import MapFit
from ppmodels.estimators.long_tables import chunks_of
from ppmodels.estimators.members import member_log_density_chunks


def encoding_of(fitted: Estimator) -> Any:
    """What it learnt of the form of X: an `Encoding`."""
    return fitted._encoding


def change_encoding(fitted: Estimator, encoding: Any) -> None:
    """To one that gives the same x from other spellings of X."""
    fitted._encoding = encoding


def map_search_of(fitted: Estimator) -> MapFit | None:
    """The result with its restarts, if it is the best of several."""
    return fitted._result if isinstance(fitted._result, MapFit) else None


def predicts_counts(fitted: Estimator, X: Any) -> bool:
    """Whether a regressor's `log_predictive` is a log probability. X is any rows that it takes."""
    head: Any = fitted._result.first_head(fitted._rows(X)[:1])
    return bool(head.support.is_discrete)


def summarise_votes(fitted: Classifier, X: Any, summary: Callable[[Tensor], Tensor]) -> Any:
    """Reduce the members' (members, rows, classes) log probabilities, a few rows at a time."""

    def of_weighted(log_q: Tensor) -> Tensor:
        return summary(fitted._weighted(log_q).log_softmax(-1))

    return fitted._summarise(fitted._rows(X), of_weighted).numpy()


def member_log_densities(
    fitted: Estimator, samples: Mapping[str, Tensor], X: Any, y: np.ndarray
) -> Iterator[Tensor]:
    """(members, rows) of log q(y|x,θ) in y's units, a few rows at a time. Classes are numbers."""
    x, c, log_slope, done = fitted._rows(X), torch.tensor(y), torch.zeros(len(y)), 0
    if fitted._target is not None:
        c, log_slope = fitted._target.for_scoring(c, fitted.process_)
    densities = partial(member_log_density_chunks, fitted.process_, fitted.sizes_, samples)
    for chunk in chunks_of(densities, x, c):
        yield chunk + log_slope[done : (done := done + chunk.shape[1])]
