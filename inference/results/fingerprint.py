"""A few numbers by which a saved run knows its model and its data again.

A model is known by what it computes, so it may be renamed or rewritten. Sums are compared and not
hashes, because another machine rounds differently.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ..model.joint import LogJoint
from ..model.rejections import Rejections
from ..model.sites import is_data, sample_sites

Record = dict[str, Any]
Sketch = tuple[tuple[int, ...], float, float]  # a shape, a weighted sum, and the sum of its sizes

_DATA_WITHIN, _RESULTS_WITHIN = 1e-13, 1e-9


def fingerprint(joint: LogJoint, z: Tensor) -> Record:
    """Of the model at two of its draws z, and at a point beside them, since a mode is special."""
    ends = z[[0, -1], [0, -1]].double()
    beside = ends[0] + 0.1 * torch.arange(joint.size, dtype=torch.float64).cos()
    with torch.no_grad():
        with (rejections := Rejections()):
            joint.scored(beside, seed=0)
        points = [*ends, ends[0] if rejections else beside]
        traces = [sample_sites(joint.scored(point, seed=0)) for point in points]
        values = [joint.constrain(point) for point in points]
        totals = torch.stack([joint(point) for point in points])
    densities = [{k: site["log_prob"].sum() for k, site in trace.items()} for trace in traces]
    return _outline(joint) | {
        "values": _by_site(values),
        # How a sum over discrete states is laid out in the sites is not part of the model.
        "densities": {} if joint.enumerates else _by_site(densities),
        "total": _sketch(totals),
    }


def difference(saved: Record, joint: LogJoint, z: Tensor) -> str | None:
    """In what this model or its data differ from the saved ones, if they do."""
    now = _outline(joint)
    if name := _first_to_differ(saved["observed"], now["observed"], _DATA_WITHIN):
        if name in saved["observed"] and name in now["observed"]:
            return f"other data: the observations at the site {name!r} differ"
        return (
            f"another model, or other data: it observed the sites {list(saved['observed'])}, and "
            f"this one observes {list(now['observed'])}"
        )
    if saved["latents"] != now["latents"]:
        old, new = (dict(record["latents"]) for record in (saved, now))
        return f"another model, or other data: its latent sites were {old}, and these are {new}"
    if len(saved["arrays"]) != len(now["arrays"]) or not all(
        _agree(*pair, _DATA_WITHIN) for pair in zip(saved["arrays"], now["arrays"], strict=True)
    ):
        return "other data: an array among the model's arguments differs"
    now = fingerprint(joint, z)
    for part, what in (("values", "value"), ("densities", "density")):
        if name := _first_to_differ(saved[part], now[part], _RESULTS_WITHIN):
            return f"another model, or other data: the {what} of the site {name!r} differs"
    if not _agree(saved["total"], now["total"], _RESULTS_WITHIN):
        return "another model, or other data: the log density differs"
    return None


def layout(joint: LogJoint) -> list[tuple[str, tuple[int, ...]]]:
    """The latent sites, in their order in z, with their unconstrained shapes."""
    return [(name, tuple(latent.shape)) for name, latent in joint.latents.items()]


def _outline(joint: LogJoint) -> Record:
    """What needs no run of the model. Arrays are sorted, so that any may be given by keyword."""
    arrays = [
        x
        for x in tree_leaves((joint.args, joint.kwargs))
        if isinstance(x, Tensor) or (isinstance(x, np.ndarray) and x.dtype.kind in "biufc")
    ]
    return {
        "latents": layout(joint),
        "observed": {k: _sketch(site["value"]) for k, site in joint.sites.items() if is_data(site)},
        "arrays": sorted(map(_sketch, arrays)),
    }


def _by_site(at_points: list[dict[str, Tensor]]) -> dict[str, Sketch]:
    names = dict.fromkeys(name for values in at_points for name in values)
    return {k: _sketch(torch.cat([x[k].flatten() for x in at_points if k in x])) for k in names}


def _sketch(array: Tensor | np.ndarray) -> Sketch:
    values = array.to_dense().numpy(force=True) if isinstance(array, Tensor) else np.asarray(array)
    flat = values.ravel()
    flat = np.concatenate([flat.real, flat.imag]) if flat.dtype.kind == "c" else flat
    flat = np.nan_to_num(flat.astype(float), nan=math.pi, posinf=math.e, neginf=-math.e)
    terms = np.arcsinh(flat) * (2 + np.cos(np.arange(len(flat))))  # no huge value hides the rest
    return values.shape, float(terms.sum()), float(np.abs(terms).sum())


def _agree(one: Sketch, other: Sketch, within: float) -> bool:
    return one[0] == other[0] and abs(one[1] - other[1]) <= within * (1 + one[2])


def _first_to_differ(old: dict[str, Sketch], new: dict[str, Sketch], within: float) -> str | None:
    for name in {**old, **new}:
        if name not in old or name not in new or not _agree(old[name], new[name], within):
            return name
    return None
