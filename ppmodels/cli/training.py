"""What `compare` and `fit` both do first: read the table, choose the task, and say so."""

import sys
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import typer

from ppmodels.cli.families import Model, choose_models, make_processes
from ppmodels.tables.files.data import describe
from ppmodels.tables.files.reading import Reading
from ppmodels.tables.files.rows import Data


class Problem(NamedTuple):
    processes: dict[str, Any]
    task: str
    settings: dict[str, Any]  # that `compare` and the estimators both take
    notes: list[str]


@dataclass(frozen=True)
class Training:
    path: Path
    reading: Reading
    models: list[Model]
    changes: list[str]
    seed: int
    jobs: int | None
    scheduler: str | None

    def __post_init__(self) -> None:
        if self.jobs is not None and self.scheduler is not None:
            raise ValueError("Give either --jobs or --scheduler, not both.")
        if self.jobs == 0:
            raise ValueError("--jobs takes a number of processes, or -1 for one a core.")
        if not 0 <= self.seed < 2**32:
            raise ValueError(f"--seed must be from 0 to 2**32 - 1, not {self.seed}.")

    def pose(self, data: Data) -> Problem:
        """Only here is torch loaded, so a bad file is refused without that wait."""
        from ppmodels.comparison.leaks import note_leaks
        from ppmodels.tables.inputs import check_table
        from ppmodels.tables.targets import as_classes, as_quantities, choose_task

        sequences = isinstance(data.X, list)
        models = choose_models(self.models, sequences)
        processes, settings = make_processes(models, self.changes)
        task, notes = self.reading.task, list(data.notes)
        if task is None and data.y.dtype == object:
            task = "classify"
        elif task is None:
            task, assumption = choose_task(data.y.to_frame(), processes.values(), "Use --task")
            notes.append(assumption)
        for process in processes.values():
            process._check_task(task)
        if task == "classify":
            targets, _ = as_classes(data.y, len(data.y))
        else:
            targets = as_quantities(data.y.to_frame())
        if not sequences:
            notes += check_table(data.X, None)[1] + note_leaks(data.X, targets, task)
        settings |= {"n_jobs": self.jobs, "progress": sys.stderr.isatty()}
        return Problem(processes, task, settings, notes)

    def tell(self, data: Data, problem: Problem, *, err: bool) -> None:
        for line in [*describe(self.path, data, problem.task), *problem.notes, ""]:
            typer.echo(line, err=err)

    def workers(self) -> AbstractContextManager[None]:
        from ppmodels.inference.parallel.cluster import dask_cluster

        return nullcontext() if self.scheduler is None else dask_cluster(self.scheduler)
