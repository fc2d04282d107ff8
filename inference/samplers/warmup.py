"""The windows in which a metric is learnt, and the rule that ends them."""

import math
from collections.abc import Callable, Iterator
from operator import itemgetter
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from .base import Running, Window
from .learning import Costs, Groups, Kind, choose_metric, modes
from .metric import DiagonalMetric, Metric, centred

_MOST_KEPT = 256  # draws of a chain that a window holds, however long it is
ALONE = 3  # windows in which each chain finds its own way in, with a diagonal metric
_LEAST_POOLED = 800  # draws of all the chains, before a warm-up may end
_RESCUES_FROM = 5  # windows
_UNKNOWN_WORK = 1e6


class Lesson(NamedTuple):
    """What a window has shown, for a sampler to tune the rest of itself by."""

    number: int
    statistics: dict[str, Tensor]  # the sampler's own, each (chains, draws)
    groups: Groups  # of chains that now share a metric
    step_ratio: Tensor  # how much longer each chain's steps can be under the new metric


def step_cost(chains: Running) -> float:
    """About how many additions and products a leapfrog step takes."""
    density = chains.density
    return (density.built_work or 2.5 * (density.work or _UNKNOWN_WORK)) + 10 * density.size + 200


def learn_metric(
    chains: Running,
    draws: int,
    retune: Callable[[Lesson], None],
    *,
    kind: Kind = "auto",
    settles: bool = False,
    pools: bool = True,
    is_warm: bool = False,
) -> None:
    """Run so many draws in growing windows, and set the state's `metric` after each.

    With `settles` it ends once the chains have stopped drifting, and a new metric no longer makes
    them more efficient. Without `pools` no chain's result depends on the others. If it `is_warm`,
    the chains hold an earlier run's metric, which they keep unless a new one does better.
    """
    count, earlier, efficiencies = len(chains.state.position), None, [0.0]
    done, first = 0, 5 if pools and count >= 4 else 10
    inherited, skipped = (chains.state.metric, ALONE) if is_warm else (None, 0)
    for number, length in _windows(draws, 4 * first if is_warm else first, skipped):
        gradients = chains.gradients
        window, statistics, has_moved = _observe(chains, length, pools and number >= _RESCUES_FROM)
        done, steps = done + length, (chains.gradients - gradients) / (count * length)
        z, gradient, log_density = window

        groups = modes(z, gradient) if pools and number >= ALONE else [[k] for k in range(count)]
        is_steady = pools and not has_moved and _is_steady(log_density, z.shape[-1])
        latest = taught = centred(z), centred(gradient)
        if is_steady and earlier:
            taught = torch.cat([earlier[0], latest[0]], 1), torch.cat([earlier[1], latest[1]], 1)
        earlier, old = latest if is_steady else None, chains.state.metric
        costs = Costs(step_cost(chains), steps if pools else 0)
        is_early = number < ALONE and draws - done > length
        new = choose_metric(*taught, old, groups, "diagonal" if is_early else kind, costs)

        efficiency, inherited = _least_jump(z, groups) / steps, None if has_moved else inherited
        if inherited and pools and number == skipped + 1 and efficiency < efficiencies[-1]:
            new = inherited
        chains.set(metric=new)
        ratio = (_stiffness(old, latest[1]) / _stiffness(new, latest[1])).nan_to_num(1, 1, 1)
        retune(Lesson(number, statistics, groups, ratio))

        has_learnt = inherited is not None or done >= min(max(_LEAST_POOLED / count, 100), 400)
        is_calm = is_steady and not _has_straggler(log_density, z.shape[-1])
        if settles and has_learnt and is_calm and efficiency < 1.3 * max(efficiencies[-2:]):
            return
        efficiencies.append(efficiency)


def _windows(draws: int, first: int, number: int) -> Iterator[tuple[int, int]]:
    """Numbers and lengths: several short windows, then each half as long again as the last."""
    length = first
    while draws:
        length = draws if draws < 1.5 * length else length
        yield number, length
        draws, number = draws - length, number + 1
        length = first if number < ALONE else max(math.ceil(1.5 * length), 10)


