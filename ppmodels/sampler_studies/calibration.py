"""Simulation-based calibration (Talts et al. 2018; Modrák et al. 2023).

Latents drawn from the prior are one draw from the posterior of the data that they then give. So
among a right sampler's draws, their rank is uniform, and so is that of any function of them.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import torch
from pyro import poutine
from torch import Tensor

from ppmodels import plots
from ppmodels.inference.methods.mcmc import Mcmc
from ppmodels.inference.model.batching import map_rows
from ppmodels.inference.model.joint import LogJoint
from ppmodels.inference.model.sites import is_data, is_factor
from ppmodels.inference.options import check_count
from ppmodels.inference.results.prior import simulated
from ppmodels.inference.results.ranks import Ranks, rank_among
from ppmodels.inference.sample import method_for, sample
from ppmodels.inference.samplers.base import Sampler
from ppmodels.sampler_studies.moments import columns
from ppmodels.sampler_studies.runs import one_task, run_all, whole

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_LIKELIHOOD = "log likelihood"
_CHAIN_LENGTH = 250


@dataclass(frozen=True, eq=False, repr=False)
class Calibration(Ranks):
    """`converged` says, for each simulation, whether its fit gave no warning."""

    converged: pd.Series

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """How far the ranks are from uniform, as `plots.ranks` draws it."""
        return plots.ranks(self, ax=ax)

    def _lines(self) -> list[str]:
        doubtful = int((~self.converged).sum())
        note = f"{doubtful} of the {len(self.converged)} fits gave a convergence warning."
        return super()._lines() + [note] * bool(doubtful)


def calibration(
    model: Callable[..., Any],
    *args: Any,
    method: str | Sampler = "nuts",
    runs: int = 100,
    draws: int = 99,
    sites: Collection[str] | None = None,
    model_kwargs: Mapping[str, Any] | None = None,
    seed: int = 0,
    n_jobs: int | None = None,
    progress: bool = True,
    **settings: Any,
) -> Calibration:
    """Simulate data from the model, fit them, and test that the truth ranks evenly among the draws.

    Call it as you would call `sample`. Each run replaces the values of the observed sites.

    Args:
        runs: How many data sets are simulated and fitted.
        draws: How many of each fit's draws, evenly spaced, the truth is ranked among.
        sites: The latent and deterministic sites to test; by default all. The log likelihood is
            always tested, since it exposes a method that ignores the data.
        n_jobs: How many fits go at once. The result does not depend on it.
        settings: Further arguments of `sample`. Chains make 250 draws, unless `num_samples` is set.

    Returns:
        A `Calibration`, with `is_calibrated`, a table and a plot.

    Example:
        result = pp.studies.calibration(model, x, y, method="laplace")
        result.plot()
    """
    check_count("runs", runs, 2)
    check_count("draws", draws, 1)
    check_count("seed", seed, 0)
    if isinstance(method_for(method), Mcmc):
        settings = {"num_samples": max(_CHAIN_LENGTH, draws)} | settings
    joint = LogJoint(model, args, model_kwargs)
    observed = [name for name, site in joint.sites.items() if is_data(site)]
    if factors := [name for name, site in joint.sites.items() if is_factor(site)]:
        raise ValueError(
            f"The model cannot be simulated, because {factors[0]!r} is a factor. Write that term "
            "as a distribution that can be sampled."
        )
    if not observed:
        raise ValueError(
            "The model observes nothing. Pass data as you would to pp.sample; only their shapes "
            "matter."
        )
    if not joint.latents:
        raise ValueError("The model has no continuous latent site, so no sampler is used on it.")
    worlds = simulated(joint, runs, seed, keeps_pinned=False)
    sites = [sites] if isinstance(sites, str) else sites
    tasks = []
    for run, own_seed in enumerate(np.random.SeedSequence(seed).generate_state(runs).tolist()):
        data = {name: worlds[name][0, run].clone() for name in observed}
        truth = {name: worlds[name][0, run].clone() for name in joint.latents}
        given = {"method": method, "model_kwargs": model_kwargs, "seed": own_seed} | settings
        fit = poutine.condition(model, data), args, given
        tasks.append(partial(_ranks, *fit, truth, sites, draws, run))
    ranks, converged = zip(*run_all(tasks, "calibration", n_jobs, progress), strict=True)
    return Calibration(pd.DataFrame(ranks), draws, pd.Series(converged))


def _ranks(
    model: Callable[..., Any],
    args: tuple[Any, ...],
    settings: dict[str, Any],
    truth: dict[str, Tensor],
    sites: Collection[str] | None,
    draws: int,
    run: int,
) -> tuple[pd.Series, bool]:
    with one_task(f"the fit to simulated data set {run}"):
        posterior = whole(sample(model, *args, progress=False, **settings))
    if unknown := [name for name in sites or () if name not in posterior.samples]:
        raise ValueError(
            f"{unknown[0]!r} is not a latent or deterministic site of the model, which has "
            f"{list(posterior.samples)}."
        )
    latents = {name: posterior.samples[name].flatten(0, 1) for name in truth}
    if (made := len(next(iter(latents.values())))) < draws:
        raise ValueError(f"draws is {draws}, but a fit makes only {made}.")
    kept = torch.arange(draws) * made // draws
    latents = {name: torch.cat([truth[name][None], x[kept]]) for name, x in latents.items()}
    values = _quantities(LogJoint(model, args, settings["model_kwargs"]), latents)
    labels, table = columns(
        {k: values[k][None] for k in [*(sites or posterior.samples), _LIKELIHOOD]}
    )
    rng = np.random.default_rng([settings["seed"], 1])
    ranks = pd.Series(rank_among(table[0, 0], table[0, 1:], rng), labels)
    return ranks, posterior.diagnostics["converged"]


def _quantities(joint: LogJoint, latents: dict[str, Tensor]) -> dict[str, Tensor]:
    """The sites and the log likelihood, by the same arithmetic for the truth and for the draws."""
    sizes = [x[0].numel() for x in latents.values()]

    def at(row: Tensor) -> dict[str, Tensor]:
        given = dict(zip(latents, row.split(sizes), strict=True))
        z = joint.unconstrain(lambda site: given[site["name"]].view(site["fn"].shape()))
        trace = joint.scored(z)
        prior = joint.total(trace, lambda site: not site["is_observed"])
        return joint.constrain(z) | {_LIKELIHOOD: joint.total(trace) - prior}

    return map_rows(at, torch.cat([x.reshape(len(x), -1).double() for x in latents.values()], 1))
