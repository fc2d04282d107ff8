"""The data of a command: a training file, and later files that are read just as it was."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from ppmodels.tables.cells import listed, match_categories
from ppmodels.tables.files.labels import drop_unlabelled, read_target_like
from ppmodels.tables.files.long_form import gather, label_sequences, order_steps, read_long_form
from ppmodels.tables.files.reading import Form, Reading
from ppmodels.tables.files.rows import Data, note_far_numbers, read_rows, typed_rows
from ppmodels.tables.files.table import is_long_form, naming, read_again, read_table


class Features(NamedTuple):
    """What a fit needs of a later file."""

    numbers: list[str]
    texts: list[str]
    sequences: bool
    symbols: Sequence[str] = ()
    categories: Sequence[str] = ()  # of all the columns together
    spreads: Mapping[str, tuple[float, float]] = {}  # each number's mean and standard deviation


class Later(NamedTuple):
    X: Any
    y: pd.Series | None
    order: pd.Series | None  # for sequences: each one's place in X, by name, in the file's order
    notes: list[str]


def read_training(path: Path, reading: Reading) -> Data:
    with naming(path):
        table = read_table(path, reading)
        if is_long_form(table.cells):
            return read_long_form(table, reading)
        if reading.symbols is not None:
            raise ValueError("--symbols and --numbers are for sequences in long form.")
        return read_rows(table, reading)


def read_test(path: Path, reading: Reading, training: Data) -> Later:
    sequences = isinstance(training.X, list)
    rows = pd.concat(training.X) if sequences else training.X
    symbols = rows.iloc[:, 0].unique() if sequences and training.texts else ()
    spreads = {name: (rows[name].mean(), rows[name].std()) for name in training.numbers}
    features = Features(training.numbers, training.texts, sequences, symbols, spreads=spreads)
    return read_later(path, reading, training.form, features, training.y)


def read_later(
    path: Path, reading: Reading, form: Form, features: Features, labels: pd.Series | None = None
) -> Later:
    """The file's target is read only if there are the training `labels` to read it like."""
    numbers, texts, target = list(features.numbers), list(features.texts), str(form.target)
    if features.sequences:
        numbers, texts = ["step", *numbers], ["sequence", *texts]
    if labels is not None:
        (texts if labels.dtype == object else numbers).append(target)
    with naming(path):
        cells, notes = read_again(path, reading, form, numbers, texts, features.categories)
        X = typed_rows(cells[features.numbers + features.texts], features.numbers)
        notes += note_far_numbers(X, features.spreads)
        y = None if labels is None else read_target_like(cells[target], labels)
        if not features.sequences:
            if y is not None:
                y, lost = drop_unlabelled(y, "rows")
                X, notes = X.loc[y.index], notes + lost
            return Later(X, y, None, notes)
        keys, jumps = order_steps(cells[(cells != "").any(axis=1)])
        if y is not None:
            y, lost = drop_unlabelled(label_sequences(y, keys), "sequences")
            keys, notes = keys[keys["sequence"].isin(y.index)], notes + lost
        for name in features.texts:
            X[name] = match_categories(X[name], features.symbols)
        sequences, gaps = gather(X, keys)
        names = keys["sequence"].unique()
        order = pd.Series(range(len(names)), names)[keys["sequence"].sort_index().unique()]
        return Later(sequences, y, order, notes + jumps + gaps)


def describe(path: Path, data: Data, task: str) -> list[str]:
    """What was read, in a few lines."""
    things = "sequences" if isinstance(data.X, list) else "rows"
    kind = f"classify, {data.y.nunique()} classes" if task == "classify" else task
    facts = {
        "numbers": listed(data.numbers, 12),
        "symbols" if things == "sequences" else "categories": listed(data.texts, 12),
        "target": f"{data.y.name!r} ({kind})",
        "dropped": listed(data.dropped, 12),
    }
    features = len(data.numbers) + len(data.texts)
    return [
        f"Read {path}: {len(data.y)} {things}, {features} feature{'s' * (features > 1)}.",
        *(f"  {name + ':':12}{text}" for name, text in facts.items() if text),
    ]
