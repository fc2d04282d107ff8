"""Predict through the linearised network: its outputs are Gaussian if its weights are.

A logit with mean a and variance s² gives MacKay's moderated output σ(a / √(1 + π s²/8)). Weights
drawn from the same Gaussian and pushed through the full network would predict badly.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Categorical, MultivariateNormal

from ..model.joint import LogJoint
from .jacobians import linearise
from .laplace import Gaussian

_PAIRS = 127  # of opposite draws; with the mode itself the members are odd, so votes cannot tie
_ROWS_AT_ONCE = 512


class Outputs(NamedTuple):
    """For some rows: outputs = mean + response · ε, with ε standard normal."""

    mean: Tensor  # (rows, outputs): the logits, or the means of c
    response: Tensor  # (rows, outputs, weights)
    noise_root: Tensor | None  # (rows, outputs, outputs), of the head's covariance at the mode

    def log_probabilities(self) -> Tensor:
        """q_c ∝ 1 / Σ_j exp(a_j − a_c), with each difference moderated by its own variance.

        This is MacKay's formula for two classes, and a shift of all the logits cannot change it.
        """
        covariance = self.response @ self.response.mT
        own = covariance.diagonal(0, -2, -1)
        variance = (own[:, :, None] + own[:, None] - 2 * covariance).clamp(min=0)
        gaps = self.mean[:, None] - self.mean[:, :, None]
        return (-(gaps * (1 + math.pi / 8 * variance).rsqrt()).logsumexp(-1)).log_softmax(-1)

    def predictive_root(self) -> Tensor:
        """The Cholesky factor of the noise's covariance plus that of the mean."""
        assert self.noise_root is not None
        both = torch.cat([self.noise_root, self.response], -1)
        if both.shape[1] == 1:
            return both.norm(dim=-1, keepdim=True)
        return torch.linalg.cholesky_ex(both @ both.mT).L

    def members(self, noise: Tensor) -> Tensor:
        """(members, rows, outputs). A member is the same linearised network in every row."""
        return self.mean + (self.response @ noise.T).movedim(-1, 0)


def member_noise(gaussian: Gaussian) -> Tensor:
    """Each member's ε, the same in every call. The first member is the mode."""
    half = torch.tensor(np.random.default_rng(0).standard_normal((_PAIRS, len(gaussian.mode))))
    return torch.cat([torch.zeros_like(half[:1]), half, -half])


def linearised_outputs(joint: LogJoint, gaussian: Gaussian) -> Iterator[Outputs]:
    """A few of the model's rows at a time. Their observed values are not used."""
    if (tuple(joint.latents), joint.size) != (gaussian.sites, len(gaussian.mode)):
        raise ValueError(
            f"The process has the sites {list(joint.latents)}, of {joint.size} numbers, but it was "
            f"fitted with {list(gaussian.sites)}, of {len(gaussian.mode)}."
        )
    for (mean, jacobian), *noise in linearise(joint, gaussian.mode, _head_outputs):
        if jacobian is None:
            jacobian = mean.new_zeros((*mean.shape, joint.size))
        response = gaussian.response(jacobian)
        if not noise:  # the first class has logit 0
            mean = torch.nn.functional.pad(mean, (1, 0))
            response = torch.nn.functional.pad(response, (0, 0, 1, 0))
        for start in range(0, len(mean), _ROWS_AT_ONCE):
            rows = slice(start, start + _ROWS_AT_ONCE)
            root = noise[0].value[rows].unflatten(1, (mean.shape[1], -1)) if noise else None
            yield Outputs(mean[rows], response[rows], root)


def _head_outputs(fn: Any, value: Tensor) -> list[Tensor]:
    if isinstance(fn, Categorical):
        logits = fn.logits.clamp(min=-1e6)  # a class that is ruled out must not make a NaN
        return [logits[..., 1:] - logits[..., :1]]
    if isinstance(fn, MultivariateNormal):
        return [fn.mean, fn.scale_tril.detach()]
    return [fn.mean, fn.stddev.detach().flatten().diag_embed()]
