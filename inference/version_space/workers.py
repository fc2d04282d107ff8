"""Run compiled loops on threads, under a progress bar, so that Ctrl-C stops them at once."""

from collections.abc import Callable, Sequence
from concurrent.futures import wait
from typing import Any, TypeVar

import numba
import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from ..parallel.threads import pool

Floats = NDArray[np.float64]
Signals = NDArray[np.int64]
Result = TypeVar("Result")

# Each loop has its signals: it counts its steps in DONE, and returns early once STOP is set.
DONE, STOP = 0, 1


def compiled(function: Callable[..., Any]) -> Any:
    """Machine code that holds no GIL, and is kept on disk wherever numba may write."""
    options = {"nogil": True, "error_model": "numpy", "fastmath": {"contract", "reassoc", "nsz"}}
    try:
        return numba.njit(cache=True, **options)(function)  # type: ignore[call-overload]
    except RuntimeError:  # a read-only installation, and no home folder
        return numba.njit(**options)(function)  # type: ignore[call-overload]


def run_all(loops: Sequence[Callable[[Signals], Result]], bar: tqdm | None = None) -> list[Result]:
    signals = np.zeros((len(loops), 16), dtype=np.int64)  # a cache line apart
    futures, shown = [], 0
    try:
        for loop, own in zip(loops, signals, strict=True):
            futures.append(pool().submit(loop, own))
        while True:
            waiting = wait(futures, timeout=0.1).not_done
            if bar is not None:
                done = int(signals[:, DONE].sum())
                bar.update(done - shown)
                shown = done
            if not waiting:
                return [future.result() for future in futures]
    finally:
        signals[:, STOP] = 1


def generators(seed: np.random.SeedSequence, count: int) -> list[np.random.Generator]:
    return [np.random.default_rng(child) for child in seed.spawn(count)]
