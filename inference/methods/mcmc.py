"""Markov chain Monte Carlo: warm a sampler up, then keep its draws."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..compiler.contract import Density
from ..errors import FallbackWarning, warn
from ..optimisers.climb import rounds
from ..optimisers.curvature import evaluate
from ..parallel.progress import progress_bar
from ..results.runs import ChainRun, Run
from ..results.snapshot import describe
from ..samplers.base import Sampler
from ..samplers.driver import Chains
from ..samplers.mams import Mams
from ..samplers.mclmc import Mclmc
from ..samplers.metric import DiagonalMetric
from ..samplers.nuts import Nuts
from ..samplers.spread import spread
from .base import Method, Options
from .engine import Engine
from .pathfinder import Paths
from .warm_start import WarmStart

_ABSURD = 1e5  # nats
_CLIMBING_STEPS = 500
_NONCENTRES_FROM = 50  # draws of warm-up
_MAMS_OPTIONS = ("target_accept_prob", "full_mass")
_NUTS_OPTIONS = ("target_accept_prob", "max_tree_depth", "full_mass")


class Mcmc(Method):
    takes = (*Method.takes, "thin", "warm_start", "checkpoint", "noncentre")

    def __init__(self, sampler: Sampler) -> None:
        self.sampler = sampler

    def sampler_for(self, density: Density, options: Options) -> Sampler:
        return self.sampler

    def noncentres(self, options: Options, earlier: WarmStart | None) -> bool:
        """Whether the warm-up is of a kind, and a length, to learn other coordinates.

        An earlier run's metric and step size hold only in its coordinates, so those are kept.
        """
        if earlier:
            if earlier.snapshot.noncentred and not options.noncentre:
                raise ValueError(
                    "warm_start was non-centred, so its adaptation is of no use with "
                    "noncentre=False. Leave out one of the two."
                )
            return bool(earlier.snapshot.noncentred)
        has_time = options.num_warmup >= _NONCENTRES_FROM
        return options.noncentre and has_time and self.sampler.learns_coordinates

    def start(self, engine: Engine, chains: Chains) -> None:
        """Prepare the chains for their warm-up: bring random starts in from absurd depths.

        At a log density of −10⁴⁰, as after the exponential of a sum, rounding hides every gain.
        """
        z, value = chains.state.position, evaluate(chains.density, chains.state.position)[0]
        for _ in range(0 if engine.init_values or value.min() > -_ABSURD else 20):
            nearer = evaluate(chains.density, z / 2)[0]
            if not (gains := nearer > value + _ABSURD).any():
                break
            z, value = z.where(~gains[:, None].to(z.device), z / 2), nearer.where(gains, value)
        if z is not chains.state.position:
            chains.restart(z)

    def run(self, engine: Engine, options: Options) -> Run:
        joint, noncentred = engine.joint, None
        earlier = WarmStart(options.warm_start, joint) if options.warm_start else None
        if self.noncentres(options, earlier):
            noncentred = engine.noncentre(earlier.snapshot.noncentred if earlier else None)
        places: Any = options.num_chains
        if earlier and not engine.init_values:
            places = earlier.starts(options.num_chains)
            if noncentred:
                places = torch.stack([noncentred.from_model(z) for z in places])
        density, starts = engine.prepare(places)
        sampler, found = self.sampler_for(density, options), dict[str, Any]()
        if is_replaced := not sampler.is_exact and density.may_jump:
            reason = (
                "The model's density may jump, as it does at a threshold on a latent value. A "
                "sampler with no accept step cannot see a jump, so NUTS ran instead."
            )
            warn(reason, FallbackWarning)
            sampler = NutsMethod().sampler_for(density, options)
            found = {"sampler": "nuts", "sampler_reason": reason}
        file = options.checkpoint
        run = file and file.earlier_run(joint, sampler, _call(engine, options, sampler, starts))
        if run:
            return _completed(
                replace(run, chains=spread(run.chains.fork(), engine.n_jobs)), options
            )

        chains = engine.chains(density, sampler, starts)
        if not (is_replaced or earlier):
            self.start(engine, chains)
        with progress_bar("warm-up", options.num_warmup, options.progress) as chains.bar:
            if earlier:
                earlier.hand_over(chains)
                chains.sampler.retune(chains, None if options.settles else options.num_warmup)
            elif options.settles:
                chains.sampler.settle(chains, options.num_warmup)
            else:
                chains.sampler.warm_up(chains, options.num_warmup)
        backend, gradients = chains.density.backend, chains.density.gradients
        found |= {"warmup": chains.draws, "warmup_gradients": gradients, "gradients": gradients}
        if chains.centring:
            found["noncentred"] = chains.centring.shares(chains.state.position)
        warm = ChainRun(joint, starts[:, :0], backend, diagnostics=found, chains=chains)
        return _completed(warm, options)


def _completed(run: ChainRun, options: Options) -> ChainRun:
    """With all the draws that were asked for."""
    run, file = replace(run, thin=options.thin, progress=options.progress), options.checkpoint
    if (left := options.num_samples - run.z.shape[1]) < 0:
        raise ValueError(
            f"The checkpoint already has {run.z.shape[1]} draws a chain, more than num_samples. "
            "Open it with pp.Posterior.load."
        )
    run.diagnostics.pop("interrupted", None)  # of the run in a checkpoint
    return run.extended(left, file.watch if file else None) if left else run


def _call(engine: Engine, options: Options, sampler: Sampler, starts: Tensor) -> dict[str, Any]:
    """All that decides the draws, but for the model and its data."""
    return {
        "method or its settings": describe(sampler),
        **{name: getattr(options, name) for name in ("num_chains", "thin", "noncentre")},
        "num_warmup": None if options.settles else options.num_warmup,
        "seed": engine.seed,
        "dtype": str(starts.dtype),
        "warm_start": options.warm_start is not None,
        "starting values": starts,
    }


class NutsMethod(Mcmc):
    takes = (*Mcmc.takes, *_NUTS_OPTIONS)

    def __init__(self) -> None:
        super().__init__(Nuts())

    def sampler_for(self, density: Density, options: Options) -> Sampler:
        given = {k: v for k in _NUTS_OPTIONS if (v := getattr(options, k)) is not None}
        return Nuts(**given)


class MamsMethod(Mcmc):
    takes = (*Mcmc.takes, *_MAMS_OPTIONS)

    def __init__(self) -> None:
        super().__init__(Mams())

    def sampler_for(self, density: Density, options: Options) -> Sampler:
        given = {k: v for k in _MAMS_OPTIONS if (v := getattr(options, k)) is not None}
        if density.size < 2:
            warn("MAMS needs two latent dimensions or more, so NUTS ran instead.", FallbackWarning)
            return Nuts(**given)
        return Mams(**given)


class MclmcMethod(Mcmc):
    """MCLMC moves at a constant speed, and would freeze on its way in from a distant start."""

    def __init__(self, sampler: Mclmc | None = None) -> None:
        super().__init__(sampler or Mclmc())

    def start(self, engine: Engine, chains: Chains) -> None:
        """Each chain takes a start and scales from its own Pathfinder, unless the user gave one."""
        if engine.init_values:
            return
        density, old = chains.density, chains.state.position
        paths, generator = Paths(density, engine.seed), np.random.default_rng([engine.seed, 2])
        for state, _ in rounds(density, old, _CLIMBING_STEPS):
            paths.watch(state)
        bounds, gaussians = zip(*paths.best.values(), strict=True)
        z = torch.cat([gaussian.draw(1, generator) for gaussian in gaussians])
        is_good = (evaluate(density, z)[0] + torch.tensor(bounds)).isfinite()[:, None]
        chains.restart(torch.where(is_good, z, old.cpu()))
        root = torch.where(is_good, torch.stack([q.scale for q in gaussians]), 1)
        chains.set(metric=DiagonalMetric(root))


def method_of(sampler: Sampler) -> Mcmc:
    """A sampler that is given as an object starts as it does when it is given by name."""
    return MclmcMethod(sampler) if isinstance(sampler, Mclmc) else Mcmc(sampler)
