"""A sampler's step as machine code, which calls the density's kernel through a pointer."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, wait
from functools import cache, lru_cache
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from ...model.isolation import isolated
from ...parallel.threads import pool, shares
from ..codegen import advance
from ..codegen.advance import Transfer
from ..codegen.assembler import BYTES
from ..contract import (
    DrawRequest,
    Noise,
    Stage,
    Stages,
    State,
    Step,
    draws_per_chunk,
    named_tensors,
    with_tensors,
)
from ..ir.graph import DType
from ..trace.memory import graph_dtype
from .program import Program, Target, scratch_memory
from .stages import NOISE, BuiltStage, Place, TracedStage, build_stages, part_of, trace_stages

_REPORT_EVERY = 0.1  # seconds
_WORTH_SHARING = 1024  # elements
_NOISE_PATHS = [NOISE + name for name in Noise._fields]


@cache
def _loop(dtype: DType, target: Target) -> Program:
    program = Program(dtype, target.vector_bytes // BYTES[dtype])
    advance.write_advance(program.module, dtype)
    program.link("advance", len(advance.POINTERS), len(advance.COUNTS), 0)
    return program


class _Plan(NamedTuple):
    places: dict[str, Place]
    port_bytes: int
    written: set[str]
    stages: list[BuiltStage]


def _table(rows: Sequence[Sequence[int]]) -> np.ndarray:
    return np.array([len(rows), *chain.from_iterable(rows)], np.int64)


def _transfers(places: Mapping[str, Place], matrices: Iterable[tuple[str, int]]) -> np.ndarray:
    fields = ((places[path], address) for path, address in matrices)
    return _table(
        [Transfer(x.offset or 0, x.length, BYTES[x.stored], at) for x, at in fields if x.length]
    )


def _is_common_matrix(x: Tensor) -> bool:
    """Whether the chains can share one copy, which saves memory traffic and changes no result."""
    is_large = x.ndim > 2 and x.numel() > _WORTH_SHARING * len(x)
    return is_large and (not x.stride(0) or x.equal(x[:1].expand_as(x)))


class _Planner:
    """Lays out each form of a state, and builds a step for it. It knows nothing of the density.

    A part of the state may change its shapes. Only the stages that touch it are built again.
    """

    def __init__(self, step: Step, noise_sizes: tuple[int, int], dtype: DType, lanes: int) -> None:
        self._noise_sizes, self._dtype, self._lanes = noise_sizes, dtype, lanes
        self._stages = step.stages if isinstance(step, Stages) else (Stage(step),)
        self._traced: list[dict[tuple, TracedStage]] = [{} for _ in self._stages]
        self._built: dict[tuple, BuiltStage] = {}
        self._plans: dict[tuple, _Plan] = {}

    def plan(self, state: State, named: Mapping[str, Tensor]) -> _Plan:
        key = tuple((k, x.shape[1:], x.dtype, _is_common_matrix(x)) for k, x in named.items())
        if key not in self._plans:
            with isolated():
                self._plans[key] = self._new_plan(state, {path for path, *_, alike in key if alike})
        return self._plans[key]

    def _new_plan(self, state: State, common: set[str]) -> _Plan:
        one, kinds = tree_map(lambda x: x[0], state), (state.position.dtype, torch.float64)
        pairs = zip(self._noise_sizes, kinds, strict=True)
        noise = Noise(*(torch.full((n,), 0.5, dtype=kind) for n, kind in pairs))
        fields = named_tensors(noise, NOISE) | named_tensors(one)
        traced = [stage for stage in self._trace(one, noise, fields) if stage.writes]

        written = {path for stage in traced for path in stage.writes}
        by_row = {stage.over for stage in self._stages}
        places, end = {}, 0
        for path, x in fields.items():
            stored = self._dtype if x.dtype == torch.bool else graph_dtype(x.dtype)
            is_shared = path in common - written and part_of(path) not in by_row
            places[path] = Place(tuple(x.shape), stored, None if is_shared else end)
            end += 0 if is_shared else x.numel() * self._lanes * BYTES[stored]

        keys = {stage: (stage, *stage.touched(places).values()) for stage in traced}
        missing = [stage for stage in traced if keys[stage] not in self._built]
        built = build_stages(missing, places, Program(self._dtype, self._lanes))
        self._built.update(zip((keys[stage] for stage in missing), built, strict=True))
        return _Plan(places, end, written, [self._built[key] for key in keys.values()])

    def _trace(self, one: State, noise: Noise, fields: Mapping[str, Tensor]) -> list[TracedStage]:
        def shapes(stage: TracedStage) -> tuple:
            return tuple((path, x.shape, x.dtype) for path, x in stage.touched(fields).items())

        def fitting(known: Mapping[tuple, TracedStage]) -> TracedStage | None:
            return next((stage for key, stage in known.items() if key == shapes(stage)), None)

        if missing := [k for k, known in enumerate(self._traced) if not fitting(known)]:
            fresh = trace_stages([self._stages[k] for k in missing], one, noise)
            for k, stage in zip(missing, fresh, strict=True):
                self._traced[k][shapes(stage)] = stage
        return list(filter(None, map(fitting, self._traced)))


@lru_cache(maxsize=32)
def _shared_planner(step: Stages, size: int, target: Target, *args: Any) -> _Planner:
    return _Planner(step, *args)


class NativeRunner:
    def __init__(
        self, density: Program, step: Step, state: State, noise_sizes: tuple[int, int]
    ) -> None:
        self._density, self._noise_sizes = density, noise_sizes
        self._dtype = graph_dtype(state.position.dtype)
        self._loop = _loop(self._dtype, density.target)
        layout = noise_sizes, self._dtype, self._loop.lanes
        if isinstance(step, Stages):
            self._planner = _shared_planner(step, state.position.shape[1], density.target, *layout)
        else:
            self._planner = _Planner(step, *layout)
        self._planner.plan(state, named_tensors(state))

    def __call__(self, state: State, request: DrawRequest) -> tuple[State, dict[str, Tensor]]:
        chains, named = len(state.position), named_tensors(state)
        plan = self._planner.plan(state, named)
        places, shared, rows = plan.places, {}, {}
        for path, x in named.items():
            stored, is_shared = getattr(torch, places[path].stored), places[path].offset is None
            if is_shared:
                shared[path] = x[0].to(stored).contiguous()
            else:
                rows[path] = torch.empty(x.shape, dtype=stored, device="cpu").copy_(x)
        records = {
            k: rows[k].new_empty((chains, request.kept, *places[k].shape)) for k in request.paths
        }
        calls = [stage.linked(self._density, shared) for stage in plan.stages]
        tables = {
            "calls": _table([call for call, _ in calls]),
            "inputs": _transfers(places, ((k, x.data_ptr()) for k, x in rows.items())),
            "outputs": _transfers(places, ((k, rows[k].data_ptr()) for k in plan.written)),
            "records": _transfers(places, ((k, x.data_ptr()) for k, x in records.items())),
        }
        self._in_threads(lambda *args: self._advance(plan, tables, request, *args), chains, request)
        moved = (rows[k].to(x.dtype) if k in plan.written else x for k, x in named.items())
        return with_tensors(state, moved), {k: x.to(named[k].dtype) for k, x in records.items()}

    def _in_threads(self, run: Callable[..., None], chains: int, request: DrawRequest) -> None:
        work = shares(chains, self._loop.lanes, per_thread=4)
        progress = np.zeros((len(work), 16), np.int64)  # a cache line each
        halt = np.zeros(1, np.int64)
        pending = {
            pool().submit(run, share, done, halt)
            for share, done in zip(work, progress, strict=True)
        }
        try:
            while pending:
                finished, pending = wait(pending, _REPORT_EVERY, FIRST_EXCEPTION)
                for future in finished:
                    future.result()
                request.report(progress[:, 0].sum() / chains)
        finally:
            halt[0] = 1  # on Ctrl-C each thread stops after its current step
            wait(pending)
        request.count(int(progress[:, 1].sum()))

    def _advance(
        self,
        plan: _Plan,
        tables: Mapping[str, np.ndarray],
        request: DrawRequest,
        chains: range,
        progress: np.ndarray,
        halt: np.ndarray,
    ) -> None:
        workspace = max((stage.workspace for stage in plan.stages), default=0)
        port, work = map(scratch_memory, (plan.port_bytes, workspace + self._density.workspace))
        finished = plan.places["finished"].offset if "finished" in plan.places else -1
        total, chunk = request.kept * request.thin, draws_per_chunk(len(chains), self._noise_sizes)
        for before in range(0, total, chunk):
            if halt[0]:
                return
            draws = min(chunk, total - before)
            normal, uniform = request.streams.draw(chains, draws, self._noise_sizes)
            noise = normal.astype(self._dtype, copy=False), uniform
            addresses = ((k, x.ctypes.data) for k, x in zip(_NOISE_PATHS, noise, strict=True))
            arrays = {**tables, "noise": _transfers(plan.places, addresses)}
            self._loop.entry(
                *(arrays[name].ctypes.data for name in advance.TABLES),
                *(progress.ctypes.data, halt.ctypes.data, port.data_ptr(), work.data_ptr()),
                *(chains.start, chains.stop, draws, before, request.thin, request.kept, finished),
            )
