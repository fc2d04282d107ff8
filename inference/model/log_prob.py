"""A distribution's log probability: Pyro's own, but −∞ wherever a bound is broken.

Without validation `log_prob` may be finite outside the bounds: Pareto below its scale, say, or
Poisson with a negative rate. Each check here is a boolean that broadcasts to the batch shape, so
it can rule an element out, but never change a shape or another element.
"""

from contextlib import suppress
from functools import reduce

import torch
from pyro.distributions import MaskedDistribution, ZeroInflatedDistribution
from pyro.distributions.constraints import ordered_vector
from pyro.distributions.torch_distribution import ExpandedDistribution
from torch import Tensor
from torch.distributions import (
    ComposeTransform,
    Distribution,
    Independent,
    MixtureSameFamily,
    TransformedDistribution,
    constraints,
)

from .bijections import bijection, elementwise, free_shape, support_of
from .log_space import unconstrained
from .sites import broadcast

Checks = list[Tensor]


def bounded_log_prob(
    fn: Distribution, value: Tensor, mask: Tensor | bool | None = None, z: Tensor | None = None
) -> Tensor:
    """If the value is `bijection(fn)(z)`, pass z: it may hold digits that the value has lost."""
    return _ruled_out(*_scored(fn, _without_padding(fn, value, mask) if z is None else value, z))


def _ruled_out(log_prob: Tensor, checks: Checks) -> Tensor:
    """A sum is faster than `where`, but leaves a NaN, which the back ends read as −∞."""
    if not checks:
        return log_prob
    return log_prob + torch.where(reduce(torch.logical_and, checks), 0.0, -torch.inf)


def without_nan(log_prob: Tensor) -> Tensor:
    """For a term of a log-sum-exp: an impossible alternative must not spoil the others."""
    return torch.where(log_prob.isnan(), -torch.inf, log_prob)


def _is_stock(fn: Distribution, kind: type[Distribution]) -> bool:
    return type(fn).log_prob is kind.log_prob


def _scored(fn: Distribution, value: Tensor, z: Tensor | None) -> tuple[Tensor, Checks]:
    """The log probability, and where it is valid."""
    if isinstance(fn, Independent) and _is_stock(fn, Independent):
        log_prob, checks = _scored(fn.base_dist, value, z)
        dims = fn.reinterpreted_batch_ndims
        total = log_prob.flatten(-dims).sum(-1) if dims else log_prob
        return total, [_all_trailing(ok, dims) for ok in checks]
    if isinstance(fn, ExpandedDistribution):
        log_prob, checks = _scored(fn.base_dist, value, z)
        return log_prob.expand(broadcast(log_prob.shape, fn.batch_shape)), checks
    if isinstance(fn, MaskedDistribution):
        if fn._mask is False:
            return fn.log_prob(value), []
        mask = torch.as_tensor(fn._mask)
        value = _without_padding(fn, value, mask) if z is None else value
        log_prob, checks = _scored(fn.base_dist, value, z)
        return torch.where(mask, log_prob, 0.0), [ok | ~mask for ok in checks]
    if isinstance(fn, MixtureSameFamily) and _is_stock(fn, MixtureSameFamily):
        return _mixture(fn, value, z)
    checks = _bounds(fn, value, check_value=z is None)  # before log_prob caches derived parameters
    if z is not None and (exact := unconstrained(fn)):
        log_prob = exact.log_prob(z) - bijection(fn).log_abs_det_jacobian(z, value)
    else:
        log_prob = fn.log_prob(value)
    return log_prob, [_fitted(ok, log_prob.shape) for ok in checks]


def _mixture(fn: MixtureSameFamily, value: Tensor, z: Tensor | None) -> tuple[Tensor, Checks]:
    """Each component keeps its own support, but all must have valid parameters."""
    components, axis = fn.component_distribution, -1 - len(fn.event_shape)
    shares_z = z is not None and z.ndim == value.ndim and support_of(fn) is support_of(components)
    each = z.unsqueeze(axis) if z is not None and shares_z else None
    terms, checks = _scored(components, value.unsqueeze(axis), each)
    if checks:
        terms = torch.where(reduce(torch.logical_and, checks), terms, -torch.inf)
    log_prob = (terms + fn.mixture_distribution.logits).logsumexp(-1)
    valid = [_all_trailing(ok, 1) for ok in _bounds(components, None)]
    valid += _bounds(fn.mixture_distribution, None)
    return log_prob, [_fitted(ok, log_prob.shape) for ok in valid]


