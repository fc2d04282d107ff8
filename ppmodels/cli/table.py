"""Read a file's columns by name, for training or as a fit has read them before."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from ppmodels.cli.grid import read_grid
from ppmodels.cli.layout import Layout, find_table
from ppmodels.cli.notation import plain_numbers
from ppmodels.cli.reading import Form, Reading
from ppmodels.tables.cells import listed, loosely, read_numbers
from ppmodels.tables.column_kinds import ID_NAME

SEQUENCE_KEYS = ("sequence", "step")
_INDEX_NAME = re.compile(r"(?i:#|idx|index|level_0|no\.?|row[ _.]?(names?|num|number)?|obs)|X")
_SAVED_INDEX = re.compile(r"Unnamed: 0(\.\d+)?|\.\.\.1")


class Table(NamedTuple):
    cells: pd.DataFrame  # text, with numbers written plainly; no column that was dropped
    form: Form
    categorical: list[str]
    dropped: list[str]
    notes: list[str]


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Say which file an error is about."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error


def read_table(path: Path, reading: Reading) -> Table:
    grid = read_grid(path, reading.encoding, reading.sheet, limited=True)
    layout = find_table(grid, reading.header)
    cells, notes = _with_keys(layout.cells), layout.notes
    if cells.shape[1] == 1:
        raise ValueError(
            f"There is only one column, {cells.columns[0][:60]!r}. Separate the features and the "
            "target by commas, semicolons, tabs or spaces."
        )
    if not layout.named:
        notes.append("There is no header, so the columns go by their numbers (see --header).")
    drop = [name for given in reading.drop for name in _columns(cells, given, "--drop")]
    categorical = [n for g in reading.categorical for n in _columns(cells, g, "--categorical")]
    target = _target(cells, reading.target, drop)
    features = [name for name in cells if name not in (target, *drop, *categorical)]
    if is_long_form(cells):
        features = [name for name in features if name not in SEQUENCE_KEYS]
    labels = [name for name in features if _labels_rows(cells[name], layout, len(features))]
    notes += [
        f"Dropped column {name!r}, which labels the rows. If it is a measurement, name it so."
        for name in labels
    ]
    kept = cells.drop(columns=drop + labels)
    verbatim = [*categorical, *["sequence"] * is_long_form(cells)]
    kept, decimal, remarks = _plain(kept, verbatim, grid.separator, reading, None)
    form = Form(list(cells.columns), layout.named, target, decimal, reading.missing)
    return Table(kept, form, categorical, list(dict.fromkeys(drop + labels)), notes + remarks)


def read_again(
    path: Path, reading: Reading, form: Form, numbers: list[str], texts: list[str]
) -> tuple[pd.DataFrame, list[str]]:
    """The cells of these columns, and notes. Unless the target is among them, no row is lost."""
    wanted = [*numbers, *texts]
    lone_commas = len(wanted) == 1 and (reading.decimal or form.decimal) == ","
    grid = read_grid(path, reading.encoding, reading.sheet, limited=False, lone_commas=lone_commas)
    header = reading.header
    if header is None and len(grid.cells) == 1 and not form.named:
        header = False
    expected = wanted if form.named else []
    layout = find_table(grid, header, expected, every_row=form.target not in wanted)
    if layout.named and form.named:
        cells, notes = _by_name(layout.cells, wanted), layout.notes
    else:
        cells, note = _by_position(layout, form, wanted)
        notes = [*layout.notes, note]
    reading = Reading(missing=(*form.missing, *reading.missing), decimal=reading.decimal)
    cells, _, remarks = _plain(cells, texts, grid.separator, reading, form.decimal)
    return cells, notes + remarks


def is_long_form(cells: pd.DataFrame) -> bool:
    return set(SEQUENCE_KEYS) <= set(cells.columns)


def _with_keys(cells: pd.DataFrame) -> pd.DataFrame:
    renamed = cells.rename(columns=lambda n: n.lower() if n.lower() in SEQUENCE_KEYS else n)
    return renamed if is_long_form(renamed) and renamed.columns.is_unique else cells


def _target(cells: pd.DataFrame, given: str | None, drop: list[str]) -> str:
    keys = SEQUENCE_KEYS if is_long_form(cells) else ()
    candidates = [name for name in cells if name not in (*drop, *keys)]
    if len(candidates) < 2:
        raise ValueError(f"A feature and a target are needed, beside {listed([*keys, *drop])}.")
    target = candidates[-1] if given is None else _column(cells, given, "--target")
    if target not in candidates:
        raise ValueError(f"The target cannot be the column {target!r}.")
    return target


def _columns(cells: pd.DataFrame, given: str, flag: str) -> list[str]:
    """One name, or several between commas."""
    return [
        _column(cells, name, flag) for name in ([given] if given in cells else given.split(","))
    ]


def _column(cells: pd.DataFrame, given: str, flag: str) -> str:
    """By its name, whatever the case if that leaves no doubt, or by its number from 1."""
    if (name := _lookup(cells, given)) is not None:
        return name
    if given.isdecimal() and 1 <= int(given) <= cells.shape[1]:
        return str(cells.columns[int(given) - 1])
    raise ValueError(f"There is no column {given!r} for {flag}. There are: {listed(cells, 30)}.")


def _lookup(cells: pd.DataFrame, name: str) -> str | None:
    if name in cells:
        return name
    alike = [other for other in cells if loosely(other) == loosely(name)]
    return alike[0] if len(alike) == 1 else None


def _labels_rows(column: pd.Series, layout: Layout, features: int) -> bool:
    name = str(column.name)
    is_first = name == layout.cells.columns[0]
    leading = layout.cells.columns[: layout.cells.columns.get_loc(name) + 1]
    if set(leading) <= set(layout.unnamed) or _SAVED_INDEX.fullmatch(name):
        return True
    is_index = _INDEX_NAME.fullmatch(name) or (is_first and not layout.named)
    if features == 1 or len(column) < 3 or not (is_index or ID_NAME.fullmatch(name)):
        return False
    numbers, words = read_numbers(column)
    if name == "X" or not layout.named:
        # So common a name needs more proof.
        return bool(numbers.iloc[0] in (0, 1) and (numbers.diff().iloc[1:] == 1).all())
    return bool((words | (numbers % 1 == 0)).all() and column.nunique() >= 0.9 * len(column))


def _plain(
    cells: pd.DataFrame,
    verbatim: list[str],
    separator: str | None,
    reading: Reading,
    usual: str | None,
) -> tuple[pd.DataFrame, str | None, list[str]]:
    if reading.missing:
        cells = cells.mask(cells.isin(reading.missing), "")
    others = cells[[name for name in cells if name not in verbatim]]
    numbers, decimal, notes = plain_numbers(others, separator, reading.decimal, usual)
    return (
        pd.concat([numbers, cells.drop(columns=numbers.columns)], axis=1)[cells.columns],
        decimal,
        notes,
    )


def _by_name(cells: pd.DataFrame, wanted: list[str]) -> pd.DataFrame:
    found = {name: _lookup(cells, name) for name in wanted}
    # A column that is there under its own name cannot also stand for another.
    absent = [name for name, own in found.items() if own is None or (own != name and own in found)]
    if absent:
        raise ValueError(
            f"There is no column {listed(absent)}, as there was in training. There are: "
            f"{listed(cells, 30)}."
        )
    return cells[list(found.values())].set_axis(wanted, axis=1)


def _by_position(layout: Layout, form: Form, wanted: list[str]) -> tuple[pd.DataFrame, str]:
    orders = {
        "those of training": form.columns,
        "those of training, without the target": [n for n in form.columns if n != form.target],
        "the features": [name for name in form.columns if name in wanted],
    }
    cells = layout.cells.drop(columns=[n for n in layout.unnamed if n == layout.cells.columns[0]])
    filled = (cells != "").any().to_numpy().nonzero()[0]
    for width in (cells.shape[1], filled.max(initial=0) + 1):
        for meaning, names in orders.items():
            if len(names) == width and set(wanted) <= set(names):
                note = f"The columns were taken by position, as {meaning}."
                return cells.iloc[:, :width].set_axis(names, axis=1)[wanted], note
    raise ValueError(
        f"There are {cells.shape[1]} columns, but training had {len(form.columns)}, and without "
        "a header in both files they cannot be matched by name."
    )
