"""The contract of a sampler."""

from abc import ABC, abstractmethod
from typing import Any, Protocol

from torch import Tensor

from ..compiler.contract import ChainDensity, Noise, State


class Running(Protocol):
    """The chains, as adaptation sees them. Every tensor has chains on its first axis."""

    state: State

    def set(self, **fields: Any) -> None: ...

    def run(self, draws: int, thin: int = 1, fields: tuple[str, ...] = ()) -> dict[str, Tensor]: ...


class Sampler(ABC):
    """An `init` and a `step`, written in torch for one chain. The driver compiles the step.

    The state is a named tuple of tensors with a field `position`. A step that is only part of a
    draw says so in a boolean field `finished`. A step has no Python branch on a tensor (use
    `torch.where`) and takes its random numbers from `noise`.
    """

    statistics: tuple[str, ...] = ()
    """The fields of the state to record with each draw."""

    is_exact: bool = True
    """False if there is no accept step. Such a sampler is not given a density with a jump."""

    steps_per_draw: int = 1
    _steps_per_draw = 1

    def noise(self, size: int) -> tuple[int, int]:
        """How many standard normal, and how many uniform, numbers one draw takes."""
        return size, 1

    @abstractmethod
    def init(self, density: ChainDensity, position: Tensor) -> State:
        """The first state. `density(position)` gives the log density and its gradient."""

    @abstractmethod
    def step(self, density: ChainDensity, state: State, noise: Noise) -> State:
        """The next state. `noise.normal` and `noise.uniform` are vectors."""

    def warm_up(self, chains: Running, draws: int) -> None:
        """Run the draws that are thrown away; override it to adapt between runs."""
        chains.run(draws)

    def diagnose(self, state: State, draws: int) -> tuple[dict[str, Any], list[str]]:
        """Figures, and advice on each doubt, from the chains' state `draws` after the warm-up."""
        return {}, []
