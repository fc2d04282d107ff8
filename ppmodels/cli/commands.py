"""`ppmodels compare` and `ppmodels demo`. Slow imports wait until a command needs them."""

import json
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

import ppmodels as pp

app = typer.Typer(
    help="Find out whether a Bayes committee beats a single network on your table.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


class Model(StrEnum):
    network = "network"


class Task(StrEnum):
    classify = "classify"
    regress = "regress"


class FurtherMethod(StrEnum):
    ensemble = "ensemble"


Seed = Annotated[int, typer.Option(metavar="N", help="Seed for the folds and the fits.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object instead of a table.")]


@app.command()
def compare(
    data: Annotated[Path, typer.Argument(help="A CSV file whose first line names the columns.")],
    target: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="What to predict; the last by default.")
    ] = None,
    test: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Score on this file instead of folds.")
    ] = None,
    folds: Annotated[
        int | None, typer.Option(metavar="K", help="Score on K stratified folds; 5 by default.")
    ] = None,
    model: Annotated[Model, typer.Option(help="The family to fit.")] = Model.network,
    task: Annotated[Task | None, typer.Option(help="Inferred from the target by default.")] = None,
    also: Annotated[
        list[FurtherMethod] | None,
        typer.Option(metavar="ensemble", help="A further method to score."),
    ] = None,
    seed: Seed = 0,
    as_json: AsJson = False,
) -> None:
    """Score the MAP network and the Bayes committee on held-out rows of a table."""
    with _plain_messages():
        if test is not None and folds is not None:
            raise ValueError("Give either --test or --folds, not both.")
        from .table import read_tables

        (X, y), held_out = read_tables(data, test, target)
        methods = ["map", *(method.value for method in also or []), "committee"]
        settings = {"test": held_out, "folds": folds, "task": task and task.value}
        _print_comparison(X, y, as_json, methods=methods, seed=seed, **settings)


@app.command()
def demo(seed: Seed = 0, as_json: AsJson = False) -> None:
    """Run the comparison on the breast cancer table that comes with scikit-learn."""
    with _plain_messages():
        from sklearn.datasets import load_breast_cancer
        from sklearn.model_selection import train_test_split

        table = load_breast_cancer(as_frame=True)
        labels = table.target.map(dict(enumerate(table.target_names.tolist()))).rename("tumour")
        X, X_test, y, y_test = train_test_split(
            table.data, labels, test_size=0.5, stratify=labels, random_state=0
        )
        typer.echo("Wisconsin breast cancer: fitting on half of the rows.", err=True)
        _print_comparison(X, y, as_json, test=(X_test, y_test), task="classify", seed=seed)


def main() -> None:
    app(prog_name="ppmodels")


def _print_comparison(X: Any, y: Any, as_json: bool, **settings: Any) -> None:
    result = pp.compare(pp.Network(), X, y, progress=sys.stderr.isatty(), **settings)
    typer.echo(json.dumps(result.to_dict(), allow_nan=False) if as_json else result)


@contextmanager
def _plain_messages() -> Iterator[None]:
    """Turn warnings, bad input and Ctrl-C into single lines on standard error."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: typer.echo(f"Warning: {message}", err=True)
        try:
            yield
        except ValueError as error:
            typer.echo(f"Error: {error}", err=True)
            raise typer.Exit(2) from error
        except KeyboardInterrupt:
            typer.echo("Interrupted.", err=True)
            raise typer.Exit(130) from None
