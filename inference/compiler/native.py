"""The native back end: a density, and a step that calls it, each compiled to machine code."""

import ctypes
import math
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, wait

import numpy as np
import torch
from torch import Tensor

from ..errors import NotLowerable, NotTraceable
from ..model.isolation import isolated
from ..parallel.threads import pool, shares, thread_count
from . import machine, structure
from .assembler import BYTES, Module
from .buffers import Buffer, Storage
from .contract import Density, Job, Noise, Runner, State, Step, draws_per_chunk
from .gradient import gradient
from .graph import Array, DType, apply, where
from .harness import ADVANCE_COUNTS, ADVANCE_POINTERS, Port, write_advance, write_evaluate
from .kernel import CALLEE, CALLEE_TABLE, CALLEE_WORK, PORTS, write_kernel
from .memory import graph_dtype
from .sharing import BOARD_LENGTH, write_sharing
from .trace import tracing

MAX_WORKSPACE = 2**30  # bytes, for each thread
_REPORT_EVERY = 0.1


class Program:
    """A module being written, and then its machine code with the table that feeds it."""

    def __init__(self, dtype: DType) -> None:
        self.target = machine.host()
        self.lanes = self.target.vector_bytes // BYTES[dtype]
        self.module, self.storage = Module(self.lanes), Storage(self.lanes, dtype)

    def buffer(self, port: int, offset: int, x: Array) -> Buffer:
        return self.storage.packed(PORTS[port], offset, x.squeeze().shape, x.dtype)

    def function(self, name: str, pointers: int, counts: int) -> Callable[..., None]:
        kinds = [*[ctypes.c_void_p] * pointers, *[ctypes.c_int64] * counts]
        return ctypes.CFUNCTYPE(None, *kinds)(self.engine.get_function_address(name))

    def link(self, name: str, pointers: int, counts: int) -> None:
        self.workspace = self.storage.workspace
        if self.workspace > MAX_WORKSPACE:
            raise NotLowerable(f"a workspace of {self.workspace / 2**30:.1f} GB for each thread")
        self.engine = machine.machine_code(self.module.text(), self.target)
        self.entry = self.function(name, pointers, counts)
        self._data = self.storage.table
        self.entries = np.array(
            [x if isinstance(x, int) else x.ctypes.data for x in self._data], np.int64
        )
        self.table = self.entries.ctypes.data
        del self.module, self.storage


def scratch_memory(size: int) -> Tensor:
    return torch.zeros(size + 64, dtype=torch.uint8, device="cpu")  # torch aligns to 64 bytes


class _Team:
    """The memory of one caller and its helpers."""

    def __init__(self, scratch_bytes: int) -> None:
        self.board, self.own = scratch_memory(8 * BOARD_LENGTH), scratch_memory(scratch_bytes)
        self.spare: list[Tensor] = []
        self.helping: list[None] = []  # a list, since append and pop are atomic


class NativeDensity(Density):
    backend = "native"

    def __init__(self, value: Array, variable: Array, example: Tensor) -> None:
        super().__init__(example)
        program = self.program = Program(variable.dtype)
        slope = gradient(value, variable)
        value = where(apply("eq", value, value), value, -math.inf).to("float64")
        program.storage.buffers[variable.node] = program.buffer(0, 0, variable)
        outputs = [(x, program.buffer(port, 0, x)) for port, x in enumerate((value, slope), 1)]
        write_kernel(program.module, program.storage, outputs)
        ports = write_evaluate(program.module, self.size, variable.dtype)
        write_sharing(program.module)
        program.link("lead", pointers=6, counts=1)
        self._help = program.function("help", pointers=3, counts=0)
        self._scratch_bytes = ports + program.workspace
        self._teams: list[_Team] = []  # idle ones; callers in several threads each take their own

    def __call__(self, z: Tensor) -> tuple[Tensor, Tensor]:
        z, (chains, size), program = z.contiguous(), z.shape, self.program
        assert z.dtype == self.dtype and size == self.size
        values, gradients = torch.from_numpy(np.empty(chains)), torch.empty_like(z)
        try:
            team = self._teams.pop()
        except IndexError:
            team = _Team(self._scratch_bytes)
        for _ in range(len(team.helping) + 1, min(thread_count(), -(-chains // program.lanes))):
            team.helping.append(None)
            pool().submit(self._join, team)
        arrays = z.data_ptr(), values.data_ptr(), gradients.data_ptr()
        program.entry(team.board.data_ptr(), team.own.data_ptr(), program.table, *arrays, chains)
        self._teams.append(team)
        return values, gradients

    def _join(self, team: "_Team") -> None:
        try:
            scratch = team.spare.pop()
        except IndexError:
            scratch = scratch_memory(self._scratch_bytes)
        self._help(team.board.data_ptr(), scratch.data_ptr(), self.program.table)
        team.spare.append(scratch)
        team.helping.pop()

    def runner(
        self, step: Step, state: State, noise_sizes: tuple[int, int], recordable: Sequence[str]
    ) -> Runner:
        return _NativeRunner(self, step, state, noise_sizes, recordable)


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


class _NativeRunner:
    def __init__(
        self,
        density: NativeDensity,
        step: Step,
        state: State,
        noise_sizes: tuple[int, int],
        recordable: Sequence[str],
    ) -> None:
        self.density, self.noise_sizes, self.recordable = density, noise_sizes, list(recordable)
        one = type(state)(*(field[0] for field in state))
        kinds = (density.dtype, torch.float64)
        noise = Noise(
            *(torch.full((n,), 0.5, dtype=k) for n, k in zip(noise_sizes, kinds, strict=True))
        )
        fields, randoms, updates = _trace_step(step, one, noise)

        program = self.program = Program(graph_dtype(density.dtype))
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
        storage.table[CALLEE] = density.program.engine.get_function_address("kernel")
        storage.table[CALLEE_TABLE] = density.program.table
        storage.table[CALLEE_WORK] = storage.workspace
        names = list(state._fields)
        finished = names.index("finished") if "finished" in names else None
        recorded = [names.index(name) for name in recordable]
        self._ports = write_advance(program.module, self.port, noise_port, finished, recorded)
        program.link("advance", len(ADVANCE_POINTERS), len(ADVANCE_COUNTS))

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
        workspace = program.workspace + self.density.program.workspace
        scratch = scratch_memory(workspace + self._ports)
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
                *(scratch.data_ptr() + workspace, scratch.data_ptr(), program.table),
                *(chains.start, chains.stop, draws, before, job.thin, job.kept),
            )
