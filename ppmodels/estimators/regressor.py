"""A scikit-learn regressor from any process."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.base import RegressorMixin
from sklearn.utils import Tags, check_array
from torch import Tensor

from ppmodels.estimators.base import Estimator, seed_of
from ppmodels.estimators.fits import log_mean_exp, summarise
from ppmodels.estimators.long_tables import chunks_of
from ppmodels.estimators.target import Target, stated_likelihood
from ppmodels.estimators.uncertainty import predictive_quantiles
from ppmodels.inference.options import check_count
from ppmodels.likelihoods.table import has_default_likelihood
from ppmodels.process.contract import with_settings
from ppmodels.processes.network import Network
from ppmodels.tables.targets import likelihood_for_counts


class Regressor(RegressorMixin, Estimator):
    """Predict a number by the equal mixture of the members' heads q(c|x,θ), in y's own units.

    The arguments are those of `Classifier`. If the process takes vector targets, y may be
    (rows, targets), and means and standard deviations then end in that axis.

    Unless the network is given a likelihood, y decides: plain counts get a negative binomial, and
    any other y a normal, which is kept from going below 0 if y never does.

    Attributes:
        posterior_: The members' parameters, for the data as the process sees them.
        evidence_, relevance_: Of a "laplace" fit: the evidence, and each column's relevance.
        process_, sizes_: The process as fitted, and the sizes that its prior was given.

    Example:
        fitted = pp.Regressor(pp.Network(8), random_state=0).fit(X, y)
        mean, std = fitted.predict(X_new, return_std=True)
    """

    _task = "regress"
    _target: Target

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        process = Network() if self.process is None else self.process
        tags.target_tags.multi_output = getattr(process, "vector_targets", callable(process))
        return tags

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """(rows,) predictive means and, if asked, standard deviations, which include the noise.

        Example:
            mean, std = regressor.predict(X_new, return_std=True)
        """
        x = self._rows(X)
        mean, std = self._summarise_predictive(x, self._target.mean_and_std).unbind(-1)
        return (mean.numpy(), std.numpy()) if return_std else mean.numpy()

    def predict_quantiles(self, X: Any, levels: Any) -> NDArray[np.float64]:
        """(rows, levels) quantiles of the predictive distribution, which includes the noise.

        Vector targets give (rows, targets, levels). A single level has no axis of its own.

        Example:
            lower, upper = regressor.predict_quantiles(X_new, [0.05, 0.95]).T
        """
        shares = np.asarray(levels, dtype=float)
        if shares.ndim > 1 or not shares.size or not ((shares > 0) & (shares < 1)).all():
            raise ValueError(f"levels must lie between 0 and 1, as [0.05, 0.95] do, not {levels}.")
        found = predictive_quantiles(self, X, shares.ravel().tolist())
        return np.moveaxis(found, 0, -1) if shares.ndim else found[0]

    def sample_y(
        self, X: Any, n_samples: int = 1, random_state: int | np.random.RandomState | None = None
    ) -> NDArray[np.float64]:
        """(rows, n_samples) draws from the predictive distribution; or (rows, targets, n_samples).

        Each draw comes from one member, so a sum over the rows has the right spread too.

        Example:
            totals = regressor.sample_y(X_new, 1000, random_state=0).sum(0)
        """
        check_count("n_samples", n_samples, 1)
        x = self._rows(X)
        chunks = self._result.draw_chunks(x, n_samples, seed_of(random_state))
        return summarise(chunks, lambda c: self._target.restore(c).movedim(0, -1), len(x)).numpy()

    def votes(self, X: Any) -> NDArray[np.float64]:
        """(members, rows): each member's mean.

        Example:
            disagreement = regressor.votes(X_new).std(0)
        """

        def means(outputs: Tensor) -> Tensor:
            means, _, origin, unit = self._target.moments(outputs)
            return self._target.bend(origin + unit * means).movedim(0, 1)

        return self._summarise(self._rows(X), means).movedim(0, 1).numpy()

    def log_predictive(self, X: Any, y: Any) -> NDArray[np.float64]:
        """(rows,): the log of the predictive density at each row's own y; for counts, probability.

        Example:
            log_loss = -regressor.log_predictive(X_test, y_test).mean()
        """
        x = self._rows(X)
        values = _numbers(self._checked_target(y, len(x)))
        if values[0].numel() != (targets := self.sizes_.targets or 1):
            raise ValueError(
                f"y has {values[0].numel()} columns, but in training it had {targets}."
            )
        c, log_slope = self._target.for_scoring(values, self.process_)
        chunks = chunks_of(self._result.log_density_chunks, x, c)
        return (summarise(chunks, log_mean_exp, len(x)) + log_slope).numpy()

    def _fit_target(self, y: NDArray[Any], weights: NDArray[np.float64] | None) -> Tensor:
        values = _numbers(y)
        if has_default_likelihood(self.process_) and (
            name := likelihood_for_counts(values, weights)
        ):
            self.process_ = with_settings(self.process_, likelihood=name)
        self._target = Target.learn(self.process_, values, weights)
        return self._target.for_training(values)

    def _on_link(self, c: Tensor) -> Tensor:
        return stated_likelihood(self.process_).on_link(c.reshape(len(c), -1))


def _numbers(y: NDArray[Any]) -> Tensor:
    dtype = np.float32 if y.dtype == np.float32 else np.float64
    return torch.tensor(check_array(y, dtype=dtype, order="C", ensure_2d=False, input_name="y"))
