"""Rank processes by their evidence, which needs no held-out rows."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from html import escape
from typing import Any

import pandas as pd
from scipy.special import softmax

from ppmodels.comparison.names import named_processes
from ppmodels.estimators.base import check_arguments
from ppmodels.estimators.classifier import Classifier
from ppmodels.estimators.regressor import Regressor
from ppmodels.inference.options import check_choice, check_count
from ppmodels.inference.parallel.progress import progress_bar
from ppmodels.inference.parallel.tasks import run_tasks
from ppmodels.process.contract import Process
from ppmodels.process.plain import ProcessOrModel
from ppmodels.tables.targets import choose_task, target_frame

_ESTIMATORS: dict[str, type[Classifier | Regressor]] = {
    "classify": Classifier,
    "regress": Regressor,
}
_COLUMNS = ["log_evidence", "log_likelihood", "log_occam_factor", "weights", "well_determined"]


@dataclass(frozen=True, repr=False, eq=False)
class Ranking:
    """Laplace fits of several processes to the same rows. `rank_by_evidence` makes one.

    Attributes:
        estimators: Each fitted estimator by its label, in the order given.
    """

    estimators: dict[str, Classifier | Regressor]
    _assumption: str = ""

    @property
    def best(self) -> Classifier | Regressor:
        """The fitted estimator with the greatest evidence; the first, in a tie."""
        return max(self.estimators.values(), key=lambda fitted: fitted.evidence_.log_evidence)

    def to_frame(self) -> pd.DataFrame:
        """A row for each process, in the order given. `probability` is under equal priors."""
        fits = list(self.estimators.values())
        labels = pd.Index(list(self.estimators), name="process")
        frame = pd.DataFrame([asdict(fitted.evidence_) for fitted in fits], labels)[_COLUMNS]
        ranks = frame["log_evidence"].rank(method="first", ascending=False)
        frame.insert(0, "rank", ranks.astype(int))
        return frame.assign(
            probability=softmax(frame["log_evidence"].to_numpy()),
            converged=[fitted.posterior_.diagnostics["converged"] for fitted in fits],
        )

    def __repr__(self) -> str:
        table = self.to_frame().sort_values("rank").to_string(float_format="{:.2f}".format)
        return f"{table}\n\n{self._assumption}".rstrip()

    def _repr_html_(self) -> str:
        table = self.to_frame().sort_values("rank").to_html(float_format="{:.2f}".format)
        note = f"<p>{escape(self._assumption)}</p>"
        return f'<div class="tex2jax_ignore mathjax_ignore">{table}{note}</div>'


def rank_by_evidence(
    processes: Sequence[ProcessOrModel] | Mapping[Any, ProcessOrModel],
    X: Any,
    y: Any,
    *,
    task: str | None = None,
    seed: int = 0,
    num_chains: int | None = None,
    backend: str = "auto",
    n_jobs: int | None = None,
    progress: bool = True,
) -> Ranking:
    """Fit each process with method="laplace", and rank them by the evidence for y given X.

    The evidence is that of one mode: those that differ only by swapped or negated hidden units are
    not counted. Differences of a nat or two are within the error of the approximation.

    Args:
        processes: Such as `[Network(h) for h in (1, 2, 4, 8)]`, or a dict from labels to them.
        task: "classify" or "regress". None decides from y, as `compare` does, and says so.
        num_chains: The restarts of each fit.
        n_jobs: How many fits run at once, as in joblib.

    Returns:
        A `Ranking`, which prints as a table. Its `best` is a fitted estimator.

    Example:
        >>> pp.rank_by_evidence([pp.Network(2), pp.Network(8)], X, y).best.predict(X_new)
    """
    named = _labelled(processes, X, y)
    check_count("seed", seed, 0)
    assumption = ""
    if task is None:
        targets = target_frame(y, len(y), "training", vectors=True)
        task, assumption = choose_task(targets, named.values())
    check_choice("task", task, _ESTIMATORS)
    kind = _ESTIMATORS[task]
    options: dict[str, Any] = {"num_chains": num_chains, "backend": backend, "random_state": seed}
    estimators = [kind(process, "laplace", progress=False, **options) for process in named.values()]
    for estimator in estimators:  # before any of the long fits
        check_arguments(estimator)
    with progress_bar("evidence", len(named), progress) as bar:
        tasks = [partial(estimator.fit, X, y) for estimator in estimators]
        fits = run_tasks(tasks, n_jobs, on_done=lambda index: bar.update())
    return Ranking(dict(zip(named, fits, strict=True)), assumption)


def _labelled(processes: Any, X: Any, y: Any) -> dict[str, Process]:
    if isinstance(processes, Process | str) or callable(processes):
        raise ValueError("processes must be a list or a dict, such as [Network(2), Network(8)].")
    given = processes if isinstance(processes, Mapping) else list(processes)
    if not given:
        raise ValueError("processes is empty: there is nothing to rank.")
    return named_processes(given, X, y)
