"""ATen's reductions, indexing and matrix operations, in terms of the graph's."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from ..errors import NotLowerable, NotTraceable
from .aten_pointwise import eq, exp, log, sqrt
from .graph import Array, Operand, broadcast, data, literal, where, with_slopes
from .indexing import Shape, identity, row_major
from .structure import (
    accumulate,
    cholesky,
    concatenate,
    embed,
    invert_lower,
    largest,
    lower_triangle,
    matmul,
    merge_leading,
    scatter,
    split_leading,
    take,
    total,
)

Dims = int | Sequence[int] | None


def _axes(x: Array, dim: Dims) -> list[int]:
    dims = [dim] if isinstance(dim, int) else dim or range(x.ndim)
    return sorted(d % x.ndim for d in dims) if x.ndim else []


def _reduction(kernel: Callable[[Array, list[int]], Array]) -> Callable[..., Array]:
    def rule(x: Array, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Array:
        axes = _axes(x, dim)
        result = kernel(x, axes)
        return result if keepdim else result.arrange(k for k in range(x.ndim) if k not in axes)

    return rule


def _smallest(x: Array, axes: list[int]) -> Array:
    return -largest(-x, axes)


def _product(x: Array, axes: list[int]) -> Array:
    for k in axes:
        x = _running("mul", x, k).narrow(k, x.shape[k] - 1, 1)
    return x


def _running(op: str, x: Array, dim: int, *, dtype: Any = None) -> Array:
    x = x.to("float64") if x.dtype == "bool" else x
    return accumulate(op, x, dim % x.ndim) if x.ndim and x.shape[dim] > 1 else x


def _shift(x: Array, axes: list[int]) -> Array:
    top = largest(x, axes)
    return with_slopes(where(abs(top) < math.inf, top, 0))


def _logsumexp(x: Array, axes: list[int]) -> Array:
    shift = _shift(x, axes)
    return log(total(exp(x - shift), axes)) + shift


def _softmax(x: Array, dim: int, half_to_float: bool) -> Array:
    weights = exp(x - with_slopes(largest(x, _axes(x, dim))))
    return weights / total(weights, _axes(x, dim))


def _log_softmax(x: Array, dim: int, half_to_float: bool) -> Array:
    shifted = x - with_slopes(largest(x, _axes(x, dim)))
    return shifted - log(total(exp(shifted), _axes(x, dim)))


def _first_position(extreme: Callable[..., Array], x: Array, axes: list[int]) -> Array:
    order = data(np.arange(math.prod(x.shape[k] for k in axes)), "float64")
    shape = tuple(n if k in axes else 1 for k, n in enumerate(x.shape))
    is_extreme = eq(x, extreme(x, axes)) | ~eq(x, x)
    return _smallest(
        where(is_extreme, order.view(split_leading(order.shape, shape)), math.inf), axes
    )


def _with_position(extreme: Callable[..., Array]) -> Callable[..., Any]:
    def rule(x: Array, dim: int | None = None, keepdim: bool = False) -> Any:
        value = _reduction(extreme)(x, dim, keepdim)
        if dim is None:
            return value
        return value, _reduction(partial(_first_position, extreme))(x, dim, keepdim)

    return rule


def _norm(
    x: Array, ord: float = 2, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None
) -> Array:
    if ord not in (1, 2):
        raise NotLowerable(f"order {ord}")
    power = _reduction(total)(x * x if ord == 2 else abs(x), dim, keepdim)
    return sqrt(power) if ord == 2 else power


def _variance(
    x: Array, dim: Dims = None, *, correction: float | None = None, keepdim: bool = False
) -> Array:
    count = math.prod(x.shape[k] for k in _axes(x, dim))
    centred = x - total(x, _axes(x, dim)) / count
    freedom = count - (1 if correction is None else correction)
    return _reduction(total)(centred * centred, dim, keepdim) / freedom


def _cat(parts: Sequence[Array], dim: int = 0) -> Array:
    parts = [part for part in parts if 0 not in part.shape]
    real = [part.dtype for part in parts if part.dtype != "bool"]
    return concatenate(
        [part.to(max(real)) if real else part for part in parts], dim % parts[0].ndim
    )


def _flip(x: Array, dims: Sequence[int]) -> Array:
    for dim in dims:
        x = x.flip(dim)
    return x


def _pad(x: Array, pad: Sequence[int], value: float = 0) -> Array:
    for k, (before, after) in enumerate(zip(pad[::2], pad[1::2], strict=True)):
        axis = x.ndim - 1 - k
        x = x.narrow(axis, max(-before, 0), x.shape[axis] + min(before, 0) + min(after, 0))
        left, right = (
            literal(value, x.dtype).expand((*x.shape[:axis], max(n, 0), *x.shape[axis + 1 :]))
            for n in (before, after)
        )
        x = concatenate([left, x, right], axis) if max(before, after) > 0 else x
    return x


def _aligned(x: Array, dim: int, index: Array) -> Array:
    """x as `take` wants it for `gather`: the indexed axis first, then the index's shape."""
    axes = [None if k == dim else k for k in range(x.ndim)]
    return x.arrange([dim, *axes], (x.shape[dim], *index.shape))


