"""Check a model at one point: that it means what it seems to, and that its density is Pyro's."""

from contextlib import suppress

import pyro
import torch
from pyro import poutine
from pyro.distributions.util import scale_and_mask
from pyro.infer.mcmc.util import TraceEinsumEvaluator
from pyro.poutine import Trace
from pyro.poutine.util import prune_subsample_sites
from torch import Tensor
from torch.distributions import MixtureSameFamily

from ..errors import warn
from .bijections import support_of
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
    is_weighted,
    plates,
    sample_sites,
    unwrapped,
)

_SATURATED = 10.0  # past this z, a value loses digits that Pyro's density would need


def check_model(joint: LogJoint, z: Tensor, scored: Trace) -> None:
    """`scored` is the joint's trace at z, where its density is finite."""
    for site in joint.sites.values():
        if is_data(site) or is_factor(site):
            _check_broadcasting(site)
        elif is_deterministic(site):
            _check_point_mass(site)
    for piece in joint.pieces():
        ours = scored if piece is joint else piece.scored(z, seed=2)
        if (difference := _difference(piece, ours)) is None:
            continue
        if piece.total(piece.scored(z, seed=1)) != piece.total(ours):
            raise ValueError(
                "The model's density differs between two runs at the same latent values. It draws "
                "random numbers outside pyro.sample (dropout, say), or keeps state between runs."
            )
        raise RuntimeError(
            f"ppmodels and Pyro disagree on this model's density, {difference}. That is a fault "
            "in ppmodels: please report it, with the model."
        )


def _check_broadcasting(site: Site) -> None:
    """A column against a row counts every observation once for each of the others."""
    fn, value = unwrapped(site["fn"]), site["value"]
    own = value.shape[: max(value.ndim - len(fn.event_shape), 0)]
    shape, shift = broadcast(own, fn.batch_shape), len(site["fn"].event_shape) - len(fn.event_shape)
    declared = {dim - shift for dim in plates(site)}
    long = [dim for dim in range(-len(shape), 0) if shape[dim] > 1]
    varying = [dim for dim in long if -dim <= len(own) and own[dim] > 1]
    if is_factor(site):  # its value says nothing, so its plates stand for the rows
        varying = [dim for dim in long if dim in declared]
    pairs = [(a, b) for a in varying for b in long if b not in varying and not {a, b} <= declared]
    shapes = (
        f"At the site {site['name']!r}, data of shape {tuple(own)} broadcast against a "
        f"distribution of shape {tuple(fn.batch_shape)}, so each observation counts several times."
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


def _difference(joint: LogJoint, ours: Trace) -> str | None:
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
        # Outside a bound Pyro may give anything, and we give −∞.
        is_close = found.numel() == expected.numel() and _is_close(found, expected)
        if not is_close:
            return f"at the site {name!r} ({found.sum():.10g} against {expected.sum():.10g})"
    return _difference_of_sums(joint, ours, theirs) if joint.enumerates else None


def _pyros_trace(joint: LogJoint, sites: dict[str, Site], validate: bool) -> Trace:
    model = poutine.condition(joint.model, {name: sites[name]["value"] for name in joint.latents})
    model = poutine.infer_config(model, lambda site: {"_do_not_trace": False})
    if joint.batch_dims is not None:
        model = poutine.enum(model, first_available_dim=-1 - joint.batch_dims)
    with joint.context(validate=validate, seed=1):
        trace = prune_subsample_sites(poutine.trace(model).get_trace(*joint.args, **joint.kwargs))
        for name, site in sample_sites(trace).items():
            try:
                site["unscaled_log_prob"] = site["fn"].log_prob(torch.as_tensor(site["value"]))
            except (ValueError, IndexError, RuntimeError) as error:
                if validate or not is_masked(site):  # padding may be no index at all
                    raise ValueError(f"At the site {name!r}: {error}") from None
            else:
                unscaled = site["unscaled_log_prob"]
                site["log_prob"] = scale_and_mask(unscaled, site["scale"], site["mask"])
    return trace


def _is_mixture(site: Site) -> bool:
    return isinstance(unwrapped(site["fn"]), MixtureSameFamily)


def _is_comparable(own: Site, theirs: Site) -> bool:
    if "z" in own and (own["z"].abs() > _SATURATED).any() and unconstrained(unwrapped(own["fn"])):
        return False
    if _is_mixture(own):  # Pyro counts a component even outside its support
        return bool((own["log_prob"] >= theirs["log_prob"]).all())
    return is_masked(own) == is_masked(theirs)  # obs_mask's unused elements keep their prior


def _is_close(found: Tensor, expected: Tensor) -> bool:
    found, expected = found.flatten(), expected.flatten().to(found.dtype)
    is_finite = found.isfinite() & expected.isfinite()
    return torch.allclose(found[is_finite], expected[is_finite], rtol=1e-6, atol=1e-6)


def _difference_of_sums(joint: LogJoint, ours: Trace, theirs: Trace) -> str | None:
    """Pyro's own sum over the discrete sites, where it has one that is right."""
    sites, own = sample_sites(theirs), sample_sites(ours)
    if any(is_enumerated(site) and (is_masked(site) or is_weighted(site)) for site in own.values()):
        return None
    for name, site in sites.items():
        if name not in own:
            theirs.remove_node(name)
        else:  # these have been compared, and have their bounds
            site["log_prob"] = site["unscaled_log_prob"] = own[name]["log_prob"].clone()
    with joint.context(), suppress(ValueError):  # it wants a plate for every axis
        expected = TraceEinsumEvaluator(theirs, True, joint.batch_dims).log_prob(theirs)
        found = joint.total(ours, jacobian=lambda site: False)
        if not _is_close(found, expected):
            return f"summed over its discrete sites ({found:.10g} against {expected.sum():.10g})"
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
