"""From a stage of a step to machine code that updates the state where it lies."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ...errors import NotTraceable
from ...model.isolation import isolated
from ..codegen.advance import Call
from ..codegen.assembler import BYTES, Index
from ..codegen.buffers import Buffer, Space
from ..codegen.kernel import CALLEE, CALLEE_TABLE, CALLEE_WORK, PARAMETERS, PORTS, write_kernel
from ..contract import Noise, Stage, State, followed_by, named_tensors, with_tensors
from ..ir import structure
from ..ir.graph import POINTWISE, Array, Node, ordered, squeezed, where
from ..ir.indexing import Shape, row_major
from ..trace import tracing
from .program import Program

Value = TypeVar("Value")

NOISE = "(noise)."  # before the paths of the noise, which lies in the port like a part of the state


class Place(NamedTuple):
    """Where a field lies in the port. One that all the chains share stays outside it."""

    shape: Shape
    stored: str
    offset: int | None

    @property
    def length(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True, eq=False)
class TracedStage:
    stage: Stage
    reads: dict[str, Array]  # the placeholders, by path
    writes: dict[str, Array]
    nodes: list[Node]

    def touched(self, fields: Mapping[str, Value]) -> dict[str, Value]:
        """Those that belong to a part of the state that it reads or writes."""
        parts = set(map(part_of, (*self.reads, *self.writes, self.stage.when or "")))
        return {path: x for path, x in fields.items() if part_of(path) in parts}


def part_of(path: str) -> str:
    return path.partition(".")[0]


def _is_by_row(stage: Stage, path: str) -> bool:
    return stage.over is not None and (path == stage.when or path.startswith(f"{stage.over}."))


def trace_stages(stages: Sequence[Stage], state: State, noise: Noise) -> list[TracedStage]:
    """`state` and `noise` are one chain's."""
    examples, found = named_tensors(state), []
    with isolated(), tracing() as tracer:

        def density(z: Tensor, *numbers: Tensor) -> tuple[Tensor, Tensor]:
            if z.shape != state.position.shape:
                raise ValueError(
                    f"The density takes a vector like `position`, not {tuple(z.shape)}."
                )
            z = followed_by(z.to(state.position.dtype), numbers)
            value, slope = structure.call(tracer.read(z))
            number = tracer.stand_in(z.new_zeros((), dtype=torch.float64), value)
            return number, tracer.stand_in(z, slope)

        whole = {path: tracer.variable(x) for path, x in examples.items()}
        randoms = {path: tracer.variable(x) for path, x in named_tensors(noise, NOISE).items()}
        for stage in stages:
            tracer.lowering.requirements.clear()
            rows = {k: tracer.variable(x[:1]) for k, x in examples.items() if _is_by_row(stage, k)}
            fields, writes = whole | rows, {}
            traced = with_tensors(state, (x for x, _ in fields.values()))
            try:
                moved = stage.update(density, traced, Noise(*(x for x, _ in randoms.values())))
            except NotTraceable as error:
                raise ValueError(
                    f"A sampler's step must use torch.where, not Python: {error}."
                ) from None
            for (path, (old, slot)), new in zip(fields.items(), tree_leaves(moved), strict=True):
                if new is old and not old._version:
                    continue
                if not isinstance(new, Tensor) or new.shape != old.shape:
                    raise ValueError(
                        f"The step must return {path!r} as a tensor of shape {tuple(old.shape)}."
                    )
                new = new if new.dtype == old.dtype else new.to(old.dtype)
                may_fail = tracer.lowering.requirements and old.is_floating_point()
                x = tracer.result(new, torch.nan) if may_fail else tracer.read(new)
                if x != slot and 0 not in x.shape:
                    is_masked = stage.when and not stage.over
                    x = where(fields[stage.when or ""][1], x, slot) if is_masked else x
                    writes[path] = x.to(slot.dtype)
            nodes = ordered(writes.values())
            used = set(nodes)
            slots = {path: slot for path, (_, slot) in (fields | randoms).items()}
            reads = {k: slot for k, slot in slots.items() if slot.node in used}
            found.append(TracedStage(stage, reads, writes, nodes))
    return found


