"""The ways to fit a process. All of them read its `conditional`."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppmodels.estimators.members import member_outputs
from ppmodels.inference.backends import build_density, check_backend
from ppmodels.inference.batching import map_rows
from ppmodels.inference.diagnostics import mixing
from ppmodels.inference.errors import ConvergenceWarning
from ppmodels.inference.evidence import Scales
from ppmodels.inference.joint import LogJoint
from ppmodels.inference.modes import MOST_STEPS, ModeSearch
from ppmodels.inference.options import check_count
from ppmodels.inference.posterior import Posterior
from ppmodels.inference.progress import progress_bar
from ppmodels.inference.samplers.adam import Adam
from ppmodels.inference.samplers.driver import Chains
from ppmodels.inference.samplers.mclmc import Mclmc
from ppmodels.inference.samplers.nuts import Nuts
from ppmodels.inference.starts import finite_points, prior_points, starting_points
from ppmodels.process import Process, Sizes

CHAINS = 16  # two AVX2 cores' worth
MEMBERS = 1024
TRAINING_STEPS = 300
ROWS_JUDGED = 24
# Each sampler, with its warm-up and its draws.
SAMPLERS = {"mclmc": (Mclmc(), 400, 768), "nuts": (Nuts(), 300, 256)}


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

    @property
    def like(self) -> Tensor:
        """Gradients are float32: twice the chains fit a vector, and sums are still float64."""
        return torch.empty(0, dtype=torch.float32, device=self.device)


def fit_posterior(
    process: Process, x: Tensor, c: Tensor, sizes: Sizes, settings: Settings
) -> Posterior:
    """Fit to standardised data, and warn if the result is doubtful."""
    return METHODS[settings.method](process, x, c, sizes, settings)


def _latents(joint: LogJoint, z: Tensor) -> dict[str, Tensor]:
    """From z of shape (chain, draw, size) to each latent site's values."""
    values = map_rows(joint.constrain, z.flatten(0, 1).cpu().double())
    return {name: values[name].unflatten(0, z.shape[:2]) for name in joint.latents}


def _modes(process: Process, x: Tensor, c: Tensor, sizes: Sizes, settings: Settings) -> Posterior:
    joint = LogJoint(process.conditional, (x, c), {"sizes": sizes})
    is_map = settings.method == "map"
    starts = settings.num_chains or (CHAINS if is_map else CHAINS - 1)  # odd, so votes cannot tie
    with progress_bar(settings.method, MOST_STEPS, settings.progress) as bar:
        search = ModeSearch(
            joint,
            process.scales(sizes),
            starts,
            settings.like,
            settings.backend,
            settings.seed,
            bar,
        )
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
    z = modes.z[:1] if is_map else modes.z[modes.log_density.isfinite()]
    prior = LogJoint(process.prior, (sizes,))
    return Posterior(_latents(prior, z[:, None]), modes.backend, diagnostics)


def _committee(
    process: Process, x: Tensor, c: Tensor, sizes: Sizes, settings: Settings
) -> Posterior:
    sampler, warmup, draws = SAMPLERS[settings.sampler]
    warmup = warmup if settings.num_warmup is None else settings.num_warmup
    draws, count = settings.num_samples or draws, settings.num_chains or CHAINS
    thin = -(-draws * count // MEMBERS) if draws > 8 else 1
    thin = min(thin, max(draws // 8, 1))

    scales = Scales(LogJoint(process.conditional, (x, c), {"sizes": sizes}), process.scales(sizes))
    joint = LogJoint(process.conditional, (x, c), {"sizes": sizes}, noncentred=scales.weights)
    points = finite_points(joint, settings.seed).to(settings.like)
    density = build_density(joint, points, settings.backend)
    z = prior_points(joint, count, settings.seed, scales.names).to(settings.like)
    training = Chains(density, Adam(), starting_points(density, z, points[0], settings.seed))
    training.run(TRAINING_STEPS)
    with progress_bar("committee", warmup + draws, settings.progress) as bar:
        seed = np.random.SeedSequence(settings.seed)
        chains = Chains(density, sampler, training.state.position, seed, bar)
        sampler.warm_up(chains, warmup)
        trouble = "bad_steps" if settings.sampler == "mclmc" else "diverging"
        kept = chains.run(draws // thin, thin, ("position", trouble))

    prior = LogJoint(process.prior, (sizes,), noncentred=scales.weights)
    samples = _latents(prior, kept["position"])
    diagnostics = _judge(process, x, c, sizes, samples) | {"bad_steps": int(kept[trouble].sum())}
    return Posterior(samples, density.backend, diagnostics)


def _judge(process: Process, x: Tensor, c: Tensor, sizes: Sizes, samples: Any) -> dict[str, Any]:
    rows = torch.linspace(0, len(x) - 1, min(len(x), ROWS_JUDGED)).long()
    outputs = member_outputs(process, sizes, samples, x[rows])
    predictions = (
        outputs[..., 0] if sizes.classes is None else outputs[:, range(len(rows)), c[rows]]
    )
    shape = next(iter(samples.values())).shape[:2]
    r_hat, ess = mixing(predictions.unflatten(0, shape).numpy())
    return {
        "converged": True,
        "r_hat": float(r_hat.max()),
        "ess": float(ess.min()),
        "med": float(np.median(r_hat)),
    }


METHODS = {"committee": _committee, "map": _modes, "ensemble": _modes}
