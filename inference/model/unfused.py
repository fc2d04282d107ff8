"""Torch's fused layers, in operations that `vmap` has rules for.

They stand in only while the model is recorded or vectorised. An eager run keeps torch's own
kernels, so it remains an independent check of every build.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from .isolation import isolated

State = list[Tensor]  # the hidden units, and then an LSTM's memory
Cell = Callable[[Tensor, Tensor, State], State]  # from the affine maps of the input and the state


def _gru(given: Tensor, recalled: Tensor, state: State) -> State:
    x, h = given.chunk(3, -1), recalled.chunk(3, -1)
    new = (x[2] + (x[0] + h[0]).sigmoid() * h[2]).tanh()
    return [new + (x[1] + h[1]).sigmoid() * (state[0] - new)]


def _lstm(given: Tensor, recalled: Tensor, state: State) -> State:
    write, keep, new, read = (given + recalled).chunk(4, -1)
    memory = keep.sigmoid() * state[1] + write.sigmoid() * new.tanh()
    return [read.sigmoid() * memory.tanh(), memory]


_CELLS: dict[str, Cell] = {
    "rnn_tanh": lambda given, recalled, state: [(given + recalled).tanh()],
    "rnn_relu": lambda given, recalled, state: [(given + recalled).relu()],
    "gru": _gru,
    "lstm": _lstm,
}


def _one_step(
    cell: Cell, x: Tensor, hx: Any, w_ih: Tensor, w_hh: Tensor, b_ih: Any = None, b_hh: Any = None
) -> Any:
    state = [hx] if isinstance(hx, Tensor) else list(hx)
    state = cell(F.linear(x, w_ih, b_ih), F.linear(state[0], w_hh, b_hh), state)
    return state[0] if isinstance(hx, Tensor) else tuple(state)


def _direction(
    cell: Cell, x: Tensor, counts: Sequence[int], state: State, weights: Sequence[Any], order: int
) -> tuple[Tensor, State]:
    """x holds one step's rows after another's. Sequences that have ended keep their state."""
    of_input, of_state, input_bias, state_bias, *projection = weights
    outputs = []
    for given in F.linear(x, of_input, input_bias).split(list(counts))[::order]:
        count, is_full = len(given), len(given) == len(state[0])
        moving = state if is_full else [part[:count] for part in state]
        hidden, *rest = cell(given, F.linear(moving[0], of_state, state_bias), moving)
        outputs.append(F.linear(hidden, *projection) if projection else hidden)
        pairs = zip([outputs[-1], *rest], state, strict=True)
        state = [new if is_full else torch.cat([new, old[count:]]) for new, old in pairs]
    return torch.cat(outputs[::order]), state


def _packed_layers(
    cell: Cell,
    x: Tensor,
    counts: Sequence[int],
    hx: Any,
    params: Sequence[Tensor],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
) -> tuple[Tensor, ...]:
    starts, finals = [hx] if isinstance(hx, Tensor) else hx, list[State]()
    each = len(params) // len(starts[0])
    for layer in range(num_layers):
        x, outputs = F.dropout(x, dropout, train and layer > 0), []
        for order in (1, -1)[: 1 + bidirectional]:
            k = len(finals)
            own = params[k * each : (k + 1) * each]
            weights = own if has_biases else [*own[:2], None, None, *own[2:]]
            y, final = _direction(cell, x, counts, [start[k] for start in starts], weights, order)
            outputs.append(y)
            finals.append(final)
        x = torch.cat(outputs, -1)
    return x, *map(torch.stack, zip(*finals, strict=True))


def _layers(cell: Cell, x: Tensor, *args: Any) -> tuple[Tensor, ...]:
    if not isinstance(args[2], bool):
        return _packed_layers(cell, x, args[0].tolist(), *args[1:])
    *args, batch_first = args  # type: ignore[assignment]
    x = x.transpose(0, 1) if batch_first else x
    y, *finals = _packed_layers(cell, x.flatten(0, 1), [x.shape[1]] * len(x), *args)
    y = y.unflatten(0, x.shape[:2])
    return y.transpose(0, 1) if batch_first else y, *finals


def _by_products(attention: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with isolated(), sdpa_kernel(SDPBackend.MATH):  # all threads share that setting
        return attention(*args, **kwargs)


def _pack(x: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    is_live = torch.arange(int(lengths.max()), device=x.device)[:, None] < lengths
    x = x.transpose(0, 1) if batch_first else x
    return x[is_live.nonzero().unbind(1)], is_live.sum(1).cpu()


def _unpack(
    x: Tensor, counts: Tensor, batch_first: bool, fill: float, length: int
) -> tuple[Tensor, Tensor]:
    counts = F.pad(counts, (0, max(length - len(counts), 0)))
    is_live = torch.arange(int(counts[0]), device=x.device) < counts[:, None]
    places = (is_live.flatten().cumsum(0) - 1).view(is_live.shape)
    y = torch.where(is_live.view(*places.shape, *[1] * (x.ndim - 1)), x[places], fill)
    return y.transpose(0, 1) if batch_first else y, is_live.sum(0)


def embedding(index: Tensor, weight: Tensor, **options: Any) -> Tensor:
    """A plain function of the weight. Torch's options would overwrite it, or bend its gradient."""
    return _shortened(F.embedding(index, weight), options["max_norm"], options["norm_type"])


