"""From labelled rows to a cone, and from points of the cone to named weights."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ..results.posterior import Posterior
from .chains import CHAINS, FEWEST_DRAWS, WARMUP, sample_cone
from .cone import Cone
from .perceptron_rule import train_perceptrons
from .workers import Floats

_DRAWS = 128
_TRAINED = 15  # odd, so that votes cannot tie


def cone_of(x: Floats, c: NDArray[np.intp], has_bias: bool, noise: float) -> Cone:
    """The bias is the weight of a last input that is always 1."""
    patterns = np.ones((len(x), x.shape[1] + has_bias))
    patterns[:, : x.shape[1]] = x
    patterns *= (2 * c - 1)[:, None]
    return Cone(patterns, float(noise))


def bayes_point(draws: Floats) -> Floats:
    """The mean of the normalised draws. It is in the cone, because a cone is convex."""
    return (draws / np.linalg.norm(draws, axis=1, keepdims=True)).mean(0)


def posterior_of(path: Floats, has_bias: bool, diagnostics: dict[str, Any]) -> Posterior:
    points = torch.from_numpy(path)
    samples = (
        {"weight": points[..., :-1], "bias": points[..., -1]} if has_bias else {"weight": points}
    )
    return Posterior(samples, "numba", diagnostics)


def fit(
    x: Floats,
    c: NDArray[np.intp],
    has_bias: bool,
    noise: float,
    method: str,
    chains: int | None,
    warmup: int | None,
    draws: int | None,
    seed: int,
    progress: bool,
) -> Posterior:
    cone = cone_of(x, c, has_bias, noise)
    if method == "map":
        return posterior_of(cone.best_point()[None, None], has_bias, {"converged": True})
    if method == "ensemble":
        trained = train_perceptrons(cone, chains or _TRAINED, seed, progress)
        return posterior_of(trained[:, None], has_bias, {"converged": True})
    draws = draws or (FEWEST_DRAWS if method == "gibbs" else _DRAWS)
    warmup = WARMUP if warmup is None else warmup
    path, diagnostics = sample_cone(cone, chains or CHAINS, warmup, draws, seed, progress)
    if method == "gibbs":
        path = path[:1, -1:].copy()
    elif method == "bayes_point":
        members = path.reshape(-1, path.shape[2])
        # With noise the length sets the probabilities, so it keeps the draws' mean length.
        path = (bayes_point(members) * np.linalg.norm(members, axis=1).mean())[None, None]
    return posterior_of(path, has_bias, diagnostics)
