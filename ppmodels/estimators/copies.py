"""Copied rows, which tell a network that can pass through every row that there is no noise."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ppmodels.estimators.long_tables import sample_of_rows
from ppmodels.estimators.training import Training
from ppmodels.inference.errors import warn
from ppmodels.processes.network import Network

_HARMLESS, _WORTH_TELLING = 1.05, 1.15  # times that the average case counts
_MOSTLY_SEEN = 0.1  # separate cases for each row of a sample
_FEWEST_CASES = 10  # so few must recur
_NEAR = 0.15  # of the distance between neighbours, if the targets' rows were spread evenly


def with_copies_discounted(training: Training) -> Training:
    """Scale the weights down until they add up to the separate cases, if the noise could collapse.

    A copied row keeps its share, so a weight of 3 is still the row three times.
    """
    process, c, weights = training.process, training.c, training.weights
    is_flexible = isinstance(process, Network) and bool(process.hidden)
    if not (is_flexible and c.is_floating_point() and process.standardise_target):
        return training
    some = training.on_rows(torch.from_numpy(sample_of_rows(len(c), training.x[0].numel())))
    if weights is None:
        if _distinct(some.c).max() + 1 == len(some.c):
            return training
        weights = torch.ones(len(c), dtype=torch.float64)
    total, cases = float(weights.sum()), _separate_cases(some)
    if cases > _MOSTLY_SEEN * len(some.c):  # or else a sample has met about all of them
        cases *= len(c) / len(some.c)
    if cases < _FEWEST_CASES or total <= _HARMLESS * cases:
        return training
    if total > _WORTH_TELLING * cases:
        warn(
            f"Through copied rows or sample_weight, {cases:.0f} separate rows count as "
            f"{total:.0f}. A network would take that to mean that there is no noise, so the "
            f"committee counts them as {cases:.0f} in all, each with its share. If the shares are "
            "very unequal, its intervals may still be too narrow. Drop copies that are accidents "
            "(drop_duplicates), and divide sample_weight by its mean."
        )
    return replace(training, weights=weights * cases / total)


def _distinct(table: Tensor) -> Tensor:
    """A number for each row, from 0, which equal rows share."""
    cells = np.ascontiguousarray(table.reshape(len(table), -1).numpy() + 0)  # no −0.0
    return torch.from_numpy(
        np.unique(cells.view(f"V{cells[0].nbytes}"), return_inverse=True)[1].ravel()
    )


def _gathered(x: Tensor, c: Tensor) -> Tensor:
    """Rows with one target become exact copies, if all their inputs are nearly the same."""
    which = _distinct(c)
    sizes = which.bincount()
    centres = x.new_zeros(len(sizes), x.shape[1]).index_add_(0, which, x) / sizes[:, None]
    scatter = which.bincount((x - centres[which]).square().sum(1)) / sizes
    spacing = x.var(0, correction=0).sum().sqrt() * len(sizes) ** (-1 / x.shape[1])
    return torch.where((scatter.sqrt() < _NEAR * spacing)[which, None], centres[which], x)


def _separate_cases(some: Training) -> float:
    """Equal inputs are one case, unless their targets differ and so show the noise."""
    c, which = some.c, _distinct(_gathered(some.x.double(), some.c)).numpy()
    first = np.unique(which, return_index=True)[1]
    differs = (c != c[first[which]]).reshape(len(c), -1).any(1).numpy()
    totals = np.bincount(which, None if some.weights is None else some.weights.numpy())
    return float(np.where(np.bincount(which, differs) > 0, totals, 1).sum())
