"""Judge a run, and say what to do about whatever is doubtful."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .diagnostics import mixing
from .predictive import spaced

R_HAT_BELOW, ESS_ABOVE = 1.05, 100
_COLUMNS_JUDGED = 48
_COLLAPSED_BELOW = 1e-3  # in units of the adapted metric, where a healthy step is near 1


def _suspects(columns: Tensor) -> Tensor:
    """Ranking every column is slow: take the worst by a cheap measure, and a few of the rest."""
    if columns.shape[-1] <= _COLUMNS_JUDGED or columns.shape[1] < 4:
        return spaced(columns, _COLUMNS_JUDGED)
    halves = torch.cat([half.mean(1) for half in columns.chunk(2, dim=1)])
    disagreement = (halves.var(0) / columns.var((0, 1))).nan_to_num(0)
    worst = disagreement.topk(_COLUMNS_JUDGED // 2).indices
    return torch.cat([columns[..., worst], spaced(columns, _COLUMNS_JUDGED // 2)], -1)


def _worst(values: Mapping[str, Tensor]) -> tuple[float, float]:
    columns = torch.cat([x[..., None].flatten(2).double() for x in values.values()], -1)
    r_hat, ess = mixing(_suspects(columns).numpy())
    return float(r_hat.max()), float(ess.min())


def _is_mixed(r_hat: float, ess: float) -> bool:
    return r_hat < R_HAT_BELOW and ess >= ESS_ABOVE


def judge_mixing(
    latents: Mapping[str, Tensor], likelihoods: Callable[[], Mapping[str, Tensor]], remedy: str
) -> tuple[dict[str, Any], list[str]]:
    """Diagnostics and advice. Chains that differ only by a symmetry are not blamed.

    Hidden units and mixture components can swap, or flip their signs. That changes neither the
    likelihood of a row, nor a site's sum of squares, nor a site that holds a single number.
    """
    r_hat, ess = _worst(latents)
    found = {"r_hat": r_hat, "ess": ess, "judged_on": "parameters"}
    if _is_mixed(r_hat, ess):
        return found, []
    invariants = {
        name: x.flatten(2).square().sum(-1) if x[0, 0].numel() > 1 else x
        for name, x in latents.items()
    }
    symmetric, aside = _worst(invariants), ""
    if _is_mixed(*symmetric) and (rows := likelihoods()):
        symmetric = _worst({**invariants, **rows})
        if _is_mixed(*symmetric):
            return {"r_hat": symmetric[0], "ess": symmetric[1], "judged_on": "predictions"}, []
    if symmetric[0] < r_hat - 0.1 and not _is_mixed(*symmetric):
        aside = f", or {symmetric[0]:.2f} and {symmetric[1]:.0f} allowing for swapped units"
    return found, [
        f"The chains have not mixed (R-hat {r_hat:.2f}, effective sample size {ess:.0f}{aside}; "
        f"wanted: under {R_HAT_BELOW} and over {ESS_ABOVE}). {remedy}"
    ]


def _frozen_chains(z: Tensor) -> list[int]:
    if z.shape[1] < 10:
        return []
    low, high = z.aminmax(dim=1)
    is_still = high - low <= 4 * torch.finfo(z.dtype).eps * high.abs()
    return np.flatnonzero(is_still.any(1).cpu()).tolist()


def judge_steps(
    z: Tensor, state: Any, steps: int, is_exact: bool
) -> tuple[dict[str, Any], list[str]]:
    """Diagnostics and advice from a sampler's last state, after `steps` steps or draws a chain."""
    found: dict[str, Any] = {}
    advice = []
    if frozen := _frozen_chains(z):
        found["frozen_chains"] = frozen
        advice.append(
            f"The chains {frozen} are frozen: some latent moved by no more than rounding. The "
            "density may be infinitely sharp there, as with noise-free data and a learnt noise "
            "scale: bound that scale below. Otherwise standardise the data, or pass init_values."
        )
    if hasattr(state, "bad_steps"):
        bad = found["bad_steps"] = int(state.bad_steps.sum())
        if is_exact and bad:
            advice.append(
                f"{bad} of {steps * len(z)} draws diverged, so part of the posterior may be "
                "missed. Raise target_accept_prob towards 1, non-centre hierarchical priors, and "
                "put any hard limit into a site's support."
            )
        elif float(state.bad_steps.max()) > 0.05 * steps:
            advice.append(
                f"{bad} of {steps * len(z)} steps met a NaN or a large energy error and were "
                "undone. Raise num_warmup, put any hard limit into a site's support, or use NUTS."
            )
    has_metric = hasattr(state, "scale") and hasattr(state, "step_size")
    if has_metric and (least := float(state.step_size.min())) < _COLLAPSED_BELOW:
        found["collapsed_step_size"] = least
        advice.append(
            f"The step size collapsed to {least:.1g}, so the chains hardly move. Standardise the "
            "data, pass init_values near the posterior, raise num_warmup, or use float64."
        )
    return found, advice
