"""A sampler's step as machine code, which calls the density's kernel through a pointer."""

from collections.abc import Sequence
from concurrent.futures import FIRST_EXCEPTION, wait

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from ...errors import NotTraceable
from ...model.isolation import isolated
from ...parallel.threads import pool, shares
from ..codegen.harness import ADVANCE_COUNTS, ADVANCE_POINTERS, Port, write_advance
from ..codegen.kernel import CALLEE, CALLEE_TABLE, CALLEE_WORK, write_kernel
from ..contract import DrawRequest, Noise, State, Step, draws_per_chunk, named_tensors, with_tensors
from ..ir import structure
from ..ir.graph import Array
from ..trace import tracing
from ..trace.memory import graph_dtype
from .program import Program, scratch_memory

_REPORT_EVERY = 0.1  # seconds


def _trace_step(
    step: Step, state: State, noise: Noise
) -> tuple[list[Array], list[Array], list[Array]]:
    """Placeholders for the state and the noise, and the next state."""
    with isolated(), tracing() as tracer:

        def density(z: Tensor) -> tuple[Tensor, Tensor]:
            if z.shape != state.position.shape:
                raise ValueError(
                    f"The density takes a vector like `position`, not {tuple(z.shape)}."
                )
            z = z.to(state.position.dtype)
            value, slope = structure.call(tracer.read(z))
            return tracer.stand_in(z.new_zeros((), dtype=torch.float64), value), tracer.stand_in(
                z, slope
            )

        before = named_tensors(state)
        fields, randoms = ([tracer.variable(x) for x in xs] for xs in (before.values(), noise))
        traced = with_tensors(state, (x for x, _ in fields))
        try:
            moved = step(density, traced, Noise(*(x for x, _ in randoms)))
        except NotTraceable as error:
            raise ValueError(
                f"A sampler's step must use torch.where, not Python: {error}."
            ) from None
        updates = []
        for (name, old), new in zip(before.items(), tree_leaves(moved), strict=True):
            if not isinstance(new, Tensor) or new.shape != old.shape:
                raise ValueError(
                    f"The step must return {name!r} as a tensor of shape {tuple(old.shape)}."
                )
            new = new.to(old.dtype)
            is_real = old.is_floating_point()
            updates.append(tracer.result(new, torch.nan) if is_real else tracer.read(new))
    return [slot for _, slot in fields], [slot for _, slot in randoms], updates


class NativeRunner:
    def __init__(
        self,
        density: Program,
        step: Step,
        state: State,
        noise_sizes: tuple[int, int],
        recordable: Sequence[str],
    ) -> None:
        self.density, self.noise_sizes, self.recordable = density, noise_sizes, list(recordable)
        one = tree_map(lambda x: x[0], state)
        kinds = (state.position.dtype, torch.float64)
        noise = Noise(
            *(torch.full((n,), 0.5, dtype=k) for n, k in zip(noise_sizes, kinds, strict=True))
        )
        fields, randoms, updates = _trace_step(step, one, noise)

        program = self.program = Program(graph_dtype(state.position.dtype))
        storage = program.storage
        self.port, noise_port = (
            Port(storage, [(x.shape, x.dtype) for x in xs]) for xs in (fields, randoms)
        )
        for k, (port, slots) in enumerate(((self.port, fields), (noise_port, randoms))):
            for field, slot in enumerate(slots):
                storage.buffers[slot.node] = program.buffer(k, port.spans[field].offset, slot)
        outputs = [
            (new, program.buffer(2, self.port.spans[k].offset, new))
            for k, (old, new) in enumerate(zip(fields, updates, strict=True))
            if new != old and 0 not in new.shape
        ]
        storage.table += [0, 0, 0]
        write_kernel(program.module, storage, outputs)
        storage.table[CALLEE] = density.engine.get_function_address("kernel")
        storage.table[CALLEE_TABLE] = density.table.data_ptr()
        storage.table[CALLEE_WORK] = storage.workspace
        names = list(named_tensors(state))
        finished = names.index("finished") if "finished" in names else None
        recorded = [names.index(name) for name in recordable]
        ports = write_advance(program.module, self.port, noise_port, finished, recorded)
        program.link("advance", len(ADVANCE_POINTERS), len(ADVANCE_COUNTS), ports)

    def __call__(self, state: State, request: DrawRequest) -> tuple[State, dict[str, Tensor]]:
        chains, spans = len(state.position), self.port.spans
        named = named_tensors(state)
        names, tensors = list(named), list(named.values())
        rows = torch.cat([tensors[k].reshape(chains, spans[k].length).double() for k in spans], 1)
        records = {}
        for path in request.paths:
            stored = getattr(torch, spans[names.index(path)].stored)
            shape = (chains, request.kept, *named[path].shape[1:])
            records[path] = rows.new_empty(shape, dtype=stored)

        work = shares(chains, self.program.lanes, per_thread=4)
        progress = np.zeros((len(work), 16), np.int64)  # a cache line each
        halt = np.zeros(1, np.int64)
        pending = {
            pool().submit(self._advance, rows, records, share, request, done, halt)
            for share, done in zip(work, progress, strict=True)
        }
        try:
            while pending:
                finished, pending = wait(pending, _REPORT_EVERY, FIRST_EXCEPTION)
                for future in finished:
                    future.result()
                request.report(progress.sum() / chains)
        finally:
            halt[0] = 1  # on Ctrl-C each thread stops after its current step
            wait(pending)

        parts = dict(zip(spans, rows.split([x.length for x in spans.values()], 1), strict=True))
        moved = (parts[k].reshape(old.shape).to(old.dtype) for k, old in enumerate(tensors))
        return with_tensors(state, moved), {k: x.to(named[k].dtype) for k, x in records.items()}

    def _advance(
        self,
        rows: Tensor,
        records: dict[str, Tensor],
        chains: range,
        request: DrawRequest,
        progress: np.ndarray,
        halt: np.ndarray,
    ) -> None:
        program, total = self.program, request.kept * request.thin
        workspace = program.workspace + self.density.workspace
        scratch = scratch_memory(workspace + program.port_bytes)
        targets = np.array(
            [records[n].data_ptr() if n in records else 0 for n in self.recordable], np.int64
        )
        chunk = draws_per_chunk(len(chains), self.noise_sizes)
        for before in range(0, total, chunk):
            if halt[0]:
                return
            draws = min(chunk, total - before)
            noise = request.streams.draw(chains, draws, self.noise_sizes)
            program.entry(
                rows.data_ptr(),
                *(x.ctypes.data for x in (*noise, targets, progress, halt)),
                *(scratch.data_ptr() + workspace, scratch.data_ptr(), program.table.data_ptr()),
                *(chains.start, chains.stop, draws, before, request.thin, request.kept),
            )
