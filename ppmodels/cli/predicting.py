"""`ppmodels predict`."""

import warnings
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import typer
from scipy.special import entr
from sklearn.base import is_classifier
from sklearn.exceptions import DataConversionWarning

from ppmodels.comparison.predictions import INTERVAL
from ppmodels.estimators.encoding import ArrayEncoding, SequenceEncoding
from ppmodels.estimators.inspection import encoding_of
from ppmodels.estimators.loading import load, read_notes
from ppmodels.estimators.uncertainty import moments_and_quantiles, probabilities_and_ignorance
from ppmodels.inference.errors import BadRow, held_warnings, warn
from ppmodels.tables.cells import as_text, refuse_cells
from ppmodels.tables.columns import Column
from ppmodels.tables.files.formats import naming, rereadable
from ppmodels.tables.files.later import LaterFile, TableToPredict, read_later
from ppmodels.tables.files.long_form import KEYS
from ppmodels.tables.files.reading import Form, Reading
from ppmodels.tables.notes import added_up


def predict_file(model: Path, path: Path, reading: Reading) -> Iterator[pd.DataFrame]:
    """One row for each of the file's rows, or sequences, in their order and a piece at a time."""
    estimator, notes = load(model), read_notes(model)
    encoding = encoding_of(estimator)
    features = _features(encoding)
    form = Form(**notes["file"]) if "file" in notes else _form(encoding)
    if isinstance(encoding, SequenceEncoding):
        yield _of_sequences(estimator, path, read_later(path, reading, form, features, True))
        return
    remarks: list[str] = []
    with naming(path), rereadable(path) as source:
        table = TableToPredict(source, reading, form, features)
        _say(f"Read {path}: {table.rows} rows.", *table.notes)
        for X in table:
            predictions, more = _of_rows(estimator, X, form)
            remarks = added_up(remarks, more)
            yield predictions
    _warn([*table.doubts, *remarks])


def _of_rows(estimator: Any, X: pd.DataFrame, form: Form) -> tuple[pd.DataFrame, list[str]]:
    encoding = encoding_of(estimator)
    try:
        if isinstance(encoding, ArrayEncoding):
            for _, column in X.items():
                refuse_cells(column, column.isna(), "is missing, which this model cannot take")
            return _predicted(estimator, X if encoding.names else _in_shape(X, encoding))
        by_position = None if encoding.named else X.reindex(columns=form.columns[:-1]).to_numpy()
        return _predicted(estimator, X if by_position is None else by_position)
    except BadRow as error:
        raise BadRow(error.wording, X.index[error.row], X.index.name) from None


def _in_shape(X: pd.DataFrame, encoding: ArrayEncoding) -> np.ndarray:
    return X.to_numpy().reshape(len(X), *encoding.sizes.shape or ())


def _of_sequences(estimator: Any, path: Path, later: LaterFile) -> pd.DataFrame:
    """Their steps may stand anywhere in the file, so it is read whole."""
    X, encoding = later.X, encoding_of(estimator)
    _say(f"Read {path}: {len(X)} sequences.", *later.notes)
    if encoding.alphabet:
        symbols = dict(zip(_features(encoding)[0].categories, encoding.alphabet, strict=True))
        X = [[symbols.get(text, text) for text in steps.iloc[:, 0]] for steps in X]
    _warn(later.doubts)
    table, remarks = _predicted(estimator, X)
    _warn(remarks)
    assert later.order is not None
    table = table.iloc[later.order.to_numpy()]
    table.insert(0, "sequence", later.order.index)
    return table


def _predicted(estimator: Any, X: Any) -> tuple[pd.DataFrame, list[str]]:
    """With the estimator's remarks on X. A prediction may ask twice, and so be told twice."""
    with held_warnings() as held:
        table = (_classes if is_classifier(estimator) else _quantities)(estimator, X)
    return table, list(dict.fromkeys(each.message for each in held))


def _say(*lines: str) -> None:
    typer.echo("\n".join(lines), err=True)


def _warn(doubts: list[str]) -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("always", DataConversionWarning)  # they are part of the output
        for doubt in doubts:
            warn(doubt, DataConversionWarning)


def _features(encoding: Any) -> list[Column]:
    """The columns that the fit needs. A range that it did not record is told from its scaling."""
    if encoding.alphabet:
        symbols = as_text(pd.Series(encoding.alphabet, dtype=object))
        return [Column(encoding.input_names[0], "category", categories=tuple(symbols))]
    if isinstance(encoding, SequenceEncoding | ArrayEncoding):
        columns = [Column(name, "number") for name in encoding.input_names]
    elif encoding.columns is None:
        raise ValueError("This model's process prepares its own inputs. Use pp.load, in Python.")
    else:
        columns = [column for column in encoding.columns if column.kind != "dropped"]
    scaling, inputs = encoding.scaling, encoding.input_columns
    for place, column in enumerate(columns):
        if column.kind == "number" and not column.extremes and scaling is not None:
            i = inputs.index(column.name)
            mean, reach = float(scaling.mean[i]), float(3 * scaling.scale[i] * ~scaling.constant[i])
            columns[place] = replace(column, extremes=(mean - reach, mean + reach))
    return columns


def _form(encoding: Any) -> Form:
    """The form of a file for a model that was saved from Python."""
    if isinstance(encoding, SequenceEncoding):
        return Form([*KEYS, *encoding.input_names, ""], bool(encoding.channels), "")
    if isinstance(encoding, ArrayEncoding):
        return Form([*encoding.input_names, ""], bool(encoding.names), "")
    names = [column.name for column in encoding.columns]
    return Form([*names, ""], encoding.named and names != [str(i) for i in range(len(names))], "")


def _classes(classifier: Any, X: Any) -> pd.DataFrame:
    (q, ignorance), labels = probabilities_and_ignorance(classifier, X), classifier.classes_
    return pd.DataFrame(
        {
            "prediction": labels[q.argmax(1)],
            **{f"probability_{label}": q[:, c] for c, label in enumerate(labels)},
            "entropy": entr(q).sum(1),
            "ignorance": ignorance,
        }
    )


def _quantities(regressor: Any, X: Any) -> pd.DataFrame:
    mean, std, lower, upper = moments_and_quantiles(regressor, X, INTERVAL)
    columns = {"prediction": mean, "std": std, "lower": lower, "upper": upper}
    if mean.ndim == 1:
        return pd.DataFrame(columns)
    targets = range(mean.shape[1])
    return pd.DataFrame({f"{n}_{t + 1}": v[:, t] for t in targets for n, v in columns.items()})
