"""`load`, which makes a fitted estimator from the file that `save` wrote."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from sklearn.base import clone
from torch import nn

from ppmodels.estimators.classifier import Classifier
from ppmodels.estimators.regressor import Regressor
from ppmodels.estimators.storing import FORMAT, probed_outputs, restore, upgraded
from ppmodels.inference.files import container
from ppmodels.inference.files.values import from_json
from ppmodels.process.contract import Process
from ppmodels.process.plain import PlainModel, ProcessOrModel, as_process
from ppmodels.processes.module import Module
from ppmodels.processes.network import Network
from ppmodels.saving.errors import WrongProcess
from ppmodels.saving.families import (
    Record,
    describe,
    is_complete,
    matched,
    rebuild,
)
from ppmodels.saving.probe import check_process

_ESTIMATORS = {"Classifier": Classifier, "Regressor": Regressor}


def load(path: str | os.PathLike[str], process: ProcessOrModel | None = None) -> Any:
    """The fitted Classifier or Regressor that `save` wrote. No code from the file is run.

    Args:
        path: The file.
        process: Needed if the fit's process was one of your own or a Pyro model, or had an
            object among its settings. It is checked against the one that was saved. A `Module`
            is needed unless it is a `Sequential` of torch's common layers. Only its code is used:
            all its parameters and buffers come from the file.

    Example:
        >>> fitted.save("model.safetensors")
        >>> pp.load("model.safetensors").predict(X)
    """
    is_bare = isinstance(process, nn.Module)
    given = None if process is None or is_bare else as_process(process)
    with _reading(path) as document:
        estimator = _ESTIMATORS[document["estimator"]](**document["arguments"])
        record, argument = document["process"], document["process_argument"]
        if is_bare:
            given = _around(process, record)
        if given is None:
            fitted = rebuild(record)
        else:
            fitted = matched(given, record, argument or describe(Network()))
            _check_name(given, document)
        restore(estimator, fitted, document)
        fit = fitted, estimator.sizes_, estimator.posterior_.samples
        check_process(*fit, partial(probed_outputs, estimator._result), document["probe"])
        if argument is not None and record.get("module") and argument["family"] == record["family"]:
            # With the saved tensors, so that a new fit has the same frozen layers.
            estimator.process = clone(fitted).set_params(**argument["settings"])
        elif argument is not None:
            own = clone(fitted) if process is None else process
            estimator.process = rebuild(argument) if is_complete(argument) else own
    return estimator


def read_notes(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The notes that were given to `save`."""
    with _reading(path) as document:
        return document["notes"]


@contextmanager
def _reading(path: str | os.PathLike[str]) -> Iterator[Record]:
    document, arrays, version = container.read(Path(path), FORMAT)
    try:
        yield upgraded(from_json(document, arrays), version)
    except WrongProcess as error:
        raise ValueError(f"{path} cannot be loaded: {error}") from error.__cause__
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise ValueError(
            f"{path} does not follow the format of a saved model, although its checksum is right "
            f"({type(error).__name__}: {error}). Was it written by another program?"
        ) from error


def _around(module: Any, record: Record) -> Process:
    """A torch module may be passed alone, if the file holds all the other settings."""
    if not record.get("module"):
        return PlainModel(module)
    return Module(module, **record["settings"])


def _check_name(process: Process, document: Record) -> None:
    """A class may be renamed if there are outputs to know it by."""
    name, saved = type(process).__name__, document["process"]["family"]
    if document["probe"] is None and name != saved:
        raise WrongProcess(f"it was fitted with {saved}, not with {name}.")