@dataclass(frozen=True)
class BuiltStage:
    """A stage's call, but for its table. With no `program` it is a call of the density alone."""

    call: Call
    program: Program | None = None
    entries: Mapping[str, int] = field(default_factory=dict)  # of the shared fields, in the table

    @property
    def workspace(self) -> int:
        """In bytes. The density's own comes after it."""
        return self.program.workspace if self.program else 0

    def linked(self, density: Program, shared: Mapping[str, Tensor]) -> tuple[Call, np.ndarray]:
        """The call for this density and these shared fields, and a table that must outlive it."""
        kernel, table = density.engine.get_function_address("kernel"), density.table.numpy()
        if self.program is None:
            return self.call._replace(function=kernel, table=table.ctypes.data), table
        own = self.program.table.numpy().copy()
        own[[CALLEE, CALLEE_TABLE, CALLEE_WORK]] = kernel, table.ctypes.data, self.workspace
        for path, entry in self.entries.items():
            own[entry] = shared[path].data_ptr()
        return self.call._replace(table=own.ctypes.data), own


def build_stages(
    stages: Sequence[TracedStage], places: Mapping[str, Place], program: Program
) -> list[BuiltStage]:
    """They share one program, since LLVM takes as long to start as to compile a small stage."""
    entries: dict[int, dict[str, int]] = {}
    program.storage.table += [0, 0, 0]
    for k, traced in enumerate(stages):
        if not _density_alone(traced):
            entries[k] = _write(program, f"stage{k}", traced, places)
    if entries:
        program.link(f"stage{min(entries)}", len(PARAMETERS), 0, 0)

    def built(k: int, traced: TracedStage) -> BuiltStage:
        call = Call(0, 0, gradients=sum(node.op == "call" for node in traced.nodes))
        if k not in entries:
            z, value, slope = (places[path].offset or 0 for path in _density_alone(traced))
            return BuiltStage(call._replace(first=z, second=value, third=slope))
        call = call._replace(function=program.engine.get_function_address(f"stage{k}"))
        if when := traced.stage.when:
            call = call._replace(second=places[when].offset or 0, flags=places[when].length)
        for path, place in places.items():
            if path != when and _is_by_row(traced.stage, path):
                row = math.prod(place.shape[1:]) * program.lanes * BYTES[place.stored]
                call = call._replace(row_bytes=row)
        return BuiltStage(call, program, entries[k])

    return [built(k, traced) for k, traced in enumerate(stages)]


def _write(
    program: Program, name: str, traced: TracedStage, places: Mapping[str, Place]
) -> dict[str, int]:
    """Write a stage's function, and return the table's entries for the shared fields."""
    storage, stage, entries = program.storage, traced.stage, {}

    def buffer(path: str, x: Array) -> Buffer:
        shape, stored, offset = places[path]
        if offset is None:
            entries[path] = storage.entry(0)
            strides = tuple(BYTES[stored] * s for s in row_major(squeezed(shape)))
            return Buffer(entries[path], Index(), strides, stored, x.dtype)
        if path == stage.when:
            return program.buffer(1, 0, x)
        return program.buffer(2 if _is_by_row(stage, path) else 0, offset, x)

    storage.buffers = {slot.node: buffer(path, slot) for path, slot in traced.reads.items()}
    outputs, copies = [], {}
    for path, new in traced.writes.items():
        target = buffer(path, new)
        if path in traced.reads and not _may_overwrite(traced, traced.reads[path].node, new):
            spare = Node("scratch", (), squeezed(new.shape), new.dtype)
            copies[spare], target = target, storage.allocate(spare, spare.shape)
        outputs.append((new, target))
    write_kernel(program.module, storage, outputs, name=f"{name}_kernel")
    with program.module.function(name, PARAMETERS) as code:
        ports = ", ".join(f"ptr {port}" for port in (*PORTS, "%work", "%table"))
        code.do(f"call void @{name}_kernel({ports})")
        for spare, target in copies.items():
            Space(code, spare.shape).copy(storage.buffers[spare], target)
            storage.release(spare)
    return entries


def _density_alone(traced: TracedStage) -> list[str]:
    """If the stage only calls the density: the fields for its position, value and gradient."""
    kinds = [node.op for node in traced.nodes]
    is_call = kinds == ["input", "output", "call", "result", "result"] and not traced.stage.when
    ends = (
        [*traced.nodes[1].args, *(x.squeeze() for x in traced.writes.values())] if is_call else []
    )
    if len(ends) != 3 or not all(x.is_whole for x in ends) or traced.reads.keys() & traced.writes:
        return []
    return [*traced.reads, *sorted(traced.writes, key=lambda k: traced.writes[k].node.detail)]


def _may_overwrite(traced: TracedStage, old: Node, new: Array) -> bool:
    """Whether each element of a field is last read before its new value is known."""
    if len(old.shape) > 1 or new.node.op not in POINTWISE:
        return False
    if any(x.node is old for x in traced.writes.values()):
        return False
    before = set(ordered([new]))
    return all(
        node in before and arg.is_whole and node.op in POINTWISE | {"sum", "max"}
        for node in traced.nodes
        for arg in node.args
        if arg.node is old
    )
