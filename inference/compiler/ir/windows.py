"""Reductions over sliding windows, of which convolution and pooling are made.

Along each axis, a window ties three places together: one in the image, one in the filter and one
in the output. A `window` node fixes one of the three and reduces over the ties that remain, so a
convolution, its transpose and its filter's gradient are one operation. Padding is never stored or
visited: it is only a tie that is left out.

The node's operands have the axes of a `dot`, the kept ones first, and then their own places.
"""

import math
from collections.abc import Iterator, Sequence
from enum import IntEnum
from typing import Literal, NamedTuple

import numpy as np

from .graph import Array, DType, Node, copied, data, make, spread, whole
from .indexing import Shape


class Role(IntEnum):
    IMAGE = 0
    FILTER = 1
    OUTPUT = 2


class Slide(NamedTuple):
    """The windows along one axis. Without a stride, they share the image out between them."""

    image: int
    filter: int
    output: int
    stride: int = 0
    padding: int = 0
    dilation: int = 1

    def ties(self) -> np.ndarray:
        """A row for each tie, with a column for each role, in the order of the output."""
        output, tap = np.indices((self.output, self.filter)).reshape(2, -1)
        if self.stride:
            start, stop = output * self.stride - self.padding, np.array(self.image)
        else:
            start = output * self.image // self.output
            stop = -(-(output + 1) * self.image // self.output)
        image = start + tap * self.dilation
        return np.stack([image, tap, output], 1)[(image >= 0) & (image < stop)]


# "first" is the least position that holds the maximum, and "chosen" sums what was sent to one.
Kind = Literal["product", "sum", "max", "first", "chosen"]


class Window(NamedTuple):
    kind: Kind
    slides: tuple[Slide, ...]
    roles: tuple[Role, ...]  # of the operands
    result: Role

    def places(self, role: Role) -> Shape:
        return tuple(slide[role] for slide in self.slides)

    def terms(self) -> int:
        """The ties of all the axes together, if none were left out."""
        return math.prod(slide.filter * slide.output for slide in self.slides)


def over_windows(window: Window, operands: Sequence[Array], summed: Sequence[int] = ()) -> Array:
    """The operands' leading axes broadcast. Those that are `summed` are kept with length one."""
    lead = operands[0].ndim - len(window.slides)
    sizes = [max(x.shape[k] for x in operands) for k in range(lead)]
    kept = [k for k in range(lead) if sizes[k] > 1 and k not in summed]
    reduced = [k for k in summed if sizes[k] > 1]
    own = range(lead, operands[0].ndim)
    args = [x.expand((*sizes, *x.shape[lead:])).arrange([*kept, *reduced, *own]) for x in operands]
    if window.roles[0] == Role.FILTER and window.result == Role.IMAGE and not args[0].is_shared:
        args[0] = copied(args[0])  # transposed, so that a tile of it lies together in the cache
    places = window.places(window.result)
    along = tuple(range(len(kept), len(kept) + len(reduced)))
    shape = (*(sizes[k] for k in kept), *places)
    result = make("window", args, shape, args[0].dtype, along, window)
    full = (*(n if k in kept else 1 for k, n in enumerate(sizes)), *places)
    return spread(result, [*kept, *own], full)


def leading_shape(node: Node) -> Shape:
    return node.args[0].shape[: -len(node.term.slides)]


def result_shape(node: Node) -> Shape:
    """The node's shape, with all its places, even if one has length one."""
    leading = leading_shape(node)
    return (*leading[: len(leading) - len(node.detail)], *node.term.places(node.term.result))


def _positions(like: Array, window: Window, dtype: DType) -> Array:
    """Where each place of the image lies, once its axes are flattened."""
    places = window.places(Role.IMAGE)
    order = data(np.arange(math.prod(places)).reshape(places), dtype)
    return order.expand((*[1] * (like.ndim - len(places)), *places))


def first_largest(x: Array, top: Array, slides: tuple[Slide, ...]) -> Array:
    """The position in the image of each window's maximum, `top`. Of equals it takes the first."""
    window = Window("first", slides, (Role.IMAGE, Role.OUTPUT, Role.IMAGE), Role.OUTPUT)
    return over_windows(window, [x, top, _positions(x, window, x.dtype)])


def window_flows(node: Node, args: Sequence[Array], g: Array) -> Iterator[tuple[Array, Array]]:
    """Each operand, and the cotangent that reaches it. `args` stand for the operands' values."""
    window: Window = node.term
    lead, view = len(leading_shape(node)), whole(node, result_shape(node))
    kept = lead - len(node.detail)
    g = g.view(view.indexing).arrange(
        [*range(kept), *[None] * len(node.detail), *range(kept, view.ndim)]
    )
    if window.kind == "max":
        back = Window("chosen", window.slides, (Role.OUTPUT, Role.OUTPUT, Role.IMAGE), Role.IMAGE)
        first = first_largest(args[0], view, window.slides)
        yield node.args[0], over_windows(back, [g, first, _positions(g, back, g.dtype)])
    elif window.kind != "first":
        for k, x in enumerate(node.args):
            others = [j for j in range(len(args)) if j != k]
            roles = (*(window.roles[j] for j in others), window.result)
            back = window._replace(roles=roles, result=window.roles[k])
            summed = [axis for axis in range(lead) if not x.varies_along(axis)]
            operands = [*(args[j] for j in others), g.expand((*x.shape[:lead], *g.shape[lead:]))]
            flow = over_windows(back, operands, summed)
            yield x.arrange(range(x.ndim), flow.shape), flow
