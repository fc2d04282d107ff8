"""`ppmodels compare` and `ppmodels demo`. Slow imports wait until a command needs them."""

import ast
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
    model: Annotated[
        Model | None,
        typer.Option(help="The family to fit: network by default, and hmm for sequences."),
    ] = None,
    changes: Annotated[
        list[str] | None,
        typer.Option(
            "--set", metavar="NAME=VALUE", help="A setting of the family, such as hidden=32,8."
        ),
    ] = None,
    symbols: Annotated[
        bool | None,
        typer.Option(
            "--symbols/--numbers", help="What a sequence's lone channel holds; inferred by default."
        ),
    ] = None,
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
        process, (X, y), held_out = _read(data, test, target, model, changes or [], symbols)
        methods = ["map", *(method.value for method in also or []), "committee"]
        settings = {"test": held_out, "folds": folds, "task": task and task.value}
        _print_comparison(process, X, y, as_json, methods=methods, seed=seed, **settings)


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
        settings = {"test": (X_test, y_test), "task": "classify", "seed": seed}
        _print_comparison(pp.Network(), X, y, as_json, **settings)


def main() -> None:
    app(prog_name="ppmodels")


def _read(
    data: Path,
    test: Path | None,
    target: str | None,
    model: Model | None,
    changes: list[str],
    symbols: bool | None,
) -> tuple[Any, Any, Any]:
    """The process, its training data and its test data."""
    from .long_form import is_long_form, read_long_form
    from .table import read_cells, read_rows

    table = read_cells(data)
    if model is Model.hmm or (model is None and is_long_form(table)):
        sequences = read_long_form(table, test, target, symbols)
        return _process(Model.hmm, changes), *sequences
    if is_long_form(table):
        raise ValueError(
            f"{data} holds sequences, which --model {model} would take for unrelated rows. Use "
            "--model hmm, or rename the column 'sequence' if it is a feature."
        )
    if symbols is not None:
        raise ValueError("--symbols and --numbers are for sequences, with --model hmm.")
    training, held_out = read_rows(table, test, target)
    return _process(model or Model.network, changes), training, held_out


def _process(model: Model, changes: list[str]) -> Any:
    process = getattr(pp, FAMILIES[model])()
    if model is Model.perceptron:
        process.set_params(noise=1.0)  # few real tables can be separated
    for change in changes:
        name, equals, text = (part.strip() for part in change.partition("="))
        if not equals or name not in process.get_params():
            names = ", ".join(process.get_params())
            raise ValueError(f"--set takes NAME=VALUE, not {change!r}. For {model}: {names}.")
        try:
            value = ast.literal_eval(text.title() if text in ("true", "false", "none") else text)
        except (ValueError, SyntaxError):
            value = text
        process.set_params(**{name: value})
    return process


def _print_comparison(process: Any, X: Any, y: Any, as_json: bool, **settings: Any) -> None:
    result = pp.compare(process, X, y, progress=sys.stderr.isatty(), **settings)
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
