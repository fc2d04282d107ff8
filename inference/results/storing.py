"""A posterior's file, and the part of it that holds the run. docs/saving.md lists the keys."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..files import container
from ..files.values import from_json, to_json
from ..model.joint import LogJoint
from ..samplers.base import Sampler
from .fingerprint import difference, fingerprint
from .runs import ChainRun, ExactRun, Run
from .snapshot import Record, SavedChains, Snapshot

FORMAT = container.Format("posterior", 1)


def write(path: Path, document: Record) -> None:
    arrays: container.Arrays = {}
    container.write(path, FORMAT, to_json(document, arrays), arrays)


@contextmanager
def reading(path: Path) -> Iterator[Record]:
    document, arrays, _ = container.read(path, FORMAT)
    try:
        yield from_json(document, arrays)
    except (AttributeError, LookupError, TypeError) as error:
        raise ValueError(
            f"{path} does not follow the format of a saved posterior, although its checksum is "
            f"right ({type(error).__name__}: {error}). Was it written by another program?"
        ) from error


def run_record(run: Run) -> Record:
    record = {"z": run.z, "diagnostics": run.diagnostics, "advice": run.advice}
    chains = None
    if isinstance(run, ChainRun):
        chains = {"thin": run.thin, "made": run.made, "progress": run.progress}
        chains["snapshot"] = vars(run.snapshot())  # type: ignore[assignment]
    return record | {"model": fingerprint(run.joint, run.z), "chains": chains}


def restored_run(path: Path, document: Record, joint: LogJoint, sampler: Sampler | None) -> Run:
    """The saved run on this model, which must be the one that it had."""
    if (record := document["run"]) is None:
        raise ValueError(
            f"{path} holds draws alone, which cannot be checked against a model: they were an "
            "estimator's, or had been pickled. Load it with no model. To predict with an "
            "estimator later, use its own `save` and pp.load."
        )
    if fault := difference(record["model"], joint, record["z"]):
        raise ValueError(f"{path} was saved for {fault}.")
    parts = {key: record[key] for key in ("z", "diagnostics", "advice")}
    shared = ("backend", "statistics", "log_evidence", "log_evidence_error")
    parts |= {key: document[key] for key in shared}
    if (chains := record["chains"]) is None:
        return (Run if joint.size else ExactRun)(joint, **parts)
    saved = SavedChains(Snapshot(**chains["snapshot"]), joint, sampler)
    counts = {key: chains[key] for key in ("thin", "made", "progress")}
    return ChainRun(joint, **parts, chains=saved, **counts)
