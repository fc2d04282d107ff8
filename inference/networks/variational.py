"""Fit a Gaussian to the posterior by Pyro's SVI and autoguides, in a parameter store of its own."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from pyro.infer import SVI, Trace_ELBO, autoguide
from pyro.optim import ClippedAdam  # type: ignore[attr-defined]
from torch import Tensor
from torch.distributions import constraints

from ..compiler.contract import Density
from ..density.backends import build_density
from ..model.isolation import isolated
from ..model.joint import LogJoint, is_data
from ..model.starts import finite_points, prior_points, starting_points
from ..optimisers.adam import Adam
from ..parallel.progress import progress_bar
from ..results.posterior import Posterior
from ..samplers.driver import Chains
from .evidence import Scales
from .problem import Problem, latent_values

GUIDES: dict[str, Any] = {
    "diagonal": autoguide.AutoDiagonalNormal,
    "low_rank": autoguide.AutoLowRankMultivariateNormal,
    "full": autoguide.AutoMultivariateNormal,
}
STEPS, MEMBERS = 1500, 255
LARGEST_WHOLE, USUAL_BATCH = 8192, 1024  # rows
_PARTICLES = 8  # one vector of the compiled density
_TRAINING_STEPS = 300
_FIRST_RATE, _LAST_RATE, _FIRST_SPREAD = 0.03, 0.001, 0.02
_STEPS_PER_TURN = 25  # with the lock on Pyro's global state


def fit_guide(
    problem: Problem,
    guide_name: str,
    batch_size: int | None,
    steps: int | None,
    members: int | None,
    progress: bool,
) -> Posterior:
    """The guide starts at a trained network. The declared weights are non-centred."""
    scales, rows = Scales(problem.joint(), problem.scales), len(problem.rows[0])
    joint = problem.joint(noncentred=scales.weights)
    batch_size = min(batch_size or (rows if rows <= LARGEST_WHOLE else USUAL_BATCH), rows)
    steps, generator = steps or STEPS, np.random.default_rng(problem.seed)
    density, start = _trained(problem, joint, scales, generator)
    if is_whole := batch_size == rows:
        log_joint: Callable[[Tensor], Tensor] = partial(_compiled, density)
    else:
        log_joint = partial(_on_a_batch, joint, _batches(rows, batch_size, generator))

    def model() -> None:
        z = pyro.sample("z", dist.ImproperUniform(constraints.real_vector, (), start.shape))
        pyro.factor("log_joint", log_joint(z))

    store: dict[str, Any] = {"params": {}, "constraints": {}}
    with _private(store, generator):
        init = autoguide.init_to_value(values={"z": start})
        guide = GUIDES[guide_name](model, init_loc_fn=init, init_scale=_FIRST_SPREAD)
        guide()  # finds the model's sites, which must not happen among the particles
        decay = (_LAST_RATE / _FIRST_RATE) ** (1 / steps)
        optimiser = ClippedAdam(
            {"lr": _FIRST_RATE, "lrd": decay, "betas": (0.9, 0.99), "clip_norm": math.inf}
        )
        elbo = _FiniteELBO(
            _PARTICLES if is_whole else 1, max_plate_nesting=0, vectorize_particles=True
        )
        svi = SVI(model, guide, optimiser, elbo)
    losses: list[float] = []
    with progress_bar("variational", steps, progress) as bar:
        while count := min(_STEPS_PER_TURN, steps - len(losses)):
            with _private(store, generator):
                losses += [svi.step() for _ in range(count)]
            bar.update(count)
    with _private(store, generator), torch.no_grad():
        z = guide.get_posterior().sample((members or MEMBERS,))
    diagnostics = {"autoguide": guide_name, "steps": steps, "batch_size": batch_size}
    diagnostics |= _judge(-np.array(losses), rows)
    backend = density.backend if is_whole else "eager"
    return Posterior(latent_values(joint, z[None]), backend, diagnostics)


@contextmanager
def _private(store: Any, generator: np.random.Generator) -> Iterator[None]:
    """A turn with Pyro's handlers, its parameter store and torch's generator all to ourselves."""
    seed = int(generator.integers(2**31))
    with isolated(seed=seed), torch.enable_grad(), pyro.get_param_store().scope(store):
        yield


def _trained(
    problem: Problem, joint: LogJoint, scales: Scales, generator: np.random.Generator
) -> tuple[Density, Tensor]:
    """The compiled density and the best of some briefly trained networks, on at most 8,192 rows."""
    if len(problem.rows[0]) > LARGEST_WHOLE:
        kept = torch.tensor(generator.permutation(len(problem.rows[0]))[:LARGEST_WHOLE])
        joint = joint.on_rows(kept)
    points = finite_points(joint, problem.seed).to(problem.like)
    density = build_density(joint, points, problem.backend)
    z = prior_points(joint, _PARTICLES, problem.seed, scales.names, problem.start)
    z = starting_points(density, z.to(problem.like), points[0], problem.seed)
    chains = Chains(density, Adam(), z)
    chains.run(_TRAINING_STEPS)
    z = chains.state.position
    return density, z[density(z)[0].argmax()].clone()


def _compiled(density: Density, z: Tensor) -> Tensor:
    """The density's values, with its gradients attached for autograd."""
    flat = z.reshape(-1, z.shape[-1])
    values, gradients = density(flat.detach().contiguous())
    return (values + ((flat - flat.detach()) * gradients).sum(-1)).reshape(z.shape[:-1])


def _batches(rows: int, size: int, generator: np.random.Generator) -> Iterator[Tensor]:
    while True:
        order = torch.tensor(generator.permutation(rows))
        yield from order[: rows - rows % size].split(size)


def _on_a_batch(joint: LogJoint, batches: Iterator[Tensor], z: Tensor) -> Tensor:
    """An unbiased estimate of the log joint, from the next few rows."""
    batch = next(batches)
    some = joint.on_rows(batch)
    trace = some.scored(z)
    weight = len(joint.args[0]) / len(batch)
    return some.total(trace) + (weight - 1) * some.total(trace, is_data)


class _FiniteELBO(Trace_ELBO):
    """A draw at which the density or its gradient is not finite must not spoil the guide."""

    def loss_and_grads(self, model: Any, guide: Any, *args: Any, **kwargs: Any) -> float:
        loss = self.differentiable_loss(model, guide, *args, **kwargs)
        loss.backward()
        # The model's own scope of the store strips a back-reference that SVI needs; this mends it.
        list(pyro.get_param_store().items())
        gradients = [x.grad for x in guide.parameters()]
        if loss.isfinite() and all(x.isfinite().all() for x in gradients):
            return loss.item()
        for gradient in gradients:
            gradient.zero_()
        return math.nan


def _judge(elbos: np.ndarray, rows: int) -> dict[str, Any]:
    """Compare the last two tenths of the run, allowing for the noise in each."""
    tenth = max(len(elbos) // 10, 1)
    before, last = (
        part[np.isfinite(part)] for part in (elbos[-2 * tenth : -tenth], elbos[-tenth:])
    )
    advice = []
    if len(last) < tenth / 2:
        advice.append(
            "Most draws from the guide had no finite density. Put any hard limit into a site's "
            "support, or use method='committee'."
        )
    elif len(before) < 10 or last.mean() - before.mean() > 1 + 0.005 * rows + 3 * math.sqrt(
        before.var() / len(before) + last.var() / len(last)
    ):
        advice.append(
            f"The ELBO may still have been rising after {len(elbos)} steps. Raise num_warmup."
        )
    elbo = float(last.mean()) if len(last) else -math.inf
    return {"converged": not advice, "advice": advice, "elbo": elbo}
