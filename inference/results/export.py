"""Draws as ArviZ's data structure, and as a table."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from ..errors import warn
from ..model.sites import Site, is_data, is_deterministic, is_masked, plates
from .diagnostics import exported_names, from_groups, mixing
from .pointwise import Pointwise
from .runs import Run

if TYPE_CHECKING:
    import pandas as pd

_ARVIZ_NAMES = {"log_density": "lp"}
_COUNTS = ("tree_depth", "n_steps")


def _arrays(values: Mapping[str, Tensor]) -> dict[str, np.ndarray]:
    return {name: x.numpy(force=True) for name, x in values.items()}


def _dimensions(site: Site, shape: tuple[int, ...], event_dims: int) -> list[str]:
    """Names for the axes of an array that belongs to the site: a plate's where it has one."""
    names, batch = [f"{site['name']}_dim_{k}" for k in range(len(shape))], len(shape) - event_dims
    sizes = {frame.name: frame.size for frame in site["cond_indep_stack"]}
    for dim, plate in plates(site).items():
        if batch + dim >= 0 and shape[batch + dim] == sizes[plate]:
            names[batch + dim] = plate
    return names


def _value_dimensions(site: Site) -> list[str]:
    shape, event_dims = site["value"].shape, len(site["fn"].event_shape)
    # `deterministic` calls its whole value an event, so its plates are found from the right.
    is_whole = is_deterministic(site) and event_dims == len(shape)
    return _dimensions(site, shape, 0 if is_whole else event_dims)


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
    sites = run.joint.sites if run else {}
    groups["observed_data"] = _arrays({k: s["value"] for k, s in sites.items() if is_data(s)})
    dims = {name: axes for name, site in sites.items() if (axes := _value_dimensions(site))}
    result = from_groups({kind: group for kind, group in groups.items() if group}, dims, sites)
    if run and (part := _log_likelihood(run)) is not None:
        if hasattr(result, "extend"):  # ArviZ 0
            result.extend(part)
        else:
            result["log_likelihood"] = part["log_likelihood"]
    return result


def _log_likelihood(run: Run) -> Any:
    """Apart from the other groups, since an observation has no event axes here."""
    z, sites = run.z.flatten(0, 1).double(), run.joint.sites
    pointwise = Pointwise(run.joint, z[0])
    for caveat in pointwise.caveats:
        warn(caveat)
    arrays, dims, kept = _arrays(run.over_draws(pointwise(z))), {}, {}
    for name, values in list(arrays.items()):
        dims[name] = _dimensions(sites[name], values.shape[2:], 0)
        is_masked_out = is_masked(sites[name]) & (np.abs(values) < 1e-12).all((0, 1))
        if is_masked_out.all():
            del arrays[name]
        elif is_masked_out.any():  # one axis, labelled with the flat position of each observation
            arrays[name], dims[name] = values[:, :, ~is_masked_out], [f"{name}_observation"]
            kept[name] = np.flatnonzero(~is_masked_out)
    if not arrays:
        return None
    result = from_groups({"log_likelihood": arrays}, dims, sites)
    for name, positions in kept.items():
        group = result["log_likelihood"]
        group.coords[group[exported_names(sites)[name]].dims[-1]] = positions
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
    if not columns:
        return pd.DataFrame(columns=["mean", "sd", "5%", "50%", "95%", "ess_bulk", "r_hat"])
    draws = np.stack(columns, -1).astype(float)
    pooled = draws.reshape(-1, len(labels))
    table = pd.DataFrame(
        {"mean": pooled.mean(0), "sd": pd.DataFrame(pooled).std().to_numpy()}, labels
    )
    table[["5%", "50%", "95%"]] = np.quantile(pooled, [0.05, 0.5, 0.95], axis=0).T
    r_hat, table["ess_bulk"] = mixing(draws)
    return table.assign(r_hat=r_hat)
