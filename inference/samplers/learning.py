"""Learn a metric from a window's draws and gradients, and choose its kind.

The metric Σ with Σ cov(∇log p) Σ = cov(z) brings the posterior nearest to a standard normal, in
Fisher divergence (Seyboldt, Carlson and Carpenter). For a Gaussian it is exact as soon as the draws
span the space, however badly the chains have mixed. Its principal directions are found on some
draws and measured on others, so that noise is not learnt. Those that pay for their cost are kept.
"""

import math
from contextlib import suppress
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
_MOST_TURNS, _SCALES_AGREE = 3, 0.1
_FEWEST_DRAWS = 16
_RIDGE = 1e-4  # it stands in for the directions that the draws do not span
_COMPARED_DRAWS = 16


class Costs(NamedTuple):
    """In additions and products, so that a seed gives the same metric on any machine."""

    step: float  # with a diagonal metric
    steps_per_draw: float


class _Spectrum(NamedTuple):
    """Directions from the widest to the narrowest, and what held-out draws say of them.

    The other tensors have one more entry, for a typical direction outside their span.
    """

    directions: Tensor
    variances: Tensor  # that the metric would have
    misfits: Tensor  # the variance of draws, and of gradients, that it would leave; 1 if Gaussian
    counts: Tensor  # how many directions an entry stands for

    def common_variance(self, is_kept: Tensor) -> Tensor:
        """The one variance that best suits all the directions that are not kept."""
        weights = self.counts * self.misfits * ~is_kept
        wide, narrow = ((weights * x).sum(-1) for x in (self.variances, 1 / self.variances))
        return (wide / narrow).sqrt().nan_to_num(1)

    def steps(self, is_kept: Tensor) -> Tensor:
        """In proportion to the steps of a draw, if these directions are kept.

        A draw must cross the widest direction, and its step size goes as (Σ curvature²)^(−1/4).
        """
        left = torch.where(is_kept, 1, self.variances / self.common_variance(is_kept)[..., None])
        width = (self.counts * (self.misfits * left) ** 4).sum(-1) ** (1 / 8)
        return width * (self.counts * (self.misfits / left) ** 2).sum(-1) ** (1 / 4)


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
        x, g = z[group].flatten(0, 1), gradient[group].flatten(0, 1)
        start = DiagonalMetric(scales[group].log().mean(0).exp())
        scale = start.fitted(x, g).root
        share = costs._replace(steps_per_draw=costs.steps_per_draw * len(group) / chains)
        fits.append(_fitted(x, g, scale, kind, share))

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


def _fitted(x: Tensor, g: Tensor, scale: Tensor, kind: Kind, costs: Costs) -> LowRankMetric:
    """The directions and the scales, in turn: a few extreme directions distort every scale."""
    draws, size = x.shape
    fit = LowRankMetric(scale, x.new_zeros(0, size), x.new_zeros(0))
    if kind == "diagonal" or size < 2 or draws < _FEWEST_DRAWS:
        return fit
    heat = -torch.vdot(x.flatten(), g.flatten()) / x.numel()  # 1 in equilibrium; more on the way
    if not 0 < heat < math.inf:
        return fit
    x, g = x / heat.sqrt(), g / heat.sqrt()
    most = size if kind == "dense" else _affordable_subspace(size, costs)
    with suppress(torch.linalg.LinAlgError):  # on the way in, gradients span too many magnitudes
        for _ in range(_MOST_TURNS):
            turned = _with_directions(x, g, scale, kind, most, costs.step)
            if not len(turned.stretches):
                break
            fit = turned
            white = DiagonalMetric(torch.ones_like(scale)).fitted(fit.whitened(x), fit.force(g))
            if 2 * len(fit.stretches) > size or white.root.log().std() < _SCALES_AGREE:
                break
            scale = fit.scale * white.root
    return fit


def _with_directions(
    x: Tensor, g: Tensor, scale: Tensor, kind: Kind, most: int, step_cost: float
) -> LowRankMetric:
    """They are sought in a subspace of at most `most` dimensions."""
    (draws, size), cut = x.shape, len(x) * 3 // 4
    taught = torch.linspace(0, cut - 1, cut if size <= most else min(most // 2, cut)).round().long()
    axes = _principal_axes(x[taught] / scale, g[taught] * scale)
    spectrum = _measured(axes, x[cut:] / scale, g[cut:] * scale)
    is_kept = _worth_keeping(spectrum, kind, step_cost)
    if is_kept.sum() == size and draws >= 4 * size:  # enough draws to need none held out
        spectrum = _measured(_principal_axes(x / scale, g * scale), x / scale, g * scale)
    common = spectrum.common_variance(is_kept)
    stretches = (spectrum.variances[is_kept] / common).sqrt() - 1
    return LowRankMetric(scale * common.sqrt(), spectrum.directions[is_kept[:-1]], stretches)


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
    ridge = (_RIDGE if draws < 2 * size else _RIDGE**2) * torch.eye(size, dtype=x.dtype)
    lower = torch.linalg.cholesky(g.T @ g / draws + ridge)
    values, vectors = torch.linalg.eigh(lower.T @ (x.T @ x / draws + ridge) @ lower)
    root = torch.linalg.solve_triangular(lower.T, vectors * values.abs() ** 0.25, upper=True)
    return torch.linalg.eigh(root @ root.T).eigenvectors.T


def _measured(axes: Tensor, x: Tensor, g: Tensor) -> _Spectrum:
    count, size = axes.shape
    counts = torch.tensor([1] * count + [size - count])

    def variances_of(y: Tensor) -> Tensor:
        along = (y @ axes.T).square().mean(0)
        outside = (y.norm() ** 2 / len(y) - along.sum()) / max(size - count, 1)
        return torch.cat([along, outside[None]])

    spread, slope = variances_of(x), variances_of(g)
    misfits = (spread * slope).sqrt().nan_to_num(0)
    # Where the gradient hardly changes, as between walls, nothing is known.
    variances = torch.where(misfits > 1e-4, (spread / slope).sqrt(), 1).nan_to_num(1)
    order = torch.cat([variances[:-1].argsort(descending=True), torch.tensor([count])])
    variances, misfits = variances[order].clamp(1e-12, 1e12), misfits[order].clamp(min=1)
    return _Spectrum(axes[order[:-1]], variances, misfits, counts)


def _worth_keeping(spectrum: _Spectrum, kind: Kind, step_cost: float) -> Tensor:
    """Flags for some of the widest and some of the narrowest directions: the cheapest choice."""
    count, size = spectrum.directions.shape
    places = torch.arange(count + 1)
    everything, nothing = places < count, places < 0
    if kind == "dense":
        return everything
    price = 0 if kind == "auto" and size <= ALWAYS_DENSE_UP_TO else size  # of one direction
    choices = []
    if kind == "auto":
        choices.append((spectrum.steps(nothing) * step_cost / _WORTHWHILE, nothing))
    if kind == "auto" and 2 * count > size:
        choices.append((spectrum.steps(everything) * (step_cost + 1.5 * price * size), everything))
    for rank in (rank for rank in _RANKS if rank < count or rank == _RANKS[0]):
        wide = torch.arange(rank + 1)[:, None]
        splits = everything & ((places < wide) | (places >= count - rank + wide))
        steps, best = spectrum.steps(splits).min(0)
        choices.append((steps * (step_cost + 2.5 * price * rank), splits[best]))
    return min(choices, key=lambda choice: choice[0])[1]
