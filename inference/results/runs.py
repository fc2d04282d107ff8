"""One stretch of sampling, turned into constrained draws and a judgement of them."""

import time
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..model.batching import map_rows
from ..model.joint import LogJoint
from ..parallel.progress import progress_bar
from ..samplers.driver import Chains
from ..samplers.nuts import Nuts
from .convergence import judge_mixing, judge_steps
from .predictive import is_row_by_row, log_likelihoods

_ROWS_JUDGED = 24
_LONGER = (
    "Raise num_warmup and num_samples. If that does not help, the posterior may have several "
    "modes (try method='smc') or need non-centring."
)
_MORE_PARTICLES = "Raise num_samples, the number of particles."


@dataclass(frozen=True)
class Run:
    """Unconstrained draws of a model, and the chains as they stopped, if they can go on."""

    joint: LogJoint
    z: Tensor  # (chain, draw, size)
    statistics: dict[str, Tensor] = field(default_factory=dict)
    chains: Chains | None = None
    thin: int = 1
    made: int = 0  # draws a chain since the warm-up, kept or not
    progress: bool = False
    seconds: float = 0.0

    def extended(self, draws: int) -> "Run":
        assert self.chains is not None
        chains, started = self.chains.fork(), time.perf_counter()
        with progress_bar("sampling", draws * self.thin, self.progress) as chains.bar:
            new = chains.run(draws, self.thin, ("position", *chains.sampler.statistics))
        old = {"position": self.z, **self.statistics}
        new = {k: torch.cat([old[k], x.cpu()], 1) if self.made else x.cpu() for k, x in new.items()}
        seconds = self.seconds + time.perf_counter() - started
        made = self.made + draws * self.thin
        return Run(
            self.joint, new.pop("position"), new, chains, self.thin, made, self.progress, seconds
        )

    def over_draws(self, values: dict[str, Tensor]) -> dict[str, Tensor]:
        return {name: x.unflatten(0, (len(self.z), -1)) for name, x in values.items()}

    def samples(self) -> dict[str, Tensor]:
        return self.over_draws(map_rows(self.joint.constrain, self.z.flatten(0, 1)))

    def judge(self, samples: dict[str, Tensor]) -> tuple[dict[str, Any], list[str]]:
        """Diagnostics, and advice for each that is doubtful."""
        latents = {name: samples[name] for name in self.joint.latents}

        def likelihoods() -> dict[str, Tensor]:
            if not is_row_by_row(self.joint):
                return {k: x for k, x in self.statistics.items() if k == "log_density"}
            return self.over_draws(log_likelihoods(self.joint, self.z.flatten(0, 1), _ROWS_JUDGED))

        found, advice = judge_mixing(
            latents, likelihoods, _LONGER if self.chains else _MORE_PARTICLES
        )
        if self.chains is None:
            return found, advice
        sampler = self.chains.sampler
        steps = self.made * sampler._steps_per_draw
        more, further = judge_steps(self.z, self.chains.state, steps, isinstance(sampler, Nuts))
        if isinstance(sampler, Nuts):
            full = (self.statistics["n_steps"] >= 2**sampler.max_tree_depth - 1).double().mean()
            if full > 0.25:
                further.append(
                    f"{full:.0%} of the trees stopped at max_tree_depth, which is slow but not "
                    "wrong. Standardise the inputs, or try full_mass=True or a greater depth."
                )
        return found | more, further + advice
