"""A function of one member's values and of data that all members share, as machine code."""

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from ..errors import NotLowerable
from .codegen.assembler import Index
from .codegen.buffers import Buffer
from .codegen.harness import Port, Span, write_map
from .codegen.kernel import write_kernel
from .codegen.schedule import work
from .ir.graph import Array, ordered
from .runtime.program import Program
from .trace import tracing


class GraphMap:
    """A float64 array of a graph, for many values of its `own` placeholders, one to a lane."""

    def __init__(self, result: Array, own: Sequence[Array], shared: Sequence[Array] = ()) -> None:
        program = self._program = Program("float64")
        storage = program.storage
        port = self._port = Port(storage, [(slot.shape, slot.dtype) for slot in own])
        for k, slot in enumerate(own):
            storage.buffers[slot.node] = program.buffer(0, port.spans[k].offset, slot)
        for slot in shared:  # the table's first entries, which each call sets
            strides = np.empty(slot.node.shape).strides
            buffer = Buffer(storage.entry(0), Index(), strides, "float64", slot.dtype)
            storage.buffers[slot.node] = buffer
        write_kernel(program.module, storage, [(result, program.buffer(1, 0, result))])
        ports = write_map(program.module, port, Span(0, math.prod(result.shape), "float64"))
        program.link("map", pointers=4, counts=2, port_bytes=ports)
        self._shape, self._work = result.shape, work(ordered([result]))

    def __call__(self, own: Sequence[Tensor], shared: Sequence[Tensor] = ()) -> Tensor:
        spans, count = self._port.spans, len(own[0])
        rows = [x.to(getattr(torch, spans[k].stored)).contiguous() for k, x in enumerate(own)]
        data = [x.double().contiguous() for x in shared]
        sources = torch.from_numpy(np.array([x.data_ptr() for x in rows], np.int64))
        table = self._program.table.clone()
        table.numpy()[: len(data)] = [x.data_ptr() for x in data]
        results = torch.from_numpy(np.empty((count, *self._shape)))
        self._program.over_rows(count, self._work, sources, results, table)
        return results


class NativeMap:
    """`function(member, *shared)` in float64, with one member to a lane. Nothing here verifies it.

    `members` has the members on each tensor's first axis. `shared` is an example, whose shapes all
    calls must have. Building raises NotTraceable or NotLowerable.
    """

    def __init__(
        self,
        function: Callable[..., Tensor],
        members: Mapping[str, Tensor],
        shared: Sequence[Tensor],
    ) -> None:
        with tracing() as tracer:
            own = {name: tracer.variable(values[0]) for name, values in members.items()}
            common = [tracer.variable(x, is_shared=True) for x in shared]
            output = function({name: x for name, (x, _) in own.items()}, *(x for x, _ in common))
            result = tracer.result(output, math.nan)
        if output.dtype != torch.float64 or not output.numel():
            raise NotLowerable(f"a result of {output.numel()} {output.dtype} values")
        slots = [slot for _, slot in own.values()]
        self._map = GraphMap(result, slots, [slot for _, slot in common])
        self._members = [x.contiguous() for x in members.values()]
        self._shapes = [x.shape for x in shared]

    def __call__(self, *shared: Tensor) -> Tensor:
        """The results, with the members on a first axis."""
        assert [x.shape for x in shared] == self._shapes
        return self._map(self._members, shared)
