"""Convolution and pooling, written in torch as reductions over sliding windows."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...errors import NotLowerable
from .declaration import Operation

Sizes = Sequence[int]


def _each(sizes: Sizes, rank: int) -> list[int]:
    return list(sizes) * (rank // len(sizes))


def _windows(
    x: Tensor, widths: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes, fill: float = 0
) -> Tensor:
    """The last axes become the windows' places, and new ones after them the places inside."""
    rank, first = len(widths), x.ndim - len(widths)
    stride, padding, dilation = (_each(s, rank) for s in (stride or widths, padding, dilation))
    x = pad(x, [n for n in reversed(padding) for _ in range(2)], value=fill)
    for k, width in enumerate(widths):
        x = x.unfold(first + k, (width - 1) * dilation[k] + 1, stride[k])[..., :: dilation[k]]
    return x


def _convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: int,
) -> Tensor:
    rank, weight = weight.ndim - 2, weight.unflatten(0, (groups, -1))
    if transposed:  # the plain convolution of the input, spread out, with the kernel turned round
        sizes = (_each(s, rank) for s in (stride, padding, dilation, output_padding))
        for k, (step, cut, gap, extra) in enumerate(zip(*sizes, strict=True)):
            spread = pad(x.movedim(k + 2, -1)[..., None], (0, step - 1)).flatten(-2)
            margin = (weight.shape[k + 3] - 1) * gap - cut
            x = pad(spread, (margin, margin + extra - step + 1)).movedim(-1, k + 2)
        weight, stride, padding = weight.transpose(1, 2).flip(list(range(-rank, 0))), [1], [0]
    x = _windows(x, weight.shape[3:], stride, padding, dilation).movedim(1, rank + 1)
    terms = x.unflatten(rank + 1, (groups, 1, -1)) * weight
    y = terms.sum(list(range(-rank - 1, 0))).flatten(-2)
    return (y if bias is None else y + bias).movedim(-1, 1).contiguous()


def _average(
    x: Tensor,
    widths: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    if ceil_mode:
        raise NotLowerable("ceil_mode")

    def sums(y: Tensor) -> Tensor:
        return _windows(y, _each(widths, 2), stride, padding, [1]).sum((-2, -1))

    count = math.prod(_each(widths, 2)) if count_include_pad else sums(x.new_ones(x.shape[-2:]))
    return sums(x) / (divisor_override or count)


def _largest(
    x: Tensor,
    widths: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    dilation: Sizes = (1,),
    ceil_mode: bool = False,
) -> tuple[Tensor, Tensor]:
    if ceil_mode:
        raise NotLowerable("ceil_mode")
    shape = _each(widths, 2), stride, padding, dilation
    values, best = _windows(x, *shape, -math.inf).flatten(-2).max(-1)
    places = _windows(torch.arange(x.shape[-2:].numel()).view(x.shape[-2:]), *shape).flatten(-2)
    return values, places.expand(*best.shape, -1).gather(-1, best[..., None])[..., 0]


def _separable(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """A linear resampling of the last two axes. Its matrix for each is what it makes of an eye."""

    def rule(x: Tensor, size: Sizes, *options: Any) -> Tensor:
        if any(isinstance(option, float) for option in options):
            raise NotLowerable("a scale factor")
        rows, columns = (
            function(torch.eye(old, dtype=x.dtype)[None, None], [old, new], *options)[0, 0]
            for old, new in zip(x.shape[-2:], size, strict=True)
        )
        return rows.T @ x @ columns

    return rule


_IN_TORCH: dict[str, Callable[..., Any]] = {
    "convolution": _convolution,
    "avg_pool2d": _average,
    "max_pool2d_with_indices": _largest,
    **{
        name: _separable(getattr(torch.ops.aten, name))
        for name in ("_adaptive_avg_pool2d", "upsample_bilinear2d", "upsample_bicubic2d")
    },
}
WINDOWS = {name: Operation(in_torch=function) for name, function in _IN_TORCH.items()}
