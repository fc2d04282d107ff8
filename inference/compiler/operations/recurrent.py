"""ATen's recurrent layers, each as one loop forwards in time and one backwards.

The loops hold only what depends on the step before. The products with the inputs, and the
gradients of the weights, are taken over all the steps at once, outside them.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from operator import add
from typing import Any, NamedTuple

import numpy as np

from ...errors import NotLowerable
from ..ir.graph import Array, Operand, apply, data, literal, placeholder, where, with_backward
from ..ir.reshaping import merged
from ..ir.structure import concatenate, matmul, scan, total
from .declaration import Operation
from .indexing import looked_up

tanh = partial(apply, "tanh")

State = list[Array]  # the hidden units, and then an LSTM's memory


class _Cell(NamedTuple):
    """One step, from the two affine maps: `given` of the input, and `recalled` of the state."""

    # (given, recalled, state) → the next state, and what the backward step needs
    forward: Callable[[Array, Array, State], tuple[State, list[Array]]]
    # (the next state's cotangent, state, what was saved) → those of given, recalled and state
    backward: Callable[[State, State, list[Array]], tuple[Array, Array, list[Operand]]]


def _gate(x: Array) -> Array:
    return 0.5 * tanh(0.5 * x) + 0.5


def _parts(x: Array, count: int) -> list[Array]:
    # A bias is added in the same loop as the rest. It stays whole, or its gradient would be lost.
    terms, size = x.operands() if x.node.op == "add" else [x], x.shape[-1] // count
    return [reduce(add, (term.narrow(-1, k * size, size) for term in terms)) for k in range(count)]


def _plain_cell(activation: str, slope: Callable[[Array, Array], Array]) -> _Cell:
    def forward(given: Array, recalled: Array, state: State) -> tuple[State, list[Array]]:
        hidden = apply(activation, given + recalled)
        return [hidden], [hidden]

    def backward(g: State, state: State, saved: list[Array]) -> Any:
        flow = slope(g[0], saved[0])
        return flow, flow, [0]

    return _Cell(forward, backward)


def _gru_forward(given: Array, recalled: Array, state: State) -> tuple[State, list[Array]]:
    x, h = _parts(given, 3), _parts(recalled, 3)
    reset, keep = _gate(x[0] + h[0]), _gate(x[1] + h[1])
    admitted = reset * h[2]
    new = tanh(x[2] + admitted)
    return [new + keep * (state[0] - new)], [reset, keep, admitted, new]


def _gru_backward(g: State, state: State, saved: list[Array]) -> Any:
    reset, keep, admitted, new = saved
    kept = g[0] * keep
    to_new = (g[0] - kept) * (1 - new * new)
    gates = [to_new * admitted * (1 - reset), kept * (state[0] - new) * (1 - keep)]
    return concatenate([*gates, to_new], 1), concatenate([*gates, to_new * reset], 1), [kept]


def _lstm_forward(given: Array, recalled: Array, state: State) -> tuple[State, list[Array]]:
    sums = [x + h for x, h in zip(_parts(given, 4), _parts(recalled, 4), strict=True)]
    write, keep, new, read = _gate(sums[0]), _gate(sums[1]), tanh(sums[2]), _gate(sums[3])
    memory = keep * state[1] + write * new
    shown = tanh(memory)
    return [read * shown, memory], [write, keep, new, read, shown]


def _lstm_backward(g: State, state: State, saved: list[Array]) -> Any:
    write, keep, new, read, shown = saved
    to_memory = g[1] + g[0] * read * (1 - shown * shown)
    written, kept = to_memory * write, to_memory * keep
    gates = [
        written * new * (1 - write),
        kept * state[1] * (1 - keep),
        written * (1 - new * new),
        g[0] * read * shown * (1 - read),
    ]
    flow = concatenate(gates, 1)
    return flow, flow, [0, kept]


_CELLS = {
    "rnn_tanh": _plain_cell("tanh", lambda g, y: g * (1 - y * y)),
    "rnn_relu": _plain_cell("relu", lambda g, y: where(y <= 0, 0, g)),
    "gru": _Cell(_gru_forward, _gru_backward),
    "lstm": _Cell(_lstm_forward, _lstm_backward),
}


def _affine(x: Array, weight: Array, bias: Array | None) -> Array:
    return matmul(x, weight.T) if bias is None else matmul(x, weight.T) + bias


def _slots(stacks: Sequence[Array]) -> list[Array]:
    return [placeholder(x.shape[1:], x.dtype) for x in stacks]


def _outer_sum(g: Array, x: Array) -> Array:
    """Σ g xᵀ over the rows and the steps."""
    g, x = g.move(0, 1), x.move(0, 1)
    return total(g.unsqueeze(-1) * x.unsqueeze(-2), [0, 1]).arrange([2, 3])


def _through_time(
    cell: _Cell,
    given: Array,
    starts: State,
    weight: Array,
    biases: Sequence[Array],
    projection: Array | None,
    is_live: Array | None,
) -> tuple[Array, State]:
    """The hidden units at every step, as (steps, rows, units), and the last state.

    Where a step of a row is not live, its state stands still.
    """
    (length, rows, _), masks = given.shape, [] if is_live is None else [is_live]
    step, *live = _slots([given, *masks])

    def if_live(chosen: Sequence[Operand], others: Sequence[Operand]) -> list[Any]:
        pairs = zip(chosen, others, strict=True)
        return [where(live[0], *pair) for pair in pairs] if live else list(chosen)

    state = [placeholder(x.shape, x.dtype) for x in starts]
    maps = [step, matmul(state[0], weight.T)]
    maps = list(map(add, maps, biases)) if biases else maps
    (unprojected, *rest), saved = cell.forward(maps[0], maps[1], state)
    hidden = unprojected if projection is None else matmul(unprojected, projection.T)
    moved = if_live([hidden, *rest], state)
    finals, (outputs, shown, *history) = scan(
        length,
        list(zip(state, starts, moved, strict=True)),
        list(zip([step, *live], [given, *masks], strict=True)),
        [moved[0], unprojected, *state, *saved],
        rows,
    )

    def pull(to_outputs: Array, to_memory: Sequence[Array]) -> list[Array]:
        arriving, *past = _slots([to_outputs, *history])
        stacks = [x.flip(0) for x in (to_outputs, *history, *masks)]
        g = [placeholder(x.shape, x.dtype) for x in starts]
        to_state = [g[0] + arriving, *g[1:]]
        to_hidden, *to_rest = if_live(to_state, [0] * len(g))
        inner = to_hidden if projection is None else matmul(to_hidden, projection)
        to_given, to_recalled, direct = cell.backward([inner, *to_rest], past, past[len(g) :])
        updates = if_live([matmul(to_recalled, weight) + direct[0], *direct[1:]], to_state)
        to_starts, flows = scan(
            length,
            list(zip(g, [zero, *to_memory], updates, strict=True)),
            list(zip([arriving, *past, *live], stacks, strict=True)),
            list(kinds := dict.fromkeys([to_given, to_recalled, to_hidden])),
            rows,
        )
        stacked = {kind: x.flip(0) for kind, x in zip(kinds, flows, strict=True)}
        found = [stacked[to_given], *to_starts, _outer_sum(stacked[to_recalled], history[0])]
        for kind in (to_given, to_recalled)[: len(biases)]:
            found.append(total(stacked[kind], [0, 1]).arrange([2]))
        return found + ([] if projection is None else [_outer_sum(stacked[to_hidden], shown)])

    zero = literal(0, given.dtype)
    inputs = [x for x in (given, *starts, weight, *biases, projection) if x is not None]
    outputs = with_backward(outputs, inputs, lambda g: pull(g, [zero] * len(rest)))
    unused = zero.expand(outputs.shape)
    memory = [with_backward(x, inputs, lambda g: pull(unused, [g])) for x in finals[1:]]
    return outputs, [outputs.select(0, length - 1), *memory]


def _layers(
    cell: _Cell,
    x: Array,
    hx: Array | State,
    params: Sequence[Array],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
    is_live: Array | None = None,
) -> list[Array]:
    starts, directions = hx if isinstance(hx, list) else [hx], 1 + bidirectional
    each = len(params) // (num_layers * directions)
    x, finals = x.move(0, 1) if batch_first else x, []
    for layer in range(num_layers):
        outputs = []
        for is_reversed in range(directions):
            k = layer * directions + is_reversed
            of_input, of_state, *others = params[k * each : (k + 1) * each]
            biases, projection = others[: 2 * has_biases], others[2 * has_biases :]
            given = matmul(x, of_input.T)
            y, final = _through_time(
                cell,
                given.flip(0) if is_reversed else given,
                [start.select(0, k) for start in starts],
                of_state,
                biases,
                projection[0] if projection else None,
                is_live and (is_live.flip(0) if is_reversed else is_live),
            )
            outputs.append(y.flip(0) if is_reversed else y)
            finals.append([part.unsqueeze(0) for part in final])
        x = _joined(outputs, 2)
    states = (_joined(parts, 0) for parts in zip(*finals, strict=True))
    return [x.move(0, 1) if batch_first else x, *states]


def _packed_layers(cell: _Cell, x: Array, counts: Array, *rest: Any) -> list[Array]:
    """x holds one step's rows after another's. They are padded for the loop, and packed again."""
    if not counts.is_constant:
        raise NotLowerable("lengths that are not data")
    is_live = np.arange(counts.numpy()[0]) < counts.numpy()[:, None]
    padded = looked_up(x, data(is_live.cumsum().reshape(is_live.shape) - 1, "float64"))
    y, *states = _layers(cell, padded, *rest, False, data(is_live[..., None], "bool"))  # type: ignore[call-arg]
    return [looked_up(merged(y, 0, 2), data(np.flatnonzero(is_live), "float64")), *states]


def _joined(parts: Sequence[Array], axis: int) -> Array:
    return concatenate(parts, axis) if len(parts) > 1 else parts[0]


def _one_step(
    cell: _Cell,
    x: Array,
    hx: Array | State,
    w_ih: Array,
    w_hh: Array,
    b_ih: Array | None = None,
    b_hh: Array | None = None,
) -> State:
    state = hx if isinstance(hx, list) else [hx]
    return cell.forward(_affine(x, w_ih, b_ih), _affine(state[0], w_hh, b_hh), state)[0]


def _drops_out(first: int, *args: Any) -> bool:
    num_layers, dropout, train = args[first : first + 3]
    return train and dropout > 0 and num_layers > 1


RECURRENT = {
    **{
        f"{name}.{form}": Operation(partial(rule, cell), is_random=partial(_drops_out, first))
        for name, cell in _CELLS.items()
        for form, rule, first in (("input", _layers, 4), ("data", _packed_layers, 5))
    },
    **{f"{name}_cell": Operation(partial(_one_step, cell)) for name, cell in _CELLS.items()},
}
# Torch would take these apart before the tracer saw them.
FUSED = frozenset({*_CELLS, *(f"{name}_cell" for name in _CELLS)})