def _gather(x: Array, dim: int, index: Array, *, sparse_grad: bool = False) -> Array:
    return take(_aligned(x, dim % x.ndim, index), index) if x.ndim else x


def _scatter_sums(shape: Shape, dim: int, index: Array, values: Operand, like: Array) -> Array:
    if isinstance(values, Array):
        values = values.arrange(range(values.ndim), index.shape)
    else:
        values = literal(values, like.dtype)
    sums = scatter(values, index, shape[dim], [dim]).select(dim + 1, 0).move(0, dim)
    return sums if sums.shape == shape else embed(shape, [(identity(sums.shape), sums)], sums.dtype)


def _scatter_add(x: Array, dim: int, index: Array, src: Array) -> Array:
    return x + _scatter_sums(x.shape, dim % x.ndim, index, src, x)


def _scatter(x: Array, dim: int, index: Array, src: Operand) -> Array:
    _refuse_repeats(index, dim)
    hits = _scatter_sums(x.shape, dim % x.ndim, index, 1, index)
    return where(hits > 0, _scatter_sums(x.shape, dim % x.ndim, index, src, x), x)


def _refuse_repeats(index: Array, axis: int) -> None:
    if index.shape[axis] > 1 and not (
        index.is_constant and np.diff(np.sort(index.numpy(), axis), axis=axis).all()
    ):
        raise NotLowerable("indices that may repeat")


class _Advanced:
    """NumPy's advanced indexing, as one index into the indexed axes merged."""

    def __init__(self, x: Array, indices: Sequence[Array | None]) -> None:
        chosen: list[Array | None] = []
        for index in indices:
            if index is None or index.dtype != "bool":
                chosen.append(index)
            elif index.is_constant:
                chosen.extend(data(found, "float64") for found in np.nonzero(index.numpy()))
            else:
                raise NotTraceable("it selects elements by a mask that depends on a latent value")
        self.axes = [k for k, index in enumerate(chosen) if index is not None]
        self.others = [k for k in range(x.ndim) if k not in self.axes]
        self.extents = tuple(x.shape[k] for k in self.axes)
        self.index = literal(0, "float64")
        parts = broadcast(*(index for index in chosen if index is not None))
        for part, extent, stride in zip(parts, self.extents, row_major(self.extents), strict=True):
            self.index = where(part < 0, part + extent, part) * stride + self.index
        rank = self.rank = self.index.ndim
        rest = tuple(x.shape[k] for k in self.others)
        self.shape = (*self.index.shape, *rest)
        self.spread = self.index.arrange([*range(rank), *[None] * len(rest)], self.shape)
        first = self.axes[0] if self.axes[-1] - self.axes[0] < len(self.axes) else 0
        self.order = [
            *range(rank, rank + first),
            *range(rank),
            *range(rank + first, len(self.shape)),
        ]

    def read(self, x: Array) -> Array:
        source = merge_leading(x.arrange(self.axes + self.others), len(self.axes))
        axes = [0, *[None] * self.rank, *range(1, source.ndim)]
        taken = take(source.arrange(axes, (source.shape[0], *self.shape)), self.spread)
        return taken.arrange(self.order)

    def sums(self, values: Array) -> Array:
        values = values.expand(tuple(self.shape[k] for k in self.order))
        values = values.arrange(np.argsort(self.order).tolist())
        sums = scatter(values, self.spread, math.prod(self.extents), range(self.rank))
        sums = sums.arrange([0, *range(1 + self.rank, sums.ndim)])
        sums = sums.view(split_leading(sums.shape, self.extents))
        return sums.arrange(np.argsort(self.axes + self.others).tolist())


def _index(x: Array, indices: Sequence[Array | None]) -> Array:
    return _Advanced(x, indices).read(x)


def _index_put(
    x: Array, indices: Sequence[Any], values: Array, accumulate: bool = False, unsafe: bool = False
) -> Array:
    mask = indices[0]
    if len(indices) == 1 and mask.dtype == "bool" and math.prod(values.shape) == 1:
        mask = mask.arrange([*range(mask.ndim), *[None] * (x.ndim - mask.ndim)])
        return where(mask, x + values.squeeze() if accumulate else values.squeeze(), x)
    places = _Advanced(x, indices)
    if accumulate:
        return x + places.sums(values)
    if places.index.is_constant:
        _refuse_repeats(data(places.index.numpy().reshape(-1), "float64"), 0)
    elif math.prod(places.index.shape) > 1:
        raise NotLowerable("indices that may repeat")
    return where(places.sums(literal(1, "float64")) > 0, places.sums(values), x)


