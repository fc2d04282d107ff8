"""Run a model in one floating dtype and on one device, whatever tensors it holds or makes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_FACTORIES = {torch.tensor, torch.as_tensor, torch.full, torch.linspace, torch.arange}
_LOOKS_ONLY = {Tensor.shape.__get__, Tensor.size, Tensor.dim, Tensor.ndim.__get__}  # type: ignore[attr-defined]


class Promotion(TorchFunctionMode):
    """Unlike a default dtype, this holds for one thread, and covers tensors made earlier."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__()
        self.dtype, self.device = dtype, device
        self._copies: dict[int, tuple[Tensor, Tensor]] = {}

    def promote(self, x: Any) -> Any:
        if type(x) in (list, tuple):
            return type(x)(self.promote(item) for item in x)
        if isinstance(x, torch.dtype):
            return self.dtype if x.is_floating_point else x
        if not isinstance(x, Tensor):
            return x
        dtype = self.promote(x.dtype)
        if x.dtype == dtype and x.device == self.device:
            return x
        if id(x) not in self._copies:  # one copy, so that writes to it are seen later
            self._copies[id(x)] = x, x.to(self.device, dtype)
        return self._copies[id(x)][1]

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func in _LOOKS_ONLY:
            return func(*args, **(kwargs or {}))
        if getattr(func, "__name__", "") in ("__set__", "__hash__"):
            return func(*args, **(kwargs or {}))
        args = self.promote(tuple(args))
        kwargs = {key: self.promote(value) for key, value in (kwargs or {}).items()}
        if func in (Tensor.float, Tensor.double):
            return args[0].to(self.dtype)
        if func is torch.linalg.cholesky:  # a failure must cost one chain's step, not the run
            factor, failed = torch.linalg.cholesky_ex(*args, **kwargs)
            return torch.where(failed[..., None, None] == 0, factor, torch.nan)
        result = func(*args, **kwargs)
        if not isinstance(result, Tensor):
            return result
        if func in _FACTORIES and result.dtype != self.promote(result.dtype):
            result = func(
                *args, **kwargs | {"dtype": self.dtype}
            )  # 0.1 must not pass through float32
        return result.to(self.device, self.promote(result.dtype))
