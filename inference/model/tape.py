"""Record the ATen calls that a function makes, to replay them without its Python, or `vmap`'s.

What depends neither on the arguments nor on chance is computed once, copies to a GPU included.
"""

import operator
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from ..errors import NotTraceable

Replay = Callable[..., Sequence[Tensor]]

aten = torch.ops.aten
_SAME_ELEMENTS = {
    aten.reshape.default,
    aten.expand.default,
    aten.alias.default,
    aten.detach.default,
}
_EXPORTS = {Tensor.tolist, Tensor.numpy, Tensor.__array__}
_INDEXING = {aten.index.Tensor, aten.index_put.default, aten.index_put_.default}
# Called as methods, these cost a fraction of what `torch.ops` does.
_METHODS = {getattr(aten, name).Tensor for name in ("add", "sub", "mul", "div")}
_METHODS |= {getattr(aten, name).default for name in ("reshape", "expand", "permute", "unsqueeze")}
_METHODS |= {getattr(aten, name).default for name in ("neg", "exp", "log", "tanh", "mm", "bmm")}
_METHODS |= {aten.sum.dim_IntList, aten.transpose.int, aten.select.int, aten.pow.Tensor_Scalar}
_active: ContextVar["_Tape | None"] = ContextVar("active_tape", default=None)


class DispatchMode(TorchDispatchMode):
    """The base of the modes that watch ATen operations."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first operation would import torch's compiler, which takes seconds


def is_being_recorded(z: Tensor) -> bool:
    """Whether z stands for many points: in a trace, on a tape or under `vmap`."""
    is_wrapped = torch._C._functorch.is_functorch_wrapped_tensor(z)
    return is_wrapped or bool(torch._C._len_torch_dispatch_stack())


def needs_vmap_rules() -> bool:
    """Whether the code that is running is under `torch.func`, or on a tape that will be."""
    return _active.get() is not None or torch._C._are_functorch_transforms_active()


class _Call(NamedTuple):
    function: Any
    args: Any  # (args, kwargs), with a _Use for each tensor
    result: Any
    written: Tensor | None


class _Use:
    """A tensor as one call saw it: a later call may change its shape in place."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.as_seen = tensor, tensor.detach()


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def _tensors(tree: Any) -> list[Tensor]:
    return [x for x in tree_leaves(tree) if isinstance(x, Tensor)]


def _index_fill(x: Tensor, dim: int, index: Tensor, value: Tensor | float) -> Tensor:
    rows = x.movedim(dim, -1)
    is_hit = x.new_zeros(rows.shape[-1:], dtype=torch.bool)
    is_hit = is_hit.index_put((index.reshape(-1),), is_hit.new_ones(()))
    value = value.to(x.dtype) if isinstance(value, Tensor) else x.new_full((), value)
    return torch.where(is_hit, value, rows).movedim(-1, dim).contiguous()


def _embedding(table: Tensor, index: Tensor, *options: Any) -> Tensor:
    return table.index_select(0, index.reshape(-1)).view(*index.shape, table.shape[1])


# Under `vmap`, torch's own versions can reach into another chain's values.
_REPLACED: dict[Any, Callable[..., Tensor]] = {
    aten.index_fill: _index_fill,
    aten.index_fill_: _index_fill,
    aten.embedding: _embedding,
}


