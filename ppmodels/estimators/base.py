"""What Classifier and Regressor share: their settings, fitting, and the handling of inputs."""

import copy
import math
import os
from collections.abc import Callable
from dataclasses import replace
from numbers import Integral
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, clone
from sklearn.utils import Tags, check_random_state
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from ppmodels.estimators.draws import Draws, summarise
from ppmodels.estimators.encoding import encode, learn_encoding
from ppmodels.estimators.members import member_chunks, member_thetas
from ppmodels.estimators.methods import fit_posterior
from ppmodels.estimators.moderated import Moderated, moderate
from ppmodels.estimators.relevance import shares_by_column, squared_slopes
from ppmodels.estimators.scaling import Scaling
from ppmodels.estimators.settings import Settings
from ppmodels.estimators.size import check_size
from ppmodels.inference.networks.laplace import Evidence, Gaussian
from ppmodels.inference.parallel.threads import single_threaded
from ppmodels.process.contract import Process, Theta, check_task, in_float64
from ppmodels.process.fitted import Fitted
from ppmodels.process.plain import ProcessOrModel, as_process
from ppmodels.process.sizes import Sizes
from ppmodels.processes.network import Network
from ppmodels.tables.targets import checked_target


class Estimator(BaseEstimator):
    """Fits a process, and predicts from the stored draws."""

    _task: ClassVar[str]
    _target_scaling: Scaling | None = None
    _log_class_weights: Tensor | None = None
    _gaussian: Gaussian | None = None
    _evidence: Evidence | None = None
    _relevance: Tensor | None = None
    _restarts: tuple[Theta, Tensor] | None = None
    _mode: Theta | None = None

    def __init__(
        self,
        process: ProcessOrModel | None = None,
        method: str = "committee",
        *,
        objective: str = "conditional",
        sampler: str = "mclmc",
        num_chains: int | None = None,
        num_warmup: int | None = None,
        num_samples: int | None = None,
        validation_fraction: float = 0.2,
        autoguide: str = "diagonal",
        batch_size: int | None = None,
        backend: str = "auto",
        device: str = "cpu",
        n_jobs: int | None = None,
        progress: bool = True,
        random_state: int | np.random.RandomState | None = None,
    ) -> None:
        self.process = process
        self.method = method
        self.objective = objective
        self.sampler = sampler
        self.num_chains = num_chains
        self.num_warmup = num_warmup
        self.num_samples = num_samples
        self.validation_fraction = validation_fraction
        self.autoguide = autoguide
        self.batch_size = batch_size
        self.backend = backend
        self.device = device
        self.n_jobs = n_jobs
        self.progress = progress
        self.random_state = random_state

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        prepare = getattr(type(self.process), "prepare", Process.prepare)
        tags.input_tags.allow_nan = prepare is Process.prepare  # such tables are imputed
        return tags

    def set_params(self, **params: Any) -> Self:
        """Set parameters. Those of the default process, such as `process__hidden`, count too."""
        nested = any(name.startswith("process__") for name in params)
        if nested and params.get("process", self.process) is None:
            params["process"] = Network()
        return super().set_params(**params)

    def fit(self, X: Any, y: Any) -> Self:
        """Fit to the rows of X. If that fails or is interrupted, the estimator is as it was."""
        fitted = copy.copy(self)
        with single_threaded():
            fitted._fit(X, y)
        self.__dict__ = fitted.__dict__
        return self

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the fitted estimator to one file, which `load` reads."""
        from ppmodels.saving import save  # it imports the subclasses

        save(self, path)

    @property
    def input_names_(self) -> list[str]:
        """A name for each input that the process sees, such as "age" or "deck=C"."""
        check_is_fitted(self)
        return self._encoding.input_names

    @property
    def evidence_(self) -> Evidence:
        """The log evidence, log Occam factor and well-determined weights of a Laplace fit."""
        check_is_fitted(self)
        if self._evidence is None:
            raise AttributeError("evidence_ needs a fit with method='laplace'.")
        return self._evidence

    @property
    def relevance_(self) -> "pd.Series[float]":
        """Each column's share of the prediction's slope, once the evidence has set every scale."""
        check_is_fitted(self)
        if self._relevance is None:
            raise AttributeError(
                "relevance_ needs a fit with method='laplace', and inputs that are not symbols."
            )
        return shares_by_column(self._relevance, self._encoding.input_columns)

    @property
    def model_(self) -> Any:
        """The family's own results, in the units and labels of the data, if it has any."""
        check_is_fitted(self)
        view = self.process_.describe_fit(self._fitted())
        if view is None:
            raise AttributeError(f"{type(self.process_).__name__} has no model_; see posterior_.")
        return view

    def _fit(self, X: Any, y: Any) -> None:
        self.process_ = self._checked_process()
        self._encoding = learn_encoding(self.process_, X)
        x = encode(self, X, reset=True)
        c = self._fit_target(self._checked_target(y, len(x)))
        self.sizes_: Sizes = replace(
            self._encoding.sizes,
            classes=None if c.is_floating_point() else int(c.max()) + 1,
            targets=c.shape[1] if c.ndim == 2 else None,
        )
        target = self._target_scaling or Scaling.none(1)
        self.process_ = self.process_.for_data(x, c, self.sizes_, target.scale)
        check_size(self.process_, self.sizes_, len(x))
        self.process_.check_inputs(x, self.sizes_)
        self._settings = Settings(
            method=self.method,
            objective=self.objective,
            sampler=self.sampler,
            num_chains=self.num_chains,
            num_warmup=self.num_warmup,
            num_samples=self.num_samples,
            validation_fraction=self.validation_fraction,
            autoguide=self.autoguide,
            batch_size=self.batch_size,
            backend=self.backend,
            device=self.device,
            n_jobs=self.n_jobs,
            progress=self.progress,
            seed=_seed(self.random_state),
        )
        fit = fit_posterior(self.process_, x, c, self.sizes_, self._settings)
        self.posterior_, self._restarts, self._mode = fit.posterior, fit.restarts, fit.mode
        self._gaussian = self._evidence = self._relevance = None
        if self.method == "laplace" and fit.freed is not None:
            self._moderate(x, c)
            self._relevance = squared_slopes(self.process_, self.sizes_, fit.freed, x, c)
        last = {name: values[:1, -1:] for name, values in self.posterior_.samples.items()}
        thetas = member_thetas(self.process_, self.sizes_, last)
        with in_float64():
            self.process_.check_inputs(x, self.sizes_, {k: v[0] for k, v in thetas.items()})

    def _moderate(self, x: Tensor, c: Tensor) -> None:
        """Turn a MAP fit into a Laplace fit."""
        assert self._mode is not None
        scaling = self._target_scaling
        log_unit = 0.0 if scaling is None else float(scaling.scale.log().sum())
        self.posterior_, self._gaussian, self._evidence = moderate(
            self.process_, self.sizes_, self.posterior_, self._mode, x, c, log_unit
        )

    def _moderated(self, X: Any, y: Any) -> Self:
        """From a MAP fit and its training data, the Laplace fit, though without `relevance_`."""
        twin = copy.copy(self)
        twin.method, twin._settings = "laplace", replace(self._settings, method="laplace")
        twin._checked_process()
        with single_threaded():
            x = twin._inputs(X)
            twin._moderate(x, twin._fit_target(twin._checked_target(y, len(x))))
        return twin

    def _fit_target(self, y: NDArray[Any]) -> Tensor:
        """Learn how y becomes c, and return c."""
        raise NotImplementedError

    def _checked_process(self) -> Process:
        process = Network() if self.process is None else clone(as_process(self.process))
        check_task(process, self._task)
        if self.method not in process.methods:
            raise ValueError(
                f"{type(process).__name__} has no method {self.method!r}: "
                f"choose from {process.methods}."
            )
        if self.objective not in process.objectives:
            raise ValueError(
                f"{type(process).__name__} has no objective {self.objective!r}: "
                f"choose from {process.objectives}."
            )
        if (self.method, self.objective) == ("laplace", "joint"):
            raise ValueError(
                "method='laplace' linearises the head q(c|x), so it needs objective='conditional'."
            )
        return process.for_objective(self.objective)

    def _checked_target(self, y: Any, rows: int) -> NDArray[Any]:
        takes_vectors = self._task == "regress" and self.process_.vector_targets
        taker = f"{type(self).__name__} with {type(self.process_).__name__}"
        return checked_target(y, rows, taker, vectors=takes_vectors)

    def _inputs(self, X: Any) -> Tensor:
        check_is_fitted(self)
        x = encode(self, X, reset=False)
        self.process_.check_inputs(x, self.sizes_)
        return x

    def _fitted(self) -> Fitted:
        thetas = member_thetas(self.process_, self.sizes_, self.posterior_.samples)

        def over_members(function: Callable[..., Tensor], *rows: Tensor) -> Tensor:
            return torch.cat(list(member_chunks(function, thetas, *rows)), dim=1)

        inputs = self._encoding.scaling or Scaling.none(self.sizes_.inputs)
        target = self._target_scaling or Scaling.none(1)
        return Fitted(
            sizes=self.sizes_,
            thetas=thetas,
            encode=copy.copy(self)._inputs,  # a later fit must not change this one's meaning
            over_members=over_members,
            classes=getattr(self, "classes_", None),
            alphabet=self._encoding.alphabet,
            input_mean=inputs.mean,
            input_scale=inputs.scale.masked_fill(inputs.constant, math.inf),
            target_mean=target.mean,
            target_scale=target.scale,
            log_class_weights=self._log_class_weights,
        )

    def _summarise(self, x: Tensor, summary: Callable[[Tensor], Tensor]) -> Tensor:
        """Reduce the members' outputs chunk by chunk. `summary` puts rows on its first axis."""
        return summarise(self._draws().member_chunks(x), summary, len(x))

    def _summarise_predictive(self, x: Tensor, summary: Callable[[Tensor], Tensor]) -> Tensor:
        """The same for outputs whose equal mixture is the prediction: Laplace's closed form."""
        return summarise(self._draws().predictive_chunks(x), summary, len(x))

    def _draws(self) -> Draws:
        fit = self.process_, self.sizes_, self.posterior_.samples
        return Draws(*fit) if self._gaussian is None else Moderated(*fit, self._gaussian)


def _seed(random_state: int | np.random.RandomState | None) -> int:
    if random_state is None:
        return int(np.random.default_rng().integers(2**31))  # not from NumPy's global stream
    generator = check_random_state(random_state)
    return int(random_state if isinstance(random_state, Integral) else generator.randint(2**31))
