"""Where a distribution's value and parameters are within their bounds.

Without validation `log_prob` may be finite outside them: Pareto below its scale, say, or Poisson
with a negative rate.
"""

from contextlib import suppress
from functools import reduce

import torch
from pyro.distributions import MaskedDistribution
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


def _all_trailing(ok: Tensor, dims: int) -> Tensor:
    return ok.flatten(-dims).all(-1) if dims else ok


def _within(constraint: constraints.Constraint, x: Tensor) -> list[Tensor]:
    if constraints.is_dependent(constraint):
        return []
    dims = constraint.event_dim
    while isinstance(constraint, constraints.independent):
        constraint = constraint.base_constraint
    if constraint is constraints.simplex or isinstance(constraint, constraints.multinomial):
        checks = [x >= 0]
    elif constraint is ordered_vector:
        checks = [x[..., 1:] >= x[..., :-1]]
    else:
        lower, upper = (getattr(constraint, f"{end}_bound", None) for end in ("lower", "upper"))
        checks = ([] if lower is None else [x >= lower]) + ([] if upper is None else [x <= upper])
    return [_all_trailing(ok, dims) for ok in checks]


def _checks(fn: Distribution, value: Tensor | None, check_value: bool = True) -> list[Tensor]:
    if isinstance(fn, MaskedDistribution):
        if fn._mask is False:
            return []
        return [ok | ~torch.as_tensor(fn._mask) for ok in _checks(fn.base_dist, value, check_value)]
    if isinstance(fn, Independent):
        dims = fn.reinterpreted_batch_ndims
        return [_all_trailing(ok, dims) for ok in _checks(fn.base_dist, value, check_value)]
    if isinstance(fn, ExpandedDistribution):
        return _checks(fn.base_dist, value, check_value)
    if isinstance(fn, MixtureSameFamily):
        components = [ok.all(-1) for ok in _checks(fn.component_distribution, None)]
        return components + _checks(fn.mixture_distribution, None)
    checks = []
    if isinstance(fn, TransformedDistribution):
        dims = max(len(fn.base_dist.batch_shape) - len(fn.batch_shape), 0)
        checks += [_all_trailing(ok, dims) for ok in _checks(fn.base_dist, _in_base(fn, value))]
    with suppress(NotImplementedError):  # a user's distribution need not declare its constraints
        for name, constraint in fn.arg_constraints.items():
            if isinstance(given := vars(fn).get(name), Tensor):
                checks += _within(constraint, given)
    return checks + _in_support(fn, value) if check_value and value is not None else checks


def _in_support(fn: Distribution, value: Tensor) -> list[Tensor]:
    try:
        return [] if fn.support is None else _within(fn.support, value)
    except NotImplementedError:
        return []


def _in_base(fn: TransformedDistribution, value: Tensor | None) -> Tensor | None:
    """The value before the transforms, unless `fn` states its own support.

    The inherited one can be too wide: a shifted exponential claims the whole line.
    """
    if value is None or type(fn).support is not TransformedDistribution.support:
        return None
    return ComposeTransform(fn.transforms).inv(value)


def _mixture_log_prob(fn: MixtureSameFamily, value: Tensor) -> Tensor:
    components, each = fn.component_distribution, value.unsqueeze(-1 - len(fn.event_shape))
    terms = components.log_prob(each)
    if isinstance(components, TransformedDistribution) or _in_support(components, each):
        for ok in _checks(components, each):
            terms = torch.where(ok, terms, -torch.inf)
    return (terms + fn.mixture_distribution.logits).logsumexp(-1)


def bounded_log_prob(fn: Distribution, value: Tensor, *, check_value: bool) -> Tensor:
    """`fn.log_prob(value)`, and −∞ wherever a bound is broken."""
    checks = _checks(fn, value, check_value)  # before log_prob caches derived parameters
    is_mixture = type(fn).log_prob is MixtureSameFamily.log_prob
    if isinstance(fn, MixtureSameFamily) and is_mixture:  # each component has its own support
        log_prob = _mixture_log_prob(fn, value)
    else:
        log_prob = fn.log_prob(value)
    if not checks:
        return log_prob
    return log_prob + torch.where(reduce(torch.logical_and, checks), 0.0, -torch.inf)
