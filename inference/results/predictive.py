"""Run a model forwards from draws of its latents: simulated data, and pointwise likelihoods."""

from collections.abc import Collection, Mapping
from itertools import count

import numpy as np
import torch
from pyro.poutine.messenger import Messenger
from torch import Tensor

from ..errors import warn
from ..model.batching import draw_from, map_rows
from ..model.joint import LogJoint, Site, is_data, is_deterministic, is_enumerated, sample_sites


def plates(site: Site) -> dict[int, str]:
    """The name of each batch dimension, counted from the right, that a plate declares."""
    return {frame.dim: frame.name for frame in site["cond_indep_stack"] if frame.vectorized}


class _Unobserve(Messenger):
    def _pyro_sample(self, msg: Site) -> None:
        if is_data(msg):
            fn, shape = msg["fn"], msg["value"].shape
            batch = torch.broadcast_shapes(
                fn.batch_shape, shape[: len(shape) - len(fn.event_shape)]
            )
            msg["fn"] = fn if batch == fn.batch_shape else fn.expand(batch)
            msg["value"] = draw_from(msg["fn"])


def simulate(
    joint: LogJoint, draws: Mapping[str, Tensor], number: int, seed: int, drawn: Collection[str]
) -> dict[str, Tensor]:
    """Every other site of the model, for each of `number` draws. No data are observed.

    Only the sites named in `drawn` may lack a draw: a misspelt one must not come from its prior.
    """
    seeds = count(int(np.random.default_rng(seed).integers(2**62)))

    def run(index: Tensor) -> dict[str, Tensor]:
        def choose(site: Site) -> Tensor:
            name, shape = site["name"], site["fn"].shape()
            if name in draws and draws[name].shape[1:] != shape:
                raise ValueError(
                    f"The site {name!r} has shape {tuple(shape)} at these inputs, but its draws "
                    f"have {tuple(draws[name].shape[1:])}: they belong to the old rows."
                )
            if name in draws:
                return draws[name].index_select(0, index.long()[None])[0]
            if name not in drawn:
                raise ValueError(f"There are no draws of the site {name!r}, only of {list(draws)}.")
            try:
                return draw_from(site["fn"])
            except NotImplementedError:
                raise ValueError(f"The site {name!r} is improper, and cannot be drawn.") from None

        with joint.context(seed=next(seeds)), _Unobserve():
            sites = sample_sites(joint.run(choose))
        if unused := [name for name in draws if name not in sites]:
            raise ValueError(f"The model has no site {unused[0]!r}, only {list(sites)}.")
        return {
            name: site["value"]
            for name, site in sites.items()
            if name not in draws
            and (is_data(site) or is_deterministic(site) or not site["is_observed"])
        }

    return map_rows(run, torch.arange(number, dtype=torch.float64))


def is_row_by_row(joint: LogJoint) -> bool:
    """Whether each summed-out latent belongs to one row of the only observed site."""
    hidden = [site for site in joint.sites.values() if is_enumerated(site)]
    data = [site for site in joint.sites.values() if is_data(site)]
    return not hidden or (
        len(data) == 1 and all(plates(site) == plates(data[0]) != {} for site in hidden)
    )


def log_likelihoods(joint: LogJoint, z: Tensor, most: int | None = None) -> dict[str, Tensor]:
    """Each observation's log likelihood at each row of z, or that of `most` evenly spaced ones."""
    if not is_row_by_row(joint):
        warn(
            "The log likelihood is left out: summing out the discrete latents ties the "
            "observations together, so they have none of their own.",
        )
        return {}

    def at(point: Tensor) -> dict[str, Tensor]:
        sites = sample_sites(joint.scored(point)).values()
        hidden = [site["log_prob"] for site in sites if is_enumerated(site)]
        found = {}
        for site in filter(is_data, sites):
            value = site["log_prob"]
            if hidden:
                shape = joint.sites[site["name"]]["fn"].batch_shape
                value = sum(hidden, value).reshape(-1, *shape).logsumexp(0)
            found[site["name"]] = value if most is None else spaced(value.flatten(), most)
        return found

    return map_rows(at, z)


def spaced(columns: Tensor, most: int) -> Tensor:
    """At most so many of the last axis, evenly spaced."""
    return columns[..., :: -(-columns.shape[-1] // most) or 1]
