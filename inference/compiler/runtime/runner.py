"""A sampler's step as machine code, which calls the density's kernel through a pointer."""

from collections.abc import Sequence
from concurrent.futures import FIRST_EXCEPTION, wait

import numpy as np
import torch
from torch import Tensor

from ...errors import NotTraceable
from ...model.isolation import isolated
from ...parallel.threads import pool, shares
from ..codegen.harness import ADVANCE_COUNTS, ADVANCE_POINTERS, Port, write_advance
from ..codegen.kernel import CALLEE, CALLEE_TABLE, CALLEE_WORK, write_kernel
from ..contract import Job, Noise, State, Step, draws_per_chunk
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

        fields, randoms = ([tracer.variable(x) for x in group] for group in (state, noise))
        try:
            moved = step(
                density, type(state)(*(x for x, _ in fields)), Noise(*(x for x, _ in randoms))
            )
        except NotTraceable as error:
            raise ValueError(
                f"A sampler's step must use torch.where, not Python: {error}."
            ) from None
        for name, old, new in zip(state._fields, state, moved, strict=True):
            if not isinstance(new, Tensor) or new.shape != old.shape:
                raise ValueError(
                    f"The step must return {name!r} as a tensor of shape {tuple(old.shape)}."
                )
        updates = [tracer.read(new.to(old.dtype)) for old, new in zip(state, moved, strict=True)]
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
        one = type(state)(*(field[0] for field in state))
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
        names = list(state._fields)
        finished = names.index("finished") if "finished" in names else None
        recorded = [names.index(name) for name in recordable]
        ports = write_advance(program.module, self.port, noise_port, finished, recorded)
        program.link("advance", len(ADVANCE_POINTERS), len(ADVANCE_COUNTS), ports)

    def __call__(self, state: State, job: Job) -> tuple[State, dict[str, Tensor]]:
        chains, spans = len(state.position), self.port.spans
        rows = torch.cat([state[k].reshape(chains, spans[k].length).double() for k in spans], dim=1)
        records = {}
        for name in job.fields:
            stored = getattr(torch, spans[state._fields.index(name)].stored)
            records[name] = rows.new_empty(
                (chains, job.kept, *getattr(state, name).shape[1:]), dtype=stored
            )

        work = shares(chains, self.program.lanes, per_thread=4)
        progress, halt = (
            np.zeros((len(work), 16), np.int64),
            np.zeros(1, np.int64),
        )  # a cache line each
        pending = {
            pool().submit(self._advance, rows, records, share, job, done, halt)
            for share, done in zip(work, progress, strict=True)
        }
        try:
            while pending:
                finished, pending = wait(pending, _REPORT_EVERY, FIRST_EXCEPTION)
                for future in finished:
                    future.result()
                job.report(progress.sum() / chains)
        finally:
            halt[0] = 1  # on Ctrl-C each thread stops after its current step
            wait(pending)

        parts = dict(
            zip(spans, rows.split([span.length for span in spans.values()], dim=1), strict=True)
        )
        moved = type(state)(
            *(parts[k].reshape(old.shape).to(old.dtype) for k, old in enumerate(state))
        )
        return moved, {name: x.to(getattr(state, name).dtype) for name, x in records.items()}

    def _advance(
        self,
        rows: Tensor,
        records: dict[str, Tensor],
        chains: range,
        job: Job,
        progress: np.ndarray,
        halt: np.ndarray,
    ) -> None:
        program, total = self.program, job.kept * job.thin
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
            noise = job.streams.draw(chains, draws, self.noise_sizes)
            program.entry(
                rows.data_ptr(),
                *(x.ctypes.data for x in (*noise, targets, progress, halt)),
                *(scratch.data_ptr() + workspace, scratch.data_ptr(), program.table.data_ptr()),
                *(chains.start, chains.stop, draws, before, job.thin, job.kept),
            )
