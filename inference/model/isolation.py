"""Run Pyro code without touching, or being touched by, Pyro's and torch's global state."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import reduce

import pyro
import torch
from pyro.poutine import runtime
from torch.distributions import Distribution

from .callers import model_may_catch

_LOCK = threading.RLock()
_is_inside = ContextVar("is_inside", default=False)

# A distribution that was built outside the model, or with validate_args=True, holds its own flag.
# A property on the class hides that flag, and a plain attribute would not. It counts only where
# the model may catch the error, since elsewhere an invalid value has a density of zero anyway.
_IF_CAUGHT = property(
    lambda fn: vars(fn).get("_validate_args") is True and model_may_catch(),
    lambda fn, flag: vars(fn).update(_validate_args=flag),
)


def _broadcast_shapes(*shapes: Sequence[int] | int) -> torch.Size:
    """Transforms call torch's own, which takes half a second to import SymPy."""
    sizes = (torch.Size([shape] if isinstance(shape, int) else shape) for shape in shapes)
    return reduce(torch._C._infer_size, sizes, torch.Size())


@contextmanager
def isolated(*, validate: bool = False, seed: int | None = None) -> Iterator[None]:
    """Hide the caller's handlers, and restore them, validation and the random state afterwards.

    All of these are shared between threads, so only one thread is inside at a time. Without
    a seed of its own, an inner block carries on the random numbers of the outer one.
    """
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    forks = seed is not None or not _is_inside.get()
    with _LOCK, torch.inference_mode(False), torch.random.fork_rng(gpus, enabled=forks):
        token = _is_inside.set(True)
        handlers, flag = runtime._PYRO_STACK[:], vars(Distribution)["_validate_args"]
        runtime._PYRO_STACK.clear()
        torchs_own, torch.broadcast_shapes = torch.broadcast_shapes, _broadcast_shapes
        try:
            if seed is not None:
                torch.default_generator.manual_seed(seed)
                for gpu in gpus:
                    torch.cuda.default_generators[gpu].manual_seed(seed)
            with pyro.validation_enabled(validate):
                Distribution._validate_args = True if validate else _IF_CAUGHT  # type: ignore[assignment]
                yield
        finally:
            runtime._PYRO_STACK[:], Distribution._validate_args = handlers, flag
            torch.broadcast_shapes = torchs_own
            _is_inside.reset(token)
