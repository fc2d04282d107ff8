"""The native back end: a density, and a step that calls it, each compiled to machine code."""

import math

import numpy as np
import torch
from torch import Tensor

from .codegen.harness import write_evaluate
from .codegen.kernel import write_kernel
from .codegen.schedule import work
from .contract import Density, Runner, State, Step
from .ir.gradient import gradient
from .ir.graph import Array, apply, ordered, where
from .runtime.program import Program
from .runtime.runner import NativeRunner


class NativeDensity(Density):
    backend = "native"

    def __init__(
        self, value: Array, variable: Array, example: Tensor, *, is_guarded: bool = False
    ) -> None:
        super().__init__(example)
        program = self.program = Program(variable.dtype)
        slope = gradient(value, variable, is_guarded=is_guarded)
        self._work = work(ordered([value, slope]))
        value = where(apply("eq", value, value), value, -math.inf).to("float64")
        program.storage.buffers[variable.node] = program.buffer(0, 0, variable)
        outputs = [(x, program.buffer(port, 0, x)) for port, x in enumerate((value, slope), 1)]
        write_kernel(program.module, program.storage, outputs)
        ports = write_evaluate(program.module, self.size, variable.dtype)
        program.link("evaluate", pointers=5, counts=2, port_bytes=ports)

    def __call__(self, z: Tensor) -> tuple[Tensor, Tensor]:
        z, (chains, size) = z.contiguous(), z.shape
        assert z.dtype == self.dtype and size == self.size
        values, gradients = torch.from_numpy(np.empty(chains)), torch.empty_like(z)
        self.program.over_rows(chains, self._work, z, values, gradients, self.program.table)
        return values, gradients

    def runner(self, step: Step, state: State, noise_sizes: tuple[int, int]) -> Runner:
        return NativeRunner(self.program, step, state, noise_sizes)
