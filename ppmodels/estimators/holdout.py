"""Choose the rows on which early stopping is judged."""

import numpy as np
import torch
from torch import Tensor


def validation_rows(c: Tensor, fraction: float, seed: int) -> Tensor:
    """A mask with that share of each class. Every class keeps a row to train on."""
    order = torch.tensor(np.random.default_rng(seed).permutation(len(c)))
    groups = [order] if c.is_floating_point() else [order[c[order] == k] for k in c.unique()]
    spare = torch.cat([group[1:] for group in groups])
    if not len(spare):
        raise ValueError(
            f"Early stopping needs a row to hold out, but there are only {len(c)} (n_samples = "
            f"{len(c)}), and each class must keep one. Use method='map'."
        )
    # Evenly spaced along the classes, so that each gives its share to within a row.
    count = min(max(round(fraction * len(c)), 1), len(spare))
    places = ((torch.arange(count, dtype=torch.float64) + 0.5) * len(spare) / count).long()
    return torch.zeros(len(c), dtype=torch.bool).index_fill(0, spare[places], True)