def _along(x: Array, dim: int, index: Array) -> list[Array | None]:
    return [*[None] * (dim % x.ndim), index if index.ndim else index.unsqueeze(0)]


def _diag_embed(x: Array, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Array:
    if offset or {dim1 % (x.ndim + 1), dim2 % (x.ndim + 1)} != {x.ndim - 1, x.ndim}:
        raise NotLowerable("a diagonal other than the main one")
    return where(data(np.eye(x.shape[-1]), "bool"), x.unsqueeze(-1), 0)


def _cholesky(a: Array, *, upper: bool = False, check_errors: bool = False) -> tuple[Array, Array]:
    factor = cholesky(a.T if upper else a)
    order = data(np.arange(1, a.shape[-1] + 1)[:, None], "float64")
    failed = _reduction(_smallest)(where(eq(factor, factor), math.inf, order), [-2, -1])
    return (factor.T if upper else factor), where(failed < math.inf, failed, 0)


def _solve_triangular(
    a: Array, b: Array, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Array:
    if unitriangular:
        a = where(data(np.eye(a.shape[-1]), "bool"), 1, a)
    inverse = invert_lower(a.T).T if upper else invert_lower(a)
    return matmul(inverse, b) if left else matmul(b, inverse)


def _cholesky_inverse(factor: Array, upper: bool = False) -> Array:
    inverse = invert_lower(factor.T if upper else factor)
    return matmul(inverse.T, inverse)


def _cholesky_solve(b: Array, factor: Array, upper: bool = False) -> Array:
    inverse = invert_lower(factor.T if upper else factor)
    return matmul(inverse.T, matmul(inverse, b))


def _mv(a: Array, b: Array) -> Array:
    return total(a * b, [a.ndim - 1]).select(-1, 0)


def _plus(product: Callable[[Array, Array], Array]) -> Callable[..., Array]:
    def rule(bias: Array, a: Array, b: Array, *, beta: float = 1, alpha: float = 1) -> Array:
        return product(a, b) * alpha + (bias * beta if beta else 0)

    return rule


STRUCTURE_RULES: dict[str, Callable[..., Any]] = {
    "sum": _reduction(total),
    "mean": _reduction(lambda x, axes: total(x, axes) / math.prod(x.shape[k] for k in axes)),
    "prod": _reduction(_product),
    "amax": _reduction(largest),
    "amin": _reduction(_smallest),
    "max": _with_position(largest),
    "min": _with_position(_smallest),
    "argmax": _reduction(partial(_first_position, largest)),
    "argmin": _reduction(partial(_first_position, _smallest)),
    "any": _reduction(lambda x, axes: total(x.to("bool"), axes) > 0),
    "all": _reduction(lambda x, axes: eq(total(~x, axes), 0)),
    "var": _variance,
    "std": lambda *args, **options: sqrt(_variance(*args, **options)),
    "logsumexp": _reduction(_logsumexp),
    "_softmax": _softmax,
    "_log_softmax": _log_softmax,
    "linalg_vector_norm": _norm,
    "cumsum": partial(_running, "add"),
    "cumprod": partial(_running, "mul"),
    "cat": _cat,
    "stack": lambda parts, dim=0: _cat([part.unsqueeze(dim) for part in parts], dim),
    "flip": _flip,
    "constant_pad_nd": _pad,
    "tril": lambda x, diagonal=0: where(lower_triangle(x.shape, diagonal), x, 0),
    "triu": lambda x, diagonal=0: where(lower_triangle(x.shape, diagonal - 1), 0, x),
    "diag_embed": _diag_embed,
    "gather": _gather,
    "scatter": _scatter,
    "scatter_add": _scatter_add,
    "index": _index,
    "index_put": _index_put,
    "_index_put_impl": _index_put,
    "index_select": lambda x, dim, index: _index(x, _along(x, dim, index)),
    "index_add": lambda x, dim, index, source: _index_put(x, _along(x, dim, index), source, True),
    "mm": matmul,
    "bmm": matmul,
    "mv": _mv,
    "dot": _mv,
    "addmm": _plus(matmul),
    "baddbmm": _plus(matmul),
    "addmv": _plus(_mv),
    "linalg_cholesky_ex": _cholesky,
    "linalg_solve_triangular": _solve_triangular,
    "cholesky_inverse": _cholesky_inverse,
    "cholesky_solve": _cholesky_solve,
}
