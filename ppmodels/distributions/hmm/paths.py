"""Sums and maxima over the paths h of a chain of states, on plain arrays."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ppmodels.distributions.log_weights import near_largest, relative_weights
from ppmodels.inference.compiler.scan import scan
from ppmodels.inference.compiler.trace import active_tracer

FORBIDDEN = -1e30  # −∞ would give NaN gradients
_LONG = 128  # steps, past which a Python loop is slower than pairwise products
_TERMS_IN_CACHE = 2**19
_SUMMED_IN_TURN = 256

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
    symbols: Tensor | None = None  # (steps, ...): which row to read, if `emit` gives a table

    @property
    def steps(self) -> Step:
        return self.inputs if self.symbols is None else (*self.inputs, self.symbols)

    def emission(self, *now: Tensor) -> Tensor:
        """emission_t, from one step of `steps`."""
        return self.emit(*now) if self.symbols is None else row_of(self.emit(*now[:-1]), now[-1])

    def scaled_emission(self, *now: Tensor) -> tuple[Tensor, Tensor]:
        """exp(emission_t − shift) and the shift. A table is exponentiated before it is read."""
        logs = self.emit(*now[: len(self.inputs)])
        shift = near_largest(logs)
        weights = (logs - shift).exp()
        if self.symbols is not None:
            weights, shift = row_of(weights, now[-1]), row_of(shift, now[-1])
        return weights, shift[..., 0]


def log_total(chain: Chain, *, dense: bool = False) -> Tensor:
    """log Σₕ w(h). `dense` promises that no move is forbidden, which allows a faster recursion."""
    if len(chain.mask) > _LONG and active_tracer.get() is None:
        return _pairwise_total(chain)
    if dense:
        return _scaled_total(chain)
    return _sum_over_steps(torch.where(chain.mask, _forward(chain)[1], 0.0))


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
    index = index.expand(np.broadcast_shapes(index.shape, table.shape[:-2]))
    table = table.expand(*index.shape, *table.shape[-2:])
    rows = index[..., None, None].expand(*index.shape, 1, table.shape[-1])
    return table.gather(-2, rows).squeeze(-2)


def _forward(chain: Chain) -> tuple[Tensor, Tensor]:
    """log p(hₜ | steps up to t), and what each step adds to the log total."""

    def step(predicted: Tensor, inputs: Step) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        weights = predicted + chain.emission(*inputs)
        gain = weights.logsumexp(-1)
        filtered = weights - gain[..., None]
        return (filtered[..., None] + chain.transition).logsumexp(-2), (filtered, gain)

    return scan(step, _carry(chain.initial, chain), chain.steps)[1]


def _scaled_total(chain: Chain) -> Tensor:
    """`log_total` by a product of matrices, with no exponential for a move.

    A state whose share underflows is lost. That is harmless only because every state can be
    entered again from the likeliest one.
    """
    first, first_shift = relative_weights(chain.initial)
    moves, move_shift = relative_weights(chain.transition, (-2, -1))

    def step(predicted: Tensor, inputs: Step) -> tuple[Tensor, Tensor]:
        emission, shift = chain.scaled_emission(*inputs)
        weights = predicted * emission
        total = weights.sum(-1)
        following = (weights[..., None] * moves).sum(-2) * total.reciprocal()[..., None]
        return following, total.log() + shift + move_shift

    def adding_up(carry: Step, now: Step) -> tuple[Step, None]:
        following, gain = step(carry[0], now[1:])
        return (following, carry[1] + torch.where(now[0], gain, 0.0)), None

    first, start = _carry(first, chain), first_shift - move_shift
    shape = torch.Size(np.broadcast_shapes(first.shape[:-1], chain.mask.shape[1:]))
    # A running sum saves storing the gains, unless one pass serves sequences of every length.
    if len(chain.mask) <= _SUMMED_IN_TURN and shape.numel() == first.shape[:-1].numel():
        return scan(adding_up, (first, start.expand(shape)), (chain.mask, *chain.steps))[0][1]
    return start + _sum_over_steps(chain.mask * scan(step, first, chain.steps)[1])


def _sum_over_steps(gains: Tensor) -> Tensor:
    """In runs, since one running sum of 100,000 steps in float32 would be hundreds of nats out."""
    if len(gains) <= _SUMMED_IN_TURN:
        return gains.sum(0)
    runs, rest = divmod(len(gains), _SUMMED_IN_TURN)
    return gains[:rest].sum(0) + gains[rest:].unflatten(0, (runs, -1)).sum(1).sum(0)


def _pairwise_total(chain: Chain) -> Tensor:
    """`log_total` in few large operations, for long sequences where the loop is not compiled."""
    states = torch.arange(chain.initial.shape[-1], device=chain.initial.device)
    stay = torch.where(states[:, None] == states, 0.0, FORBIDDEN)
    weights = _carry(chain.initial + chain.emission(*(x[0] for x in chain.steps)), chain)
    total = stay[0, 0]
    length = max(_TERMS_IN_CACHE // (weights.numel() * len(states)), 1)
    blocks = (x[1:].split(length) for x in (chain.mask, *chain.steps))
    for is_real, *inputs in zip(*blocks, strict=True):
        steps = chain.transition + chain.emission(*inputs)[..., None, :]
        steps = torch.where(is_real[..., None, None], steps, stay)
        steps = steps.movedim(0, -1)  # torch is quick only along a long last axis
        while steps.shape[-1] > 1:
            early, late = steps[..., :-1:2].contiguous(), steps[..., 1::2].contiguous()
            products = (early[..., None, :] + late[..., None, :, :, :]).logsumexp(-3)
            shift = near_largest(products, (-3, -2))  # small numbers keep their digits
            products, total = products - shift, total + shift.sum((-3, -2, -1))
            steps = torch.cat([products, steps[..., 2 * early.shape[-1] :]], -1)
        weights = (weights[..., None] + steps[..., 0]).logsumexp(-2)
        gain = weights.logsumexp(-1)
        weights, total = weights - gain[..., None], total + gain
    return total


def _backward(chain: Chain, *, best_only: bool = False) -> tuple[Tensor, Tensor]:
    """The log weight of all that follows hₜ = i, up to a constant: without step t, and with it."""

    def step(future: Tensor, now: Step) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        is_real, *inputs = now
        ahead = chain.emission(*inputs) + future
        onward = chain.transition + ahead[..., None, :]
        earlier = onward.amax(-1) if best_only else onward.logsumexp(-1)
        earlier = earlier - earlier.amax(-1, keepdim=True)
        return torch.where(is_real[..., None], earlier, 0.0), (future, ahead)

    end = _carry(chain.initial.new_zeros(*chain.mask.shape[1:], 1), chain)
    future, ahead = scan(step, end, tuple(x.flip(0) for x in (chain.mask, *chain.steps)))[1]
    return future.flip(0), ahead.flip(0)


def _carry(start: Tensor, chain: Chain) -> Tensor:
    """`start`, broadcast to the shape that a step gives it."""
    emission = chain.emission(*(x[0] for x in chain.steps))
    return torch.broadcast_tensors(start, chain.initial, chain.transition[..., 0], emission)[0]
