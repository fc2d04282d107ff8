"""Terms of a model's density that its simulations do not follow, and so no guide can learn."""

from collections.abc import Sequence
from contextlib import suppress

import torch

from ppmodels.inference.errors import warn
from ppmodels.inference.model.sites import (
    is_data,
    is_deterministic,
    is_factor,
    is_weighted,
    masks,
)
from ppmodels.inversion.programs import Program, Request, Sites

_MORE_RUNS = 8


def check_weighting(program: Program, causes: list[str], effects: list[str], first: Sites) -> None:
    """Refuse scaled sites and masked effects, and warn of data that are not among the effects.

    `first` holds the sites of one run. Masks and data take more, since they may follow a latent.
    """
    drawn = {
        k: site for k, site in first.items() if not (is_deterministic(site) or is_factor(site))
    }
    if scaled := [name for name, site in drawn.items() if is_weighted(site)]:
        raise ValueError(
            f"The site {scaled[0]!r} is scaled, by poutine.scale or by a plate that subsamples, "
            "and a simulation cannot follow that. Invert the model without it."
        )
    masked = [k for k in drawn if k in effects and masks(first[k])]
    data = [name for name, site in drawn.items() if is_data(site)]
    request = Request(dict, [*causes, *effects])
    runs = [first, *(_more_runs(program, request) if masked or data else ())]
    for name in masked:
        found = [mask for run in runs if name in run for mask in masks(run[name])]
        if not all(torch.as_tensor(mask).all() for mask in found):
            raise ValueError(
                f"The site {name!r} is masked, but a simulation draws all of it, so the guide "
                "would take its padding for data. Name a pyro.deterministic of the values that "
                "count in its place."
            )
    if ignored := [name for name in data if _follows_latents(name, runs)]:
        warn(
            f"The model observes {ignored[0]!r}, which is not among the effects. Every simulation "
            "keeps that value, so the guide learns nothing from it. Add it to the effects, or "
            "call the model without it."
        )


def _more_runs(program: Program, request: Request) -> list[Sites]:
    runs = []
    with program.context(1):
        for _ in range(_MORE_RUNS):
            with suppress(Exception):  # failures are counted when the pairs are simulated
                runs.append(program.once(request, {}))
    return runs


def _follows_latents(name: str, runs: Sequence[Sites]) -> bool:
    """A covariate, or a parameter that is held fixed, has the same density in every run."""
    with suppress(Exception):
        sites = [run[name] for run in runs if name in run]
        log_p = torch.stack([site["fn"].log_prob(site["value"]).sum() for site in sites])
        return len(log_p.nan_to_num().unique()) > 1
    return True