def _shortened(vectors: Tensor, most: float | None, order: float) -> Tensor:
    if most is None:
        return vectors
    lengths = torch.linalg.vector_norm(vectors, order, -1, keepdim=True)
    return vectors * (most / lengths.clamp(min=most))


def plain_bags(
    index: Tensor, weight: Tensor, **options: Any
) -> tuple[list[Tensor], dict[str, Any]]:
    """Arguments with which `embedding_bag`, too, is a plain function of the weight."""
    weight = _shortened(weight, options["max_norm"], options["norm_type"])
    plain = {"max_norm": None, "scale_grad_by_freq": False, "sparse": False}
    return [index, weight], options | plain


def _bags(index: Tensor, weight: Tensor, **options: Any) -> Tensor:
    if index.ndim != 2:
        return F.embedding_bag(index, weight, **options)
    padding, scales = options["padding_idx"], options["per_sample_weights"]
    counts = (index != (-1 if padding is None else padding % len(weight)))[..., None]
    vectors = F.embedding(index, weight)
    if options["mode"] == "max":
        return torch.where(counts.any(1), torch.where(counts, vectors, -torch.inf).amax(1), 0)
    sums = torch.where(counts, vectors if scales is None else vectors * scales[..., None], 0).sum(1)
    return sums / counts.sum(1).clamp(min=1).to(sums.dtype) if options["mode"] == "mean" else sums


def _bilinear(input1: Tensor, input2: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    y = (torch.einsum("...i,oij->...oj", input1, weight) * input2[..., None, :]).sum(-1)
    return y if bias is None else y + bias


PACKING: dict[Any, Callable[..., Any]] = {
    torch._pack_padded_sequence: _pack,
    torch._pad_packed_sequence: _unpack,
}
# Neither `vmap` nor the compiler knows these.
BY_PARTS: dict[Any, Callable[..., Any]] = {**PACKING, F.embedding_bag: _bags, F.bilinear: _bilinear}
# The compiler has rules of its own for these.
UNFUSED: dict[Any, Callable[..., Any]] = {
    **{getattr(torch, name): partial(_layers, cell) for name, cell in _CELLS.items()},
    **{getattr(torch, f"{name}_cell"): partial(_one_step, cell) for name, cell in _CELLS.items()},
    **{
        attention: partial(_by_products, attention)
        for attention in (F.scaled_dot_product_attention, F.multi_head_attention_forward)
    },
    torch._nested_tensor_from_mask_left_aligned: lambda x, mask: False,  # rules out a fused path
}
