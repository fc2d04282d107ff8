"""Find out whether a density jumps, by looking at both sides of each switch in its graph."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ..compiler.ir.graph import Array, data
from ..compiler.ir.structure import concatenate, emitted_by, total
from ..compiler.ir.switches import Switch, switches
from ..compiler.mapping import GraphMap
from ..errors import NotLowerable
from .verification import Function

_RADII = (0.3, 1.0, 3.0, 10.0, 1e2, 1e3, 1e6)
_NEAR = 10.0  # further out, rounding makes different numbers equal
_POINTS_AT_A_RADIUS = 32
_CROSSINGS = 128  # tried in all, and at least four for each switch
_HALVINGS = 36
_LEAST_JUMP = 1e-3  # nats


def finds_jump(function: Function, example: Tensor, value: Array, variable: Array) -> bool:
    """False only if the value is seen to be continuous wherever a switch changes its setting.

    `value` is the graph of `function` in float64. A switch that is never seen to change may do so
    in a narrow window, so it counts as a jump unless it is a guard.
    """
    found, generator = switches(value), np.random.default_rng(0)
    if any(switch.setting is None for switch in found):
        return True
    if not found:
        return False
    try:
        parts = [_fingerprint(switch, generator).unsqueeze(0) for switch in found]
        settings = GraphMap(concatenate(parts, 0), [variable])
    except NotLowerable:
        return True

    radii = np.repeat(_RADII, _POINTS_AT_A_RADIUS)
    common = generator.normal(size=(len(radii), 1))  # so that some have all their signs alike
    offsets = radii[:, None] * (generator.normal(size=(len(radii), len(example))) + common)
    points = torch.cat([example[None], example + torch.from_numpy(offsets)])
    changes = np.diff(settings([points]).nan_to_num().numpy(), axis=0) != 0
    crossings = []
    for k, switch in enumerate(found):
        starts = np.flatnonzero(changes[:, k] & ((radii <= _NEAR) | (not switch.is_equality)))
        starts = starts[radii[starts] <= max(_NEAR, 10 * radii[starts].min(initial=np.inf))]
        chosen = generator.permutation(starts)[: max(_CROSSINGS // len(found), 4)]
        crossings += [(start, k) for start in chosen]
    must_change = torch.tensor([not switch.may_be_idle for switch in found])
    if not crossings:
        return bool(must_change.any())
    start, which = torch.tensor(crossings).T

    def setting(z: Tensor) -> Tensor:
        return settings([z]).nan_to_num().gather(1, which[:, None])

    low, high = _bisected(setting, points[start], points[start + 1])
    has_changed = (settings([low]).nan_to_num() != settings([high]).nan_to_num()).any(0)
    if (must_change & ~has_changed).any():
        return True
    around = torch.cat([low + k * (high - low) for k in (-24, -8, 8, 24)])
    return _has_step(*_values(function, value, variable, around).view(4, -1))


def _fingerprint(switch: Switch, generator: np.random.Generator) -> Array:
    """One number that changes when any element of the switch does."""
    assert switch.setting is not None
    x = switch.setting.to("float64")
    for loop in (*reversed(switch.loops), None):
        while x.ndim:
            weights = data(generator.uniform(1, 2, x.shape[-1]), "float64")
            x = total(x * weights, [x.ndim - 1]).select(-1, 0)
        if loop is not None:
            x = emitted_by(loop, x)
    return x


def _bisected(
    setting: Callable[[Tensor], Tensor], low: Tensor, high: Tensor
) -> tuple[Tensor, Tensor]:
    """Pairs of points that nearly touch, and whose settings differ."""
    first = setting(low)
    for _ in range(_HALVINGS):
        middle = (low + high) / 2
        is_alike = setting(middle) == first
        low, high = torch.where(is_alike, middle, low), torch.where(is_alike, high, middle)
    return low, high


def _values(function: Function, value: Array, variable: Array, points: Tensor) -> Tensor:
    try:
        return GraphMap(value.to("float64"), [variable])([points])
    except NotLowerable:
        with torch.no_grad():
            return torch.stack([function(z) for z in points])


def _has_step(before: Tensor, left: Tensor, right: Tensor, after: Tensor) -> bool:
    """Whether the middle of three equal intervals rises by more than slope and rounding explain.

    At a wall the comparison meets ∞ or NaN, and is false.
    """
    explained = 4 * ((left - before).abs() + (after - right).abs()) + 1e-12 * left.abs()
    return bool(((right - left).abs() > _LEAST_JUMP + explained).any())
