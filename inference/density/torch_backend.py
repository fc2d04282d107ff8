"""The torch back ends: `vmap` of a traced graph, and a loop over chains for what has no graph."""

from collections import Counter
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ..compiler.contract import (
    ChainDensity,
    Density,
    DrawRequest,
    Noise,
    Runner,
    State,
    Step,
    draws_per_chunk,
    named_tensors,
    with_tensors,
    without_nan,
)
from ..errors import FallbackWarning, NotTraceable, warn
from ..model.batching import slow_rules_allowed
from ..model.isolation import isolated
from ..model.rejections import is_rejection
from ..model.tape import DispatchMode, Replay, record
from ..parallel.threads import all_threads
from .verification import Function, in_full_precision

_CALLS_BEFORE_RECORDING = 3  # with this many chains; a recording costs as much as dozens of calls
_MATRIX_PRODUCTS = ("mm", "bmm", "mv", "dot")
_STEPS_PER_BATCH = 16
_TRIALS = 3  # at one point, rounding may put a ReLU on the other side of its kink


class _StrongZeros(DispatchMode):
    """A backward pass in which a cotangent of zero passes on zero, even through a NaN."""

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = func.overloadpacket.__name__
        if name in _MATRIX_PRODUCTS:
            args = [x.nan_to_num(0, 0, 0) for x in args]
        result = func(*args, **(kwargs or {}))
        if name == "linalg_solve_triangular":
            return result.masked_fill((args[1] == 0).flatten(-2).all(-1)[..., None, None], 0)
        is_arithmetic = name in ("mul", "div")
        if is_arithmetic or ("_backward" in name and isinstance(result, Tensor)):
            for factor in args[: 2 if name == "mul" else 1]:
                if isinstance(factor, Tensor) and (is_arithmetic or factor.shape == result.shape):
                    result = result.masked_fill((factor == 0) & result.isnan(), 0)
        return result


def _value_and_gradient(function: Function, is_guarded: bool, z: Tensor) -> tuple[Tensor, Tensor]:
    gradient = None
    with torch.enable_grad():
        z = z.detach().requires_grad_()
        value = function(z)
        if value.requires_grad:
            with _StrongZeros() if is_guarded else nullcontext():
                (gradient,) = torch.autograd.grad(value, z, allow_unused=True)
    return without_nan(value.detach()), torch.zeros_like(z) if gradient is None else gradient


class _InTorch(Density):
    counted = slice(None)  # the chains whose gradients a runner counts

    def runner(self, step: Step, state: State, noise_sizes: tuple[int, int]) -> Runner:
        return _TorchRunner(self, step, noise_sizes)


class EagerDensity(_InTorch):
    backend = "eager"

    def __init__(self, function: Function, example: Tensor) -> None:
        super().__init__(example)
        self._function = function

    def __call__(self, z: Tensor) -> tuple[Tensor, Tensor]:
        with in_full_precision(z.device):
            values, gradients = zip(*map(self._at, z), strict=True)
        return torch.stack(values), torch.stack(gradients)

    def _at(self, z: Tensor) -> tuple[Tensor, Tensor]:
        try:
            value, gradient = _value_and_gradient(self._function, False, z)
        except Exception as error:
            if not is_rejection(error):
                raise
            return z.new_full((), -torch.inf, dtype=torch.float64), torch.zeros_like(z)
        if value.isfinite() and not gradient.isfinite().all():
            return _value_and_gradient(self._function, True, z)
        return value, gradient


class TorchDensity(_InTorch):
    backend = "torch"

    def __init__(
        self,
        function: Function,
        example: Tensor,
        *,
        is_guarded: bool = False,
        in_turn: bool = False,
    ) -> None:
        super().__init__(example)
        self._takes_turns = in_turn
        with isolated():
            self._one_chain = record(partial(_value_and_gradient, function, is_guarded), example)
        self._example = example
        self._by_count: dict[int, Replay] = {}
        self._calls: Counter[int] = Counter()

    def __call__(self, z: Tensor) -> tuple[Tensor, Tensor]:
        chains = len(z)
        self._calls[chains] += 1
        with torch.no_grad(), all_threads(), slow_rules_allowed(), in_full_precision(z.device):
            if self._takes_turns:
                self._by_count[chains] = self._in_turn
            elif chains not in self._by_count:
                self._by_count[chains] = self._batched(chains)
            elif self._calls[chains] == _CALLS_BEFORE_RECORDING:
                with suppress(NotTraceable):  # it only saves time
                    self._by_count[chains] = record(self._by_count[chains], z)
            values, gradients = self._by_count[chains](z.contiguous())
        return values, gradients

    def _batched(self, chains: int) -> Replay:
        """`vmap`, if it is right. Some of its rules mix chains up, and only at certain counts."""
        generator, batched = torch.Generator().manual_seed(0), torch.vmap(self._one_chain)
        ends = sorted({0, chains - 1})
        try:
            for _ in range(_TRIALS):
                noise = torch.randn(chains, self.size, generator=generator)
                points = self._example + 0.3 * noise.to(self._example)
                found, expected = batched(points), self._in_turn(points[ends])
                if all(_agree(x[ends], y) for x, y in zip(found, expected, strict=True)):
                    return batched
            reason = "its results differ from those for one chain"
        except (RuntimeError, IndexError) as error:
            reason = str(error)
        warn(
            f"torch.vmap cannot run the model ({reason}). Chains run in turn, which is slower.",
            FallbackWarning,
        )
        return self._in_turn

    def _in_turn(self, z: Tensor) -> list[Tensor]:
        return [torch.stack(parts) for parts in zip(*map(self._one_chain, z), strict=True)]


