"""What the two studies share: one quiet run of `sample`, and many of them as tasks."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

import joblib

from ppmodels.inference.errors import ConvergenceWarning, held_warnings, warn
from ppmodels.inference.parallel.progress import progress_bar
from ppmodels.inference.parallel.tasks import run_tasks
from ppmodels.inference.results.posterior import Posterior

Result = TypeVar("Result")


def run_all(
    tasks: Sequence[Callable[[], Result]], title: str, n_jobs: int | None, progress: bool
) -> list[Result]:
    """Each task's result. Doubts about convergence are in those; other warnings come once each."""
    with progress_bar(title, len(tasks), progress) as bar, held_warnings() as held:
        results = run_tasks(tasks, n_jobs, lambda _: bar.update())
    for warning in dict.fromkeys(held):
        if not issubclass(warning.category, ConvergenceWarning):
            warn(*warning)
    return results


@contextmanager
def one_task(description: str) -> Iterator[None]:
    """Keep the chains in this process, and say in any error which task it came from."""
    try:
        with joblib.parallel_config(backend="sequential"):
            yield
    except Exception as error:
        error.add_note(f"This happened in {description}.")
        raise


def whole(posterior: Posterior) -> Posterior:
    """After Ctrl-C, `sample` returns the draws so far. A study must stop instead."""
    if posterior.diagnostics.get("interrupted"):
        raise KeyboardInterrupt
    return posterior
