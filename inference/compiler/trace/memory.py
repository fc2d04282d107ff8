"""What the graph knows of real tensors, kept by storage so that views and writes need no rules."""

import math
from collections.abc import Callable, Iterable
from itertools import pairwise
from typing import Literal

import numpy as np
import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from ..ir.graph import Array, DType, data, literal, where
from ..ir.indexing import Indexing, Shape, row_major, strided
from ..ir.reshaping import regrouped, split_view, unmerged
from ..ir.structure import MANY_ROWS, Unknown, embed, merge_leading, opaque


def graph_dtype(dtype: torch.dtype) -> DType:
    kinds: dict[torch.dtype, Literal["bool", "float32"]] = {
        torch.bool: "bool",
        torch.float32: "float32",
    }
    return kinds.get(dtype, "float64")


def _is_supported(tensor: Tensor) -> bool:
    is_narrow = tensor.is_floating_point() and tensor.element_size() < 4
    return not (is_narrow or tensor.is_complex())


def _storage_length(tensor: Tensor) -> int:
    return tensor.untyped_storage().nbytes() // tensor.element_size()


def _constant(tensor: Tensor) -> Array:
    if tensor.layout != torch.strided or not _is_supported(tensor):
        unknown = Unknown(f"a {tensor.layout} {tensor.dtype} tensor", is_continuous=True)
        return opaque(unknown, tuple(tensor.shape), "float64")
    return data(tensor.numpy(force=True), graph_dtype(tensor.dtype))


def _place(tensor: Tensor, source: Shape) -> Indexing | None:
    return strided(source, tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))


def _spans(tensor: Tensor) -> list[tuple[int, int]]:
    """For each axis that moves, its stride and the stride that an axis before it would have."""
    pairs = zip(tensor.shape, tensor.stride(), strict=True)
    return [(stride, stride * n) for n, stride in pairs if n > 1 and stride]


def _shape_between(cuts: Iterable[int]) -> Shape | None:
    """The shape that has these strides, if each divides the next. The largest is its size."""
    pairs = list(pairwise(sorted(set(cuts), reverse=True)))
    return None if any(a % b for a, b in pairs) else tuple(a // b for a, b in pairs)


def _refined(
    tensor: Tensor, contents: Array, split: Callable[[Array, int, Shape], Array] = split_view
) -> Array:
    """The contents, with each axis split wherever one of the tensor's begins or ends."""
    cuts = {cut for span in _spans(tensor) for cut in span}
    for axis, low in reversed(list(enumerate(row_major(contents.shape)))):
        high = low * contents.shape[axis]
        parts = _shape_between([low, high, *(cut for cut in cuts if low < cut < high)])
        if parts and len(parts) > 1:
            contents = split(contents, axis, parts)
    return contents


def _merged_for(tensor: Tensor, contents: Array) -> Array:
    """A copy of the contents that the tensor is a view of. It merges no more axes than it must."""
    fine, spans = _refined(tensor, contents), _spans(tensor)
    cuts = [cut for cut in row_major(fine.shape) if not any(a < cut < b for a, b in spans)]
    shape = _shape_between([*cuts, math.prod(fine.shape)])
    if shape and _place(tensor, shape) is not None:
        return regrouped(fine, shape)
    return merge_leading(contents, contents.ndim)


def _keeping_rows(x: Array, axis: int, parts: Shape) -> Array:
    return (unmerged if x.shape[axis] >= MANY_ROWS else split_view)(x, axis, parts)


class Memory:
    """The contents, in memory order, of each storage that depends on the chain."""

    def __init__(self) -> None:
        self._contents: dict[StorageWeakRef, tuple[Array, torch.dtype]] = {}

    def __contains__(self, tensor: object) -> bool:
        if not isinstance(tensor, Tensor):
            return False
        if tensor.layout == torch.strided:
            return StorageWeakRef(tensor.untyped_storage()) in self._contents
        return tensor.is_sparse and tensor._values() in self

    def read(self, tensor: Tensor) -> Array:
        if tensor.numel() == 0:
            return literal(0, graph_dtype(tensor.dtype)).expand(tuple(tensor.shape))
        if tensor not in self:
            return _constant(tensor)
        contents, place = self._locate(tensor)
        return -contents.view(place) if tensor.is_neg() else contents.view(place)

    def write(self, tensor: Tensor, value: Array) -> None:
        if tensor.numel() == 0:
            return
        shape, dtype = tuple(tensor.shape), graph_dtype(tensor.dtype)
        if not _is_supported(tensor):
            unknown = Unknown(f"a {tensor.dtype} tensor", is_continuous=True)
            value = opaque(unknown, shape, dtype, [value])
        value = value.to(dtype).expand(shape)
        if tensor.numel() == _storage_length(tensor):
            contents = value.arrange(sorted(range(len(shape)), key=tensor.stride, reverse=True))
        else:
            before, place = self._locate(tensor)
            is_written = np.zeros(math.prod(before.shape), bool)
            np.lib.stride_tricks.as_strided(
                is_written[tensor.storage_offset() :], shape, tensor.stride()
            )[...] = True
            written = embed(before.shape, [(place, value)], dtype)
            contents = where(data(is_written.reshape(before.shape), "bool"), written, before)
        key = StorageWeakRef(tensor.untyped_storage())
        self._contents[key] = contents.to(dtype).squeeze(), tensor.dtype

    def reshaped(self, view: Tensor) -> None:
        """Take note of a new shape, which may show that an axis holds rows and something else."""
        if view not in self or view.numel() != _storage_length(view):
            return
        key = StorageWeakRef(view.untyped_storage())
        contents, dtype = self._contents[key]
        if dtype == view.dtype:
            refined = _refined(view, contents, _keeping_rows)
            if refined.node is not contents.node:
                self._contents[key] = refined, dtype

    def _locate(self, tensor: Tensor) -> tuple[Array, Indexing]:
        """The whole storage, in a shape of which the tensor is an affine view, and that view."""
        length = _storage_length(tensor)
        if tensor in self:
            contents, dtype = self._contents[StorageWeakRef(tensor.untyped_storage())]
            if dtype != tensor.dtype:
                is_pairs = dtype.is_complex or tensor.is_complex()  # and not the bits of a number
                unknown = Unknown("a view as another dtype", is_continuous=is_pairs)
                contents = opaque(unknown, (length,), graph_dtype(tensor.dtype), [contents])
        else:
            base = tensor._base
            is_dense = base is not None and base.is_contiguous() and base.numel() == length
            contents = _constant(base if is_dense else tensor.as_strided((length,), (1,), 0))  # type: ignore[arg-type]
            contents = contents.squeeze()
        place = _place(tensor, contents.shape)
        if place is None:
            contents = _merged_for(tensor, contents)
            place = _place(tensor, contents.shape)
        assert place is not None
        return contents, place
