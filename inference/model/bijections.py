"""Maps from real space onto a support: torch's, unless it has none or its own loses the tails."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from pyro.distributions import SineBivariateVonMises, SineSkewed, constraints
from pyro.distributions.transforms import CorrMatrixCholeskyTransform
from torch import Tensor
from torch.distributions import (
    Distribution,
    Gamma,
    InverseGamma,
    MixtureSameFamily,
    Transform,
    VonMises,
    Weibull,
    biject_to,
)
from torch.distributions.transforms import (
    AffineTransform,
    ComposeTransform,
    CorrCholeskyTransform,
    ExpTransform,
    IndependentTransform,
    StickBreakingTransform,
)
from torch.distributions.utils import vec_to_tril_matrix
from torch.nn.functional import logsigmoid, pad

from .sites import broadcast, unwrapped


def _saturating_exp(x: Tensor) -> Tensor:
    """The nearest positive and finite number: a model cannot take a rate or a scale of 0."""
    limit = math.floor(-math.log(torch.finfo(x.dtype).tiny))
    return x.clamp(-limit, limit).exp()


class _Positive(ExpTransform):
    def _call(self, x: Tensor) -> Tensor:
        return _saturating_exp(x)


class Simplex(StickBreakingTransform):
    """Torch's stick breaking, in logarithms, so that any entry can be as small as it likes."""

    def offsets(self, x: Tensor) -> Tensor:
        """They put the centre of the simplex at x = 0."""
        return torch.arange(x.shape[-1], 0, -1, dtype=x.dtype, device=x.device).log()

    def logarithms(self, x: Tensor) -> Tensor:
        logits = x - self.offsets(x)
        return pad(logsigmoid(logits), [0, 1]) + pad(logsigmoid(-logits).cumsum(-1), [1, 0])

    def _call(self, x: Tensor) -> Tensor:
        return _saturating_exp(self.logarithms(x))

    def _inverse(self, y: Tensor) -> Tensor:
        rest = y[..., 1:].flip(-1).cumsum(-1).flip(-1)
        return y[..., :-1].log() - rest.log() + self.offsets(rest)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return self.logarithms(x).sum(-1)


def log_sech_squared(x: Tensor) -> Tensor:
    """log(1 − tanh² x)."""
    return logsigmoid(2 * x) + logsigmoid(-2 * x) + math.log(4)


class _CorrelationFactor(CorrCholeskyTransform):
    """Torch's map from partial correlations tanh x, in logarithms, so that they can near ±1."""

    def _log_left(self, x: Tensor) -> Tensor:
        """The log of the share of each row's variance that the earlier columns leave."""
        return pad(vec_to_tril_matrix(log_sech_squared(x), -1).cumsum(-1)[..., :-1], [1, 0])

    def _call(self, x: Tensor) -> Tensor:
        partial = vec_to_tril_matrix(x.tanh(), -1)
        identity = torch.eye(partial.shape[-1], dtype=x.dtype, device=x.device)
        return (partial + identity) * _saturating_exp(self._log_left(x) / 2)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor, intermediates: None = None) -> Tensor:
        return log_sech_squared(x).sum(-1) + self._log_left(x).tril(-1).sum((-2, -1)) / 2


class _Above(Transform):
    """Onto an interval whose upper end may be infinite."""

    domain = codomain = constraints.real

    def __init__(self, support: Any) -> None:
        super().__init__()
        self.lower = support.lower_bound
        is_open = support.upper_bound.isinf()
        width = torch.where(is_open, 1.0, support.upper_bound - self.lower)
        self.narrowness = torch.where(is_open, 0.0, 1 / width)

    def _call(self, x: Tensor) -> Tensor:
        return self.lower + 1 / ((-x).exp() + self.narrowness)

    def _inverse(self, y: Tensor) -> Tensor:
        return -(1 / (y - self.lower) - self.narrowness).log()

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return x - 2 * (self.narrowness * x.exp()).log1p()


class _Circle(Transform):
    """Onto [−π, π], so that a chain can cross the seam and its draws still lie on one circle."""

    domain = codomain = constraints.real

    def _call(self, x: Tensor) -> Tensor:
        return x - 2 * math.pi * (x / (2 * math.pi)).round()

    def _inverse(self, y: Tensor) -> Tensor:
        return y

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return torch.zeros_like(x)


class Sphere(Transform):
    """Onto x / |x|. The length of x is left over, and its own density stands in for a Jacobian.

    That is a χ distribution with some degrees of freedom to spare. They keep a chain away from the
    origin, where a small step is a large turn.
    """

    domain, codomain = constraints.real_vector, constraints.sphere
    spare = 8

    def _call(self, x: Tensor) -> Tensor:
        return x / x.square().sum(-1, keepdim=True).sqrt()

    def _inverse(self, y: Tensor) -> Tensor:
        return y * math.sqrt(y.shape[-1] + self.spare)

    def with_drawn_length(self, y: Tensor) -> Tensor:
        normal = torch.randn(*y.shape[:-1], y.shape[-1] + self.spare)
        return y * normal.square().sum(-1, keepdim=True).sqrt()

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        squared, half = x.square().sum(-1), (x.shape[-1] + self.spare) / 2
        log_normaliser = (half - 1) * math.log(2) + math.lgamma(half)
        return (self.spare * squared.log() - squared) / 2 - log_normaliser


