"""The paired test of the committee against the MAP network."""

from dataclasses import dataclass

import numpy as np

from .scores import Score


@dataclass(frozen=True)
class Verdict:
    """`difference` is the MAP network's log loss less the committee's, paired by row.

    `winner` is "committee", "map" or "undecided"; a winner needs two standard errors.
    `converged` says whether every committee did.
    """

    winner: str
    difference: float
    standard_error: float
    converged: bool

    def __str__(self) -> str:
        leader = "committee" if self.difference >= 0 else "MAP network"
        margin = f"{abs(self.difference):.4f} ± {self.standard_error:.4f} nats a row"
        if self.winner == "undecided":
            sentence = (
                f"Undecided: the {leader}'s log loss is lower by {margin}, "
                "which is within two standard errors."
            )
        else:
            sentence = f"The {leader} wins: its log loss is lower by {margin}."
        if not self.converged:
            sentence += " But the committee did not converge, so do not rely on this."
        return sentence


def judge(single: Score, committee: Score) -> Verdict:
    differences = single.row_losses - committee.row_losses
    differences = differences[~np.isnan(differences)]
    difference = float(differences.mean())
    standard_error = float(differences.std(ddof=1) / np.sqrt(len(differences)))
    winner = "undecided"
    if abs(difference) > 2 * standard_error:
        winner = "committee" if difference > 0 else "map"
    return Verdict(winner, difference, standard_error, committee.converged)
