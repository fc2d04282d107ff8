"""One call of a declared operation, as nodes of the graph, with torch's rules for dtypes."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...errors import NotLowerable, NotTraceable
from ...model.callers import model_may_catch
from ..ir.exactness import decide_on
from ..ir.graph import Array, Operand, literal
from ..ir.integers import EXACT_UP_TO, Magnitudes
from ..operations import Operation
from ..operations.pointwise import COMPARISONS, trunc
from .memory import graph_dtype

_KEEP_THEIR_TYPES = ("searchsorted", "bucketize")  # their results are places, not values


def _is_integer(dtype: torch.dtype) -> bool:
    return not (dtype.is_floating_point or dtype.is_complex or dtype == torch.bool)


def _are_real(tensors: Sequence[Tensor]) -> bool:
    return all(x.is_floating_point() for x in tensors)


class Lowering:
    """Also gathers the requirements that torch would enforce by raising an error."""

    def __init__(self) -> None:
        self.requirements: list[Array] = []
        self._magnitudes = Magnitudes()

    def __call__(
        self,
        name: str,
        operation: Operation,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        arrays: dict[int, Array],
        outputs: Sequence[Tensor],
    ) -> Any:
        assert operation.on_graph is not None
        result = outputs[0].dtype
        working = torch.result_type(*args) if name in COMPARISONS else result
        converts_all = name in (*COMPARISONS, "copy") or kwargs.get("dtype") is not None

        def convert(x: Any) -> Any:
            if isinstance(x, list | tuple):
                return [convert(item) for item in x]
            if name in _KEEP_THEIR_TYPES:
                return arrays[id(x)] if isinstance(x, Tensor) else x
            if not isinstance(x, Tensor):
                is_cut = isinstance(x, float) and _is_integer(working) and math.isfinite(x)
                return math.trunc(x) if is_cut else x
            is_index = operation.in_range is not None and not x.is_floating_point()
            is_number = torch.bool not in (x.dtype, working) and not is_index
            # Integers of a narrower type need no cast, but a lone number takes the tensor's type.
            is_cast = converts_all or (is_number and (working.is_floating_point or not x.ndim))
            return self._cast(arrays[id(x)], x.dtype, working) if is_cast else arrays[id(x)]

        operands, options = convert(args), {key: convert(value) for key, value in kwargs.items()}
        if operation.in_range:
            lists = (arg for arg in args if isinstance(arg, list | tuple))
            if any(x is not None and x.dtype == torch.uint8 for xs in lists for x in xs):
                raise NotLowerable("a mask of bytes")
            checks = operation.in_range(*operands, **options)
            if not all(check.is_constant for check in checks) and model_may_catch():
                raise NotTraceable("it may catch the error of a latent index that is out of range")
            self.requirements += checks
        if name in COMPARISONS and _is_integer(working):
            operands = [self._as_integer(x, working) for x in operands]
        if name in COMPARISONS:
            decide_on(*operands)
        elif operation.has_steps or not (operation.may_round or _are_real(outputs)):
            for x in arrays.values():
                decide_on(x)
        value = operation.on_graph(*operands, **options)
        if not _is_integer(result) or not isinstance(value, Array):
            return value
        if any(_is_integer(x.dtype) for x in args if isinstance(x, Tensor)):
            self._check_exact(value)
        if operation.has_steps:  # torch refuses to divide an integer by zero
            self.requirements.append(abs(value) < torch.inf)
        return self._wrapped(value, result)

    def _cast(self, x: Array, source: torch.dtype, target: torch.dtype) -> Array:
        if source == target or not _is_integer(target):
            return x.to(graph_dtype(target))
        if source.is_floating_point:
            decide_on(x)
            x = trunc(x.to("float64"))
        return self._wrapped(x, target)

    def _wrapped(self, x: Array, dtype: torch.dtype) -> Array:
        if dtype.itemsize == 8 or x.dtype == "bool":
            return x
        return self._magnitudes.wrapped(x, torch.iinfo(dtype).min, torch.iinfo(dtype).max)

    def _as_integer(self, x: Operand, dtype: torch.dtype) -> Array:
        """An operand of a comparison. Torch wraps a Python number into the tensor's type."""
        x = x if isinstance(x, Array) else literal(torch.tensor(x).to(dtype).item(), "float64")
        if x.is_constant:
            self._check_exact(x)
        return x

    def _check_exact(self, x: Array) -> None:
        if not self._magnitudes.of(x) < EXACT_UP_TO:
            raise NotLowerable("integers that may pass 2**53")
