"""What every back end provides: a density over many chains, and a runner for a step."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch._C import _functorch as functorch
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.utils._pytree import tree_leaves, tree_map, tree_structure, tree_unflatten

from ..model.isolation import isolated
from ..model.tape import as_one_call

State = Any  # a named tuple of tensors, or of more such tuples
Part = TypeVar("Part")
# It takes a position, and then any numbers that its density has after z, such as a batch's.
ChainDensity = Callable[..., tuple[Tensor, Tensor]]


def followed_by(z: Tensor, numbers: Sequence[Tensor]) -> Tensor:
    return torch.cat([z, torch.stack([x.to(z.dtype) for x in numbers])]) if numbers else z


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


def select(condition: Tensor, chosen: Part, other: Part) -> Part:
    """`torch.where` on each tensor of two parts of a state."""
    return tree_map(lambda a, b: a if a is b else torch.where(condition, a, b), chosen, other)


@dataclass(frozen=True)
class Stage:
    """A part of a step. Native code skips it when no chain in its lanes needs it.

    The update applies only `when` the boolean field of that name is true. With `over`, which names
    a part whose tensors have one shape, `when` has a flag for each of their rows, the true ones
    first. The update must then heed the flags itself, and work for any number of rows: native code
    gives it the flagged ones, one at a time.
    """

    update: Step
    when: str | None = None
    over: str | None = None

    def __call__(self, density: ChainDensity, state: State, noise: Noise) -> State:
        moved = self.update(density, state, noise)
        if self.when is None or self.over is not None:
            return moved
        return select(attrgetter(self.when)(state), moved, state)


@dataclass(frozen=True)
class Stages:
    """A step that is made of stages, whose updates depend on their arguments alone.

    Equal `Stages` share their machine code, whatever the model.
    """

    stages: tuple[Stage, ...]

    def __call__(self, density: ChainDensity, state: State, noise: Noise) -> State:
        for stage in self.stages:
            state = stage(density, state, noise)
        return state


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
    count: Callable[[int], None] = lambda gradients: None  # told once of all that were needed


class Runner(Protocol):
    def __call__(self, state: State, request: DrawRequest) -> tuple[State, dict[str, Tensor]]:
        """The last state, and the records, of shape (chains, kept, ...)."""


class Density(ABC):
    """The value, in float64, and the gradient of a function at one point for each chain."""

    backend: str
    # About how many additions and products one value takes; None if the function has no graph.
    # Unlike a time, it is the same on every machine and back end.
    work: int | None = None
    built_work: int | None = None  # the same for value and gradient, as the machine code has them
    gradients = 0  # that chains and searches have asked of it so far

    def __init__(self, example: Tensor) -> None:
        self.size, self.dtype, self.device = len(example), example.dtype, example.device
        # Once it is verified: its function and the points used, which can build it again elsewhere.
        self.source: tuple[Any, Tensor] = None, example[None]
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
    def runner(self, step: Step, state: State, noise_sizes: tuple[int, int]) -> Runner:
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

    def _for_one_chain(self, z: Tensor, *numbers: Tensor) -> tuple[Tensor, Tensor]:
        values, gradients = as_one_call(self, followed_by(z, numbers)[None].to(self.dtype))
        return values[0], gradients[0]

    def _under_vmap(self, chains: int, z: Tensor, *numbers: Tensor) -> tuple[Tensor, Tensor]:
        """Step outside `vmap`, to take all the chains at once."""
        level = functorch.current_level()
        rows = functorch._remove_batch_dim(followed_by(z, numbers), level, chains, 0)
        with temporarily_clear_interpreter_stack():
            value, gradient = as_one_call(self, rows.to(self.dtype))
        return functorch._add_batch_dim(value, 0, level), functorch._add_batch_dim(
            gradient, 0, level
        )


def draws_per_chunk(chains: int, noise_sizes: tuple[int, int]) -> int:
    """As many draws as keep their random numbers in cache: about a megabyte.

    Chains wait for each other at the end of a chunk, so a short one may take more.
    """
    each = chains * max(sum(noise_sizes), 1)
    return max(1, 2**17 // each, min(128, 2**20 // each))


def without_nan(value: Tensor) -> Tensor:
    return torch.where(value.isnan(), -torch.inf, value)
