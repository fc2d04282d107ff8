"""`ppmodels predict`."""

from pathlib import Path
from typing import Any

import pandas as pd
import typer
from scipy.special import entr
from sklearn.base import is_classifier

from ppmodels.comparison.predictions import INTERVAL
from ppmodels.estimators.encoding import SequenceEncoding
from ppmodels.estimators.inspection import encoding_of
from ppmodels.estimators.loading import load, read_notes
from ppmodels.estimators.uncertainty import noise_and_ignorance, predictive_quantiles
from ppmodels.tables.cells import as_text
from ppmodels.tables.files.data import Features, read_later
from ppmodels.tables.files.reading import Form, Reading


def predict_file(model: Path, path: Path, reading: Reading) -> pd.DataFrame:
    """One row for each of the file's rows, or sequences, in their order."""
    estimator = load(model)
    encoding, notes = encoding_of(estimator), read_notes(model)
    features, form = _features(encoding)
    features = features._replace(spreads=_spreads(encoding, features.numbers))
    later = read_later(path, reading, Form(**notes["file"]) if "file" in notes else form, features)
    X = later.X
    things = "sequences" if features.sequences else "rows"
    for line in [f"Read {path}: {len(X)} {things}.", *later.notes]:
        typer.echo(line, err=True)
    if features.symbols:
        symbols = dict(zip(features.symbols, encoding.alphabet, strict=True))
        X = [[symbols.get(text, text) for text in steps.iloc[:, 0]] for steps in X]
    elif not features.sequences and not encoding.named:
        X = X.reindex(columns=form.columns[:-1]).to_numpy()
    table = (_classes if is_classifier(estimator) else _quantities)(estimator, X)
    if later.order is not None:
        table = table.iloc[later.order.to_numpy()]
        table.insert(0, "sequence", later.order.index)
    return table


def _features(encoding: Any) -> tuple[Features, Form]:
    """What the fit needs, and the form of a file for one that was saved from Python."""
    if isinstance(encoding, SequenceEncoding):
        names = encoding.input_names
        symbols = as_text(pd.Series(encoding.alphabet or (), dtype=object)).tolist()
        features = Features([], names, True, symbols) if symbols else Features(names, [], True)
        return features, Form(["sequence", "step", *names, ""], bool(encoding.channels), "")
    if encoding.columns is None:
        raise ValueError("This model's process prepares its own inputs. Use pp.load, in Python.")
    numbers, texts = (
        [column.name for column in encoding.columns if column.kind == kind]
        for kind in ("number", "category")
    )
    names = [column.name for column in encoding.columns]
    named = encoding.named and names != [str(i) for i in range(len(names))]
    categories = [text for column in encoding.columns for text in column.categories]
    return Features(numbers, texts, False, categories=categories), Form([*names, ""], named, "")


def _spreads(encoding: Any, numbers: list[str]) -> dict[str, tuple[float, float]]:
    """The mean and standard deviation in training of each number that varied."""
    if (scaling := encoding.scaling) is None:
        return {}
    columns = encoding.input_columns
    inputs = {name: columns.index(name) for name in numbers}
    return {
        name: (float(scaling.mean[i]), float(scaling.scale[i]))
        for name, i in inputs.items()
        if not scaling.constant[i]
    }


def _classes(classifier: Any, X: Any) -> pd.DataFrame:
    q, labels = classifier.predict_proba(X), classifier.classes_
    return pd.DataFrame(
        {
            "prediction": labels[q.argmax(1)],
            **{f"probability_{label}": q[:, c] for c, label in enumerate(labels)},
            "entropy": entr(q).sum(1),
            "ignorance": noise_and_ignorance(classifier, X)[1],
        }
    )


def _quantities(regressor: Any, X: Any) -> pd.DataFrame:
    mean, std = regressor.predict(X, return_std=True)
    lower, upper = predictive_quantiles(regressor, X, INTERVAL)
    columns = {"prediction": mean, "std": std, "lower": lower, "upper": upper}
    if mean.ndim == 1:
        return pd.DataFrame(columns)
    targets = range(mean.shape[1])
    return pd.DataFrame({f"{n}_{t + 1}": v[:, t] for t in targets for n, v in columns.items()})
