"""The processes that are to be set against one another, each under a name of its own."""

from collections.abc import Mapping
from typing import Any

from ppmodels.process.contract import Process


def named_processes(given: Any) -> dict[str, Process]:
    processes = list(given.values()) if isinstance(given, Mapping) else given
    if not isinstance(processes, list | tuple):
        processes = [processes]
    for process in processes or [given]:
        if not isinstance(process, Process):
            raise TypeError(
                "The first argument must be a Process, such as Network(), or a list or dict of "
                f"them, not {process!r}."
            )
    names = list(map(str, given) if isinstance(given, Mapping) else map(describe, processes))
    for name in names:
        if names.count(name) > 1:
            raise ValueError(f"Two processes are called {name}. Name them in a dict.")
    return dict(zip(names, processes, strict=True))


def describe(process: Process) -> str:
    return " ".join(repr(process).split())
