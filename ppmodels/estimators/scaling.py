"""Shift and scale columns to mean 0 and variance 1, whatever their units."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Scaling:
    """value = mean + scale × standardised. A constant column's scale is its rounding error."""

    mean: Tensor
    scale: Tensor
    constant: Tensor

    @classmethod
    def of(cls, values: Tensor) -> "Scaling":
        """The scaling of each column on the last axis."""
        rounding = 64 * torch.finfo(torch.float64).eps
        if values.is_floating_point():
            rounding = max(rounding, 2 * torch.finfo(values.dtype).eps)
        table = values.double().flatten(0, -2)
        # In units of its largest entry, a column's squares neither overflow nor vanish.
        unit = table.abs().amax(0)
        unit = torch.where(unit > 0, unit, 1.0)
        table = table / unit
        constant = table.amax(0) - table.amin(0) <= rounding
        spread = torch.where(constant, rounding, table.std(0, correction=0))
        return cls(table.mean(0) * unit, spread * unit, constant)

    @classmethod
    def none(cls, columns: int) -> "Scaling":
        """The scaling that changes nothing."""
        zeros = torch.zeros(columns, dtype=torch.float64)
        return cls(zeros, zeros + 1, zeros.bool())

    def standardise(self, values: Tensor) -> Tensor:
        return (values.double() - self.mean) / self.scale

    def restore(self, standardised: Tensor) -> Tensor:
        return self.mean + self.scale * standardised
