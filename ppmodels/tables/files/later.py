"""Read a file to predict or to score on, just as the training file was read."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ppmodels.tables.cells import is_real, loosely, match_categories, read_numbers, select_columns
from ppmodels.tables.columns import Column
from ppmodels.tables.files.cleaning import (
    drop_unlabelled,
    find_marks,
    without_missing,
    without_totals,
)
from ppmodels.tables.files.formats import naming, open_in_pieces, open_table
from ppmodels.tables.files.layout import NamedCells, find_layout
from ppmodels.tables.files.long_form import KEYS, gather, label_sequences, order_steps
from ppmodels.tables.files.pieces import Pieces, Spellings
from ppmodels.tables.files.reading import Form, Reading
from ppmodels.tables.files.training import TrainingFile
from ppmodels.tables.indexes import counts_from_start, resembles_index
from ppmodels.tables.notation import looks_numeric, read_amounts
from ppmodels.tables.notes import added_up


class LaterFile(NamedTuple):
    X: Any
    y: pd.Series | None
    order: pd.Series | None  # for sequences: each one's place in X, by name, in the file's order
    notes: list[str]
    doubts: list[str]  # about numbers unlike those of training


def read_test(path: Path, reading: Reading, training: TrainingFile) -> LaterFile:
    features = [Column.of(column) for _, column in training.features.items()]
    return read_later(path, reading, training.form, features, training.has_sequences, training.y)


def read_test_column(path: Path, reading: Reading, training: TrainingFile, flag: str) -> pd.Series:
    """The groups or the weights of the rows that `read_test` gives."""
    name = str(training.aside[flag].name)
    column = Column(name, "category" if flag == "groups" else "number")
    features = [column, *(Column.of(each) for n, each in training.features.items() if n != name)]
    if training.has_sequences:
        raise ValueError(f"With sequences, --{flag} needs folds and not --test.")
    return read_later(path, reading, training.form, features, False, training.y).X[name]


def read_later(
    path: Path,
    reading: Reading,
    form: Form,
    features: Sequence[Column],
    sequences: bool,
    labels: pd.Series | None = None,
) -> LaterFile:
    """The target is read if there are training `labels` to read it like. If not, no row goes."""
    target = [] if labels is None else [Column.of(labels)]
    keys = [Column(KEYS[0], "category"), Column(KEYS[1], "step")] * sequences
    wanted = {
        c.name: replace(c, unit=c.unit or form.unit(c.name)) for c in (*keys, *features, *target)
    }
    with naming(path):
        raw = open_table(
            path, reading, limited=False, is_lone=partial(_is_lone, reading, form, wanted)
        )
        table = _finder(Pieces.whole(raw), reading, form, wanted)(raw)
        texts = [name for name, column in wanted.items() if column.kind == "category"]
        marks = find_marks(
            table.cells.drop(columns=texts), table.separator, reading.decimal, form.decimal
        )
        if not sequences:
            numbers = [name for name in wanted if name not in texts]
            table = without_totals(table, marks, None if target else numbers)
        cells = without_missing(table.cells, (*form.missing, *reading.missing), marks, texts)
        X, doubts = cells[[column.name for column in features]].copy(), []
        for column in (wanted[name] for name in X if name not in texts):
            X[column.name] = values = column.numbers(cells[column.name], marks)
            doubts += column.note_outside(values.to_numpy()) or column.note_far(values)
        y, notes = None, table.notes
        if labels is not None and is_real(labels):
            y = wanted[str(labels.name)].numbers(cells[labels.name], marks)
        elif labels is not None:
            y = match_categories(cells[labels.name], labels.unique())
            notes += target[0].note_respelt(cells[labels.name], y)
        if not sequences:
            if y is not None:
                y, lost = drop_unlabelled(y, "rows")
                X, notes = X.loc[y.index], notes + lost
            return LaterFile(X, y, None, notes, doubts)
        steps, jumps = order_steps(cells.dropna(how="all"), marks)
        if y is not None:
            y, lost = drop_unlabelled(label_sequences(y, steps), "sequences")
            steps, notes = steps[steps["sequence"].isin(y.index)], notes + lost
        if (symbols := features[0]).kind == "category":
            X = match_categories(X[symbols.name], symbols.categories).to_frame()
        X, filled = gather(X, steps)
        names = steps["sequence"].unique()
        order = pd.Series(range(len(names)), names)[steps["sequence"].sort_index().unique()]
        return LaterFile(X, y, order, notes + jumps + filled, doubts)


class TableToPredict:
    """What `read_later` gives for a table with no target, a piece at a time.

    A long file is read three times: for its layout, for the ways in which its numbers are written,
    and for its rows. All but the last are over when this has been made.

    Attributes:
        rows: How many there are.
        notes: On how the file is read.
        doubts: About numbers unlike those of training. They are complete after the last piece.
    """

    def __init__(
        self, path: Path, reading: Reading, form: Form, features: Sequence[Column]
    ) -> None:
        wanted = {c.name: replace(c, unit=c.unit or form.unit(c.name)) for c in features}
        self._numbers = {name: c for name, c in wanted.items() if c.kind != "category"}
        self._missing = (*form.missing, *reading.missing)
        self._pieces = open_in_pieces(path, reading, partial(_is_lone, reading, form, wanted))
        self._find = _finder(self._pieces, reading, form, wanted)
        outline, numbers = self._find(self._pieces.outline), list(self._numbers)

        self.rows, self.notes = 0, list[str]()
        self._spellings = self._survey()
        shown = outline.cells[numbers]
        if self._spellings:
            examples = {name: each.reset_index(drop=True) for name, each in self._spellings.items()}
            shown = pd.concat([shown, pd.DataFrame(examples, dtype=object)])
        self._marks = find_marks(shown, outline.separator, reading.decimal, form.decimal)

        kept = without_totals(outline._replace(notes=[]), self._marks, numbers)
        self._totals = outline.cells.index.difference(kept.cells.index)
        self.rows, self.notes = self.rows - len(self._totals), self.notes + kept.notes
        typical = self._read(kept.cells)
        self._outside = {n: c.note_outside(typical[n].to_numpy()) for n, c in self._numbers.items()}
        self.doubts = [str(note) for notes in self._outside.values() for note in notes]

    def __iter__(self) -> Iterator[pd.DataFrame]:
        """The features, indexed by their lines or rows in the file."""
        for table in map(self._find, self._pieces.read()):
            if len(cells := table.cells.drop(index=self._totals, errors="ignore")):
                X = self._read(cells)
                for name, column in self._numbers.items():
                    far = [] if self._outside[name] else column.note_far(X[name])
                    self.doubts = added_up(self.doubts, far)
                yield X

    def _survey(self) -> dict[str, pd.Series]:
        """Count the rows and gather the notes. Returns the spellings of a long file's numbers."""
        # Some cells of a spelling may be codes for a missing value, or stand in a row of totals.
        found: dict[str, Spellings] = defaultdict(partial(Spellings, 2 + len(self._missing)))
        for table in map(self._find, self._pieces.read()):
            self.rows, self.notes = self.rows + len(table.cells), added_up(self.notes, table.notes)
            for name in self._numbers if self._pieces.unbroken else ():
                if not is_real(table.cells[name]):
                    found[name].learn(table.cells[name])
        return {name: spellings.cells() for name, spellings in found.items()}

    def _read(self, cells: pd.DataFrame) -> pd.DataFrame:
        X = {}
        for name, column in cells.items():
            if (others := self._spellings.get(name)) is not None:
                is_here = others.index.isin(cells.index) | others.index.isin(self._totals)
                column = pd.concat([column, others[~is_here]]).sort_index()
                column = column.rename(name).rename_axis(cells.index.name)
            texts = [name] * (name not in self._numbers)
            column = without_missing(column.to_frame(), self._missing, self._marks, texts)[name]
            X[name] = column if texts else self._numbers[name].numbers(column, self._marks)
        return pd.DataFrame({name: column.loc[cells.index] for name, column in X.items()})


