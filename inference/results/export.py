"""Draws as ArviZ's data structure, and as a table."""

from collections.abc import Mapping, Sequence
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
    samples: Mapping[str, Tensor],
    statistics: Mapping[str, Tensor],
    run: Run | None,
    coords: Mapping[str, Any],
    named: Mapping[str, Sequence[str]],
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
    shapes = {name: x.shape[2:] for name, x in groups["posterior"].items()}
    shapes |= {name: x.shape for name, x in groups["observed_data"].items()}
    named = {name: [axes] if isinstance(axes, str) else list(axes) for name, axes in named.items()}
    dims = _renamed(shapes, {name: _value_dimensions(site) for name, site in sites.items()}, named)
    coords = _checked(coords, dims, shapes)
    result = from_groups({k: group for k, group in groups.items() if group}, dims, sites, coords)
    if run and (part := _log_likelihood(run, coords, named)) is not None:
        if hasattr(result, "extend"):  # ArviZ 0
            result.extend(part)
        else:
            result["log_likelihood"] = part["log_likelihood"]
    return result


def _renamed(
    shapes: Mapping[str, tuple[int, ...]],
    own: Mapping[str, list[str]],
    named: Mapping[str, Sequence[str]],
) -> dict[str, list[str]]:
    """The axes of each array that has any. The user's names go to its first ones, as in ArviZ."""
    for name, axes in named.items():
        if name not in shapes:
            raise ValueError(f"dims names {name!r}, but the sites are {list(shapes)}.")
        if len(axes) > len(shapes[name]) or len(set(axes)) < len(axes):
            raise ValueError(
                f"dims gives the site {name!r} the dimensions {axes}, but its shape, without chain "
                f"and draw, is {shapes[name]}. Each axis takes one name of its own."
            )
    dims = {}
    for name, shape in shapes.items():
        usual = own.get(name) or [f"{name}_dim_{k}" for k in range(len(shape))]
        if axes := [*(first := named.get(name, ())), *usual[len(first) :]]:
            dims[name] = axes
    return dims


def _checked(
    coords: Mapping[str, Any], dims: Mapping[str, list[str]], shapes: Mapping[str, tuple[int, ...]]
) -> dict[str, Any]:
    """ArviZ would ignore a misspelt dimension, and pad one that has two lengths with NaN."""
    sizes: dict[str, int] = {}
    for name, axes in dims.items():
        for axis, size in zip(axes, shapes[name], strict=False):
            if sizes.setdefault(axis, size) != size:
                raise ValueError(
                    f"The dimension {axis!r} has length {size} in {name!r}, and {sizes[axis]} in "
                    "another site. Give them different names in `dims`."
                )
    for axis, labels in coords.items():
        if axis not in sizes:
            raise ValueError(f"coords names {axis!r}, but the dimensions are {list(sizes)}.")
        if len(labels) != sizes[axis]:
            raise ValueError(f"coords has {len(labels)} labels for {axis!r}, not {sizes[axis]}.")
    return {axis: np.asarray(labels) for axis, labels in coords.items()}


def _log_likelihood(run: Run, coords: dict[str, Any], named: Mapping[str, Sequence[str]]) -> Any:
    """Apart from the other groups, since an observation has no event axes here."""
    z, sites = run.z.flatten(0, 1).double(), run.joint.sites
    pointwise = Pointwise(run.joint, z[0])
    for caveat in pointwise.caveats:
        warn(caveat)
    arrays, dims, kept = _arrays(run.over_draws(pointwise(z))), {}, {}
    for name, values in list(arrays.items()):
        dims[name] = _dimensions(sites[name], values.shape[2:], 0)
        if values.shape[2:] == sites[name]["value"].shape[: values.ndim - 2]:
            first = named.get(name, ())[: values.ndim - 2]
            dims[name][: len(first)] = first
        is_masked_out = is_masked(sites[name]) & (np.abs(values) < 1e-12).all((0, 1))
        if is_masked_out.all():
            del arrays[name]
        elif is_masked_out.any():  # one axis, with each observation's label or flat position
            labels = coords.get(dims[name][0]) if is_masked_out.ndim == 1 else None
            kept[name] = (
                np.flatnonzero(~is_masked_out) if labels is None else labels[~is_masked_out]
            )
            arrays[name], dims[name] = values[:, :, ~is_masked_out], [f"{name}_observation"]
    if not arrays:
        return None
    result = from_groups({"log_likelihood": arrays}, dims, sites, coords)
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
