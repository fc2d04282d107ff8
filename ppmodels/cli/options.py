"""The arguments and options that the commands share."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer


class Task(StrEnum):
    classify = "classify"
    regress = "regress"


class Likelihood(StrEnum):
    normal = "normal"
    student_t = "student_t"
    lognormal = "lognormal"
    poisson = "poisson"
    negative_binomial = "negative_binomial"
    zero_inflated = "zero_inflated"
    mixture = "mixture"


class Mark(StrEnum):
    point = "point"
    comma = "comma"


MARKS = {Mark.point: ".", Mark.comma: ",", None: None}


def option(name: str, metavar: str | None, help: str) -> Any:
    return typer.Option(name, metavar=metavar, help=help, show_default=False)


DataFile = Annotated[
    Path,
    typer.Argument(
        metavar="DATA", help="A table: CSV or other text, xlsx, Parquet, Feather, Stata or ARFF."
    ),
]
Target = Annotated[
    str | None, option("--target", "COLUMN", "What to predict; the last column by default.")
]
GivenTask = Annotated[Task | None, option("--task", None, "Inferred from the target by default.")]
Changes = Annotated[
    list[str] | None,
    option("--set", "NAME=VALUE", "A setting, such as hidden=32,8 or num_samples=2000."),
]
GivenLikelihood = Annotated[
    Likelihood | None,
    option("--likelihood", None, "Of a regression; by default the normal, or one for counts."),
]
Weights = Annotated[
    str | None, option("--weights", "COLUMN", "How much each row counts; 3 is the row three times.")
]
Seed = Annotated[int, option("--seed", "N", "Seed for all that is random; 0 by default.")]
Report = Annotated[Path | None, option("--report", "FILE.html", "Also write a page with plots.")]
AsJson = Annotated[bool, option("--json", None, "Print one JSON object instead of a table.")]
Jobs = Annotated[
    int | None, option("--jobs", "N", "Share the work among N processes; -1 for one a core.")
]
Scheduler = Annotated[
    str | None, option("--scheduler", "ADDRESS", "Share the work among a Dask cluster's workers.")
]

Drop = Annotated[list[str] | None, option("--drop", "COLUMN", "Leave a column out.")]
Categorical = Annotated[
    list[str] | None,
    option("--categorical", "COLUMN", "Take a column's cells as categories, exactly as written."),
]
Missing = Annotated[
    list[str] | None, option("--missing", "TEXT", "Another spelling of a missing value.")
]
Header = Annotated[
    bool | None,
    option("--header/--no-header", None, "Whether a row names the columns; inferred by default."),
]
Decimal = Annotated[
    Mark | None, option("--decimal", None, "The decimal mark, where the numbers leave it open.")
]
Encoding = Annotated[str, option("--encoding", "NAME", "Of a text file; utf-8 by default.")]
Sheet = Annotated[
    str | None, option("--sheet", "NAME", "Of a workbook; the first visible table by default.")
]
Symbols = Annotated[
    bool | None,
    option("--symbols/--numbers", None, "What a sequence's lone channel is; inferred by default."),
]
