"""The commands and their options. Slow imports wait until a command needs them."""

import io
import sys
from pathlib import Path
from typing import Annotated

import typer

from ppmodels.cli import options as o
from ppmodels.cli.families import Model
from ppmodels.cli.messages import check_output, plain_messages
from ppmodels.tables.files.reading import Reading

app = typer.Typer(
    help="Find out whether a Bayes committee beats a single network on your table, and use it.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
_FAMILY = "The family: network by default, and hmm for sequences."


@app.command()
def demo(seed: o.Seed = 0, report: o.Report = None, as_json: o.AsJson = False) -> None:
    """Run the comparison on the breast cancer table that comes with scikit-learn."""
    with plain_messages():
        check_output(report)
        from ppmodels.cli.fitting import compare_demo, show

        show(compare_demo(seed), as_json, report)


@app.command()
def compare(
    data: o.DataFile,
    target: o.Target = None,
    test: Annotated[
        Path | None, o.option("--test", "FILE", "Score on this file instead of folds.")
    ] = None,
    folds: Annotated[
        int | None, o.option("--folds", "K", "Score on K stratified folds; 5 by default.")
    ] = None,
    groups: Annotated[
        str | None, o.option("--groups", "COLUMN", "Keep rows that share this value in one fold.")
    ] = None,
    no_groups: Annotated[
        bool, o.option("--no-groups", None, "Group neither a subject's rows nor copied rows.")
    ] = False,
    time: Annotated[
        str | None, o.option("--time", "COLUMN", "Train on earlier rows, and test on later ones.")
    ] = None,
    weights: o.Weights = None,
    models: Annotated[
        list[Model] | None, o.option("--model", None, f"{_FAMILY} Repeat it for several.")
    ] = None,
    methods: Annotated[
        list[str] | None,
        o.option("--method", "NAME", "Repeat it for each; map, laplace and committee by default."),
    ] = None,
    likelihood: o.GivenLikelihood = None,
    changes: o.Changes = None,
    task: o.GivenTask = None,
    seed: o.Seed = 0,
    report: o.Report = None,
    as_json: o.AsJson = False,
    jobs: o.Jobs = None,
    scheduler: o.Scheduler = None,
    drop: o.Drop = None,
    categorical: o.Categorical = None,
    missing: o.Missing = None,
    header: o.Header = None,
    decimal: o.Decimal = None,
    encoding: o.Encoding = "utf-8",
    sheet: o.Sheet = None,
    symbols: o.Symbols = None,
) -> None:
    """Score the MAP network, the Bayes committee and baselines on held-out rows of a table."""
    with plain_messages():
        if test is not None and folds is not None:
            raise ValueError("Give either --test or --folds, not both.")
        if test is not None and time is not None:
            raise ValueError("Give either --test or --time, not both.")
        if groups is not None and no_groups:
            raise ValueError("Give either --groups or --no-groups, not both.")
        check_output(report, data, test)
        from ppmodels.cli.fitting import Request, compare_files, show

        reading = Reading(
            target=target,
            task=_task(task, likelihood),
            drop=drop or (),
            categorical=categorical or (),
            missing=missing or (),
            header=header,
            decimal=o.MARKS[decimal],
            encoding=encoding,
            sheet=sheet,
            symbols=symbols,
            groups=False if no_groups else groups,
            time=time,
            weights=weights,
        )
        request = Request(
            data, reading, models or [], likelihood, changes or [], seed, jobs, scheduler
        )
        result, told = compare_files(request, test, folds, methods, as_json)
        show(result, as_json, report, told)


@app.command()
def fit(
    data: o.DataFile,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="MODEL", help="Where to save the model.")
    ],
    target: o.Target = None,
    no_groups: Annotated[
        bool, o.option("--no-groups", None, "Read a subject's identifier as any other column.")
    ] = False,
    weights: o.Weights = None,
    model: Annotated[Model | None, o.option("--model", None, _FAMILY)] = None,
    method: Annotated[
        str,
        o.option(
            "--method",
            "NAME",
            "committee (the default), map, laplace, ensemble, early_stopping, variational, ...",
        ),
    ] = "committee",
    likelihood: o.GivenLikelihood = None,
    changes: o.Changes = None,
    task: o.GivenTask = None,
    seed: o.Seed = 0,
    jobs: o.Jobs = None,
    scheduler: o.Scheduler = None,
    drop: o.Drop = None,
    categorical: o.Categorical = None,
    missing: o.Missing = None,
    header: o.Header = None,
    decimal: o.Decimal = None,
    encoding: o.Encoding = "utf-8",
    sheet: o.Sheet = None,
    symbols: o.Symbols = None,
) -> None:
    """Fit a model to every row of a table, and save it."""
    with plain_messages():
        check_output(output, data)
        from ppmodels.cli.fitting import Request, fit_file

        reading = Reading(
            target=target,
            task=_task(task, likelihood),
            drop=drop or (),
            categorical=categorical or (),
            missing=missing or (),
            header=header,
            decimal=o.MARKS[decimal],
            encoding=encoding,
            sheet=sheet,
            symbols=symbols,
            groups=False if no_groups else None,
            weights=weights,
        )
        models = [model] if model else []
        fit_file(
            Request(data, reading, models, likelihood, changes or [], seed, jobs, scheduler),
            method,
            output,
        )


@app.command()
def predict(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="A model that `fit` saved.")],
    data: o.DataFile,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="Standard output by default."),
    ] = None,
    missing: o.Missing = None,
    header: o.Header = None,
    decimal: o.Decimal = None,
    encoding: o.Encoding = "utf-8",
    sheet: o.Sheet = None,
) -> None:
    """Write a prediction and its uncertainty for each row of a table, as CSV."""
    with plain_messages():
        check_output(output, data, model)
        if output is not None and output.suffix.lower() == ".xlsx":
            raise ValueError(f"The predictions are CSV, so {output} would not open. Name it .csv.")
        from ppmodels.cli.predicting import predict_file
        from ppmodels.tables.files.safe_csv import write_csv

        reading = Reading(
            missing=missing or (),
            header=header,
            decimal=o.MARKS[decimal],
            encoding=encoding,
            sheet=sheet,
        )
        write_csv(predict_file(model, data, reading), output)


def _task(task: o.Task | None, likelihood: str | None) -> str | None:
    if likelihood is None:
        return task and task.value
    if task is o.Task.classify:
        raise ValueError("--likelihood is for regression, so it cannot go with --task classify.")
    return "regress"


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a label must not cost a finished run
    app(prog_name="ppmodels")
