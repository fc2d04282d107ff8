"""What a cause's prior allows: its kind of value, and its limits."""

import math
from typing import Any, NamedTuple

import torch
from pyro.distributions import SineBivariateVonMises, SineSkewed, constraints
from torch import Tensor
from torch.distributions import (
    AffineTransform,
    Bernoulli,
    Categorical,
    OneHotCategorical,
    TransformedDistribution,
    VonMises,
)

from ppmodels.inference.model.bijections import support_of
from ppmodels.inference.model.sites import Site, is_deterministic, unwrapped

# Supports that tie elements together. Their causes are learnt on the real space behind them.
JOINT = {
    name: getattr(constraints, name)
    for name in (
        "simplex",
        "ordered_vector",
        "positive_ordered_vector",
        "corr_cholesky",
        "corr_matrix",
        "lower_cholesky",
        "positive_definite",
    )
}
_MOST_CLASSES = 20  # of whole numbers with no prior; more are taken as counts


class Limits(NamedTuple):
    """For each element. A class has no lower one, and flags on a last axis for the possible."""

    lower: Tensor
    upper: Tensor


def kind_of(site: Site) -> str | None:
    """ "number", "count", "class", "one_hot" or a key of JOINT; None if the site does not say."""
    if is_deterministic(site) or not isinstance(site["fn"], torch.distributions.Distribution):
        return None
    try:
        support = support_of(site["fn"])
    except NotImplementedError:
        return None
    if isinstance(unwrapped(site["fn"]), OneHotCategorical):
        return "one_hot"
    if isinstance(unwrapped(site["fn"]), Bernoulli | Categorical):
        return "class"
    if support.event_dim == 0:
        return "count" if _is_whole(site["fn"]) else "number"
    for name, constraint in JOINT.items():
        if support is constraint:
            return name
    raise ValueError(
        f"The cause {site['name']!r} is a {type(unwrapped(site['fn'])).__name__}, whose support "
        "a guide cannot keep to. Write it in terms of other latents, and name those as causes."
    )


def _is_whole(fn: Any) -> bool:
    """A count that is shifted, as in 1 + Poisson, claims the whole line."""
    if isinstance(fn := unwrapped(fn), TransformedDistribution):
        return all(isinstance(t, AffineTransform) for t in fn.transforms) and _is_whole(
            fn.base_dist
        )
    return support_of(fn).is_discrete


def limits_of(site: Site) -> Limits:
    fn, kind, shape = unwrapped(site["fn"]), kind_of(site), site["fn"].shape()
    if kind in ("class", "one_hot"):
        chances = _of_both(fn) if isinstance(fn, Bernoulli) else fn.probs
        shape = shape[:-1] if kind == "one_hot" else shape
        return Limits(torch.zeros(shape), (chances > 0).double().expand(*shape, -1))
    return Limits(*(torch.as_tensor(end, dtype=torch.float64).expand(shape) for end in _ends(fn)))


def _ends(fn: Any) -> tuple[Any, Any]:
    """Of the values that it can take. A log-uniform prior itself only claims to be positive."""
    if isinstance(fn, VonMises | SineBivariateVonMises | SineSkewed):
        return -math.pi, math.pi
    if (support := support_of(fn)) is constraints.boolean:
        return 0, 1
    if type(fn).support is TransformedDistribution.support and all(
        each.bijective and (each.domain.event_dim == 0 or isinstance(each, AffineTransform))
        for each in fn.transforms
    ):
        first, second = (1.0 * torch.as_tensor(end) for end in _ends(unwrapped(fn.base_dist)))
        for each in fn.transforms:
            first, second = each(first), each(second)
        return first.minimum(second), first.maximum(second)
    return getattr(support, "lower_bound", -math.inf), getattr(support, "upper_bound", math.inf)


def read_off(values: Tensor) -> tuple[str, Limits]:
    """The kind and the limits of a cause that has no prior, from its values alone."""
    shape, values = values.shape[1:], values.double()
    endless = torch.full(shape, math.inf, dtype=torch.float64)
    if (values != values.round()).any():
        return "number", Limits(-endless, endless)
    if values.min() < 0:
        return "count", Limits(-endless, endless)
    if values.max() >= _MOST_CLASSES:
        return "count", Limits(torch.zeros_like(endless), endless)
    seen = torch.nn.functional.one_hot(values.long(), max(int(values.max()) + 1, 2)).amax(0)
    return "class", Limits(torch.zeros_like(endless), seen.double())


def envelope(usual: Limits, extreme: Limits) -> Limits:
    """The widest of many runs' limits. One that runs off when the latents are extreme is none."""

    def greatest(usual: Tensor, extreme: Tensor) -> Tensor:
        top, reach = usual.amax(0), 1e3 * (usual.amax(0) - usual.amin(0)).nan_to_num(0)
        widest = torch.cat([usual, extreme.where(~extreme.isnan(), top)]).amax(0)
        return widest.where(widest <= top + reach.clamp(min=1), math.inf)

    return Limits(-greatest(-usual.lower, -extreme.lower), greatest(usual.upper, extreme.upper))


def _of_both(fn: Any) -> Tensor:
    """From the logits, if those were given: a probability near 1 may have been rounded to it."""
    if fn._param is vars(fn).get("logits"):
        return torch.stack([fn.logits < math.inf, fn.logits > -math.inf], -1)
    return torch.stack([1 - fn.probs, fn.probs], -1)
