"""Shift and scale columns to mean 0 and variance 1, whatever their units."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ppmodels.inference.model.chunks import at_once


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
        table = values.flatten(0, -2)
        low, high = table.amin(0).double(), table.amax(0).double()
        # In units of its largest entry, a column's squares neither overflow nor vanish.
        unit = torch.maximum(-low, high)
        unit = torch.where(unit > 0, unit, 1.0)
        mean = _mean(table, lambda rows: rows / unit)
        variance = _mean(table, lambda rows: (rows / unit - mean).square())
        constant = high / unit - low / unit <= rounding
        return cls(mean * unit, torch.where(constant, rounding, variance.sqrt()) * unit, constant)

    @classmethod
    def of_inputs(cls, table: Tensor) -> "Scaling":
        """As `of`, but the two values of an indicator are set 2 apart, however rare one is.

        At unit variance, a category with one row in a thousand would be an input of 32.
        """
        scaling, low, high = cls.of(table), table.amin(0).double(), table.amax(0).double()
        others = _mean(table, lambda rows: ((rows != low) & (rows != high)).double())
        indicator = (others == 0) & ~scaling.constant
        return replace(scaling, scale=torch.where(indicator, high / 2 - low / 2, scaling.scale))

    @classmethod
    def none(cls, columns: int) -> "Scaling":
        """The scaling that changes nothing."""
        zeros = torch.zeros(columns, dtype=torch.float64)
        return cls(zeros, zeros + 1, zeros.bool())

    def standardise(self, values: Tensor) -> Tensor:
        return (values.double() - self.mean) / self.scale

    def restore(self, standardised: Tensor) -> Tensor:
        return self.mean + self.scale * standardised


def _mean(table: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
    """The mean of a function of the rows, in blocks so that the table is never copied."""
    blocks = table.split(at_once(16 * table.shape[1]))
    total = torch.zeros(table.shape[1], dtype=torch.float64, device=table.device)
    for rows in blocks:
        total += function(rows.double()).sum(0)
    return total / len(table)
