"""Operations on sparse matrices, written in torch on their lists of entries."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...errors import NotTraceable

# These only hand over the entries, or say something of where they are.
PASSES_ENTRIES = {"_values", "values", "_indices", "indices", "_nnz", "is_coalesced", "_coalesced"}
PASSES_ENTRIES |= {"sparse_dim", "dense_dim", "detach", "_sparse_coo_tensor_with_dims_and_tensors"}


def is_sparse(x: Any) -> bool:
    return isinstance(x, Tensor) and x.layout != torch.strided


def _entries(x: Tensor) -> tuple[Tensor, Tensor]:
    x = x if x.layout == torch.sparse_coo else x.to_sparse_coo()
    if x.dense_dim():
        raise NotTraceable("a sparse tensor with dense axes meets a latent value")
    return x._indices(), x._values()


def _sparse(places: Tensor, values: Tensor, shape: Sequence[int]) -> Tensor:
    return torch.sparse_coo_tensor(places, values.contiguous(), [*shape], check_invariants=False)


def _dense(x: Tensor, dtype: Any = None, masked_grad: Any = None) -> Tensor:
    if not is_sparse(x):
        return x
    places, values = _entries(x)
    return values.new_zeros(x.shape).index_put(tuple(places), values, accumulate=True)


def _product(a: Tensor, b: Tensor) -> Tensor:
    if not is_sparse(a):
        return _product(_transposed(b), a.t()).t().contiguous()
    if is_sparse(b):
        raise NotTraceable("a product of two sparse matrices depends on a latent value")
    (rows, columns), values = _entries(a)
    terms = values.reshape(-1, *[1] * (b.ndim - 1)) * b.index_select(0, columns)
    return terms.new_zeros(len(a), *b.shape[1:]).index_add(0, rows, terms)


def _plus_product(bias: Tensor, a: Tensor, b: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    product = _product(a, b) * alpha
    return product + _dense(bias) * beta if beta else product


def _transposed(x: Tensor, first: int = 0, second: int = 1) -> Tensor:
    (places, values), axes = _entries(x), list(range(x.ndim))
    axes[first], axes[second] = axes[second], axes[first]
    return _sparse(places[axes], values, [x.shape[k] for k in axes])


def _scaled(operation: Callable[[Tensor, Any], Tensor], x: Tensor, factor: Any) -> Tensor:
    places, values = _entries(x)
    if isinstance(factor, Tensor) and factor.ndim:
        factor = _dense(factor).expand(x.shape)[tuple(places)]
    return _sparse(places, operation(values, _dense(factor)), x.shape)


def _sum(a: Tensor, b: Tensor, *, alpha: Any = 1) -> Tensor:
    if not (is_sparse(a) and is_sparse(b)):
        return _dense(a) + _dense(b) * alpha
    (first, x), (second, y) = _entries(a), _entries(b)
    return _sparse(torch.cat([first, second], 1), torch.cat([x, y * alpha]), a.shape)


def _coalesced(x: Tensor) -> Tensor:
    places, values = _entries(x)
    places, groups = places.unique(dim=1, return_inverse=True)
    sums = values.new_zeros(places.shape[1]).index_add(0, groups, values)
    return _sparse(places, sums, x.shape)._coalesced_(True)


SPARSE: dict[str, Callable[..., Tensor]] = {
    "mm": _product,
    "mv": _product,
    **dict.fromkeys(("addmm", "addmv", "_sparse_addmm"), _plus_product),
    "t": _transposed,
    "transpose": _transposed,
    "mul": lambda a, b: _scaled(torch.mul, *((a, b) if is_sparse(a) else (b, a))),
    "div": partial(_scaled, torch.div),
    "neg": lambda x: _scaled(torch.mul, x, -1),
    "add": _sum,
    "sub": lambda a, b, alpha=1: _sum(a, b, alpha=-alpha),
    "_coalesce": _coalesced,
    "_to_dense": _dense,
}
