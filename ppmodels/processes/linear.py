"""The linear-Gaussian process, whose inversion is the optimal filter, or softmax regression."""

import math
from collections.abc import Mapping
from typing import Any, Self

import pyro
import pyro.distributions as dist
import torch
from sklearn.base import clone
from torch import Tensor
from torch.distributions import Distribution

from ppmodels.distributions.arrays import covariance, finite, known_root, paired_rows
from ppmodels.distributions.linear_filter import LinearFilter, checked_model
from ppmodels.distributions.linear_posterior import LinearPosterior, linear_posterior
from ppmodels.inference.options import check_choice
from ppmodels.process.contract import Process, Theta
from ppmodels.process.fitted import Fitted
from ppmodels.process.sizes import Sizes
from ppmodels.processes.layers import (
    check_prior_scale,
    draw,
    for_each_class,
    noise_prior,
    output_count,
)

BIAS_SCALE = 5.0


class Linear(Process):
    """c ~ N(·, A) and x = S c + n, with n ~ N(·, N). Then q(c|x) = N(L x + bias, C) is exact.

    If c is a class, x ~ N(S_c, N), and q(c|x) = softmax(L x + bias) is exact.

    θ holds the head, so that L can have a Gaussian prior: Lᵀ as "weight", and C's Cholesky factor
    as "noise". x's mean and covariance complete the model, and S, N and A follow.

    Args:
        prior_scale: weight ~ N(0, scale² / inputs). None gives the scale a LogNormal(0, 1) prior.
        noise_covariance: A known C, as a variance or a matrix. None learns a full one.
        x_distribution: "standard" fixes x's mean and covariance (within a class, if c is one) at
            0 and I. "learnt" draws them, as the joint objective needs. The head ignores them.
    """

    tasks = ("classify", "regress")
    vector_targets = True

    def __init__(
        self,
        *,
        prior_scale: float | None = None,
        noise_covariance: Any = None,
        x_distribution: str = "standard",
    ) -> None:
        self.prior_scale = prior_scale
        self.noise_covariance = noise_covariance
        self.x_distribution = x_distribution

    def prior(self, sizes: Sizes) -> Theta:
        self._check_settings(sizes)
        theta: Theta = {}
        inputs, outputs = sizes.inputs, output_count(sizes)
        scale = self.prior_scale or pyro.sample("weight_scale", dist.LogNormal(0.0, 1.0))
        weight = draw(theta, "weight", dist.Normal(0.0, scale / math.sqrt(inputs)), inputs, outputs)
        draw(theta, "bias", dist.Normal(0.0, BIAS_SCALE), outputs)
        if self.noise_covariance is not None:
            root = known_root("noise_covariance", self.noise_covariance, outputs)
            theta["noise"] = weight.new_tensor(root if sizes.targets else root[0, 0])
        elif sizes.targets is not None:
            theta["noise"] = _draw_root("noise", noise_prior(), outputs)
        elif sizes.classes is None:
            theta["noise"] = pyro.sample("noise_scale", noise_prior())
        if self.x_distribution == "learnt":
            draw(theta, "x_mean", dist.Normal(0.0, 2.0), inputs)
            theta["x_root"] = _draw_root("x", dist.LogNormal(0.0, 1.0), inputs)
        return theta

    def head(self, x: Tensor, theta: Theta) -> Distribution:
        a = x @ theta["weight"] + theta["bias"]
        if "noise" not in theta:
            return dist.Categorical(logits=for_each_class(a))
        return _normal(a, theta["noise"])

    def cause(self, theta: Theta) -> Distribution:
        L, (mean, root) = theta["weight"].T, _x_moments(theta)
        a = L @ mean + theta["bias"]
        if "noise" not in theta:  # the bias is log Q(c) − log Z(c)
            return dist.Categorical(logits=for_each_class(a + (L @ root).square().sum(-1) / 2))
        A = _square(theta["noise"]) + _square(L @ root)
        return _normal(a, torch.linalg.cholesky(A).reshape(theta["noise"].shape))

    def effect(self, c: Tensor, theta: Theta) -> Distribution:
        L, (mean, root) = theta["weight"].T, _x_moments(theta)
        X = _square(root)
        if "noise" not in theta:
            S = X @ for_each_class(L.T)
            return dist.MultivariateNormal(mean + S.T[c], scale_tril=root)
        C = _square(theta["noise"])
        S = X @ L.T @ _inverse(C + L @ X @ L.T)
        # Joseph's form of N = X − S A Sᵀ, which stays positive when C is small.
        kept = torch.eye(len(X), dtype=X.dtype, device=X.device) - S @ L
        N = kept @ X @ kept.T + S @ C @ S.T
        c = c if theta["noise"].ndim else c.unsqueeze(-1)
        return dist.MultivariateNormal(mean + (c.to(S.dtype) - L @ mean - theta["bias"]) @ S.T, N)

    def scales(self, sizes: Sizes) -> dict[str, tuple[str, ...]]:
        scales: dict[str, tuple[str, ...]] = {}
        if self.prior_scale is None:
            scales["weight_scale"] = ("weight",)
        if sizes.classes is None and sizes.targets is None and self.noise_covariance is None:
            scales["noise_scale"] = ("c",)
        return scales

    def start(self, x: Tensor, c: Tensor, sizes: Sizes, seed: int) -> Theta:
        """Round, wide covariances: from a far bias and a thin one, a chain can stall."""
        start = {"bias": x.new_zeros(output_count(sizes))}
        if sizes.classes is None and self.noise_covariance is None:
            start |= _round_root("noise", sizes.targets or 1)
        if self.x_distribution == "learnt":
            start |= {"x_mean": x.mean(0)} | _round_root("x", sizes.inputs)
        return start

    @staticmethod
    def theta_from_model(S: Any, N: Any, A: Any) -> Theta:
        """The θ at which c ~ N(0, A) and x ~ N(S c, N). An S of shape (inputs,) has a scalar c."""
        optimal, is_vector = LinearFilter.from_model(S, N, A), finite("S", S).ndim == 2
        S, N, A = checked_model(S, N, A)
        noise = torch.linalg.cholesky(optimal.covariance)
        return {
            "weight": optimal.gain.T,
            "bias": optimal.offset,
            "noise": noise if is_vector else noise[0, 0],
            "x_mean": S.new_zeros(len(S)),
            "x_root": torch.linalg.cholesky(S @ A @ S.T + N),
        }

    def exact_posterior(self, x: Any, c: Any) -> LinearPosterior:
        """The posterior and the evidence of `conditional`, for a fixed prior and a known C."""
        if self.prior_scale is None or self.noise_covariance is None:
            raise ValueError("The closed form needs both prior_scale and noise_covariance.")
        check_prior_scale(self.prior_scale)
        x, c = paired_rows(x, c)
        C = covariance("noise_covariance", self.noise_covariance, c.shape[1])
        return linear_posterior(x, c, C, self.prior_scale / math.sqrt(x.shape[1]), BIAS_SCALE)

    def _true_posterior(self, x: Tensor, theta: Theta) -> Distribution:
        return self.head(x, theta)

    def _for_objective(self, objective: str) -> Self:
        return clone(self).set_params(x_distribution="learnt") if objective == "joint" else self

    def _checked_theta(self, given: Mapping[str, Tensor], sizes: Sizes) -> Theta:
        """A θ may bring its own "x_mean" and "x_root"."""
        process = self._for_objective("joint") if "x_root" in given else self
        return Process._checked_theta(process, given, sizes)

    def _view(self, fitted: Fitted) -> LinearFilter | None:
        """The members' mean filter, in the user's units."""
        if fitted.sizes.classes is not None:
            return None
        thetas, scale = fitted.thetas, fitted.target_scale.reshape(-1)
        gain = (thetas["weight"].mean(0) / fitted.input_scale[:, None] * scale).T
        offset = fitted.target_mean + scale * thetas["bias"].mean(0) - gain @ fitted.input_mean
        C = torch.vmap(_square)(thetas["noise"]).mean(0)
        return LinearFilter(gain, offset, C * scale.outer(scale))

    def _check_settings(self, sizes: Sizes) -> None:
        check_prior_scale(self.prior_scale)
        check_choice("x_distribution", self.x_distribution, ("standard", "learnt"))
        if sizes.classes is not None and self.noise_covariance is not None:
            raise ValueError("noise_covariance is for a continuous c; classes have no noise term.")


