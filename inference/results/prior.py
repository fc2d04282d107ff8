"""Draws from a model's prior, which need no fit."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from ..model.batching import map_rows
from ..model.joint import LogJoint
from ..model.sites import Site, is_enumerated, sample_sites
from ..options import check_count
from .new_elements import check_proper, drawn_from_prior
from .predictive import Forward, stream
from .runs import check_size


def prior_predictive(
    model: Callable[..., Any],
    *args: Any,
    num_samples: int = 1000,
    model_kwargs: Mapping[str, Any] | None = None,
    seed: int = 0,
) -> dict[str, Tensor]:
    """Simulate `model(*args, **model_kwargs)`, to see what its prior implies before any fit.

    Observed sites are drawn too, so the data may be given or left out.

    Returns:
        Every site's values, as one chain: (1, num_samples, ...).

    Example:
        prior_y = pp.prior_predictive(model, x)["y"]
    """
    return simulated(_Unfitted(model, args, model_kwargs), num_samples, seed)


def simulated(
    joint: LogJoint, number: int, seed: int, keeps_pinned: bool = True
) -> dict[str, Tensor]:
    check_count("num_samples", number, 1)
    check_count("seed", seed, 0)
    check_size(joint, 1, number)
    for site in joint.sites.values():
        if not (site["is_observed"] or is_enumerated(site)):
            check_proper(site)
    forward = Forward(joint, None, {})
    if not keeps_pinned:
        forward.pinned = set()
    values = map_rows(
        lambda _: {name: site["value"] for name, site in forward({}).items()},
        torch.zeros(number, dtype=torch.float64),
        stream(seed),
    )
    return {name: x[None] for name, x in values.items()}


class _Unfitted(LogJoint):
    """A model that is only run forwards. It needs no map onto real space, so any site will do."""

    def _find_sites(self) -> None:
        with self.context(seed=0):
            self.sites = sample_sites(self.run(drawn_from_prior))
        self.size = sum(site["value"].numel() for site in self.sites.values())

    def is_summed(self, site: Site) -> bool:
        return False
