"""What a prior needs to know of the data."""

import math
from dataclasses import dataclass, fields
from numbers import Integral

from torch import Tensor

Theta = dict[str, Tensor]
_LEAST = {"classes": 2, "targets": 1, "steps": 1, "symbols": 1}


@dataclass(frozen=True)
class Sizes:
    """The sizes of x and c.

    Args:
        inputs: The columns of a table, or the channels of a sequence (1 for symbols).
        classes: None means that c is continuous.
        targets: The length of a continuous c. None means a scalar.
        steps: The length of the longest training sequence. None means a table.
        symbols: The size of the alphabet. None means that the inputs are numbers.
        shape: The shape of one row, for a process that takes arrays. `inputs` is its product.
        dtype: The name of those arrays' type in training, such as "float32", "uint8" or "int64".

    Example:
        pp.Sizes(inputs=4, classes=3)  # four columns, and three classes
        pp.Sizes(inputs=4)  # four columns, and a number to predict
    """

    inputs: int
    classes: int | None = None
    targets: int | None = None
    steps: int | None = None
    symbols: int | None = None
    shape: tuple[int, ...] | None = None
    dtype: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.inputs, Integral) or self.inputs < 1:
            raise ValueError(f"inputs must be a positive integer, not {self.inputs!r}.")
        for name, least in _LEAST.items():
            value = getattr(self, name)
            if value is not None and not (isinstance(value, Integral) and int(value) >= least):
                raise ValueError(f"{name} must be None or at least {least}, not {value!r}.")
        if self.classes is not None and self.targets is not None:
            raise ValueError("Give classes or targets, not both: targets is for a continuous c.")
        if self.shape is not None:
            object.__setattr__(self, "shape", tuple(map(int, self.shape)))  # a file holds a list
            if math.prod(self.shape) != self.inputs:
                raise ValueError(f"A row of shape {self.shape} does not hold {self.inputs} inputs.")

    @property
    def task(self) -> str:
        """Either "classify" or "regress"."""
        return "regress" if self.classes is None else "classify"

    def __repr__(self) -> str:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        shown = (f"{k}={v}" for k, v in values.items() if v is not None or k == "classes")
        return f"Sizes({', '.join(shown)})"
