"""How a torch operation is declared."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from ..ir.graph import Array


class Operation(NamedTuple):
    """Each function takes ATen's arguments, under ATen's names.

    A keyword that it lacks, or a `NotLowerable` that it raises, leaves the model to torch.
    """

    on_graph: Callable[..., Any] | None = None  # from arrays of the graph to the results
    in_torch: Callable[..., Any] | None = None  # or else from tensors, by other torch operations
    has_steps: bool = False  # its real result jumps, so the rounding of its operands matters
    in_range: Callable[..., Iterable[Array]] | None = None  # if it takes indices: which are valid
    may_round: bool = False  # its integer result is seldom used, and not worth exact operands
    is_random: Callable[..., bool] | None = None  # from torch's arguments, if only some calls are


def on_graph(functions: dict[str, Any], **facts: Any) -> dict[str, Operation]:
    return {name: Operation(function, **facts) for name, function in functions.items()}
