"""Pairs drawn from a process at one θ."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from numpy.typing import NDArray
from torch import Tensor
from torch.distributions import Distribution

from ppmodels.process.sizes import Sizes


@dataclass(frozen=True, eq=False)
class Simulated:
    """`X` and `y` are for the estimators; `x` and `c` are the same data, for the Pyro programs."""

    sizes: Sizes
    theta: dict[str, Tensor] = field(repr=False)
    x: Tensor = field(repr=False)
    c: Tensor = field(repr=False)
    X: Any = field(repr=False)
    _invert: Callable[[Tensor, dict[str, Tensor]], Distribution] = field(repr=False)

    @property
    def y(self) -> NDArray[Any]:
        return self.c.numpy()

    @property
    def posterior(self) -> Distribution:
        """The true Q(c|x,θ), of batch shape (rows,)."""
        return self._invert(self.x, self.theta)
