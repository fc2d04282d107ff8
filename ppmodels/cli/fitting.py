"""`ppmodels fit` and `ppmodels compare`: read the table, choose the task, say so, and fit."""

import json
import shlex
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import typer

import ppmodels as pp
from ppmodels.cli.families import Model, choose_models, make_processes
from ppmodels.tables.cells import is_real, listed
from ppmodels.tables.doubts import note_leaks
from ppmodels.tables.files.later import read_test, read_test_column
from ppmodels.tables.files.reading import Reading
from ppmodels.tables.files.training import TrainingFile, read_training
from ppmodels.tables.inputs import check_table
from ppmodels.tables.targets import as_classes, as_quantities, choose_task, note_similar_classes


@dataclass(frozen=True)
class Request:
    """The arguments that both commands take."""

    path: Path
    reading: Reading
    models: list[Model]
    likelihood: str | None
    changes: list[str]
    seed: int
    jobs: int | None
    scheduler: str | None

    def __post_init__(self) -> None:
        if self.jobs is not None and self.scheduler is not None:
            raise ValueError("Give either --jobs or --scheduler, not both.")
        if self.jobs == 0:
            raise ValueError("--jobs takes a number of processes, or -1 for one a core.")
        if not 0 <= self.seed < 2**32:
            raise ValueError(f"--seed must be from 0 to 2**32 - 1, not {self.seed}.")


class _Setup(NamedTuple):
    processes: dict[str, Any]
    task: str
    settings: dict[str, Any]  # that `compare` and the estimators both take
    notes: list[str]


def fit_file(request: Request, method: str, output: Path) -> None:
    data = read_training(request.path, request.reading)
    with _notes_before_errors(data):
        setup = _set_up(request, data)
    if "groups" in data.aside and data.aside["groups"].name not in data.features:
        setup.notes.append(
            f"Column {data.aside['groups'].name!r} identifies subjects, so it is not an input. To "
            "turn that off, add --no-groups."
        )
    from sklearn.exceptions import DataConversionWarning

    from ppmodels.estimators.base import check_arguments
    from ppmodels.estimators.encoding import TableEncoding
    from ppmodels.estimators.storing import save

    ((family, process),) = setup.processes.items()
    kind = pp.Classifier if setup.task == "classify" else pp.Regressor
    estimator = kind(process, method, random_state=request.seed, **setup.settings)
    check_arguments(estimator)  # a misspelt method is refused before anything is printed
    _describe(request.path, data, setup, err=False)
    with _workers(request), warnings.catch_warnings():
        warnings.simplefilter("ignore", DataConversionWarning)  # the notes have said it all
        weights = {"sample_weight": data.aside["weights"]} if "weights" in data.aside else {}
        estimator.fit(data.X, data.y, **weights)
    if isinstance(estimator._encoding, TableEncoding):  # so that it reads "12%" in Python too
        estimator._encoding = estimator._encoding.with_units(data.form.unit)
    save(estimator, output, notes={"file": data.form._asdict()})
    typer.echo(f"Saved {output}: {family}, by the method {method!r}.")


def compare_files(
    request: Request, test: Path | None, folds: int | None, methods: list[str] | None, err: bool
) -> tuple[Any, list[str]]:
    """The comparison, and those of its notes that were printed before the fits began."""
    data = read_training(request.path, request.reading)
    later = None if test is None else read_test(test, request.reading, data)
    with _notes_before_errors(data):
        setup = _set_up(request, data)
    facts = _facts(request.reading, data, test, setup.notes)
    if later:
        setup.notes.extend(f"In the test data: {note}" for note in later.notes + later.doubts)
    _describe(request.path, data, setup, err=err)
    first, *others = setup.processes.values()
    with _workers(request):
        result = pp.compare(
            setup.processes if others else first,
            data.X,
            data.y,
            test=None if later is None else (later.X, later.y),
            folds=folds,
            task=setup.task,
            methods=methods or None,
            seed=request.seed,
            **facts,
            **setup.settings,
        )
    return replace(result, notes=list(dict.fromkeys(setup.notes + result.notes))), setup.notes


def compare_demo(seed: int) -> Any:
    from sklearn.datasets import load_breast_cancer
    from sklearn.model_selection import train_test_split

    table = load_breast_cancer(as_frame=True)
    labels = table.target.map(dict(enumerate(table.target_names.tolist()))).rename("tumour")
    X, X_test, y, y_test = train_test_split(
        table.data, labels, test_size=0.5, stratify=labels, random_state=0
    )
    typer.echo("Wisconsin breast cancer: fitting on half of the rows.", err=True)
    held_out, progress = (X_test, y_test), sys.stderr.isatty()
    return pp.compare(
        pp.Network(), X, y, test=held_out, task="classify", seed=seed, progress=progress
    )


