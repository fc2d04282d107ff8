"""A user's `autograd.Function` keeps its own backward pass, which is traced with the model."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import Function, FunctionCtx, _SingleLevelFunction

from ..ir.graph import Array, distinct, with_backward
from ..ir.structure import total
from .tracer import Tracer, active_tracer

# Their backward passes guard against NaN at a cost in accuracy, and the graph's need not.
_LIBRARIES = ("torch.", "pyro.", "ppmodels.")


class _Context(FunctionCtx):
    needs_input_grad: tuple[bool, ...]
    to_save: tuple[Tensor, ...] = ()
    dirty_tensors: tuple[Tensor, ...] = ()
    non_differentiable: tuple[Tensor, ...] = ()

    @property
    def saved_tensors(self) -> Sequence[Tensor]:
        return self.to_save


@contextmanager
def users_backward() -> Iterator[None]:
    """No mode sees `apply`, so it is replaced. Use this inside `isolated`, which holds a lock."""
    _SingleLevelFunction.apply = classmethod(_apply)  # type: ignore[attr-defined]
    try:
        yield
    finally:
        del _SingleLevelFunction.apply  # type: ignore[attr-defined]


def _apply(function: Any, *args: Any, **kwargs: Any) -> Any:
    tracer = active_tracer.get()
    has_backward = function.backward is not Function.backward
    is_own = has_backward and not function.__module__.startswith(_LIBRARIES)
    if tracer is None or not is_own or not any(x in tracer.memory for x in args):
        return super(_SingleLevelFunction, function).apply(*args, **kwargs)  # type: ignore[misc]
    context = _Context()
    context.needs_input_grad = tuple(x in tracer.memory and x.is_floating_point() for x in args)
    varying = [k for k, is_needed in enumerate(context.needs_input_grad) if is_needed]
    inputs = {k: distinct("cast", tracer.read(args[k])) for k in varying}
    given = [tracer.stand_in(x, inputs[k]) if k in inputs else x for k, x in enumerate(args)]
    if function.setup_context is Function.setup_context:
        result = function.forward(context, *given, **kwargs)
    else:
        result = function.forward(*given, **kwargs)
        function.setup_context(context, tuple(given), result)
    if context.dirty_tensors:
        tracer.refuse(f"{function.__name__} overwrites its arguments")

    outputs = list(result) if isinstance(result, tuple) else [result]
    zeros = [torch.zeros_like(y) if isinstance(y, Tensor) else None for y in outputs]
    for k, y in enumerate(outputs):
        if y not in tracer.memory or not y.is_floating_point():
            continue
        cotangent, slot = tracer.variable(torch.ones_like(y))
        flows = {}
        if not any(y is x for x in context.non_differentiable):
            with _without_decisions(tracer):
                found = function.backward(context, *zeros[:k], cotangent, *zeros[k + 1 :])
            found = found if isinstance(found, tuple | list) else [found]
            flows = {x: tracer.read(found[j]) for j, x in inputs.items() if found[j] is not None}
        pull = _Bound(slot, [_summed_to(flow, x) for x, flow in flows.items()])
        value = with_backward(tracer.read(y), list(flows), pull, is_continuous=False)
        outputs[k] = tracer.stand_in(y, value)
    return tuple(outputs) if isinstance(result, tuple) else outputs[0]


@contextmanager
def _without_decisions(tracer: Tracer) -> Iterator[None]:
    """The cotangent is not known where a path is chosen, so nothing may depend on it there."""
    decisions, tracer.decisions = tracer.decisions, None
    count = len(tracer.lowering.requirements)
    yield
    tracer.decisions = decisions
    del tracer.lowering.requirements[count:]


def _summed_to(flow: Array, x: Array) -> Array:
    """Autograd adds up a gradient over the axes along which its argument was broadcast."""
    extra = flow.ndim - x.ndim
    axes = [k for k in range(flow.ndim) if k < extra or x.shape[k - extra] == 1]
    return total(flow, axes).arrange(range(extra, flow.ndim))


class _Bound:
    """Flows that were traced from a placeholder, which becomes the cotangent once that is known."""

    def __init__(self, slot: Array, flows: list[Array]) -> None:
        self._slot, self._flows = slot.node, flows

    def __call__(self, g: Array) -> list[Array]:
        self._slot.op, self._slot.args, self._slot.detail = "cast", (g.squeeze(),), ()
        return self._flows