def _is_lone(reading: Reading, form: Form, wanted: dict[str, Column], line: str) -> bool:
    """Whether a first line is the one feature's name or value, so no line is to be cut."""
    first, *others = wanted.values()
    known = [*[first.name] * (form.named and line[0] != " "), *first.categories]
    is_number = "," in (reading.decimal, form.decimal) and looks_numeric(line.strip())
    return not others and (is_number or loosely(line).strip('"') in map(loosely, known))


def _finder(
    pieces: Pieces[Any], reading: Reading, form: Form, wanted: dict[str, Column]
) -> Callable[[Any], NamedCells]:
    """From a piece to its table, with just the wanted columns under their names in training."""
    raw, header = pieces.outline, reading.header
    is_one_line = not isinstance(raw, pd.DataFrame) and len(raw.text) == 1
    if header is None and not form.named and is_one_line:
        header = False
    units = None if form.target in wanted else form.units
    missing, expected = (*form.missing, *reading.missing), [*wanted] * form.named
    table_in = find_layout(raw, header, missing, expected, units, pieces.unbroken)
    order, notes = None, list[str]()
    if not ((outline := table_in(raw)).named and form.named):
        order, notes = _by_position(outline, form, wanted, pieces.unbroken)

    def find(piece: Any) -> NamedCells:
        table = table_in(piece)
        if order is None:
            return table._replace(cells=select_columns(table.cells, list(wanted)))
        cells = table.cells.iloc[:, : len(order)].set_axis(order, axis=1)
        return table._replace(cells=cells[list(wanted)], notes=table.notes + notes)

    return find


