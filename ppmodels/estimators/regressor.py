"""A scikit-learn regressor from any process."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.base import RegressorMixin
from sklearn.utils import Tags, check_array
from torch import Tensor

from ppmodels.estimators.base import Estimator
from ppmodels.estimators.fits import log_mean_exp, summarise
from ppmodels.estimators.scaling import Scaling
from ppmodels.processes.network import Network


class Regressor(RegressorMixin, Estimator):
    """Predict a number by the equal mixture of the members' heads q(c|x,θ), in y's own units.

    The arguments are those of `Classifier`. If the process takes vector targets, y may be
    (rows, targets), and means and standard deviations then end in that axis.

    Attributes:
        posterior_: The members' parameters, for the data as the process sees them.
        evidence_, relevance_: Of a "laplace" fit: the evidence, and each column's relevance.
        process_, sizes_: The process as fitted, and the sizes that its prior was given.

    Example:
        >>> fitted = pp.Regressor(pp.Network(8), random_state=0).fit(X, y)
        >>> mean, std = fitted.predict(X_new, return_std=True)
    """

    _task = "regress"
    _target_scaling: Scaling

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        process = Network() if self.process is None else self.process
        tags.target_tags.multi_output = getattr(process, "vector_targets", callable(process))
        return tags

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """The predictive mean and, if asked, its standard deviation, which includes the noise."""
        mean, std = self._summarise_predictive(self._inputs(X), _mixture_moments).unbind(-1)
        prediction = self._target_scaling.restore(mean).numpy()
        if return_std:
            return prediction, (self._target_scaling.scale * std).numpy()
        return prediction

    def votes(self, X: Any) -> NDArray[np.float64]:
        """(members, rows): each member's mean."""
        means = self._summarise(self._inputs(X), lambda outputs: outputs[..., 0].movedim(0, 1))
        return self._target_scaling.restore(means.movedim(0, 1)).numpy()

    def log_predictive(self, X: Any, y: Any) -> NDArray[np.float64]:
        """(rows,): the log of the predictive density at each row's own y."""
        x = self._inputs(X)
        values = _numbers(self._checked_target(y, len(x)))
        if values[0].numel() != (targets := self.sizes_.targets or 1):
            raise ValueError(
                f"y has {values[0].numel()} columns, but in training it had {targets}."
            )
        c = self._target_scaling.standardise(values)
        chunks = self._result.log_density_chunks(x, c)
        log_jacobian = self._target_scaling.scale.log().sum()
        return (summarise(chunks, log_mean_exp, len(x)) - log_jacobian).numpy()

    def _fit_target(self, y: NDArray[Any]) -> Tensor:
        values = _numbers(y)
        if not self.process_.standardise_target:
            self._target_scaling = Scaling.none(values[0].numel())
            return values.double()
        scaling = self._target_scaling = Scaling.of(values.reshape(len(y), -1))
        # Exact zeros would drive the noise scale to zero. A constant's scale is its rounding
        # error, so unit noise stands for a constant that is known to within that error.
        noise = torch.tensor(np.random.default_rng(0).standard_normal(y.shape))
        return torch.where(scaling.constant, noise, scaling.standardise(values))


def _numbers(y: NDArray[Any]) -> Tensor:
    dtype = np.float32 if y.dtype == np.float32 else np.float64
    return torch.tensor(check_array(y, dtype=dtype, order="C", ensure_2d=False, input_name="y"))


def _mixture_moments(outputs: Tensor) -> Tensor:
    """The law of total variance: the members' mean variance, plus the variance of their means."""
    means, stds = outputs.unbind(-1)
    variance = stds.square().mean(0) + means.var(0, correction=0)
    return torch.stack([means.mean(0), variance.sqrt()], dim=-1)
