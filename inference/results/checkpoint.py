"""A file that a long run keeps up to date, and from which the same call goes on."""

import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from ..errors import warn
from ..files.writing import check_writable
from ..model.joint import LogJoint
from ..samplers.base import Sampler
from . import storing
from .posterior import Posterior, from_run
from .runs import ChainRun, Run
from .snapshot import Record


class Checkpoint:
    """It is an ordinary saved posterior, with a note of the call that made it."""

    def __init__(self, path: str | os.PathLike[str], every: float) -> None:
        if not isinstance(path, str | os.PathLike):
            raise ValueError(f"checkpoint must be the name of a file, not {path!r}.")
        if not (isinstance(every, int | float) and every >= 0):
            raise ValueError(f"checkpoint_seconds must be a number, at least 0, not {every!r}.")
        self._path, self._every = Path(path).absolute(), every
        check_writable(self._path)
        self._started, self._written = time.perf_counter(), -float("inf")
        self._call: Record = {}
        self.earlier_seconds = {"compile": 0.0, "sample": 0.0}

    def earlier_run(
        self, joint: LogJoint, sampler: Sampler | None, call: Record
    ) -> ChainRun | None:
        """The run in the file, if there is one. It must be of this call, or it would be lost."""
        self._call = call
        if not self._path.exists():
            return None
        remedy = "Delete it, or name another checkpoint."
        with storing.reading(self._path) as document:
            if (saved := document["checkpoint"]) is None:
                raise ValueError(f"{self._path} is a saved posterior, not a checkpoint. {remedy}")
            try:
                run: Any = storing.restored_run(self._path, document, joint, sampler)
            except ValueError as error:
                raise ValueError(f"{error} {remedy}") from None
            for name, value in call.items():
                if not _is_same(saved.get(name), value):
                    raise ValueError(
                        f"{self._path} is the checkpoint of a run that differs in its {name}. "
                        f"{remedy}"
                    )
            self.earlier_seconds = document["seconds"]
        return run

    def watch(self, so_far: Callable[[], Run]) -> None:
        """Write the run so far, if it is time to."""
        if time.perf_counter() - self._written < self._every:
            return
        posterior, spent = from_run(so_far()), time.perf_counter() - self._started
        posterior.seconds = self.earlier_seconds | {
            "sample": self.earlier_seconds["sample"] + spent
        }
        self.write(posterior)

    def write(self, posterior: Posterior) -> None:
        try:
            storing.write(self._path, posterior._document() | {"checkpoint": self._call})
        except OSError as error:  # the draws in memory are worth more than the file
            warn(f"The checkpoint could not be written, and the run goes on without it: {error}")
        self._written = time.perf_counter()


def _is_same(saved: Any, value: Any) -> bool:
    if isinstance(value, dict) and isinstance(saved, dict):
        return saved.keys() == value.keys() and all(_is_same(saved[k], value[k]) for k in value)
    if isinstance(value, list | tuple) and isinstance(saved, list | tuple):
        return len(saved) == len(value) and all(map(_is_same, saved, value))
    if hasattr(value, "shape") and hasattr(saved, "shape"):
        one, other = (torch.as_tensor(x).cpu().double() for x in (saved, value))
        return one.shape == other.shape and one.allclose(other)
    return bool(saved == value)
