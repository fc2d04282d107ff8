"""Graph operations that combine or move elements: reductions, indexing, loops and calls."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add, mul
from typing import NamedTuple

import numpy as np

from .graph import (
    Array,
    DType,
    Node,
    apply,
    broadcast,
    data,
    faster,
    literal,
    make,
    ordered,
    placeholder,
    spread,
    squeezed,
    where,
    whole,
)
from .indexing import Indexing, Shape, row_major, window
from .terms import PRODUCT, Term, as_term, factors

REDUCTIONS = frozenset({"sum", "max", "scatter"})
MANY_ROWS = 64  # an axis this long may be rows of data: its length stays out of the code
_FEW_CHOICES = 8  # among more, each lane reads or writes at its own address
_LARGEST_ONE_HOT = 2**20  # elements; a larger one is compared in the kernel, not stored


def _split_axes(x: Array, axes: Iterable[int]) -> tuple[list[int], list[int], Shape]:
    """The kept and the reduced axes along which x varies, and the shape of the result."""
    axes = set(axes)
    varying = [k for k in range(x.ndim) if x.varies_along(k)]
    shape = tuple(1 if k in axes else n for k, n in enumerate(x.shape))
    return [k for k in varying if k not in axes], [k for k in varying if k in axes], shape


def _reduce(op: str, x: Array, axes: Iterable[int]) -> Array:
    kept, reduced, shape = _split_axes(x, axes)
    if not reduced:
        return spread(x.arrange(kept), kept, shape)
    varying = sorted(kept + reduced)
    x, along = x.arrange(varying), tuple(varying.index(k) for k in reduced)
    if x.is_constant:
        result = data(np.asarray(getattr(np, op)(x.numpy(), along)), x.dtype)
    else:
        result = make(op, [x], tuple(shape[k] for k in kept), x.dtype, along)
    return spread(result, kept, shape)


def largest(x: Array, axes: Iterable[int]) -> Array:
    """The maximum over axes, which are kept with length one."""
    return _reduce("max", x.to("float64") if x.dtype == "bool" else x, axes)


def total(x: Array, axes: Iterable[int]) -> Array:
    """The sum over axes, which are kept with length one. A sum of products may become a `dot`."""
    axes = tuple(axes)
    x = x.to("float64") if x.dtype == "bool" else x
    kept, reduced, shape = _split_axes(x, axes)
    repeats = math.prod(x.shape[k] for k in axes if k not in reduced)
    if repeats == 0:
        return literal(0, x.dtype).expand(shape)
    if repeats > 1:
        once = x.arrange(None if k in axes and k not in reduced else k for k in range(x.ndim))
        count = data(np.array(repeats), x.dtype) if repeats >= MANY_ROWS else repeats
        return total(once, axes) * count
    if x.node.op == "embed" and len(x.node.args) == 1 and not kept and x.squeeze().is_whole:
        piece = x.node.args[0]  # the sum of a reshape needs no copy
        return total(piece, range(piece.ndim)).squeeze().expand(shape)
    if reduced and x.node.op == "neg":
        return -total(x.operands()[0], axes)
    result = _total_of_terms(x, axes)
    return faster(result, _reduce, "sum", x, axes) if reduced and _is_rewritten(x) else result


def _is_rewritten(x: Array, depth: int = 3) -> bool:
    if x.node.as_written is not None:
        return True
    is_product = depth > 0 and x.node.op == "mul"
    return is_product and any(_is_rewritten(arg, depth - 1) for arg in x.node.args)


def _total_of_terms(x: Array, axes: Sequence[int]) -> Array:
    """Takes common factors out of the sum, and leaves its terms unstored where that pays."""
    kept, reduced, shape = _split_axes(x, axes)
    written_out = as_term(x) if reduced and kept else None
    if reduced and x.node.op == "mul":
        parts = list(factors(x, x)) if written_out else x.operands()
        inner = [part for part in parts if any(part.varies_along(k) for k in reduced)]
        if outer := [part for part in parts if part not in inner]:
            scale = spread(reduce(mul, outer).arrange(kept), kept, shape)
            return scale * total(reduce(mul, inner), axes)
        if not written_out and not all(part.varies_along(k) for part in parts for k in kept):
            written_out = PRODUCT, parts
    if written_out:
        return spread(_dot(*written_out, kept, reduced), kept, shape)
    return _reduce("sum", x, axes)


def _dot(term: Term, operands: Sequence[Array], kept: list[int], reduced: list[int]) -> Array:
    args = [operand.arrange(kept + reduced) for operand in operands]
    along = tuple(range(len(kept), len(kept) + len(reduced)))
    return make("dot", args, args[0].shape[: len(kept)], args[0].dtype, along, term)


def everywhere(conditions: Iterable[Array]) -> Array:
    """Whether every element of every condition holds."""
    failures = (total(~x, range(x.ndim)).squeeze() for x in conditions)
    return apply("eq", reduce(add, failures, literal(0, "float64")), 0)


def matmul(a: Array, b: Array) -> Array:
    return total(a.unsqueeze(-1) * b.unsqueeze(-3), [max(a.ndim, b.ndim) - 1]).select(-2, 0)


def lower_product(a: Array, b: Array, *, transposes: bool = False) -> Array:
    """ab or aᵀb, for lower triangular matrices, whose zeros it may pass over."""
    result = matmul(a.T if transposes else a, b)
    node = result.node
    if node.op == "dot" and result.shape[-2:] == node.shape[-2:] and result.squeeze().is_whole:
        row, column = len(node.shape) - 2, len(node.shape) - 1
        node.band = ((row, column), ()) if transposes else ((column,), (row,))
    return result


def embed(shape: Shape, pieces: Iterable[tuple[Indexing, Array]], dtype: DType) -> Array:
    """Zeros, with each piece added at the elements that its indexing names."""
    if dtype == "bool":
        return embed(shape, pieces, "float64").to("bool")
    inside = placeholder(shape, dtype)
    kept = [(at, piece) for at, piece in pieces if 0 not in at.shape]
    places = tuple(inside.view(at).squeeze().indexing for at, _ in kept)
    values = [piece.to(dtype).expand(at.shape).squeeze() for at, piece in kept]
    return make("embed", values, shape, dtype, places)


def concatenate(parts: Sequence[Array], axis: int) -> Array:
    lengths = [part.shape[axis] for part in parts]
    shape = (*parts[0].shape[:axis], sum(lengths), *parts[0].shape[axis + 1 :])
    starts = np.cumsum([0, *lengths[:-1]]).tolist()
    places = [window(shape, axis, start, n) for start, n in zip(starts, lengths, strict=True)]
    return embed(shape, zip(places, parts, strict=True), parts[0].dtype)


def merge_leading(x: Array, count: int) -> Array:
    """Reshape, so that the first `count` axes become one."""
    if count == 1:
        return x
    shape = (math.prod(x.shape[:count]), *x.shape[count:])
    return embed(shape, [(split_leading(shape, x.shape[:count]), x)], x.dtype)


def split_leading(shape: Shape, parts: Shape) -> Indexing:
    """The view that reshapes the first axis into `parts`."""
    rest = window(shape, 0, 0, shape[0])
    still = (0,) * (len(shape) - 1)
    steps = [(s if n > 1 else 0, *still) for s, n in zip(row_major(parts), parts, strict=True)]
    return Indexing((*parts, *shape[1:]), (*steps, *rest.steps[1:]), rest.offset)


def positions(length: int, trailing: int = 0) -> Array:
    """0, 1, 2, … along an axis that has `trailing` axes after it."""
    return data(np.arange(length).reshape(length, *[1] * trailing), "float64")


def _one_hot(index: Array, length: int) -> Array:
    if not index.is_constant or math.prod(index.node.shape) * length > _LARGEST_ONE_HOT:
        return apply("eq", positions(length, index.ndim), index)
    axes = [k for k in range(index.ndim) if index.varies_along(k)]
    hot = data(index.arrange(axes).numpy()[..., None] == np.arange(length), "bool")
    return spread(hot, [*axes, index.ndim], (*index.shape, length)).move(-1, 0)


def take(source: Array, index: Array) -> Array:
    """result[i] = source[index[i], i]."""
    length = source.shape[0]
    if source.dtype == "bool":
        return take(source.to("float64"), index).to("bool")
    if not source.varies_along(0):
        return source.select(0, 0)
    is_table = any(index.varies_along(k) > source.varies_along(k + 1) for k in range(index.ndim))
    if not (is_table if index.is_shared else length > _FEW_CHOICES):
        chosen = where(_one_hot(index, length).move(0, -1), source.move(0, -1), 0)
        return total(chosen, [index.ndim]).select(-1, 0)
    axes = [k for k, n in enumerate(index.shape) if n > 1]
    args = [index.arrange(axes), source.arrange([0, *(k + 1 for k in axes)])]
    return make("take", args, index.shape, source.dtype)


def scatter(values: Array, index: Array, length: int, axes: Sequence[int]) -> Array:
    """result[index[i], i] += values[i], summed over `axes` of i, which are kept with length one."""
    values, index = broadcast(values, index)
    if length <= (1 if index.is_shared else _FEW_CHOICES):
        return total(where(_one_hot(index, length), values, 0), [k + 1 for k in axes])
    long = [k for k, n in enumerate(values.shape) if n > 1]
    shape = (length, *(1 if k in axes else n for k, n in enumerate(values.shape)))
    along = tuple(long.index(k) for k in axes if k in long)
    return make("scatter", [index.squeeze(), values.squeeze()], shape, values.dtype, along)


def cholesky(a: Array) -> Array:
    """The lower factor, from the lower triangle. It holds NaN where the factorisation fails."""
    if a.shape[-1] == 1:
        return where(a > 0, apply("sqrt", a), math.nan)
    return make("cholesky", [a.squeeze()], a.shape, a.dtype)


def invert_lower(a: Array) -> Array:
    """The inverse of the lower triangle."""
    if a.shape[-1] == 1:
        return 1 / a
    axes = [k for k in range(a.ndim) if a.varies_along(k) or k >= a.ndim - 2]
    compact = a.arrange(axes)
    if a.is_constant and np.diagonal(compact.numpy(), 0, -1, -2).all():
        inverse = data(np.tril(np.linalg.inv(np.tril(compact.numpy()))), a.dtype)
    else:
        inverse = make("invert_lower", [compact], compact.shape, a.dtype)
    return spread(inverse, axes, a.shape)


def lower_triangle(shape: Shape, diagonal: int = 0) -> Array:
    return data(np.tri(shape[-2], shape[-1], diagonal, bool), "bool")


@dataclass(eq=False)
class Loop:
    """The body of a `scan` node, whose args are the starts, the sequences, then outer values.

    Its results are the final carries, then `emitted` stacked over time. `emitted` ends with the
    incoming carries, which the gradient needs.
    """

    length: int
    carries: list[Array]
    slices: list[Array]
    updates: list[Array]
    emitted: list[Array]
    body: set[Node]
    may_stop: bool = False  # as soon as its last carry is true in every lane
    rows: int = 0  # of every value in the body, on its first axis, if they are independent


def results(node: Node, like: Iterable[tuple[Shape, DType]]) -> list[Array]:
    return [make("result", [whole(node)], *kind, detail=k) for k, kind in enumerate(like)]


def loop_results(node: Node) -> list[Array]:
    loop: Loop = node.detail
    stacked = [((loop.length, *y.shape), y.dtype) for y in loop.emitted]
    return results(node, [*((c.shape, c.dtype) for c in loop.carries), *stacked])


def scan(
    length: int,
    carries: Sequence[tuple[Array, Array, Array]],
    sequences: Sequence[tuple[Array, Array]],
    emitted: Sequence[Array],
    rows: int = 0,
) -> tuple[list[Array], list[Array]]:
    """A loop over time: the final carries, and the emitted values stacked.

    `carries` are (placeholder, start, update), and `sequences` are (placeholder, all steps).
    Whatever does not depend on a placeholder is computed once, outside the loop.
    """
    slots = [slot for slot, _, _ in carries]
    updates = [update.to(slot.dtype).expand(slot.shape) for slot, _, update in carries]
    nodes = ordered([*updates, *emitted])
    sequences = [(slot, steps) for slot, steps in sequences if slot.node in nodes]
    slices = [slot for slot, _ in sequences]
    args = [
        *(start.to(slot.dtype).expand(slot.shape).squeeze() for slot, start, _ in carries),
        *(steps.arrange([0, *_long_axes(steps, 1)]) for _, steps in sequences),
    ]
    loop = Loop(length, slots, slices, updates, [*emitted, *slots], set(), rows=rows)
    node = Node("scan", tuple(args), (), "float64", loop)
    enclose(node)
    outputs = loop_results(node)
    return outputs[: len(slots)], outputs[len(slots) : len(slots) + len(emitted)]


def iterate(
    step: Callable[..., tuple[Sequence[Array], Array]], starts: Sequence[Array], most: int
) -> list[Array]:
    """Repeat `values, is_done = step(*values)` until it is done. The caller states the gradient."""
    slots, was_done = [placeholder(x.shape, x.dtype) for x in starts], placeholder((), "bool")
    updates, is_done = step(*slots)
    carries = [  # a lane that is done stands still, so that it does not depend on the others
        (slot, start, where(was_done, slot, update))
        for slot, start, update in zip(slots, starts, updates, strict=True)
    ]
    finals, _ = scan(most, [*carries, (was_done, literal(0, "bool"), was_done | is_done)], [], [])
    finals[0].node.args[0].node.detail.may_stop = True
    return finals[:-1]


def enclose(scan: Node) -> None:
    """Find a scan's body, and end its args with the values from outside that the body reads."""
    loop: Loop = scan.detail
    loop.body = {slot.node for slot in loop.carries + loop.slices}
    outer = {x.node: None for x in [*loop.updates, *loop.emitted]}
    for node in ordered([*loop.updates, *loop.emitted]):
        if any(arg.node in loop.body for arg in node.args):
            loop.body.add(node)
            outer.update((arg.node, None) for arg in node.args)
    given = scan.args[: len(loop.carries) + len(loop.slices)]
    scan.args = (*given, *(whole(node) for node in outer if node not in loop.body))


