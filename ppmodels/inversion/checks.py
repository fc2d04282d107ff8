"""Checks of a guide on pairs that it has not seen, and the verdict on its committee."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ppmodels.inference.results.ranks import Ranks, rank_among
from ppmodels.inversion.objective import Estimate, mean_of
from ppmodels.inversion.programs import Values

JOINT = "all together (TARP)"


@dataclass(frozen=True, eq=False, repr=False)
class GuideCheck(Ranks):
    """The rank of each true cause among the guide's draws, which should be uniform.

    The last column of `ranks` is for all the causes together: how many draws are nearer than the
    truth to a random point (Lemos et al. 2023). A guide that ignores the effects is calibrated too,
    so look at how well it recovers the causes as well.

    Attributes:
        E: The mean of −log q(c|x). Lower is better.
        truth, median, lower, upper: A row for each pair, and a column for each cause's element.
            The last two are the ends of the guide's central 90% interval.
    """

    E: Estimate
    truth: pd.DataFrame
    median: pd.DataFrame
    lower: pd.DataFrame
    upper: pd.DataFrame

    def to_frame(self) -> pd.DataFrame:
        """For each quantity: the p-value of its ranks, how often two central intervals held it,
        any fault, and its `error`: that of the guide's median, as a share of the prior's.

        Example:
            guide.check().to_frame()["within_90"]
        """
        error = (self.truth - self.median).abs().mean()
        return (
            super().to_frame().assign(error=error / (self.truth - self.truth.median()).abs().mean())
        )

    def _lines(self) -> list[str]:
        return [f"E is {self.E} nats.", *super()._lines()]


class GuideVerdict(NamedTuple):
    """Whether the committee beats the MAP network, trained on the same pairs.

    Attributes:
        winner: "committee", "map" or "undecided". A winner leads by two standard errors.
        difference: The MAP network's E less the committee's, paired by row.
        committee, map: The E of each.
    """

    winner: str
    difference: Estimate
    committee: Estimate
    map: Estimate

    def __repr__(self) -> str:
        outcome = {
            "committee": "The committee is worth it",
            "map": "The MAP network is the better",
            "undecided": "The pairs cannot tell the committee from the MAP network",
        }
        return (
            f"{outcome[self.winner]}: E is {self.committee.value:.4g} for the committee and "
            f"{self.map.value:.4g} for the MAP network, a gain of {self.difference} nats."
        )


def judge(committee: Tensor, single: Tensor) -> GuideVerdict:
    """From each one's log densities of the same pairs."""
    gain = mean_of(committee - single)
    leader = "committee" if gain.value > 0 else "map"
    winner = leader if abs(gain.value) > 2 * gain.standard_error else "undecided"
    return GuideVerdict(winner, gain, mean_of(-committee), mean_of(-single))


def check_draws(truth: Values, draws: Values, log_q: Tensor, seed: int) -> GuideCheck:
    """`truth` is (rows, ...), and `draws` is (draws, rows, ...)."""
    true, rng = as_table(truth), np.random.default_rng(seed)
    c = true.to_numpy()
    drawn = as_table({name: x.flatten(0, 1) for name, x in draws.items()}).to_numpy()
    drawn = drawn.reshape(-1, *c.shape)
    scale = np.maximum(np.abs(c - np.median(c, 0)).mean(0), np.finfo(float).tiny)
    points = np.roll(c, 1, 0)  # another pair's causes, which are a draw from the prior
    distances = (np.square((x - points) / scale).sum(-1) for x in (c, drawn))
    ranks = pd.DataFrame(rank_among(c, drawn, rng), columns=true.columns)
    ranks[JOINT] = rank_among(next(distances), next(distances), rng)
    levels = np.quantile(drawn, [0.5, 0.05, 0.95], axis=0, method="inverted_cdf")
    frames = (pd.DataFrame(level, columns=true.columns) for level in levels)
    return GuideCheck(ranks, len(drawn), mean_of(-log_q), true, *frames)


def as_table(values: Values) -> pd.DataFrame:
    """A column for each element, named as in "c[0, 1]"."""
    names = [
        f"{name}{list(index)}" if index else name
        for name, x in values.items()
        for index in np.ndindex(x.shape[1:])
    ]
    table = torch.cat([x.double().reshape(len(x), -1) for x in values.values()], 1)
    return pd.DataFrame(table.numpy(), columns=names)
