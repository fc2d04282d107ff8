"""The warnings that users see, and the reasons a back end gives for declining a model."""

import inspect
import warnings


class ConvergenceWarning(UserWarning):
    """A fit finished, but its answer is doubtful. The message says what to do."""


class FallbackWarning(UserWarning):
    """A model runs on a slower back end. The message says what caused it."""


class NotLowerable(ValueError):
    """The function is a fixed graph, but the native back end has no code for it."""


class NotTraceable(ValueError):
    """The function is not a fixed graph: Python looks at values that differ between chains."""


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn from the user's own line: the one that called into this package."""
    frame, level, outermost = inspect.currentframe(), 1, 1
    while frame is not None:
        if frame.f_globals.get("__name__", "").startswith("ppmodels."):
            outermost = level
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=outermost + 1)


def advise(advice: list[str]) -> None:
    """One ConvergenceWarning for each doubt about a fit."""
    for message in advice:
        warn(message, ConvergenceWarning)
