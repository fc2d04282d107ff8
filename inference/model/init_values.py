"""The starting values that a user gives, in any of their forms, as one dict for each chain."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from pyro.infer.autoguide.initialization import InitMessenger
from torch import Tensor

from .joint import LogJoint
from .rejections import is_rejection
from .sites import Site, is_deterministic, sample_sites
from .starts import BadStart, check_names, finite_point, given_value

Strategy = Callable[[Site], Any]  # as Pyro's `init_to_median`: from a site to its value
InitValues = Mapping[str, Any] | Sequence[Mapping[str, Any]] | Strategy

_TRIES = 100  # of a strategy, as in Pyro


def values_by_chain(
    joint: LogJoint, given: InitValues | None, chains: int, seed: int
) -> list[Mapping[str, Any]]:
    """Empty if nothing was given."""
    if callable(given):
        seeds = np.random.default_rng([seed, 3]).integers(2**31, size=(chains, _TRIES))
        return [_by_strategy(joint, given, own) for own in seeds.tolist()]
    if given is None or isinstance(given, Mapping):
        check_names(joint, given or {})
        each = {k: _for_each(joint.sites[k], x, chains) for k, x in (given or {}).items()}
        return [{k: x[chain] for k, x in each.items()} for chain in range(chains) if each]
    if not isinstance(given, list | tuple) or not all(isinstance(x, Mapping) for x in given):
        raise ValueError(
            "init_values must be a dict from the names of latent sites to values, a list of such "
            "dicts with one for each chain, or one of Pyro's init strategies."
        )
    if len(given) != chains:
        raise ValueError(f"init_values has {len(given)} dicts, but num_chains is {chains}.")
    return list(given)


def _for_each(site: Site, value: Any, chains: int) -> Sequence[Tensor]:
    """A value with one more axis than its site has the chains on that axis."""
    value = torch.as_tensor(value, dtype=torch.float64).detach()
    if value.ndim != len(site["fn"].shape()) + 1:
        return [value] * chains
    if len(value) != chains:
        raise ValueError(
            f"The initial value of {site['name']!r} has shape {tuple(value.shape)}. It needs "
            f"{tuple(site['fn'].shape())}, or {(chains, *site['fn'].shape())} for {chains} chains."
        )
    return value.unbind()


def _by_strategy(joint: LogJoint, strategy: Strategy, seeds: Sequence[int]) -> dict[str, Tensor]:
    """Its first values at which the density is finite.

    It goes through Pyro's own messenger, which also takes a value through a reparameteriser.
    """

    def choose(site: Site) -> Tensor:
        name, fn = site["name"], site["fn"]
        if is_deterministic(site) or fn.has_enumerate_support:
            return fn.sample()
        try:
            value = strategy(site)
        except NotImplementedError:
            raise ValueError(
                f"The init strategy draws from the prior of the site {name!r}, which is improper "
                "or has no sampler. Give that site a value with init_to_value."
            ) from None
        return given_value(joint, site, value) if name in joint.latents else torch.as_tensor(value)

    twin = copy.copy(joint)
    twin.model = InitMessenger(choose)(joint.model)
    for seed in seeds:
        try:
            with torch.no_grad(), twin.context(seed=seed):
                sites = sample_sites(twin.run(lambda site: None))
            values = {name: sites[name]["value"] for name in joint.latents}
            finite_point(joint, seed, values)
        except Exception as error:
            if not (isinstance(error, BadStart) or is_rejection(error)):
                raise
            fault = error
        else:
            return values
    raise ValueError(f"The init strategy gave no start in {len(seeds)} tries. {fault}")
