"""Symmetric eigenvalues, QR and the matrix exponential, as loops of the graph."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from ...errors import NotLowerable
from ..ir.graph import Array, data, distinct, literal, placeholder, where, with_backward
from ..ir.structure import (
    concatenate,
    everywhere,
    iterate,
    largest,
    lower_triangle,
    matmul,
    positions,
    scan,
    take,
    total,
)
from .declaration import on_graph
from .ordering import sort
from .pointwise import eq, exp, floor, log, maximum, sqrt

_LARGEST_EIGENPROBLEM = 64  # beyond it LAPACK's method is far cheaper than Jacobi's
_MOST_SWEEPS = 30
_TAYLOR_TERMS = 14  # enough for a norm of ½


def _eye(rows: int, columns: int, like: Array) -> Array:
    return data(np.eye(rows, columns), like.dtype).expand((*like.shape[:-2], rows, columns))


def _both(x: Array) -> list[int]:
    return [x.ndim - 2, x.ndim - 1]


def _diagonal(a: Array, shift: int = 0) -> Array:
    """a[k, k + shift]."""
    square = a.narrow(-1, shift, a.shape[-1] - shift).narrow(-2, 0, a.shape[-1] - shift)
    *batch, down, across = square.indexing.steps
    step = tuple(i + j for i, j in zip(down, across, strict=True))
    return Array(a.node, square.indexing._replace(shape=square.shape[:-1], steps=(*batch, step)))


def _columns(a: Array, order: Array) -> Array:
    """a[..., order], where the order may be each matrix's own."""
    source = a.move(-1, 0).unsqueeze(-1).expand((a.shape[-1], *a.shape))
    return take(source, order.unsqueeze(-2).expand(a.shape))


def _jacobi(a: Array) -> tuple[Array, Array]:
    """Eigenvalues and eigenvectors, in no order, of a symmetric matrix of even size.

    Each round rotates column k against column k + size/2, and then moves the columns on like the
    players of a round-robin tournament. The axes return to their places after each sweep.
    """
    size, half = a.shape[-1], a.shape[-1] // 2
    ring = [*range(1, half), *range(size - 1, half - 1, -1)]
    seats = np.arange(size)
    seats[ring] = np.roll(ring, 1)
    tiny = float(np.finfo(a.dtype).eps) ** 2

    def play(a: Array, vectors: Array) -> list[Array]:
        gap = _diagonal(a).narrow(-1, half, half) - _diagonal(a).narrow(-1, 0, half)
        twice = 2 * _diagonal(a, half)
        root = abs(gap) + sqrt(gap * gap + twice * twice)
        tangent = where(root > 0, where(gap < 0, -twice, twice) / root, 0).unsqueeze(-2)
        cosine = 1 / sqrt(1 + tangent * tangent)

        def rotated(x: Array) -> Array:
            p, q = x.narrow(-1, 0, half), x.narrow(-1, half, half)
            turned = concatenate(
                [cosine * (p - tangent * q), cosine * (q + tangent * p)], x.ndim - 1
            )
            return _columns(turned, data(seats, "float64"))

        return [rotated(rotated(a).T), rotated(vectors)]

    def sweep(*before: Array) -> tuple[list[Array], Array]:
        slots = [placeholder(x.shape, x.dtype) for x in before]
        after, _ = scan(size - 1, list(zip(slots, before, play(*slots), strict=True)), [], [])
        squares = after[0] * after[0]
        off = total(where(_eye(size, size, a), 0, squares), _both(a))
        return after, everywhere([~(off > tiny * total(squares, _both(a)))])

    diagonal, vectors = iterate(sweep, [a, _eye(size, size, a)], _MOST_SWEEPS)
    return _diagonal(diagonal), vectors


def _eigh(matrix: Array, UPLO: str = "L", compute_v: bool = True) -> tuple[Array, Array]:
    size = matrix.shape[-1]
    if size > _LARGEST_EIGENPROBLEM:
        raise NotLowerable(f"more than {_LARGEST_EIGENPROBLEM} rows")
    given = distinct("cast", matrix.T if UPLO == "U" else matrix)
    a = where(lower_triangle(given.shape), given, given.T)
    scale = maximum(largest(abs(a), _both(a)), float(np.finfo(a.dtype).tiny))
    a = a / scale
    for axis in _both(a) if size % 2 else ():  # a row and a column of zeros sit each round out
        a = concatenate([a, literal(0, a.dtype).expand(a.narrow(axis, 0, 1).shape)], axis)
    values, vectors = _jacobi(a)
    values, order = sort(values.narrow(-1, 0, size) * scale.select(-1, 0))
    vectors = _columns(vectors.narrow(-1, 0, size).narrow(-2, 0, size), order)
    vectors = vectors * distinct(
        "free_sign", data(np.ones(values.shape), a.dtype, may_change=True)
    ).unsqueeze(-2)

    def through_values(g: Array) -> list[Array]:
        return [matmul(vectors * g.unsqueeze(-2), vectors.T)]

    def through_vectors(g: Array) -> list[Array]:
        inner, gaps = matmul(vectors.T, g), values.unsqueeze(-2) - values.unsqueeze(-1)
        inner = 0.5 * (inner - inner.T)
        return [matmul(matmul(vectors, where(eq(inner, 0), 0, inner / gaps)), vectors.T)]

    def folded(pull: Callable[[Array], list[Array]], g: Array) -> list[Array]:
        """Only the lower triangle was read."""
        return [pull(g)[0] * data(2 * np.tri(size) - np.eye(size), g.dtype)]

    return (
        with_backward(values, [given], partial(folded, through_values)),
        with_backward(vectors, [given], partial(folded, through_vectors)),
    )


