"""The contract of a method."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass, fields

from ..model.init_values import InitValues
from ..options import check_count
from ..results.checkpoint import Checkpoint
from ..results.posterior import Posterior
from ..results.runs import Run
from .engine import Engine


@dataclass(frozen=True)
class Options:
    """The arguments of `sample` that a method may take, with the same defaults."""

    num_chains: int = 8
    num_warmup: int = 1000
    num_samples: int = 1000
    thin: int = 1
    init_values: InitValues | None = None
    target_accept_prob: float | None = None
    max_tree_depth: int | None = None
    full_mass: bool | str | None = None
    progress: bool = True
    warm_start: Posterior | None = None
    checkpoint: Checkpoint | None = None
    settles: bool = False  # the user named no `num_warmup`, so the warm-up may end sooner
    noncentre: bool = True

    def __post_init__(self) -> None:
        for name, least in {"num_chains": 1, "num_warmup": 0, "num_samples": 1, "thin": 1}.items():
            check_count(name, getattr(self, name), least)


class Method(ABC):
    """A way to get from any model to draws."""

    takes: Collection[str] = ("num_chains", "num_warmup", "num_samples", "init_values")

    def checked(self, options: Options) -> Options:
        """The options to run with. Any that the method cannot honour is refused."""
        for option in fields(options):
            value = getattr(options, option.name)
            is_set = value is not None if option.default is None else value != option.default
            is_set = is_set and not (isinstance(value, Mapping) and not value)
            if is_set and option.name not in (*self.takes, "progress", "settles"):
                raise ValueError(
                    f"{option.name} is not a setting of this method, which takes "
                    f"{', '.join(self.takes)}."
                )
        return options

    @abstractmethod
    def run(self, engine: Engine, options: Options) -> Run: ...
