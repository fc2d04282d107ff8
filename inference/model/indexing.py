"""Index by a single integer tensor without reading it, as torch would: `table[state]`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


def has_lone_index(func: Any, args: Sequence[Any], varies: Callable[[Tensor], bool]) -> bool:
    """Whether this call would turn an index that varies with the draw into a Python number."""
    if getattr(func, "__name__", "") not in ("__getitem__", "__setitem__"):
        return False
    parts = args[1] if isinstance(args[1], tuple) else (args[1],)
    arrays = [part for part in parts if isinstance(part, Tensor | list)]
    lone = [x for x in arrays if isinstance(x, Tensor) and not x.ndim and x.dtype != torch.bool]
    return len(lone) == len(arrays) and any(map(varies, lone))


def index_by_tensors(tensor: Tensor, index: Any, *value: Any) -> Tensor | None:
    """`tensor[index]`, or with a value, `tensor[index] = value`."""
    parts = index if isinstance(index, tuple) else (index,)
    shape = tensor[tuple(0 if isinstance(part, Tensor) else part for part in parts)].shape
    index = tuple(part[None] if isinstance(part, Tensor) else part for part in parts)
    if not value:
        return tensor[index].reshape(shape)
    new = torch.as_tensor(value[0], dtype=tensor.dtype)
    tensor[index] = new.expand(shape).reshape(tensor[index].shape)
    return None
