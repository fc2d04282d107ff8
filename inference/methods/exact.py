"""A model whose latents are all summed out or collapsed leaves nothing to sample."""

from dataclasses import replace
from typing import Self

from ..results.runs import Run
from .base import Method, Options
from .engine import Engine


class ExactRun(Run):
    """Every draw is empty. `Posterior.discrete` then draws the latents independently."""

    def extended(self, draws: int) -> Self:
        return replace(self, z=self.z.new_empty(len(self.z), self.z.shape[1] + draws, 0))


class Exact(Method):
    """Stands in for any method. The density is one number, which is the evidence."""

    def run(self, engine: Engine, options: Options) -> Run:
        density = engine.compile()
        evidence = density(engine.like.new_empty(1, 0))[0].item()
        z = engine.like.cpu().new_empty(options.num_chains, options.num_samples, 0)
        return ExactRun(engine.joint, z, density.backend, log_evidence=evidence)
