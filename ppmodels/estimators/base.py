"""What Classifier and Regressor share: their settings, fitting, and the handling of inputs."""

import copy
import math
import os
from collections.abc import Callable, Iterator
from dataclasses import fields, replace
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

from ppmodels import limits
from ppmodels.estimators import storing
from ppmodels.estimators.encoding import encode, learn_encoding
from ppmodels.estimators.fits import Fit, summarise
from ppmodels.estimators.long_tables import (
    LazyRows,
    Rows,
    blocks,
    chunks_of,
    gathered,
    in_blocks,
    is_long,
)
from ppmodels.estimators.members import member_as_module, member_chunks, member_thetas
from ppmodels.estimators.methods import method_of
from ppmodels.estimators.posterior import EstimatorPosterior, Units
from ppmodels.estimators.relevance import shares_by_column
from ppmodels.estimators.scaling import Scaling
from ppmodels.estimators.stand_ins import as_many_as_they_count
from ppmodels.estimators.target import Target
from ppmodels.estimators.training import Settings, Training, check_size, order_with_copies
from ppmodels.inference.errors import BadRow, advise
from ppmodels.inference.networks.laplace import Evidence
from ppmodels.inference.parallel.threads import single_threaded
from ppmodels.inference.results.posterior import Posterior
from ppmodels.inference.samplers.base import Sampler
from ppmodels.likelihoods.closed_form import ClosedForm
from ppmodels.process.contract import Process, check_task, in_float64
from ppmodels.process.fitted import Fitted
from ppmodels.process.incomplete import UNLABELLED
from ppmodels.process.plain import ProcessOrModel, as_process
from ppmodels.process.sizes import Sizes
from ppmodels.processes.module import Module
from ppmodels.processes.network import Network
from ppmodels.tables.targets import checked_target, without_unlabelled
from ppmodels.tables.weights import weighted_rows


