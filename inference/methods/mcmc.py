"""Markov chain Monte Carlo: warm a sampler up, then keep its draws."""

from ..compiler.contract import Density
from ..parallel.progress import progress_bar
from ..results.runs import ChainRun, Run
from ..samplers.base import Sampler
from ..samplers.nuts import Nuts
from .base import Method, Options
from .engine import Engine

_DENSE_UP_TO = 25
_NUTS_OPTIONS = ("target_accept_prob", "max_tree_depth", "full_mass")


class Mcmc(Method):
    takes = (*Method.takes, "thin")

    def __init__(self, sampler: Sampler) -> None:
        self.sampler = sampler

    def sampler_for(self, density: Density, options: Options) -> Sampler:
        return self.sampler

    def run(self, engine: Engine, options: Options) -> Run:
        density, starts = engine.prepare(options.num_chains)
        chains = engine.chains(density, self.sampler_for(density, options), starts)
        with progress_bar("warm-up", options.num_warmup, options.progress) as chains.bar:
            chains.sampler.warm_up(chains, options.num_warmup)
        warm = ChainRun(
            engine.joint,
            starts[:, :0],
            chains.density.backend,
            chains=chains,
            thin=options.thin,
            progress=options.progress,
        )
        return warm.extended(options.num_samples)


class NutsMethod(Mcmc):
    takes = (*Mcmc.takes, *_NUTS_OPTIONS)

    def __init__(self) -> None:
        super().__init__(Nuts())

    def sampler_for(self, density: Density, options: Options) -> Sampler:
        given = {k: v for k in _NUTS_OPTIONS if (v := getattr(options, k)) is not None}
        return Nuts(**{"full_mass": 1 < density.size <= _DENSE_UP_TO} | given)
