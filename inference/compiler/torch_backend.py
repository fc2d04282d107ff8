"""The torch back ends: `vmap` of a traced graph, and a loop over chains for what has no graph."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..isolation import isolated
from .contract import Density, Job, Noise, Runner, State, Step, draws_per_chunk, without_nan

Function = Callable[[Tensor], Tensor]


def _value_and_gradient(function: Function, z: Tensor) -> tuple[Tensor, Tensor]:
    with torch.enable_grad():
        z = z.detach().requires_grad_()
        value = function(z)
        gradient = (
            torch.autograd.grad(value, z, allow_unused=True)[0] if value.requires_grad else None
        )
    return without_nan(value.detach()), torch.zeros_like(z) if gradient is None else gradient


class _InTorch(Density):
    def runner(
        self, step: Step, state: State, noise_sizes: tuple[int, int], recordable: Sequence[str]
    ) -> Runner:
        return partial(_run, self.over_chains(step), noise_sizes)


class EagerDensity(_InTorch):
    backend = "eager"

    def __init__(self, function: Function, example: Tensor) -> None:
        super().__init__(example)
        self._function = function

    def __call__(self, z: Tensor) -> tuple[Tensor, Tensor]:
        values, gradients = zip(
            *(_value_and_gradient(self._function, row) for row in z), strict=True
        )
        return torch.stack(values), torch.stack(gradients)


class TorchDensity(_InTorch):
    backend = "torch"

    def __init__(self, function: Function, example: Tensor) -> None:
        from torch.fx.experimental.proxy_tensor import make_fx  # slow, and often not needed

        super().__init__(example)
        # Our own tracer has shown that Python reads only values that all chains share.
        record = partial(make_fx, _error_on_data_dependent_ops=False)
        with isolated():  # make_fx patches torch while it runs
            graph = record(lambda z: _value_and_gradient(function, z))(example)
            graph = record(torch.func.functionalize(graph))(example)
        self._batched = torch.vmap(_with_constants_folded(graph, example))

    def __call__(self, z: Tensor) -> tuple[Tensor, Tensor]:
        with torch.no_grad():
            return self._batched(z)


def _with_constants_folded(module: Any, example: Tensor) -> Any:
    """Compute once what does not depend on z, copies from the host to a GPU included."""
    graph = module.graph
    graph.eliminate_dead_code()
    interpreter = torch.fx.Interpreter(module, garbage_collect_values=False)
    with torch.no_grad():
        interpreter.run(example)
    varying = set()
    for node in list(graph.nodes):
        value = interpreter.env[node]
        if node.op in ("placeholder", "output") or varying.intersection(node.all_input_nodes):
            varying.add(node)
        elif isinstance(value, Tensor):
            module.register_buffer(f"folded_{node.name}", value.detach())
            with graph.inserting_before(node):
                node.replace_all_uses_with(graph.get_attr(f"folded_{node.name}"))
    graph.eliminate_dead_code()
    module.recompile()
    return module


def _run(
    step: Callable[[State, Noise], State], noise_sizes: tuple[int, int], state: State, job: Job
) -> tuple[State, dict[str, Tensor]]:
    chains, device, dtype = len(state.position), state.position.device, state.position.dtype
    everyone = torch.arange(chains, device=device)
    # A step that records nothing writes to one spare slot, so that no step has to ask the host.
    records = {
        name: getattr(state, name).new_empty(
            (chains, job.kept + 1, *getattr(state, name).shape[1:])
        )
        for name in job.fields
    }
    total, chunk = job.kept * job.thin, draws_per_chunk(chains, noise_sizes)
    for first in range(0, total, chunk):
        count = min(chunk, total - first)
        normal, uniform = map(torch.from_numpy, job.streams.draw(range(chains), count, noise_sizes))
        normal, uniform = normal.to(device, dtype), uniform.to(device)
        done, least = torch.zeros_like(everyone), 0
        while least < count:
            for _ in range(min(count - least, 16)):
                is_active, row = done < count, done.clamp(max=count - 1)
                moved = step(state, Noise(normal[everyone, row], uniform[everyone, row]))
                state = type(state)(*map(partial(_where, is_active), moved, state))
                is_finished = is_active & getattr(moved, "finished", True)
                done = done + is_finished
                is_kept = is_finished & ((first + done) % job.thin == 0)
                slot = torch.where(is_kept, (first + done) // job.thin - 1, job.kept)
                for name, record in records.items():
                    record[everyone, slot] = getattr(state, name)
            least = int(done.min())
            job.report(first + float(done.sum()) / chains)
    return state, {name: record[:, :-1] for name, record in records.items()}


def _where(is_active: Tensor, new: Tensor, old: Tensor) -> Tensor:
    return torch.where(is_active.view(-1, *[1] * (old.ndim - 1)), new.to(old.dtype), old)
