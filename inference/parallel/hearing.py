"""Collect the warnings of one thread. `warnings.catch_warnings` would take those of all threads."""

import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

_scopes_without_module: dict[str, dict[str, Any]] = {}  # where a notebook's repeats are noted


@dataclass(frozen=True)
class Heard:
    message: str
    category: type[Warning]
    filename: str
    line: int

    def repeat(self) -> None:
        """Warn again, from the same place, under the filters that hold now."""
        scopes = (getattr(module, "__dict__", {}) for module in list(sys.modules.values()))
        scope = next((s for s in scopes if s.get("__file__") == self.filename), None)
        scope = scope or _scopes_without_module.setdefault(self.filename, {})
        warning = self.category.__new__(self.category, self.message)  # whatever its __init__ takes
        place = self.filename, self.line, scope.get("__name__", self.filename)
        registry = scope.setdefault("__warningregistry__", {})
        warnings.warn_explicit(warning, self.category, *place, registry)


_heard: ContextVar[list[Heard] | None] = ContextVar("heard", default=None)
_LOCK = threading.Lock()
_listeners = 0


class _WhileListening(type):
    def __subclasscheck__(cls, category: type) -> bool:
        return _heard.get() is not None


class _Listened(Warning, metaclass=_WhileListening):
    """As a filter's category: every warning of a thread that listens, and none of any other."""


_FILTER = ("always", None, _Listened, None, 0)


@dataclass(frozen=True)
class _Show:
    otherwise: Callable[..., None]

    def __call__(self, message: Any, category: Any, filename: str, line: int, *rest: Any) -> None:
        if (heard := _heard.get()) is None:
            self.otherwise(message, category, filename, line, *rest)
        else:
            heard.append(Heard(str(message), category, filename, line))


@contextmanager
def heard_warnings() -> Iterator[list[Heard]]:
    """This thread's warnings go to the list, whatever the filters say, and are not shown."""
    global _listeners
    with _LOCK:
        if not _listeners or _FILTER not in warnings.filters:
            warnings.simplefilter("always", _Listened)
        if not isinstance(warnings.showwarning, _Show):
            warnings.showwarning = _Show(warnings.showwarning)  # type: ignore[assignment]
        _listeners += 1
    heard: list[Heard] = []
    token = _heard.set(heard)
    try:
        yield heard
    finally:
        _heard.reset(token)
        with _LOCK:
            _listeners -= 1
            if not _listeners:
                with suppress(ValueError):
                    warnings.filters.remove(_FILTER)  # type: ignore[attr-defined]
                if isinstance(warnings.showwarning, _Show):
                    warnings.showwarning = warnings.showwarning.otherwise
