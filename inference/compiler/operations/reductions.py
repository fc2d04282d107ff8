"""ATen's reductions, running totals, joins and sorting, in terms of the graph's."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from operator import add, mul
from typing import Any

import numpy as np

from ..ir.graph import Array, apply, data, literal, where, with_slopes
from ..ir.structure import (
    accumulate,
    concatenate,
    largest,
    lower_triangle,
    split_leading,
    total,
)
from .declaration import on_graph
from .pointwise import eq, exp, log, logaddexp, sqrt

Dims = int | Sequence[int] | None


def _axes(x: Array, dim: Dims) -> list[int]:
    dims = [dim] if isinstance(dim, int) else dim or range(x.ndim)
    return sorted(d % x.ndim for d in dims) if x.ndim else []


def reduction(kernel: Callable[[Array, list[int]], Array]) -> Callable[..., Array]:
    def rule(x: Array, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Array:
        axes = _axes(x, dim)
        result = kernel(x, axes)
        return result if keepdim else result.arrange(k for k in range(x.ndim) if k not in axes)

    return rule


def smallest(x: Array, axes: list[int]) -> Array:
    return -largest(-x, axes)


def product(x: Array, axes: list[int]) -> Array:
    if 0 in x.shape:
        return total(x, axes) + 1
    for k in axes:
        x = _running(mul, 1, x, k).narrow(k, x.shape[k] - 1, 1)
    return x


def _running(
    op: Callable[[Array, Array], Array], start: float, x: Array, dim: int, *, dtype: Any = None
) -> Array:
    x = x.to("float64") if x.dtype == "bool" else x
    return accumulate(op, start, x, dim % x.ndim) if x.ndim and x.shape[dim] > 1 else x


def finite_shift(x: Array, axes: list[int]) -> Array:
    top = largest(x, axes)
    return with_slopes(where(abs(top) < math.inf, top, 0))


def _logsumexp(x: Array, axes: list[int]) -> Array:
    shift = literal(0, x.dtype) if 0 in x.shape else finite_shift(x, axes)
    return log(total(exp(x - shift), axes)) + shift


def _softmax(x: Array, dim: int, half_to_float: bool) -> Array:
    weights = exp(x - with_slopes(largest(x, _axes(x, dim))))
    return weights / total(weights, _axes(x, dim))


def _log_softmax(x: Array, dim: int, half_to_float: bool) -> Array:
    shifted = x - with_slopes(largest(x, _axes(x, dim)))
    return shifted - log(total(exp(shifted), _axes(x, dim)))


def first_position(extreme: Callable[..., Array], x: Array, axes: list[int]) -> Array:
    order = data(np.arange(math.prod(x.shape[k] for k in axes)), "float64")
    shape = tuple(n if k in axes else 1 for k, n in enumerate(x.shape))
    is_extreme = eq(x, extreme(x, axes)) | ~eq(x, x)
    return smallest(
        where(is_extreme, order.view(split_leading(order.shape, shape)), math.inf), axes
    )


def _with_position(extreme: Callable[..., Array]) -> Callable[..., Any]:
    def rule(x: Array, dim: int | None = None, keepdim: bool = False) -> Any:
        value = reduction(extreme)(x, dim, keepdim)
        if dim is None:
            return value
        return value, reduction(partial(first_position, extreme))(x, dim, keepdim)

    return rule


def _norm(
    x: Array, ord: float = 2, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None
) -> Array:
    if abs(ord) == math.inf:
        return reduction(largest if ord > 0 else smallest)(abs(x), dim, keepdim)
    if ord in (0, 1):
        return reduction(total)(abs(x) if ord else ~eq(x, 0), dim, keepdim)
    power = reduction(total)(x * x if ord == 2 else apply("pow", abs(x), ord), dim, keepdim)
    root = sqrt(power) if ord == 2 else apply("pow", power, 1 / ord)
    return with_slopes(root, (power, where(eq(power, 0), 0, root / (ord * power))))


def _variance(
    x: Array, dim: Dims = None, *, correction: float | None = None, keepdim: bool = False
) -> Array:
    count = math.prod(x.shape[k] for k in _axes(x, dim))
    centred = x - total(x, _axes(x, dim)) / count
    freedom = count - (1 if correction is None else correction)
    return reduction(total)(centred * centred, dim, keepdim) / freedom


def _cat(parts: Sequence[Array], dim: int = 0) -> Array:
    parts = [part for part in parts if 0 not in part.shape]
    real = [part.dtype for part in parts if part.dtype != "bool"]
    return concatenate(
        [part.to(max(real)) if real else part for part in parts], dim % parts[0].ndim
    )


def _flip(x: Array, dims: Sequence[int]) -> Array:
    for dim in dims:
        x = x.flip(dim) if x.ndim else x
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


REDUCTIONS = on_graph(
    {
        "sum": reduction(total),
        "mean": reduction(lambda x, axes: total(x, axes) / math.prod(x.shape[k] for k in axes)),
        "prod": reduction(product),
        "amax": reduction(largest),
        "amin": reduction(smallest),
        "max": _with_position(largest),
        "min": _with_position(smallest),
        "argmax": reduction(partial(first_position, largest)),
        "argmin": reduction(partial(first_position, smallest)),
        "any": reduction(lambda x, axes: total(x.to("bool"), axes) > 0),
        "all": reduction(lambda x, axes: eq(total(~x, axes), 0)),
        "var": _variance,
        "std": lambda *args, **options: sqrt(_variance(*args, **options)),
        "logsumexp": reduction(_logsumexp),
        "_softmax": _softmax,
        "_log_softmax": _log_softmax,
        "linalg_vector_norm": _norm,
        "cumsum": partial(_running, add, 0),
        "cumprod": partial(_running, mul, 1),
        "cat": _cat,
        "stack": lambda parts, dim=0: _cat([part.unsqueeze(dim) for part in parts], dim),
        "flip": _flip,
        "constant_pad_nd": _pad,
        "tril": lambda x, diagonal=0: where(lower_triangle(x.shape, diagonal), x, 0),
        "triu": lambda x, diagonal=0: where(lower_triangle(x.shape, diagonal - 1), 0, x),
        "logcumsumexp": partial(_running, logaddexp, -math.inf),
    }
)
