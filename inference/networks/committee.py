"""The Bayes committee: posterior draws, from chains that start at trained networks."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..compiler.contract import Density
from ..parallel.progress import progress_bar
from ..results.diagnostics import mixing
from ..results.posterior import Posterior, from_run
from ..results.runs import ChainRun, Judgement, check_size
from ..samplers.base import Sampler
from ..samplers.driver import Chains
from ..samplers.mclmc import Mclmc
from ..samplers.nuts import Nuts
from ..samplers.spread import spread
from .batch_committee import start_chains
from .batch_plan import BatchPlan, plan_batches
from .cooling import LogDensities, cooled
from .row_model import RowModel, RowRun
from .rows import RowJoint
from .training import train, whitened

CHAINS, MEMBERS = 16, 1024  # two AVX2 cores' worth of chains
_ENOUGH, _DOUBTFUL = 0.002, 0.01  # nats a row that are lost to Monte Carlo error
_DOUBTFUL_APART = 0.02  # the same disagreement, among the eight chains that need not mix
_STILL = 0.03  # nats a training row, from one round to the next; new rows gain under half of that
_MIXED, _APART = 1.1, 1.5  # R-hat. Past the latter, chains differ more than a chain's draws do.
# Work is draws × a density's arithmetic, and not seconds, so that a seed gives one result.
_LITTLE_WORK, _MOST_WORK = 1e8, 8e9  # about as long as compiling takes; and a minute or two
_ROWS_FOR_R_HAT = 32
_COLD_SAVING = 16  # times shorter

Predictions = Callable[[dict[str, Tensor]], Tensor]  # from samples to (members, rows) of log q(c|x)


class Schedule(NamedTuple):
    sampler: Sampler
    warmup: int
    draws: int


SAMPLERS = {
    "mclmc": Schedule(Mclmc(keeps_adapting=True, ridge_reach=5), 64, 128),
    "nuts": Schedule(Nuts(pools=False, is_lenient=True), 100, 64),
}
_OWN_SAMPLERS_LENGTHS = 256, 256


@dataclass(frozen=True, kw_only=True)
class CommitteeRun(RowRun, ChainRun):
    """Hidden units can swap, so the chains are asked to agree on predictions, not on weights."""

    predictions: Predictions
    must_mix: bool = True  # if not, chains may stay apart as long as their average is settled

    def judge(self, samples: dict[str, Tensor]) -> Judgement:
        log_q = self.predictions(samples).unflatten(0, self.z.shape[:2])
        r_hats, sizes = mixing(log_q[..., :: -(-log_q.shape[-1] // _ROWS_FOR_R_HAT)].numpy())
        # Nine rows in ten: the very worst of many noisy estimates would raise false alarms.
        r_hat = float(np.quantile(r_hats, 0.9, method="higher"))
        ess, loss = float(np.quantile(sizes, 0.1, method="lower")), monte_carlo_loss(log_q)
        found, advice = self.judge_steps()
        if not self.must_mix and not loss < _DOUBTFUL_APART:
            advice = [
                "The committee has not converged: its chains stay near where they were trained, "
                f"and disagree on their predictions (Monte Carlo error adds about {loss:.2g} to "
                "the log loss). It can be used, but more num_chains (now "
                f"{len(self.z)}) will predict better.",
                *advice,
            ]
        elif self.must_mix and not (loss < _DOUBTFUL and r_hat < _APART):
            advice = [
                "The committee has not converged: its chains disagree on their predictions, or "
                f"are still changing them (R-hat {r_hat:.2f}; Monte Carlo error adds about "
                f"{loss:.2g} to the log loss). It can be used, but it is not yet the posterior. "
                f"Raise num_warmup (now {self.diagnostics['warmup']}) and num_samples (now "
                f"{self.made}); if R-hat stays high, the chains are in separate modes, and more "
                "num_chains will help.",
                *advice,
            ]
        found |= {"converged": r_hat < _MIXED and not advice, "monte_carlo_loss": loss}
        found["training_loss"] = -float(log_q.mean())
        return {"draws": self.made, "r_hat": r_hat, "ess": ess, **found}, advice


def monte_carlo_loss(log_q: Tensor) -> float:
    """About how far a committee's predictions are from an endless run's, as a KL divergence.

    `log_q` is (chains, draws, rows). A relative error ε in a probability costs ε²/2. It has a part
    in which the chains differ, and a drift that they share.
    """
    chains, draws, _ = log_q.shape
    if draws < 2:
        return math.inf
    q = (log_q.flatten(0, 1).softmax(0) * chains * draws).view_as(log_q).nan_to_num(1)
    early, late = (half.mean(1) for half in q.chunk(2, dim=1))
    scatter = torch.cat([early, late]).var(0) / chains
    drift = (late - early).mean(0).square()
    return float((scatter + drift).mean() / 2)


def draw_committee(
    model: RowModel,
    predictions: Predictions,
    sampler: str | Sampler,
    count: int | None,
    warmup: int | None,
    draws: int | None,
    progress: bool,
    n_jobs: int | None = None,
    on_rows: LogDensities | None = None,
) -> Posterior:
    """Unless a length is given, each round is twice the last, until the predictions are settled.

    The earlier rounds become warm-up. With `on_rows`, the posterior may be `cooled`.
    """
    model, cooling = cooled(model, on_rows, progress) if on_rows else (model, {})
    plan = plan_batches(model) if sampler == "mclmc" else None
    start = (plan and _by_batches(plan, count, progress)) or _by_all_rows(
        model, sampler, count or CHAINS, progress
    )
    if cooling.get("temperature", 1) < 1:
        start = _for_cold_chains(start)
    joint, usual, first, last = start.joint, start.usual, start.first, start.last
    chains, count = spread(start.chains, n_jobs), len(start.chains.state.position)
    discarded, last_loss = 0, math.inf
    if warmup is not None or draws is not None:
        first, last = 4, 0
    warmup, draws = first * usual.warmup if warmup is None else warmup, draws or first * usual.draws
    with progress_bar("committee", warmup + draws, progress) as bar:
        chains.bar = bar
        while True:
            thin = min(-(-draws * count // start.members), max(draws // 8, 1))
            kept = draws // thin
            if warmup:
                chains.sampler.warm_up(chains, warmup)
            records = chains.run(kept, thin, ("position", *usual.sampler.statistics))
            statistics = {field: values.cpu() for field, values in records.items()}
            run = CommitteeRun(
                joint,
                statistics.pop("position"),
                chains.density.backend,
                statistics,
                {**start.found, **cooling, "warmup": discarded + warmup},
                fixed=model.fixed,
                chains=chains,
                thin=thin,
                made=kept * thin,
                progress=progress,
                predictions=predictions,
                must_mix=start.must_mix,
            )
            found = (posterior := from_run(run)).diagnostics
            # Chains can stay a little apart for long after their fit has stopped moving.
            is_still = abs(last_loss - found["training_loss"]) < _STILL
            is_settled = (found["monte_carlo_loss"] < _ENOUGH or is_still) and not found["advice"]
            if is_settled or draws >= last * usual.draws:
                return posterior
            discarded, warmup, draws = discarded + warmup + run.made, 2 * warmup, 2 * draws
            last_loss = found["training_loss"]
            bar.total += warmup + draws


class _Start(NamedTuple):
    joint: RowJoint
    chains: Chains
    usual: Schedule
    first: int  # the lengths of the first round and of the longest, in usual ones
    last: int
    found: dict[str, Any]
    members: int = MEMBERS
    must_mix: bool = True


def _by_all_rows(model: RowModel, sampler: str | Sampler, count: int, progress: bool) -> _Start:
    scales = model.scales_of(model.joint())
    joint = model.joint(noncentred=scales.weights)
    check_size(joint, count, max(MEMBERS // count, 8))
    trained = train(model, joint, scales, count, progress)
    if not model.is_standardised:
        joint, trained = whitened(joint, trained)
    engine, density, starts = trained
    name, usual = _schedule(sampler, density)
    work = usual.draws * (density.work or 0)
    first, last = _times_within(_LITTLE_WORK, work, 1, 2), _times_within(_MOST_WORK, work, 4, 16)
    chains = engine.chains(density, usual.sampler, starts)
    return _Start(joint, chains, usual, first, last, {"sampler": name})


def _by_batches(plan: BatchPlan, count: int | None, progress: bool) -> _Start | None:
    """No run that can be afforded takes a network's chain far from where its training ended.

    Its draws are therefore much alike, and fewer are kept.
    """
    if not (started := start_chains(plan, count, progress)):
        return None
    joint, chains, length, most, found = started
    usual = Schedule(chains.sampler, length // 3, length - length // 3)
    start = _Start(joint, chains, usual, 1, most, {"sampler": "mclmc", **found})
    return start._replace(members=MEMBERS // 4, must_mix=False) if plan.is_network else start


def _for_cold_chains(start: _Start) -> _Start:
    """Each stays in the narrow mode where it was trained, however long it runs."""
    sampler, warmup, draws = start.usual
    usual = Schedule(sampler, max(warmup // _COLD_SAVING, 1), max(draws // _COLD_SAVING, 2))
    return start._replace(usual=usual, members=MEMBERS // 8, must_mix=False)


def _schedule(sampler: str | Sampler, density: Density) -> tuple[str, Schedule]:
    """The sampler that was asked for, or NUTS where that one would be wrong."""
    if isinstance(sampler, Sampler):
        name, usual = type(sampler).__name__, Schedule(sampler, *_OWN_SAMPLERS_LENGTHS)
    else:
        name, usual = sampler, SAMPLERS[sampler]
    # Without an accept step a jump goes unseen. MCLMC also needs two dimensions.
    if not usual.sampler.is_exact and (density.size == 1 or density.may_jump):
        return "nuts", SAMPLERS["nuts"]
    return name, usual


def _times_within(budget: float, work: float, least: int, most: int) -> int:
    """How many times the usual round, as a power of two, the budget pays for."""
    while least < most and 2 * least * work <= budget:
        least *= 2
    return least
