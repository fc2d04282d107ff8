"""`save`, and where each thing that a fit learns stands in the file's document.

The keys are the format, and never change. The attributes that they fill are free to.
"""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from importlib import metadata
from numbers import Integral
from pathlib import Path
from typing import Any

from sklearn.base import is_regressor
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from ppmodels.estimators.conditioning import Conditioning
from ppmodels.estimators.encoding import ArrayEncoding, SequenceEncoding, TableEncoding
from ppmodels.estimators.fits import Fit
from ppmodels.estimators.members import last_member_outputs
from ppmodels.estimators.moderated import ModeratedFit
from ppmodels.estimators.reshaping import Warp, Widening
from ppmodels.estimators.scaling import Scaling
from ppmodels.estimators.target import Target
from ppmodels.estimators.training import Settings, sampler_name
from ppmodels.estimators.wild_cells import WildCells
from ppmodels.inference.files import container
from ppmodels.inference.files.values import to_json
from ppmodels.inference.networks.laplace import Evidence, ModeGaussian
from ppmodels.inference.results.posterior import Posterior
from ppmodels.process.contract import Process
from ppmodels.process.plain import as_process
from ppmodels.process.sizes import Sizes
from ppmodels.processes.module import Module
from ppmodels.saving.families import Record, describe
from ppmodels.saving.lookalikes import rows_like
from ppmodels.saving.probe import probe
from ppmodels.tables.columns import Column

FORMAT = container.Format("model", 3)


@dataclass(frozen=True)
class _Fields:
    """A dataclass as a record. The keys are listed, so that a new field is a decision.

    Where a field has another name than its key, it is listed as key=field.
    """

    kind: type
    keys: str

    def write(self, value: Any) -> Record | None:
        return None if value is None else {key: getattr(value, name) for key, name in self._names()}

    def read(self, record: Record | None) -> Any:
        return record and self.kind(**{name: record[key] for key, name in self._names()})

    def _names(self) -> list[tuple[str, str]]:
        return [(entry.split("=")[0], entry.split("=")[-1]) for entry in self.keys.split()]


_SIZES = _Fields(Sizes, "inputs classes targets steps symbols shape dtype")
_SCALING = _Fields(Scaling, "mean scale constant")
_CONDITIONING = {
    "wild_cells": _Fields(WildCells, "fences replacements"),
    "widening": _Fields(Widening, "directions spreads reach"),
    "warp": _Fields(Warp, "inputs centre width mean scale"),
}
_COLUMN = _Fields(Column, "name kind has_gaps median categories pools frequencies unit extremes")
_GAUSSIAN = _Fields(ModeGaussian, "sites mode prior_root=root directions curvatures")
_EVIDENCE = _Fields(
    Evidence,
    "log_evidence log_likelihood log_occam_factor weights well_determined log_equivalent_modes "
    "curvature",
)
# Nothing about the machine: the one that loads the file may lack that device.
_FIT = _Fields(
    Settings,
    "method objective sampler num_chains num_warmup num_samples validation_fraction autoguide "
    "batch_size seed",
)
_POSTERIOR = ("statistics", "seconds", "log_evidence", "log_evidence_error")


def save(
    estimator: Any, path: str | os.PathLike[str], notes: Mapping[str, Any] | None = None
) -> None:
    """Write a fitted estimator, and any plain `notes` of the caller's, to one file."""
    check_is_fitted(estimator)
    if not type(estimator).__module__.startswith(f"{__package__}."):
        raise ValueError(
            f"{type(estimator).__name__} is a subclass, whose code a file cannot hold. Only a "
            "Classifier or a Regressor can be saved; use pickle for others."
        )
    arguments, settings, fit = (
        estimator.get_params(deep=False),
        estimator._settings,
        estimator._result,
    )
    given = arguments.pop("process")
    arguments |= {"device": str(arguments["device"]), "sampler": sampler_name(arguments["sampler"])}
    if not isinstance(arguments["random_state"], Integral | None):
        arguments["random_state"] = settings.seed
    document = {
        "written_by": _release(),
        "estimator": type(estimator).__name__,
        "arguments": arguments,
        "fit": _FIT.write(replace(settings, sampler=sampler_name(settings.sampler))),
        "sizes": _SIZES.write(fit.sizes),
        "inputs": _write_inputs(estimator),
        "target": _write_target(estimator),
        "posterior": {
            key: getattr(fit.posterior, key)
            for key in ("samples", "backend", "diagnostics", *_POSTERIOR)
        },
        "laplace": _write_laplace(fit),
        "process": describe(fit.process),
        "process_argument": None
        if given is None
        else describe(as_process(given), with_tensors=False),
        "probe": probe(partial(probed_outputs, fit), fit.sizes, estimator._lookalikes),
        "notes": dict(notes or {}),
    }
    arrays: container.Arrays = {}
    container.write(Path(path), FORMAT, to_json(document, arrays), arrays)


def lookalikes(process: Process, x: Tensor) -> Tensor | None:
    """Rows for the probe. Only a module sees the data in their own units, and needs them."""
    return rows_like(x, process._habits.symbols) if isinstance(process, Module) else None


