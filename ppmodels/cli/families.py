"""From --model and --set to processes, and the settings of their fits."""

import ast
from enum import StrEnum
from typing import Any

import ppmodels as pp


class Model(StrEnum):
    network = "network"
    rbf = "rbf"
    linear = "linear"
    mixture = "mixture"
    hmm = "hmm"
    perceptron = "perceptron"


FAMILIES = {
    Model.network: "Network",
    Model.rbf: "RBF",
    Model.linear: "Linear",
    Model.mixture: "Mixture",
    Model.hmm: "HMM",
    Model.perceptron: "Perceptron",
}
_OF_THE_FIT = ("objective", "sampler", "num_chains", "num_warmup", "num_samples", "backend")


def choose_models(models: list[Model], sequences: bool) -> list[Model]:
    for model in models:
        if sequences and model is not Model.hmm:
            raise ValueError(
                f"The file holds sequences, which --model {model} would take for unrelated rows. "
                "Use --model hmm, or rename the column 'sequence' if it is a feature."
            )
        if model is Model.hmm and not sequences:
            raise ValueError(
                "--model hmm takes sequences in long form: one row for each step, with the "
                "columns sequence, step, the channels and the label."
            )
    return list(dict.fromkeys(models)) or [Model.hmm if sequences else Model.network]


def make_processes(
    models: list[Model], likelihood: str | None, changes: list[str]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The processes by name, and the estimators' settings. A change goes to all that have it."""
    processes = {model.value: getattr(pp, FAMILIES[model])() for model in models}
    if Model.perceptron in models:
        processes["perceptron"].set_params(noise=1.0)  # few real tables can be separated
    if likelihood is not None:
        having = [process for process in processes.values() if "likelihood" in process.get_params()]
        if not having:
            raise ValueError("--likelihood is for --model network, rbf or linear.")
        for process in having:
            process.set_params(likelihood=str(likelihood))
    settings = {}
    for change in changes:
        name, equals, text = (part.strip() for part in change.partition("="))
        having = [process for process in processes.values() if name in process.get_params()]
        if not equals or not (having or name in _OF_THE_FIT):
            names = [f"For {m}: {', '.join(p.get_params())}." for m, p in processes.items()]
            raise ValueError(
                f"--set takes NAME=VALUE, not {change!r}. {' '.join(names)} For the fit: "
                f"{', '.join(_OF_THE_FIT)}."
            )
        for process in having:
            if isinstance(process.get_params()[name], bool) and _value(text) not in (True, False):
                raise ValueError(f"--set {name} takes true or false, not {text!r}.")
            process.set_params(**{name: _value(text)})
        if not having:
            settings[name] = text if name in ("objective", "sampler", "backend") else _value(text)
    return processes, settings


def _value(text: str) -> Any:
    try:
        return ast.literal_eval(text.title() if text in ("true", "false", "none") else text)
    except (ValueError, SyntaxError, TypeError):
        return text
