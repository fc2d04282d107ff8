"""`ppmodels compare` and `ppmodels demo`."""

import json
import shlex
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import typer

import ppmodels as pp
from ppmodels.cli.training import Training
from ppmodels.tables.files.data import read_test, read_training


def compare_files(
    training: Training, test: Path | None, folds: int | None, methods: list[str] | None, err: bool
) -> tuple[Any, list[str]]:
    """The comparison, and those of its notes that were printed before the fits began."""
    data = read_training(training.path, training.reading)
    later = None if test is None else read_test(test, training.reading, data)
    problem = training.pose(data)
    problem.notes.extend(f"In {test}: {note}" for note in (later.notes if later else []))
    training.tell(data, problem, err=err)
    first, *others = problem.processes.values()
    with training.workers():
        result = pp.compare(
            problem.processes if others else first,
            data.X,
            data.y,
            test=None if later is None else (later.X, later.y),
            folds=folds,
            task=problem.task,
            methods=methods or None,
            seed=training.seed,
            **problem.settings,
        )
    return replace(result, notes=list(dict.fromkeys(problem.notes + result.notes))), problem.notes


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
