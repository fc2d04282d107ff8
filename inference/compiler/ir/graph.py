"""The graph of one chain's computation, and its pointwise operations.

A node computes a tensor with no axes of length one. An `Array` is an affine view of a node, so
views are edges and cost nothing. Equal nodes are one object, and a pointwise node is computed
only along the axes on which its operands vary. Integers are held as float64.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, Literal, NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from ...model.sites import broadcast as broadcast_shapes
from .indexing import Indexing, Shape, identity, rearranged, unsqueezing, window

DType = Literal["bool", "float32", "float64"]

COMPARISONS = frozenset({"lt", "le", "eq", "ne"})
LOGIC = frozenset({"and", "or", "not"})
CYLINDER = frozenset({"j0", "j1", "y0", "y1"})  # Bessel's functions
LIBM = frozenset({"sin", "cos", "tan", "asin", "acos", "atan", "atan2", "erf", "erfc"})
LIBM |= {"pow", "fmod", "hypot", "log2", "log10"} | CYLINDER
# A `free_sign` is data that may be +1 or −1, as the sign of an eigenvector may.
# A `selection` holds elements that a mask will drop, which must not spoil the gradient.
COPIES = frozenset({"cast", "with_slopes", "with_backward", "free_sign", "selection", "output"})
POINTWISE = (
    frozenset({"add", "sub", "mul", "div", "neg", "abs", "sqrt", "floor", "maximum", "minimum"})
    | {"exp", "expm1", "log", "log1p", "tanh", "lgamma", "digamma"}
    | {"where", "relu"}
    | COPIES
    | COMPARISONS
    | LOGIC
    | LIBM
)
SOURCES = frozenset({"input", "data", "literal"})
AGREED = "agreed"  # marks a copy of indices that all the chains are known to share
BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)  # B₂, B₄, …
_LARGEST_COMPARED = (
    2**20
)  # elements of data; equal data are one node, so that work on them is shared

_FOLDS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "neg": np.negative,
    "log": np.log,
    "lt": np.less,
    "le": np.less_equal,
    "eq": np.equal,
    "ne": np.not_equal,
    "and": np.logical_and,
    "or": np.logical_or,
    "not": np.logical_not,
    "where": np.where,
    "cast": np.asarray,
}


class Exactness(IntEnum):
    """How much of a node must come out as it does in torch."""

    NONE = 0
    SIGN = 1
    VALUE = 2


@dataclass(eq=False, repr=False)
class Node:
    op: str
    args: tuple[Array, ...]
    shape: Shape
    dtype: DType
    detail: Any = None
    term: Any = None  # what a `dot` adds up, or how a `window` slides
    band: tuple[Shape, Shape] | None = None  # axes that bound a `dot`'s terms, below and above
    extremes: tuple[float, float] | None = None  # bounds on its values, where they are known
    source: np.ndarray | None = None  # the memory from which a shared placeholder is read
    exactness: Exactness = Exactness.NONE
    as_written: Callable[[], Array] | None = None  # if it is a faster form that rounds differently


@dataclass(frozen=True, repr=False)
class Array:
    node: Node
    indexing: Indexing

    @property
    def shape(self) -> Shape:
        return self.indexing.shape

    @property
    def ndim(self) -> int:
        return len(self.indexing.shape)

    @property
    def dtype(self) -> DType:
        return self.node.dtype

    @property
    def is_constant(self) -> bool:
        return self.node.op in ("data", "literal")

    @property
    def is_shared(self) -> bool:
        """Whether all chains have the same values, even if those are known only at run time."""
        node = self.node
        if node.op == "cast" and node.detail == AGREED:
            return True
        return self.is_constant or (node.op == "input" and node.detail)

    @property
    def is_whole(self) -> bool:
        return self.indexing == identity(self.node.shape)

    def is_checked(self, least: int, length: int) -> bool:
        """Whether these indices are known to be in range: torch checks those that are constant."""
        low, high = self.node.extremes or (-math.inf, math.inf)
        return self.is_constant or (least <= low and high < length)

    def varies_along(self, axis: int) -> bool:
        return not self.indexing.is_constant_along(axis)

    def view(self, indexing: Indexing) -> Array:
        return Array(self.node, self.indexing.then(indexing))

    def arrange(self, axes: Iterable[int | None], shape: Shape | None = None) -> Array:
        """Reorder axes. None is a new axis; an axis that is left out is read at index 0."""
        return Array(self.node, rearranged(self.indexing, tuple(axes), shape))

    def expand(self, shape: Shape) -> Array:
        if shape == self.shape:
            return self
        return self.arrange([*[None] * (len(shape) - self.ndim), *range(self.ndim)], shape)

    def squeeze(self) -> Array:
        if 1 not in self.shape:
            return self
        return self.arrange(k for k, n in enumerate(self.shape) if n != 1)

    def unsqueeze(self, axis: int) -> Array:
        axis %= self.ndim + 1
        return self.arrange([*range(axis), None, *range(axis, self.ndim)])

    def move(self, axis: int, to: int) -> Array:
        order = list(range(self.ndim))
        order.insert(to % self.ndim, order.pop(axis))
        return self.arrange(order)

    def narrow(self, axis: int, start: int, length: int, step: int = 1) -> Array:
        return self.view(window(self.shape, axis % self.ndim, start, length, step))

    def select(self, axis: int, index: int) -> Array:
        axis %= self.ndim
        return self.narrow(axis, index, 1).arrange(k for k in range(self.ndim) if k != axis)

    def flip(self, axis: int) -> Array:
        return self.narrow(axis, self.shape[axis] - 1, self.shape[axis], -1)

    @property
    def T(self) -> Array:
        return self.move(-1, -2)

    def operands(self) -> list[Array]:
        """The operands of this pointwise node, seen through this view."""
        return [arg.view(self.indexing) for arg in self.node.args]

    def numpy(self) -> np.ndarray:
        """The values of a constant."""
        values = self.node.detail
        start = int(np.dot(self.indexing.offset, values.strides)) // values.itemsize
        strides = [int(np.dot(step, values.strides)) for step in self.indexing.steps]
        return np.lib.stride_tricks.as_strided(values.reshape(-1)[start:], self.shape, strides)

    def to(self, dtype: DType) -> Array:
        if dtype == self.dtype:
            return self
        return apply("ne", self, 0) if dtype == "bool" else _pointwise("cast", [self], dtype)

    def __add__(self, other: Operand) -> Array:
        return apply("add", self, other)

    def __radd__(self, other: float) -> Array:
        return apply("add", other, self)

    def __sub__(self, other: Operand) -> Array:
        return apply("sub", self, other)

    def __rsub__(self, other: float) -> Array:
        return apply("sub", other, self)

    def __mul__(self, other: Operand) -> Array:
        return apply("mul", self, other)

    def __rmul__(self, other: float) -> Array:
        return apply("mul", other, self)

    def __truediv__(self, other: Operand) -> Array:
        return divide(self, other)

    def __rtruediv__(self, other: float) -> Array:
        return divide(other, self)

    def __neg__(self) -> Array:
        return apply("neg", self)

    def __abs__(self) -> Array:
        return apply("abs", self)

    def __lt__(self, other: Operand) -> Array:
        return apply("lt", self, other)

    def __le__(self, other: Operand) -> Array:
        return apply("le", self, other)

    def __gt__(self, other: Operand) -> Array:
        return apply("lt", other, self)

    def __ge__(self, other: Operand) -> Array:
        return apply("le", other, self)

    def __and__(self, other: Operand) -> Array:
        return apply("and", self, other)

    def __or__(self, other: Operand) -> Array:
        return apply("or", self, other)

    def __invert__(self) -> Array:
        return apply("not", self)


Operand = Array | float

_NODES: WeakValueDictionary[Any, Node] = WeakValueDictionary()


def squeezed(shape: Iterable[int]) -> Shape:
    return tuple(n for n in shape if n != 1)


def whole(node: Node, shape: Shape | None = None) -> Array:
    """All of a node, with the axes of length one that `shape` adds."""
    return Array(node, unsqueezing(node.shape if shape is None else shape))


def make(
    op: str, args: Iterable[Array], shape: Shape, dtype: DType, detail: Any = None, term: Any = None
) -> Array:
    key = (op, tuple(args), squeezed(shape), dtype, detail, term)
    return whole(_NODES.get(key) or _NODES.setdefault(key, Node(*key)), shape)


def placeholder(shape: Shape, dtype: DType, *, is_shared: bool = False) -> Array:
    return whole(Node("input", (), squeezed(shape), dtype, is_shared), shape)


def literal(value: float, dtype: DType) -> Array:
    """A number that is part of the code."""
    with np.errstate(over="ignore"):
        number = np.array(value, dtype)
    node = Node("literal", (), (), dtype, number)
    return whole(_NODES.setdefault((dtype, number.tobytes()), node))


def data(values: np.ndarray, dtype: DType, *, may_change: bool = False) -> Array:
    """A copy of numbers that all chains share, which the code reads at run time."""
    axes = [k for k, n in enumerate(values.shape) if n != 1 and values.strides[k]]
    compact = values[tuple(slice(None) if k in axes else 0 for k in range(values.ndim))]
    with np.errstate(over="ignore"):
        node = Node("data", (), compact.shape, dtype, np.array(compact, dtype, order="C"))
    if not may_change and compact.size <= _LARGEST_COMPARED:
        digest = hashlib.sha256(node.detail.reshape(-1).view(np.uint8).data).digest()
        node = _NODES.setdefault((dtype, node.shape, digest), node)
    return spread(whole(node), axes, values.shape)


def spread(compact: Array, axes: Sequence[int], shape: Shape) -> Array:
    """Put the axes of `compact` at `axes` of `shape`, and repeat it along the others."""
    if compact.shape == shape and list(axes) == list(range(len(shape))):
        return compact
    return compact.arrange((axes.index(k) if k in axes else None for k in range(len(shape))), shape)


def broadcast(*arrays: Array) -> list[Array]:
    shapes = {array.shape for array in arrays}
    shape = shapes.pop() if len(shapes) == 1 else tuple(broadcast_shapes(*shapes))
    return [array.expand(shape) for array in arrays]


def _promoted(operands: Sequence[Operand]) -> list[Array]:
    dtypes = {x.dtype for x in operands if isinstance(x, Array)}
    dtype: DType = "float32" if dtypes - {"bool"} == {"float32"} else "float64"
    return [_as_array(x, dtype) for x in operands]


def _as_array(x: Operand, dtype: DType) -> Array:
    return x.to(dtype) if isinstance(x, Array) else literal(x, dtype)


def _is_literal(x: Array, value: float) -> bool:
    return x.node.op == "literal" and x.node.detail == value


def apply(op: str, *operands: Operand) -> Array:
    """A pointwise operation, with broadcasting."""
    if op in LOGIC:
        return _pointwise(op, [_as_array(x, "bool") for x in operands], "bool")
    args = broadcast(*_promoted(operands))
    if op == "mul":
        for factor, other in (args, args[::-1]):
            if _is_literal(factor, 1):
                return other
            if _is_literal(factor, -1):
                return -other
    if op in ("add", "sub") and _is_literal(args[1], 0):
        return args[0]
    if op == "neg" and args[0].node.op == "neg":
        return args[0].operands()[0]
    if op == "abs" and args[0].node.op == "neg":
        return abs(args[0].operands()[0])
    return _pointwise(op, args, "bool" if op in COMPARISONS else args[0].dtype)


def divide(numerator: Operand, denominator: Operand) -> Array:
    """Division, by way of one reciprocal where many elements share the denominator."""
    a, b = broadcast(*_promoted([numerator, denominator]))
    is_shared = any(a.varies_along(k) and not b.varies_along(k) for k in range(a.ndim))
    if b.node.op == "data":  # every chain shares it, and its reciprocal costs nothing
        is_shared |= bool(((abs(b.node.detail) > 1e-30) & (abs(b.node.detail) < 1e30)).all())
    if not is_shared or (a.is_constant and b.is_constant):
        return apply("div", a, b)
    return faster(a * apply("div", 1, b), apply, "div", a, b)


def faster(x: Array, written: Callable[..., Array], *args: Any) -> Array:
    """x in place of `written(*args)`, unless a comparison turns out to depend on it."""
    node = x.node
    axes = [x.indexing.axis_over(k, n) for k, n in enumerate(node.shape)]
    if node.op not in ("mul", "dot", "cast") or None in axes:
        return x
    twin = Node(node.op, node.args, node.shape, node.dtype, node.detail, node.term)
    twin.as_written = lambda: written(*args).arrange(axes)
    return Array(_NODES.setdefault((node, written, args), twin), x.indexing)


def copied(x: Array) -> Array:
    return _pointwise("cast", [x], x.dtype)


def polynomial(x: Array, coefficients: Sequence[float]) -> Array:
    result = x * coefficients[-1]
    for coefficient in coefficients[-2:0:-1]:
        result = (result + coefficient) * x
    return result + coefficients[0]


def where(condition: Array, chosen: Operand, other: Operand) -> Array:
    args = broadcast(condition.to("bool"), *_promoted([chosen, other]))
    if condition.is_constant and (condition.node.detail.all() or not condition.node.detail.any()):
        return args[1] if condition.node.detail.all() else args[2]
    return _pointwise("where", args, args[1].dtype)


def with_slopes(value: Array, *slopes: tuple[Array, Array]) -> Array:
    """`value`, with its derivatives stated as (ancestor, slope) pairs. None: it is held fixed."""
    if value.is_constant:
        return value
    return _pointwise("with_slopes", [value], value.dtype, slopes)


def distinct(op: str, x: Array, detail: Any = ()) -> Array:
    """A copy that no simplification looks through, and that equals no other node."""
    return whole(Node(op, (x.squeeze(),), squeezed(x.shape), x.dtype, detail), x.shape)


class Backward(NamedTuple):
    inputs: Sequence[Array]
    pull: Callable[[Array], Sequence[Array]]  # from the cotangent to those of the inputs
    shape: Shape
    is_continuous: bool  # in the inputs, whatever branches compute it


def with_backward(
    value: Array,
    inputs: Sequence[Array],
    pull: Callable[[Array], Sequence[Array]],
    *,
    is_continuous: bool = True,
) -> Array:
    """`value`, with a backward pass of its own. The inputs must be `distinct` ancestors."""
    return distinct("with_backward", value, Backward(inputs, pull, value.shape, is_continuous))


def by_path(branches: Sequence[tuple[Array, Array]]) -> Array:
    """The scalar whose condition holds, or −∞. No two conditions may hold at once."""
    if len(branches) == 1:
        return where(*branches[0], -math.inf)
    value = literal(-math.inf, "float64")
    for holds, own in reversed(branches):
        value = make("where", [holds, own.to("float64"), value], (), "float64", "path")
    return value


def paths(value: Array) -> list[tuple[Array, Array]]:
    """The branches that `by_path` joined, if there were several. Each can be computed alone."""
    found = []
    while value.node.op == "where" and value.node.detail == "path":
        holds, own, value = value.node.args
        found.append((holds, own))
    return found


def _pointwise(
    op: str, args: Sequence[Array], dtype: DType, slopes: Sequence[tuple[Array, Array]] = ()
) -> Array:
    args = broadcast(*args)
    shape = args[0].shape
    axes = [k for k in range(len(shape)) if any(arg.varies_along(k) for arg in args)]
    args = args if len(axes) == len(shape) else [arg.arrange(axes) for arg in args]
    compact = args[0].shape
    is_constant = op in _FOLDS and all(arg.is_constant for arg in args)
    if is_constant and math.prod(compact) <= max(math.prod(arg.node.shape) for arg in args):
        with np.errstate(all="ignore"):
            values = np.asarray(_FOLDS[op](*(arg.numpy() for arg in args)))
        is_code = all(arg.node.op == "literal" for arg in args)
        return spread(
            literal(values.item(), dtype) if is_code else data(values, dtype), axes, shape
        )
    detail = tuple(tuple(x.expand(shape).arrange(axes) for x in pair) for pair in slopes)
    return spread(make(op, args, compact, dtype, detail), axes, shape)


def ordered(outputs: Iterable[Array], known: Container[Node] = ()) -> list[Node]:
    """The nodes that the outputs need, each after its operands, leaving out `known` ones."""
    seen: set[Node] = set()
    order = []
    stack = [(output.node, False) for output in outputs][::-1]
    while stack:
        node, is_ready = stack.pop()
        if is_ready:
            order.append(node)
        elif node not in seen and node not in known:
            seen.add(node)
            stack.append((node, True))
            stack.extend((arg.node, False) for arg in reversed(node.args))
    return order
