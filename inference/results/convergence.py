"""Judge a run, and say what to do about whatever is doubtful."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from ..model.batching import map_rows, pruned
from ..model.joint import LogJoint
from .diagnostics import mixing
from .pointwise import Pointwise

R_HAT_BELOW, ESS_ABOVE = 1.05, 100
_COLUMNS_JUDGED, _ROWS_JUDGED, _DRAWS_SCREENED = 48, 24, 400


def spaced(columns: Tensor, most: int) -> Tensor:
    """At most so many of the last axis, evenly spaced."""
    return columns[..., :: -(-columns.shape[-1] // most) or 1]


def _disagreement(columns: Tensor) -> Tensor:
    """How far the means of half chains differ, against the spread of a sample of the draws."""
    halves = torch.cat([half.mean(1) for half in columns.chunk(2, dim=1)])
    few = columns[:, :: -(-columns.shape[:2].numel() // _DRAWS_SCREENED)].flatten(0, 1)
    spread = (few - halves.mean(0)).square().mean(0)
    return ((halves - halves.mean(0)).square().mean(0) / spread).nan_to_num(0)


def _suspects(sites: list[Tensor]) -> Tensor:
    """Ranking every column is slow: take the worst by a cheap measure, and a few of the rest."""
    sizes = [x.shape[-1] for x in sites]
    everything = torch.arange(sum(sizes))
    if len(everything) <= _COLUMNS_JUDGED or sites[0].shape[1] < 4:
        chosen = spaced(everything, _COLUMNS_JUDGED)
    else:
        worst = torch.cat([_disagreement(x) for x in sites]).topk(_COLUMNS_JUDGED // 2).indices
        chosen = torch.cat([worst, spaced(everything, _COLUMNS_JUDGED // 2)])
    masks = torch.isin(everything, chosen).split(sizes)
    return torch.cat([x[..., mask] for x, mask in zip(sites, masks, strict=True)], -1)


def _worst(values: Iterable[Tensor]) -> tuple[float, float]:
    r_hat, ess = mixing(_suspects([x[..., None].flatten(2) for x in values]).numpy())
    return float(r_hat.max()), float(ess.min())


def _is_mixed(r_hat: float, ess: float) -> bool:
    return r_hat < R_HAT_BELOW and ess >= ESS_ABOVE


def judge_mixing(
    joint: LogJoint, z: Tensor, latents: Mapping[str, Tensor], remedy: str
) -> tuple[dict[str, Any], list[str]]:
    """Diagnostics and advice. Chains that differ only by a symmetry are not blamed.

    Hidden units and mixture components can swap, or flip their signs. That changes neither the
    prior, nor the likelihood of a row, nor a site's sum of squares, nor a site of a single number.
    """
    r_hat, ess = _worst(latents.values())
    found = {"r_hat": r_hat, "ess": ess, "judged_on": "parameters"}
    if _is_mixed(r_hat, ess):
        return found, []
    invariants = [
        torch.linalg.vector_norm(x.flatten(2), dim=-1, dtype=torch.float64).square()
        if x[0, 0].numel() > 1
        else x
        for x in latents.values()
    ]
    symmetric, aside = _worst(invariants), ""
    if _is_mixed(*symmetric) and any(site["is_observed"] for site in joint.sites.values()):
        densities = _densities(joint, z)
        symmetric = _worst([*invariants, densities["rows"]])
        if any(map(_differs_between_chains, densities["totals"].unbind(-1))):
            remedy = f"They are in modes of unequal mass, and their shares may be wrong. {remedy}"
        elif _is_mixed(*symmetric):
            return {"r_hat": symmetric[0], "ess": symmetric[1], "judged_on": "predictions"}, []
    if symmetric[0] < r_hat - 0.1 and not _is_mixed(*symmetric):
        aside = f", or {symmetric[0]:.2f} and {symmetric[1]:.0f} allowing for swapped units"
    return found, [
        f"The chains have not mixed (R-hat {r_hat:.2f}, effective sample size {ess:.0f}{aside}; "
        f"wanted: under {R_HAT_BELOW} and over {ESS_ABOVE}). {remedy}"
    ]


def _densities(joint: LogJoint, z: Tensor) -> dict[str, Tensor]:
    """At each draw: the log prior and log joint, and those with some rows' log likelihoods."""
    pointwise = Pointwise(joint, z[0, 0])

    def at(point: Tensor) -> dict[str, Tensor]:
        trace = joint.scored(point)
        prior = joint.total(trace, lambda site: not site["is_observed"])
        totals = torch.stack([prior, joint.total(trace)])
        rows = (spaced(x.flatten(), _ROWS_JUDGED) for x in pointwise.at(point).values())
        return {"totals": totals, "rows": torch.cat([totals[1:], *rows])}

    found = map_rows(pruned(at, z[0, 0]), z.flatten(0, 1))
    return {k: x.unflatten(0, z.shape[:2]) for k, x in found.items()}


def _differs_between_chains(log_density: Tensor) -> bool:
    """Whether two chains' means differ by more than 0.1 nats and four Monte Carlo errors.

    R-hat is too blunt here: a mode with half another's mass hardly moves it.
    """
    means = log_density.mean(1)
    sizes = torch.from_numpy(mixing(log_density.T[None].numpy())[1])
    errors = log_density.std(1) / sizes.clamp(min=1).sqrt()
    return bool((means[:, None] - means > 0.1 + 4 * errors[:, None].hypot(errors)).any())


def _is_still(chain: Tensor) -> bool:
    low, high = chain.aminmax(dim=0)
    return bool((high - low <= 4 * torch.finfo(chain.dtype).eps * high.abs()).any())


def judge_movement(z: Tensor) -> tuple[dict[str, Any], list[str]]:
    """Diagnostics and advice on chains that stand still, which R-hat alone can miss."""
    if z.shape[1] < 10:
        return {}, []
    few = z[:, :: z.shape[1] // 5]  # a chain that moves among these needs no closer look
    if not (frozen := [k for k in range(len(z)) if _is_still(few[k]) and _is_still(z[k])]):
        return {}, []
    return {"frozen_chains": frozen}, [
        f"The chains {frozen} are frozen: some latent moved by no more than rounding. The "
        "density may be infinitely sharp there, as with noise-free data and a learnt noise "
        "scale: bound that scale below. Otherwise standardise the data, or pass init_values."
    ]
