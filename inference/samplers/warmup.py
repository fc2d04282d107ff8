"""The windows in which a metric is learnt, and the rule that ends them."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from .base import Running, Window
from .learning import Costs, Kind, choose_metric, modes
from .metric import Metric, centred

_MOST_KEPT = 256  # draws of a chain that a window holds, however long it is
_ALONE = 3  # windows in which each chain finds its own way in, with a diagonal metric
_LEAST_POOLED = 800  # draws of all the chains, before a warm-up may end
_RESCUES_FROM = 5  # windows
_UNKNOWN_WORK = 1e6


class Lesson(NamedTuple):
    """What a window has shown, for a sampler to tune the rest of itself by."""

    number: int
    statistics: dict[str, Tensor]  # the sampler's own, each (chains, draws)
    groups: list[list[int]]  # of chains that now share a metric
    step_ratio: Tensor  # how much longer each chain's steps can be under the new metric


def step_cost(chains: Running) -> float:
    """About how many additions and products a leapfrog step takes."""
    return 2.5 * (chains.density.work or _UNKNOWN_WORK) + 10 * chains.density.size + 200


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
    inherited, skipped = (chains.state.metric, _ALONE) if is_warm else (None, 0)
    for number, length in enumerate(
        _lengths(draws, 4 * first if is_warm else first, skipped), skipped
    ):
        gradients, thin = chains.gradients, math.ceil(length / _MOST_KEPT)
        if length % thin:
            chains.run(length % thin)
        records = chains.run(length // thin, thin, (*Window._fields, *chains.sampler.statistics))
        done, steps = done + length, (chains.gradients - gradients) / (count * length)
        seen = Window(*(records[name] for name in Window._fields))
        window = chains.after_window(chains, seen) if chains.after_window else seen
        is_comparable = pools and window is seen
        z, gradient, log_density = (x.cpu().double() for x in window)

        if pools and number >= _RESCUES_FROM:
            leaders = _leaders(log_density[:, -1], z.shape[-1])
            if not leaders.equal(torch.arange(count)):
                chains.set(
                    **{name: getattr(chains.state, name)[leaders] for name in Window._fields}
                )
                own = chains.state.metric
                chains.set(metric=type(own)(*(x[leaders] for x in own)))
                z, gradient, log_density = z[leaders], gradient[leaders], log_density[leaders]
                records, is_comparable = {k: x[leaders] for k, x in records.items()}, False

        is_alone = not pools or number < _ALONE
        groups = [[k] for k in range(count)] if is_alone else modes(z, gradient)
        is_steady = is_comparable and _is_steady(log_density, z.shape[-1])
        latest = taught = centred(z), centred(gradient)
        if is_steady and earlier:
            taught = torch.cat([earlier[0], latest[0]], 1), torch.cat([earlier[1], latest[1]], 1)
        earlier, old = latest if is_steady else None, chains.state.metric
        costs = Costs(step_cost(chains), steps if pools else 0)
        is_early = number < _ALONE and draws - done > length
        new = choose_metric(*taught, old, groups, "diagonal" if is_early else kind, costs)
        efficiency, inherited = _least_jump(z, groups) / steps, inherited if is_comparable else None
        if inherited and number == skipped + 1 and efficiency < efficiencies[-1]:
            new = inherited
        chains.set(metric=new)
        ratio = (_stiffness(old, latest[1]) / _stiffness(new, latest[1])).nan_to_num(1, 1, 1)
        statistics = {name: records[name].cpu() for name in chains.sampler.statistics}
        retune(Lesson(number, statistics, groups, ratio))

        has_learnt = inherited is not None or done >= min(max(_LEAST_POOLED / count, 100), 400)
        if settles and has_learnt and is_steady and efficiency < 1.3 * max(efficiencies[-2:]):
            return
        efficiencies.append(efficiency)


def _lengths(draws: int, first: int, number: int) -> Iterator[int]:
    """Several short windows, and then each half as long again as the last."""
    length = first
    while draws:
        length = draws if draws < 2 * length else length
        yield length
        draws, number = draws - length, number + 1
        length = first if number < _ALONE else max(math.ceil(1.5 * length), 10)


def _leaders(log_density: Tensor, size: int) -> Tensor:
    """For each chain itself, or another if it is stranded where there can be no mass to speak of.

    It is compared with the median, so that one chain in a spike cannot draw the others in.
    """
    leaders, order = torch.arange(len(log_density)), log_density.argsort(descending=True)
    is_stranded = log_density < log_density[order[(len(order) - 1) // 2]] - 100 - 20 * size
    leaders[is_stranded] = order[: int(is_stranded.sum())]
    return leaders


def _is_steady(log_density: Tensor, size: int) -> bool:
    """Whether no chain is still climbing by much more than it fluctuates."""
    early, late = log_density.chunk(2, dim=1)
    jitter = log_density.diff(dim=1).abs().median(1).values.clamp(min=math.sqrt(size / 2))
    return bool(((late.mean(1) - early.mean(1)) < 3 * jitter + 1).all())


def _stiffness(metric: Metric, gradient: Tensor) -> Tensor:
    """(Σ curvature²)^(1/4) for each chain, to which the step size is inversely proportional."""
    gradient = gradient[:, -32:]
    on_cpu = type(metric)(*(x.cpu().double() for x in metric))
    force = torch.stack(
        [type(metric)(*own).force(g) for *own, g in zip(*on_cpu, gradient, strict=True)]
    )
    return torch.linalg.matrix_norm(force @ force.mT).sqrt()


def _least_jump(z: Tensor, groups: list[list[int]]) -> float:
    """The mean squared jump of the slowest coordinate, as a share of its variance."""
    variance = sum(len(group) * z[group].flatten(0, 1).var(0) for group in groups)
    return float((z.diff(dim=1).square().mean(1).sum(0) / variance).nan_to_num(0).min())
