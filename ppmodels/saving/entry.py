"""`save` and `load`."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path
from typing import Any

from sklearn.base import clone
from sklearn.utils.validation import check_is_fitted

from ppmodels.estimators.base import Estimator
from ppmodels.process.contract import Process
from ppmodels.process.plain import ProcessOrModel, as_process
from ppmodels.processes.network import Network
from ppmodels.saving import container
from ppmodels.saving.families import (
    Record,
    WrongProcess,
    describe,
    is_complete,
    matched,
    rebuild,
)
from ppmodels.saving.layout import ESTIMATORS, read_state, write_state
from ppmodels.saving.probe import check_process, probe
from ppmodels.saving.values import from_json, to_json


def save(
    estimator: Estimator, path: str | os.PathLike[str], notes: Mapping[str, Any] | None = None
) -> None:
    """Write a fitted estimator, and any plain `notes` of the caller's, to one file."""
    check_is_fitted(estimator)
    if type(estimator) not in ESTIMATORS.values():
        raise ValueError(
            f"{type(estimator).__name__} is a subclass, whose code a file cannot hold. Only a "
            "Classifier or a Regressor can be saved; use pickle for others."
        )
    process, sizes, given = estimator.process_, estimator.sizes_, estimator.process
    document = {
        "written_by": _release(),
        **write_state(estimator),
        "process": describe(process),
        "process_argument": None if given is None else describe(as_process(given)),
        "probe": probe(process, sizes, estimator.posterior_.samples),
        "notes": dict(notes or {}),
    }
    arrays: container.Arrays = {}
    container.write(Path(path), to_json(document, arrays), arrays)


def load(path: str | os.PathLike[str], process: ProcessOrModel | None = None) -> Any:
    """The fitted Classifier or Regressor that `save` wrote. No code from the file is run.

    Args:
        path: The file.
        process: Needed if the fit's process was one of your own or a Pyro model, or had an
            object among its settings. It is checked against the one that was saved.
    """
    given = None if process is None else as_process(process)
    with _reading(path) as document:
        estimator = read_state(document)
        record, argument = document["process"], document["process_argument"]
        if given is None:
            fitted = rebuild(record)
        else:
            fitted = matched(given, record, argument or describe(Network()))
            _check_name(given, document)
        check_process(fitted, estimator.sizes_, estimator.posterior_.samples, document["probe"])
        estimator.process_ = fitted
        if argument is not None:
            own = clone(fitted) if process is None else process
            estimator.process = rebuild(argument) if is_complete(argument) else own
    return estimator


def read_notes(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The notes that were given to `save`."""
    with _reading(path) as document:
        return document["notes"]


@contextmanager
def _reading(path: str | os.PathLike[str]) -> Iterator[Record]:
    document, arrays = container.read(Path(path))
    try:
        yield from_json(document, arrays)
    except WrongProcess as error:
        raise ValueError(f"{path} cannot be loaded: {error}") from error.__cause__
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise ValueError(
            f"{path} does not follow the format of a saved model, although its checksum is right "
            f"({type(error).__name__}: {error}). Was it written by another program?"
        ) from error


def _check_name(process: Process, document: Record) -> None:
    """A class may be renamed if there are outputs to know it by."""
    name, saved = type(process).__name__, document["process"]["family"]
    if document["probe"] is None and name != saved:
        raise WrongProcess(f"it was fitted with {saved}, not with {name}.")


def _release() -> str | None:
    try:
        return metadata.version("ppmodels")
    except metadata.PackageNotFoundError:
        return None
