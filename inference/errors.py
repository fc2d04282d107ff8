"""The warnings that users see, and the reasons a back end gives for declining a model."""

import inspect
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple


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


class BadRow(ValueError):
    """A caller that passed only some of the user's rows can give it the user's own number."""

    def __init__(self, wording: str, row: int, place: str = "row") -> None:
        super().__init__(wording, row, place)
        self.wording, self.row, self.place = wording, row, place

    def __str__(self) -> str:
        return self.wording.replace("{row}", f"{self.place} {self.row}", 1)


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
