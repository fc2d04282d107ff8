"""Learn a metric from a window's draws and gradients, and choose its kind.

The metric Σ with Σ cov(∇log p) Σ = cov(z) brings the posterior nearest to a standard normal, in
Fisher divergence (Seyboldt, Carlson and Carpenter). For a Gaussian it is exact as soon as the draws
span the space, however badly the chains have mixed. Its principal directions are found on some
draws and measured on others, so that noise is not learnt. Those that pay for their cost are kept.
"""

import math
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from .metric import DenseMetric, DiagonalMetric, LowRankMetric, Metric, centred

Kind = Literal["auto", "diagonal", "low_rank", "dense"]
Groups = list[list[int]]  # of chains

ALWAYS_DENSE_UP_TO = 32  # dimensions; the product then costs less than compiling another kind
_RANKS = (2, 4, 8, 16, 32, 64, 128)  # few, since each is compiled
_LARGEST_SUBSPACE = 1024
_WORTHWHILE = 1.15  # the least predicted gain over a diagonal metric
_FEWEST_DRAWS = 16
_RIDGE = 1e-4
_COMPARED_DRAWS = 16


class Costs(NamedTuple):
    """In additions and products, so that a seed gives the same metric on any machine."""

    step: float  # with a diagonal metric
    steps_per_draw: float


class _Spectrum(NamedTuple):
    """Directions from the widest to the narrowest, and what held-out draws say of them."""

    directions: Tensor
    variances: Tensor  # that the metric would have
    misfits: Tensor  # the variance of draws, and of gradients, that it would leave; 1 if Gaussian
    other_misfit: float  # the same, for all the other directions


def modes(z: Tensor, gradient: Tensor) -> Groups:
    """Groups of chains that can share a metric: they overlap, or see the same curvature.

    If two chains see one Hessian then z·g′ = z′·g for their centred draws, in any coordinates.
    """
    mean, variance = z.mean(1), z.var(1)
    every = math.ceil(z.shape[1] / _COMPARED_DRAWS)
    z, gradient = centred(z[:, ::every]), centred(gradient[:, ::every])
    groups, left = [], torch.arange(len(z))
    while len(left):
        group, left = [int(left[0])], left[1:]
        for k in group:  # which grows
            gaps = (mean[left] - mean[k]).square() / (variance[left] + variance[k])
            is_linked = (gaps < 16).all(-1)
            far = left[~is_linked]
            there, back = z[far] @ gradient[k].T, gradient[far] @ z[k].T
            norms = (there.square() + back.square()).sum((1, 2))
            is_linked[~is_linked] = 2 * (there * back).sum((1, 2)) > 0.3 * norms
            group += left[is_linked].tolist()
            left = left[~is_linked]
            if not len(left):
                break
        groups.append(sorted(group))
    return groups


def choose_metric(
    z: Tensor, gradient: Tensor, old: Metric, groups: Groups, kind: Kind, costs: Costs
) -> Metric:
    """A metric for each chain, learnt with the others of its group.

    The draws and gradients are (chains, draws, size), each centred on its own chain's mean.
    """
    chains, _, size = z.shape
    scales, fits = old.scale.cpu().double(), []
    for group in groups:
        x, g = z[group], gradient[group]
        start = DiagonalMetric(scales[group].log().mean(0).exp())
        scale = start.fitted(x.flatten(0, 1), g.flatten(0, 1)).root
        share = costs._replace(steps_per_draw=costs.steps_per_draw * len(group) / chains)
        fits.append(LowRankMetric(scale, *_directions(x / scale, g * scale, kind, share)))

    rank = max(len(fit.stretches) for fit in fits)
    is_dense = isinstance(old, DenseMetric) and (size <= ALWAYS_DENSE_UP_TO or kind == "dense")
    metrics: list[Metric]
    if is_dense or kind == "dense" or (kind == "auto" and 2 * rank > size):
        metrics = [fit.dense() for fit in fits]
    elif rank:
        metrics = [_padded(fit, rank) for fit in fits]
    else:
        metrics = [DiagonalMetric(fit.scale) for fit in fits]

    owners = torch.empty(chains, dtype=torch.long)
    for k, group in enumerate(groups):
        owners[group] = k

    def for_each_chain(parts: tuple[Tensor, ...]) -> Tensor:
        return torch.stack(parts)[owners] if parts[1:] else parts[0].expand(chains, *parts[0].shape)

    return type(metrics[0])(*map(for_each_chain, zip(*metrics, strict=True)))


def _padded(fit: LowRankMetric, rank: int) -> LowRankMetric:
    more, pad = rank - len(fit.stretches), torch.nn.functional.pad
    return LowRankMetric(
        fit.scale, pad(fit.directions, (0, 0, 0, more)), pad(fit.stretches, (0, more))
    )


