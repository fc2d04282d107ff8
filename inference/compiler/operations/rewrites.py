"""ATen operations that are written in torch, in terms of others. Each returns new tensors."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...errors import NotLowerable
from .declaration import Operation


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


def _median_of_numbers(x: Tensor) -> Tensor:
    middle = ((~x.isnan()).sum() - 1).clamp(min=0) // 2
    return x.reshape(-1).sort()[0].gather(0, middle[None])[0]


def _put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    return (
        x.reshape(-1).index_put((index.reshape(-1),), source.reshape(-1), accumulate).view(x.shape)
    )


def _with_slice(x: Tensor, source: Tensor, *where: Any) -> Tensor:
    result = x.clone()
    torch.ops.aten.slice(result, *where).copy_(source)
    return result


def _distances(a: Tensor, b: Tensor, p: float = 2, compute_mode: int | None = None) -> Tensor:
    return torch.linalg.vector_norm(a[..., None, :] - b[..., None, :, :], p, -1)


def _weighted_counts(groups: Tensor, weights: Tensor, minlength: int = 0) -> Tensor:
    return weights.new_zeros(len(groups.bincount(None, minlength))).index_add(0, groups, weights)


def _kth(x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> tuple[Tensor, ...]:
    found = (y.narrow(dim, k - 1, 1) for y in x.sort(dim))
    return tuple((y if keepdim else y.squeeze(dim)).clone() for y in found)


def _svd(
    a: Tensor, full_matrices: bool = False, compute_uv: bool = True, *, driver: Any = None
) -> tuple[Tensor, Tensor, Tensor]:
    """The eigenvalues of [[0, R], [Rᵀ, 0]] are plus and minus the singular values of R."""
    rows, size = a.shape[-2:]
    if compute_uv and full_matrices and rows != size:
        raise NotLowerable("full matrices")
    if rows < size:
        left, values, right = _svd(a.mT)
        return right.mT, values, left.mT
    q, r = torch.linalg.qr(a) if rows > size else (None, a)
    values, vectors = torch.linalg.eigh(pad(r.mT, (0, size, size, 0)))
    left, right = (math.sqrt(2) * vectors[..., size:].flip(-1)).split(size, -2)
    return left if q is None else q @ left, values[..., size:].flip(-1).abs(), right.mT


def _pseudoinverse(
    a: Tensor, *, atol: Any = None, rtol: Any = None, hermitian: bool = False
) -> Tensor:
    left, values, right = _svd(a.tril() + a.tril(-1).mT if hermitian else a)
    if rtol is None:
        rtol = 0.0 if atol else torch.finfo(a.dtype).eps * max(a.shape[-2:])
    is_kept = values > (rtol * values[..., :1]).clamp(min=0.0 if atol is None else atol)
    return right.mT @ ((is_kept / torch.where(is_kept, values, 1))[..., None] * left.mT)


def _least_squares(
    a: Tensor, b: Tensor, rcond: float | None = None, *, driver: str | None = None
) -> tuple[Tensor, ...]:
    if driver not in (None, "gelsy"):
        raise NotLowerable("residuals")
    values, is_vector = _svd(a)[1], b.shape == a.shape[:-1]
    least = rcond or torch.finfo(a.dtype).eps * max(a.shape[-2:])
    solution = _pseudoinverse(a, rtol=least) @ (b[..., None] if is_vector else b)
    rank = (values > least * values[..., :1]).sum(-1)
    return solution[..., 0] if is_vector else solution, a.new_empty(0), rank, a.new_empty(0)


def _triangular_solve(
    b: Tensor, a: Tensor, upper: bool = True, transpose: bool = False, unitriangular: bool = False
) -> tuple[Tensor, Tensor]:
    matrix, upper = (a.mT, not upper) if transpose else (a, upper)
    solution = torch.linalg.solve_triangular(matrix, b, upper=upper, unitriangular=unitriangular)
    return solution, a.expand(*solution.shape[:-2], -1, -1).clone()


def _logit(p: Tensor, eps: float | None = None) -> Tensor:
    p = p if eps is None else p.clamp(eps, 1 - eps)
    return (p / (1 - p)).log()


def _finite(
    x: Tensor, nan: float | None = None, posinf: float | None = None, neginf: float | None = None
) -> Tensor:
    if not x.is_floating_point():
        return x.clone()
    limits = torch.finfo(x.dtype)
    y = x.masked_fill(x.isnan(), nan or 0)
    y = y.masked_fill(x == math.inf, limits.max if posinf is None else posinf)
    return y.masked_fill(x == -math.inf, limits.min if neginf is None else neginf)


def _roll(x: Tensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> Tensor:
    if not dims:
        return _roll(x.reshape(-1), shifts, [0]).view(x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        cut = -shift % max(x.shape[dim], 1)
        x = torch.cat(x.split([cut, x.shape[dim] - cut], dim)[::-1], dim)
    return x


def _multivariate_lgamma(x: Tensor, p: int) -> Tensor:
    halves = torch.arange(p, dtype=x.dtype) / 2
    return (x[..., None] - halves).lgamma().sum(-1) + p * (p - 1) / 4 * math.log(math.pi)


def _pairwise(x: Tensor, p: float = 2) -> Tensor:
    first, second = torch.triu_indices(len(x), len(x), 1)
    return torch.linalg.vector_norm(x[first] - x[second], p, -1)


def _masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    places = (mask.expand(x.shape).reshape(-1).cumsum(0) - 1).clamp(min=0)
    return torch.where(mask, source.reshape(-1)[places].view(x.shape), x)


_IN_TORCH: dict[str, Callable[..., Any]] = {
    "hardtanh": lambda x, min_val=-1, max_val=1: x.clamp(min_val, max_val),
    "var_mean": _variance_and_mean,
    "binary_cross_entropy_with_logits": _cross_entropy_with_logits,
    "repeat": _repeat,
    "diag_embed": _diag_embed,
    "take": lambda x, index: x.reshape(-1)[index.reshape(-1)].view(index.shape),
    "median": _median,
    "topk": _top,
    "_is_all_true": torch.all,
    "_is_any_true": torch.any,
    "nanmedian.default": _median_of_numbers,
    "fmax": lambda a, b: torch.where((a >= b) | b.isnan(), a, b),
    "fmin": lambda a, b: torch.where((a <= b) | b.isnan(), a, b),
    "put": _put,
    "slice_scatter": _with_slice,
    "kthvalue": _kth,
    "bincount": _weighted_counts,
    "masked_scatter": _masked_scatter,
    "_linalg_svd": _svd,
    "linalg_pinv": _pseudoinverse,
    "_pdist_forward": _pairwise,
    "_cdist_forward": _distances,
    "_euclidean_dist": _distances,
    "linalg_lstsq": _least_squares,
    "triangular_solve": _triangular_solve,
    "cholesky": lambda a, upper=False: torch.linalg.cholesky(a, upper=upper),
    "ldexp": lambda x, exponent: x * 2.0 ** exponent.to(x.dtype),
    "signbit": lambda x: (x < 0) | (1 / x < 0),
    "round.decimals": lambda x, decimals: (x * 10.0**decimals).round() / 10.0**decimals,
    # Torch can decompose these too, but its rules take over a second to import.
    "logit": _logit,
    "nan_to_num": _finite,
    "nansum": lambda x, *args, **options: x.masked_fill(x.isnan(), 0).sum(*args, **options),
    "roll": _roll,
    "trace": lambda x: x.diagonal().sum(),
    "mvlgamma": _multivariate_lgamma,
    "lerp": lambda start, end, weight: start + weight * (end - start),
    "addcmul": lambda x, a, b, value=1: x + value * a * b,
    "addcdiv": lambda x, a, b, value=1: x + value * a / b,
}
REWRITES = {name: Operation(in_torch=function) for name, function in _IN_TORCH.items()}
