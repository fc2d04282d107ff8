"""What Classifier and Regressor share: their settings, fitting, and the handling of inputs."""

import copy
import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from numbers import Integral
from typing import Any, ClassVar, Self

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, clone
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from ppmodels.estimators.encoding import encode, learn_encoding
from ppmodels.estimators.members import member_chunks, member_output_chunks, member_thetas
from ppmodels.estimators.methods import fit_posterior
from ppmodels.estimators.scaling import Scaling
from ppmodels.estimators.targets import checked_target
from ppmodels.fitted import Fitted
from ppmodels.process import Process, in_float64
from ppmodels.processes.network import Network
from ppmodels.settings import Settings
from ppmodels.sizes import Sizes


class Estimator(BaseEstimator):
    """Fits a process to standardised data, and predicts from the stored draws."""

    _task: ClassVar[str]
    _target_scaling: Scaling | None = None
    _log_class_weights: Tensor | None = None

    def __init__(
        self,
        process: Process | None = None,
        method: str = "committee",
        *,
        objective: str = "conditional",
        sampler: str = "mclmc",
        num_chains: int | None = None,
        num_warmup: int | None = None,
        num_samples: int | None = None,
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
        self.backend = backend
        self.device = device
        self.n_jobs = n_jobs
        self.progress = progress
        self.random_state = random_state

    def set_params(self, **params: Any) -> Self:
        """Set parameters. Those of the default process, such as `process__hidden`, count too."""
        nested = any(name.startswith("process__") for name in params)
        if nested and params.get("process", self.process) is None:
            params["process"] = Network()
        return super().set_params(**params)

    def fit(self, X: Any, y: Any) -> Self:
        """Fit to the rows of X. If that fails or is interrupted, the estimator is as it was."""
        fitted = copy.copy(self)
        fitted._fit(X, y)
        self.__dict__ = fitted.__dict__
        return self

    @property
    def model_(self) -> Any:
        """The family's own results, in the units and labels of the data, if it has any."""
        check_is_fitted(self)
        view = self.process_._view(self._fitted())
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
        self.process_._check_inputs(x, self.sizes_)
        self._settings = Settings(
            method=self.method,
            objective=self.objective,
            sampler=self.sampler,
            num_chains=self.num_chains,
            num_warmup=self.num_warmup,
            num_samples=self.num_samples,
            backend=self.backend,
            device=self.device,
            n_jobs=self.n_jobs,
            progress=self.progress,
            seed=_seed(self.random_state),
        )
        self.posterior_ = fit_posterior(self.process_, x, c, self.sizes_, self._settings)
        last = {name: values[:1, -1:] for name, values in self.posterior_.samples.items()}
        thetas = member_thetas(self.process_, self.sizes_, last)
        with in_float64():
            self.process_._check_fit(x, {name: values[0] for name, values in thetas.items()})

    def _fit_target(self, y: NDArray[Any]) -> Tensor:
        """Learn how y becomes c, and return c."""
        raise NotImplementedError

    def _checked_process(self) -> Process:
        if self.process is not None and not isinstance(self.process, Process):
            raise TypeError(f"process must be a Process, such as Network(), not {self.process!r}.")
        process = Network() if self.process is None else clone(self.process)
        process._check_task(self._task)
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
        return process._for_objective(self.objective)

    def _checked_target(self, y: Any, rows: int) -> NDArray[Any]:
        takes_vectors = self._task == "regress" and self.process_.vector_targets
        return checked_target(self, y, rows, takes_vectors)

    def _inputs(self, X: Any) -> Tensor:
        check_is_fitted(self)
        x = encode(self, X, reset=False)
        self.process_._check_inputs(x, self.sizes_)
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
        chunks = member_output_chunks(self.process_, self.sizes_, self.posterior_.samples, x)
        return summarise(chunks, summary, len(x))


def summarise(chunks: Iterable[Tensor], summary: Callable[[Tensor], Tensor], rows: int) -> Tensor:
    """Join the summaries of (members, rows, ...) chunks, and refuse a chunk that holds a NaN."""
    joined, start = torch.empty(0), 0
    for chunk in chunks:
        if chunk.isnan().any():
            row = start + int(chunk.isnan().nonzero()[:, 1].min())
            raise ValueError(
                f"The prediction for row {row} is NaN. Is that row far outside the training data, "
                "or outside what the process allows?"
            )
        part = summary(chunk)
        if start == 0:
            # One buffer: small results kept between large temporaries would fragment the heap.
            joined = part.new_empty(rows, *part.shape[1:])
        joined[start : start + len(part)] = part
        start += len(part)
    return joined


def log_mean_exp(values: Tensor) -> Tensor:
    """The log of the members' mean, from their logs."""
    return values.logsumexp(0) - math.log(len(values))


def _seed(random_state: int | np.random.RandomState | None) -> int:
    if random_state is None:
        return int(np.random.default_rng().integers(2**31))  # not from NumPy's global stream
    generator = check_random_state(random_state)
    return int(random_state if isinstance(random_state, Integral) else generator.randint(2**31))
