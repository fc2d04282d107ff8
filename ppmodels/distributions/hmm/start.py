"""Where the Gaussian emissions of a hidden Markov model start, from standardised sequences."""

import torch
from torch import Tensor

from ppmodels.distributions.gaussian import fit_gaussians
from ppmodels.distributions.hmm.class_tables import ClassTable
from ppmodels.distributions.k_means import clusters
from ppmodels.process.sizes import Theta

_MOST_VALUES, _FEWEST_SEQUENCES = 2**19, 64


def emission_start(
    x: Tensor, c: Tensor, tables: dict[str, ClassTable], covariance: str, in_order: bool, seed: int
) -> Theta:
    """The sites of the emissions' tables, from one hard assignment of steps to states."""
    classes, *steps, states, _ = tables["mean"].shape
    order = torch.randperm(len(x), generator=torch.Generator().manual_seed(seed))
    some = order[: max(_MOST_VALUES // x[0].numel(), _FEWEST_SEQUENCES)].sort().values
    x, is_real = x[some], x[some, :, -1] > 0
    values, labels = x[..., :-1][is_real].double(), c[some, None].expand_as(is_real)[is_real]
    groups = [labels == label for label in range(classes)]
    shares = _stretches(is_real, states) if in_order else _clusters(values, groups, states, seed)
    rows = [own if own.any() else ~own for own in groups]
    each = zip(*(fit_gaussians(values[own], shares[own], covariance) for own in rows), strict=True)
    fits = {name: torch.stack(fit) for name, fit in zip(tables, each, strict=False)}
    sites = {"log_width_level": fits["log_width"].mean()}
    fits["log_width"] -= sites["log_width_level"]
    for name, value in fits.items():
        sites |= ClassTable.split(name, value[:, None] if steps else value)
    return sites


def _stretches(is_real: Tensor, states: int) -> Tensor:
    """The states are equal stretches of each sequence."""
    progress = (is_real.cumsum(1) - 1) / is_real.sum(1, keepdim=True)
    return torch.eye(states).double()[(progress[is_real] * states).long()]


def _clusters(values: Tensor, groups: list[Tensor], states: int, seed: int) -> Tensor:
    """The steps are standardised class by class, so that every class has a use for every state."""
    within = values.clone()
    for own in filter(torch.any, groups):
        centred = values[own] - values[own].mean(0)
        within[own] = centred / (centred.square().mean(0) + 1e-6).sqrt()
    return clusters(within, states, seed)
