"""Say which site of a model keeps it from having a start."""

from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from .joint import LogJoint
from .sites import Site, is_data, sample_sites


def density_fault(joint: LogJoint, points: Sequence[Tensor]) -> str:
    """The site that fails at the most of these points, where the density is not finite."""
    failures: dict[str, Site] = {}
    counts: Counter[str] = Counter()
    for z in points:
        for name, site in sample_sites(joint.scored(z, seed=2)).items():
            if _failing(joint, site).any():
                failures.setdefault(name, site)
                counts[name] += 1
    if not counts:
        return "No state of the summed-out latents is possible at every site."
    name = counts.most_common(1)[0][0]  # of equals the first, since its NaN spreads to the rest
    fault = f"The site at fault is {name!r}{_element(joint, failures[name])}."
    try:
        joint.scored(points[0], validate=True, seed=2)
    except ValueError as error:
        return f"{fault} Pyro says: {str(error).splitlines()[0].rstrip(':.')}."
    return fault


def gradient_fault(joint: LogJoint, z: Tensor) -> str:
    """The first site whose own gradient at z is not finite, and the latents that it spoils."""
    with torch.enable_grad():
        z = z.detach().cpu().double().requires_grad_()
        for name, site in sample_sites(joint.scored(z)).items():
            if not (log_prob := site["log_prob"]).requires_grad:
                continue
            total = log_prob[log_prob.isfinite()].sum()
            (slope,) = torch.autograd.grad(total, z, retain_graph=True)
            if spoilt := [
                k for k, x in joint.latents.items() if not slope[x.span].isfinite().all()
            ]:
                return f"The site at fault is {name!r}, in its slope with respect to {spoilt}. "
    return ""


def _failing(joint: LogJoint, site: Site) -> Tensor:
    """Which elements fail in every state of the summed-out latents."""
    is_bad = ~site["log_prob"].isfinite()
    while joint.batch_dims is not None and is_bad.ndim > joint.batch_dims:
        is_bad = is_bad.all(0)
    return is_bad


def _element(joint: LogJoint, site: Site) -> str:
    is_bad, value = _failing(joint, site), site["value"]
    first = is_bad.nonzero()[0].tolist()
    place = f", first at element {first}" if is_bad.numel() > 1 else ""
    if is_data(site) and value.shape == is_bad.shape:
        return f"{place}, where {value[tuple(first)].item():g} is observed"
    return place
