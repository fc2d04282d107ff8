"""Predict through the linearised network: its outputs are Gaussian if its weights are.

A logit with mean a and variance s² gives MacKay's moderated output σ(a / √(1 + π s²/8)). Weights
drawn from the same Gaussian and pushed through the full network would predict badly.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..model.chunks import at_once
from ..model.joint import LogJoint
from .jacobians import linearise
from .laplace import MEMBERS, ModeGaussian


class UncertainOutputs(NamedTuple):
    """For some rows: outputs = mean + response · ε, with ε standard normal."""

    mean: Tensor  # (rows, outputs): the logits, or the means of c
    response: Tensor  # (rows, outputs, weights)
    noise_root: Tensor | None  # (rows, outputs, outputs), of the head's covariance at the mode

    def log_probabilities(self, widths: Sequence[float] = (1.0,)) -> Tensor:
        """q_c ∝ 1 / Σ_j exp(a_j − a_c), with each difference moderated by its own variance.

        This is MacKay's formula for two classes, and a shift of all the logits cannot change it.
        The result is (widths, rows, classes), for each factor on the standard deviations.
        """
        covariance = self.response @ self.response.mT
        own = covariance.diagonal(0, -2, -1)
        variance = (own[:, :, None] + own[:, None] - 2 * covariance).clamp(min=0)
        gaps = self.mean[:, None] - self.mean[:, :, None]
        shrunk = (gaps * (1 + math.pi / 8 * width**2 * variance).rsqrt() for width in widths)
        return torch.stack([(-each.logsumexp(-1)).log_softmax(-1) for each in shrunk])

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


def linearised_outputs(
    joint: LogJoint, gaussian: ModeGaussian, linearised: Callable[[Any], list[Tensor]]
) -> Iterator[UncertainOutputs]:
    """A few of the model's rows at a time. Their observed values are not used.

    `linearised` gives a head's logits less the first, or else its mean and its covariance's root.
    """
    if (tuple(joint.latents), joint.size) != (gaussian.sites, len(gaussian.mode)):
        raise ValueError(
            f"The process has the sites {list(joint.latents)}, of {joint.size} numbers, but it was "
            f"fitted with {list(gaussian.sites)}, of {len(gaussian.mode)}."
        )
    for (mean, jacobian), *noise in linearise(
        joint, gaussian.mode, lambda head, _: linearised(head)
    ):
        if jacobian is None:
            jacobian = mean.new_zeros((*mean.shape, joint.size))
        response = gaussian.response(jacobian)
        if not noise:  # the first class has logit 0
            mean = torch.nn.functional.pad(mean, (1, 0))
            response = torch.nn.functional.pad(response, (0, 0, 1, 0))
        step = at_once(8 * mean.shape[1] * max(MEMBERS, mean.shape[1]))
        for start in range(0, len(mean), step):
            rows = slice(start, start + step)
            root = noise[0].value[rows].unflatten(1, (mean.shape[1], -1)) if noise else None
            yield UncertainOutputs(mean[rows], response[rows], root)
