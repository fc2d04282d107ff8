"""Check a built density against the eager function that it came from."""

from collections.abc import Callable

import torch
from torch import Tensor

Function = Callable[[Tensor], Tensor]


class Reference:
    """The eager function's values at some points, and its slope at the first."""

    def __init__(self, function: Function, points: Tensor) -> None:
        self.function, self.points = function, points
        with torch.no_grad():
            self.values = torch.stack([function(z) for z in points])
        self.tolerance = 1e-7 if points.dtype == torch.float64 else 1e-4

    def disagreement(self, values: Tensor, gradients: Tensor, *, uses_autograd: bool) -> str | None:
        """What is wrong with a build's results at the points, if anything is."""
        # Rounding z alone moves a value by its gradient times z's last digit.
        sensitivity = (gradients * self.points).abs().nan_to_num(0, 0).sum(-1)
        allowed = self.tolerance * (10 + self.values.abs() + sensitivity)
        is_close = (values - self.values).abs() <= allowed
        if not (is_close | ~(values.isfinite() | self.values.isfinite())).all():
            return f"values {values.tolist()} where eager Pyro has {self.values.tolist()}"
        if not self.values[0].isfinite():
            return None
        gradient = gradients[0].double()
        if not uses_autograd and self._matches_autograd(gradient):
            return None
        if uses_autograd and not gradient.isfinite().all():
            return None  # samplers refuse it; a finite difference would only blame the wrong cause
        if not self._matches_difference(gradient):
            return "a gradient that differs from a finite difference of eager Pyro's values"
        return None

    def _matches_autograd(self, gradient: Tensor) -> bool:
        z = self.points[0].clone().requires_grad_()
        try:
            with torch.enable_grad():
                (expected,) = torch.autograd.grad(self.function(z), z)
        except RuntimeError:  # in-place writes that autograd refuses and the graph does not mind
            return False
        floor = 10 * self.tolerance * (1 + expected.nan_to_num(0, 0, 0).abs().max().item())
        return torch.allclose(gradient, expected.double(), 100 * self.tolerance, floor, True)

    def _matches_difference(self, gradient: Tensor) -> bool:
        z = self.points[0].double()
        direction = torch.randn(z.shape, generator=torch.Generator().manual_seed(0)).to(z)
        terms = gradient * direction
        for step in (1e-5, 1e-3, 1e-7):
            with torch.no_grad():
                rise = self.function(z + step * direction) - self.function(z - step * direction)
            rounding = 1e-14 * self.values[0].abs() / step
            allowed = max(1e-4, 10 * self.tolerance) * (terms.norm() + 1e-3) + rounding
            if (rise / (2 * step) - terms.sum()).abs() <= allowed:
                return True
        return False
