"""A cause's values as the coordinates that the networks learn, one number or class each."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributions import Transform
from torch.nn.functional import logsigmoid, one_hot

from ppmodels.inference.model.bijections import free_shape, onto
from ppmodels.inversion.supports import JOINT, Limits
from ppmodels.inversion.warps import Warp, fit_warp

_EDGE, _CROWDED = 0.01, 0.05  # an interval's end, and the share of a prior that is a crowd there


class Coded(NamedTuple):
    """One coordinate of many rows, as a head sees it."""

    target: Tensor  # a point, a count's cell as its two ends, or a class
    log_slope: Tensor  # of the map to it; −∞ outside the limits


class Coordinate(NamedTuple):
    """`link` comes before the warp: "none", "log", "mirrored_log" or "logit"."""

    kind: str  # of head
    link: str
    warp: Warp | None
    is_cut: bool
    classes: int = 0

    def encode(self, v: Tensor, lower: Tensor, upper: Tensor) -> Coded:
        if self.warp is None:
            index = v.nan_to_num(0).clamp(0, self.classes - 1).long()
            is_inside = (index == v) & (upper.gather(1, index[:, None])[:, 0] > 0)
            return Coded(index, torch.where(is_inside, 0.0, -math.inf).double())
        is_inside = (lower <= v) & (v <= upper) & v.isfinite()
        v = v.where(is_inside, self.decode(torch.zeros_like(v), lower, upper))
        if self.kind == "count":
            cell = torch.stack([self.warp.forward(v + half) for half in (-0.5, 0.5)], -1)
            return Coded(cell, torch.where(is_inside & (v == v.round()), 0.0, -math.inf).double())
        free, log_slope = _linked(self.link, v, lower, upper)
        log_slope = log_slope + self.warp.log_slope(free)
        return Coded(self.warp.forward(free), log_slope.where(is_inside, -math.inf))

    def decode(self, point: Tensor, lower: Tensor, upper: Tensor) -> Tensor:
        if self.warp is None:
            return point.double()
        free = self.warp.inverse(point)
        if self.kind == "count":
            return free.round().clamp(lower, upper) + 0.0  # no −0
        if self.link == "logit":
            return lower + (upper - lower) * free.sigmoid()
        if self.link == "none":
            return free.clamp(lower, upper)
        return lower + free.exp() if self.link == "log" else upper - free.exp()

    def cuts(self, lower: Tensor, upper: Tensor) -> Tensor:
        """(rows, any): the limits that the head must keep to, in its own terms."""
        if not self.is_cut:
            return lower.new_empty(len(lower), 0)
        if self.warp is None:
            return upper
        half = 0.5 * (self.kind == "count")
        return self.warp.forward(torch.stack([lower - half, upper + half], -1))

    def inputs(self, v: Tensor, lower: Tensor, upper: Tensor) -> Tensor:
        """(rows, any): how the networks of later coordinates see it."""
        if self.warp is None:
            flags = one_hot(v.nan_to_num(0).clamp(0, self.classes - 1).long(), self.classes)
            return 2 * (flags.double() - 1 / self.classes)[:, int(self.classes == 2) :]
        return self.warp.inputs(_linked(self.link, v, lower, upper)[0])[:, None]


@dataclass(frozen=True)
class Cause:
    """A site. Its `limits` are None if they follow earlier causes, and only the model has them."""

    name: str
    kind: str
    shape: tuple[int, ...]
    event_dims: int
    plates: dict[int, str]  # by their axis
    dtype: str
    is_drawn: bool  # from a prior, and not computed
    limits: Limits | None
    coordinates: tuple[Coordinate, ...]

    def columns(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """(rows, coordinates); and the log slope of the map to them, for each row's elements."""
        values = values.double()
        if self.kind == "one_hot":
            is_inside = ((values == 0) | (values == 1)).all(-1) & (values.sum(-1) == 1)
            free, log_slope = values.argmax(-1).double(), is_inside.double().log()
        elif self.kind in JOINT:
            is_inside, link = JOINT[self.kind].check(values), self._link
            usual = link(values.new_zeros(free_shape(link, values.shape)))
            inside = values.where(
                is_inside.view(*is_inside.shape, *[1] * link.codomain.event_dim), usual
            )
            free = link.inv(inside.clamp(min=1e-45) if self.kind == "simplex" else inside)
            log_slope = (-link.log_abs_det_jacobian(free, inside)).where(is_inside, -math.inf)
        else:
            free, log_slope = values, torch.zeros_like(values)
        return free.reshape(len(values), -1), log_slope.reshape(len(values), -1)

    def values(self, columns: Tensor, limits: Limits) -> Tensor:
        """The inverse of `columns`, in the site's dtype, whose rounding must not pass a limit."""
        dtype, shape = getattr(torch, self.dtype), (len(columns), *self.shape)
        if self.kind == "one_hot":
            return one_hot(columns.long(), shape[-1]).view(shape).to(dtype)
        if self.kind in JOINT:
            values = self._link(columns.view(free_shape(self._link, shape))).to(dtype)
            return values.clamp(min=torch.finfo(dtype).tiny) if self.kind == "simplex" else values
        if self.kind != "number":
            return columns.view(shape).to(dtype)
        lower, upper = (end.to(dtype) for end in limits)
        inner = lower.nextafter(upper), upper.nextafter(lower)
        return columns.to(dtype).clamp(*inner).view(shape)

    @property
    def _link(self) -> Transform:
        return onto(JOINT[self.kind])


