"""A model whose latents are all summed out or collapsed leaves nothing to sample."""

from ..results.runs import ExactRun, Run
from .base import Method, Options
from .engine import Engine


class Exact(Method):
    """Stands in for any method. The density is one number, which is the evidence."""

    def run(self, engine: Engine, options: Options) -> Run:
        if options.checkpoint:  # only so that another run's file is refused, and not replaced
            options.checkpoint.earlier_run(engine.joint, None, {})
        density = engine.compile()
        evidence = density(engine.like.new_empty(1, 0))[0].item()
        z = engine.like.cpu().new_empty(options.num_chains, options.num_samples, 0)
        return ExactRun(engine.joint, z, density.backend, log_evidence=evidence)
