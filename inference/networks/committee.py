"""The Bayes committee: posterior draws, from chains that start at trained networks."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ..compiler.contract import Density
from ..parallel.progress import progress_bar
from ..results.diagnostics import mixing
from ..results.posterior import Posterior, from_run
from ..results.runs import ChainRun, Judgement, check_size
from ..samplers.base import Sampler
from ..samplers.mclmc import Mclmc
from ..samplers.nuts import Nuts
from .chain_groups import ChainGroups
from .row_model import RowModel, RowRun
from .training import train, whitened

MEMBERS = 1024
R_HAT_BELOW, ESS_ABOVE = 1.1, 100
_LONGEST = 4  # times the usual number of draws
_MOST_WORK = 8e9  # draws × a density's arithmetic, past which a run does not grow unasked
_WORTH_SETTLING = 0.02  # nats a row

Predictions = Callable[[dict[str, Tensor]], Tensor]  # from samples to (members, rows) numbers


class Schedule(NamedTuple):
    sampler: Sampler
    warmup: int
    draws: int


SAMPLERS = {
    "mclmc": Schedule(Mclmc(keeps_adapting=True, ridge_reach=5), 400, 768),
    "nuts": Schedule(Nuts(is_lenient=True), 300, 256),
}
_OWN_SAMPLERS_LENGTHS = 1000, 1000  # as in `sample`


@dataclass(frozen=True, kw_only=True)
class CommitteeRun(RowRun, ChainRun):
    """Hidden units can swap, so the chains are asked to agree on predictions, not on weights."""

    predictions: Predictions

    def judge(self, samples: dict[str, Tensor]) -> Judgement:
        r_hats, sizes = mixing(self.predictions(samples).unflatten(0, self.z.shape[:2]).numpy())
        # Nine rows in ten: the very worst of many noisy estimates would raise false alarms.
        r_hat = float(np.quantile(r_hats, 0.9, method="higher"))
        ess = float(np.quantile(sizes, 0.1, method="lower"))
        found, advice = self.judge_steps()
        if not _is_mixed(r_hat, ess):
            fault = "move too slowly" if r_hat < R_HAT_BELOW else "disagree on their predictions"
            advice = [
                f"The committee has not converged: its chains {fault} (R-hat {r_hat:.2f}, "
                f"effective sample size {ess:.0f}; wanted: under {R_HAT_BELOW} and over "
                f"{ESS_ABOVE}). It can be used, but it is not yet the posterior. Raise num_warmup "
                f"(now {self.diagnostics['warmup']}) and num_samples (now {self.made}); if R-hat "
                "stays high, the chains are in separate modes, and more num_chains will help.",
                *advice,
            ]
        return {"draws": self.made, "r_hat": r_hat, "ess": ess, **found}, advice


def draw_committee(
    model: RowModel,
    predictions: Predictions,
    sampler: str | Sampler,
    count: int,
    warmup: int | None,
    draws: int | None,
    progress: bool,
    n_jobs: int | None = None,
) -> Posterior:
    """Lengths that are left at None grow for as long as that pays, up to a limit."""
    scales = model.scales_of(model.joint())
    joint = model.joint(noncentred=scales.weights)
    check_size(joint, count, max(MEMBERS // count, 8))
    trained = train(model, joint, scales, count, progress)
    if not model.is_standardised:
        joint, trained = whitened(joint, trained)
    engine, density, starts = trained
    name, usual = _schedule(sampler, density)
    chains = engine.chains(density, usual.sampler, starts)
    groups: Any = ChainGroups(engine, chains, n_jobs)

    may_settle, most = warmup is None and draws is None, draws or _most_draws(usual, density.work)
    warmup, draws = usual.warmup if warmup is None else warmup, draws or usual.draws
    thin = min(-(-draws * count // MEMBERS), max(draws // 8, 1))
    kept, fields = draws // thin, ("position", *usual.sampler.statistics)
    with progress_bar("committee", warmup + draws, progress) as groups.bar:
        records = groups.run(kept, thin, fields, warmup)
        while may_settle and 2 * draws <= most and _is_settling(records, len(model.rows[0])):
            # All the draws so far become warm-up, and the metric is learnt again where they ended.
            groups.bar.total += 3 * draws
            records = groups.run(kept, 2 * thin, fields, warmup=draws)
            warmup, draws, thin = warmup + 2 * draws, 2 * draws, 2 * thin
    statistics = {field: values.cpu() for field, values in records.items()}
    run = CommitteeRun(
        joint,
        statistics.pop("position"),
        chains.density.backend,
        statistics,
        {"sampler": name, "warmup": warmup},
        fixed=model.fixed,
        chains=groups,
        thin=thin,
        made=kept * thin,
        progress=progress,
        predictions=predictions,
    )
    while _could_converge((posterior := from_run(run)).diagnostics, most // run.made):
        run = run.extended(kept).thinned(2)
    return posterior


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


def _most_draws(usual: Schedule, work: float | None) -> int:
    """Counted in arithmetic and not in seconds, so that a seed gives one result."""
    most = usual.draws
    while most < _LONGEST * usual.draws and 2 * most * (work or 0) <= _MOST_WORK:
        most *= 2
    return most


def _is_settling(records: dict[str, Tensor], rows: int) -> bool:
    """Whether most of the chains still fit the data better and better."""
    if "log_density" not in records:
        return False
    early, late = (half.mean(1) for half in records["log_density"].chunk(2, dim=1))
    gains = late - early
    return bool(gains.quantile(0.25) > 0 and gains.median() > _WORTH_SETTLING * rows)


def _is_mixed(r_hat: float, ess: float) -> bool:
    return r_hat < R_HAT_BELOW and ess >= ESS_ABOVE


def _could_converge(found: dict[str, Any], times_longer: int) -> bool:
    """R-hat² − 1 falls as 1 / draws at best. Chains in separate modes would not gain at all."""
    if times_longer < 2 or _is_mixed(found["r_hat"], found["ess"]):
        return False
    return found["r_hat"] ** 2 - 1 < times_longer * (R_HAT_BELOW**2 - 1)