class _Triangular(Transform):
    """The rows of a lower triangle L, its diagonal as logarithms, onto L or onto L Lᵀ."""

    domain = constraints.real_vector
    bijective = True

    def __init__(self, codomain: constraints.Constraint) -> None:
        super().__init__()
        self.codomain, self.squares = codomain, codomain is constraints.positive_definite

    def forward_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        size = math.isqrt(2 * shape[-1])
        return (*shape[:-1], size, size)

    def inverse_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*shape[:-2], shape[-1] * (shape[-1] + 1) // 2)

    def _parts(self, x: Tensor) -> tuple[Tensor, Tensor]:
        order = torch.arange(self.forward_shape(x.shape)[-1])
        first = order * (order + 1) // 2
        return x[..., first[:, None] + order].tril(-1), x[..., first + order]

    def _call(self, x: Tensor) -> Tensor:
        below, log_diagonal = self._parts(x)
        factor = below + log_diagonal.exp().diag_embed()
        return factor @ factor.mT if self.squares else factor

    def _inverse(self, y: Tensor) -> Tensor:
        factor = torch.linalg.cholesky(y) if self.squares else y
        rows, columns = torch.tril_indices(*y.shape[-2:])
        return (factor.tril(-1) + factor.diagonal(0, -2, -1).log().diag_embed())[..., rows, columns]

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        log_diagonal, size = self._parts(x)[1], y.shape[-1]
        if not self.squares:
            return log_diagonal.sum(-1)
        return (log_diagonal * (size + 1 - torch.arange(size))).sum(-1) + size * math.log(2)


def bijection(fn: Distribution, shape: Sequence[int] | None = None) -> Transform:
    """The map onto the support, whose Jacobian has the batch shape of `fn`.

    If the value has a smaller `shape` than `fn`, the further axes hold alternatives, and the map
    spans the supports of them all. Raises NotImplementedError where there is no such map.
    """
    family = unwrapped(fn)
    while isinstance(family, MixtureSameFamily):
        family = unwrapped(family.component_distribution)
    base: Transform
    if isinstance(family, VonMises | SineBivariateVonMises | SineSkewed):
        base = _Circle()
    elif isinstance(family, Gamma | InverseGamma | Weibull) and has_usual_support(family):
        base = _Positive()
    elif isinstance(family, getattr(torch.distributions, "GeneralizedPareto", ())):
        base = _Above(_spanned(support_of(fn), shape))
    else:
        base = onto(_spanned(support_of(fn), shape))
    missing = len(fn.event_shape) - base.codomain.event_dim  # some supports do not state them
    return IndependentTransform(base, missing) if missing > 0 else base


def has_usual_support(fn: Distribution) -> bool:
    """Whether no subclass of a stock distribution has narrowed it."""
    stock = next(k for k in type(fn).__mro__ if k.__module__.startswith(("torch.", "pyro.")))
    return type(fn).support is stock.support and "support" not in vars(fn)  # type: ignore[attr-defined]


def support_of(fn: Distribution) -> constraints.Constraint:
    """The support without its `independent` wrappers. A mixture's spans all its components'."""
    fn = unwrapped(fn)
    if not isinstance(fn, MixtureSameFamily):
        return elementwise(fn.support)
    components = fn.component_distribution

    def of_each(bound: Tensor) -> Tensor:
        return bound.expand(components.batch_shape + fn.event_shape).movedim(
            -1 - len(fn.event_shape), 0
        )

    return _hull(support_of(components), of_each)


def _spanned(support: constraints.Constraint, shape: Sequence[int] | None) -> Any:
    if shape is None:
        return support

    def of_each(bound: Tensor) -> Tensor:
        whole = broadcast(bound.shape, (1, *shape))
        return bound.expand(whole).reshape(-1, *shape)

    return _hull(support, of_each)


def _hull(support: constraints.Constraint, of_each: Callable[[Tensor], Tensor]) -> Any:
    """The interval that spans some alternatives. `of_each` lays a bound's on the first axis."""
    lower, upper = (getattr(support, f"{end}_bound", None) for end in ("lower", "upper"))
    if not (isinstance(lower, Tensor) or isinstance(upper, Tensor)) or support.is_discrete:
        return support
    lowest = None if lower is None else of_each(torch.as_tensor(lower)).amin(0)
    highest = None if upper is None else of_each(torch.as_tensor(upper)).amax(0)
    if highest is None:
        return constraints.greater_than(lowest)
    if lowest is None:
        return constraints.less_than(highest)
    return constraints.interval(lowest, highest)


def elementwise(constraint: constraints.Constraint) -> constraints.Constraint:
    while isinstance(constraint, constraints.independent):
        constraint = constraint.base_constraint
    return constraint


def onto(support: constraints.Constraint) -> Transform:
    if support is constraints.simplex:
        return Simplex()
    if support is constraints.sphere:
        return Sphere()
    if support is constraints.corr_cholesky:
        return _CorrelationFactor()
    if support is constraints.corr_matrix:
        return ComposeTransform([_CorrelationFactor(), CorrMatrixCholeskyTransform().inv])
    if support is constraints.lower_cholesky or support is constraints.positive_definite:
        return _Triangular(support)
    return biject_to(support)


def free_shape(transform: Transform, shape: Sequence[int]) -> torch.Size:
    """`transform.inverse_shape`, which for an affine map would spend half a second on an import."""
    if isinstance(transform, IndependentTransform):
        return free_shape(transform.base_transform, shape)
    if isinstance(transform, ComposeTransform):
        for part in reversed(transform.parts):
            shape = free_shape(part, shape)
    elif not isinstance(transform, AffineTransform):
        shape = transform.inverse_shape(torch.Size(shape))
    return torch.Size(shape)
