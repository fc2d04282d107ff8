"""Where a distribution's value and parameters are within their bounds.

Without validation `log_prob` may be finite outside them: Pareto below its scale, say, or Poisson
with a negative rate.
"""

from functools import reduce

import torch
from pyro.distributions import MaskedDistribution
from pyro.distributions.torch_distribution import ExpandedDistribution
from torch import Tensor
from torch.distributions import (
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
    lower = 0 if constraint is constraints.simplex else getattr(constraint, "lower_bound", None)
    upper = getattr(constraint, "upper_bound", None)
    checks = ([] if lower is None else [x >= lower]) + ([] if upper is None else [x <= upper])
    return [_all_trailing(ok, dims) for ok in checks]


def _checks(fn: Distribution, value: Tensor | None) -> list[Tensor]:
    if isinstance(fn, MaskedDistribution):
        if fn._mask is False:
            return []
        return [ok | ~torch.as_tensor(fn._mask) for ok in _checks(fn.base_dist, value)]
    if isinstance(fn, Independent):
        return [
            _all_trailing(ok, fn.reinterpreted_batch_ndims) for ok in _checks(fn.base_dist, value)
        ]
    if isinstance(fn, ExpandedDistribution):
        return _checks(fn.base_dist, value)
    if isinstance(fn, MixtureSameFamily):
        components = [ok.all(-1) for ok in _checks(fn.component_distribution, None)]
        return components + _checks(fn.mixture_distribution, None)
    checks = []
    if isinstance(fn, TransformedDistribution):
        dims = max(len(fn.base_dist.batch_shape) - len(fn.batch_shape), 0)
        checks += [_all_trailing(ok, dims) for ok in _checks(fn.base_dist, None)]
    try:
        for name, constraint in fn.arg_constraints.items():
            if isinstance(given := vars(fn).get(name), Tensor):
                checks += _within(constraint, given)
        if value is not None and fn.support is not None:
            checks += _within(fn.support, value)
    except NotImplementedError:  # a user's distribution need not declare its constraints
        pass
    return checks


def bounded_log_prob(fn: Distribution, value: Tensor, *, check_value: bool) -> Tensor:
    """`fn.log_prob(value)`, and −∞ wherever a bound is broken."""
    fn_checks = _checks(fn, value if check_value else None)  # before log_prob caches derived ones
    log_prob = fn.log_prob(value)
    if not fn_checks:
        return log_prob
    return log_prob + torch.where(reduce(torch.logical_and, fn_checks), 0.0, -torch.inf)
