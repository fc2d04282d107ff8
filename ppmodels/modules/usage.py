"""Which parameters one run leaves out, and whether a run on other rows might not."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from ppmodels.modules.runner import Parameters

# Their results are Python's own values, or have a length that the values decide.
_READS = {"__bool__", "__int__", "__float__", "__index__", "__contains__", "__array__", "item"}
_READS |= {"tolist", "numpy", "equal", "allclose", "nonzero", "argwhere", "unique", "masked_select"}


class Usage(TorchFunctionMode):
    def __init__(self, theta: Parameters) -> None:
        super().__init__()
        self._unused = {id(value): name for name, value in theta.items()}
        self._may_branch = False

    @property
    def skipped(self) -> set[str]:
        """The parameters that may lie on a branch which this run did not take."""
        return {*self._unused.values()} if self._may_branch else set()

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result, name = func(*args, **(kwargs or {})), getattr(func, "__name__", "")
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        is_selection = name == "__getitem__" or (name == "where" and len(tensors) == len(args) == 1)
        is_masked = is_selection and any(tensor.dtype == torch.bool for tensor in tensors)
        self._may_branch |= name in _READS or is_masked
        if any(isinstance(leaf, Tensor) for leaf in tree_leaves(result)):
            for tensor in tensors:
                self._unused.pop(id(tensor), None)
        return result