def _reflected(x: Array, normal: Array) -> Array:
    """(I − normal normalᵀ) x."""
    return x - normal * total(normal * x, [x.ndim - 2])


def _qr(a: Array, mode: str = "reduced") -> tuple[Array, Array]:
    """Householder's method, with LAPACK's signs."""
    rows, columns = a.shape[-2:]
    steps, order = min(rows, columns), positions(rows, 1)
    rest, k = placeholder(a.shape, a.dtype), placeholder((), "float64")
    column = total(where(eq(positions(columns), k), rest, 0), [a.ndim - 1])
    head = total(where(eq(order, k), column, 0), [a.ndim - 2])
    below = where(order > k, column, 0)
    spread = total(below * below, [a.ndim - 2])
    length = sqrt(where(spread > 0, head * head + spread, 1))
    normal = where(eq(order, k), head + where(head < 0, -length, length), below)
    normal = normal * where(spread > 0, 1 / sqrt(length * (length + abs(head))), 0)
    carry = rest, a, _reflected(rest, normal)
    (r,), (normals,) = scan(steps, [carry], [(k, positions(steps))], [normal])

    kept = rows if mode == "complete" else steps
    start = _eye(rows, kept, a)
    q, normal = placeholder(start.shape, a.dtype), placeholder(normal.shape, a.dtype)
    (q,), _ = scan(steps, [(q, start, _reflected(q, normal))], [(normal, normals.flip(0))], [])
    return q, where(lower_triangle((kept, columns), -1), 0, r.narrow(-2, 0, kept))


def _exponential(a: Array, direction: Sequence[Array] = ()) -> list[Array]:
    """exp(a), and its derivative in a direction, by scaling, Taylor's series and squaring.

    A diagonal entry near 1 is carried as its excess over 1, so that slow rates keep their digits
    beside fast ones. The others are carried as they are, so that what has decayed keeps its own.
    """
    norm = largest(total(abs(a), [a.ndim - 2]), [a.ndim - 1])
    halvings = where((norm > 0.5) & (norm < math.inf), floor(log(norm) / math.log(2)) + 2, 0)
    scale, eye = exp(-math.log(2) * halvings), _eye(a.shape[-1], a.shape[-1], a)
    small = [x * scale for x in (a, *direction)]

    def product(x: Sequence[Array], y: Sequence[Array]) -> list[Array]:
        slopes = (matmul(p, y[0]) + matmul(x[0], q) for p, q in zip(x[1:], y[1:], strict=True))
        return [matmul(x[0], y[0]), *slopes]

    is_diagonal = data(np.eye(a.shape[-1]), "bool")

    def square(left: Array, excess: Array, *parts: Array) -> tuple[list[Array], Array]:
        power, *slopes = product(parts, parts)
        returns = total(where(is_diagonal, 0, parts[0] * parts[0].T), [a.ndim - 1])
        near = excess * (2 + excess) + returns
        is_near = abs(near) < 0.5
        after = [
            where(is_near, near, _diagonal(power).unsqueeze(-1) - 1),
            where(is_diagonal & is_near, 1 + near, power),
            *slopes,
        ]
        kept = (where(left > 0, y, x) for x, y in zip((excess, *parts), after, strict=True))
        return [left - 1, *kept], everywhere([left < 2])

    slots, factor = [placeholder(a.shape, a.dtype) for _ in small], placeholder((), a.dtype)
    carries = [
        (slot, literal(0, a.dtype), (x + y) * factor)
        for slot, x, y in zip(slots, small, product(small, slots), strict=True)
    ]
    factors = data(1 / np.arange(_TAYLOR_TERMS, 0, -1), a.dtype)
    (excess, *slopes), _ = scan(_TAYLOR_TERMS, carries, [(factor, factors)], [])
    starts = [halvings, _diagonal(excess).unsqueeze(-1), eye + excess, *slopes]
    return iterate(square, starts, np.finfo(a.dtype).maxexp + 2)[2:]


def _matrix_exp(matrix: Array) -> Array:
    a = distinct("cast", matrix)
    return with_backward(_exponential(a)[0], [a], lambda g: _exponential(a.T, [g])[1:])


FACTORISATIONS = on_graph(
    {"_linalg_eigh": _eigh, "linalg_qr": _qr, "linalg_matrix_exp": _matrix_exp}
)
