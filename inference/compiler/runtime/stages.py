"""From a stage of a step to machine code that updates the state where it lies."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ...errors import NotTraceable
from ...model.isolation import isolated
from ..codegen.advance import Call
from ..codegen.assembler import BYTES, Index
from ..codegen.buffers import Buffer, Space
from ..codegen.kernel import CALLEE, CALLEE_TABLE, CALLEE_WORK, PARAMETERS, PORTS, write_kernel
from ..contract import Noise, Stage, State, named_tensors, with_tensors
from ..ir import structure
from ..ir.graph import POINTWISE, Array, DType, Node, ordered, squeezed
from ..ir.indexing import Shape, row_major
from ..trace import tracing
from .program import Program

NOISE = "(noise)."  # before the paths of the noise, which lies in the port like a part of the state


class Place(NamedTuple):
    """Where a field lies in the port. One that all the chains share stays outside it."""

    shape: Shape
    stored: str
    offset: int | None

    @property
    def length(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class TracedStage:
    stage: Stage
    reads: dict[str, Array]  # the placeholders, by path
    writes: dict[str, Array]
    nodes: list[Node]

    @property
    def parts(self) -> set[str]:
        """The state's top-level fields that it touches."""
        return {part_of(path) for path in (*self.reads, *self.writes, self.stage.when or NOISE)}


def part_of(path: str) -> str:
    return path.partition(".")[0]


def _is_by_row(stage: Stage, path: str) -> bool:
    return stage.over is not None and (path == stage.when or path.startswith(f"{stage.over}."))


def trace_stages(stages: Sequence[Stage], state: State, noise: Noise) -> list[TracedStage]:
    """`state` and `noise` are one chain's."""
    examples, found = named_tensors(state), []
    with isolated(), tracing() as tracer:

        def density(z: Tensor) -> tuple[Tensor, Tensor]:
            if z.shape != state.position.shape:
                raise ValueError(
                    f"The density takes a vector like `position`, not {tuple(z.shape)}."
                )
            z = z.to(state.position.dtype)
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
                moved = stage(density, traced, Noise(*(x for x, _ in randoms.values())))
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
                new = new.to(old.dtype)
                x = tracer.result(new, torch.nan) if old.is_floating_point() else tracer.read(new)
                if x != slot and 0 not in x.shape:
                    writes[path] = x
            nodes = ordered(writes.values())
            used = set(nodes)
            slots = {path: slot for path, (_, slot) in (fields | randoms).items()}
            reads = {k: slot for k, slot in slots.items() if slot.node in used}
            found.append(TracedStage(stage, reads, writes, nodes))
    return found


class BuiltStage:
    """It needs `workspace` bytes, and the density's own after them."""

    def __init__(
        self, traced: TracedStage, places: Mapping[str, Place], density: Program, dtype: DType
    ) -> None:
        self.workspace, self._entries = 0, dict[str, int]()
        self._program: Program | None = None
        kernel = density.engine.get_function_address("kernel")
        if ports := _density_alone(traced):
            z, value, slope = (places[path].offset or 0 for path in ports)
            self._call = Call(kernel, density.table.data_ptr(), z, value, slope, gradients=1)
            return
        program = self._program = Program(dtype)
        program.storage.table += [0, 0, 0]
        self._write(program, traced, places)
        program.storage.table[CALLEE] = kernel
        program.storage.table[CALLEE_TABLE] = density.table.data_ptr()
        program.storage.table[CALLEE_WORK] = self.workspace = program.storage.workspace
        program.link("stage", len(PARAMETERS), 0, 0)
        gradients = sum(node.op == "call" for node in traced.nodes)
        call = Call(program.engine.get_function_address("stage"), 0, gradients=gradients)
        if when := traced.stage.when:
            call = call._replace(second=places[when].offset or 0, flags=places[when].length)
        for path, place in places.items():
            if path != when and _is_by_row(traced.stage, path):
                row = math.prod(place.shape[1:]) * program.lanes * BYTES[place.stored]
                call = call._replace(row_bytes=row)
        self._call = call

    def call(self, shared: Mapping[str, Tensor]) -> tuple[Call, Tensor | None]:
        """The call for these values of the shared fields, and a table that must outlive it."""
        if self._program is None:
            return self._call, None
        table = self._program.table.clone() if self._entries else self._program.table
        for path, entry in self._entries.items():
            table[entry] = shared[path].data_ptr()
        return self._call._replace(table=table.data_ptr()), table

    def _write(self, program: Program, traced: TracedStage, places: Mapping[str, Place]) -> None:
        storage, stage = program.storage, traced.stage

        def buffer(path: str, x: Array) -> Buffer:
            shape, stored, offset = places[path]
            if offset is None:
                self._entries[path] = storage.entry(0)
                strides = tuple(BYTES[stored] * s for s in row_major(squeezed(shape)))
                return Buffer(self._entries[path], Index(), strides, stored, x.dtype)
            if path == stage.when:
                return program.buffer(1, 0, x)
            return program.buffer(2 if _is_by_row(stage, path) else 0, offset, x)

        for path, slot in traced.reads.items():
            storage.buffers[slot.node] = buffer(path, slot)
        outputs, copies = [], []
        for path, new in traced.writes.items():
            target = buffer(path, new)
            if path in traced.reads and not _may_overwrite(traced, traced.reads[path].node, new):
                spare = Node("scratch", (), squeezed(new.shape), new.dtype)
                copies.append((spare.shape, storage.allocate(spare, spare.shape), target))
                target = copies[-1][1]
            outputs.append((new, target))
        write_kernel(program.module, storage, outputs)
        with program.module.function("stage", PARAMETERS) as code:
            ports = ", ".join(f"ptr {port}" for port in (*PORTS, "%work", "%table"))
            code.do(f"call void @kernel({ports})")
            for shape, source, target in copies:
                Space(code, shape).copy(source, target)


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
