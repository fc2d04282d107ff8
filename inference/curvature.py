"""The Gauss-Newton curvature of a likelihood whose model takes its data row by row."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributions import Categorical

from .joint import LogJoint, is_data, sample_sites

_ELEMENTS_PER_CHUNK = 2**19
_LARGEST_DENSE = 1500


def _fisher_factors(joint: LogJoint, z: Tensor) -> Iterator[Tensor]:
    """Blocks of rows of a J with JᵀJ = the Fisher information. The model's args are its rows."""

    def outputs(z: Tensor, *row: Tensor) -> Tensor:
        one = joint.with_arguments([x[None] for x in row], joint.kwargs)
        with one.context(z):
            (fn,) = (site["fn"] for site in sample_sites(one.run_at(z)).values() if is_data(site))
            if not isinstance(fn, Categorical):
                return (fn.mean / fn.stddev.detach()).flatten()
            roots = (0.5 * fn.logits.detach()).exp()
            if fn.param_shape[-1] == 2:
                return roots.prod(-1) * fn.logits.diff().flatten()
            return (roots * fn.logits).flatten()

    chunk = max(16, _ELEMENTS_PER_CHUNK // len(z))
    for rows in zip(*(x.split(chunk) for x in joint.args), strict=True):
        with torch.enable_grad():
            copies = z.expand(len(rows[0]), -1).clone().requires_grad_()  # one gradient a row
            try:
                values = torch.vmap(outputs)(copies, *rows)
            except RuntimeError:  # the model branches on values
                values = torch.stack([outputs(*row) for row in zip(copies, *rows, strict=True)])
            sums = values.sum(0).unbind()
        yield from (torch.autograd.grad(total, copies, retain_graph=True)[0] for total in sums)


class Curvature(NamedTuple):
    """Of H, the posterior's curvature in units of the prior's standard deviations."""

    gamma: Tensor  # MacKay's γ for each coordinate: 1 − posterior variance / prior variance
    log_determinant: float


def _outputs_per_row(joint: LogJoint) -> int:
    (fn,) = (site["fn"] for site in joint.sites.values() if is_data(site))
    return fn.param_shape[-1] if isinstance(fn, Categorical) else fn.event_shape.numel()


def gauss_newton(joint: LogJoint, z: Tensor, prior_spread: Tensor) -> Curvature:
    """H = I + JᵀJ, factorised on the side of J that is shorter.

    Past 1,500 coordinates and as many rows, the rows are first added into 1,500 with random signs.
    That keeps the curvature's expectation, and is accurate while Σγ is well below 1,500.
    """
    blocks = (block * prior_spread for block in _fisher_factors(joint, z))
    outputs = len(joint.args[0]) * _outputs_per_row(joint)
    if len(z) <= min(_LARGEST_DENSE, outputs):
        gram = z.new_zeros((len(z), len(z)))
        for block in blocks:
            gram.addmm_(block.T, block)
        factor = _factor(gram)
        gamma = 1 - torch.cholesky_inverse(factor).diagonal()
    else:
        sketch, count = z.new_zeros((min(_LARGEST_DENSE, outputs), len(z))), 0
        generator = torch.Generator().manual_seed(0)
        for block in blocks:
            signs = 2 * torch.randint(2, (len(block), 1), generator=generator) - 1
            sketch.index_add_(0, (count + torch.arange(len(block))) % len(sketch), signs * block)
            count += len(block)
        factor = _factor(sketch[:count] @ sketch[:count].T)
        gamma = torch.linalg.solve_triangular(factor, sketch[:count], upper=False).square().sum(0)
    return Curvature(gamma.nan_to_num(1).clamp(0, 1), 2 * float(factor.diagonal().log().sum()))


def _factor(gram: Tensor) -> Tensor:
    """The Cholesky factor of I + gram. With almost no noise, rounding would swamp the I."""
    gram.diagonal().mul_(1 + 1e-12).add_(1)
    return torch.linalg.cholesky_ex(gram).L
