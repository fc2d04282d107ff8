"""Copied rows, which tell a network that can pass through every row that there is no noise."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ppmodels.estimators.training import Training
from ppmodels.inference.errors import warn
from ppmodels.processes.network import Network

_HARMLESS = 1.05  # times that the average case counts
_FEWEST_CASES = 10  # so few must recur


def with_copies_discounted(training: Training) -> Training:
    """Scale the weights down until they add up to the separate cases, if the noise could collapse.

    A copied row keeps its share, so a weight of 3 is still the row three times.
    """
    process, c, weights = training.process, training.c, training.weights
    is_flexible = isinstance(process, Network) and bool(process.hidden)
    if not (is_flexible and c.is_floating_point() and process.standardise_target):
        return training
    if weights is None:
        if len(c.unique(dim=0)) == len(c):
            return training
        weights = torch.ones(len(c), dtype=torch.float64)
    total, cases = float(weights.sum()), _separate_cases(training.x, c, weights)
    if cases < _FEWEST_CASES or total <= _HARMLESS * cases:
        return training
    warn(
        f"Through exact copies or sample_weight, {cases:.0f} separate rows count as {total:.0f}. A "
        "network would take that to mean that there is no noise, so the committee counts them as "
        f"{cases:.0f} in all, each with its share. If the shares are very unequal, its intervals "
        "may still be too narrow. Drop copies that are accidents (drop_duplicates), and divide "
        "sample_weight by its mean."
    )
    return replace(training, weights=weights * cases / total)


def _separate_cases(x: Tensor, c: Tensor, weights: Tensor) -> float:
    """Equal inputs are one case, unless their targets differ and so show the noise."""
    cells = np.ascontiguousarray(x.numpy() + 0)  # no −0.0
    as_bytes = cells.view(f"V{cells[0].nbytes}").ravel()
    _, first, which = np.unique(as_bytes, return_index=True, return_inverse=True)
    differs = (c != c[first[which]]).reshape(len(c), -1).any(1).numpy()
    totals = np.bincount(which, weights.numpy())
    return float(np.where(np.bincount(which, differs) > 0, totals, 1).sum())
