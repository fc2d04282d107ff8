"""The Gauss-Newton curvature of a likelihood whose model takes its data row by row."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..model.joint import LogJoint
from ..model.sites import is_data
from .jacobians import linearise

_LARGEST_DENSE = 1500
_ROWS_SAMPLED = 10_000

# From a head to functions of the weights whose Jacobian J has JᵀJ = a row's Fisher information,
# that of the mean first. None if it is not known.
Fisher = Callable[[Any], list[Tensor] | None]


def fisher_outputs(fisher: Fisher, head: Any, value: Tensor) -> list[Tensor]:
    """Where the information is not known, the squared gradient of the log density estimates it.

    That is close enough to steer a search or to rank inputs. An error bar takes it only at a kink.
    """
    return fisher(head) or [head.log_prob(value)]


class Information(NamedTuple):
    """The Fisher information, in units of the prior, with a part for each of `fisher_outputs`."""

    parts: list[Tensor]
    is_square: bool  # whether each part is JᵀJ; otherwise it is J, which is then the shorter
    is_sketched: bool


def information(
    joint: LogJoint,
    fisher: Fisher,
    z: Tensor,
    whiten: Callable[[Tensor], Tensor],
    largest: int,
    fixed: tuple[str, ...] = (),
) -> Information:
    """Memory is bounded by `largest` × the weights, however many rows there are.

    Past `largest` weights and as many rows of J, those rows are added into `largest` with random
    signs. That keeps the expectation of JᵀJ, and is accurate while Σγ is well below `largest`.
    """
    chunks = (
        [whiten(part.jacobian) for part in parts if part.jacobian is not None]
        for parts in linearise(joint, z, partial(fisher_outputs, fisher), fixed)
    )
    first = next(chunks)
    if not first:
        return Information([z.new_zeros((1, len(z)))], False, False)
    heights = [len(joint.args[0]) * block.shape[1] for block in first]
    is_square = len(z) <= min(largest, sum(heights))
    parts = [z.new_zeros((len(z) if is_square else min(h, largest), len(z))) for h in heights]
    generator, done = torch.Generator().manual_seed(0), 0
    for blocks in chain([first], chunks):
        for part, block in zip(parts, blocks, strict=True):
            rows = block.flatten(0, 1)
            if is_square:
                part.addmm_(rows.T, rows)
            else:
                signs = 2 * torch.randint(2, (len(rows), 1), generator=generator) - 1
                places = done * block.shape[1] + torch.arange(len(rows))
                part.index_add_(0, places % len(part), signs * rows)
        done += len(blocks[0])
    return Information(parts, is_square, not is_square and max(heights) > largest)


class Curvature(NamedTuple):
    """Of H, the posterior's curvature in units of the prior's standard deviations."""

    gamma: Tensor  # MacKay's γ for each coordinate: 1 − posterior variance / prior variance
    log_determinant: float
    gamma_of_mean: float  # the share of Σγ that the mean has used up, rather than the spread


def gauss_newton(joint: LogJoint, fisher: Fisher, z: Tensor, prior_spread: Tensor) -> Curvature:
    """H = I + JᵀJ, for a search over scales: a long table is stood for by a sample of its rows."""
    parts, is_square, _ = _sampled_information(joint, fisher, z, prior_spread)
    if is_square:
        factor = cholesky_with_prior(torch.stack(parts).sum(0))
        covariance = torch.cholesky_inverse(factor)
        gamma = 1 - covariance.diagonal()
        of_spread = sum(float((covariance * part).sum()) for part in parts[1:])
    else:
        J = torch.cat(parts)
        factor = cholesky_with_prior(J @ J.T)
        gamma = torch.linalg.solve_triangular(factor, J, upper=False).square().sum(0)
        last = factor[len(parts[0]) :, len(parts[0]) :]  # a Schur complement's factor
        of_spread = float((1 - torch.cholesky_inverse(last).diagonal()).sum())
    gamma = gamma.nan_to_num(1).clamp(0, 1)
    log_determinant = 2 * float(factor.diagonal().log().sum())
    return Curvature(gamma, log_determinant, float(gamma.sum()) - of_spread)


def left_out_variance(joint: LogJoint, fisher: Fisher, z: Tensor, prior_spread: Tensor) -> float:
    """The variance with which a row is predicted from the others, over that of its noise.

    It is the mean of 1 / (1 − leverage), for a Gaussian head linearised at z.
    """
    parts, is_square, is_sketched = _sampled_information(joint, fisher, z, prior_spread)
    if is_sketched or len(joint.args[0]) > _ROWS_SAMPLED:  # every row gets the mean leverage
        (values,) = (site["value"].numel() for site in joint.sites.values() if is_data(site))
        return values / max(values - gauss_newton(joint, fisher, z, prior_spread).gamma_of_mean, 1)
    if not is_square:
        J = torch.cat(parts)
        remaining = torch.cholesky_inverse(cholesky_with_prior(J @ J.T)).diagonal()[: len(parts[0])]
        return float(remaining.reciprocal().mean())
    factor, leverages = cholesky_with_prior(torch.stack(parts).sum(0)), [z[:0]]
    fixed = _without_spread(joint, prior_spread)
    for mean, *_ in linearise(joint, z, partial(fisher_outputs, fisher), fixed):
        if mean.jacobian is None:
            return 1.0
        rows = (mean.jacobian * prior_spread).flatten(0, 1)
        leverages.append(torch.linalg.solve_triangular(factor, rows.T, upper=False).square().sum(0))
    return float((1 - torch.cat(leverages)).clamp(min=1e-12).reciprocal().mean())


def _sampled_information(
    joint: LogJoint, fisher: Fisher, z: Tensor, prior_spread: Tensor
) -> Information:
    sample = sampled_rows(joint)
    unit = prior_spread * math.sqrt(len(joint.args[0]) / len(sample.args[0]))
    fixed = _without_spread(joint, prior_spread)
    return information(sample, fisher, z, lambda J: J.mul_(unit), _LARGEST_DENSE, fixed)


def _without_spread(joint: LogJoint, spread: Tensor) -> tuple[str, ...]:
    return tuple(name for name, latent in joint.latents.items() if not spread[latent.span].any())


def sampled_rows(joint: LogJoint) -> LogJoint:
    """The model on at most 10,000 of its rows, the same ones every time."""
    if (count := len(joint.args[0])) <= _ROWS_SAMPLED:
        return joint
    rows = torch.randperm(count, generator=torch.Generator().manual_seed(0))[:_ROWS_SAMPLED]
    return joint.on_rows(rows)


def row_chunks(joint: LogJoint) -> Iterator[LogJoint]:
    """The model on each run of 10,000 of its rows."""
    for rows in zip(*(x.split(_ROWS_SAMPLED) for x in joint.args), strict=True):
        yield joint.with_arguments(rows, joint.kwargs)


def cholesky_with_prior(gram: Tensor) -> Tensor:
    """The Cholesky factor of I + gram. With almost no noise, rounding would swamp the I."""
    gram.diagonal().mul_(1 + 1e-12).add_(1)
    return torch.linalg.cholesky_ex(gram).L
