"""ATen operations that are written in torch, in terms of others. Each returns new tensors."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...errors import NotLowerable
from .declaration import Operation


def _gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    if approximate == "tanh":
        return 0.5 * x * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)).tanh())
    return 0.5 * x * (1 + (x * math.sqrt(0.5)).erf())


def _elu(x: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Tensor:
    return scale * torch.where(x > 0, x, alpha * (x.clamp(max=0) * input_scale).expm1())


def _layer_norm(
    x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    variance, mean = _variance_and_mean(x, list(range(-len(shape), 0)), correction=0, keepdim=True)
    precision = (variance + eps).rsqrt()
    y = (x - mean) * precision
    y = y if weight is None else y * weight
    return y if bias is None else y + bias, mean, precision


def _variance_and_mean(
    x: Tensor, dim: Any = None, *, correction: float | None = None, keepdim: bool = False
) -> tuple[Tensor, Tensor]:
    return x.var(dim, correction=correction, keepdim=keepdim), x.mean(dim, keepdim)


def _cross_entropy_with_logits(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    pos_weight: Tensor | None = None,
    reduction: int = 1,
) -> Tensor:
    surprise = -torch.ops.aten.log_sigmoid_forward(x)[0]
    if pos_weight is not None:
        surprise = surprise * (1 + (pos_weight - 1) * target)
    loss = (1 - target) * x + surprise
    loss = loss if weight is None else loss * weight
    return loss if reduction == 0 else loss.mean() if reduction == 1 else loss.sum()


def _repeat(x: Tensor, repeats: Sequence[int]) -> Tensor:
    shape = (1,) * (len(repeats) - x.ndim) + tuple(x.shape)
    tiled = x.reshape([k for n in shape for k in (1, n)])
    tiled = tiled.expand([k for pair in zip(repeats, shape, strict=True) for k in pair])
    return tiled.reshape([a * b for a, b in zip(repeats, shape, strict=True)]).clone()


def _diag_embed(x: Tensor, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    order = torch.arange(x.shape[-1] + abs(offset))
    by_row = pad(x, (max(-offset, 0), max(offset, 0))) if offset else x
    matrix = torch.where(order[:, None] + offset == order, by_row[..., None], x.new_zeros(()))
    return matrix.movedim((-2, -1), (dim1, dim2)).contiguous()


def _top(
    x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> tuple[Tensor, Tensor]:
    if not sorted:
        raise NotLowerable("an unspecified order")
    values, places = x.sort(dim, largest)
    return values.narrow(dim, 0, k).clone(), places.narrow(dim, 0, k).clone()


def _median(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    values, places = x.reshape(-1).sort() if dim is None else x.sort(dim)
    middle = (values.shape[dim or 0] - 1) // 2
    value, place = (y.narrow(dim or 0, middle, 1) for y in (values, places))
    value = torch.where(values.isnan().any(dim or 0, keepdim=True), torch.nan, value)
    if dim is None:
        return value.squeeze(0)
    return (value, place.clone()) if keepdim else (value.squeeze(dim), place.squeeze(dim).clone())


def _distances(a: Tensor, b: Tensor, p: float = 2, compute_mode: int | None = None) -> Tensor:
    return torch.linalg.vector_norm(a[..., None, :] - b[..., None, :, :], p, -1)


def _convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Tensor:
    if transposed or groups != 1:
        raise NotLowerable("groups, or a transposed kernel")
    rank = weight.ndim - 2
    stride, padding, dilation = (list(s) * (rank // len(s)) for s in (stride, padding, dilation))
    x = pad(x, [n for n in reversed(padding) for _ in range(2)])
    for k, width in enumerate(weight.shape[2:]):
        x = x.unfold(k + 2, (width - 1) * dilation[k] + 1, stride[k])[..., :: dilation[k]]
    terms = x.movedim(1, rank + 1).unsqueeze(rank + 1) * weight
    y = terms.sum(list(range(-rank - 1, 0)))
    return (y if bias is None else y + bias).movedim(-1, 1).contiguous()


_IN_TORCH: dict[str, Callable[..., Any]] = {
    "gelu": _gelu,
    "elu": _elu,
    "celu": lambda x, alpha=1.0: _elu(x, alpha, 1, 1 / alpha),
    "leaky_relu": lambda x, negative_slope=0.01: torch.where(x > 0, x, x * negative_slope),
    "hardtanh": lambda x, min_val=-1, max_val=1: x.clamp(min_val, max_val),
    "native_layer_norm": _layer_norm,
    "var_mean": _variance_and_mean,
    "binary_cross_entropy_with_logits": _cross_entropy_with_logits,
    "repeat": _repeat,
    "diag_embed": _diag_embed,
    "take": lambda x, index: x.reshape(-1)[index.reshape(-1)].view(index.shape),
    "embedding": lambda x, index: x.index_select(0, index.reshape(-1)).view(*index.shape, -1),
    "median": _median,
    "topk": _top,
    "_cdist_forward": _distances,
    "_euclidean_dist": _distances,
    "convolution": _convolution,
}
REWRITES = {name: Operation(in_torch=function) for name, function in _IN_TORCH.items()}
