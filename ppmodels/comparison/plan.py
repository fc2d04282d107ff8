"""What to fit to which rows, settled and checked before any time is spent."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from importlib import metadata
from numbers import Integral
from typing import Any

from ppmodels.comparison.baselines import all_baselines
from ppmodels.comparison.data import Data, read_data
from ppmodels.comparison.fits import (
    Fitting,
    baseline_job,
    may_be_counts,
    method_jobs,
    run_jobs,
    targets_for,
)
from ppmodels.comparison.learners import Examples
from ppmodels.comparison.names import describe, named_processes
from ppmodels.comparison.result import Comparison
from ppmodels.comparison.scores import Fold, Score, pool
from ppmodels.comparison.splits import Split
from ppmodels.comparison.verdict import (
    judge,
    note_doubtful_scores,
    note_wild_row,
    with_restarts_judged,
)
from ppmodels.estimators.base import check_arguments
from ppmodels.estimators.classifier import Classifier
from ppmodels.estimators.methods import method_of
from ppmodels.estimators.regressor import Regressor
from ppmodels.estimators.training import sampler_name
from ppmodels.inference.parallel.tasks import worker_count
from ppmodels.inference.samplers.base import Sampler
from ppmodels.likelihoods.table import has_default_likelihood
from ppmodels.process.contract import Process, with_settings
from ppmodels.processes.module import Module
from ppmodels.tables.targets import likelihood_for_counts

DEFAULT_METHODS = ("map", "laplace", "committee")
_PACKAGES = ("ppmodels", "torch", "pyro-ppl", "numpy", "scikit-learn")
_Folds = dict[tuple[str | None, str], list[Fold]]  # by process and method


@dataclass(frozen=True, kw_only=True)
class Options:
    """The keyword arguments of `compare`, but for the test rows."""

    folds: Any = None
    groups: Any = None
    time: Any = None
    sample_weight: Any = None
    baselines: Mapping[str, Any] | None = None
    task: str | None = None
    methods: Sequence[str] | None = None
    objective: str = "conditional"
    seed: int = 0
    sampler: str | Sampler = "mclmc"
    num_chains: int | None = None
    num_warmup: int | None = None
    num_samples: int | None = None
    backend: str = "auto"
    n_jobs: int | None = None
    progress: bool = True

    def __post_init__(self) -> None:
        if self.task not in (None, "classify", "regress"):
            raise ValueError(f"The task must be 'classify' or 'regress', not {self.task!r}.")
        if not isinstance(self.seed, Integral) or not 0 <= int(self.seed) < 2**32:
            raise ValueError(
                f"The seed must be a whole number from 0 to 2**32 - 1, not {self.seed!r}."
            )
        worker_count(self.n_jobs)


@dataclass(frozen=True, eq=False)
class Plan:
    processes: dict[str, Process]
    methods: dict[str, list[str]]  # of each process
    baselines: dict[str, Any]
    data: Data
    options: Options
    keeps_every_fit: bool = False

    @classmethod
    def of(
        cls, process: Any, X: Any, y: Any, test: tuple[Any, Any] | None = None, **settings: Any
    ) -> "Plan":
        options = Options(**settings)
        named = [
            n for n in (options.groups, options.time, options.sample_weight) if isinstance(n, str)
        ]
        processes = named_processes(process, X, y, named)
        if test is not None and options.folds is not None:
            raise ValueError("Give either test data or folds, not both.")
        if options.time is not None and not (
            test is None and isinstance(options.folds, Integral | None)
        ):
            raise ValueError("time sets the folds, so give it without test data or a splitter.")
        if test is not None and not (isinstance(test, tuple | list) and len(test) == 2):
            raise ValueError("test must be a pair, (X_test, y_test).")
        methods = _methods(processes, options)
        data = read_data(
            list(processes.values()),
            X,
            y,
            test,
            folds=options.folds,
            groups=options.groups,
            time=options.time,
            sample_weight=options.sample_weight,
            task=options.task,
            seed=options.seed,
        )
        weighted = data.sample_weight is not None
        baselines = all_baselines(options.baselines, data.task, weighted=weighted)
        plan = cls(processes, methods, baselines, data, options)
        for name, each in processes.items():
            for method in methods[name]:
                check_arguments(plan._estimator(each).set_params(method=method))
        return plan

    def jobs(self) -> Iterator[tuple[str | None, Fitting]]:
        """Each job with its process, split by split, so that the first tells the time of all."""
        data = self.data
        for index, split in enumerate(data.splits):
            keep = self.keeps_every_fit or index == 0
            for name, process in self.processes.items():
                arguments = self.methods[name], data.X, data.y, split, keep, data.sample_weight
                for job in method_jobs(self._estimator(process), *arguments):
                    yield name, job
            if not may_be_counts(data.y):
                yield None, self._baseline_job(split, counts=False)

    def later_jobs(self, folds: _Folds) -> Iterator[tuple[None, Fitting]]:
        """The baselines, if they had to wait for the fits to show whether y is taken as counts."""
        for split in self.data.splits if may_be_counts(self.data.y) else ():
            yield None, self._baseline_job(split, counts=_has_masses(folds))

    def comparison(self, folds: _Folds) -> Comparison:
        """From the folds of each process's each method."""
        scores: dict[str, Score] = {}
        data, pairing = self.data, self.data._pairing()
        rows = data.y, data.splits, data.sample_weight, pairing
        if _has_masses(folds):
            folds = {key: [fold.as_mass() for fold in own] for key, own in folds.items()}
            note = "The target was taken as counts, so every log loss is that of a probability."
            data = replace(data, notes=[*data.notes, note])
        pooled = {key: pool(key[1], key[0], own, *rows) for key, own in folds.items()}
        baselines = {name: pooled[None, name] for name in self.baselines}
        for process, methods in self.methods.items():
            own = {method: pooled[process, method] for method in methods}
            if {"map", "committee"} <= own.keys():
                own["map"] = with_restarts_judged(own["map"], own["committee"], baselines)
            prefix = f"{process}: " if len(self.processes) > 1 else ""
            scores |= {prefix + method: score for method, score in own.items()}
        if data._labels is not None:
            for score in scores.values():
                for fitted, split in zip(score._estimators, data.splits, strict=False):
                    # It was fitted to their numbers.
                    fitted.classes_ = data._labels[targets_for(split, data.y)[1]]
        scores |= baselines
        verdict = judge(scores)
        notes = data.notes + note_doubtful_scores(scores, verdict) + note_wild_row(scores)
        data = replace(data, notes=notes)
        return Comparison(**vars(data), methods=scores, verdict=verdict, settings=self._settings())

    def _baseline_job(self, split: Split, *, counts: bool) -> Fitting:
        data = self.data
        groups = data.groups if data._is_grouped else None
        rows = Examples(data.X, data.y, data.sample_weight, groups, self.options.seed)
        return baseline_job(self.baselines, rows, split, counts, data._tokens)

    def _estimator(self, process: Process) -> Classifier | Regressor:
        options, data = self.options, self.data
        # It is settled once, since the rows of a fold could each tell otherwise.
        is_open = data.task == "regress" and has_default_likelihood(process)
        if is_open and may_be_counts(data.y) and (name := self._for_counts(slice(data.rows))):
            process = with_settings(process, likelihood=name)
        elif is_open and self._would_mistake_for_counts:
            process = with_settings(process, likelihood="normal")
        if isinstance(process, Module) and (data._is_grouped or data._times is not None):
            process = with_settings(process, tempering=False)  # its own folds know of neither
        return (Classifier if self.data.task == "classify" else Regressor)(
            process,
            objective=options.objective,
            sampler=options.sampler,
            num_chains=options.num_chains,
            num_warmup=options.num_warmup,
            num_samples=options.num_samples,
            backend=options.backend,
            random_state=options.seed,
        )

    @cached_property
    def _would_mistake_for_counts(self) -> bool:
        """Whether some fold trains on counts alone, though other rows are not counts."""
        splits = self.data.splits
        return not may_be_counts(self.data.y) and any(self._for_counts(rows) for rows, _ in splits)

    def _for_counts(self, rows: Any) -> str | None:
        weights = self.data.sample_weight
        return likelihood_for_counts(self.data.y[rows], None if weights is None else weights[rows])

    def _settings(self) -> dict[str, Any]:
        """All that the scores depend on."""
        methods = list(dict.fromkeys(method for own in self.methods.values() for method in own))
        settled = replace(
            self.options, folds=self._folds_setting(), task=self.data.task, methods=methods
        )
        settled = replace(settled, sampler=sampler_name(settled.sampler))
        processes = {name: describe(process) for name, process in self.processes.items()}
        return {
            "process": processes if len(processes) > 1 else next(iter(processes.values())),
            **{
                k: _setting(k, v)
                for k, v in vars(settled).items()
                if k not in ("n_jobs", "progress")
            },
            "versions": {package: _version(package) for package in _PACKAGES},
        }

    def _folds_setting(self) -> Any:
        given = self.options.folds
        return self.data.folds if given is None and self.options.time is None else given


