"""Draws as ArviZ's data structure, and as a table."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from ..model.joint import is_data
from .diagnostics import from_groups, mixing
from .predictive import log_likelihoods, plates
from .runs import Run

if TYPE_CHECKING:
    import pandas as pd

_ARVIZ_NAMES = {"log_density": "lp"}
_COUNTS = ("tree_depth", "n_steps")


def _arrays(values: Mapping[str, Tensor]) -> dict[str, np.ndarray]:
    return {name: x.numpy(force=True) for name, x in values.items()}


def _dimensions(run: Run) -> dict[str, list[str]]:
    """Names for each site's axes: a plate's where it has one, unless a site has taken that name."""
    dimensions = {}
    for name, site in run.joint.sites.items():
        shape, event = site["value"].shape, len(site["fn"].event_shape)
        names = [f"{name}_dim_{k}" for k in range(len(shape))]
        # `deterministic` calls its whole value an event, so its plates are found from the right.
        batch = (
            len(shape)
            if site["infer"].get("_deterministic") and event == len(shape)
            else len(shape) - event
        )
        sizes = {frame.name: frame.size for frame in site["cond_indep_stack"]}
        for dim, plate in plates(site).items():
            if batch + dim >= 0 and shape[batch + dim] == sizes[plate]:
                is_taken = plate in ("chain", "draw") or plate in run.joint.sites
                names[batch + dim] = f"{plate}_plate" if is_taken else plate
        dimensions[name] = names
    return dimensions


def to_arviz(
    samples: Mapping[str, Tensor], statistics: Mapping[str, Tensor], run: Run | None
) -> Any:
    groups = {
        "posterior": _arrays(samples),
        "sample_stats": {
            _ARVIZ_NAMES.get(name, name): x.astype(int) if name in _COUNTS else x
            for name, x in _arrays(statistics).items()
        },
    }
    if run is None:
        return from_groups({name: group for name, group in groups.items() if group})
    sites, dimensions = run.joint.sites, _dimensions(run)
    groups["observed_data"] = _arrays({k: s["value"] for k, s in sites.items() if is_data(s)})
    pointwise = run.over_draws(log_likelihoods(run.joint, run.z.flatten(0, 1)))
    groups = {name: group for name, group in groups.items() if group}
    result = from_groups(groups, dims={name: names for name, names in dimensions.items() if names})
    if pointwise:
        # An observation with an event shape has fewer axes here, so this group is named apart.
        dims = {
            name: dimensions[name][: x.ndim - 2]
            for name, x in pointwise.items()
            if x.ndim > 2 and x.shape[2:] == sites[name]["value"].shape[: x.ndim - 2]
        }
        part = from_groups({"log_likelihood": _arrays(pointwise)}, dims=dims)
        if hasattr(result, "extend"):  # ArviZ 0
            result.extend(part)
        else:
            result["log_likelihood"] = part["log_likelihood"]
    return result


def summary(samples: Mapping[str, Tensor], most: int | None = None) -> "pd.DataFrame":
    import pandas as pd  # slow, and sampling does not need it

    labels: list[str] = []
    columns = []
    for name, values in _arrays(samples).items():
        for index in np.ndindex(values.shape[2:]):
            if len(labels) != most:
                labels.append(f"{name}[{', '.join(map(str, index))}]" if index else name)
                columns.append(values[(..., *index)])
    draws = np.stack(columns, -1).astype(float)
    pooled = draws.reshape(-1, len(labels))
    table = pd.DataFrame(
        {"mean": pooled.mean(0), "sd": pd.DataFrame(pooled).std().to_numpy()}, labels
    )
    table[["5%", "50%", "95%"]] = np.quantile(pooled, [0.05, 0.5, 0.95], axis=0).T
    r_hat, table["ess_bulk"] = mixing(draws)
    return table.assign(r_hat=r_hat)
