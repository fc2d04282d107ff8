"""What to fit to which rows, settled and checked before any time is spent."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from importlib import metadata
from numbers import Integral
from typing import Any

from ppmodels.comparison.baselines import BASELINES
from ppmodels.comparison.data import Data, read_data
from ppmodels.comparison.fits import Fitting, baseline_job, method_jobs, run_jobs
from ppmodels.comparison.names import describe, named_processes
from ppmodels.comparison.result import Comparison
from ppmodels.comparison.scores import Fold, Score, pool
from ppmodels.comparison.verdict import judge, note_doubtful_scores, with_restarts_judged
from ppmodels.estimators.base import check_arguments
from ppmodels.estimators.classifier import Classifier
from ppmodels.estimators.methods import method_of
from ppmodels.estimators.regressor import Regressor
from ppmodels.estimators.training import sampler_name
from ppmodels.inference.parallel.tasks import worker_count
from ppmodels.inference.samplers.base import Sampler
from ppmodels.process.contract import Process

DEFAULT_METHODS = ("map", "laplace", "committee")
_PACKAGES = ("ppmodels", "torch", "pyro-ppl", "numpy", "scikit-learn")


@dataclass(frozen=True, kw_only=True)
class Options:
    """The keyword arguments of `compare`, but for the test rows."""

    folds: int | None = None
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
    data: Data
    options: Options
    keeps_every_fit: bool = False

    @classmethod
    def of(
        cls, process: Any, X: Any, y: Any, test: tuple[Any, Any] | None = None, **settings: Any
    ) -> "Plan":
        processes, options = named_processes(process, X, y), Options(**settings)
        if test is not None and options.folds is not None:
            raise ValueError("Give either test data or a number of folds, not both.")
        if test is not None and not (isinstance(test, tuple | list) and len(test) == 2):
            raise ValueError("test must be a pair, (X_test, y_test).")
        methods = _methods(processes, options)
        data = read_data(
            list(processes.values()), X, y, test, options.folds, options.task, options.seed
        )
        plan = cls(processes, methods, data, options)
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
                arguments = self.methods[name], data.X, data.y, split, keep
                for job in method_jobs(self._estimator(process), *arguments):
                    yield name, job
            yield None, baseline_job(BASELINES[data.task], data.X, data.y, split, self.options.seed)

    def comparison(self, folds: Mapping[tuple[str | None, str], list[Fold]]) -> Comparison:
        """From the folds of each process's each method."""
        scores: dict[str, Score] = {}
        for process, methods in [*self.methods.items(), (None, BASELINES[self.data.task])]:
            own = {
                method: pool(method, process, folds[process, method], self.data.y, self.data.splits)
                for method in methods
            }
            if {"map", "committee"} <= own.keys():
                own["map"] = with_restarts_judged(own["map"], own["committee"])
            prefix = f"{process}: " if process is not None and len(self.processes) > 1 else ""
            scores |= {prefix + method: score for method, score in own.items()}
        if self.data.classes:
            for fitted in (fit for score in scores.values() for fit in score._estimators):
                fitted.classes_ = self.data._labels  # it was fitted to their numbers
        verdict = judge(scores)
        data = replace(self.data, notes=self.data.notes + note_doubtful_scores(scores, verdict))
        return Comparison(**vars(data), methods=scores, verdict=verdict, settings=self._settings())

    def _estimator(self, process: Process) -> Classifier | Regressor:
        options = self.options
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

    def _settings(self) -> dict[str, Any]:
        """All that the scores depend on."""
        methods = list(dict.fromkeys(method for own in self.methods.values() for method in own))
        settled = replace(self.options, folds=self.data.folds, task=self.data.task, methods=methods)
        settled = replace(settled, sampler=sampler_name(settled.sampler))
        processes = {name: describe(process) for name, process in self.processes.items()}
        return {
            "process": processes if len(processes) > 1 else next(iter(processes.values())),
            **{k: v for k, v in asdict(settled).items() if k not in ("n_jobs", "progress")},
            "versions": {package: _version(package) for package in _PACKAGES},
        }


def run_plans(plans: Sequence[Plan]) -> list[Comparison]:
    """The fits of all the plans share the workers, and one progress bar."""
    jobs = [(plan, process, job) for plan in plans for process, job in plan.jobs()]
    options = plans[0].options
    results = run_jobs([job for _, _, job in jobs], options.n_jobs, options.progress)
    folds: dict[Plan, dict[tuple[str | None, str], list[Fold]]] = {plan: {} for plan in plans}
    for (plan, process, _), result in zip(jobs, results, strict=True):
        for method, fold in result.items():
            folds[plan].setdefault((process, method), []).append(fold)
    return [plan.comparison(folds[plan]) for plan in plans]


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


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"
