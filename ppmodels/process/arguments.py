"""Check the x, c and θ that a process's Pyro programs are given."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from pyro import poutine
from pyro.poutine.util import prune_subsample_sites
from torch import Tensor

from ppmodels.inference.model.isolation import isolated
from ppmodels.process.sizes import Sizes, Theta

Prior = Callable[[Sizes], Theta]


def count_rows(x: Tensor | None, c: Tensor | None, rows: int | None = None) -> int:
    """The number of rows, on which x, c and `rows` must agree."""
    for name, value in (("x", x), ("c", c)):
        if value is not None and not isinstance(value, Tensor):
            raise TypeError(f"{name} must be a torch.Tensor, not {type(value).__name__}.")
    if x is not None and x.ndim < 2:
        raise ValueError(f"x must have shape (rows, inputs), not {tuple(x.shape)}.")
    if c is not None and c.ndim not in (1, 2):
        raise ValueError(f"c must have shape (rows,) or (rows, targets), not {tuple(c.shape)}.")
    counts = {name: value.shape[0] for name, value in (("x", x), ("c", c)) if value is not None}
    if rows is not None:
        counts["rows"] = rows
    if not counts:
        raise ValueError("Say how many rows to simulate: pass rows=, or x or c.")
    if len(set(counts.values())) > 1:
        raise ValueError(f"The numbers of rows differ: {counts}.")
    return next(iter(counts.values()))


def check_cause(c: Tensor, sizes: Sizes) -> None:
    if c.shape[1:] != (() if sizes.targets is None else (sizes.targets,)):
        raise ValueError(f"c must have shape (rows,{sizes.targets or ''}), not {tuple(c.shape)}.")
    if sizes.classes is not None and c.dtype != torch.int64:
        raise ValueError(f"c must hold class indices as torch.int64, not {c.dtype}.")


def complete_theta(
    prior: Prior, joint_prior: Prior, given: Mapping[str, Tensor], sizes: Sizes
) -> Theta:
    """θ from either what `prior` returns or the values of its latent sites.

    A θ may also bring the further sites that the joint objective gives the prior.
    """
    latent, returned = _sites(prior, sizes)
    if given.keys() - latent.keys() - returned.keys():
        prior = joint_prior
        latent, returned = _sites(prior, sizes)
    known = latent | returned
    for name, value in given.items():
        if name not in known:
            raise ValueError(f"theta has an unknown name {name!r}; it takes {list(known)}.")
        if value.shape != known[name].shape:
            raise ValueError(
                f"theta[{name!r}] has shape {tuple(value.shape)}, but {sizes} needs "
                f"{tuple(known[name].shape)}."
            )
    if returned.keys() <= given.keys():
        return {name: given[name] for name in returned}
    if missing := [name for name in latent if name not in given]:
        raise ValueError(f"theta is missing {missing}.")
    with poutine.block(), poutine.condition(data={name: given[name] for name in latent}):
        theta = prior(sizes)
    return {name: given.get(name, value) for name, value in theta.items()}


def _sites(prior: Prior, sizes: Sizes) -> tuple[Theta, Theta]:
    with isolated(seed=0), torch.no_grad():  # a seed of its own spares the caller's stream
        trace: Any = prune_subsample_sites(poutine.trace(prior).get_trace(sizes))
    latent = {name: trace.nodes[name]["value"] for name in trace.stochastic_nodes}
    return latent, trace.nodes["_RETURN"]["value"]


def as_parameter(value: Any) -> Tensor:
    """Plain numbers are parameters, even if whole. Only a tensor can hold indices."""
    if not isinstance(value, Tensor):
        return torch.tensor(np.asarray(value, dtype=float))
    return value.detach().double() if value.is_floating_point() else value
