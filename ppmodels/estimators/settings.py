"""How to fit a process: the estimators' arguments, checked."""

from dataclasses import dataclass
from numbers import Real

from ppmodels.inference.density.backends import check_backend
from ppmodels.inference.networks.committee import SAMPLERS
from ppmodels.inference.networks.variational import GUIDES
from ppmodels.inference.options import check_choice, check_count


@dataclass(frozen=True)
class Settings:
    method: str = "committee"
    objective: str = "conditional"
    sampler: str = "mclmc"
    num_chains: int | None = None
    num_warmup: int | None = None
    num_samples: int | None = None
    validation_fraction: float = 0.2
    autoguide: str = "diagonal"
    batch_size: int | None = None
    backend: str = "auto"
    device: str = "cpu"
    n_jobs: int | None = None
    progress: bool = True
    seed: int = 0

    def __post_init__(self) -> None:
        check_choice("sampler", self.sampler, SAMPLERS)
        check_choice("autoguide", self.autoguide, GUIDES)
        fraction = self.validation_fraction
        if not (isinstance(fraction, Real) and 0 < float(fraction) < 1):
            raise ValueError(f"validation_fraction must lie between 0 and 1, not {fraction!r}.")
        counts = {"num_chains": 1, "num_warmup": 0, "num_samples": 1, "batch_size": 1}
        for name, least in counts.items():
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name), least)
        check_backend(self.backend, self.device)
