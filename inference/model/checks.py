"""Check a model at one point: that it means what it seems to, and that its density is Pyro's."""

import copy
from contextlib import suppress
from typing import Any

import pyro
import torch
from pyro import poutine
from pyro.distributions.util import scale_and_mask
from pyro.poutine import Trace
from pyro.poutine.util import prune_subsample_sites
from torch import Tensor
from torch.distributions import MixtureSameFamily

from ..errors import warn
from .bijections import support_of
from .enumeration import Elimination
from .joint import LogJoint
from .log_space import unconstrained
from .sites import (
    Site,
    broadcast,
    is_counted,
    is_data,
    is_deterministic,
    is_enumerated,
    is_factor,
    is_masked,
    plates,
    sample_sites,
    unwrapped,
)

_SATURATED = 10.0  # past this sum of |z|, an event loses digits that Pyro's density would need


def check_model(joint: LogJoint, z: Tensor, scored: Trace) -> None:
    """`scored` is the joint's trace at z, where its density is finite."""
    check_shapes(joint)
    for piece in joint.pieces():
        ours = scored if piece is joint else piece.scored(z, seed=2)
        if (fault := _difference(piece, ours) or _enumeration_fault(piece, z, ours)) is None:
            continue
        if piece.total(piece.scored(z, seed=1)) != piece.total(ours):
            raise ValueError(
                "The model's density differs between two runs at the same latent values. It draws "
                "random numbers outside pyro.sample (dropout, say), or keeps state between runs."
            )
        raise fault


def check_shapes(joint: LogJoint) -> None:
    """That broadcasting counts no term of the density several times."""
    for site in joint.sites.values():
        if is_data(site) or is_factor(site):
            _check_broadcasting(site)
        elif is_deterministic(site):
            _check_point_mass(site)


def _check_broadcasting(site: Site) -> None:
    """A column against a row counts every observation once for each of the others."""
    fn, value = unwrapped(site["fn"]), site["value"]
    own = value.shape[: max(value.ndim - len(fn.event_shape), 0)]
    shift = len(site["fn"].event_shape) - len(fn.event_shape)
    weights = (x.shape + (1,) * shift for x in (site["scale"], site["mask"]) if torch.is_tensor(x))
    theirs = broadcast(fn.batch_shape, *weights)
    shape = broadcast(own, theirs)
    declared = {dim - shift for dim in plates(site)}
    long = [dim for dim in range(-len(shape), 0) if shape[dim] > 1]
    varying = [dim for dim in long if -dim <= len(own) and own[dim] > 1]
    if is_factor(site):  # its value says nothing, so its plates stand for the rows
        varying = [dim for dim in long if dim in declared]
    pairs = [(a, b) for a in varying for b in long if b not in varying and not {a, b} <= declared]
    shapes = (
        f"At the site {site['name']!r}, data of shape {tuple(own)} broadcast against a "
        f"distribution, scale or mask of shape {tuple(theirs)}, so each observation counts "
        "several times."
    )
    if any(shape[a] == shape[b] for a, b in pairs):
        raise ValueError(
            f"{shapes} A column of shape (n, 1) has met a row of shape (n,): squeeze the column. "
            "If it is meant, declare both axes with pyro.plate."
        )
    if pairs and not is_factor(site):
        warn(f"{shapes} If that is meant, declare the other axis with pyro.plate.")


def _check_point_mass(site: Site) -> None:
    fn = unwrapped(site["fn"])
    if (count := torch.as_tensor(fn.log_density).numel()) > fn.batch_shape.numel():
        warn(
            f"The Delta at the site {site['name']!r} has {count} log densities, too many for its "
            "batch shape, and all are added. NeuTraReparam with AutoDiagonalNormal does this, and "
            "so counts the prior several times: use AutoMultivariateNormal or AutoIAFNormal."
        )


def _difference(joint: LogJoint, ours: Trace) -> Exception | None:
    """Where Pyro's own trace of the conditioned model has another density, if anywhere."""
    sites = sample_sites(ours)
    # Pyro's validation knows nothing of masks, or of alternatives with supports of their own.
    is_partial = joint.enumerates or any(is_masked(s) or _is_mixture(s) for s in sites.values())
    try:
        theirs = _pyros_trace(joint, sites, pyro.distributions.is_validation_enabled())
    except (ValueError, IndexError, RuntimeError):
        if not is_partial:
            raise
        for site in filter(is_data, sites.values()):
            _check_whole_numbers(site)
        theirs = _pyros_trace(joint, sites, False)
    for name, site in sample_sites(theirs).items():
        own = sites.get(name)
        if "log_prob" not in site or (own and not _is_comparable(own, site)):
            continue
        expected = site["log_prob"]
        found = own["log_prob"] if own else torch.zeros_like(expected)
        if found.numel() != expected.numel() or not _is_close(found, expected):
            return RuntimeError(
                f"ppmodels and Pyro disagree on this model's density, at the site {name!r} "
                f"({found.sum():.10g} against {expected.sum():.10g}). That is a fault in ppmodels: "
                "please report it, with the model."
            )
    return None


