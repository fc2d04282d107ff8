"""What every back end provides: a density over many chains, and a runner for a step."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from torch._C import _functorch as functorch
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.utils._pytree import tree_leaves

from ..model.tape import as_one_call

State = Any  # a named tuple of tensors
ChainDensity = Callable[[Tensor], tuple[Tensor, Tensor]]


class Noise(NamedTuple):
    """One draw's random numbers. They stay the same until the draw is finished."""

    normal: Tensor
    uniform: Tensor  # always float64


Step = Callable[[ChainDensity, State, Noise], State]


class Streams:
    """Each chain's own random numbers, so that no result depends on how the work is divided."""

    def __init__(self, seed: np.random.SeedSequence, chains: int) -> None:
        self._generators = [
            [np.random.Generator(np.random.SFC64(child)) for child in seed.spawn(chains)]
            for _ in Noise._fields
        ]

    def only(self, chains: range) -> "Streams":
        """The streams of some of the chains, numbered from 0."""
        part = copy.copy(self)
        part._generators = [kind[chains.start : chains.stop] for kind in self._generators]
        return part

    def draw(self, chains: range, draws: int, sizes: tuple[int, int]) -> list[np.ndarray]:
        """Normal and uniform numbers, each of shape (chains, draws, size)."""
        normal, uniform = (np.empty((len(chains), draws, size)) for size in sizes)
        for row, chain in enumerate(chains):
            if sizes[0]:
                self._generators[0][chain].standard_normal(out=normal[row])
            if sizes[1]:
                self._generators[1][chain].random(out=uniform[row])
        return [normal, uniform]


@dataclass(frozen=True)
class Job:
    """Finish `kept × thin` draws in each chain, and record the named fields of every `thin`-th."""

    kept: int
    thin: int
    fields: Sequence[str]
    streams: Streams
    report: Callable[[float], None]  # told of the mean number of draws finished so far


class Runner(Protocol):
    def __call__(self, state: State, job: Job) -> tuple[State, dict[str, Tensor]]:
        """The last state, and the records, of shape (chains, kept, ...)."""


class Density(ABC):
    """The value, in float64, and the gradient of a function at one point for each chain."""

    backend: str
    # About how many additions and products one value takes; None if the function has no graph.
    # Unlike a time, it is the same on every machine and back end.
    work: int | None = None

    def __init__(self, example: Tensor) -> None:
        self.size, self.dtype, self.device = len(example), example.dtype, example.device
        self.looks_for_jump: Callable[[], bool] = lambda: True

    @cached_property
    def may_jump(self) -> bool:
        """Whether the value may have a finite discontinuity. Kinks and walls to −∞ are none.

        A sampler without an accept step sees only gradients, and so cannot see a jump.
        """
        return self.looks_for_jump()

    @abstractmethod
    def __call__(self, z: Tensor) -> tuple[Tensor, Tensor]: ...

    @abstractmethod
    def runner(
        self, step: Step, state: State, noise_sizes: tuple[int, int], recordable: Sequence[str]
    ) -> Runner:
        """Join a step to this density. `state` is an example, with chains on the first axis."""

    def over_chains(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function(density, *args)`, written for one chain, run on all of them."""

        def on_all(*args: Any) -> Any:
            density = partial(self._under_vmap, len(tree_leaves(args)[0]))
            return torch.vmap(partial(function, density))(*args)

        return on_all

    def _under_vmap(self, chains: int, z: Tensor) -> tuple[Tensor, Tensor]:
        """Step outside `vmap`, to take all the chains at once."""
        level = functorch.current_level()
        rows = functorch._remove_batch_dim(z, level, chains, 0)
        with temporarily_clear_interpreter_stack():
            value, gradient = as_one_call(self, rows.to(self.dtype))
        return functorch._add_batch_dim(value, 0, level), functorch._add_batch_dim(
            gradient, 0, level
        )


def draws_per_chunk(chains: int, noise_sizes: tuple[int, int]) -> int:
    """As many draws as keep a buffer of their random numbers near a megabyte."""
    return max(1, 2**17 // (chains * max(sum(noise_sizes), 1)))


def without_nan(value: Tensor) -> Tensor:
    return torch.where(value.isnan(), -torch.inf, value)