def _observe(chains: Running, draws: int, rescues: bool) -> tuple[Window, dict[str, Tensor], bool]:
    """A window and its statistics on the CPU, and whether the chains were moved after it."""
    thin = math.ceil(draws / _MOST_KEPT)
    if draws % thin:
        chains.run(draws % thin)
    records = chains.run(draws // thin, thin, (*Window._fields, *chains.sampler.statistics))
    seen = Window(*(records[name] for name in Window._fields))
    changed = chains.after_window(chains, seen) if chains.after_window else seen
    window = Window(*(x.cpu().double() for x in changed))
    statistics = {name: records[name].cpu() for name in chains.sampler.statistics}
    everyone = torch.arange(len(window.position))
    leaders = _leaders(window, chains.state.metric) if rescues else everyone
    if leaders.equal(everyone):
        return window, statistics, changed is not seen
    moving = {name: getattr(chains.state, name) for name in (*Window._fields, "metric")}
    moving, window, statistics = tree_map(itemgetter(leaders), (moving, window, statistics))
    chains.set(**moving)
    return window, statistics, True


def _leaders(window: Window, metric: Metric) -> Tensor:
    """For each chain itself, or another if it is stranded where there is no mass to speak of.

    The mass around a chain is about its density times the volume that it moves in. That is compared
    with the upper quartile, so that one chain in a spike cannot draw a large run in.
    """
    z, gradient, log_density = (x[:, x.shape[1] // 2 :] for x in window)
    volumes = map(_log_volume, _each_chains(metric), centred(z), gradient)
    log_mass = log_density.mean(1) + torch.stack(list(volumes))
    leaders, order = torch.arange(len(z)), log_mass.argsort(descending=True)
    is_stranded = log_mass < log_mass[order[(len(z) - 1) // 4]] - 15 - 2 * z.shape[-1]
    free = order[~is_stranded[order]]
    leaders[is_stranded] = free[torch.arange(int(is_stranded.sum())) % len(free)]
    return leaders


def _log_volume(metric: Metric, z: Tensor, gradient: Tensor) -> Tensor:
    """Of one chain's draws. Widths along the plain axes would overrate a thin, slanting mode."""
    rest = DiagonalMetric.identity(z[0]).fitted(metric.whitened(z), metric.force(gradient))
    return metric.log_volume() + rest.log_volume()


def _each_chains(metric: Metric) -> list[Metric]:
    return [type(metric)(*own) for own in zip(*(x.cpu().double() for x in metric), strict=True)]


def _is_steady(log_density: Tensor, size: int) -> bool:
    """Whether no chain is still climbing by much more than it fluctuates."""
    early, late = log_density.chunk(2, dim=1)
    jitter = log_density.diff(dim=1).abs().median(1).values.clamp(min=math.sqrt(size / 2))
    return bool(((late.mean(1) - early.mean(1)) < 3 * jitter + 1).all())


def _has_straggler(log_density: Tensor, size: int) -> bool:
    """Whether a chain is far below the rest. It may be on a plateau that it will leave in time."""
    means = log_density.mean(1)
    gaps = means.median() - means
    return bool(gaps.max() > max(8 + math.sqrt(2 * size), 6 * float(gaps.abs().median())))


def _stiffness(metric: Metric, gradient: Tensor) -> Tensor:
    """(Σ curvature²)^(1/4) for each chain, to which the step size is inversely proportional."""
    parts = zip(_each_chains(metric), gradient[:, -32:], strict=True)
    force = torch.stack([own.force(g) for own, g in parts])
    return torch.linalg.matrix_norm(force @ force.mT).sqrt()


def _least_jump(z: Tensor, groups: Groups) -> float:
    """The mean squared jump of the slowest coordinate, as a share of its variance."""
    variance = sum(len(group) * z[group].flatten(0, 1).var(0) for group in groups)
    return float((z.diff(dim=1).square().mean(1).sum(0) / variance).nan_to_num(0).min())
