"""Train a Gibbs model's Gaussian head a layer at a time (Webb and Lowe 1990).

The best output layer is the linear filter on U. Putting it back leaves E = constant − D/2.
"""

from typing import Any

import torch
from pyro import poutine
from torch import Tensor

from ppmodels.distributions.linear.arrays import covariance, finite, paired_rows
from ppmodels.distributions.linear.filter import LinearFilter
from ppmodels.inference.errors import ConvergenceWarning, warn
from ppmodels.inference.model.isolation import isolated
from ppmodels.inference.options import check_count
from ppmodels.likelihoods.table import task_of
from ppmodels.process.sizes import Sizes, Theta
from ppmodels.processes.gibbs import Gibbs

STEPS_PER_ROUND = 25
LEAST_GAIN = 1e-4  # of D in a round, as a fraction of D's ceiling


def webb_lowe(U: Any, c: Any, A: Any = 1.0, *, fit_intercept: bool = True) -> Tensor:
    """D = tr[⟨U Uᵀ⟩⁺ ⟨U cᵀ⟩ A⁻¹ ⟨c Uᵀ⟩], with moments about the means, or else about zero.

    Returns:
        A scalar tensor, which is differentiable in U. Greater is better.

    Example:
        theta = pp.fit_output_layer(pp.RBF(3), x, c)
        D = pp.webb_lowe(pp.RBF(3).potentials(x, theta), c)
    """
    best = LinearFilter.from_data(U, c, fit_intercept=fit_intercept)
    U, c = paired_rows(U, c, "U")
    A = covariance("A", A, c.shape[1])
    # As the variance that L₀ explains. L₀ is stationary, so D's gradient need not pass through it.
    residual, c = c - best(U), c - c.mean(0) if fit_intercept else c
    return torch.linalg.solve(A, c.T @ c - residual.T @ residual).trace() / len(c)


def fit_output_layer(
    process: Gibbs, x: Any, c: Any, theta: Theta | None = None, *, seed: int = 0
) -> Theta:
    """θ in float64, with the output layer and the constant noise that minimise E.

    Without a θ, the hidden layer is the one that a fit would start from with this seed.

    Returns:
        A dict of tensors, as the process's `head` takes it.

    Example:
        theta = pp.fit_output_layer(pp.RBF(3), x, c)
        prediction = pp.RBF(3).head(x, theta).mean
    """
    x, c, theta = _checked(process, x, c, theta, seed)
    best = LinearFilter.from_data(process.potentials(x, theta), c)
    noise = best.covariance.diagonal().sqrt().clamp(min=torch.finfo(x.dtype).eps)
    noise_scale = noise.log().mean().exp()
    theta |= {"weight_out": best.gain.T, "bias_out": best.offset, "noise_scale": noise_scale}
    for name in theta.keys() & {"weight_noise", "weight_path", "output_curve"}:
        theta[name] = torch.zeros_like(theta[name])
    return theta | ({"noise_ratio": noise / noise_scale} if "noise_ratio" in theta else {})


def fit_hidden_layer(
    process: Gibbs,
    x: Any,
    c: Any,
    theta: Theta | None = None,
    *,
    A: Any = 1.0,
    steps: int = 500,
    seed: int = 0,
) -> Theta:
    """Climb D from θ by L-BFGS, then set the output layer. No prior acts, so this can overfit.

    Returns:
        θ with both layers fitted, as the process's `head` takes it.

    Example:
        theta = pp.fit_hidden_layer(pp.RBF(3), x, c)
        prediction = pp.RBF(3).head(x, theta).mean
    """
    check_count("steps", steps, 1)
    x, c, theta = _checked(process, x, c, theta, seed)
    free = {name: theta[name].clone().requires_grad_() for name in process.hidden_sites(theta)}
    ceiling = float(webb_lowe(c, c, A))
    if not free or ceiling == 0:
        return fit_output_layer(process, x, c, theta)

    def loss() -> Tensor:
        optimiser.zero_grad()
        unexplained = 1 - webb_lowe(process.potentials(x, theta | free), c, A) / ceiling
        unexplained.backward()
        return unexplained.detach()

    optimiser = torch.optim.LBFGS(free.values(), history_size=20, line_search_fn="strong_wolfe")
    for done in range(0, steps, STEPS_PER_ROUND):
        count = min(STEPS_PER_ROUND, steps - done)
        optimiser.param_groups[0].update(max_iter=count, max_eval=25 * count)
        before = optimiser.step(loss)
        with torch.enable_grad():
            gain = float(before - loss())
        if gain < LEAST_GAIN:
            break
    else:
        warn(
            f"D was still rising after {steps} steps (by {gain * ceiling:.2g} in {count}). "
            "Raise steps, or use fewer units.",
            ConvergenceWarning,
        )
    return fit_output_layer(process, x, c, theta | free)


def _start(process: Gibbs, x: Tensor, c: Tensor, seed: int) -> Theta:
    sizes = Sizes(x.shape[1], targets=c.shape[1] if c.ndim == 2 else None)
    with isolated(seed=seed):
        sites = process.fixed_sites(x, c, sizes, seed) | process.start(x, c, sizes, seed)
        return poutine.condition(process.prior, data=sites)(sizes)


def _checked(
    process: Gibbs, x: Any, c: Any, theta: Theta | None, seed: int
) -> tuple[Tensor, Tensor, Theta]:
    if not isinstance(process, Gibbs):
        raise ValueError(f"process must be a Network or an RBF, not {process!r}.")
    is_scalar = finite("c", c).ndim == 1
    x, c = paired_rows(x, c)
    if theta is None:
        theta = _start(process, x, c[:, 0] if is_scalar else c, seed)
    if task_of(theta) == "classify":
        raise ValueError(
            "Least squares fits the Gaussian head, but this θ has no noise_scale. For classes, "
            "give c as one-of-N rows, and θ for Sizes(inputs, targets=N)."
        )
    expected = (process.potentials_at(theta).inputs, theta["weight_out"].shape[-1])
    if (x.shape[1], c.shape[1]) != expected:
        raise ValueError(
            f"θ has {expected} inputs and outputs, but the data have {(x.shape[1], c.shape[1])}."
        )
    return x, c, {name: value.detach().to(x) for name, value in theta.items()}
