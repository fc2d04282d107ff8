"""What every back end provides: a density over many chains, and a runner for a step."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from operator import itemgetter
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from torch._C import _functorch as functorch
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.utils._pytree import tree_leaves, tree_map, tree_structure, tree_unflatten

from ..model.isolation import isolated
from ..model.tape import as_one_call

State = Any  # a named tuple of tensors, or of more such tuples
ChainDensity = Callable[[Tensor], tuple[Tensor, Tensor]]


def named_tensors(state: State, prefix: str = "") -> dict[str, Tensor]:
    """The tensors of a state, in order, by paths such as "metric.root"."""
    found: dict[str, Tensor] = {}
    for name, x in zip(state._fields, state, strict=True):
        is_part = isinstance(x, tuple)
        found |= named_tensors(x, f"{prefix}{name}.") if is_part else {prefix + name: x}
    return found


def with_tensors(state: State, tensors: Iterable[Tensor]) -> State:
    """A state laid out like this one."""
    return tree_unflatten(list(tensors), tree_structure(state))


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

    def places(self) -> np.ndarray:
        """Where each chain's streams stand, as (chains, kinds, 4) words: for a file or a worker."""
        words = [[g.bit_generator.state["state"]["state"] for g in k] for k in self._generators]
        return np.array(words, np.uint64).swapaxes(0, 1)

    def move_to(self, places: np.ndarray) -> None:
        """Go on from what `places` gave."""
        rest = {"bit_generator": "SFC64", "has_uint32": 0, "uinteger": 0}
        for kind, words in zip(self._generators, places.swapaxes(0, 1), strict=True):
            for generator, state in zip(kind, words, strict=True):
                generator.bit_generator.state = {"state": {"state": state}, **rest}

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
class DrawRequest:
    """Finish `kept × thin` draws in each chain, and record some tensors of every `thin`-th."""

    kept: int
    thin: int
    paths: Sequence[str]
    streams: Streams
    report: Callable[[float], None]  # told of the mean number of draws finished so far


class Runner(Protocol):
    def __call__(self, state: State, request: DrawRequest) -> tuple[State, dict[str, Tensor]]:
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
            chains = len(tree_leaves(args)[0])
            try:
                return torch.vmap(partial(function, partial(self._under_vmap, chains)))(*args)
            except RuntimeError as error:
                with isolated():  # a fault that is not of vmap's making is raised again here
                    for k in range(chains):
                        function(self._for_one_chain, *tree_map(itemgetter(k), args))
                raise ValueError(
                    "A sampler must branch by torch.where, not in Python, take its random "
                    "numbers from `noise`, and not write into tensors."
                ) from error

        return on_all

    def _for_one_chain(self, z: Tensor) -> tuple[Tensor, Tensor]:
        values, gradients = as_one_call(self, z[None].to(self.dtype))
        return values[0], gradients[0]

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
    """As many draws as keep their random numbers in cache: about a megabyte."""
    return max(1, 2**17 // (chains * max(sum(noise_sizes), 1)))


def without_nan(value: Tensor) -> Tensor:
    return torch.where(value.isnan(), -torch.inf, value)
