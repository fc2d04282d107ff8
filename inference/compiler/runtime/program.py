"""Turn LLVM IR into machine code for this processor, once for each distinct text."""

import ctypes
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, lru_cache

import llvmlite.binding as llvm
import numpy as np
import torch
from torch import Tensor

from ...errors import NotLowerable
from ...parallel.threads import in_shares
from ..codegen.assembler import BYTES, Module
from ..codegen.buffers import Buffer, Storage
from ..codegen.kernel import PORTS
from ..ir.graph import Array, DType

MAX_WORKSPACE = 2**30  # bytes, for each thread
_WORTH_A_THREAD = 2**18  # operations on vectors; fewer end before a thread has woken
_LOCK = threading.Lock()
_USUAL_VECTOR = 32  # bytes


@dataclass(frozen=True)
class Target:
    cpu: str
    features: str
    vector_bytes: int


@cache
def host() -> Target:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    features = llvm.get_host_cpu_features()
    width = 64 if features.get("avx512f") else 32 if features.get("avx") else 16
    return Target(llvm.get_host_cpu_name(), features.flatten(), width)


@lru_cache(maxsize=64)
def machine_code(text: str, target: Target) -> llvm.ExecutionEngine:
    """The code lives as long as the engine. Data are not in the text, so folds share one."""
    with _LOCK:
        machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
            cpu=target.cpu, features=target.features, opt=2, jit=True
        )
        context = llvm.create_context()
        module = llvm.parse_assembly(text, context)
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        # The loops are already vector code in their final order, so few passes pay.
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_simplify_cfg_pass()
        passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
        engine = llvm.create_mcjit_compiler(module, machine)
        engine.finalize_object()
        return engine


class Program:
    """A module being written, and then its machine code with the table that feeds it."""

    def __init__(self, dtype: DType, chains: int | None = None) -> None:
        """If it is for few `chains`, it has no idle lanes to take room in the cache."""
        self.target = host()
        if chains and chains * BYTES[dtype] <= _USUAL_VECTOR < self.target.vector_bytes:
            self.target = replace(self.target, vector_bytes=_USUAL_VECTOR)
        self.lanes = self.target.vector_bytes // BYTES[dtype]
        self.module, self.storage = Module(self.lanes), Storage(self.lanes, dtype)
        self._idle_scratch: list[Tensor] = []

    def buffer(self, port: int, offset: int, x: Array) -> Buffer:
        return self.storage.packed(PORTS[port], offset, x.squeeze().shape, x.dtype)

    def link(self, name: str, pointers: int, counts: int, port_bytes: int) -> None:
        """Compile the module, and make `entry` the function of that name."""
        self.workspace, self.port_bytes = self.storage.workspace, port_bytes
        if self.workspace > MAX_WORKSPACE:
            raise NotLowerable(f"a workspace of {self.workspace / 2**30:.1f} GB for each thread")
        self.engine = machine_code(self.module.text(), self.target)
        kinds = [*[ctypes.c_void_p] * pointers, *[ctypes.c_int64] * counts]
        address = self.engine.get_function_address(name)
        self.entry: Callable[..., None] = ctypes.CFUNCTYPE(None, *kinds)(address)
        self._data = self.storage.table
        self.table = torch.from_numpy(
            np.array([x if isinstance(x, int) else x.ctypes.data for x in self._data], np.int64)
        )
        del self.module, self.storage

    def over_rows(self, rows: int, work: int, *arrays: Tensor) -> None:
        """Call `entry(*arrays, scratch, start, stop)` on rows of `work` operations each."""

        def run(share: range) -> None:
            try:
                scratch = self._idle_scratch.pop()
            except IndexError:
                scratch = scratch_memory(self.port_bytes + self.workspace)
            pointers = [x.data_ptr() for x in (*arrays, scratch)]
            self.entry(*pointers, share.start, share.stop)
            self._idle_scratch.append(scratch)

        if work * rows < _WORTH_A_THREAD * self.lanes:
            run(range(rows))
        else:
            in_shares(run, rows, self.lanes)


def scratch_memory(size: int) -> Tensor:
    return torch.zeros(size + 64, dtype=torch.uint8, device="cpu")  # torch aligns to 64 bytes