def _by_position(
    table: NamedCells, form: Form, wanted: dict[str, Column], unbroken: int | None
) -> tuple[list[str], list[str]]:
    """Without a header in both files, the columns are those that fit in number and in range.

    Returns their names, and notes.
    """
    cells, names = table.cells, list(form.columns)
    orders = {"those of training": names}
    orders |= {"those of training, without the first": names[1:]}
    orders |= {
        f"{k}, less the target": [n for n in o if n != form.target] for k, o in orders.items()
    }
    orders |= {"the features": [name for name in names if name in wanted]}
    first = read_numbers(cells.iloc[:, 0].loc[:unbroken])[0]
    if (first % 1 == 0).all() and (first.is_unique or resembles_index(first)):
        orders |= {
            f"an index, then {k}": ["", *o] for k, o in orders.items() if o and o[0] in wanted
        }
    filled = np.flatnonzero(cells.notna().any()).max(initial=-1) + 1
    fitting = {
        meaning: cells.iloc[:, : len(order)].set_axis(order, axis=1)
        for meaning, order in orders.items()
        if len(order) in (filled, cells.shape[1]) and set(wanted) <= set(order)
    }
    if not fitting:
        raise ValueError(
            f"There are {cells.shape[1]} columns, but training had {len(names)}, and without a "
            "header in both files they cannot be matched by name."
        )
    misfits = {meaning: _misfits(found, wanted) for meaning, found in fitting.items()}
    best, *ties = [meaning for meaning in misfits if misfits[meaning] == min(misfits.values())]
    could_be_index = counts_from_start(first) or (len(first) > 4 and resembles_index(first))
    is_feature = fitting[best].columns[0] in wanted and not form.counted
    if could_be_index and is_feature and any("" in fitting[meaning] for meaning in ties):
        raise ValueError(
            "The first column may be an index or the first feature. Remove it or, if it is a "
            "feature, remove the target's column."
        )
    notes = ["The first row was taken as a header (see --no-header)."] * table.named
    return orders[best], [*notes, f"The columns were taken by position, as {best}."]


def _misfits(cells: pd.DataFrame, wanted: dict[str, Column]) -> int:
    """How many of the columns are mostly unlike those of training."""

    def share(column: Column, own: pd.Series) -> float:
        if column.kind == "category":
            return 1 - match_categories(own, column.categories).isin(column.categories).mean()
        amounts = read_amounts(own, unit=column.unit)
        return amounts.words.mean() + column.share_outside(amounts.values.to_numpy())

    return sum(share(column, cells[name].dropna()) > 0.5 for name, column in wanted.items())
