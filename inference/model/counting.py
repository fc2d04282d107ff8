"""Count what a run of a model does, and refuse one that does too much ever to be sampled."""

from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

MAX_CALLS = 250_000  # a gradient then takes seconds, on any back end that would take the graph

is_inside_scan = ContextVar("is_inside_scan", default=False)


class TensorCount(TorchFunctionMode):
    """The tensors that torch returns: how many elements they have in all, and the most in one."""

    def __init__(self) -> None:
        super().__init__()
        self.elements, self.largest = 0, 1

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor):
            self._count(result)
        return result

    def _count(self, result: Tensor) -> None:
        self.elements += result.numel()
        self.largest = max(self.largest, result.numel())


class LimitedGraph(TensorCount):
    """Stops a run as soon as it passes the limit. The step of a scan is in the graph only once."""

    calls = 0

    def _count(self, result: Tensor) -> None:
        self.calls += not is_inside_scan.get()
        if self.calls > MAX_CALLS:
            raise ValueError(
                f"One run of the model makes more than {MAX_CALLS:,} torch operations, which is "
                "the limit. Replace a Python loop over rows by a vectorised pyro.plate, and one "
                "over time by pp.scan."
            )