def _directions(x: Tensor, g: Tensor, kind: Kind, costs: Costs) -> tuple[Tensor, Tensor]:
    """The directions to keep and their stretches, after a diagonal metric has done what it can."""
    chains, draws, size = x.shape
    none = x.new_zeros(0, size), x.new_zeros(0)
    heat = -(x * g).mean()  # 1 in equilibrium, and far more on the way there
    if kind == "diagonal" or size < 2 or chains * draws < _FEWEST_DRAWS or not 0 < heat < math.inf:
        return none
    x, g = x / heat.sqrt(), g / heat.sqrt()
    is_held_out = torch.arange(chains * draws) >= chains * draws * 3 // 4
    x, g = x.flatten(0, 1), g.flatten(0, 1)
    taught = (~is_held_out).nonzero()[:, 0]
    if kind != "dense" and size > (most := _affordable_subspace(size, costs)):
        taught = taught[torch.linspace(0, len(taught) - 1, min(most // 2, len(taught))).long()]
    try:
        axes = _principal_axes(x[taught], g[taught])
        spectrum = _measured(axes, x[is_held_out], g[is_held_out])
        kept = _worth_keeping(spectrum, kind, costs.step)
        if len(kept) == size and len(x) >= 4 * size:  # enough draws to need none held out
            spectrum = _measured(_principal_axes(x, g), x, g)
    except torch.linalg.LinAlgError:  # on the way in, gradients can span too many magnitudes
        return none
    return spectrum.directions[kept], spectrum.variances[kept].sqrt() - 1


def _affordable_subspace(size: int, costs: Costs) -> int:
    """The dimension whose factorisations take about as long as ten draws of each chain."""
    budget, most = max(6 * costs.steps_per_draw * costs.step, 4e6), _LARGEST_SUBSPACE
    while most > 64 and most**2 * (most + size / 5) > budget:
        most = most * 7 // 8
    return most


def _principal_axes(x: Tensor, g: Tensor) -> Tensor:
    """The eigenvectors, as rows, of Σ within the span of the draws and gradients."""
    draws, size = x.shape
    if 2 * draws < size:
        basis, coordinates = torch.linalg.qr(torch.cat([x, g]).T)
        return _principal_axes(*coordinates.T.chunk(2)) @ basis.T
    ridge = _RIDGE * torch.eye(size, dtype=x.dtype)
    lower = torch.linalg.cholesky(g.T @ g / draws + ridge)
    values, vectors = torch.linalg.eigh(lower.T @ (x.T @ x / draws + ridge) @ lower)
    root = torch.linalg.solve_triangular(lower.T, vectors * values.abs() ** 0.25, upper=True)
    return torch.linalg.eigh(root @ root.T).eigenvectors.T


def _measured(axes: Tensor, x: Tensor, g: Tensor) -> _Spectrum:
    spread, slope = ((y @ axes.T).square().mean(0) for y in (x, g))
    misfits = (spread * slope).sqrt()
    # Where the gradient hardly changes, as between walls, nothing is known.
    variances = torch.where(misfits > 1e-4, (spread / slope).sqrt(), 1).clamp(1e-12, 1e12)
    others = max(x.shape[1] - len(axes), 1)
    left = [
        (y.square().sum() / len(y) - part.sum()) / others for y, part in ((x, spread), (g, slope))
    ]
    order = variances.argsort(descending=True)
    other_misfit = max(float((left[0] * left[1]).abs().sqrt()), 1)
    return _Spectrum(axes[order], variances[order], misfits[order].clamp(min=1), other_misfit)


def _worth_keeping(spectrum: _Spectrum, kind: Kind, step_cost: float) -> Tensor:
    """The places of some of the widest and of the narrowest directions.

    A draw costs as many steps as it takes to cross the widest direction that is left, and the step
    size goes as (Σ curvature²)^(−1/4).
    """
    count, size = spectrum.directions.shape
    everything = torch.arange(count)
    if kind == "dense":
        return everything
    _, variances, misfits, other = spectrum

    def predicted(is_kept: Tensor) -> Tensor:
        left = torch.where(is_kept, 1, variances)
        width = ((misfits * left) ** 4).sum(-1) + (size - count) * other**4
        stiffness = ((misfits / left) ** 2).sum(-1) + (size - count) * other**2
        return width ** (1 / 8) * stiffness ** (1 / 4)

    is_free = kind == "auto" and size <= ALWAYS_DENSE_UP_TO
    nothing = everything < 0
    choices = (
        [] if kind == "low_rank" else [(predicted(nothing) * step_cost / _WORTHWHILE, nothing)]
    )
    for rank in (rank for rank in _RANKS if rank < count or rank == _RANKS[0]):
        wide = torch.arange(rank + 1)[:, None]
        splits = (everything < wide) | (everything >= count - rank + wide)
        steps, best = predicted(splits).min(0)
        choices.append((steps * (step_cost + 3 * size * rank * (not is_free)), splits[best]))
    if kind == "auto" and 2 * count > size:
        choices.append((predicted(~nothing) * (step_cost + 2 * size**2 * (not is_free)), ~nothing))
    return everything[min(choices, key=lambda choice: choice[0])[1]]
