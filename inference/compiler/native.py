"""The native back end: a density, and a step that calls it, each compiled to machine code."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from .codegen.harness import write_evaluate
from .codegen.kernel import write_kernel
from .codegen.schedule import work
from .contract import Density, Runner, State, Step
from .ir.gradient import gradient
from .ir.graph import Array, Operand, apply, ordered, paths, placeholder, where
from .runtime.program import Program
from .runtime.runner import NativeRunner


def _answers(
    value: Array, variable: Array, earlier: Sequence[Array], is_guarded: bool
) -> Iterator[list[Array]]:
    """The value and the gradient after each path. The value is NaN until a lane's path has come."""

    def of(x: Array) -> list[Array]:
        slope = gradient(x, variable, is_guarded=is_guarded)
        return [where(apply("eq", x, x), x, -math.inf).to("float64"), slope]

    branches = paths(value)
    if not branches:
        yield of(value)
        return
    for k, (holds, own) in enumerate(branches):
        before: Sequence[Operand] = earlier if k else (math.nan, 0)
        yield [where(holds, *pair) for pair in zip(of(own), before, strict=True)]
    yield [where(apply("eq", earlier[0], earlier[0]), earlier[0], -math.inf)]


class NativeDensity(Density):
    backend = "native"
    built_work: int

    def __init__(
        self,
        value: Array,
        variable: Array,
        example: Tensor,
        *,
        chains: int | None = None,
        is_guarded: bool = False,
    ) -> None:
        super().__init__(example)
        program = self.program = Program(variable.dtype, chains)
        program.storage.buffers[variable.node] = program.buffer(0, 0, variable)
        earlier = [placeholder((), "float64"), placeholder(variable.shape, variable.dtype)]
        ports = [program.buffer(port, 0, x) for port, x in enumerate(earlier, 1)]
        program.storage.buffers.update(zip((x.node for x in earlier), ports, strict=True))
        answers = list(_answers(value, variable, earlier, is_guarded))
        self.built_work = work(ordered(answers[0]))
        outputs = (list(zip(answer, ports, strict=False)) for answer in answers)
        write_kernel(program.module, program.storage, *outputs)
        port_bytes = write_evaluate(program.module, self.size, variable.dtype)
        program.link("evaluate", pointers=5, counts=2, port_bytes=port_bytes)

    def __call__(self, z: Tensor) -> tuple[Tensor, Tensor]:
        z, (chains, size) = z.contiguous(), z.shape
        assert z.dtype == self.dtype and size == self.size
        values, gradients = torch.from_numpy(np.empty(chains)), torch.empty_like(z)
        self.program.over_rows(chains, self.built_work, z, values, gradients, self.program.table)
        return values, gradients

    def runner(self, step: Step, state: State, noise_sizes: tuple[int, int]) -> Runner:
        return NativeRunner(self.program, step, state, noise_sizes)