def _without_padding(fn: Distribution, value: Tensor, mask: Tensor | bool | None) -> Tensor:
    """Masked values give way to a point of the support, since padding may be NaN, or −1."""
    if not isinstance(mask, Tensor) or not value.numel():
        return value
    try:
        if (support := support_of(fn)).is_discrete:
            inside = torch.as_tensor(getattr(support, "lower_bound", 0))
        else:
            onto = bijection(fn)
            inside = onto(torch.ones(free_shape(onto, value.shape)))
    except NotImplementedError:
        return value
    return torch.where(mask[(..., *[None] * len(fn.event_shape))], value, inside.to(value.dtype))


def _bounds(fn: Distribution, value: Tensor | None, check_value: bool = True) -> Checks:
    """Where the parameters, and the value if there is one, are within their bounds."""
    if isinstance(fn, MaskedDistribution):
        return [ok | ~torch.as_tensor(fn._mask) for ok in _bounds(fn.base_dist, value)]
    if isinstance(fn, ZeroInflatedDistribution) and value is not None:
        return _bounds(fn, None) + [ok | (value == 0) for ok in _bounds(fn.base_dist, value)]
    checks = []
    if isinstance(fn, Independent | ExpandedDistribution | TransformedDistribution):
        inner = _before_transforms(fn, value) if isinstance(fn, TransformedDistribution) else value
        dims = max(len(fn.base_dist.batch_shape) - len(fn.batch_shape), 0)
        checks += [_all_trailing(ok, dims) for ok in _bounds(fn.base_dist, inner)]
    with suppress(NotImplementedError):  # a user's distribution need not declare its constraints
        for name, constraint in fn.arg_constraints.items():
            if isinstance(given := vars(fn).get(name), Tensor):
                # Some constraints leave out their event dimensions, so those are counted here.
                for ok in _within(constraint, given):
                    dims = max(constraint.event_dim, given.ndim - len(fn.batch_shape))
                    checks.append(_fitted(_all_trailing(ok, dims), fn.batch_shape))
    with suppress(NotImplementedError):
        is_wrapper = isinstance(fn, Independent | ExpandedDistribution)
        if check_value and value is not None and not is_wrapper and fn.support is not None:
            checks += [_all_trailing(ok, len(fn.event_shape)) for ok in _within(fn.support, value)]
    return checks


def _before_transforms(fn: TransformedDistribution, value: Tensor | None) -> Tensor | None:
    """None if `fn` states its own support.

    The inherited one can be too wide: a shifted exponential claims the whole line.
    """
    if value is None or type(fn).support is not TransformedDistribution.support:
        return None
    return ComposeTransform(fn.transforms).inv(value)


def _within(constraint: constraints.Constraint, x: Tensor) -> Checks:
    """Element by element."""
    if constraints.is_dependent(constraint := elementwise(constraint)):
        return []
    if constraint is constraints.simplex or isinstance(constraint, constraints.multinomial):
        return [x >= 0]
    if constraint is ordered_vector:
        return [x[..., 1:] >= x[..., :-1]] if x.ndim else []
    lower, upper = (getattr(constraint, f"{end}_bound", None) for end in ("lower", "upper"))
    return ([] if lower is None else [x >= lower]) + ([] if upper is None else [x <= upper])


def _all_trailing(ok: Tensor, dims: int) -> Tensor:
    dims = min(dims, ok.ndim)
    return ok.flatten(-dims).all(-1) if dims else ok


def _fitted(ok: Tensor, shape: torch.Size) -> Tensor:
    """A check whose axes are not those of the batch holds for all of it or for none."""
    sizes = zip(ok.shape[::-1], shape[::-1], strict=False)
    return ok if ok.ndim <= len(shape) and all(own in (1, n) for own, n in sizes) else ok.all()
