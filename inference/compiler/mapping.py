"""A function of one member's values and of data that all members share, as machine code."""

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from ..errors import NotLowerable
from ..parallel.threads import pool, shares
from .assembler import Index
from .buffers import Buffer
from .harness import Port, Span, write_map
from .kernel import write_kernel
from .native import Program, scratch_memory
from .trace import tracing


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
            result = tracer.read(output)
        if output.dtype != torch.float64 or not output.numel():
            raise NotLowerable(f"a result of {output.numel()} {output.dtype} values")

        program = self._program = Program("float64")
        storage, slots = program.storage, [slot for _, slot in own.values()]
        port = Port(storage, [(slot.shape, slot.dtype) for slot in slots])
        for k, slot in enumerate(slots):
            storage.buffers[slot.node] = program.buffer(0, port.spans[k].offset, slot)
        for _, slot in common:  # the table's first entries, which each call sets
            strides = np.empty(slot.node.shape).strides
            buffer = Buffer(storage.entry(0), Index(), strides, "float64", slot.dtype)
            storage.buffers[slot.node] = buffer
        write_kernel(program.module, storage, [(result, program.buffer(1, 0, result))])
        ports = write_map(program.module, port, Span(0, math.prod(result.shape), "float64"))
        program.link("map", pointers=4, counts=2)

        self._members = [
            members[name].to(getattr(torch, port.spans[k].stored)).contiguous()
            for k, name in enumerate(members)
        ]
        self._pointers = np.array([x.data_ptr() for x in self._members], np.int64)
        self._shapes, self._result_shape = [x.shape for x in shared], result.shape
        self._shares = shares(len(self._members[0]), program.lanes)
        self._scratch = [scratch_memory(ports + program.workspace) for _ in self._shares]

    def __call__(self, *shared: Tensor) -> Tensor:
        """The results, with the members on a first axis. One caller at a time."""
        assert [x.shape for x in shared] == self._shapes
        data = [torch.from_numpy(np.ascontiguousarray(x.numpy(), np.float64)) for x in shared]
        results = torch.from_numpy(np.empty((len(self._members[0]), *self._result_shape)))
        table = self._program.entries.copy()
        table[: len(data)] = [x.data_ptr() for x in data]

        def run(members: range, scratch: Tensor, data: list[Tensor] = data) -> None:
            """Holds the arrays, which must outlive it even if the caller is interrupted."""
            pointers = self._pointers.ctypes.data, results.data_ptr(), scratch.data_ptr()
            self._program.entry(*pointers, table.ctypes.data, members.start, members.stop)

        first, *others = zip(self._shares, self._scratch, strict=True)
        helpers = [pool().submit(run, *share) for share in others]
        run(*first)
        for helper, share in zip(helpers, others, strict=True):
            if helper.cancel():  # the pool is busy with a fit
                run(*share)
            else:
                helper.result()
        return results
