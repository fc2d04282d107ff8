"""The processes that are to be set against one another, each under a name of its own."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
import torch

from ppmodels.estimators.encoding import learn_encoding
from ppmodels.frames import as_pandas
from ppmodels.inference.errors import held_warnings
from ppmodels.process.contract import Process
from ppmodels.process.plain import PlainModel, as_process


def named_processes(
    given: Any, X: Any, y: Any, set_aside: Sequence[str] = ()
) -> dict[str, Process]:
    """The columns that are `set_aside` will not be inputs."""
    X, y = as_pandas(X), as_pandas(y)
    if set_aside and isinstance(X, pd.DataFrame):
        X = X.drop(columns=list(set_aside), errors="ignore")
    listed = list(given.values()) if isinstance(given, Mapping) else given
    if not (isinstance(listed, list | tuple) and listed):
        listed = [given]
    processes = [_with_task(as_process(each), X, y) for each in listed]
    names = list(map(str, given) if isinstance(given, Mapping) else map(describe, processes))
    if not isinstance(given, Mapping):  # lambdas, and partials of one function, share a name
        names = [
            f"{name} {k + 1}" if isinstance(process, PlainModel) and names.count(name) > 1 else name
            for k, (name, process) in enumerate(zip(names, processes, strict=True))
        ]
    for name in names:
        if names.count(name) > 1:
            raise ValueError(f"Two processes are called {name}. Name them in a dict.")
    return dict(zip(names, processes, strict=True))


def describe(process: object) -> str:
    return " ".join(repr(process).split())


def _with_task(process: Process, X: Any, y: Any) -> Process:
    """A plain model's own distribution for y says more than y does: counts look like classes."""
    if isinstance(process, PlainModel):
        # Whatever is wrong with the data or the model is told better by the checks that follow.
        with suppress(ValueError, RuntimeError, IndexError), held_warnings():
            x = torch.ones(len(X), learn_encoding(process, X).sizes.inputs)
            return process.with_task(x, torch.ones(np.shape(y), dtype=torch.int64).squeeze(-1))
    return process
