"""Independent tasks, through joblib: in this process, in local ones, or on a Dask cluster."""

import io
import os
import pickle
import threading
import traceback
import uuid
import warnings
import weakref
from collections.abc import Callable, Generator, Iterable, Mapping
from concurrent.futures import CancelledError
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeVar
from urllib.parse import urlsplit

import cloudpickle
import joblib
from joblib.parallel import get_active_backend

from ..errors import HeldWarning, held_warnings, warn

Result = TypeVar("Result")

_IMPORT = uuid.uuid4()


def worker_count(n_jobs: int | None) -> int:
    """How many tasks would run at once. With 1 they run right here, one after another."""
    is_whole = hasattr(n_jobs, "__index__") and not isinstance(n_jobs, bool)
    if n_jobs is not None and not (is_whole and n_jobs):
        raise ValueError(
            f"n_jobs must be a number of workers, -1 for one on each core, or None, not {n_jobs!r}."
        )
    backend, configured = get_active_backend()
    return backend.effective_n_jobs(n_jobs or configured or backend.default_n_jobs)


def run_tasks(
    tasks: Iterable[Callable[[], Result]],
    n_jobs: int | None,
    on_done: Callable[[int], object] | None = None,
) -> list[Result]:
    """Each task's result, in order, with the warnings and the first error of a serial run.

    A task may be run twice, so it must depend on nothing else. `on_done` is given each task's
    index, in the caller's thread.
    """
    tasks, results = list(tasks), []
    outcomes = _outcomes(tasks, n_jobs)
    try:
        for index, outcome in enumerate(outcomes):
            if outcome.traceback:
                _run_here(tasks[index])  # to raise its own error, which might not survive pickling
                raise RuntimeError(f"A task fails only on a worker.\n\n{outcome.traceback}")
            for held in outcome.warnings:
                warn(*held)
            results.append(outcome.result)
            if on_done is not None:
                on_done(index)
    except BaseException as error:
        outcomes.throw(error)  # joblib then drops the other tasks
    return results


class _Outcome(NamedTuple):
    result: Any
    warnings: list[HeldWarning]
    traceback: str = ""


@dataclass(frozen=True)
class _Crew:
    """The workers, as the caller sees them."""

    caller: tuple[uuid.UUID, int]
    size: int
    dask_threads: Mapping[str, int]  # by each worker's address

    def cores_here(self, dask_worker: Any) -> int:
        """This process's share of its machine."""
        cores = joblib.cpu_count()
        if dask_worker is None:
            return cores if self.caller == _process() else max(cores // self.size, 1)
        address, own = dask_worker.address, dask_worker.state.nthreads
        neighbours = sum(
            threads
            for other, threads in self.dask_threads.items()
            if other != address and urlsplit(other).hostname == urlsplit(address).hostname
        )
        return max(cores * own // (own + neighbours), 1)


def _process() -> tuple[uuid.UUID, int]:
    return _IMPORT, os.getpid()  # a fork shares the first, and another machine may share the second


def _outcomes(
    tasks: list[Callable[[], Any]], n_jobs: int | None
) -> Generator[_Outcome, None, None]:
    workers, (backend, _) = worker_count(n_jobs), get_active_backend()
    if workers == 1:
        yield from (_Outcome(_run_here(task), []) for task in tasks)
        return

    client: Any = getattr(backend, "client", None)
    crew = _Crew(_process(), workers, client.nthreads() if hasattr(client, "nthreads") else {})
    is_shared = getattr(backend, "supports_sharedmem", False)
    # Pickled here, where a failure is an error and not a hang. As bytes, a task needs no torch on
    # the scheduler; inside a partial it is not scattered, and so cannot be lost with a worker.
    calls = [
        partial(_run, task, crew) if is_shared else partial(_run_pickled, pickled(task), crew)
        for task in tasks
    ]
    return_as = "generator" if backend.supports_return_generator else "list"
    # All are handed out at once: a task that waits for another to end would leave a worker idle.
    parallel = joblib.Parallel(n_jobs, return_as=return_as, batch_size=1, pre_dispatch="all")
    answers = parallel(joblib.delayed(call)() for call in calls)
    try:
        for answer in answers:
            yield answer if is_shared else pickle.loads(answer)
    except CancelledError as error:
        raise ConnectionError(
            "The cluster cancelled the work, or the connection to its scheduler was lost."
        ) from error
    except BaseException as error:
        if isinstance(answers, Generator):
            answers.throw(error)
        raise


def _run_here(task: Callable[[], Result]) -> Result:
    from .threads import single_threaded

    with single_threaded():
        return task()


def _run(task: Callable[[], Any], crew: _Crew) -> _Outcome:
    # A Dask scheduler imports this module too, and should not have to load torch.
    from .threads import dask_worker, single_threaded

    # Other libraries' warnings can be caught only for a whole process, as in a local worker.
    is_alone = crew.caller != _process() and threading.current_thread() is threading.main_thread()
    with (
        single_threaded(crew.cores_here(dask_worker())),
        joblib.parallel_config(backend="sequential"),  # every worker is busy already
        held_warnings() as held,
        warnings.catch_warnings(record=True) if is_alone else nullcontext([]) as caught,
    ):
        try:
            result = task()
        except Exception:
            return _Outcome(None, [], traceback.format_exc())
    return _Outcome(result, held + [HeldWarning(str(w.message), w.category) for w in caught])


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # A `pyro.param` refers weakly to its unconstrained tensor. Pyro renews that at each use.
        if isinstance(value, weakref.ref) and type(value()).__module__.startswith("torch"):
            return type(None), ()
        return super().reducer_override(value)


def pickled(work: object) -> bytes:
    try:
        _Pickler(file := io.BytesIO()).dump(work)
        return file.getvalue()
    except Exception as error:
        raise ValueError(
            f"The work cannot be sent to other processes: {error}. Take that object out of the "
            "process or model and of the globals it uses, or leave n_jobs at None."
        ) from error


def _run_pickled(task: bytes, crew: _Crew) -> bytes:
    # Unpickled first, since it may load libraries whose threads must be limited.
    return cloudpickle.dumps(_run(pickle.loads(task), crew))
