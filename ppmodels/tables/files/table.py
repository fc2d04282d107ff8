"""Read a file's columns by name, for training or as a fit has read them before."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from ppmodels.tables.cells import listed, loosely, read_numbers, refuse_cells
from ppmodels.tables.files.grid import Lone, read_grid
from ppmodels.tables.files.layout import find_table
from ppmodels.tables.files.notation import Plain, plain_numbers, with_mark
from ppmodels.tables.files.positions import by_position
from ppmodels.tables.files.reading import Form, Reading
from ppmodels.tables.files.row_labels import counts_from_start, find_row_labels

SEQUENCE_KEYS = ("sequence", "step")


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
    layout = find_table(grid, reading.header, reading.missing)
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
    declared = set(categorical) - {target, *drop}
    labels = find_row_labels(layout._replace(cells=cells), features, len(declared))
    notes += [
        f"Dropped column {name!r}, which labels the rows. If it is a measurement, give it a name "
        "such as 'time'."
        for name in labels
    ]
    kept = cells.drop(columns=drop + labels)
    verbatim = [*categorical, *["sequence"] * is_long_form(cells)]
    plain, unmatched = _plain(kept, verbatim, grid.separator, reading, None)
    notes += plain.notes + [f"No cell matches --missing {text!r}." for text in unmatched]
    form = Form(
        list(cells.columns),
        layout.named,
        target,
        plain.decimal,
        reading.missing,
        plain.per_cents,
        layout.units,
        counts_from_start(cells.iloc[:, 0]),
    )
    return Table(plain.cells, form, categorical, list(dict.fromkeys(drop + labels)), notes)


def read_again(
    path: Path,
    reading: Reading,
    form: Form,
    numbers: list[str],
    texts: list[str],
    categories: Collection[str],
) -> tuple[pd.DataFrame, list[str]]:
    """The cells of these columns, and notes. Unless the target is among them, no row is lost."""
    wanted, missing = [*numbers, *texts], (*form.missing, *reading.missing)
    commas = (reading.decimal or form.decimal) == ","
    lone = Lone([*wanted * form.named, *categories], commas) if len(wanted) == 1 else None
    grid = read_grid(path, reading.encoding, reading.sheet, limited=False, lone=lone)
    header = reading.header
    if header is None and len(grid.cells) == 1 and not form.named:
        header = False
    expected, every_row = wanted if form.named else [], form.target not in wanted
    layout = find_table(grid, header, missing, expected, every_row=every_row, units=form.units)
    if layout.named and form.named:
        cells, notes = _by_name(layout.cells, wanted), list[str]()
    else:
        cells, notes = by_position(layout, form, wanted)
    reading = Reading(missing=missing, decimal=reading.decimal)
    plain, _ = _plain(cells, texts, grid.separator, reading, form.decimal)
    for name in numbers:
        if (name in form.per_cents) != (name in plain.per_cents):
            problem = (
                "has no % sign, but training had per cents. Write them alike, as in 50%"
                if name in form.per_cents
                else "is in per cents, but training had no % sign. Write it as in training"
            )
            refuse_cells(cells[name], read_numbers(plain.cells[name])[0].notna(), problem)
    return plain.cells, layout.notes + notes + plain.notes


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


def _plain(
    cells: pd.DataFrame,
    verbatim: list[str],
    separator: str | None,
    reading: Reading,
    usual: str | None,
) -> tuple[Plain, list[str]]:
    """The cells with numbers written plainly and gaps empty; and the --missing that match none."""
    unmatched = [text for text in reading.missing if not (cells == text).any(axis=None)]
    if reading.missing:
        cells = cells.mask(cells.isin(reading.missing), "")
    others = cells[[name for name in cells if name not in verbatim]]
    plain = plain_numbers(others, separator, reading.decimal, usual)
    numbers, matched = _without_codes(plain.cells, reading.missing, plain.decimal or ".")
    cells = pd.concat([numbers, cells.drop(columns=numbers.columns)], axis=1)[cells.columns]
    if separator is None:
        cells = cells.map(str).astype(object)  # a workbook's numbers need no marking from here on
    return plain._replace(cells=cells), [text for text in unmatched if text not in matched]


def _without_codes(
    cells: pd.DataFrame, missing: Sequence[str], mark: str
) -> tuple[pd.DataFrame, list[str]]:
    """Empty the cells that equal a numeric spelling of a gap, and list those that matched."""
    spelt = pd.Series([with_mark(text, mark) for text in missing], missing, dtype=object)
    codes = pd.to_numeric(spelt, errors="coerce").dropna()
    if codes.empty or cells.empty:
        return cells, []
    values = cells.apply(pd.to_numeric, errors="coerce")
    matched = [text for text, code in codes.items() if (values == code).any(axis=None)]
    return cells.mask(values.isin(codes.tolist()), ""), matched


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
