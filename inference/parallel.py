"""Independent tasks, through joblib: in this process, in local ones, or on a Dask cluster."""

from collections.abc import Callable, Iterable
from typing import TypeVar

from joblib import Parallel, delayed

Result = TypeVar("Result")


def run_tasks(tasks: Iterable[Callable[[], Result]], n_jobs: int | None) -> list[Result]:
    """Each task's result, in order. A task may be run twice, so it must depend on nothing else."""
    return Parallel(n_jobs)(delayed(task)() for task in tasks)