def _x_moments(theta: Theta) -> tuple[Tensor, Tensor]:
    """The mean of x, and the Cholesky factor of its covariance (within a class)."""
    if "x_root" in theta:
        return theta["x_mean"], theta["x_root"]
    ones = torch.ones_like(theta["weight"][:, 0])
    return 0 * ones, ones.diag()


def _draw_root(name: str, spread: dist.TorchDistribution, size: int) -> Tensor:
    """The Cholesky factor of a covariance: a spread for each entry, and their correlations."""
    scale = pyro.sample(f"{name}_scale", spread.expand([size]).to_event(1)).unsqueeze(-1)
    if size == 1:
        return scale
    return scale * pyro.sample(f"{name}_correlation", dist.LKJCholesky(size, torch.tensor(1.0)))


def _round_root(name: str, size: int) -> Theta:
    """The sites of `_draw_root` at the identity."""
    correlation = {f"{name}_correlation": torch.eye(size)} if size > 1 else {}
    return {f"{name}_scale": torch.ones(())} | correlation


def _normal(mean: Tensor, root: Tensor) -> Distribution:
    if root.ndim == 0:
        return dist.Normal(mean.squeeze(-1), root)
    return dist.MultivariateNormal(mean, scale_tril=root)


def _square(root: Tensor) -> Tensor:
    root = torch.atleast_2d(root)
    return root @ root.T


def _inverse(matrix: Tensor) -> Tensor:
    identity = torch.eye(len(matrix), dtype=matrix.dtype, device=matrix.device)
    root = torch.linalg.solve_triangular(torch.linalg.cholesky(matrix), identity, upper=False)
    return root.T @ root