def emitted_by(node: Node, y: Array) -> Array:
    """Any value of a scan's body, stacked over time."""
    loop: Loop = node.detail
    starts, steps = node.args[: len(loop.carries)], node.args[len(loop.carries) :]
    carries = [
        (slot, start.view(slot.indexing), update)
        for slot, start, update in zip(loop.carries, starts, loop.updates, strict=True)
    ]
    return scan(loop.length, carries, list(zip(loop.slices, steps, strict=False)), [y])[1][0]


def _long_axes(x: Array, first: int) -> list[int]:
    return [k for k in range(first, x.ndim) if x.shape[k] != 1]


def accumulate(op: Callable[[Array, Array], Array], neutral: float, x: Array, axis: int) -> Array:
    """The running sum, product or the like along an axis."""
    steps = x.move(axis, 0)
    carry, step = (placeholder(steps.shape[1:], x.dtype) for _ in range(2))
    update = op(carry, step)
    start = literal(neutral, x.dtype)
    _, (running,) = scan(steps.shape[0], [(carry, start, update)], [(step, steps)], [update])
    return running.move(0, axis)


def call(position: Array) -> list[Array]:
    """The log density and its gradient, from the kernel that is linked in at run time."""
    copy = Node("output", (position.squeeze(),), squeezed(position.shape), position.dtype)
    node = Node("call", (whole(copy),), (), "float64")
    return results(node, [((), "float64"), (position.shape, position.dtype)])


class Unknown(NamedTuple):
    reason: str
    is_continuous: bool = False  # in its operands


def opaque(unknown: Unknown, shape: Shape, dtype: DType, args: Iterable[Array] = ()) -> Array:
    """A value that cannot be lowered. It matters only if an output needs it."""
    return whole(Node("opaque", tuple(args), squeezed(shape), dtype, unknown), shape)
