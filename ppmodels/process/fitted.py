"""A fit as its family sees it, from which the family answers questions in the user's terms."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray
from torch import Tensor

from ppmodels.process.sizes import Sizes


@dataclass(frozen=True)
class Fitted:
    """Everything is in float64, on the CPU. A user's value is mean + scale × the process's."""

    sizes: Sizes
    thetas: dict[str, Tensor]  # what `prior` returns, with the members on a first axis
    encode: Callable[[Any], Tensor]  # from the user's X to x, checked as for a prediction
    over_members: Callable[..., Tensor]  # f(θ, *rows), *rows -> (members, rows, ...)
    classes: NDArray[Any] | None
    alphabet: tuple[Any, ...] | None
    input_mean: Tensor
    input_scale: Tensor  # infinite for a constant column, which the process sees as 0
    input_mixing: Tensor | None  # a symmetric matrix that then multiplies the inputs, if any
    target_mean: Tensor
    target_scale: Tensor
    log_class_weights: Tensor | None  # to add to the head's logits, after a swap of the prior
