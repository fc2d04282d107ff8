"""Run Pyro code without touching, or being touched by, Pyro's and torch's global state."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import pyro
import torch
from pyro.poutine import runtime

_LOCK = threading.RLock()


@contextmanager
def isolated(*, validate: bool = False, seed: int | None = None) -> Iterator[None]:
    """Hide the caller's handlers, and restore them, validation and the random state afterwards.

    All of these are shared between threads, so only one thread is inside at a time.
    """
    with (
        _LOCK,
        torch.inference_mode(False),
        torch.random.fork_rng(devices=[]),
        pyro.validation_enabled(validate),
    ):
        handlers = runtime._PYRO_STACK[:]
        runtime._PYRO_STACK.clear()
        if seed is not None:
            torch.default_generator.manual_seed(seed)
        try:
            yield
        finally:
            runtime._PYRO_STACK[:] = handlers
