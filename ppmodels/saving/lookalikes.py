"""Made-up rows in the units of the data, which are drawn from its summaries."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_VALUES_MADE, _VALUES_SEEN = 2**12, 2**20


def rows_like(x: Tensor, symbols: int | None) -> Tensor:
    """`symbols` is the size of the vocabulary, if x holds tokens and it is known."""
    generator, width = np.random.default_rng(0), x[0].numel()
    some = generator.choice(len(x), min(len(x), max(_VALUES_SEEN // width, 16)), replace=False)
    seen = x.numpy(force=True)[np.sort(some)].reshape(-1, width).astype(np.float64)
    shape = int(np.clip(_VALUES_MADE // width, 4, 64)), width
    low, high = seen.min(0), seen.max(0)
    # Beyond its range a value might be refused, and clipping would copy the extremes.
    rows = seen.mean(0) + seen.std(0) * generator.normal(size=shape)
    rows = np.where((low < rows) & (rows < high), rows, generator.uniform(low, high, shape))
    if (is_whole := (seen == seen.round()).all(0)).any():
        rows[:, is_whole] = _whole_numbers(seen[:, is_whole], len(rows), symbols, generator)
    return torch.from_numpy(rows).reshape(-1, *x.shape[1:])


def _whole_numbers(
    seen: NDArray[np.float64], rows: int, symbols: int | None, generator: np.random.Generator
) -> NDArray[np.float64]:
    """Half the rows go evenly from end to end. In the rest, a value is as common as in the data."""
    low, high = (seen.min(0), seen.max(0)) if symbols is None else (0, symbols - 1)
    shape, half = (rows, seen.shape[1]), rows // 2

    def evenly(count: int) -> NDArray[np.float64]:
        shares = generator.permutation(np.linspace(0, 1, count * shape[1])).reshape(count, -1)
        return np.minimum(low + np.floor(shares * (high - low + 1)), high)

    values, counts = np.unique(seen, return_counts=True)
    common = generator.choice(values, (half, shape[1]), p=counts / counts.sum())
    common = np.where((low <= common) & (common <= high), common, evenly(half))
    return np.concatenate([common, evenly(rows - half)])
