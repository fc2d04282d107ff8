"""How strongly a network's prediction depends on each input."""

from collections.abc import Mapping, Sequence

import pandas as pd
import torch
from torch import Tensor

from ppmodels.estimators.members import member_thetas
from ppmodels.estimators.training import Training
from ppmodels.inference.model.chunks import at_once
from ppmodels.inference.networks.curvature import fisher_outputs
from ppmodels.likelihoods.table import likelihood_of
from ppmodels.process.contract import in_float64

ROWS_USED = 4096


def squared_slopes(training: Training, mode: Mapping[str, Tensor]) -> Tensor | None:
    """For each input, its variance times the mean Fisher information that q(c|x) has about it.

    None if the head has no gradient by its inputs, as with symbols.
    """
    process, sizes, x, c = training.process, training.sizes, training.x, training.c
    if not (x.is_floating_point() and process.features_are_inputs):
        return None
    theta = {name: values[0] for name, values in member_thetas(process, sizes, mode).items()}
    used = torch.randperm(len(x), generator=torch.Generator().manual_seed(0))[:ROWS_USED]
    total, fisher = x.new_zeros(x.shape[-1]), likelihood_of(process, sizes).fisher
    for rows in used.split(at_once(1024 * x[0].numel())):  # as if each input met so many units
        with in_float64(), torch.enable_grad():
            inputs = x[rows].requires_grad_()
            parts = fisher_outputs(fisher, process.head(inputs, theta), c[rows])
            parts = [part.reshape(len(rows), -1) for part in parts if part.requires_grad]
            if not parts:
                return None
            sums = torch.cat(parts, 1).sum(0).unbind()
        for output in sums:
            (slopes,) = torch.autograd.grad(output, inputs, retain_graph=True)
            total += slopes.square().flatten(0, -2).sum(0)
    variance = x.flatten(0, -2).var(0, correction=0)
    return (total * variance / len(used))[: sizes.inputs]  # a sequence's last channel is its mask


def shares_by_column(slopes: Tensor, columns: Sequence[str]) -> "pd.Series[float]":
    """Root mean square slopes that sum to one. The inputs made from one column count together."""
    roots = pd.Series(slopes.numpy(), index=list(columns)).groupby(level=0, sort=False).sum() ** 0.5
    return (roots / (roots.sum() or 1)).rename("relevance")
