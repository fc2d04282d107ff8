"""Write a scheduled graph as one LLVM function, `kernel(first, second, third, work, table)`.

The three ports hold its inputs and outputs. The table holds whatever the code must not depend on:
pointers to data, numbers of rows, and the density that a step calls.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

from ...errors import NotLowerable
from ..ir.graph import POINTWISE, Array, Node, ordered, squeezed, whole
from ..ir.indexing import Shape
from ..ir.structure import MANY_ROWS, Loop
from .assembler import Code, Index, Module
from .buffers import Buffer, Space, Storage, table_entry
from .matrices import emit_dot, emit_triangular
from .nests import Nest, emit_embed, neutral
from .schedule import Blocks, Stage, in_same_blocks, is_fusable, loop_shape, result_axis, schedule
from .windows import emit_window

PORTS = ("%first", "%second", "%third")
PARAMETERS = [f"ptr noalias {name}" for name in (*PORTS, "%work", "%table")]
CALLEE, CALLEE_TABLE, CALLEE_WORK = range(3)  # a step's first entries in the table

_NODES_PER_FUNCTION = 64
_EMITTERS = {"dot": emit_dot, "embed": emit_embed, "window": emit_window}


Outputs = Sequence[tuple[Array, Buffer]]


def write_kernel(
    module: Module, storage: Storage, outputs: Outputs, *further: Outputs, name: str = "kernel"
) -> None:
    """The buffers of the graph's placeholders must already be in `storage`.

    Each further set of outputs is computed only if the first output is still NaN in some lane.
    """
    with module.function(name, PARAMETERS) as code:
        _Writer(code, storage).graph(outputs)
        for more in further:
            first = outputs[0][1].load(code)
            with code.when(first.compare("uno", first).in_any_lane()):
                writer = _Writer(code, storage)
                with writer.own_function(True):
                    writer.graph(more)


def _runs(stages: Sequence[Stage | Blocks]) -> Iterator[range]:
    """Runs of stages that are small enough to share a function."""
    start = size = 0
    for k, stage in enumerate(stages):
        if size + len(stage.nodes) > _NODES_PER_FUNCTION and k > start:
            yield range(start, k)
            start, size = k, 0
        size += len(stage.nodes) + 3
    yield range(start, len(stages))


class _Writer:
    def __init__(self, code: Code, storage: Storage) -> None:
        self.code, self.storage = code, storage
        self.counters: list[str] = []  # of the loops that enclose the code being written
        self.blocks: Blocks | None = None
        self.rows = ("", "")
        self.has_registers = False  # whether some buffers are variables of this function

    def graph(self, outputs: Outputs, slots: Iterable[Node] = ()) -> None:
        """Compute each array into its buffer, which has the array's shape less its unit axes.

        `slots` are the placeholders of the scan whose body this is.
        """
        copies: dict[Node, Buffer] = {}
        for x, target in ((x.squeeze(), target) for x, target in outputs):
            is_new = x.node not in copies and x.node not in self.storage.buffers
            in_place = is_new and x.is_whole and x.node.op in POINTWISE | {"embed", "dot"}
            copies[x.node if in_place else Node("output", (x,), x.shape, x.dtype)] = target
        nodes = ordered(map(whole, copies), known=self.storage.buffers)
        for node in nodes:
            if node.op == "opaque":
                raise NotLowerable(node.detail.reason)
        self.storage.buffers.update(copies)
        if (outer := self.blocks) is None:
            self._stages(schedule(nodes))
        else:
            self.blocks = in_same_blocks(nodes, outer, slots)
            self._stages(self.blocks.stages)
            self.blocks = outer
        for node in copies:
            del self.storage.buffers[node]

    def _stages(self, stages: Sequence[Stage | Blocks]) -> None:
        """Give a node a buffer only from its own stage to the last that reads it."""
        last_read = {
            arg.node: k for k, s in enumerate(stages) for node in s.nodes for arg in node.args
        }
        expiring: list[list[Node]] = [[] for _ in stages]
        runs = [range(len(stages))] if self.has_registers else list(_runs(stages))
        for run in runs:
            with self.own_function(len(runs) > 1):
                for k in run:
                    for node in stages[k].nodes:
                        is_needed = last_read.get(node, k) > k and node.op not in ("scan", "call")
                        if is_needed and node not in self.storage.buffers:
                            self._allocate(node)
                            expiring[last_read[node]].append(node)
                    self._stage(stages[k])
                    for node in expiring[k]:
                        self.storage.release(node)

    @contextmanager
    def own_function(self, is_wanted: bool) -> Iterator[None]:
        if not is_wanted:
            yield
            return
        caller, name = self.code, self.code.name("part")
        parameters = [*PARAMETERS, *(f"i64 {counter}" for counter in self.counters)]
        with caller.module.function(name, parameters) as self.code:
            yield
        self.code = caller
        caller.do(f"call void @{name}({', '.join(parameters)})")

    @contextmanager
    def _inside(self, *counters: str) -> Iterator[None]:
        self.counters += counters
        yield
        del self.counters[-len(counters) :]

    def _allocate(self, node: Node, axis: int | None = None) -> None:
        """Inside a block, a node has room for that block's rows alone, which lie along `axis`."""
        if self.blocks is None:
            self.storage.allocate(node, node.shape)
            return
        axis = result_axis(node, self.blocks.row_axes[node]) if axis is None else axis
        assert axis is not None
        shape = (*node.shape[:axis], self.blocks.block, *node.shape[axis + 1 :])
        buffer = self.storage.allocate(node, shape)
        back = Index.of(self.rows[0]) * -buffer.strides[axis]  # a block starts at its first row
        self.storage.buffers[node] = replace(buffer, offset=buffer.offset + back)

    def _space(self, shape: Shape, row_axis: int | None) -> Space:
        block = self.blocks.block if self.blocks else 0
        return Space(self.code, shape, row_axis, *self.rows, block)

    def _stage(self, stage: Stage | Blocks) -> None:
        if isinstance(stage, Blocks):
            self._blocks(stage)
            return
        node = stage.nodes[0]
        space = self._space(loop_shape(node), stage.row_axis)
        if is_fusable(node):
            Nest(stage.nodes, space, self.storage).emit()
        elif node.op in ("scan", "call"):
            results = {result.detail: self.storage.buffers[result] for result in stage.nodes[1:]}
            (self._scan if node.op == "scan" else self._call)(node, results)
        else:
            _EMITTERS.get(node.op, emit_triangular)(node, space, self.storage)

    def _blocks(self, blocks: Blocks) -> None:
        code = self.code
        for node, axis in blocks.row_axes.items():
            if result_axis(node, axis) is None:
                Space(code, node.shape).fill(self.storage.buffers[node], neutral(node))
        rows = table_entry(code, self.storage.entry(blocks.rows))
        with code.loop(rows, step=blocks.block) as first:
            left = code.value(f"sub nsw i64 {rows}, {first}")
            count = code.least(left, blocks.block)
            self.blocks, self.rows = blocks, (first, count)
            with self._inside(first, count):
                self._stages(blocks.stages)
            self.blocks = None

    def _scratch(self, like: Sequence[Array]) -> list[Node]:
        nodes = [Node("scratch", (), squeezed(x.shape), x.dtype) for x in like]
        for node in nodes:
            self._allocate(node, 1)
        return nodes

    def _register(self, like: Array) -> Buffer:
        slot = self.code.slot(self.code.module.vector(self.storage.stored(like.dtype)))
        return self.storage.packed(slot, 0, (), like.dtype)

    def _scan(self, node: Node, results: Mapping[int, Buffer]) -> None:
        loop: Loop = node.detail
        code, storage, count = self.code, self.storage, len(loop.carries)
        scratch = self._scratch([carry.expand((2, *carry.shape)) for carry in loop.carries])
        is_brief = len(loop.body) <= _NODES_PER_FUNCTION and all(n.op != "scan" for n in loop.body)
        registers = {
            k: [self._register(carry) for _ in range(2)]
            for k, carry in enumerate(loop.carries)
            if is_brief and not carry.node.shape
        }

        def carries(turn: str, side: int = 0) -> list[Buffer]:
            """Each carry has two buffers. In memory, they take turns to be read and written."""
            pairs = enumerate(storage.buffers[pair] for pair in scratch)
            return [
                registers[k][side] if k in registers else x.at([Index.of(turn)]) for k, x in pairs
            ]

        def copy(sources: Sequence[Buffer], targets: Mapping[int, Buffer]) -> None:
            for k, source in enumerate(sources):
                if k in targets:
                    space = self._space(scratch[k].shape[1:], 0 if self.blocks else None)
                    space.copy(source, targets[k])

        copy([storage.of(arg) for arg in node.args[:count]], dict(enumerate(carries("0"))))
        length: int | str = loop.length
        if loop.length >= MANY_ROWS:
            length = table_entry(code, storage.entry(loop.length))

        def is_unfinished() -> str:
            return following[-1].load(code).binary("xor", 1).in_any_lane()

        with code.loop(length, only_while=is_unfinished if loop.may_stop else None) as time:
            odd = code.value(f"and i64 {time}, 1")
            turns = odd, code.value(f"xor i64 {odd}, 1")
            now, (current, following) = [Index.of(time)], map(carries, turns, (0, 1))
            slices = [
                storage.of(arg).at(now) for arg in node.args[count : count + len(loop.slices)]
            ]
            bound = {
                x.node: b for x, b in zip(loop.carries + loop.slices, current + slices, strict=True)
            }
            storage.buffers.update(bound)
            emitted = [
                (y, results[k].at(now if loop.length > 1 else []))
                for k, y in enumerate(loop.emitted, count)
                if k in results
            ]
            self.has_registers = bool(registers)
            with self._inside(time, *turns):
                self.graph([*emitted, *zip(loop.updates, following, strict=True)], bound)
            self.has_registers = False
            for read, written in registers.values():
                read.store([], written.load(code))
        copy(following, results)
        for slot in bound:
            del storage.buffers[slot]
        for spare in scratch:
            storage.release(spare)

    def _call(self, node: Node, results: Mapping[int, Buffer]) -> None:
        code, position = self.code, node.args[0]
        scratch = self._scratch([whole(Node("scratch", (), (), "float64")), position])
        targets = [results.get(k) or self.storage.buffers[spare] for k, spare in enumerate(scratch)]
        pointers = [buffer.pointer(code) for buffer in (self.storage.of(position), *targets)]
        pointers.append(code.address("%work", Index.of(table_entry(code, CALLEE_WORK))))
        pointers.append(table_entry(code, CALLEE_TABLE, "ptr"))
        arguments = ", ".join(f"ptr {pointer}" for pointer in pointers)
        code.do(f"call void {table_entry(code, CALLEE, 'ptr')}({arguments})")
        for spare in scratch:
            self.storage.release(spare)