class _Tape(DispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[_Call] = []

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        with torch._C.DisableTorchFunction():
            if func._can_decompose():
                with self:
                    return func.decompose(*args, **(kwargs or {}))
            if func.overloadpacket in _REPLACED and args[0].ndim:
                with self:
                    result = _REPLACED[func.overloadpacket](*args)
                    return args[0].copy_(result) if func._schema.is_mutable else result
            if func is aten._efficientzerotensor.default:  # it has no memory, and vmap fails on it
                func = aten.zeros.default
            is_write = func._schema.is_mutable and torch.Tag.inplace_view not in func.tags
            written = (kwargs or {}).get("out", args[0]) if is_write else None
            return self.call(func, args, kwargs or {}, written)

    def call(
        self, function: Any, args: Sequence[Any], kwargs: dict[str, Any], written: Tensor | None
    ) -> Any:
        uses = tree_map_only(Tensor, _Use, (tuple(args), kwargs))
        result = function(*args, **kwargs)
        self.calls.append(_Call(function, uses, result, written))
        return result


class _Exports(TorchFunctionMode):
    """Notes the ways out of torch that the dispatcher never sees."""

    def __init__(self, tape: _Tape) -> None:
        super().__init__()
        self.tape = tape

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in _EXPORTS:
            with _disable_current_modes():
                self.tape.calls.append(_Call(func, ((_Use(args[0]),), {}), None, None))
        return result


def as_one_call(function: Callable[..., Any], *args: Tensor) -> Any:
    """`function(*args)`. A tape that is recording notes the call, and not what is inside it."""
    tape = _active.get()
    if tape is None:
        return function(*args)
    before = len(tape.calls)
    with _disable_current_modes():
        result = tape.call(lambda *args: function(*args), args, {}, None)
    del tape.calls[before:-1]  # exports are noted even with the tape switched off
    return result


def _buffer(values: Tensor, like: Tensor) -> Tensor:
    """A copy to write into; under `vmap`, one for each chain."""
    return like.new_empty_strided(values.shape, values.stride(), dtype=values.dtype).copy_(values)


def _pure_form(function: Any) -> Any:
    packet = getattr(aten, function.overloadpacket.__name__.removesuffix("_"))
    return getattr(packet, function._overloadname)


class _Writer:
    """Turns the calls that depend on the arguments into a graph."""

    def __init__(self, calls: Sequence[_Call], inputs: Sequence[Tensor]) -> None:
        self.graph = fx.Graph()
        self.constants: list[Tensor] = []
        self.device = inputs[0].device
        self.nodes = {id(x): self.graph.placeholder(f"x{k}") for k, x in enumerate(inputs)}
        self.first, self.table = self.nodes[id(inputs[0])], self.graph.placeholder("constants")
        self.written = {_storage(c.written) for c in calls if c.written is not None}
        self.dependent = set(map(_storage, inputs))  # on the arguments, or on chance
        self.varying = set(self.dependent)  # those, and every buffer that is written
        self.effects: set[fx.Node] = set()
        self.shared: dict[Any, fx.Node] = {}
        self.before_reshape: dict[fx.Node, fx.Node] = {}

    def node(self, use: _Use) -> fx.Node:
        if id(use.tensor) in self.nodes:
            return self.nodes[id(use.tensor)]
        return self.constant(use.as_seen)

    def own_copy(self, use: _Use) -> fx.Node:
        """Under `vmap` a random operation wants each operand to have a row for each chain."""
        if id(use.tensor) in self.nodes:
            return self.nodes[id(use.tensor)]
        constant = self.constant(use.as_seen.contiguous())
        return self.graph.call_function(_buffer, (constant, self.first))

    def constant(self, tensor: Tensor) -> fx.Node:
        self.constants.append(tensor.to(self.device))
        return self.graph.call_function(operator.getitem, (self.table, len(self.constants) - 1))

    def add(self, call: _Call) -> None:
        function, outputs = call.function, _tensors(call.result)
        inputs = [x.tensor for x in tree_leaves(call.args) if isinstance(x, _Use)]
        tags = getattr(function, "tags", ())
        is_random = torch.Tag.nondeterministic_seeded in tags
        if is_random or any(_storage(x) in self.dependent for x in inputs):
            if function in _EXPORTS:
                raise NotTraceable(f"{function.__name__}, whose result Python reads")
            self.dependent.update(map(_storage, _tensors([outputs, call.written])))
        if function in _EXPORTS:
            return
        if any(id(x) not in self.nodes and _storage(x) in self.varying for x in inputs):
            raise NotTraceable(f"an operand of {function} that was made out of torch's sight")
        varies = is_random or any(id(x) in self.nodes for x in inputs)
        is_buffer = any(_storage(x) in self.written for x in outputs)
        if not varies and not is_buffer:
            return
        self.varying.update(map(_storage, outputs))
        if call.written is not None and id(call.written) not in self.nodes:
            raise NotTraceable("a write into a tensor that outlives the call")
        args, kwargs = tree_map_only(_Use, self.own_copy if is_random else self.node, call.args)
        masks = (x for x in inputs[1:] if x.dtype == torch.bool and _storage(x) in self.dependent)
        if function is aten.index.Tensor and next(masks, None) is not None:
            raise NotTraceable("a selection whose size depends on the values")
        if function in _INDEXING:
            args = (args[0], self._without_masks(call), *args[2:])
        elif torch.Tag.data_dependent_output in tags or torch.Tag.dynamic_output_shape in tags:
            raise NotTraceable(f"{function}, whose result Python reads")
        is_scatter = call.written is not None and "scatter" in str(function)
        if is_scatter or torch.Tag.inplace_view in tags:
            function = _pure_form(function)  # vmap has no rule for these in place
        if function in (aten.view.default, aten._unsafe_view.default) and not is_buffer:
            function = aten.reshape.default  # vmap may lay the operand out differently

        if is_random or is_buffer or any(_storage(x) in self.written for x in inputs):
            node = self._emit(function, args, kwargs)
        elif function in _SAME_ELEMENTS and call.result.shape == call.args[0][0].as_seen.shape:
            node = args[0]
        else:
            if function is aten.reshape.default:
                args = (self.before_reshape.get(args[0], args[0]), args[1])
            key = function, str(args), str(kwargs)
            node = self.shared[key] = self.shared.get(key) or self._emit(function, args, kwargs)
            if function is aten.reshape.default:
                self.before_reshape[node] = args[0]
        if is_random:
            self.effects.add(node)
        if call.written is not None:
            if function is not call.function:
                node = self.graph.call_function(aten.copy_.default, (args[0], node))
            self.effects.add(node)
        elif not varies:
            node = self.graph.call_function(_buffer, (node, self.first))
        if isinstance(call.result, Tensor):
            self.nodes[id(call.result)] = node
        elif outputs:
            for k, x in enumerate(call.result):
                self.nodes[id(x)] = self.graph.call_function(operator.getitem, (node, k))

    def _emit(self, function: Any, args: Any, kwargs: dict[str, Any]) -> fx.Node:
        if function in _METHODS and isinstance(args[0], fx.Node):
            return self.graph.call_method(function.overloadpacket.__name__, args, kwargs)
        return self.graph.call_function(function, args, kwargs)

    def _without_masks(self, call: _Call) -> list[fx.Node | None]:
        """Positions in place of fixed masks, which a GPU would have to count at every call."""
        indices: list[fx.Node | None] = []
        for use in call.args[0][1]:
            if use is None or use.tensor.dtype != torch.bool or id(use.tensor) in self.nodes:
                indices.append(use and self.node(use))
            else:
                indices.extend(map(self.constant, use.as_seen.nonzero(as_tuple=True)))
        return indices

    def finish(self, outputs: Sequence[Tensor]) -> Replay:
        last = self.graph.output(tuple(self.node(_Use(x)) for x in outputs))
        for node in reversed(list(self.graph.nodes)):
            if not (node.users or node is last or node.op == "placeholder" or node in self.effects):
                self.graph.erase_node(node)
        forward, constants = fx.GraphModule(torch.nn.Module(), self.graph).forward, self.constants
        return lambda *inputs: forward(*inputs, constants)


def record(function: Replay, *examples: Tensor) -> Replay:
    """`function`, which must not branch on its arguments, for any tensors like the examples."""
    inputs = [x.detach().clone(memory_format=torch.contiguous_format) for x in examples]
    tape = _Tape()
    token = _active.set(tape)
    try:
        with _Exports(tape), tape:
            outputs = function(*inputs)
    finally:
        _active.reset(token)
    writer = _Writer(tape.calls, inputs)
    for call in tape.calls:
        writer.add(call)
    return writer.finish(outputs)
