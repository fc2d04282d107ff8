"""Where each thing that a fit learns stands in the document.

The keys are the format, and never change. The attributes that they fill are free to.
"""

from dataclasses import dataclass
from numbers import Integral
from typing import Any

from ppmodels.estimators.base import Estimator
from ppmodels.estimators.classifier import Classifier
from ppmodels.estimators.encoding import SequenceEncoding, TableEncoding
from ppmodels.estimators.regressor import Regressor
from ppmodels.estimators.scaling import Scaling
from ppmodels.estimators.settings import Settings
from ppmodels.inference.networks.laplace import Evidence, Gaussian
from ppmodels.inference.results.posterior import Posterior
from ppmodels.process.sizes import Sizes
from ppmodels.saving.families import Record
from ppmodels.tables.columns import Column

ESTIMATORS: dict[str, type[Estimator]] = {"Classifier": Classifier, "Regressor": Regressor}


@dataclass(frozen=True)
class _Fields:
    """A dataclass as a record. The keys are listed, so that a new field is a decision."""

    kind: type
    keys: str

    def write(self, value: Any) -> Record | None:
        return None if value is None else {key: getattr(value, key) for key in self.keys.split()}

    def read(self, record: Record | None) -> Any:
        return None if record is None else self.kind(**{k: record[k] for k in self.keys.split()})


_SIZES = _Fields(Sizes, "inputs classes targets steps symbols")
_SCALING = _Fields(Scaling, "mean scale constant")
_COLUMN = _Fields(Column, "name kind has_gaps median categories pools frequencies unit extremes")
_GAUSSIAN = _Fields(Gaussian, "sites mode prior_root directions curvatures")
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


def write_state(estimator: Any) -> Record:
    """All but the processes."""
    arguments = estimator.get_params(deep=False)
    del arguments["process"]
    arguments["device"] = str(arguments["device"])
    if not isinstance(arguments["random_state"], Integral | None):
        arguments["random_state"] = estimator._settings.seed
    posterior = estimator.posterior_
    return {
        "estimator": type(estimator).__name__,
        "arguments": arguments,
        "fit": _FIT.write(estimator._settings),
        "sizes": _SIZES.write(estimator.sizes_),
        "inputs": _write_inputs(estimator),
        "target": _write_target(estimator),
        "posterior": {
            key: getattr(posterior, key)
            for key in ("samples", "backend", "diagnostics", *_POSTERIOR)
        },
        "laplace": _write_laplace(estimator),
    }


def read_state(document: Record) -> Any:
    estimator: Any = ESTIMATORS[document["estimator"]](**document["arguments"])
    estimator._settings = _FIT.read(document["fit"])
    estimator.sizes_ = _SIZES.read(document["sizes"])
    _read_inputs(estimator, document["inputs"])
    _read_target(estimator, document["target"])
    record = document["posterior"]
    estimator.posterior_ = Posterior(record["samples"], record["backend"], record["diagnostics"])
    for key in _POSTERIOR:
        setattr(estimator.posterior_, key, record[key])
    _read_laplace(estimator, document["laplace"])
    return estimator


def _write_inputs(estimator: Any) -> Record:
    encoding = estimator._encoding
    record = {
        "sizes": _SIZES.write(encoding.sizes),
        "scaling": _SCALING.write(encoding.scaling),
        "feature_count": getattr(estimator, "n_features_in_", None),
        "feature_names": getattr(estimator, "feature_names_in_", None),
    }
    if isinstance(encoding, SequenceEncoding):
        own = {"kind": "sequences", "alphabet": encoding.alphabet, "channels": encoding.channels}
    else:
        columns = encoding.columns and [_COLUMN.write(column) for column in encoding.columns]
        own = {"kind": "table", "columns": columns, "named": encoding.named}
    return own | record


def _read_inputs(estimator: Any, record: Record) -> None:
    sizes, scaling = _SIZES.read(record["sizes"]), _SCALING.read(record["scaling"])
    if record["kind"] == "sequences":
        encoding: Any = SequenceEncoding(sizes, scaling, record["alphabet"], record["channels"])
    else:
        columns = record["columns"] and tuple(Column(**column) for column in record["columns"])
        encoding = TableEncoding(sizes, scaling, columns, record["named"])
    estimator._encoding = encoding
    if record["feature_count"] is not None:
        estimator.n_features_in_ = record["feature_count"]
    if record["feature_names"] is not None:
        estimator.feature_names_in_ = record["feature_names"]


def _write_target(estimator: Any) -> Record:
    if isinstance(estimator, Regressor):
        return {"scaling": _SCALING.write(estimator._target_scaling)}
    return {
        "classes": estimator.classes_,
        "frequencies": estimator._class_frequencies,
        "log_weights": estimator._log_class_weights,
    }


def _read_target(estimator: Any, record: Record) -> None:
    if isinstance(estimator, Regressor):
        estimator._target_scaling = _SCALING.read(record["scaling"])
        return
    estimator.classes_ = record["classes"]
    estimator._class_frequencies = record["frequencies"]
    estimator._log_class_weights = record["log_weights"]


def _write_laplace(estimator: Any) -> Record | None:
    if estimator._gaussian is None:
        return None
    return {
        "gaussian": _GAUSSIAN.write(estimator._gaussian),
        "evidence": _EVIDENCE.write(estimator._evidence),
        "relevance": estimator._relevance,
    }


def _read_laplace(estimator: Any, record: Record | None) -> None:
    if record is not None:
        estimator._gaussian = _GAUSSIAN.read(record["gaussian"])
        estimator._evidence = _EVIDENCE.read(record["evidence"])
        estimator._relevance = record["relevance"]