class Estimator(BaseEstimator):
    """Fits a process, and predicts from the stored draws."""

    _task: ClassVar[str]
    _target: Target | None = None
    _log_class_weights: Tensor | None = None
    _lookalikes: Tensor | None = None
    _result: Fit

    def __init__(
        self,
        process: ProcessOrModel | None = None,
        method: str = "committee",
        *,
        objective: str = "conditional",
        sampler: str | Sampler = "mclmc",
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
        tags.input_tags.allow_nan = prepare is Process.prepare  # imputed, or summed out
        return tags

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        twin.__dict__ = dict(vars(self))
        return twin

    def __getstate__(self) -> dict[str, Any]:
        state, fitted = dict(super().__getstate__()), getattr(self, "process_", None)
        if isinstance(self.process, Module) and isinstance(fitted, Module):
            state["process"] = self.process._without_leftovers(fitted)  # they may be training rows
        return state

    def set_params(self, **params: Any) -> Self:
        """Set parameters. Those of the default process, such as `process__hidden`, count too."""
        nested = any(name.startswith("process__") for name in params)
        if nested and params.get("process", self.process) is None:
            params["process"] = Network()
        return super().set_params(**params)

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit to the rows of X. If that fails or is interrupted, the estimator is as it was.

        Args:
            X: A table, a list of sequences or, for a `Module`, an array of any shape (rows, ...).
                It may be memory-mapped. The joint objective sums out a table's missing values;
                the conditional one imputes them.
            y: Each row's target. Under the joint objective, NaN or None marks an unlabelled row.
            sample_weight: How many times each row counts: 3 is the row three times, and 0 is no
                row. Weights need not be whole.

        Returns:
            The estimator itself.

        Example:
            classifier = pp.Classifier().fit(X, y, sample_weight=times_seen)
        """
        shape = getattr(X, "shape", ())  # checked before y or the weights are read
        if getattr(self.process, "takes_arrays", False) and shape:
            limits.check_array(shape[0], math.prod(shape[1:]))
        elif len(shape) == 2:
            limits.check_table(*shape)
        fitted = copy.copy(self)
        fitted.__dict__.pop("_result", None)
        with single_threaded():
            fitted._fit(*weighted_rows(X, y, sample_weight))
        self.__dict__ = fitted.__dict__
        return self

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the fitted estimator to one file, which `load` reads. It holds no training rows.

        Example:
            fitted.save("model.safetensors")
        """
        storing.save(self, path)

    def to_module(self, member: int = 0) -> torch.nn.Module:
        """One member of a fit to a `Module`, or its only network, as a copy of that module.

        It is in evaluation mode, and takes X as it is. Members are numbered as in the predictions.

        Example:
            net = pp.Classifier(pp.Module(net), "map").fit(X, y).to_module()
        """
        check_is_fitted(self)
        samples = {name: values.flatten(0, 1) for name, values in self.posterior_.samples.items()}
        return member_as_module(self.process_, self.sizes_, samples, member)

    @property
    def posterior_(self) -> Posterior:
        """The members' parameters, for the data as the process sees them, and the diagnostics.

        Assign a longer or a thinner one to predict with that:

            fitted.posterior_ = fitted.posterior_.extended(64)
        """
        check_is_fitted(self)
        return self._result.posterior

    @posterior_.setter
    def posterior_(self, posterior: Posterior) -> None:
        def shapes(of: Posterior) -> dict[str, torch.Size]:
            return {name: values.shape[2:] for name, values in of.samples.items()}

        if not isinstance(posterior, Posterior) or shapes(posterior) != shapes(self.posterior_):
            raise ValueError(
                "posterior_ must be a Posterior with the sites of this fit, such as "
                "posterior_.extended(n) or posterior_.thinned(step)."
            )
        self._result = replace(self._result, posterior=posterior)

    @property
    def input_names_(self) -> list[str]:
        """A name for each input that the process sees, such as "age" or "deck=C"."""
        check_is_fitted(self)
        return self._encoding.input_names

    @property
    def evidence_(self) -> Evidence:
        """The log evidence, log Occam factor and well-determined weights of a Laplace fit."""
        check_is_fitted(self)
        if self._result.evidence is None:
            raise AttributeError("evidence_ needs a fit with method='laplace'.")
        return self._result.evidence

    @property
    def relevance_(self) -> "pd.Series[float]":
        """Each column's share of the prediction's slope, at the MAP network of a Laplace fit."""
        check_is_fitted(self)
        if self._result.relevance is None:
            raise AttributeError(
                "relevance_ needs a fit with method='laplace', and inputs that are not symbols."
            )
        return shares_by_column(self._result.relevance, self._encoding.input_columns)

    @property
    def model_(self) -> Any:
        """The family's own results, in the units and labels of the data, if it has any."""
        check_is_fitted(self)
        view = self.process_.describe_fit(self._fitted())
        if view is None:
            raise AttributeError(f"{type(self.process_).__name__} has no model_; see posterior_.")
        return view

    def _fit(self, X: Any, y: Any, weights: NDArray[np.float64] | None) -> None:
        self.process_, self._settings = check_arguments(self)
        c = self._learn_target(y, weights)
        is_joint = self._settings.objective == "joint"
        target = self._on_link(c) if c.is_floating_point() else c
        self._encoding = learn_encoding(self.process_, X, weights, target, keep_missing=is_joint)
        x = self._for_training(encode(self, X, reset=True))
        if len(x) != len(c):
            raise ValueError(f"X has {len(x)} rows, but y has {len(c)}.")
        self.sizes_: Sizes = replace(
            self._encoding.sizes,
            classes=None if c.is_floating_point() else int(c.max()) + 1,
            targets=c.shape[1] if c.ndim == 2 else None,
        )
        scaling = self._target_scaling
        process = self.process_.for_inputs(x, self.sizes_)
        self.process_ = process.for_target(scaling.mean, scaling.scale)
        training, places = self._training(self.process_.features(x), c, weights)
        self._lookalikes = storing.lookalikes(self.process_, x)
        outline = as_many_as_they_count(*training.rows)
        self.process_ = self.process_.for_data(*outline, self.sizes_, scaling.scale)
        check_size(self.process_, self.sizes_, len(x))
        self.process_.check_inputs(x, self.sizes_)
        training = replace(training, process=self.process_)
        self._keep(method_of(self.process_, self.method).fit(training), places)
        last = {name: values[:1, -1:] for name, values in self.posterior_.samples.items()}
        thetas = member_thetas(self.process_, self.sizes_, last)
        with in_float64():
            self.process_.check_inputs(x, self.sizes_, {k: v[0] for k, v in thetas.items()})

    def _for_training(self, x: Rows) -> Tensor:
        """The one copy that is made of a long table. Standardised inputs need only float32."""
        if isinstance(x, Tensor):
            if x.dtype != torch.float16:  # the only type that native code cannot read
                return x
            return gathered((x[rows].float() for rows in blocks(len(x), x[0].numel())), len(x))
        dtype = torch.float32 if self.process_.standardise_inputs else torch.float64
        return gathered((block.to(dtype) for (block,) in in_blocks(x)), len(x))

    def _learn_target(self, y: Any, weights: NDArray[np.float64] | None) -> Tensor:
        """c, which under the joint objective may have unlabelled rows."""
        y, has_label = without_unlabelled(y) if self._settings.objective == "joint" else (y, None)
        y = self._checked_target(y, None)
        if has_label is None:
            return self._fit_target(y, weights)
        known = self._fit_target(y, None if weights is None else weights[has_label])
        unknown = math.nan if known.is_floating_point() else UNLABELLED
        c = known.new_full((len(has_label), *known.shape[1:]), unknown)
        c[torch.from_numpy(has_label)] = known
        return c

    def _training(
        self, x: Tensor, c: Tensor, weights: NDArray[np.float64] | None
    ) -> tuple[Training, Tensor | None]:
        """With each row's place in it, if the order is no longer the user's."""
        log_unit = 0.0 if self._target is None else self._target.log_unit(c, weights)
        counts = None if weights is None else torch.from_numpy(weights)
        training = Training(self.process_, self.sizes_, x, c, log_unit, self._settings, counts)
        if is_long(x) or (order := order_with_copies(x, c)) is None:
            return training, None
        return training.on_rows(order), order.argsort()

    def _keep(self, result: Fit, places: Tensor | None) -> None:
        # A copy, since a later fit must not change what this one's X means.
        units = Units(self.process_, copy.copy(self)._inputs, self._target, places)
        self._result = replace(result, posterior=EstimatorPosterior.of(result.posterior, units))
        advise(result.posterior.diagnostics.get("advice", []))

    def _fit_target(self, y: NDArray[Any], weights: NDArray[np.float64] | None) -> Tensor:
        """Learn how y becomes c, and return c."""
        raise NotImplementedError

    def _on_link(self, c: Tensor) -> Tensor:
        """For a numeric c, about what a network's outputs should be. NaN for unlabelled rows."""
        raise NotImplementedError

    @property
    def _target_scaling(self) -> Scaling:
        return Scaling.none(1) if self._target is None else self._target.scaling

    def _checked_target(self, y: Any, rows: int | None) -> NDArray[Any]:
        takes_vectors = self._task == "regress" and self.process_.vector_targets
        taker = f"{type(self).__name__} with {type(self.process_).__name__}"
        return checked_target(y, rows, taker, vectors=takes_vectors)

    def _rows(self, X: Any) -> Rows:
        """What the head takes, checked. That of a long table is made a block at a time."""
        check_is_fitted(self)
        x, process = encode(self, X, reset=False), self.process_
        if type(process).check_inputs is not Process.check_inputs:
            for (block,) in in_blocks(x):
                process.check_inputs(block, self.sizes_)

        def features(rows: slice) -> Tensor:
            try:
                found = process.features(x[rows])
            except BadRow as error:
                raise BadRow(error.wording, range(len(x))[rows][error.row]) from None
            return found.double() if found.is_floating_point() else found

        if isinstance(x, Tensor) and not (process.takes_arrays and is_long(x)):
            return features(slice(None))
        return LazyRows(features, len(x), self.sizes_.inputs)

    def _inputs(self, X: Any) -> Tensor:
        """The same, all at once."""
        return self._rows(X)[:]

    def _fitted(self) -> Fitted:
        thetas = member_thetas(self.process_, self.sizes_, self.posterior_.samples)

        def over_members(function: Callable[..., Tensor], *rows: Tensor) -> Tensor:
            return torch.cat(list(member_chunks(function, thetas, *rows)), dim=1)

        inputs = self._encoding.scaling or Scaling.none(self.sizes_.inputs)
        target, widening = self._target_scaling, self._encoding.conditioning.widening
        return Fitted(
            sizes=self.sizes_,
            thetas=thetas,
            encode=copy.copy(self)._inputs,  # a later fit must not change this one's meaning
            over_members=over_members,
            classes=getattr(self, "classes_", None),
            alphabet=self._encoding.alphabet,
            input_mean=inputs.mean,
            input_scale=inputs.scale.masked_fill(inputs.constant, math.inf),
            input_mixing=widening.matrix() if widening else None,
            target_mean=target.mean,
            target_scale=target.scale,
            log_class_weights=self._log_class_weights,
        )

    def _summarise(self, x: Rows, summary: Callable[[Tensor], Tensor]) -> Tensor:
        """Reduce the members' outputs chunk by chunk. `summary` puts rows on its first axis."""
        return summarise(chunks_of(self._result.member_chunks, x), summary, len(x))

    def _summarise_predictive(self, x: Rows, summary: Callable[[Tensor], Tensor]) -> Tensor:
        """The same for outputs whose equal mixture is the prediction: Laplace's closed form."""
        return summarise(chunks_of(self._result.predictive_chunks, x), summary, len(x))

    def _components(self, x: Rows) -> tuple[ClosedForm | None, Iterator[Tensor]]:
        components = self._result.components
        if isinstance(x, Tensor):
            return components(x)
        return components(x[:1])[0], chunks_of(lambda block: components(block)[1], x)


def check_arguments(estimator: Estimator) -> tuple[Process, Settings]:
    """Refuse whatever is wrong with the arguments, before any data are read."""
    given, names = estimator.process, (field.name for field in fields(Settings))
    arguments = {name: getattr(estimator, name) for name in names if name != "seed"}
    process = Network() if given is None else clone(as_process(given))
    check_task(process, estimator._task)
    method, objective = method_of(process, estimator.method), estimator.objective
    if objective in Process.objectives and objective not in method.objectives:
        raise ValueError(f"method={estimator.method!r} needs objective={method.objectives[0]!r}.")
    if objective not in process.objectives:
        raise ValueError(
            f"{type(process).__name__} has no objective {objective!r}: "
            f"choose from {process.objectives}."
        )
    settings = Settings(**arguments, seed=seed_of(estimator.random_state))
    settings.check()
    return process.for_objective(objective), settings


def refined(fitted: Any, method: str, X: Any, y: Any, sample_weight: Any = None) -> Any:
    """The fit by `method`, made from a fit to the same rows by the method that it builds on."""
    twin = copy.copy(fitted).set_params(method=method)
    check_arguments(twin)
    twin._settings = replace(fitted._settings, method=method)
    with single_threaded():
        X, y, weights = weighted_rows(X, y, sample_weight)
        x = twin.process_.features(twin._for_training(encode(twin, X, reset=False)))
        training, places = twin._training(x, twin._learn_target(y, weights), weights)
        twin._keep(method_of(twin.process_, method).refine(fitted._result, training), places)
    return twin


def seed_of(random_state: int | np.random.RandomState | None) -> int:
    if random_state is None:
        return int(np.random.default_rng().integers(2**31))  # not from NumPy's global stream
    generator = check_random_state(random_state)
    return int(random_state if isinstance(random_state, Integral) else generator.randint(2**31))
