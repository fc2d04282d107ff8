"""Run a model in one floating dtype and on one device, whatever tensors it holds or makes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes

from .cholesky import cholesky
from .indexing import has_lone_index, index_by_tensors
from .tape import is_being_recorded, needs_vmap_rules
from .unfused import BY_PARTS, PACKING, UNFUSED, embedding, plain_bags

_FACTORIES = {
    torch.tensor,
    torch.as_tensor,
    torch.full,
    torch.linspace,
    torch.logspace,
    torch.arange,
}
_ARITHMETIC = {torch.div, Tensor.div, Tensor.__truediv__}
_SAMPLERS = {torch.bernoulli, torch.binomial, torch.multinomial, torch.normal, torch.poisson}
_RANDOM_FACTORIES = {torch.rand, torch.randn, torch.randint, torch.randperm}
_DATA = Tensor.data.__get__  # type: ignore[attr-defined]
_DEVICE = Tensor.device.__get__  # type: ignore[attr-defined]
_LOOKS_ONLY = {Tensor.shape.__get__, Tensor.size, Tensor.dim, Tensor.ndim.__get__}  # type: ignore[attr-defined]
_is_batched = torch._C._functorch.is_batchedtensor


def _fills_by_batched_mask(x: Tensor, index: Any, value: Any) -> bool:
    """Whether this is `x[mask] = number`, as in a multinomial's density, which vmap refuses."""
    is_mask = isinstance(index, Tensor) and index.dtype == torch.bool and index.shape == x.shape
    return is_mask and _is_batched(index) and isinstance(value, int | float)


def _sampled(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
    """A draw. Where a parameter is NaN, as in a masked row, it is NaN, or −1 for a category."""
    is_nan = sum(x.isnan() for x in args if isinstance(x, Tensor))
    if not isinstance(is_nan, Tensor):
        return func(*args, **kwargs)
    known = [torch.where(is_nan > 0, 1, x) if isinstance(x, Tensor) else x for x in args]
    if func is torch.binomial:  # under vmap both parameters must have a row for each draw
        known = [x + 0 * torch.rand_like(x) for x in known]
    drawn = func(*known, **kwargs)
    if func is torch.multinomial:
        return torch.where(is_nan.any(-1, keepdim=True), -1, drawn)
    if func is torch.poisson:  # torch counts in int64, which overflows
        drawn = torch.where(known[0] > 1e18, known[0], drawn)
    return torch.where(is_nan > 0, torch.nan, drawn)


def _as_data(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
    """Numbers from the model's own seed, such as random features, are the same in every draw."""
    with _disable_current_modes(), temporarily_clear_interpreter_stack():
        return func(*args, **kwargs)


class Promotion(TorchFunctionMode):
    """Unlike a default dtype, this holds for one thread, and covers tensors made earlier."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__()
        self.dtype, self.device = dtype, device
        self._copies: dict[int, tuple[Tensor, Tensor]] = {}
        self._batch_sizes: list[Tensor] = []  # of packed sequences, which must be on the CPU

    def promote(self, x: Any) -> Any:
        if not isinstance(x, Tensor):
            if type(x) in (list, tuple):
                return type(x)([self.promote(item) for item in x])
            if isinstance(x, np.ma.MaskedArray) and x.mask.any():  # torch would drop the mask
                return np.where(x.mask, np.nan, x.data)
            return self.dtype if isinstance(x, torch.dtype) and x.is_floating_point else x
        dtype = self.dtype if x.is_floating_point() else x.dtype
        if x.dtype == dtype and x.device == self.device:
            return x
        if id(x) not in self._copies:  # one copy, so that writes to it are seen later
            self._copies[id(x)] = x, x.to(self.device, dtype)
        return self._copies[id(x)][1]

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func in _LOOKS_ONLY or getattr(func, "__name__", "") in ("__set__", "__hash__"):
            return func(*args, **(kwargs or {}))
        if func in (Tensor.numpy, Tensor.__array__) and self.device.type != "cpu":
            return func(args[0].cpu(), *args[1:], **(kwargs or {}))
        if func == _DEVICE and any(args[0] is x for x in self._batch_sizes):
            return func(*args)
        args = [self.promote(x) for x in args]
        kwargs = {key: self.promote(x) for key, x in kwargs.items()} if kwargs else {}
        if func == _DATA:  # enumeration reads it, and vmap refuses
            return args[0].detach()
        if has_lone_index(func, args, _is_batched):
            return index_by_tensors(*args)
        if func is Tensor.__setitem__ and _fills_by_batched_mask(*args):
            return args[0].masked_fill_(*args[1:])
        if func in (Tensor.float, Tensor.double):
            return args[0].to(self.dtype)
        if func is torch.linalg.cholesky:
            return cholesky(*args, **kwargs)
        if func in (torch.cholesky, Tensor.cholesky):  # the older spelling
            return cholesky(args[0], upper=any([*args[1:], kwargs.get("upper")]))
        # cuDNN's recurrent layers have no gradient after `eval()`.
        if func in UNFUSED and (needs_vmap_rules() or self.device.type != "cpu"):
            return UNFUSED[func](*args, **kwargs)
        if func in PACKING and self.device.type != "cpu":
            result = PACKING[func](*args, **kwargs)
            self._batch_sizes.append(result[1])
            return result
        if func is torch.nn.functional.embedding_bag:
            args, kwargs = plain_bags(*args, **kwargs)
        if func in BY_PARTS and (
            needs_vmap_rules() or is_being_recorded([*args, *kwargs.values()][0])
        ):
            return BY_PARTS[func](*args, **kwargs)
        if func is torch.nn.functional.embedding:
            return embedding(*args, **kwargs)
        if func is torch.cdist:  # by a matrix product, small distances lose their digits
            args, kwargs = args[:3], kwargs | {"compute_mode": "donot_use_mm_for_euclid_dist"}
        if func in _RANDOM_FACTORIES and kwargs.get("generator") is not None:
            result = _as_data(func, args, kwargs)
        else:
            result = _sampled(func, args, kwargs) if func in _SAMPLERS else func(*args, **kwargs)
        if not isinstance(result, Tensor):
            return result
        if result.dtype != self.dtype and result.is_floating_point():
            result = self._without_rounding(func, args, kwargs, result).to(self.dtype)
        return result if result.device == self.device else result.to(self.device)

    def _without_rounding(
        self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Tensor
    ) -> Tensor:
        """Compute again what torch made in its default dtype: 0.1 must not pass through float32."""
        if func in _FACTORIES:
            return func(*args, **kwargs | {"dtype": self.dtype})
        if func is torch.where and not kwargs:
            chosen, other = (torch.as_tensor(x, dtype=self.dtype) for x in args[1:])
            return torch.where(args[0], chosen, other)
        shapes = [x.shape for x in args if isinstance(x, Tensor)]
        if result.shape in shapes or (len(shapes) == 2 and func in _ARITHMETIC):
            return func(*(x.to(self.dtype) if isinstance(x, Tensor) else x for x in args), **kwargs)
        return result
