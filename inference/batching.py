"""Run a function of one draw over many draws, in bounded memory."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_ELEMENTS_PER_CHUNK = 2**22
_FILLS_AT_RANDOM = {"normal_", "uniform_", "exponential_", "cauchy_", "log_normal_", "bernoulli_"}


class _LargestTensor(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.elements = 1

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor):
            self.elements = max(self.elements, result.numel())
        return result


class _FreshNoise(TorchFunctionMode):
    """Distributions fill an empty tensor with noise; under vmap each row needs its own."""

    def __init__(self, row: Tensor) -> None:
        super().__init__()
        self.row = row

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if getattr(func, "__name__", "") in _FILLS_AT_RANDOM and not args[0].requires_grad:
            own = func(
                self.row.new_empty(args[0].shape, dtype=args[0].dtype), *args[1:], **(kwargs or {})
            )
            args[0].fill_(torch.nan)  # so that code which ignores the result cannot go unnoticed
            return own
        return func(*args, **(kwargs or {}))


def map_rows(function: Callable[[Tensor], dict[str, Tensor]], rows: Tensor) -> dict[str, Tensor]:
    """Stack `function(row)` over the rows: by `vmap`, in chunks, or one at a time if that fails."""

    def with_fresh_noise(row: Tensor) -> dict[str, Tensor]:
        with _FreshNoise(row):
            return function(row)

    with torch.no_grad():
        with _LargestTensor() as largest:
            first = function(rows[0])
        results = {name: x.new_empty((len(rows), *x.shape)) for name, x in first.items()}
        chunk = max(1, _ELEMENTS_PER_CHUNK // largest.elements)
        try:
            for start in range(0, len(rows), chunk):
                part = slice(start, start + chunk)
                for name, x in torch.vmap(with_fresh_noise, randomness="different")(
                    rows[part]
                ).items():
                    results[name][part] = x
            if not any(x.isnan().any() for x in results.values()):
                return results
        except (RuntimeError, ValueError):  # Python control flow, or an operation that vmap lacks
            pass
        for k, row in enumerate(rows):
            for name, x in function(row).items():
                results[name][k] = x
    return results
