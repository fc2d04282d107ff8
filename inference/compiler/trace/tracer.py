"""Record a torch function of one chain as a graph, by running it once.

Only what depends on the chain is recorded. Everything else runs in torch and enters as data.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from ...errors import NotLowerable, NotTraceable
from ...model.callers import model_may_catch
from ...model.indexing import has_lone_index, index_by_tensors
from ...model.tape import DispatchMode
from ..ir.exactness import decide_on
from ..ir.graph import AGREED, Array, distinct, placeholder, where, with_slopes
from ..ir.structure import Unknown, everywhere, opaque, take
from ..operations import OPERATIONS, Operation
from ..operations.complex_numbers import in_parts, involves_complex
from ..operations.recurrent import FUSED
from ..operations.sparse import PASSES_ENTRIES, SPARSE, is_sparse
from .decisions import Decisions, Item
from .lowering import Lowering
from .memory import Memory, graph_dtype
from .selections import REASON, Selections

MAX_OPERATIONS = 20_000
_LONG_AXIS, _FEW_ROWS = 2**14, 7

_UNDECLARED_VIEWS = {"_unsafe_view", "unsafe_split"}
_READS_SHAPE_ONLY = {"empty", "zeros", "ones", "full", "empty_strided"}
_LEAVES_TORCH = {"tolist", "numpy", "item", "__array__", "__dlpack__", "data_ptr", "__deepcopy__"}
_LEAVES_TORCH |= {"__bool__", "__float__", "__int__", "__index__", "__complex__"}
_BUILDS_FROM_NUMBERS = {"tensor", "as_tensor", "asarray", "new_tensor", "new"}
_READS_LENGTH = {"size", "numel", "nelement", "__len__", "__bool__", "item"}
_SHAPE = Tensor.shape.__get__  # type: ignore[attr-defined]
_PRINTS = {"__repr__", "__format__"}
_QUESTIONS: dict[str, Callable[..., Tensor]] = {
    "_local_scalar_dense": lambda x: x,
    "equal": lambda a, b: (a == b).all() if a.shape == b.shape else torch.tensor(False),
    "allclose": lambda *args, **options: torch.isclose(*args, **options).all(),
}

active_tracer: ContextVar["Tracer | None"] = ContextVar("active_tracer", default=None)


@cache
def _decompositions() -> dict[Any, Callable[..., Any]]:
    from torch._decomp import core_aten_decompositions  # slow, and most models never need it

    return dict(core_aten_decompositions())


class _Facts(NamedTuple):
    name: str  # without the underscore of an in-place form
    operation: Operation
    is_composite: bool
    is_view: bool
    is_in_place: bool
    is_random: bool
    reads_shape_only: bool


@cache
def _facts(func: Any) -> _Facts:
    name, is_in_place = func.overloadpacket.__name__, func._schema.is_mutable
    name = name.removesuffix("_") if is_in_place else name
    operation = OPERATIONS.get(f"{name}.{func._overloadname}") or OPERATIONS.get(name, Operation())
    return _Facts(
        name,
        operation,
        func._can_decompose() and operation.on_graph is None,
        func.is_view or name in _UNDECLARED_VIEWS or torch.Tag.inplace_view in func.tags,
        is_in_place,
        torch.Tag.nondeterministic_seeded in func.tags,
        name.removeprefix("new_").removesuffix("_like") in _READS_SHAPE_ONLY,
    )


class Tracer(DispatchMode):
    """Sees every ATen operation, and mirrors in the graph those that depend on the chain."""

    def __init__(self, skips_long: bool, decisions: Decisions | None) -> None:
        super().__init__()
        self.memory, self.lowering, self.skips_long = Memory(), Lowering(), skips_long
        self.selections = Selections(self.memory)
        self.decisions = decisions  # None if Python may not ask about traced values
        self.refusal: NotTraceable | None = None
        self.operations = 0
        self.scans = 0  # how many enclose the code that is running

    def refuse(self, reason: str) -> NoReturn:
        self.refusal = NotTraceable(reason)
        raise self.refusal

    def decide(self, x: Tensor) -> bool:
        """`bool(x)`. The graph is then right only where x has that truth value."""
        if self.decisions is None:
            self.refuse("Python branches on a value that depends on a latent")
        with self.paused():
            value, at_example = self.memory.read(x).squeeze(), bool(x)
        decide_on(value, 0)
        decision = self.decisions.decide(value.to("bool"), at_example, self.scans > 0)
        if decision.is_in_scan:
            self.lowering.requirements.append(decision.holds)
        return decision.answer

    @contextmanager
    def paused(self) -> Iterator[None]:
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            yield

    def variable(self, example: Tensor, *, is_shared: bool = False) -> tuple[Tensor, Array]:
        """A fresh tensor like the example, and the placeholder that stands for it."""
        slot = placeholder(tuple(example.shape), graph_dtype(example.dtype), is_shared=is_shared)
        return self.stand_in(example, slot), slot

    def stand_in(self, example: Tensor, value: Array) -> Tensor:
        with self.paused():
            tensor = example.detach().clone(memory_format=torch.contiguous_format)
            self.memory.write(tensor, value)
        return tensor

    def read(self, tensor: Tensor) -> Array:
        if tensor in self.selections:
            self.refuse(REASON)
        with self.paused():
            return self.memory.read(tensor)

    def result(self, tensor: Tensor, otherwise: float) -> Array:
        """`read`, but `otherwise` wherever torch would have raised an error on the way."""
        return where(everywhere(self.lowering.requirements), self.read(tensor), otherwise)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        with torch._C.DisableTorchFunction():
            try:
                return self._record(func, args, kwargs or {})
            except NotTraceable as error:
                self.refusal = error
                raise

    def _record(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        facts = _facts(func)
        name, operation, is_composite, is_view, is_in_place, is_random, reads_shape_only = facts
        if operation.is_random:
            is_random = operation.is_random(*args, **kwargs)
        if is_composite:  # seen only inside a rewrite; `reshape` may or may not be a view
            with self:
                return func.decompose(*args, **kwargs)
        flat = [x for arg in (*args, *kwargs.values()) for x in _items(arg)]
        if self.selections.involve(name, args, flat):
            with self:
                return self.selections.run(name, func, args, kwargs)
        if name in PASSES_ENTRIES or (is_view and not is_sparse(args[0])):
            result = func(*args, **kwargs)
            if name in ("view", "_unsafe_view"):
                self.memory.reshaped(result)
            return result
        if name == "_linalg_check_errors" and args[0] in self.memory:
            return self._check_factorisation(args[0])
        if not is_random and (reads_shape_only or not any(x in self.memory for x in flat)):
            return func(*args, **kwargs)
        if any(map(is_sparse, flat)) or "sparse" in name:
            if name not in SPARSE or is_in_place:
                raise NotTraceable(f"the sparse operation {func} meets a latent value")
            with self:
                return SPARSE[name](*args, **kwargs)
        if name in _QUESTIONS and (name != "_local_scalar_dense" or args[0].dtype == torch.bool):
            with self:
                answer = _QUESTIONS[name](*args, **kwargs)
            return self.decide(answer)
        if torch.Tag.data_dependent_output in func.tags:
            raise NotTraceable("Python reads a value that depends on a latent, or branches on it")
        is_counted = name == "bincount" and args[0] not in self.memory
        has_fixed_shape = operation.in_range or is_counted or name == "linalg_lstsq"
        if torch.Tag.dynamic_output_shape in func.tags and not has_fixed_shape:
            raise NotTraceable(f"the shape of {name}'s result depends on a latent value")

        reason = f"the random operation {func}" if is_random else f"the operation {func}"
        is_complex = involves_complex(name, flat)
        if (is_complex or operation.on_graph is None) and not is_random:
            try:
                rewrite = self._in_parts if is_complex else self._rewritten
                if (result := rewrite(func, args, kwargs)) is not NotImplemented:
                    return result
            except (NotLowerable, TypeError) as error:
                reason += f" with these arguments ({error})"
            operation = operation._replace(on_graph=None)
        # Read first: the operation may overwrite its own operands.
        arrays = {id(x): self.memory.read(x) for x in flat if isinstance(x, Tensor)}
        self.operations += 1
        is_long = any(n >= _LONG_AXIS for x in arrays.values() for n in x.shape)
        may_skip = self.skips_long and self.operations <= MAX_OPERATIONS and not is_in_place
        lower = partial(self.lowering, name, operation, args, kwargs, arrays)
        may_skip = may_skip and is_long and operation.on_graph is not None and not is_random
        if may_skip and (skipped := _without_running(func, args, kwargs, lower)):
            for pair in skipped:
                self.memory.write(*pair)
            return skipped[0][0] if len(skipped) == 1 else tuple(zeros for zeros, _ in skipped)
        if name == "_linalg_eigh":  # it refuses NaN, which the example may give on another's branch
            args = [args[0].nan_to_num(0, 0, 0), *args[1:]]
        result = func(*args, **kwargs)
        written = args[0] if result is None and is_in_place else result
        outputs = [x for x in _items(written) if isinstance(x, Tensor)]
        values: Sequence[Array | None] = [None] * len(outputs)
        if self.operations > MAX_OPERATIONS:
            reason = f"a graph of over {MAX_OPERATIONS:,} operations (see `scan` for long loops)"
        elif any(x.numel() for x in outputs) and operation.on_graph and not is_random:
            try:
                values = _items(lower(outputs))
            except (NotLowerable, TypeError) as error:
                reason += f" with these arguments ({error})"
        for output, value in zip(outputs, values, strict=True):
            shape, dtype = tuple(output.shape), graph_dtype(output.dtype)
            is_real = output.is_floating_point() or output.is_complex()
            unknown = Unknown(reason, is_real and not operation.has_steps)
            self.memory.write(output, value or opaque(unknown, shape, dtype, arrays.values()))
        return result

    def _check_factorisation(self, failed: Tensor) -> None:
        """A failure gives NaN in place of an error, unless the model may catch that."""
        if model_may_catch():
            with self:
                has_failed = failed.any()
            if self.decide(has_failed):
                raise torch.linalg.LinAlgError("The matrix is singular.")  # type: ignore[attr-defined]

    def _in_parts(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
        """The graph holds a complex tensor as the pairs of real numbers that are in its memory."""
        with self:
            pairs = in_parts(_facts(func).name, func, args, kwargs)
        result = func(*args, **kwargs)
        with self:
            if result.is_complex():
                torch.view_as_real(result).copy_(pairs)
            else:
                result.copy_(pairs[..., 0])
        return result

    def _rewritten(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        facts = _facts(func)
        if facts.operation.in_torch:
            with self:
                result = facts.operation.in_torch(*args, **kwargs)
                return args[0].copy_(result) if facts.is_in_place else result
        if func in _decompositions():
            with self:
                return _decompositions()[func](*args, **kwargs)
        return NotImplemented


def _without_running(
    func: Any, args: Sequence[Any], kwargs: dict[str, Any], lower: Callable[..., Any]
) -> list[tuple[Tensor, Array]]:
    """An operation's nodes, and zeros to stand for its results: untouched pages take no memory.

    Torch sees only the first few rows, which settles the dtypes, the layouts and the other axes.
    """

    def cut(x: Tensor) -> Tensor:
        return x[tuple(slice(_FEW_ROWS if n >= _LONG_AXIS else n) for n in x.shape)]

    try:
        few = func(*tree_map_only(Tensor, cut, args), **tree_map_only(Tensor, cut, kwargs))
        likes = few if isinstance(few, tuple) else [few]
        if not isinstance(likes[0], Tensor) or not likes[0].numel():
            return []
        values = _items(lower(likes))
    except (RuntimeError, IndexError, NotLowerable, TypeError):
        return []
    found = []
    for like, value in zip(likes, values, strict=True):
        if not value or like.shape != tuple(
            _FEW_ROWS if n >= _LONG_AXIS else n for n in value.shape
        ):
            return []
        order = sorted(range(like.ndim), key=like.stride, reverse=True)
        zeros = torch.from_numpy(np.zeros([value.shape[k] for k in order], like.numpy().dtype))
        found.append((zeros.permute(np.argsort(order).tolist()), value))
    return found


def _items(x: Any) -> Sequence[Any]:
    return x if isinstance(x, list | tuple) else (x,)


def _words(args: Sequence[Any], kwargs: dict[str, Any] | None) -> list[str]:
    return [x for x in (*args, *(kwargs or {}).values()) if isinstance(x, str)]


def _is_flag(x: Tensor) -> bool:
    return x.dtype == torch.bool and not x.ndim


class _Escapes(TorchFunctionMode):
    """Catches the ways out of torch that the dispatcher never sees."""

    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self.tracer, self.memory = tracer, tracer.memory

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        if (name in _READS_LENGTH or func == _SHAPE) and args[0] in self.tracer.selections:
            self.tracer.refuse(REASON)
        if name in _LEAVES_TORCH and args[0] in self.memory:
            if name == "__bool__" or (name == "item" and args[0].dtype == torch.bool):
                return self.tracer.decide(args[0])
            if name == "item" and self.tracer.decisions is not None:
                return Item(args[0].clone(), self.tracer.refuse)
            self.tracer.refuse(f"Python calls {name} on a value that depends on a latent")
        if name in _PRINTS:
            with self.tracer.paused():
                return func(*args, **(kwargs or {}))
        if name in _BUILDS_FROM_NUMBERS:
            given = [*args, *(kwargs or {}).values()]
            lists = [arg for arg in given if isinstance(arg, list | tuple)]
            if any(x in self.memory or isinstance(x, Item) for x in tree_leaves(lists)):
                self.tracer.refuse("it builds a tensor from a list of latents; use torch.stack")
        if name == "__setitem__" and args[1] in self.memory and _is_flag(args[1]):
            return args[0].copy_(torch.where(args[1], args[2], args[0]))  # torch would branch
        if name in FUSED or (name == "pad" and "circular" in _words(args, kwargs)):
            with torch._C._AutoDispatchBelowAutograd():  # so that it reaches the tracer whole
                return func(*args, **(kwargs or {}))
        if has_lone_index(func, args, self.memory.__contains__):
            return index_by_tensors(*args)
        if name == "one_hot" and args[0] in self.memory:  # torch would read it to check its range
            classes = [*args[1:], *(kwargs or {}).values(), -1][0]
            if classes > 0:
                labels = torch.arange(classes)
                chosen = labels.index_select(0, args[0].reshape(-1)).view(args[0].shape)
                return (chosen[..., None] == labels).long()
        return func(*args, **(kwargs or {}))


def is_readable(x: Tensor) -> bool:
    """Whether Python may read x: neither a trace in progress nor `torch.func` leaves it open."""
    if torch._C._functorch.is_functorch_wrapped_tensor(x):
        return False
    tracer = active_tracer.get()
    return tracer is None or x not in tracer.memory


def held_fixed(x: Tensor) -> Tensor:
    """x, declared to cancel out of the result as a shift does: it brings no gradient or jump."""
    tracer = active_tracer.get()
    return x if tracer is None else tracer.stand_in(x, with_slopes(tracer.read(x)))


def adjustable(x: Tensor, z: Tensor) -> Tensor:
    """x, of the same kind as z, read at each call: a write into it changes what was built."""
    tracer = active_tracer.get()
    if tracer is None:
        return x + z.new_zeros(())  # a tape computes once what does not depend on z
    stand_in, slot = tracer.variable(x, is_shared=True)
    with tracer.paused():
        slot.node.source = x.numpy(force=True).squeeze()
    return stand_in


def rows_at(table: Tensor, index: Tensor) -> Tensor:
    """`table[index]`, for indices that all the chains of a call share, such as a minibatch's.

    Native code reads the table where it lies, and finds each row once for all its lanes.
    """
    tracer = active_tracer.get()
    if tracer is None:
        return table[index]
    agreed = distinct("cast", tracer.read(index), AGREED)
    with tracer.paused():
        example = table[index.clamp(0, len(table) - 1)]
        source = placeholder(tuple(table.shape), graph_dtype(table.dtype), is_shared=True)
        source.node.source = table.numpy(force=True).squeeze()
    shape, each_row = tuple(example.shape), [None] * index.ndim
    source = source.arrange([0, *each_row, *range(1, table.ndim)], (len(table), *shape))
    agreed = agreed.arrange([*range(index.ndim), *[None] * (table.ndim - 1)], shape)
    return tracer.stand_in(example, take(source, agreed))


@contextmanager
def tracing(*, skips_long: bool = False, decisions: Decisions | None = None) -> Iterator[Tracer]:
    """With `skips_long`, what depends on the chain may hold zeros in place of its true values."""
    tracer = Tracer(skips_long, decisions)
    token = active_tracer.set(tracer)
    try:
        with torch.no_grad(), _Escapes(tracer), tracer:
            yield tracer
    finally:
        active_tracer.reset(token)
