"""Complete, unweighted rows that stand in for the data where a fit only needs their outline.

The scaling, the starts and the defaults are learnt from them. The likelihood never is.
"""

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from ppmodels.estimators.long_tables import has_nan, is_long, sample_of_rows
from ppmodels.inference.model.chunks import at_once
from ppmodels.process.incomplete import is_labelled

_COPIES, _MOST_VALUES = 64, 2**22
_MOST_ADDED_ROWS = 10_000
_NEIGHBOURS_TRIED = 1024


def stand_in(x: Tensor, weights: NDArray[np.float64] | Tensor | None) -> Tensor:
    """Each row as often as its weight asks, with its column's median for a missing value."""
    return imputed(x if weights is None else x[in_proportion(weights, x[0].numel())])


def stand_in_pairs(x: Tensor, c: Tensor, weights: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """An unlabelled row takes the nearest labelled one's target; a sequence is left out.

    A sample stands in for a long table.
    """
    if is_long(x):
        some = sample_of_rows(len(x), x[0].numel(), _telling_rows(c))
        x, c, weights = x[some], c[some], None if weights is None else weights[some]
    x, has_label = imputed(x), is_labelled(c)
    if not has_label.all() and x.ndim == 2:
        known = has_label.nonzero()[:: int(has_label.sum()) // _NEIGHBOURS_TRIED + 1, 0]
        chunks = x.double().split(at_once(len(known)))
        nearest = torch.cat([torch.cdist(rows, x[known].double()).argmin(1) for rows in chunks])
        c = c[torch.where(has_label, torch.arange(len(c)), known[nearest])]
    elif not has_label.all():
        x, c, weights = x[has_label], c[has_label], None if weights is None else weights[has_label]
    if weights is None:
        return x, c
    rows = in_proportion(weights, x[0].numel())
    return x[rows], c[rows]


def as_many_as_they_count(
    x: Tensor, c: Tensor, weights: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """`stand_in_pairs`, as many as the weights add up to, for defaults that count the rows."""
    if is_long(x) and is_labelled(c).all() and not has_nan(x):
        return x, c  # weights would take a copy, and change no default of so many rows
    pairs = stand_in_pairs(x, c, weights)
    if weights is None:
        return pairs
    count = min(max(round(float(weights.sum())), 2), len(x) + _MOST_ADDED_ROWS)
    rows = torch.linspace(0, len(pairs[0]) - 1, count, dtype=torch.float64).round().long()
    return pairs[0][rows], pairs[1][rows]


def _telling_rows(c: Tensor) -> list[int]:
    """The first of each class, or those with the least and the greatest targets."""
    if not c.is_floating_point():
        return np.flatnonzero(~pd.Series(c.numpy(), copy=False).duplicated()).tolist()
    table = c.reshape(len(c), -1).numpy()
    return [*np.nanargmin(table, 0), *np.nanargmax(table, 0)]


def in_proportion(weights: NDArray[np.float64] | Tensor, width: int) -> Tensor:
    """Row numbers, each at least once, for a table with so many values in a row."""
    weights = torch.as_tensor(weights)
    copies = min(max(_MOST_VALUES / (len(weights) * width), 1), _COPIES)
    return torch.repeat_interleave((copies * weights / weights.mean()).round().long().clamp(min=1))


def imputed(x: Tensor) -> Tensor:
    missing = x.isnan()
    return torch.where(missing, x.nanmedian(0).values.nan_to_num(0), x) if missing.any() else x