def run_plans(plans: Sequence[Plan]) -> list[Comparison]:
    """The fits of all the plans share the workers, and one progress bar."""
    options = plans[0].options
    folds: dict[Plan, _Folds] = {plan: {} for plan in plans}

    def run(jobs: Sequence[tuple[Plan, str | None, Fitting]]) -> None:
        results = run_jobs([job for _, _, job in jobs], options.n_jobs, options.progress)
        for (plan, process, _), result in zip(jobs, results, strict=True):
            for method, fold in result.items():
                folds[plan].setdefault((process, method), []).append(fold)

    run([(plan, *job) for plan in plans for job in plan.jobs()])
    if later := [(plan, *job) for plan in plans for job in plan.later_jobs(folds[plan])]:
        run(later)
    return [plan.comparison(folds[plan]) for plan in plans]


def _has_masses(folds: _Folds) -> bool:
    return any(fold.is_mass for own in folds.values() for fold in own)


def _methods(processes: Mapping[str, Process], options: Options) -> dict[str, list[str]]:
    """Each process gets those of the methods that it declares."""
    asked = [options.methods] if isinstance(options.methods, str) else options.methods
    declared = list(dict.fromkeys(m for process in processes.values() for m in process.methods))
    for method in asked or ():
        if method not in declared:
            raise ValueError(
                f"There is no method {method!r} for {' or '.join(processes)}: choose from "
                f"{declared}. The baselines are always run."
            )
    wanted = list(dict.fromkeys(DEFAULT_METHODS if asked is None else asked))
    methods = {}
    for name, process in processes.items():
        methods[name] = [method for method in wanted if method in process.methods]
        if asked is None and options.objective in process.objectives:
            suits = {
                m: options.objective in method_of(process, m).objectives for m in methods[name]
            }
            methods[name] = [method for method in suits if suits[method]]
        if not methods[name]:
            raise ValueError(f"methods must name one of {list(process.methods)}, for {name}.")
    return methods


def _setting(name: str, value: Any) -> Any:
    """As a plain value. Those for each row are not repeated."""
    if isinstance(value, str | Integral | None) or name == "methods":
        return value
    if isinstance(value, Mapping) and name == "baselines":
        return {str(key): describe(model) for key, model in value.items()}
    return describe(value) if name == "folds" and hasattr(value, "split") else "as given"


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"
