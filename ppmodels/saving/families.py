"""A process as its family's name and its settings, and the way back."""

from typing import Any

import numpy as np
from sklearn.base import clone

from ppmodels.inference.files.values import is_savable
from ppmodels.modules.leftovers import without_leftovers
from ppmodels.process.contract import Process
from ppmodels.process.plain import PlainModel
from ppmodels.processes.exact_gibbs import ExactGibbs
from ppmodels.processes.hmm import HMM
from ppmodels.processes.linear import Linear
from ppmodels.processes.mixture import Mixture
from ppmodels.processes.module import Module
from ppmodels.processes.network import Network
from ppmodels.processes.perceptron import Perceptron
from ppmodels.processes.rbf import RBF
from ppmodels.saving.errors import WrongProcess
from ppmodels.saving.modules import describe_module, rebuild_module, with_saved_tensors

Record = dict[str, Any]

# The only classes that a file can name.
FAMILIES: dict[str, type[Process]] = {
    "ExactGibbs": ExactGibbs,
    "HMM": HMM,
    "Linear": Linear,
    "Mixture": Mixture,
    "Module": Module,
    "Network": Network,
    "Perceptron": Perceptron,
    "RBF": RBF,
}


def describe(process: Process, *, with_tensors: bool = True) -> Record:
    """Unless `with_tensors`, a torch module is withheld like any other object."""
    settings = process.get_params(deep=False)
    parts = {
        k: describe(v, with_tensors=with_tensors)
        for k, v in settings.items()
        if isinstance(v, Process)
    }
    plain = {name: value for name, value in settings.items() if is_savable(value)}
    module = (
        describe_module(process.module) if with_tensors and isinstance(process, Module) else None
    )
    known = {*plain, *parts, *["module"] * bool(module and module["layers"])}
    return {
        "family": type(process).__name__,
        "built_in": FAMILIES.get(type(process).__name__) is type(process),
        "settings": plain,
        "processes": parts,
        "module": module,
        "withheld": [name for name in settings if name not in known],
    }


def is_complete(record: Record) -> bool:
    """Whether the record alone gives the process."""
    parts = record["processes"].values()
    return record["built_in"] and not record["withheld"] and all(map(is_complete, parts))


def rebuild(record: Record) -> Process:
    name = record["family"]
    if not record["built_in"] or record["withheld"]:
        cause = "a process of your own, whose code"
        if name == PlainModel.__name__:
            name, cause = "a Pyro model", "whose code"
        elif record["built_in"] and record["withheld"] == ["module"]:
            raise WrongProcess(
                f"it was fitted with a {record['module']['class']}, whose code a file cannot hold. "
                "Pass a module of the same form, with any weights: "
                "pp.load(path, process=pp.Module(module))."
            )
        elif record["built_in"]:
            cause = f"whose {' and '.join(record['withheld'])}"
        raise WrongProcess(
            f"it was fitted with {name}, {cause} a file cannot hold. Pass the same process again: "
            "pp.load(path, process=...)."
        )
    parts = {setting: rebuild(part) for setting, part in record["processes"].items()}
    if module := record.get("module"):
        return FAMILIES[name](rebuild_module(module), **record["settings"])  # type: ignore[call-arg]
    return FAMILIES[name](**record["settings"], **parts)


def matched(process: Process, record: Record, argument: Record | None) -> Process:
    """A copy of the caller's process as it was fitted.

    Each setting must be as it was fitted, or else as it was in the estimator's `argument`.
    """
    given, name = process.get_params(deep=False), type(process).__name__
    saved = record["settings"] | record["processes"] | dict.fromkeys(record["withheld"])
    if missing := [setting for setting in saved if setting not in given]:
        raise WrongProcess(
            f"it was fitted with {record['family']}, which has the settings {missing} that the "
            f"given {name} lacks."
        )
    argument, changes = argument or record, dict[str, Any]()
    if module := record.get("module"):
        if not isinstance(process, Module):
            raise WrongProcess(f"it was fitted with {record['family']}, not with {name}.")
        leftovers = record["settings"]["findings"]["leftovers"]
        changes["module"] = with_saved_tensors(without_leftovers(process.module, leftovers), module)
    for setting, value in saved.items():
        own, is_part = given[setting], setting in record["processes"]
        is_as_given = setting in argument["settings"] and _same(own, argument["settings"][setting])
        if is_part and isinstance(own, Process):
            changes[setting] = matched(own, value, argument["processes"].get(setting))
        elif is_part and is_as_given:
            changes[setting] = rebuild(value)
        elif is_part or setting in record["withheld"]:
            if is_savable(own):
                raise WrongProcess(
                    f"its {setting} was an object, but the given {name}'s is {own!r}."
                )
        elif not _same(own, value):
            if not is_as_given:
                raise WrongProcess(
                    f"it was fitted with {setting}={value!r}, but the given {name} has {own!r}."
                )
            changes[setting] = value
    return clone(process).set_params(**changes)


def _same(given: Any, saved: Any) -> bool:
    if isinstance(given, dict) and isinstance(saved, dict):
        return given.keys() == saved.keys() and all(_same(given[k], saved[k]) for k in saved)
    if isinstance(given, list | tuple) and isinstance(saved, list | tuple):
        return len(given) == len(saved) and all(map(_same, given, saved))
    if not is_savable(given):
        return False
    first, second = (np.asarray(x.detach() if hasattr(x, "detach") else x) for x in (given, saved))
    return np.array_equal(first, second, equal_nan=first.dtype.kind == second.dtype.kind == "f")
