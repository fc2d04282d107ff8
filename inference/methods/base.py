"""The contract of a method."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass, fields
from typing import Any

from ..options import check_count
from ..results.runs import Run
from .engine import Engine


@dataclass(frozen=True)
class Options:
    """The arguments of `sample` that a method may take, with the same defaults."""

    num_chains: int = 8
    num_warmup: int = 1000
    num_samples: int = 1000
    thin: int = 1
    init_values: Mapping[str, Any] | None = None
    target_accept_prob: float | None = None
    max_tree_depth: int | None = None
    full_mass: bool | None = None
    progress: bool = True

    def __post_init__(self) -> None:
        for name, least in {"num_chains": 1, "num_warmup": 0, "num_samples": 1, "thin": 1}.items():
            check_count(name, getattr(self, name), least)
        if self.init_values is not None and not isinstance(self.init_values, Mapping):
            raise ValueError("init_values must be a dict from the names of latent sites to values.")


class Method(ABC):
    """A way to get from any model to draws."""

    takes: Collection[str] = ("num_chains", "num_warmup", "num_samples", "init_values")

    def checked(self, options: Options) -> Options:
        """The options to run with. Any that the method cannot honour is refused."""
        for option in fields(options):
            value = getattr(options, option.name)
            is_set = bool(value) if isinstance(value, Mapping) else value != option.default
            if is_set and option.name not in (*self.takes, "progress"):
                raise ValueError(
                    f"{option.name} is not a setting of this method, which takes "
                    f"{', '.join(self.takes)}."
                )
        return options

    @abstractmethod
    def run(self, engine: Engine, options: Options) -> Run: ...
