"""Bayesian linear regression of a vector, with a known noise covariance: all in closed form."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.distributions import MultivariateNormal, Normal


@dataclass(frozen=True, eq=False)
class LinearPosterior:
    """`covariance` is over the entries of `weight`, row by row, and then those of `bias`."""

    weight: Tensor
    bias: Tensor
    covariance: Tensor
    log_evidence: float


def linear_posterior(
    x: Tensor, c: Tensor, C: Tensor, weight_spread: float, bias_spread: float
) -> LinearPosterior:
    """For c ~ N(Φ w, C), with Φ = [x, 1], the precision of w is ΦᵀΦ ⊗ C⁻¹ plus the prior's."""
    design = torch.cat([x, torch.ones_like(x[:, :1])], 1)
    spreads = x.new_tensor([weight_spread] * x.shape[1] + [bias_spread])
    prior = Normal(0.0, spreads.repeat_interleave(len(C)))
    noise_precision = torch.linalg.inv(C).contiguous()
    precision = torch.kron(design.T @ design, noise_precision) + (1 / prior.variance).diag()
    root = torch.linalg.cholesky(precision)
    mean = torch.cholesky_solve((design.T @ c @ noise_precision).reshape(-1, 1), root)[:, 0]
    w = mean.reshape(-1, len(C))
    # The evidence is the joint density over the posterior density, here both at the mean.
    log_joint = MultivariateNormal(design @ w, C).log_prob(c).sum() + prior.log_prob(mean).sum()
    log_posterior = (root.diagonal() / (2 * torch.pi) ** 0.5).log().sum()
    covariance = torch.cholesky_inverse(root)
    return LinearPosterior(w[:-1], w[-1], covariance, float(log_joint - log_posterior))