def show(result: Any, as_json: bool, report: Path | None, told: Sequence[str] = ()) -> None:
    """Print the result first, so that a report that fails does not lose it."""
    if as_json:
        typer.echo(json.dumps(result.to_dict(), allow_nan=False))
    else:
        typer.echo(replace(result, notes=[note for note in result.notes if note not in told]))
    if report is not None:
        written = pp.write_report(result, report, command=shlex.join(["ppmodels", *sys.argv[1:]]))
        typer.echo(f"Wrote {written}.", err=True)


def _facts(
    reading: Reading, data: TrainingFile, test: Path | None, notes: list[str]
) -> dict[str, Any]:
    """The arguments of `compare` that say more of each row."""
    from ppmodels.comparison.groups import number_groups
    from ppmodels.comparison.row_facts import note_subjects

    facts: dict[str, Any] = dict(data.aside)
    is_assumed = reading.groups is None and "groups" in facts
    if is_assumed:
        name = facts["groups"].name
        notes.append(note_subjects(name, is_input=name in data.features))
    for flag in data.aside:
        try:
            later = [] if test is None else [read_test_column(test, reading, data, flag)]
            facts[flag] = pd.concat([facts[flag], *later])
        except ValueError:
            if flag != "groups" or not is_assumed:
                raise
            del facts[flag]  # the test rows do not say whose they are
    if is_assumed and "groups" in facts:  # a row with no subject is a group of its own
        labels = facts["groups"]
        facts["groups"] = pd.Series(number_groups(labels), name=labels.name)
    groups = facts.get("groups", False if reading.groups is False else None)
    return {"groups": groups, "time": facts.get("time"), "sample_weight": facts.get("weights")}


@contextmanager
def _notes_before_errors(data: TrainingFile) -> Iterator[None]:
    """How the file was read is often the cause."""
    try:
        yield
    except ValueError:
        for note in data.notes:
            typer.echo(note, err=True)
        raise


def _set_up(request: Request, data: TrainingFile) -> _Setup:
    """Only here is torch loaded, so a bad file is refused without that wait."""
    from ppmodels.process.contract import check_task

    models = choose_models(request.models, data.has_sequences)
    processes, settings = make_processes(models, request.likelihood, request.changes)
    task, notes = request.reading.task, list(data.notes)
    if task is None and not is_real(data.y):
        task = "classify"
    elif task is None:
        task, assumption = choose_task(data.y.to_frame(), processes.values(), "Use --task")
        notes.append(assumption)
    for process in processes.values():
        check_task(process, task)
    if task == "classify":
        targets, classes = as_classes(data.y, len(data.y))
        notes += note_similar_classes(classes)
    else:
        targets = as_quantities(data.y.to_frame())
    if not data.has_sequences:
        by_position = not all(process.standardise_inputs for process in processes.values())
        notes += check_table(data.X, None, by_position=by_position)[1]
        notes += note_leaks(data.X, targets, task)
    settings |= {"n_jobs": request.jobs, "progress": sys.stderr.isatty()}
    return _Setup(processes, task, settings, notes)


def _describe(path: Path, data: TrainingFile, setup: _Setup, *, err: bool) -> None:
    """Print what was read, and the notes."""
    things = "sequences" if data.has_sequences else "rows"
    kind = f"classify, {data.y.nunique()} classes" if setup.task == "classify" else setup.task
    numbers = [name for name, column in data.features.items() if is_real(column)]
    texts = [name for name in data.features if name not in numbers]
    facts = {
        "numbers": listed(numbers, 12),
        "symbols" if data.has_sequences else "categories": listed(texts, 12),
        "target": f"{data.y.name!r} ({kind})",
        **{flag: repr(column.name) for flag, column in data.aside.items()},
        "dropped": listed(data.dropped, 12),
    }
    features = data.features.shape[1]
    heading = f"Read {path}: {len(data.y)} {things}, {features} feature{'s' * (features > 1)}."
    lines = [f"  {name + ':':12}{text}" for name, text in facts.items() if text]
    typer.echo("\n".join([heading, *lines, *setup.notes, ""]), err=err)


def _workers(request: Request) -> AbstractContextManager[None]:
    from ppmodels.inference.parallel.cluster import dask_cluster

    return nullcontext() if request.scheduler is None else dask_cluster(request.scheduler)
