"""Who gets the cores: groups of chains, whose native code holds no GIL, or torch and BLAS.

A chain's result does not depend on the thread that runs it. A long sum or a factorisation that is
split between threads is rounded differently for each count, and a fit magnifies that.
"""

import ctypes
import math
import os
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from functools import cache, lru_cache
from typing import Any

import torch
from threadpoolctl import ThreadpoolController

_SOFT_PAUSE = 1
_allowed: ContextVar[int | None] = ContextVar("allowed", default=None)
_LOCK = threading.Lock()
_callers = 0  # threads that are inside `single_threaded`
_blas_limits = ExitStack()


def thread_count() -> int:
    """How many threads this process may keep busy: torch's count, or a worker's share."""
    if allowed := _allowed.get():
        return allowed
    worker = dask_worker()  # Dask tells torch 1, however many cores the worker was given
    return worker.state.nthreads if worker else torch.get_num_threads()


def dask_worker() -> Any:
    """The Dask worker whose task this thread is running, if any."""
    if "distributed" not in sys.modules:
        return None  # without raising, since every call of a density asks
    try:
        return sys.modules["distributed"].get_worker()
    except (AttributeError, ValueError):
        return None


def shares(chains: int, lanes: int, per_thread: int = 1) -> list[range]:
    """Runs of whole groups of lanes."""
    groups = math.ceil(chains / lanes)
    size = lanes * math.ceil(groups / (thread_count() * per_thread))
    return [range(start, min(start + size, chains)) for start in range(0, chains, size)]


def in_shares(run: Callable[[range], None], count: int, lanes: int) -> None:
    """Run each share of `count` items: the first here, and the others on any idle threads."""
    first, *others = shares(count, lanes)
    helpers = {pool().submit(run, share): share for share in others}
    try:
        run(first)
        for helper, share in helpers.items():
            if helper.cancel():  # the pool is busy with a fit
                run(share)
            else:
                helper.result()
    finally:  # after Ctrl-C too, since the caller then frees the arrays
        wait([helper for helper in helpers if not helper.cancel()])


@cache
def _pool(process: int, workers: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(workers, "ppmodels")


def pool() -> ThreadPoolExecutor:
    """One for the whole process, so that several fits at once share the cores."""
    return _pool(os.getpid(), thread_count())  # a forked process has lost the threads


@contextmanager
def single_threaded(most: int | None = None) -> Iterator[None]:
    """Keep torch, OpenMP and BLAS to this thread. Chains keep `thread_count()`, up to `most`."""
    with ExitStack() as undo:
        if _allowed.get() is None:
            undo.enter_context(_one_blas_thread())
        count = thread_count()
        undo.callback(_allowed.reset, _allowed.set(min(count, most or count)))
        undo.enter_context(_torch_threads(1))
        yield


def all_threads() -> AbstractContextManager[None]:
    """Give torch back this thread's part of the cores, for work that is mostly large products."""
    allowed = _allowed.get() or 1
    return nullcontext() if allowed == 1 else _torch_threads(allowed // max(_callers, 1) or 1)


@contextmanager
def _torch_threads(count: int) -> Iterator[None]:
    """For this thread alone. `torch.set_num_threads` would also reach threads that start later."""
    torch.get_num_threads()  # torch sets a thread's count on first use, which must not come later
    set_mkl = _linked_into_torch("MKL_Set_Num_Threads_Local")  # threadpoolctl cannot find it
    with _libraries("openmp").limit(limits=count):
        before = set_mkl(count)
        try:
            yield
        finally:
            set_mkl(before)


@contextmanager
def _one_blas_thread() -> Iterator[None]:
    """NumPy's BLAS has one count for the whole process, so the last thread out restores it."""
    global _callers
    with _LOCK:
        if not _callers:
            limits = _in_passing_thread(lambda: _libraries("blas").limit(limits=1))
            _blas_limits.callback(_in_passing_thread, limits.restore_original_limits)
        _callers += 1
    try:
        yield
    finally:
        with _LOCK:
            _callers -= 1
            if not _callers:
                _blas_limits.close()


def _in_passing_thread(function: Callable[[], Any]) -> Any:
    """threadpoolctl lets no other thread change a limit while the one that set it is alive."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function).result()


@cache
def _linked_into_torch(name: str) -> Callable[[int], int]:
    """A C function of torch's own MKL or OpenMP; where there is none, one that does nothing."""
    try:
        return getattr(ctypes.CDLL(torch._C.__file__), name)
    except (AttributeError, OSError):
        return lambda argument: 0


def _end_idle_openmp_threads() -> None:
    """A forked child lacks them, and GNU OpenMP would wait for them for ever. They restart."""
    _linked_into_torch("omp_pause_resource_all")(_SOFT_PAUSE)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_end_idle_openmp_threads)


def _libraries(api: str) -> ThreadpoolController:
    return _loaded_libraries(len(sys.modules)).select(user_api=api)


@lru_cache(maxsize=1)
def _loaded_libraries(modules: int) -> ThreadpoolController:
    """The search takes 30 ms, so it is repeated only after an import."""
    return ThreadpoolController()
