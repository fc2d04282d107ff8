"""The Gauss-Newton curvature of a likelihood whose model takes its data row by row."""

import math
from collections.abc import Callable
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..model.joint import LogJoint
from .jacobians import linearise
from .rows import row_count, row_weights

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
    generator, done, roots = torch.Generator().manual_seed(0), 0, row_weights(joint).sqrt()
    for blocks in chain([first], chunks):
        for part, block in zip(parts, blocks, strict=True):
            rows = block.mul_(roots[done : done + len(block), None, None]).flatten(0, 1)
            if is_square:
                part.addmm_(rows.T, rows)
            else:
                signs = 2 * torch.randint(2, (len(rows), 1), generator=generator) - 1
                places = done * block.shape[1] + torch.arange(len(rows))
                part.index_add_(0, places % len(part), signs * rows)
        done += len(blocks[0])
    return Information(parts, is_square, not is_square and max(heights) > largest)


def well_determined(joint: LogJoint, fisher: Fisher, z: Tensor, prior_spread: Tensor) -> float:
    """MacKay's Σγ: how many weights the data determine. A sample stands for a long table."""
    parts, is_square, _ = _sampled_information(joint, fisher, z, prior_spread)
    gram = torch.stack(parts).sum(0) if is_square else (J := torch.cat(parts)) @ J.T
    return len(gram) - float(torch.cholesky_inverse(cholesky_with_prior(gram)).trace())


def left_out_variance(joint: LogJoint, fisher: Fisher, z: Tensor, prior_spread: Tensor) -> float:
    """The variance with which a row is predicted from the others, over that of its noise.

    It is the mean of 1 / (1 − leverage), for a linear Gaussian head with up to 1,500 weights.
    """
    parts, is_square, _ = _sampled_information(joint, fisher, z, prior_spread)
    gram = torch.stack(parts).sum(0) if is_square else (J := torch.cat(parts)).T @ J
    factor, variances, sample = cholesky_with_prior(gram), [], sampled_rows(joint)
    fixed = _without_spread(joint, prior_spread)
    for mean, *_ in linearise(sample, z, partial(fisher_outputs, fisher), fixed):
        if mean.jacobian is None:
            return 1.0
        rows = (mean.jacobian * prior_spread).flatten(0, 1)
        white = torch.linalg.solve_triangular(factor, rows.T, upper=False)
        variances.append(white.square().sum(0).view(mean.value.shape))
    weights = row_weights(sample)
    ratios = (1 - weights[:, None] * torch.cat(variances)).clamp(min=1e-12).reciprocal()
    return float(weights @ ratios.mean(1) / weights.sum())


def _sampled_information(
    joint: LogJoint, fisher: Fisher, z: Tensor, prior_spread: Tensor
) -> Information:
    sample = sampled_rows(joint)
    unit = prior_spread * math.sqrt(row_count(joint) / row_count(sample))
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


def cholesky_with_prior(gram: Tensor) -> Tensor:
    """The Cholesky factor of I + gram. With almost no noise, rounding would swamp the I."""
    gram.diagonal().mul_(1 + 1e-12).add_(1)
    return torch.linalg.cholesky_ex(gram).L
