"""Which inputs matter: how much worse a fit predicts when one column is shuffled."""

from typing import Any

import numpy as np
import pandas as pd

from ppmodels.comparison.data import Data
from ppmodels.comparison.fits import take
from ppmodels.comparison.predictions import floored
from ppmodels.inference.errors import held_warnings
from ppmodels.inference.model.chunks import at_once

_MOST_ROWS = 500  # for each column
_ROWS_IN_ALL = 10_000
_FEWEST_ROWS = 20


def permutation_importances(fitted: Any, data: Data, seed: int) -> "pd.Series[float]":
    """On the first split's test rows. A shuffled cell takes the value of a training row."""
    X, (training, test), random = data.X, data.splits[0], np.random.default_rng(seed)
    count = int(np.clip(_ROWS_IN_ALL // X.shape[1], _FEWEST_ROWS, _MOST_ROWS))
    rows = np.resize(random.permutation(test), count)  # few test rows are each shuffled often
    donors, y = (
        random.choice(training, count),
        data.y if data._labels is None else data._labels[data.y],
    )
    table = take(X, np.r_[rows, donors], fitted.process_)
    cells, values = pd.DataFrame(table).iloc[:count], pd.DataFrame(table).iloc[count:]

    def losses(columns: list[int | None]) -> np.ndarray:
        copies = [cells.copy() for _ in columns]
        for copy, column in zip(copies, columns, strict=True):
            if column is not None:
                copy.isetitem(column, values.iloc[:, column].array)
        stacked = pd.concat(copies, ignore_index=True)
        inputs = stacked.to_numpy() if isinstance(table, np.ndarray) else stacked
        with held_warnings():  # the comparison's notes have said it all
            log_q = fitted.log_predictive(inputs, y[np.tile(rows, len(columns))])
        return floored(-log_q).reshape(len(columns), count)

    columns, step = [None, *range(X.shape[1])], at_once(count * X.shape[1])
    found = np.concatenate([losses(columns[i : i + step]) for i in range(0, len(columns), step)])
    weights = None if data.sample_weight is None else data.sample_weight[rows]
    rises = np.average(found[1:] - found[0], 1, weights)
    series = pd.Series(rises, pd.Index(data.features, name="input"), name="rise in log loss")
    return series.sort_values(ascending=False, kind="stable")