def _pyros_trace(joint: LogJoint, sites: dict[str, Site], validate: bool) -> Trace:
    model = poutine.condition(joint.model, {name: sites[name]["value"] for name in joint.latents})

    def marks(site: Site) -> Any:
        how = "parallel" if site["name"] in sites and is_enumerated(sites[site["name"]]) else None
        return {"_do_not_trace": False, "enumerate": how, "num_samples": None}

    model = poutine.infer_config(model, marks)
    if joint.batch_dims is not None:
        model = poutine.enum(model, first_available_dim=-1 - joint.batch_dims)
    with joint.context(validate=validate, seed=1):
        trace = prune_subsample_sites(poutine.trace(model).get_trace(*joint.args, **joint.kwargs))
        for name, site in sample_sites(trace).items():
            try:
                log_prob = site["fn"].log_prob(torch.as_tensor(site["value"]))
            except (ValueError, IndexError, RuntimeError) as error:
                # Rounding may put a latent off its support, and padding may be no index at all.
                is_padded = not validate and is_masked(sites.get(name, site))
                if name not in joint.latents and not is_padded:
                    raise ValueError(f"At the site {name!r}: {error}") from None
            else:
                site["log_prob"] = scale_and_mask(log_prob, site["scale"], site["mask"])
    return trace


def _is_mixture(site: Site) -> bool:
    return isinstance(unwrapped(site["fn"]), MixtureSameFamily)


def _is_comparable(own: Site, theirs: Site) -> bool:
    if "z" in own and unconstrained(fn := unwrapped(own["fn"])):
        reach = own["z"].abs().sum(-1) if fn.event_shape else own["z"].abs()
        if (reach > _SATURATED).any():
            return False
    if _is_mixture(own):  # Pyro counts a component even outside its support
        return bool((own["log_prob"] >= theirs["log_prob"]).all())
    return is_masked(own) == is_masked(theirs)  # obs_mask's unused elements keep their prior


def _is_close(found: Tensor, expected: Tensor) -> bool:
    """Outside a bound Pyro may give anything, and we give −∞."""
    found, expected = found.flatten(), expected.flatten().to(found.dtype)
    is_finite = found.isfinite() & expected.isfinite()
    return torch.allclose(found[is_finite], expected[is_finite], rtol=1e-6, atol=1e-6)


def _enumeration_fault(joint: LogJoint, z: Tensor, ours: Trace) -> Exception | None:
    """With all its states at once, a model must say of each what it says of that one alone."""
    if not joint.enumerates:
        return None
    with joint.context(seed=0):
        likely = (summed := Elimination(ours)).draw()
    sites, plain = sample_sites(ours), copy.copy(joint)
    last = {name: sites[name]["fn"].enumerate_support(expand=False)[-1] for name in likely}
    last = {name: x.reshape(sites[name]["fn"].event_shape) for name, x in last.items()}
    held = {name: sites[name]["value"] for name in joint.spanning}  # one state maps z otherwise
    plain.latents = {name: x for name, x in joint.latents.items() if name not in held}
    for states in likely, {name: last[name].expand_as(likely[name]) for name in likely}:
        plain.model, plain.batch_dims = poutine.condition(joint.model, states | held), None
        found = summed.at(states)
        for name, site in sample_sites(plain.scored(z, seed=2)).items():
            if name not in found or not _is_close(found[name], site["log_prob"].sum()):
                return ValueError(
                    f"The site {name!r} has another density when the discrete sites are summed "
                    "out. Their states then lie along new axes on the left. Do not sum over those "
                    "or index from the left (see pyro.ops.indexing.Vindex), and use no state "
                    "outside its plate, or beyond the history of its pyro.markov."
                )
    return None


def _check_whole_numbers(site: Site) -> None:
    with suppress(NotImplementedError):
        if support_of(site["fn"]).is_discrete and site["value"].is_floating_point():
            counted = is_counted(site)[(..., *[None] * len(site["fn"].event_shape))]
            if (counted & (site["value"] % 1 != 0)).any():
                raise ValueError(
                    f"At the site {site['name']!r}: the data must be whole numbers, as the "
                    f"support of a {type(unwrapped(site['fn'])).__name__} requires."
                )
