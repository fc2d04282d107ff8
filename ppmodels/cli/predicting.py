"""`ppmodels predict`."""

import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd
import typer
from scipy.special import entr
from sklearn.base import is_classifier
from sklearn.exceptions import DataConversionWarning

from ppmodels.comparison.predictions import INTERVAL
from ppmodels.estimators.encoding import SequenceEncoding
from ppmodels.estimators.inspection import encoding_of
from ppmodels.estimators.loading import load, read_notes
from ppmodels.estimators.uncertainty import moments_and_quantiles, probabilities_and_ignorance
from ppmodels.inference.errors import warn
from ppmodels.tables.cells import as_text
from ppmodels.tables.columns import Column
from ppmodels.tables.files.later import read_later
from ppmodels.tables.files.long_form import KEYS
from ppmodels.tables.files.reading import Form, Reading


def predict_file(model: Path, path: Path, reading: Reading) -> pd.DataFrame:
    """One row for each of the file's rows, or sequences, in their order."""
    estimator, notes = load(model), read_notes(model)
    encoding = encoding_of(estimator)
    sequences, features = isinstance(encoding, SequenceEncoding), _features(encoding)
    form = Form(**notes["file"]) if "file" in notes else _form(encoding)
    later = read_later(path, reading, form, features, sequences)
    X = later.X
    for line in [f"Read {path}: {len(X)} {'sequences' if sequences else 'rows'}.", *later.notes]:
        typer.echo(line, err=True)
    if encoding.alphabet:
        symbols = dict(zip(features[0].categories, encoding.alphabet, strict=True))
        X = [[symbols.get(text, text) for text in steps.iloc[:, 0]] for steps in X]
    elif not sequences and not encoding.named:
        X = X.reindex(columns=form.columns[:-1]).to_numpy()
    with warnings.catch_warnings():
        warnings.simplefilter("always", DataConversionWarning)  # they are part of the output
        for doubt in later.doubts:
            warn(doubt, DataConversionWarning)
        table = (_classes if is_classifier(estimator) else _quantities)(estimator, X)
    if later.order is not None:
        table = table.iloc[later.order.to_numpy()]
        table.insert(0, "sequence", later.order.index)
    return table


def _features(encoding: Any) -> list[Column]:
    """The columns that the fit needs. A range that it did not record is told from its scaling."""
    if encoding.alphabet:
        symbols = as_text(pd.Series(encoding.alphabet, dtype=object))
        return [Column(encoding.input_names[0], "category", categories=tuple(symbols))]
    if isinstance(encoding, SequenceEncoding):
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
