"""The priors that a user gives by name."""

import math
from collections.abc import Mapping
from difflib import get_close_matches
from fnmatch import fnmatchcase
from numbers import Real
from typing import Any

import pyro.distributions as dist
import torch
from torch.distributions import Distribution

from ppmodels.modules.runner import Runner

Override = float | Distribution


def overrides_for(runner: Runner, priors: Mapping[str, Override] | None) -> dict[str, Any]:
    """For each parameter that a key names, a standard deviation or a distribution of its shape.

    A parameter's own name beats a pattern or a submodule's name. Of those, the last one wins.
    """
    if not isinstance(priors, Mapping | None):
        raise TypeError(f"priors must be a dict such as {{'0.weight': 0.5}}, not {priors!r}.")
    known = {place.name: name for name, places in runner.places.items() for place in places}
    found: dict[str, Any] = {}
    for key, prior in sorted((priors or {}).items(), key=lambda item: item[0] in known):
        named = [name for alias, name in known.items() if _matches(alias, str(key))]
        if not named:
            close = get_close_matches(str(key), known, 5, 0)
            raise ValueError(f"priors names {key!r}, which is no parameter. The nearest: {close}.")
        if not (named := [name for name in named if name in runner.habits.trainable]):
            raise ValueError(f"priors names {key!r}, which is frozen or unused.")
        found |= {name: _shaped(key, prior, runner.given[name].shape) for name in named}
    return found


def _matches(name: str, key: str) -> bool:
    return fnmatchcase(name, key) or name.startswith(f"{key}.")


def _shaped(key: str, prior: Any, shape: torch.Size) -> Any:
    if isinstance(prior, Real) and not isinstance(prior, bool) and 0 < float(prior) < math.inf:
        return float(prior)
    if not isinstance(prior, Distribution) or getattr(prior.support, "is_discrete", True):
        raise ValueError(
            f"priors[{key!r}] must be a positive standard deviation or a continuous distribution, "
            f"not {prior!r}."
        )
    own = prior.batch_shape + prior.event_shape
    batch = shape[: len(shape) - len(prior.event_shape)]
    pairs = zip(reversed(prior.batch_shape), reversed(batch), strict=False)
    fits = len(own) <= len(shape) and all(length in (1, wanted) for length, wanted in pairs)
    if not fits or batch + prior.event_shape != shape:
        raise ValueError(
            f"priors[{key!r}] has the shape {tuple(own)}, but the parameter has {tuple(shape)}."
        )
    return dist.Independent(prior.expand(batch), len(batch))
