"""Read a training file as features and a target."""

from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from ppmodels.tables.cells import (
    as_categories,
    as_text,
    find_column,
    is_categorical,
    is_real,
    listed,
    read_numbers,
)
from ppmodels.tables.column_kinds import Settled, settle_columns, spells_a_number_twice
from ppmodels.tables.doubts import note_sentinels
from ppmodels.tables.files.cleaning import (
    drop_unlabelled,
    find_marks,
    without_missing,
    without_totals,
)
from ppmodels.tables.files.formats import naming, open_table
from ppmodels.tables.files.layout import NamedCells, find_table
from ppmodels.tables.files.long_form import KEYS, gather, label_sequences, order_steps, with_keys
from ppmodels.tables.files.reading import Form, Reading
from ppmodels.tables.indexes import counts_from_start, labels_rows
from ppmodels.tables.notation import Marks, read_amounts
from ppmodels.tables.subjects import find_subjects

_MOST_NUMBERED_SYMBOLS = 20


class TrainingFile(NamedTuple):
    features: pd.DataFrame  # numbers and categories, for each row or step
    X: Any  # the same, or a list of one table for each sequence
    y: pd.Series
    form: Form
    notes: list[str]
    aside: dict[str, pd.Series]  # by flag: the groups, times or weights of the rows of y

    @property
    def has_sequences(self) -> bool:
        return isinstance(self.X, list)

    @property
    def dropped(self) -> list[str]:
        used = {*self.features, self.form.target, *KEYS * self.has_sequences}
        used |= {column.name for column in self.aside.values()}
        return [name for name in self.form.columns if name not in used]


def read_training(path: Path, reading: Reading) -> TrainingFile:
    with naming(path):
        table = find_table(open_table(path, reading, limited=True), reading.header, reading.missing)
        return _read(table._replace(cells=with_keys(table.cells)), reading)


def _read(table: NamedCells, reading: Reading) -> TrainingFile:
    names = list(table.cells)
    keys = KEYS if set(KEYS) <= set(names) else []
    if len(names) == 1:
        raise ValueError(
            f"There is only one column, {names[0][:60]!r}. Separate the features and the target by "
            "commas, semicolons, tabs or spaces."
        )
    if reading.symbols is not None and not keys:
        raise ValueError("--symbols and --numbers are for sequences in long form.")
    drop = _columns(table.cells, reading.drop, "--drop")
    declared = _columns(table.cells, reading.categorical, "--categorical")
    flags = {"groups": reading.groups, "time": reading.time, "weights": reading.weights}
    aside = {
        flag: _column(table.cells, given, f"--{flag}")
        for flag, given in flags.items()
        if isinstance(given, str)
    }
    drop += [name for name in aside.values() if name not in drop]
    candidates = [name for name in names if name not in (*drop, *keys)]
    if len(candidates) < 2:
        raise ValueError(f"A feature and a target are needed, beside {listed([*keys, *drop])}.")
    target = _column(table.cells, reading.target or candidates[-1], "--target")
    if target not in candidates:
        raise ValueError(f"The target cannot be the column {target!r}.")

    marks = find_marks(table.cells.drop(columns=drop + declared), table.separator, reading.decimal)
    table = table if keys else without_totals(table, marks)
    notes = list(table.notes)
    if not table.named:
        notes.append("There is no header, so the columns go by their numbers (see --header).")
    if "," in marks:
        notes.append("Read decimal commas (see --decimal).")
    features = [name for name in candidates if name != target]
    if reading.groups is None and not keys:
        others = table.cells.drop(columns=[target, *aside.values()])
        subjects = find_subjects(others, table.cells[target])[0]
        if subjects is not None and features != [subjects]:
            aside["groups"] = subjects
            if subjects in features and subjects not in declared:
                drop.append(subjects)
                features.remove(subjects)
    labels = _row_labels(table, features, declared)
    notes += [
        f"Dropped column {name!r}, which labels the rows. If it is a measurement, give it a name "
        "such as 'time'."
        for name in labels
    ]
    cells = table.cells.drop(columns=drop + labels)
    for text in reading.missing:
        before = cells.count().sum()
        cells = without_missing(cells, [text], marks, declared + keys[:1])
        notes += [f"No cell matches --missing {text!r}."] * bool(cells.count().sum() == before)
    cells = cells.astype(dict.fromkeys(set(declared) - {*drop, *keys}, "category"))

    y, unit, remarks = _read_target(cells[target], reading.task, marks)
    if keys:
        steps, jumps = order_steps(cells, marks)
        y, lost = drop_unlabelled(label_sequences(y, steps), "sequences")
        steps = steps[steps["sequence"].isin(y.index)]
        channels = cells.loc[steps.index].drop(columns=[*keys, target])
        settled = _read_channels(channels, marks, reading.symbols)
        X, filled = gather(settled.table, steps)
        first = steps.index[~steps["sequence"].duplicated()]
        lost += jumps + filled + note_sentinels(settled.table)
    else:
        y, lost = drop_unlabelled(y, "rows")
        settled = _read_features(cells.loc[y.index].drop(columns=target), marks)
        X, first = settled.table, y.index
    units = settled.units | {target: unit}
    form = Form(
        columns=names,
        named=table.named,
        target=target,
        decimal=marks.given or marks.usual,
        missing=reading.missing,
        per_cents=[name for name, unit in units.items() if unit == "%"],
        units=table.units,
        counted=counts_from_start(table.cells.iloc[:, 0]),
        suffixes={name: unit for name, unit in units.items() if unit not in ("", "%")},
    )
    facts = {
        flag: _read_fact(flag, table.cells[name][first], marks) for flag, name in aside.items()
    }
    return TrainingFile(settled.table, X, y, form, notes + remarks + lost + settled.notes, facts)


