"""Sums and maxima over the paths h of a chain of states, on plain arrays."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ppmodels.inference.compiler.scan import scan
from ppmodels.inference.compiler.trace import active_tracer
from ppmodels.processes.components import near_largest, relative_weights

FORBIDDEN = -1e30  # −∞ would give NaN gradients
_BLOCK = 256  # steps that are multiplied pairwise at once

Step = tuple[Tensor, ...]


@dataclass(frozen=True)
class Chain:
    """log w(h) = initial[h₀] + Σₜ transition[hₜ₋₁, hₜ] + Σₜ emission_t[hₜ].

    These are log weights, the negatives of potentials, and nothing need be normalised. The dots in
    the shapes broadcast. Emissions are computed a step at a time, while they are in cache.
    """

    initial: Tensor  # (..., states)
    transition: Tensor  # (..., from, to)
    mask: Tensor  # (steps, ...), true up to each sequence's length
    inputs: Step  # each with steps on its first axis
    emit: Callable[..., Tensor] = lambda emission: emission  # from one step's to (..., states)


def log_total(chain: Chain, *, dense: bool = False) -> Tensor:
    """log Σₕ w(h). `dense` promises that no move is forbidden, which allows a faster recursion."""
    if len(chain.mask) > _BLOCK // 2 and active_tracer.get() is None:
        return _pairwise_total(chain)
    gains = _scaled_gains(chain) if dense else _forward(chain)[1]
    return torch.where(chain.mask, gains, 0.0).sum(0)


def state_posteriors(chain: Chain) -> Tensor:
    """p(hₜ = i) under w, of shape (steps, ..., states); 0 past a sequence's end."""
    both = _forward(chain)[0] + _backward(chain)[0]
    return torch.where(chain.mask[..., None], both.softmax(-1), 0.0)


def best_path(chain: Chain) -> Tensor:
    """Viterbi's argmaxₕ w(h), of shape (steps, ...); −1 past a sequence's end."""
    ahead = _backward(chain, best_only=True)[1]
    path = [(chain.initial + ahead[0]).argmax(-1)]
    for rest in ahead[1:]:
        path.append((row_of(chain.transition, path[-1]) + rest).argmax(-1))
    return torch.where(chain.mask, torch.stack(path), -1)


def as_markov_chain(chain: Chain) -> tuple[Tensor, Tensor]:
    """log p(h₀) and the (steps − 1) matrices log p(hₜ₊₁ | hₜ) whose product is w(h) / Σₕ w(h)."""
    ahead = _backward(chain)[1]
    moves = chain.transition + ahead[1:, ..., None, :]
    return (chain.initial + ahead[0]).log_softmax(-1), moves.log_softmax(-1)


def row_of(table: Tensor, index: Tensor) -> Tensor:
    """table[..., index, :], with the dots broadcast against the shape of `index`."""
    table = table.expand(*index.shape, *table.shape[-2:])
    rows = index[..., None, None].expand(*index.shape, 1, table.shape[-1])
    return table.gather(-2, rows).squeeze(-2)


def _forward(chain: Chain) -> tuple[Tensor, Tensor]:
    """log p(hₜ | steps up to t), and what each step adds to the log total."""

    def step(predicted: Tensor, inputs: Step) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        weights = predicted + chain.emit(*inputs)
        gain = weights.logsumexp(-1)
        filtered = weights - gain[..., None]
        return (filtered[..., None] + chain.transition).logsumexp(-2), (filtered, gain)

    return scan(step, _carry(chain.initial, chain), chain.inputs)[1]


def _scaled_gains(chain: Chain) -> Tensor:
    """The gains of `_forward`, by a product of matrices, with one exponential for each state.

    A state whose share underflows is lost. That is harmless only because every state can be
    entered again from the likeliest one.
    """
    first, first_shift = relative_weights(chain.initial)
    moves, move_shift = relative_weights(chain.transition, (-2, -1))

    def step(predicted: Tensor, inputs: Step) -> tuple[Tensor, Tensor]:
        emission = chain.emit(*inputs)
        shift = near_largest(emission)
        weights = predicted * (emission - shift).exp()
        total = weights.sum(-1, keepdim=True)
        following = (weights[..., None] * moves).sum(-2) * total.reciprocal()
        return following, (total.log() + shift)[..., 0]

    gains = scan(step, _carry(first, chain), chain.inputs)[1]
    steps = torch.arange(len(gains), device=gains.device).view(-1, *[1] * (gains.ndim - 1))
    return gains + torch.where(steps == 0, first_shift, move_shift)


def _pairwise_total(chain: Chain) -> Tensor:
    """`log_total` in few large operations, for long sequences where the loop is not compiled."""
    states = torch.arange(chain.initial.shape[-1], device=chain.initial.device)
    stay = torch.where(states[:, None] == states, 0.0, FORBIDDEN)
    weights, total = chain.initial + chain.emit(*(x[0] for x in chain.inputs)), stay[0, 0]
    blocks = (x[1:].split(_BLOCK) for x in (chain.mask, *chain.inputs))
    for is_real, *inputs in zip(*blocks, strict=True):
        steps = chain.transition + chain.emit(*inputs)[..., None, :]
        steps = torch.where(is_real[..., None, None], steps, stay)
        while len(steps) > 1:
            products = (steps[:-1:2, ..., None] + steps[1::2, ..., None, :, :]).logsumexp(-2)
            steps = torch.cat([products, steps[-1:]]) if len(steps) % 2 else products
        weights = (weights[..., None] + steps[0]).logsumexp(-2)
        gain = weights.logsumexp(-1)
        weights, total = weights - gain[..., None], total + gain
    return total


def _backward(chain: Chain, *, best_only: bool = False) -> tuple[Tensor, Tensor]:
    """The log weight of all that follows hₜ = i, up to a constant: without step t, and with it."""

    def step(future: Tensor, now: Step) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        is_real, *inputs = now
        ahead = chain.emit(*inputs) + future
        onward = chain.transition + ahead[..., None, :]
        earlier = onward.amax(-1) if best_only else onward.logsumexp(-1)
        earlier = earlier - earlier.amax(-1, keepdim=True)
        return torch.where(is_real[..., None], earlier, 0.0), (future, ahead)

    end = _carry(chain.initial.new_zeros(*chain.mask.shape[1:], 1), chain)
    future, ahead = scan(step, end, tuple(x.flip(0) for x in (chain.mask, *chain.inputs)))[1]
    return future.flip(0), ahead.flip(0)


def _carry(start: Tensor, chain: Chain) -> Tensor:
    """`start`, broadcast to the shape that a step gives it."""
    emission = chain.emit(*(x[0] for x in chain.inputs))
    return torch.broadcast_tensors(start, chain.initial, chain.transition[..., 0], emission)[0]
