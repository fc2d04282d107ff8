"""ATen's convolutions, pooling and padding, in terms of the graph's windows."""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce

import numpy as np
import torch
from torch import Tensor

from ...errors import NotLowerable
from ..ir.graph import Array, data
from ..ir.indexing import Indexing, identity, window
from ..ir.reshaping import merged, split_view
from ..ir.structure import concatenate, embed, total
from ..ir.windows import Role, Slide, Window, first_largest, over_windows
from .declaration import Operation, on_graph

Sizes = Sequence[int]

_FEW_SIGNALS = 4  # rows × channels; fewer cannot fill a tile of registers


def _each(sizes: Sizes, rank: int) -> list[int]:
    return list(sizes) * (rank // len(sizes))


def _slide(
    image: int, width: int, stride: int, padding: int, dilation: int, ceil_mode: bool = False
) -> Slide:
    room = image + 2 * padding - (width - 1) * dilation - 1
    output = room // stride + 1
    if ceil_mode and room % stride and output * stride < image + padding:
        output += 1
    if ceil_mode and (output - 1) * stride >= image + padding:
        output -= 1
    return Slide(image, width, output, stride, padding, dilation)


def _convolution(
    x: Array,
    weight: Array,
    bias: Array | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: int,
) -> Array:
    rank = weight.ndim - 2
    options = (_each(sizes, rank) for sizes in (stride, padding, dilation, output_padding))
    slides = []
    for size, width, step, cut, gap, extra in zip(
        x.shape[2:], weight.shape[2:], *options, strict=True
    ):
        image = (size - 1) * step - 2 * cut + (width - 1) * gap + extra + 1
        turned = Slide(image, width, size, step, cut, gap)
        slides.append(turned if transposed else _slide(size, width, step, cut, gap))
    # The axes are rows, groups, channels out, channels in, and then the places.
    x = split_view(x, 1, (groups, 1, x.shape[1] // groups))
    weight = split_view(weight, 0, (1, groups, weight.shape[0] // groups))
    if transposed:
        sliding = Window("product", tuple(slides), (Role.FILTER, Role.OUTPUT), Role.IMAGE)
        y = over_windows(sliding, [weight.move(2, 3), x], [3])
    elif x.shape[0] * groups * weight.shape[2] < _FEW_SIGNALS:
        y = _along_signal(x, weight, slides)
    else:
        sliding = Window("product", tuple(slides), (Role.FILTER, Role.IMAGE), Role.OUTPUT)
        y = over_windows(sliding, [weight, x], [3])
    y = merged(y.select(3, 0), 1, 2)
    return y if bias is None else y + bias.arrange([0, *[None] * rank])


def _along_signal(x: Array, weight: Array, slides: Sequence[Slide]) -> Array:
    """The convolution as a plain product with a padded copy, so that a tile runs along it."""
    lead, rank = x.ndim - len(slides), len(slides)
    shape = (*x.shape[:lead], *(slide.image + 2 * slide.padding for slide in slides))
    if shape != x.shape:
        inside = identity(x.shape)._replace(offset=(*[0] * lead, *(s.padding for s in slides)))
        x = embed(shape, [(inside, x)], x.dtype)
    steps = [*identity(shape).steps[:lead]]
    for role, gap in ((Role.OUTPUT, "stride"), (Role.FILTER, "dilation")):
        for k, slide in enumerate(slides, lead):
            steps.append(window(shape, k, 0, slide[role], getattr(slide, gap)).steps[k])
    sizes = (*shape[:lead], *(s.output for s in slides), *(s.filter for s in slides))
    windows = x.view(Indexing(sizes, tuple(steps), (0,) * x.ndim))
    terms = windows * weight.arrange([*range(lead), *[None] * rank, *range(lead, weight.ndim)])
    return total(terms, [lead - 1, *range(x.ndim, terms.ndim)]).arrange(range(x.ndim))


def _slides(
    x: Array, rank: int, widths: Sizes, stride: Sizes, *options: Sizes, ceil_mode: bool
) -> tuple[Slide, ...]:
    sizes = (_each(sizes, rank) for sizes in (widths, stride or widths, *options))
    return tuple(map(partial(_slide, ceil_mode=ceil_mode), x.shape[-rank:], *sizes))


def _adaptive_slides(x: Array, sizes: Sizes) -> tuple[Slide, ...]:
    pairs = zip(x.shape[-len(sizes) :], sizes, strict=True)
    return tuple(Slide(image, math.ceil(image / output) + 1, output) for image, output in pairs)


def _mean(x: Array, slides: tuple[Slide, ...], counted: Sequence[Slide], divisor: int = 0) -> Array:
    """The sums of the windows, over the sizes of the `counted` ones unless there is a divisor."""
    sums = over_windows(Window("sum", slides, (Role.IMAGE,), Role.OUTPUT), [x])
    counts = (np.bincount(s.ties()[:, Role.OUTPUT], minlength=s.output) for s in counted)
    return sums / (divisor or data(np.maximum(reduce(np.multiply.outer, counts), 1), x.dtype))


def _average(
    rank: int,
    x: Array,
    widths: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Array:
    slides = _slides(x, rank, widths, stride, padding, [1], ceil_mode=ceil_mode)
    padded = [s._replace(image=s.image + 2 * s.padding, padding=0) for s in slides]
    return _mean(x, slides, padded if count_include_pad else slides, divisor_override or 0)


def _adaptive_average(x: Array, sizes: Sizes) -> Array:
    slides = _adaptive_slides(x, sizes)
    return _mean(x, slides, slides)


def _largest_and_where(x: Array, slides: tuple[Slide, ...]) -> tuple[Array, Array]:
    top = over_windows(Window("max", slides, (Role.IMAGE,), Role.OUTPUT), [x])
    return top, first_largest(x, top, slides)


def _largest(
    rank: int,
    x: Array,
    widths: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    dilation: Sizes = (1,),
    ceil_mode: bool = False,
) -> tuple[Array, Array]:
    slides = _slides(x, rank, widths, stride, padding, dilation, ceil_mode=ceil_mode)
    return _largest_and_where(x, slides)


def _adaptive_largest(x: Array, sizes: Sizes) -> tuple[Array, Array]:
    return _largest_and_where(x, _adaptive_slides(x, sizes))


def _padded(start: Callable[[Array, int, int], Array], x: Array, pad: Sizes) -> Array:
    """`start(x, axis, n)` gives the n places before an axis. Those after it mirror that rule."""
    if min(pad) < 0:
        raise NotLowerable("negative padding")
    for k, (before, after) in enumerate(zip(pad[::2], pad[1::2], strict=True)):
        axis = x.ndim - 1 - k
        left = [start(x, axis, before)] if before else []
        right = [start(x.flip(axis), axis, after).flip(axis)] if after else []
        x = concatenate([*left, x, *right], axis) if before or after else x
    return x


reflected = partial(_padded, lambda x, axis, n: x.narrow(axis, n, n, -1))
replicated = partial(_padded, lambda x, axis, n: x.narrow(axis, 0, n, 0))
wrapped = partial(_padded, lambda x, axis, n: x.narrow(axis, x.shape[axis] - n, n))


def _separable(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """A linear resampling of the last two axes. Its matrix for each is what it makes of an eye."""

    def rule(x: Tensor, size: Sizes, align_corners: bool, *scales: float | None) -> Tensor:
        def matrix(old: int, new: int, scale: float | None) -> Tensor:
            eye = torch.eye(old, dtype=x.dtype)[None, None]
            return function(eye, [old, new], align_corners, None, scale)[0, 0]

        rows, columns = map(matrix, x.shape[-2:], size, [*scales, None, None])
        return rows.T @ x @ columns

    return rule


WINDOWS = {
    **on_graph(
        {
            "convolution": _convolution,
            **{f"avg_pool{rank}d": partial(_average, rank) for rank in (2, 3)},
            **{f"_adaptive_avg_pool{rank}d": _adaptive_average for rank in (2, 3)},
            **{f"reflection_pad{rank}d": reflected for rank in (1, 2, 3)},
            **{f"replication_pad{rank}d": replicated for rank in (1, 2, 3)},
            "_pad_circular": wrapped,
        }
    ),
    **on_graph(
        {
            **{f"max_pool{rank}d_with_indices": partial(_largest, rank) for rank in (2, 3)},
            **{f"adaptive_max_pool{rank}d": _adaptive_largest for rank in (2, 3)},
        },
        may_round=True,
    ),
    **{
        name: Operation(in_torch=_separable(getattr(torch.ops.aten, name)))
        for name in ("upsample_bilinear2d", "upsample_bicubic2d")
    },
}