def _read_fact(flag: str, column: pd.Series, marks: Marks) -> pd.Series:
    if flag == "groups":
        return as_categories(column)
    if column.dtype.kind in "mM" or (flag == "time" and read_numbers(column)[1].any()):
        return column
    return read_amounts(column, marks).numbers(f"is not a number, as --{flag} needs")


def _columns(cells: pd.DataFrame, given: Any, flag: str) -> list[str]:
    """Each of the `given` is one name, or several between commas."""
    names = [name for text in given for name in ([text] if text in cells else text.split(","))]
    return [_column(cells, name, flag) for name in names]


def _column(cells: pd.DataFrame, given: str, flag: str) -> str:
    """By its name, or by its number from 1."""
    if (name := find_column(cells, given)) is not None:
        return name
    if given.isdecimal() and 1 <= int(given) <= cells.shape[1]:
        return str(cells.columns[int(given) - 1])
    raise ValueError(f"There is no column {given!r} for {flag}. There are: {listed(cells, 30)}.")


def _row_labels(table: NamedCells, features: list[str], declared: list[str]) -> list[str]:
    """The features that are an index or an identifier. The last one left stays."""

    leading = list(takewhile(table.unnamed.__contains__, table.cells))  # where an index is written

    def is_label(column: pd.Series) -> bool:
        if column.name in leading or (column.name in table.unnamed and counts_from_start(column)):
            numbers, words = read_numbers(column)
            return column.is_unique if words.any() else bool((numbers % 1 == 0).all())
        return labels_rows(
            column, is_first=column.name == table.cells.columns[0], is_named=table.named
        )

    labels = [name for name in features if name not in declared and is_label(table.cells[name])]
    return labels[:-1] if labels == features else labels


def _read_target(
    column: pd.Series, task: str | None, marks: Marks
) -> tuple[pd.Series, str, list[str]]:
    """Floats or text, with NaN where it is missing; the unit of the floats; and notes."""
    if is_categorical(column) and task != "regress":
        return as_categories(column, verbatim=True), "", []
    amounts = read_amounts(column, marks)
    is_whole = (amounts.values.dropna() % 1 == 0).all()
    if task != "regress" and (task or is_whole or amounts.words.any()):
        labels = as_categories(column)
        # True and 01 are names, though each has a value.
        is_name = labels.str.fullmatch(r"(?i)true|false|0\d+|\d{16,}", na=False)
        if task is None and amounts.words.any() and (amounts.values.notna() & ~is_name).any():
            amounts.numbers(
                "is text among numbers. Correct it or, if all are classes, add --task classify"
            )
        is_text = amounts.words.any() or (task and (not is_whole or read_numbers(column)[1].any()))
        y = labels if is_text or is_name.any() else amounts.numbers("is not a number")
        spelt = as_text(column[y.isna()]).dropna().unique()
        notes = [
            f"In the target, {listed(spelt)} was taken as missing. If it is a class, add "
            f"--categorical {column.name!r}."
        ] * (len(spelt) > 0)
    elif task is None and spells_a_number_twice(column, amounts.values):
        raise ValueError(
            f"The target, column {column.name!r}, spells a number in two ways, as 1.1 and 1.10 "
            "would. Add --task classify or --task regress."
        )
    else:
        y, notes = amounts.numbers("is not a number, as --task regress needs"), []
    return y, amounts.unit * is_real(y), notes + note_sentinels(y.to_frame())


def _read_features(cells: pd.DataFrame, marks: Marks) -> Settled:
    X, units, notes = settle_columns(cells, marks)
    constant = [name for name, column in X.items() if column.nunique(dropna=False) == 1]
    if len(constant) == X.shape[1]:
        raise ValueError("Every feature is constant, so there is nothing to learn from.")
    notes += [f"Dropped column {name!r}, which holds one value." for name in constant]
    return Settled(X.drop(columns=constant), units, notes)


def _read_channels(cells: pd.DataFrame, marks: Marks, symbolic: bool | None) -> Settled:
    """All numbers, or one column of symbols."""
    if cells.shape[1] == 1 and symbolic is not False:
        column = cells.iloc[:, 0]
        amounts, verbatim = read_amounts(column, marks), bool(symbolic) or is_categorical(column)
        if verbatim or amounts.values.isna().all():
            return Settled(as_categories(column, verbatim=verbatim).to_frame(), {}, [])
        amounts.numbers("is text among numbers. If all are symbols, add --symbols")
    channels, units, notes = _read_features(cells, marks)
    column = channels.iloc[:, 0]
    has_text = not all(is_real(channel) for _, channel in channels.items())
    if channels.shape[1] > 1 and (has_text or symbolic):
        raise ValueError(
            f"Symbols take one column, but the channels are {listed(channels)}. Leave either "
            "numbers or one column of symbols, with --drop."
        )
    if has_text and symbolic is False:
        column = read_amounts(cells[column.name], marks).numbers(
            "is not a number, as --numbers needs"
        )
        return Settled(column.to_frame(), units, notes)
    if symbolic is None and not has_text and channels.shape[1] == 1:
        symbolic = (column.dropna() % 1 == 0).all() and column.nunique() <= _MOST_NUMBERED_SYMBOLS
        notes += [
            f"Column {column.name!r} holds {column.nunique()} different whole numbers, which were "
            "taken as symbols. If they are measurements, add --numbers."
        ] * bool(symbolic)
    return Settled(as_text(column).to_frame() if has_text or symbolic else channels, units, notes)