def probed_outputs(
    fit: Fit, x: Tensor, rounded: Callable[[Tensor], Tensor] | None = None
) -> Tensor:
    """One member's, from rows that have yet to pass through any frozen layers."""
    habits = fit.process._habits if isinstance(fit.process, Module) else None
    if rounded and habits and habits.is_single and habits.is_split:
        x = x.where((x == x.round()).all(0), rounded(x))  # whole numbers may be indices
        features = rounded(fit.process.features(x))
    else:
        features = fit.process.features(x)
    return last_member_outputs(fit.process, fit.sizes, fit.posterior.samples, features)


def upgraded(document: Record, version: int) -> Record:
    """A document of any earlier format, as the present one would say the same."""
    if version < 2:
        added = {"inputs": _CONDITIONING, "target": ["knee"]}
        document |= {part: dict.fromkeys(keys) | document[part] for part, keys in added.items()}
    if version < 3:
        for part in (document, document["inputs"]):
            part["sizes"] |= {"shape": None, "dtype": None}
    return document


def restore(estimator: Any, process: Process, document: Record) -> None:
    """Give a new estimator all that the saved one had learnt, with this process as fitted."""
    estimator._settings = _FIT.read(document["fit"])
    estimator.process_, estimator.sizes_ = process, _SIZES.read(document["sizes"])
    _read_inputs(estimator, document["inputs"])
    _read_target(estimator, document["target"])
    if isinstance(process, Module) and document["probe"]:
        estimator._lookalikes = document["probe"]["x"]
    record = document["posterior"]
    posterior = Posterior(record["samples"], record["backend"], record["diagnostics"])
    for key in _POSTERIOR:
        setattr(posterior, key, record[key])
    fit = Fit(process, estimator.sizes_, posterior)
    estimator._result = _read_laplace(fit, document["laplace"])


def _release() -> str | None:
    try:
        return metadata.version("ppmodels")
    except metadata.PackageNotFoundError:
        return None


def _write_inputs(estimator: Any) -> Record:
    encoding = estimator._encoding
    record = {
        "sizes": _SIZES.write(encoding.sizes),
        "scaling": _SCALING.write(encoding.scaling),
        **{k: step.write(getattr(encoding.conditioning, k)) for k, step in _CONDITIONING.items()},
        "feature_count": getattr(estimator, "n_features_in_", None),
        "feature_names": getattr(estimator, "feature_names_in_", None),
    }
    if isinstance(encoding, SequenceEncoding):
        own = {"kind": "sequences", "alphabet": encoding.alphabet, "channels": encoding.channels}
    elif isinstance(encoding, ArrayEncoding):
        own = {"kind": "arrays", "names": encoding.names}
    else:
        columns = encoding.columns and [_COLUMN.write(column) for column in encoding.columns]
        own = {"kind": "table", "columns": columns, "named": encoding.named}
    return own | record


def _read_inputs(estimator: Any, record: Record) -> None:
    sizes, scaling = _SIZES.read(record["sizes"]), _SCALING.read(record["scaling"])
    if record["kind"] == "sequences":
        encoding: Any = SequenceEncoding(sizes, scaling, record["alphabet"], record["channels"])
    elif record["kind"] == "arrays":
        encoding = ArrayEncoding(sizes, record["names"])
    else:
        columns = record["columns"] and tuple(Column(**column) for column in record["columns"])
        encoding = TableEncoding(sizes, scaling, columns, record["named"])
    steps = {key: step.read(record[key]) for key, step in _CONDITIONING.items()}
    estimator._encoding = replace(encoding, conditioning=Conditioning(**steps))
    if record["feature_count"] is not None:
        estimator.n_features_in_ = record["feature_count"]
    if record["feature_names"] is not None:
        estimator.feature_names_in_ = record["feature_names"]


def _write_target(estimator: Any) -> Record:
    if is_regressor(estimator):
        return {
            "scaling": _SCALING.write(estimator._target.scaling),
            "knee": estimator._target.knee,
        }
    return {
        "classes": estimator.classes_,
        "frequencies": estimator._class_frequencies,
        "log_weights": estimator._log_class_weights,
    }


def _read_target(estimator: Any, record: Record) -> None:
    if is_regressor(estimator):
        scaling, knee = _SCALING.read(record["scaling"]), record["knee"]
        estimator._target = Target.saved(estimator.process_, scaling, knee)
        return
    estimator.classes_ = record["classes"]
    estimator._class_frequencies = record["frequencies"]
    estimator._log_class_weights = record["log_weights"]


def _write_laplace(fit: Fit) -> Record | None:
    if fit.evidence is None:
        return None
    return {
        "gaussian": _GAUSSIAN.write(fit.gaussian if isinstance(fit, ModeratedFit) else None),
        "evidence": _EVIDENCE.write(fit.evidence),
        "relevance": fit.relevance,
    }


def _read_laplace(fit: Fit, record: Record | None) -> Fit:
    if record is None:
        return fit
    fit = replace(fit, evidence=_EVIDENCE.read(record["evidence"]), relevance=record["relevance"])
    gaussian = _GAUSSIAN.read(record["gaussian"])
    return fit if gaussian is None else ModeratedFit(**vars(fit), gaussian=gaussian)
