"""Would the verdict hold with another prior, with more rows, or with a smaller committee?

Each of these studies returns a `Study`: a table, with a plot. `samplers` and `calibration` study
the ways to sample any model.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.base import clone

from ppmodels.comparison.fits import take, targets_for
from ppmodels.comparison.plan import Plan, run_plans
from ppmodels.comparison.predictions import floored
from ppmodels.comparison.result import Comparison
from ppmodels.comparison.splits import shrink_training
from ppmodels.comparison.study import LEARNT, Study
from ppmodels.comparison.verdict import decide
from ppmodels.estimators.inspection import member_log_densities
from ppmodels.inference.options import check_count
from ppmodels.process.contract import Process
from ppmodels.process.plain import ProcessOrModel, as_process
from ppmodels.process.sites import check_prior_scale
from ppmodels.sampler_studies.calibration import calibration
from ppmodels.sampler_studies.equal_cost import samplers

__all__ = ["calibration", "committee_sizes", "prior_scales", "samplers", "training_sizes"]

_FEWEST_ROWS = 10
_SUBSETS = 64


def prior_scales(
    process: ProcessOrModel,
    X: Any,
    y: Any,
    scales: Iterable[float | None] = (0.3, 1.0, 3.0, 10.0, None),
    *,
    test: tuple[Any, Any] | None = None,
    folds: Any = None,
    seed: int = 0,
    **settings: Any,
) -> Study:
    """The verdict at each `prior_scale` of the process. None lets the data set the scales.

    The keyword arguments are those of `compare`. It returns a `Study`, with a row for each scale.

    Example:
        >>> pp.studies.prior_scales(pp.Network(8), X, y, [1, 10, None]).plot()
    """
    _check_one(process)
    if "prior_scale" not in as_process(process).get_params():
        raise ValueError(
            f"{type(process).__name__} has no prior_scale to vary. To try other priors, give "
            "compare a list of processes."
        )
    scales = _listed("scales", scales)
    for scale in scales:
        check_prior_scale(scale)
    values: dict[Any, Any] = {s: s for s in sorted(float(s) for s in scales if s is not None)}
    values |= {LEARNT: None} if None in scales else {}
    processes = {
        f"prior scale {label}": clone(process).set_params(prior_scale=scale)
        for label, scale in values.items()
    }
    (result,) = run_plans([_plan(processes, X, y, test=test, folds=folds, seed=seed, **settings)])
    rows = [_row(result, name) for name in processes]
    return Study(pd.DataFrame(rows, pd.Index(list(values), object, name="prior_scale")), [result])


def training_sizes(
    process: ProcessOrModel,
    X: Any,
    y: Any,
    sizes: Iterable[int] | None = None,
    *,
    test: tuple[Any, Any] | None = None,
    folds: Any = None,
    seed: int = 0,
    **settings: Any,
) -> Study:
    """The verdict when each fit has only so many rows; by default all, and halved up to 4 times.

    The test rows stay the same, and each set of training rows holds the smaller ones. The keyword
    arguments are those of `compare`. It returns a `Study`, with a row for each size.

    Example:
        >>> pp.studies.training_sizes(pp.Network(8), X, y, [50, 100, 200]).plot()
    """
    _check_one(process)
    plan = _plan(process, X, y, test=test, folds=folds, seed=seed, **settings)
    data = plan.data
    least = len(data.classes) if data.classes else 2
    most = min(len(split.training) for split in data.splits)
    if sizes is None:
        sizes = [most] + [most >> k for k in range(1, 5) if most >> k >= max(least, _FEWEST_ROWS)]
    sizes = _counts(sizes, least)
    if sizes[-1] > most:
        raise ValueError(f"A fit has only {most} training rows, so sizes cannot hold {sizes[-1]}.")
    strata = data.y if data.classes else np.zeros(len(data.y), dtype=int)
    plans = []
    for size in sizes:
        splits = [shrink_training(split, strata, size, seed) for split in data.splits]
        plans.append(replace(plan, data=replace(data, splits=splits)))
    results = run_plans(plans)
    rows = [_row(result, *plan.processes) for result in results]
    return Study(pd.DataFrame(rows, pd.Index(sizes, name="training_rows")), results)


def committee_sizes(
    process: ProcessOrModel,
    X: Any,
    y: Any,
    sizes: Iterable[int] | None = None,
    *,
    test: tuple[Any, Any] | None = None,
    folds: Any = None,
    seed: int = 0,
    **settings: Any,
) -> Study:
    """The score of so many members, picked at random from one committee; by default 1, 2, 4, ...

    It is the mean over many picks, and the column `spread` is their standard deviation. The last
    row is the whole committee, and sizes beyond that are left out. The keyword arguments are those
    of `compare`. It returns a `Study`, with a row for each size.

    Example:
        >>> pp.studies.committee_sizes(pp.Network(8), X, y, [1, 10, 100]).plot()
    """
    _check_one(process)
    wanted = [2**k for k in range(20)] if sizes is None else _counts(sizes, 1)
    plan = replace(
        _plan(process, X, y, test=test, folds=folds, seed=seed, **settings), keeps_every_fit=True
    )
    (result,) = run_plans([plan])
    sizes, row_losses, spreads = _smaller_committees(result, wanted, seed)
    rows = []
    for losses, spread in zip(row_losses, spreads, strict=True):
        few = replace(result.methods["committee"], row_losses=losses)
        winner, gap = decide(result.methods["map"], few, result.methods)
        verdict = {"difference": gap.mean, "standard_error": gap.standard_error}
        smaller = {"committee": few._pairing.mean(losses), "winner": winner, "spread": spread}
        rows.append(_row(result, *plan.processes) | verdict | smaller)
    return Study(pd.DataFrame(rows, pd.Index(sizes, name="members")), [result])


def __dir__() -> list[str]:
    return __all__


def _smaller_committees(
    result: Comparison, wanted: list[int], seed: int
) -> tuple[list[int], np.ndarray, np.ndarray]:
    """The sizes, each one's mean loss at each row, and the spread of its log loss."""
    fits, rng = result.methods["committee"]._estimators, np.random.default_rng(seed)
    members = [next(iter(fit.posterior_.samples.values())).shape[:2].numel() for fit in fits]
    sizes = np.array([size for size in wanted if size < min(members)] + [min(members)])
    row_losses, totals = (
        np.zeros((len(sizes), len(result.y))),
        np.zeros((_SUBSETS, len(sizes))),
    )
    weights = np.ones(len(result.y)) if result.sample_weight is None else result.sample_weight
    repeats = np.bincount(
        np.concatenate([test for _, test in result.splits]), minlength=len(weights)
    )
    for fit, count, split in zip(fits, members, result.splits, strict=True):
        test, done = split.test, 0
        orders = [rng.permutation(count) for _ in range(_SUBSETS)]
        held_out = take(result.X, test, fit.process), targets_for(split, result.y)[0][test]
        for log_q in member_log_densities(fit, fit.posterior_.samples, *held_out):
            sums = torch.stack([log_q[order].logcumsumexp(0)[sizes - 1] for order in orders])
            losses = floored(np.log(sizes)[:, None] - sums.numpy())
            rows, done = test[done : done + log_q.shape[1]], done + log_q.shape[1]
            totals += losses @ weights[rows]
            row_losses[:, rows] += losses.mean(0) / repeats[rows]
    return sizes.tolist(), row_losses, (totals / (repeats @ weights)).std(0, ddof=1)


def _plan(process: Any, X: Any, y: Any, **settings: Any) -> Plan:
    plan = Plan.of(process, X, y, **settings)
    if not all({"map", "committee"} <= set(methods) for methods in plan.methods.values()):
        raise ValueError("A study follows the verdict, so it needs both 'map' and 'committee'.")
    return plan


def _row(result: Comparison, process: str) -> dict[str, Any]:
    scores = [score for score in result.methods.values() if score.process in (process, None)]
    verdict = result.verdicts[process]
    judged = ("difference", "standard_error", "winner", "converged")
    return {s.method: s.log_loss for s in scores} | {key: getattr(verdict, key) for key in judged}


def _check_one(process: Any) -> None:
    if not (isinstance(process, Process) or callable(process)):
        raise TypeError(f"A study takes one Process, such as Network(), not {process!r}.")


def _listed(name: str, values: Any) -> list[Any]:
    listed = list(values) if isinstance(values, Iterable) else []
    if not listed:
        raise ValueError(f"{name} must list at least one value, not {values!r}.")
    return listed


def _counts(sizes: Iterable[int], least: int) -> list[int]:
    sizes = _listed("sizes", sizes)
    for size in sizes:
        check_count("Each size", size, least)
    return sorted(set(map(int, sizes)))
