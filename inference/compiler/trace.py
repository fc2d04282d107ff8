"""Record a torch function of one chain as a graph, by running it once.

Only what depends on the chain is recorded. Everything else runs in torch and enters as data.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from ..errors import NotLowerable, NotTraceable
from .aten_pointwise import POINTWISE_RULES, trunc
from .aten_structure import STRUCTURE_RULES
from .graph import Array, literal, placeholder
from .memory import Memory, graph_dtype
from .structure import opaque

MAX_OPERATIONS = 20_000

_RULES = POINTWISE_RULES | STRUCTURE_RULES
_INDEXING = {"gather", "scatter", "scatter_add", "index", "index_put", "_index_put_impl"}
_INDEXING |= {"index_select", "index_add"}
_READS_SHAPE_ONLY = {"empty", "zeros", "ones", "full", "empty_strided"}
_LEAVES_TORCH = {"tolist", "numpy", "item", "__array__", "__dlpack__", "data_ptr", "__deepcopy__"}
_LEAVES_TORCH |= {"__bool__", "__float__", "__int__", "__index__", "__complex__"}
_BUILDS_FROM_NUMBERS = {"tensor", "as_tensor", "asarray", "new_tensor", "new"}

active_tracer: ContextVar["Tracer | None"] = ContextVar("active_tracer", default=None)


@cache
def _decompositions() -> dict[Any, Callable[..., Any]]:
    from torch._decomp import core_aten_decompositions  # slow, and most models never need it

    return dict(core_aten_decompositions())


class Tracer(TorchDispatchMode):
    """Sees every ATen operation, and mirrors in the graph those that depend on the chain."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first operation would import torch's compiler, which takes seconds

    def __init__(self) -> None:
        super().__init__()
        self.memory = Memory()
        self._operations = 0

    @contextmanager
    def paused(self) -> Iterator[None]:
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            yield

    def variable(self, example: Tensor) -> tuple[Tensor, Array]:
        """A fresh tensor like the example, and the placeholder that stands for it."""
        slot = placeholder(tuple(example.shape), graph_dtype(example.dtype))
        return self.stand_in(example, slot), slot

    def stand_in(self, example: Tensor, value: Array) -> Tensor:
        with self.paused():
            tensor = example.detach().clone(memory_format=torch.contiguous_format)
            self.memory.write(tensor, value)
        return tensor

    def read(self, tensor: Tensor) -> Array:
        with self.paused():
            return self.memory.read(tensor)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        with torch._C.DisableTorchFunction():
            return self._record(func, args, kwargs or {})

    def _record(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name = func.overloadpacket.__name__
        if func.is_view or name == "_unsafe_view" or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        if name == "_linalg_check_errors" and args[0] in self.memory:
            return None  # a failed factorisation gives NaN instead
        is_random = torch.Tag.nondeterministic_seeded in func.tags
        flat = [x for arg in (*args, *kwargs.values()) for x in _items(arg)]
        if not is_random and (
            not any(x in self.memory for x in flat)
            or name.removeprefix("new_").removesuffix("_like") in _READS_SHAPE_ONLY
        ):
            return func(*args, **kwargs)
        if torch.Tag.data_dependent_output in func.tags:
            raise NotTraceable("Python reads a value that depends on a latent, or branches on it")
        if torch.Tag.dynamic_output_shape in func.tags and name != "index":
            raise NotTraceable(f"the shape of {name}'s result depends on a latent value")

        name = name.removesuffix("_") if func._schema.is_mutable else name
        if name not in _RULES and name not in _WRITES and not is_random:
            if func in _decompositions():
                with self:
                    result = _decompositions()[func](*args, **kwargs)
                if result is not NotImplemented:
                    return result
        # Read first: the operation may overwrite its own operands.
        arrays = {id(x): self.memory.read(x) for x in flat if isinstance(x, Tensor)}
        result = func(*args, **kwargs)
        written = args[0] if result is None and func._schema.is_mutable else result
        outputs = [x for x in _items(written) if isinstance(x, Tensor)]
        values: Sequence[Array | None] = [None] * len(outputs)
        reason = f"the random operation {func}" if is_random else f"the operation {func}"
        self._operations += 1
        if self._operations > MAX_OPERATIONS:
            reason = f"a graph of over {MAX_OPERATIONS:,} operations (see `scan` for long loops)"
        elif outputs and outputs[0].numel() and (name in _RULES or name in _WRITES):
            try:
                values = _items(_lower(name, args, kwargs, arrays, outputs[0]))
            except (NotLowerable, TypeError) as error:
                reason += f" with these arguments ({error})"
        for output, value in zip(outputs, values, strict=True):
            shape, dtype = tuple(output.shape), graph_dtype(output.dtype)
            self.memory.write(output, value or opaque(reason, shape, dtype))
        return result


def _items(x: Any) -> Sequence[Any]:
    return x if isinstance(x, list | tuple) else (x,)


_WRITES: dict[str, Callable[..., Any]] = {
    "copy": lambda target, source, non_blocking=False: source,
    "fill": lambda target, value: (
        value if isinstance(value, Array) else literal(value, target.dtype)
    ),
    "zero": lambda target: literal(0, target.dtype),
}


def _lower(
    name: str, args: Sequence[Any], kwargs: dict[str, Any], arrays: dict[int, Array], output: Tensor
) -> Any:
    def convert(x: Any) -> Any:
        if isinstance(x, list | tuple):
            return [convert(item) for item in x]
        if not isinstance(x, Tensor):
            return x
        is_number = x.is_floating_point() or (x.dtype != torch.bool and name not in _INDEXING)
        is_promoted = is_number and output.is_floating_point()
        return arrays[id(x)].to(graph_dtype(output.dtype)) if is_promoted else arrays[id(x)]

    options = {key: convert(value) for key, value in kwargs.items()}
    if name in _RULES:
        return _RULES[name](*convert(args), **options)
    value = _WRITES[name](*convert(args), **options)
    return value if output.is_floating_point() or output.dtype == torch.bool else trunc(value)


class _Escapes(TorchFunctionMode):
    """Catches the ways out of torch that the dispatcher never sees."""

    def __init__(self, memory: Memory) -> None:
        super().__init__()
        self.memory = memory

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        if name in _LEAVES_TORCH and args[0] in self.memory:
            what = "branches on" if name == "__bool__" else f"calls {name} on"
            raise NotTraceable(f"Python {what} a value that depends on a latent")
        if name in _BUILDS_FROM_NUMBERS:
            given = [*args, *(kwargs or {}).values()]
            lists = [arg for arg in given if isinstance(arg, list | tuple)]
            if any(x in self.memory for x in tree_leaves(lists)):
                raise NotTraceable("it builds a tensor from a list of latents; use torch.stack")
        if name == "__getitem__":
            return self._get_item(args[0], args[1])
        return func(*args, **(kwargs or {}))

    def _get_item(self, tensor: Tensor, index: Any) -> Tensor:
        """Keep a lone integer tensor an index: torch would turn it into a Python number."""
        parts = index if isinstance(index, tuple) else (index,)
        arrays = [part for part in parts if isinstance(part, Tensor | list)]
        if not any(part in self.memory for part in arrays) or any(
            isinstance(part, list) or part.ndim or part.dtype == torch.bool for part in arrays
        ):
            return tensor[index]
        shape = tensor[tuple(0 if isinstance(part, Tensor) else part for part in parts)].shape
        return tensor[tuple(p[None] if isinstance(p, Tensor) else p for p in parts)].reshape(shape)


@contextmanager
def tracing() -> Iterator[Tracer]:
    tracer = Tracer()
    token = active_tracer.set(tracer)
    try:
        with torch.no_grad(), _Escapes(tracer.memory), tracer:
            yield tracer
    finally:
        active_tracer.reset(token)
