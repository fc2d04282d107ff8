"""Convert between a hidden Markov model's potentials and its ordinary probabilities."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppmodels.distributions.hmm.chain import HiddenChain
from ppmodels.distributions.hmm.paths import FORBIDDEN, as_markov_chain
from ppmodels.inference.options import check_count
from ppmodels.process.sizes import Theta


def to_probabilities(chains: HiddenChain, steps: int | None) -> Theta:
    """The probabilities that give each class's Q(x, h|c), for sequences of `steps` steps."""
    theta = chains.theta
    if "emission" in theta:
        result = {"emission": theta["emission"].softmax(-1)}
    else:
        result = {"mean": theta["mean"], "scale": theta["scale"]}
    result["class_prior"] = theta["class_logit"].softmax(-1)
    if steps is None:
        totals = [theta[name].logsumexp(-1) for name in ("transition", "emission") if name in theta]
        if any(total.abs().max() > 1e-4 for total in totals):
            raise ValueError(
                "These potentials are not normalised, so their transition matrices depend on the "
                "step and on the length of the sequence. Pass steps=."
            )
        return result | {name: theta[name].softmax(-1) for name in ("initial", "transition")}
    check_count("steps", steps, 1)
    if chains.by_position and steps > len(theta["lengths"]):
        raise ValueError(f"The emissions cover {len(theta['lengths'])} steps, not {steps}.")
    whole = torch.ones(steps, 1, dtype=torch.bool, device=chains.c.device)
    initial, transition = as_markov_chain(chains.unobserved(whole))
    return result | {"initial": initial.exp(), "transition": transition.exp().movedim(0, 1)}


def to_potentials(given: dict[str, Any], lengths: Any, by_position: bool, full: bool) -> Theta:
    """θ from checked probabilities. `given` holds only the arguments that are not None."""
    emissions = sorted(given.keys() & {"emission", "mean", "scale"})
    if emissions not in (["emission"], ["mean", "scale"]):
        raise ValueError("Give either emission, for symbols, or mean and scale, for numbers.")
    arrays = {name: torch.tensor(np.asarray(value, dtype=float)) for name, value in given.items()}
    if arrays["initial"].ndim != 2:
        raise ValueError("initial must have shape (classes, states).")
    classes, states = arrays["initial"].shape
    allowed = torch.tensor(np.atleast_1d(lengths))
    if allowed.is_floating_point() or not allowed.numel() or allowed.min() < 1:
        raise ValueError(f"lengths must be one or more positive integers, not {lengths!r}.")
    weights = allowed.bincount()[1:].double() / len(allowed)
    arrays.setdefault("class_prior", torch.full((classes,), 1 / classes, dtype=torch.float64))

    each = (classes, len(weights), states) if by_position else (classes, states)
    last = arrays[emissions[0]].shape[-1:]
    shapes = {
        "initial": (classes, states),
        "transition": (classes, states, states),
        "class_prior": (classes,),
        "emission": (*each, *last),
        "mean": (*each, *last),
        "scale": (*each, *last, *last) if full else (*each, *last),
    }
    for name, value in arrays.items():
        if value.shape != shapes[name]:
            raise ValueError(f"{name} must have shape {shapes[name]}, not {tuple(value.shape)}.")
        if not value.isfinite().all():
            raise ValueError(f"{name} holds a NaN or an infinity.")
    theta = {"lengths": weights, "class_logit": _log("class_prior", arrays.pop("class_prior"))}
    if "scale" in arrays:
        theta |= {"mean": arrays.pop("mean"), "scale": _checked_scale(arrays.pop("scale"), full)}
    return theta | {name: _log(name, value) for name, value in arrays.items()}


def _log(name: str, probabilities: Tensor) -> Tensor:
    if (probabilities < 0).any() or (probabilities.sum(-1) - 1).abs().max() > 1e-5:
        raise ValueError(f"{name} must hold probabilities that add up to 1 along its last axis.")
    return probabilities.log().clamp(min=FORBIDDEN)


def _checked_scale(scale: Tensor, full: bool) -> Tensor:
    if full and (scale.triu(1).any() or (scale.diagonal(0, -2, -1) <= 0).any()):
        raise ValueError("scale must hold the lower Cholesky factor of each covariance.")
    if not full and (scale <= 0).any():
        raise ValueError("scale must hold positive standard deviations.")
    return scale
