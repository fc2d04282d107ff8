"""The ways to fit a process. All of them read its `conditional`."""

import warnings
from dataclasses import dataclass

import torch
from torch import Tensor

from ppmodels.estimators.members import member_outputs
from ppmodels.inference.backends import check_backend
from ppmodels.inference.committee import SAMPLERS, draw_committee
from ppmodels.inference.errors import ConvergenceWarning
from ppmodels.inference.modes import MOST_STEPS, ModeSearch
from ppmodels.inference.options import check_count
from ppmodels.inference.posterior import Posterior
from ppmodels.inference.problem import Problem
from ppmodels.inference.progress import progress_bar
from ppmodels.process import Process, Sizes

CHAINS = 16  # two AVX2 cores' worth
ROWS_JUDGED = 32


@dataclass(frozen=True)
class Settings:
    method: str = "committee"
    sampler: str = "mclmc"
    num_chains: int | None = None
    num_warmup: int | None = None
    num_samples: int | None = None
    backend: str = "auto"
    device: str = "cpu"
    progress: bool = True
    seed: int = 0

    def __post_init__(self) -> None:
        for name, known in (("method", METHODS), ("sampler", SAMPLERS)):
            if getattr(self, name) not in known:
                raise ValueError(
                    f"{name} must be one of {list(known)}, not {getattr(self, name)!r}."
                )
        for name, least in (("num_chains", 1), ("num_warmup", 0), ("num_samples", 1)):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name), least)
        check_backend(self.backend, self.device)


def fit_posterior(
    process: Process, x: Tensor, c: Tensor, sizes: Sizes, settings: Settings
) -> Posterior:
    """Fit to standardised data, and warn if the result is doubtful."""
    return METHODS[settings.method](process, x, c, sizes, settings)


def _problem(process: Process, x: Tensor, c: Tensor, sizes: Sizes, settings: Settings) -> Problem:
    # Gradients are float32: twice the chains fit a vector, and sums are still float64.
    like = torch.empty(0, dtype=torch.float32, device=settings.device)
    scales, options = process.scales(sizes), {"sizes": sizes}
    return Problem(
        process.conditional, (x, c), options, scales, None, like, settings.backend, settings.seed
    )


def _modes(process: Process, x: Tensor, c: Tensor, sizes: Sizes, settings: Settings) -> Posterior:
    is_map = settings.method == "map"
    starts = settings.num_chains or (CHAINS if is_map else CHAINS - 1)  # odd, so votes cannot tie
    with progress_bar(settings.method, MOST_STEPS, settings.progress) as bar:
        search = ModeSearch(_problem(process, x, c, sizes, settings), starts, bar)
        modes = search.best_mode() if is_map else search.independent_modes()
    diagnostics = {
        "converged": modes.last_gain < 0.5 + 1e-3 * len(x),
        "log_density": float(modes.log_density[0]),
        "restarts": starts,
        "priors": "set by the evidence" if modes.scales_by_evidence else "fixed",
        "held_at_prior_median": modes.scales_held,
    }
    if not diagnostics["converged"]:
        warnings.warn(
            f"The network was still improving when training stopped (by {modes.last_gain:.2g} nats "
            "in its last round). Try a smaller network, or method='committee'.",
            ConvergenceWarning,
            stacklevel=4,
        )
    kept = 1 if is_map else int(modes.log_density.isfinite().sum())
    samples = {name: values[:kept].clone() for name, values in modes.samples.items()}
    return Posterior(samples, modes.backend, diagnostics)


def _committee(
    process: Process, x: Tensor, c: Tensor, sizes: Sizes, settings: Settings
) -> Posterior:
    rows = torch.linspace(0, len(x) - 1, min(len(x), ROWS_JUDGED)).long()

    def predictions(samples: dict[str, Tensor]) -> Tensor:
        outputs = member_outputs(process, sizes, samples, x[rows])
        if sizes.classes is None:
            return outputs[..., 0]
        return outputs[:, range(len(rows)), c[rows]].exp()

    return draw_committee(
        _problem(process, x, c, sizes, settings),
        predictions,
        settings.sampler,
        settings.num_chains or CHAINS,
        settings.num_warmup,
        settings.num_samples,
        settings.progress,
    )


METHODS = {"committee": _committee, "map": _modes, "ensemble": _modes}
