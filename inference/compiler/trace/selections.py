"""`x[mask]` for a mask that depends on a latent, as in `y[mask] = f(x[mask])` or `x[mask].sum()`.

The result's length is not fixed, so all the elements stand in for it, and the mask goes with them.
That is right as long as nothing but pointwise work is done before the mask is applied.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import _disable_current_modes

from ...errors import NotTraceable
from ..ir.graph import distinct
from .memory import Memory

_KEEP_ELEMENTS = {"_to_copy", "detach", "zeros_like", "ones_like", "full_like", "softplus"}
_ENDINGS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "sum": lambda x, mask: x.masked_fill(~mask, 0).sum(),
    "mean": lambda x, mask: x.masked_fill(~mask, 0).sum() / mask.expand(x.shape).sum(),
    "any": lambda x, mask: (x.bool() & mask).any(),
    "all": lambda x, mask: (x.bool() | ~mask).all(),
}
REASON = "it selects elements by a mask that depends on a latent value"


class Selections:
    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self._masks: dict[StorageWeakRef, Tensor] = {}

    def __contains__(self, x: object) -> bool:
        return bool(self._masks) and x in self._memory and _storage(x) in self._masks

    def involve(self, name: str, args: Sequence[Any], operands: Sequence[Any]) -> bool:
        is_new = name == "index" and self._latent_mask(args[1]) is not None
        return is_new or any(x in self for x in operands)

    def run(self, name: str, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
        """Call this with the tracer active. It sees the selections as ordinary tensors."""
        masks, self._masks = self._masks, {}
        try:
            result, mask = self._result(name, func, args, kwargs, masks)
        finally:
            self._masks = masks
        if mask is not None:
            masks[_storage(result)] = mask
        return result

    def _result(
        self,
        name: str,
        func: Any,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        masks: dict[StorageWeakRef, Tensor],
    ) -> tuple[Tensor, Tensor | None]:
        tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
        chosen = [x for x in tensors if _storage(x) in masks]
        given = self._latent_mask(args[1]) if name in ("index", "index_put") else None
        if name == "index" and given is not None and not chosen:
            rows = args[0].flatten(0, given.ndim - 1).clone()
            with _disable_current_modes():
                self._memory.write(rows, distinct("selection", self._memory.read(rows)))
            return rows, given.clone()
        own = [masks[_storage(x)] for x in chosen] + ([] if given is None else [given])
        with _disable_current_modes():
            if not chosen or len({self._memory.read(mask) for mask in own}) > 1:
                raise NotTraceable(REASON)
        mask, rank = own[0], chosen[0].ndim
        if given is not None and len(args) == 3 and _storage(args[0]) not in masks:
            target, _, values = args
            if values.numel() == target.numel():
                where = mask.view(*mask.shape, *[1] * (target.ndim - mask.ndim))
                result = torch.where(where, values.reshape(target.shape), target)
                return (target.copy_(result) if func._schema.is_mutable else result), None
        if name in _ENDINGS and len(args) == 1 and not any(kwargs.values()):
            return _ENDINGS[name](args[0], mask.view(-1, *[1] * (rank - 1))), None
        is_aligned = all(x.ndim == rank if _storage(x) in masks else x.ndim < rank for x in tensors)
        is_squeeze = name == "view" and mask.numel() == 1  # torch's own, before an assignment
        is_pointwise = torch.Tag.pointwise in func.tags and name != "equal"
        if is_aligned and (is_pointwise or name in _KEEP_ELEMENTS or is_squeeze):
            return func(*args, **kwargs), mask
        raise NotTraceable(REASON)

    def _latent_mask(self, indices: Sequence[Tensor | None]) -> Tensor | None:
        first = indices[0]
        is_mask = first is not None and first.dtype == torch.bool and first.ndim > 0
        return first if len(indices) == 1 and is_mask and first in self._memory else None


def _storage(x: Any) -> StorageWeakRef:
    return StorageWeakRef(x.untyped_storage())