def flattened(kind: str, limits: Limits, rows: int, count: int) -> Limits:
    """Limits for one row or for each, as (rows, coordinates), and classes after those."""
    if kind in JOINT:
        endless = torch.full((rows, count), math.inf, dtype=torch.float64)
        return Limits(-endless, endless)
    classes = limits.upper.shape[-1:] if kind in ("class", "one_hot") else ()
    return Limits(
        limits.lower.reshape(-1, count).expand(rows, count),
        limits.upper.reshape(-1, count, *classes).expand(rows, count, *classes),
    )


def fit_coordinate(kind: str, v: Tensor, lower: Tensor, upper: Tensor) -> Coordinate:
    """From the values that the prior gave it."""
    if kind in ("class", "one_hot"):
        return Coordinate("class", "none", None, bool((upper == 0).any()), upper.shape[-1])
    has_lower, has_upper = bool(lower.isfinite().all()), bool(upper.isfinite().all())
    if kind == "count":
        spread = v + torch.linspace(-0.5, 0.5, len(v), dtype=v.dtype)
        return Coordinate("count", "none", fit_warp(spread[:, None]), has_lower or has_upper)
    link = "log" if has_lower else "mirrored_log" if has_upper else "none"
    is_cut = has_lower and has_upper
    if is_cut:
        share = (v - lower) / (upper - lower)
        is_cut = all((gap < _EDGE).double().mean() < _CROWDED for gap in (share, 1 - share))
        link = "none" if is_cut else "logit"
    return Coordinate("number", link, fit_warp(_linked(link, v, lower, upper)[0][:, None]), is_cut)


def _linked(link: str, v: Tensor, lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
    """The value on the real line, and the log slope of the map to it."""
    if link == "none":
        return v, torch.zeros_like(v)
    above, below = _log_gap(v - lower, lower), _log_gap(upper - v, upper)
    if link == "logit":
        free = above - below
        return free, -logsigmoid(free) - logsigmoid(-free) - (upper - lower).log()
    return (above, -above) if link == "log" else (below, -below)


def _log_gap(gap: Tensor, end: Tensor) -> Tensor:
    """A value that was rounded onto its limit is taken to lie just inside it."""
    return gap.where(gap > 0, 3e-8 * end.abs() + 1e-45).log()
