"""The contract of a sampler."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from ..compiler.contract import ChainDensity, Density, Noise, State
from ..compiler.contract import select as select


class Window(NamedTuple):
    """A stretch of the warm-up. Each tensor is (chains, draws, ...)."""

    position: Tensor
    gradient: Tensor
    log_density: Tensor


class Running(Protocol):
    """The chains, as adaptation sees them. Every tensor has chains on its first axis."""

    state: State
    density: Density
    sampler: "Sampler"
    draws: int
    gradients: int
    after_window: Callable[[Any, Window], Window] | None

    def switch(self, sampler: "Sampler") -> None: ...

    def become(self, sampler: "Sampler") -> None: ...

    def set(self, **fields: Any) -> None: ...

    def set_in(self, part: str, **fields: Any) -> None: ...

    def run(self, draws: int, thin: int = 1, fields: tuple[str, ...] = ()) -> dict[str, Tensor]: ...


class Sampler(ABC):
    """An `init` and a `step`, written in torch for one chain. The driver compiles the step.

    The state is a named tuple of tensors, or of more such tuples, with a field `position`. A step
    that is only part of a draw says so in a boolean field `finished`. A step has no Python branch
    on a tensor (use `torch.where`) and takes its random numbers from `noise`.

    Example:
        State = collections.namedtuple("State", "position log_density")

        class RandomWalk(pp.Sampler):
            def init(self, density, position):
                return State(position, density(position)[0])

            def step(self, density, state, noise):
                new = self.init(density, state.position + 0.3 * noise.normal)
                accepts = noise.uniform[0].log() < new.log_density - state.log_density
                return State(*(torch.where(accepts, a, b) for a, b in zip(new, state)))

        posterior = pp.sample(model, x, y, method=RandomWalk())
    """

    statistics: tuple[str, ...] = ()
    """The fields to record with each draw: of the state, or of its part `statistics`."""

    is_exact: bool = True
    """False if there is no accept step. Such a sampler is not given a density with a jump."""

    steps_per_draw: int = 1
    """How many calls of `step` make a draw, where that is fixed."""

    adapted: tuple[str, ...] = ()
    """The fields of the state that warm-up learns, which a run on new data may take over."""

    scratch: tuple[str, ...] = ()
    """The fields of the state that mean nothing between draws. A saved run leaves them out."""

    learns_coordinates: bool = False
    """True if its warm-up calls `after_window`. A hierarchical model is then non-centred."""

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

    def settle(self, chains: Running, most: int) -> None:
        """The warm-up when the user names no length. It may end before `most` draws."""
        self.warm_up(chains, most)

    def retune(self, chains: Running, draws: int | None) -> None:
        """The short warm-up of chains that hold an earlier run's `adapted` fields, on new data."""
        chains.run(100 if draws is None else draws)

    def diagnose(self, state: State, draws: int) -> tuple[dict[str, Any], list[str]]:
        """Figures, and advice on each doubt, from the chains' state `draws` after the warm-up."""
        return {}, []
