"""The linear-Gaussian process, whose inversion is the optimal filter, or softmax regression."""

import math
from typing import Any, Self

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Distribution

from ppmodels.distributions.linear.arrays import covariance, known_root, paired_rows
from ppmodels.distributions.linear.filter import LinearFilter, mean_filter, theta_from_model
from ppmodels.distributions.linear.posterior import LinearPosterior, linear_posterior
from ppmodels.likelihoods.categorical import Categorical, for_each_class
from ppmodels.likelihoods.multivariate_normal import MultivariateNormal, draw_root, normal_with_root
from ppmodels.likelihoods.table import as_likelihood, task_of
from ppmodels.process import rules
from ppmodels.process.contract import Process, with_settings
from ppmodels.process.fitted import Fitted
from ppmodels.process.likelihood import Likelihood
from ppmodels.process.marginals import GivenKnown
from ppmodels.process.sites import normal, spread
from ppmodels.process.sizes import Sizes, Theta

LIKELIHOODS = {"classify": Categorical(), "regress": MultivariateNormal()}
_INVERTED = ("categorical", "normal", "multivariate_normal")
BIAS_SCALE = 5.0
SETTINGS = {"prior_scale": rules.scale, "x_distribution": rules.one_of(("standard", "learnt"))}


class Linear(Process):
    """c ~ N(·, A) and x = S c + n, with n ~ N(·, N). Then q(c|x) = N(L x + bias, C) is exact.

    If c is a class, x ~ N(S_c, N), and q(c|x) = softmax(L x + bias) is exact.

    θ holds the head, so that L can have a Gaussian prior: Lᵀ as "weight", and C's Cholesky factor
    as "noise". x's mean and covariance complete the model, and S, N and A follow.

    Args:
        prior_scale: weight ~ N(0, scale² / inputs). None gives the scale a LogNormal(0, 1) prior.
        noise_covariance: A known C, a variance or a matrix, in y's units. None learns one.
        x_distribution: "standard" fixes x's mean and covariance (within a class, if c is one) at
            0 and I. "learnt" draws them, as the joint objective needs. The head ignores them.
        likelihood: As for `Network`, which makes this a generalised linear model. Only the normal
            and the categorical have a model of x, and so a joint objective and a filter.

    Example:
        regressor = pp.Regressor(pp.Linear()).fit(X, y)
        regressor.model_.gain  # L, in the units of X and y
    """

    vector_targets = True
    standardise_inputs = True
    robust_to = ("wild_cells", "collinearity")
    likelihood: str | Likelihood | None = None

    def __init__(
        self,
        *,
        prior_scale: float | None = None,
        noise_covariance: Any = None,
        x_distribution: str = "standard",
        likelihood: str | Likelihood | None = None,
    ) -> None:
        self.prior_scale = prior_scale
        self.noise_covariance = noise_covariance
        self.x_distribution = x_distribution
        self.likelihood = likelihood

    def prior(self, sizes: Sizes) -> Theta:
        rules.check_settings(self, SETTINGS)
        likelihood = self.likelihood_for(sizes)
        inputs, outputs = sizes.inputs, likelihood.outputs(sizes)
        scale = self.prior_scale or spread("weight_scale", 1.0)
        weight = normal("weight", scale / math.sqrt(inputs), inputs, outputs)
        theta = {"weight": weight, "bias": normal("bias", BIAS_SCALE, outputs)}
        theta |= {name: value.to(weight) for name, value in likelihood.prior(sizes, 0).items()}
        if self.x_distribution == "learnt":
            theta["x_mean"] = normal("x_mean", 2.0, inputs)
            theta["x_root"] = draw_root("x", dist.LogNormal(0.0, 1.0), inputs)
        return theta

    def head(self, x: Tensor, theta: Theta) -> Distribution:
        likelihood = self._other_likelihood or LIKELIHOODS[task_of(theta)]
        return likelihood.head(x @ theta["weight"] + theta["bias"], theta, x)

    def cause(self, theta: Theta) -> Distribution:
        L, (mean, root) = theta["weight"].T, self._x_moments(theta)
        a = L @ mean + theta["bias"]
        if task_of(theta) == "classify":  # the bias is log Q(c) − log Z(c)
            return dist.Categorical(logits=for_each_class(a + (L @ root).square().sum(-1) / 2))
        A = _square(theta["noise"]) + _square(L @ root)
        return normal_with_root(a, torch.linalg.cholesky(A).reshape(theta["noise"].shape))

    def effect(self, c: Tensor, theta: Theta) -> Distribution:
        L, (mean, root) = theta["weight"].T, self._x_moments(theta)
        X = _square(root)
        if task_of(theta) == "classify":
            S = X @ for_each_class(L.T)
            return dist.MultivariateNormal(mean + S.T[c], scale_tril=root)
        C = _square(theta["noise"])
        S = X @ L.T @ _inverse(C + L @ X @ L.T)
        # Joseph's form of N = X − S A Sᵀ, which stays positive when C is small.
        kept = torch.eye(len(X), dtype=X.dtype, device=X.device) - S @ L
        N = kept @ X @ kept.T + S @ C @ S.T
        c = c if theta["noise"].ndim else c.unsqueeze(-1)
        return dist.MultivariateNormal(mean + (c.to(S.dtype) - L @ mean - theta["bias"]) @ S.T, N)

    def marginalised(
        self, x: Tensor, known: Tensor | None, theta: Theta
    ) -> tuple[Tensor, Distribution]:
        """x ~ N(mean, X) and c = L x + bias + noise, so c given any of x is normal too."""
        if task_of(theta) == "classify":
            return super().marginalised(x, known, theta)
        mean, root = self._x_moments(theta)
        if known is None:
            return dist.MultivariateNormal(mean, scale_tril=root).log_prob(x), self.head(x, theta)
        given = GivenKnown.of(x - mean, _square(root), known)
        shift, C = given.moments(theta["weight"])
        a, C = mean @ theta["weight"] + theta["bias"] + shift, C + _square(theta["noise"])
        if theta["noise"].ndim:
            return given.log_density, dist.MultivariateNormal(a, C)
        return given.log_density, dist.Normal(a[..., 0], C[..., 0, 0].sqrt())

    def likelihood_for(self, sizes: Sizes) -> Likelihood:
        if self.noise_covariance is None:
            return self._other_likelihood or LIKELIHOODS[sizes.task]
        if self.likelihood is not None:
            raise ValueError("noise_covariance sets the likelihood, so leave likelihood at None.")
        if sizes.task == "classify":
            raise ValueError("noise_covariance is for a continuous c; classes have no noise term.")
        root = known_root("noise_covariance", self.noise_covariance, sizes.targets or 1)
        return MultivariateNormal(root)

    def scales(self, sizes: Sizes) -> dict[str, tuple[str, ...]]:
        noise = self.likelihood_for(sizes).scales(sizes)
        return noise if self.prior_scale else {"weight_scale": ("weight",), **noise}

    def start(self, x: Tensor, c: Tensor, sizes: Sizes, seed: int) -> Theta:
        """Round, wide covariances: from a far bias and a thin one, a chain can stall."""
        start = {"bias": x.new_zeros(self.likelihood_for(sizes).outputs(sizes))}
        if sizes.task == "regress" and self.noise_covariance is None and not self._other_likelihood:
            start |= _round_root("noise", sizes.targets or 1)
        if self.x_distribution == "learnt":
            start |= {"x_mean": x.mean(0)} | _round_root("x", sizes.inputs)
        return start

    @staticmethod
    def theta_from_model(S: Any, N: Any, A: Any) -> Theta:
        """The θ at which c ~ N(0, A) and x ~ N(S c, N). An S of shape (inputs,) has a scalar c."""
        return theta_from_model(S, N, A)

    def exact_posterior(self, x: Any, c: Any) -> LinearPosterior:
        """The posterior and the evidence of `conditional`, for a fixed prior and a known C.

        Returns:
            The mean `weight` and `bias`, their `covariance`, and the `log_evidence`.

        Example:
            pp.Linear(prior_scale=1.0, noise_covariance=0.25).exact_posterior(x, c).log_evidence
        """
        if self.prior_scale is None or self.noise_covariance is None:
            raise ValueError("The closed form needs both prior_scale and noise_covariance.")
        rules.check_settings(self, SETTINGS)
        x, c = paired_rows(x, c)
        C = covariance("noise_covariance", self.noise_covariance, c.shape[1])
        return linear_posterior(x, c, C, self.prior_scale / math.sqrt(x.shape[1]), BIAS_SCALE)

    def for_objective(self, objective: str) -> Self:
        return with_settings(self, x_distribution="learnt") if objective == "joint" else self

    def for_data(self, x: Tensor, c: Tensor, sizes: Sizes, target_scale: Tensor) -> Self:
        if self.noise_covariance is None or sizes.task == "classify":
            return self
        C = covariance("noise_covariance", self.noise_covariance, len(target_scale))
        return with_settings(self, noise_covariance=(C / target_scale.outer(target_scale)).numpy())

    def describe_fit(self, fitted: Fitted) -> LinearFilter | None:
        """The members' mean filter, in the user's units."""
        is_filter = fitted.sizes.task == "regress" and not self._other_likelihood
        return mean_filter(fitted) if is_filter else None

    @property
    def tasks(self) -> tuple[str, ...]:  # type: ignore[override]
        return (as_likelihood(self.likelihood).task,) if self.likelihood else tuple(LIKELIHOODS)

    @property
    def objectives(self) -> tuple[str, ...]:  # type: ignore[override]
        return ("conditional",) if self._other_likelihood else Process.objectives

    @property
    def standardise_target(self) -> bool:  # type: ignore[override]
        return (self._other_likelihood or LIKELIHOODS["regress"]).standardise_target

    @property
    def _other_likelihood(self) -> Likelihood | None:
        given = self.likelihood
        return None if given is None or given in _INVERTED else as_likelihood(given)

    def _x_moments(self, theta: Theta) -> tuple[Tensor, Tensor]:
        """The mean of x, and the Cholesky factor of its covariance (within a class)."""
        if self._other_likelihood:
            raise NotImplementedError(f"Only the likelihoods {_INVERTED} have a model of x.")
        if "x_root" in theta:
            return theta["x_mean"], theta["x_root"]
        ones = torch.ones_like(theta["weight"][:, 0])
        return 0 * ones, ones.diag()


def _round_root(name: str, size: int) -> Theta:
    """The sites of `draw_root` at the identity."""
    correlation = {f"{name}_correlation": torch.eye(size)} if size > 1 else {}
    return {f"{name}_scale": torch.ones(())} | correlation


def _square(root: Tensor) -> Tensor:
    root = torch.atleast_2d(root)
    return root @ root.T


def _inverse(matrix: Tensor) -> Tensor:
    identity = torch.eye(len(matrix), dtype=matrix.dtype, device=matrix.device)
    root = torch.linalg.solve_triangular(torch.linalg.cholesky(matrix), identity, upper=False)
    return root.T @ root