def _agree(found: Tensor, expected: Tensor) -> bool:
    allowed = 1e-3 * (1 + expected.nan_to_num(0, 0, 0).abs().max())
    return not ((found - expected).abs() > allowed).any()


class _TorchRunner:
    """Nothing in a step asks the host, so a GPU waits for it only between batches of steps."""

    def __init__(self, density: _InTorch, step: Step, noise_sizes: tuple[int, int]) -> None:
        def counted(density: ChainDensity, state: State, noise: Noise) -> State:
            calls: list[Tensor] = []

            def noted(z: Tensor, *numbers: Tensor) -> tuple[Tensor, Tensor]:
                calls.append(z)
                return density(z, *numbers)

            moved = step(noted, state, noise)
            self._gradients_a_step = len(calls)
            return moved

        self._step, self._noise_sizes = density.over_chains(counted), noise_sizes
        self._by_shapes: dict[tuple[torch.Size, ...], Replay] = {}
        self._gradients_a_step, self._counted = 0, density.counted

    def _recorded(self, state: State, noise: Noise) -> Replay:
        """From (is_active, *noise, *state) to (is_finished, *state)."""

        def masked(is_active: Tensor, normal: Tensor, uniform: Tensor, *old: Tensor) -> State:
            moved = self._step(with_tensors(state, old), Noise(normal, uniform))
            is_finished = is_active & getattr(moved, "finished", True)
            return is_finished, *map(partial(_where, is_active), tree_leaves(moved), old)

        shapes = tuple(x.shape for x in tree_leaves(state))
        if shapes not in self._by_shapes:
            is_active = state.position.new_ones(len(state.position), dtype=torch.bool)
            self._by_shapes[shapes] = record(masked, is_active, *noise, *tree_leaves(state))
        return self._by_shapes[shapes]

    def __call__(self, state: State, request: DrawRequest) -> tuple[State, dict[str, Tensor]]:
        chains, device, dtype = len(state.position), state.position.device, state.position.dtype
        named = {path: x.contiguous() for path, x in named_tensors(state).items()}
        everyone = torch.arange(chains, device=device)
        kept, thin = request.kept, request.thin
        records = {  # a step that has nothing to record writes to one spare slot
            k: named[k].new_empty((chains, kept + 1, *named[k].shape[1:])) for k in request.paths
        }
        total, chunk = kept * thin, draws_per_chunk(chains, self._noise_sizes)
        steps = torch.zeros_like(everyone)
        for first in range(0, total, chunk):
            count = min(chunk, total - first)
            drawn = request.streams.draw(range(chains), count, self._noise_sizes)
            normal = torch.from_numpy(drawn[0]).to(device, dtype)
            uniform = torch.from_numpy(drawn[1]).to(device)
            step = self._recorded(state, Noise(normal[:, 0], uniform[:, 0]))
            done, least = torch.zeros_like(everyone), 0
            while least < count:
                for _ in range(min(count - least, _STEPS_PER_BATCH)):
                    row = everyone, done.clamp(max=count - 1)
                    noise = normal[row], uniform[row]
                    is_finished, *moved = step(is_active := done < count, *noise, *named.values())
                    steps += is_active
                    named, done = dict(zip(named, moved, strict=True)), done + is_finished
                    if records:
                        is_kept = is_finished & ((first + done) % thin == 0)
                        slot = torch.where(is_kept, (first + done) // thin - 1, kept)
                        for path, values in records.items():
                            values[everyone, slot] = named[path]
                finished = done.tolist()
                least = min(finished)
                request.report(first + sum(finished) / chains)
        request.count(self._gradients_a_step * sum(steps[self._counted].tolist()))
        return with_tensors(state, named.values()), {k: x[:, :-1] for k, x in records.items()}


def _where(is_active: Tensor, new: Tensor, old: Tensor) -> Tensor:
    if new is old:
        return old
    return torch.where(is_active.view(-1, *[1] * (old.ndim - 1)), new.to(old.dtype), old)
