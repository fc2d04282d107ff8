"""The warnings that users see, and the reasons a back end gives for declining a model."""

import dis
import inspect
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import TracebackType
from typing import NamedTuple

import torch


class ConvergenceWarning(UserWarning):
    """A fit finished, but its answer is doubtful. The message says what to do."""


class FallbackWarning(UserWarning):
    """A model runs on a slower back end. The message says what caused it."""


class NotLowerable(ValueError):
    """The function is a fixed graph, but the native back end has no code for it."""


class BackendRefused(ValueError):
    """The back end that was asked for cannot run the model."""

    def __init__(self, reason: str, advice: str) -> None:
        super().__init__(reason, advice)
        self.reason = reason

    def __str__(self) -> str:
        return " ".join(self.args)


class NotTraceable(ValueError):
    """The function is not a fixed graph: Python looks at values that differ between chains."""


def origin(error: BaseException) -> TracebackType:
    """Where an error was raised, or the first one if ours or Pyro's handlers reworded it."""
    end = error.__traceback__
    assert end is not None
    while end.tb_next is not None:
        end = end.tb_next
    earlier = error.__context__
    is_caught_here = (
        earlier and earlier.__traceback__ and earlier.__traceback__.tb_frame is end.tb_frame
    )
    return origin(earlier) if earlier and is_caught_here and _is_machinery(end) else end


def _is_machinery(place: TracebackType) -> bool:
    """What torch raises in Python is about shapes and types, unless it validates values."""
    module = place.tb_frame.f_globals.get("__name__", "")
    is_validation = module == "torch.distributions.distribution"
    return module.startswith(("ppmodels.", "pyro.poutine", "torch.")) and not is_validation


def is_rejection(error: BaseException) -> bool:
    """Whether the model rules a point out: by its own `raise` or `assert`, or a failed factor."""
    if isinstance(error, torch.linalg.LinAlgError):  # type: ignore[attr-defined]
        return True
    end = origin(error)
    is_meant = end.tb_frame.f_code.co_code[end.tb_lasti] == dis.opmap["RAISE_VARARGS"]
    return is_meant and not _is_machinery(end) and not isinstance(error, NotImplementedError)


class Rejections(list[Exception]):
    """As a context, it keeps an error by which the model rules a point out, and carries on."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if isinstance(error, Exception) and is_rejection(error):
            self.append(error)
            return True
        return False


class HeldWarning(NamedTuple):
    message: str
    category: type[Warning]


_held: ContextVar[list[HeldWarning] | None] = ContextVar("held", default=None)


@contextmanager
def held_warnings() -> Iterator[list[HeldWarning]]:
    """This thread's calls of `warn` go to the list instead. `warn(*held)` gives one later."""
    held: list[HeldWarning] = []
    token = _held.set(held)
    try:
        yield held
    finally:
        _held.reset(token)


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn from the user's own line: the one that called into this package."""
    if (held := _held.get()) is not None:
        held.append(HeldWarning(message, category))
        return
    frame, level, outermost = inspect.currentframe(), 1, 1
    while frame is not None:
        if frame.f_globals.get("__name__", "").startswith("ppmodels."):
            outermost = level
        frame, level = frame.f_back, level + 1
    warning = category.__new__(category, message)  # whatever a library's __init__ takes
    warnings.warn(warning, stacklevel=outermost + 1)


def advise(advice: list[str]) -> None:
    """One ConvergenceWarning for each doubt about a fit."""
    for message in advice:
        warn(message, ConvergenceWarning)
