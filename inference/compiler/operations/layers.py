"""ATen's activations, normalisations, embeddings and attention, in terms of the graph's."""

import math
from collections.abc import Sequence
from typing import Any

from ..ir.graph import Array, Operand, apply, literal, polynomial, where, with_slopes
from ..ir.reshaping import merged, split_view
from ..ir.structure import lower_triangle, matmul, total
from .declaration import Operation, on_graph
from .indexing import looked_up, within
from .pointwise import exp, log, maximum, minimum, sigmoid, softplus, sqrt
from .reductions import finite_shift

# Abramowitz and Stegun 7.1.26: erfc(x) is exp(−x²) times this in 1 / (1 + px), to 1.5e-7.
_ERFC_P = 0.3275911
_ERFC = (0, 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)


# Stated slopes also say that a function is continuous, so its kinks need no test for a jump.
def _leaky_relu(x: Array, negative_slope: float = 0.01) -> Array:
    slope = where(x > 0, 1, literal(negative_slope, x.dtype))
    return with_slopes(x * slope, (x, slope))


def _prelu(x: Array, weight: Array) -> Array:
    slope = where(x > 0, 1, weight)
    return with_slopes(x * slope, (x, slope), (weight, minimum(x, 0)))


def _elu(x: Array, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Array:
    below, factor = minimum(x, 0) * input_scale, alpha * scale
    value = where(x > 0, x * scale, apply("expm1", below) * factor)
    return with_slopes(value, (x, where(x > 0, scale, exp(below) * (factor * input_scale))))


def _gelu(x: Array, *, approximate: str = "none") -> Array:
    if approximate == "tanh":
        inner = math.sqrt(2 / math.pi) * (x + 0.044715 * (x * x * x))
        return 0.5 * x * (1 + apply("tanh", inner))
    bell = exp(-0.5 * (x * x))
    if x.dtype == "float32":  # the C library's erf takes one lane at a time
        t = 1 / (1 + abs(x) * (_ERFC_P * math.sqrt(0.5)))
        tail = bell * polynomial(t, [c / 2 for c in _ERFC])
        below = where(x < 0, tail, 1 - tail)
    else:
        below = 0.5 * apply("erfc", x * -math.sqrt(0.5))
    return with_slopes(x * below, (x, below + x * bell * (1 / math.sqrt(2 * math.pi))))


def _hardsigmoid(x: Array) -> Array:
    sixth = literal(1 / 6, x.dtype)
    return with_slopes(minimum(maximum(x + 3, 0), 6) * sixth, (x, where(abs(x) < 3, sixth, 0)))


def _glu(x: Array, dim: int = -1) -> Array:
    half = x.shape[dim] // 2
    return x.narrow(dim, 0, half) * sigmoid(x.narrow(dim, half, half))


def _mean(x: Array, axes: Sequence[int]) -> Array:
    return total(x, axes) * (1 / math.prod(x.shape[k] for k in axes))


def _standardised(x: Array, axes: Sequence[int], eps: float) -> tuple[Array, Array, Array]:
    """x at mean 0 and variance 1 along the axes, its mean, and one over its deviation."""
    mean = _mean(x, axes)
    centred = x - mean
    precision = 1 / sqrt(_mean(centred * centred, axes) + eps)
    return centred * precision, mean, precision


def _scaled(x: Array, weight: Operand | None, bias: Array | None) -> Array:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _by_channel(x: Array, *vectors: Array | None) -> list[Any]:
    return [v and v.arrange([0, *[None] * (x.ndim - 2)]) for v in vectors]


def _layer_norm(
    x: Array, shape: Sequence[int], weight: Array | None, bias: Array | None, eps: float
) -> tuple[Array, Array, Array]:
    y, mean, precision = _standardised(x, range(x.ndim - len(shape), x.ndim), eps)
    return _scaled(y, weight, bias), mean, precision


def _group_norm(
    x: Array,
    weight: Array | None,
    bias: Array | None,
    batch: int,
    channels: int,
    places: int,
    groups: int,
    eps: float,
) -> list[Array]:
    grouped = split_view(x, 1, (groups, channels // groups))
    y, *statistics = _standardised(grouped, range(2, grouped.ndim), eps)
    y = _scaled(merged(y, 1, 2), *_by_channel(x, weight, bias))
    return [y, *(statistic.arrange([0, 1]) for statistic in statistics)]


def _batch_norm(
    x: Array,
    weight: Array | None,
    bias: Array | None,
    running_mean: Array | None,
    running_var: Array | None,
    training: bool,
    momentum: float,
    eps: float,
) -> list[Array]:
    weight, bias, mean, variance = _by_channel(x, weight, bias, running_mean, running_var)
    if training:
        y, *statistics = _standardised(x, [0, *range(2, x.ndim)], eps)
        return [_scaled(y, weight, bias), *(statistic.arrange([1]) for statistic in statistics)]
    slope, nothing = (
        _scaled(1 / sqrt(variance + eps), weight, None),
        literal(0, x.dtype).expand((0,)),
    )
    return [_scaled(x - mean, slope, bias), nothing, nothing]


def _weights(scores: Array, axis: int) -> tuple[Array, Array]:
    """A softmax's numerator and denominator. If every score is −∞, their ratio is 0."""
    weights = exp(scores - finite_shift(scores, [axis]))
    sums = total(weights, [axis])
    return weights, with_slopes(maximum(sums, 0.5), (sums, literal(1, sums.dtype)))


def _safe_softmax(x: Array, dim: int, dtype: Any = None) -> Array:
    weights, sums = _weights(x, dim % x.ndim)
    return weights / sums


def _attention(
    query: Array,
    key: Array,
    value: Array,
    dropout_p: float = 0,
    is_causal: bool = False,
    *,
    attn_mask: Array | None = None,
    scale: float | None = None,
) -> tuple[Array, Array]:
    """The axes are rows, heads, steps and features. Several heads may share keys and values."""
    heads = key.shape[1], query.shape[1] // key.shape[1]
    scale = 1 / math.sqrt(query.shape[-1]) if scale is None else scale
    scores = matmul(split_view(query, 1, heads), key.unsqueeze(2).T) * scale
    if attn_mask is not None:
        scores += split_view(attn_mask.expand((*query.shape[:-1], key.shape[2])), 1, heads)
    if is_causal:
        scores = where(lower_triangle(scores.shape), scores, -math.inf)
    weights, sums = _weights(scores, scores.ndim - 1)
    log_sums = (log(sums) + finite_shift(scores, [scores.ndim - 1])).select(-1, 0)
    return merged(matmul(weights, value.unsqueeze(2)) / sums, 1, 2), merged(log_sums, 1, 2)


LAYERS = {
    **on_graph(
        {
            "leaky_relu": _leaky_relu,
            "_prelu_kernel": _prelu,
            "elu": _elu,
            "celu": lambda x, alpha=1.0: _elu(x, alpha, 1, 1 / alpha),
            "gelu": _gelu,
            "silu": lambda x: x * sigmoid(x),
            "mish": lambda x: x * apply("tanh", softplus(x)),
            "hardsigmoid": _hardsigmoid,
            "hardswish": lambda x: x * _hardsigmoid(x),
            "glu": _glu,
            "native_layer_norm": _layer_norm,
            "native_group_norm": _group_norm,
            "native_batch_norm": _batch_norm,
            "_safe_softmax": _safe_softmax,
        }
    ),
    # Its options change only torch's gradient. Ours is always that of the value.
    "embedding": Operation(
        lambda table, index, *options: looked_up(table, index),
        in_range=lambda table, index, *options: within(index, 0, table.shape[0]),
    ),
    "_scaled_dot_product_flash_attention_for_cpu": Operation(
        _attention, is_random=lambda query, key, value, dropout_p=0, *rest, **options: dropout_p > 0
    ),
}
