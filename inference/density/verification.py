"""Check a built density against the eager function that it came from."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache

import torch
from torch import Tensor

from ..compiler.contract import Density

Function = Callable[[Tensor], Tensor]

_RETREAT, _MOST_RETREATS = 0.618, 6  # of the points, towards 0


def in_full_precision(device: torch.device) -> AbstractContextManager[None]:
    """Unless told not to, a GPU's convolutions keep three digits, and add in any order."""
    if device.type == "cpu":
        return nullcontext()
    return torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False)


class Reference:
    """The eager function's values at some points, and its slope at the last: not the traced one."""

    def __init__(self, function: Function, points: Tensor) -> None:
        self.function = function
        self.tolerance = 1e-7 if points.dtype == torch.float64 else 1e-4
        for _ in range(_MOST_RETREATS):
            self._evaluate(points)
            # So far from the posterior a gradient overflows, and right code would look wrong.
            is_far = self.values.isfinite() & (self.values.square() > torch.finfo(points.dtype).max)
            if not is_far.any():
                break
            points = _RETREAT * points  # all alike, since they may share the number of a minibatch

    def _evaluate(self, points: Tensor) -> None:
        with in_full_precision(points.device):
            with torch.no_grad():
                values = [self.function(z) for z in points[:-1]]
            last, self.gradient = _with_gradient(self.function, points[-1])
        self.points, self.values = points, torch.stack([*values, last])

    def disagreement(self, density: Density) -> str | None:
        """What is wrong with a build's results at the points, if anything is."""
        values, gradients = density(self.points)
        uses_autograd = density.backend != "native"
        # Rounding z alone moves a value by its gradient times z's last digit.
        sensitivity = (gradients * self.points).abs().nan_to_num(0, 0).sum(-1)
        allowed = self.tolerance * (10 + self.values.abs() + sensitivity)
        errors = (values - self.values).abs()
        is_close = (errors <= allowed) | ~(values.isfinite() | self.values.isfinite())
        for z, error in zip(self.points[~is_close], errors[~is_close], strict=True):
            if not error <= self._rounding_error(z):
                return f"values {values.tolist()} where eager Pyro has {self.values.tolist()}"
        if not self.values[-1].isfinite():
            return None
        gradient = gradients[-1].double()
        if not uses_autograd and self._matches_autograd(gradient):
            return None
        if uses_autograd and not gradient.isfinite().all():
            return None  # samplers refuse it; a finite difference would only blame the wrong cause
        if not self._matches_difference(gradient, allows_kinks=True):
            return "a gradient that differs from a finite difference of eager Pyro's values"
        return None

    def is_slope_of_values(self, density: Density) -> bool:
        """Autograd is no judge of a backward pass that the model wrote itself."""
        gradient = density(self.points)[1][-1].double()
        return not self.values[-1].isfinite() or self._matches_difference(gradient)

    def _matches_autograd(self, gradient: Tensor) -> bool:
        if (expected := self.gradient) is None:
            return False
        floor = 10 * self.tolerance * (1 + expected.nan_to_num(0, 0, 0).abs().max().item())
        return torch.allclose(gradient, expected.double(), 100 * self.tolerance, floor, True)

    def _rounding_error(self, z: Tensor) -> Tensor:
        """A bound on the eager function's own error near z, large if it is ill-conditioned.

        Fourth differences along a short line hold rounding and little else (Moré and Wild 2011).
        """
        step = torch.finfo(z.dtype).eps ** (1 / 3) * _direction(z)
        with torch.no_grad():
            values = torch.stack([self.function(z + k * step) for k in range(-6, 7)])
        return 5 * values.diff(n=4).abs().median().nan_to_num(0, 0)

    def _slope_across_kinks(self) -> Tensor:
        """How much the eager gradient changes within rounding of the last point.

        Among millions of ReLUs, some are that close to their kink. A build may rightly put them on
        the other side, and so may a finite difference.
        """
        z = self.points[-1]
        step = (1e-7 if z.dtype == torch.float64 else 3e-6) * _direction(z)
        above, below = (_with_gradient(self.function, z + k * step)[1] for k in (1, -1))
        if above is None or below is None:
            return z.new_zeros(())
        return (above - below).nan_to_num(0, 0, 0).norm()

    def _matches_difference(self, gradient: Tensor, *, allows_kinks: bool = False) -> bool:
        z = self.points[-1].double()
        direction = _direction(z)
        terms = gradient * direction
        allowed = max(1e-4, 10 * self.tolerance) * (terms.norm() + 1e-3)

        @cache
        def error(step: float) -> Tensor:
            with torch.no_grad():
                rise = self.function(z + step * direction) - self.function(z - step * direction)
            return (rise / (2 * step) - terms.sum()).abs() - 1e-14 * self.values[-1].abs() / step

        if any(error(step) <= allowed for step in (1e-5, 1e-3, 1e-7)):
            return True
        if allows_kinks and error(1e-7) <= allowed + 4 * self._slope_across_kinks():
            return True
        return bool(error(1e-3) <= allowed + self._rounding_error(z) / 1e-3)


def _with_gradient(function: Function, z: Tensor) -> tuple[Tensor, Tensor | None]:
    try:
        with torch.enable_grad():
            value = function(leaf := z.clone().requires_grad_())
            return value.detach(), torch.autograd.grad(value, leaf)[0]
    except RuntimeError:  # in-place writes that autograd refuses and the graph does not mind
        with torch.no_grad():
            return function(z), None


def _direction(z: Tensor) -> Tensor:
    return torch.randn(z.shape, generator=torch.Generator().manual_seed(0)).to(z)
