"""A posterior to study, and what is known of its answer."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
import pandas as pd

from ppmodels.inference.results.posterior import Posterior
from ppmodels.sampler_studies.moments import columns, moments


class Target:
    """The posterior of `model(*args, **model_kwargs)`, for `studies.samplers`.

    Args:
        mean, sd: The exact posterior means and standard deviations of some latent or deterministic
            sites, by name. Each is broadcast to its site's shape.
        reference: Trusted draws instead: a `Posterior`, or a dict of (chain, draw, ...) arrays.
            Their own Monte Carlo error is allowed for.
        sites: The sites that are judged; by default all. If hidden units or mixture components can
            swap, name only deterministic sites that do not change when they do.
        name: What the table calls it; by default the model's name.

    Example:
        pp.Target(model, x, y, reference=pp.sample(model, x, y, num_samples=10_000))
    """

    def __init__(
        self,
        model: Callable[..., Any],
        *args: Any,
        model_kwargs: Mapping[str, Any] | None = None,
        mean: Mapping[str, Any] | None = None,
        sd: Mapping[str, Any] | None = None,
        reference: Posterior | Mapping[str, Any] | None = None,
        sites: Collection[str] | None = None,
        name: str | None = None,
    ) -> None:
        if not callable(model):
            raise TypeError(f"The model must be a callable Pyro model, not {type(model).__name__}.")
        self.model, self.args, self.model_kwargs = model, args, model_kwargs
        self.name = name or str(getattr(model, "__name__", type(model).__name__))
        self.mean, self.sd = _arrays("mean", mean), _arrays("sd", sd)
        if self.mean.keys() != self.sd.keys():
            raise ValueError(
                f"mean and sd must name the same sites, not {list(self.mean)} and {list(self.sd)}."
            )
        if not all((x > 0).all() for x in self.sd.values()):
            raise ValueError("Every sd must be positive.")
        if self.mean and reference is not None:
            raise ValueError("Give either mean and sd, or reference draws, but not both.")
        self._sites = [sites] if isinstance(sites, str) else sites and list(sites)
        draws = reference.samples if isinstance(reference, Posterior) else reference
        draws = _arrays("reference", draws)
        if flat := [k for k, x in draws.items() if x.ndim < 2 or x.shape[1] < 4]:
            raise ValueError(
                f"The reference draws of {flat[0]!r} have the shape {draws[flat[0]].shape}. They "
                "need the axes (chain, draw, ...), with at least 4 draws."
            )
        draws = {k: x for k, x in draws.items() if not self._sites or k in self._sites}
        self._shapes = {k: x.shape[2:] for k, x in draws.items()}
        self._reference = moments(draws) if draws else None

    def __repr__(self) -> str:
        known = "exact moments" if self.mean else "reference draws" if self._shapes else "no answer"
        return f"Target({self.name!r}, with {known})"


def judged(target: Target, samples: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """The draws that the target asks about."""
    wanted = target._sites or list(samples)
    if unknown := [k for k in (*wanted, *target.mean, *target._shapes) if k not in samples]:
        raise ValueError(
            f"{unknown[0]!r} is not a latent or deterministic site of the model, which has "
            f"{list(samples)}."
        )
    return {name: np.asarray(samples[name]) for name in wanted}


def answers(target: Target, draws: Mapping[str, np.ndarray]) -> pd.DataFrame | None:
    """The right moments of those draws, where they are known, in the form that `moments` gives."""
    for name, shape in target._shapes.items():
        if shape != draws[name].shape[2:]:
            raise ValueError(
                f"The site {name!r} has the shape {draws[name].shape[2:]}, but in the reference "
                f"it has {shape} after the axes (chain, draw)."
            )
    if target._reference is not None:
        return target._reference.query("sd > 1e-12 * abs(mean)")  # the others are constants
    pairs = {}
    for name in filter(draws.__contains__, target.mean):
        shape, given = draws[name].shape[2:], (target.mean[name], target.sd[name])
        try:
            pairs[name] = np.stack([np.broadcast_to(x, shape) for x in given])[None]
        except ValueError:
            raise ValueError(
                f"The site {name!r} has the shape {shape}, but its mean and sd have "
                f"{given[0].shape} and {given[1].shape}."
            ) from None
    if not pairs:
        return None
    labels, values = columns(pairs)
    return pd.DataFrame(values[0].T, labels, ["mean", "sd"]).assign(mean_error=0.0, sd_error=0.0)


def _arrays(argument: str, values: Any) -> dict[str, np.ndarray]:
    if not isinstance(values, Mapping | None):
        raise TypeError(f"{argument} must be a dict by site name, not a {type(values).__name__}.")
    arrays = {name: np.asarray(x).astype(float) for name, x in (values or {}).items()}
    if bad := [name for name, x in arrays.items() if not np.isfinite(x).all()]:
        raise ValueError(f"The {argument} of {bad[0]!r} is not finite.")
    return arrays
