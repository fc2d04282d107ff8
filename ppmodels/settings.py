"""How to fit a process: the estimators' arguments, checked."""

from dataclasses import dataclass

from ppmodels.inference.backends import check_backend
from ppmodels.inference.committee import SAMPLERS
from ppmodels.inference.options import check_count


@dataclass(frozen=True)
class Settings:
    method: str = "committee"
    objective: str = "conditional"
    sampler: str = "mclmc"
    num_chains: int | None = None
    num_warmup: int | None = None
    num_samples: int | None = None
    backend: str = "auto"
    device: str = "cpu"
    n_jobs: int | None = None
    progress: bool = True
    seed: int = 0

    def __post_init__(self) -> None:
        if self.sampler not in SAMPLERS:
            raise ValueError(f"sampler must be one of {list(SAMPLERS)}, not {self.sampler!r}.")
        for name, least in (("num_chains", 1), ("num_warmup", 0), ("num_samples", 1)):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name), least)
        check_backend(self.backend, self.device)
