"""The discriminative hidden Markov model."""

import math
from collections.abc import Sequence

import pyro.distributions as dist
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.distributions import Distribution

from ppmodels.distributions.gaussian import (
    COVARIANCES,
    free_entries,
    scale_of,
)
from ppmodels.distributions.hmm.batches import check_lengths, in_batches
from ppmodels.distributions.hmm.chain import HiddenChain
from ppmodels.distributions.hmm.class_tables import ClassTable
from ppmodels.distributions.hmm.fitted import FittedHMM
from ppmodels.distributions.hmm.paths import FORBIDDEN
from ppmodels.distributions.hmm.probabilities import to_potentials, to_probabilities
from ppmodels.distributions.hmm.start import emission_start
from ppmodels.distributions.log_weights import centred_log
from ppmodels.process import rules
from ppmodels.process.contract import Theta
from ppmodels.process.fitted import Fitted
from ppmodels.process.sequences import SequenceProcess
from ppmodels.process.sites import normal, spread
from ppmodels.process.sizes import Sizes

SETTINGS = {
    "states": rules.count,
    "topology": rules.one_of(("full", "left_to_right")),
    "covariance": rules.one_of(COVARIANCES),
    "position_dependent": rules.flag,
    "normalised": rules.flag,
}


class HMM(SequenceProcess):
    """One hidden Markov model for each class, trained to tell the classes apart.

        Q(x, h|c) = exp(initial[c, h₀] + Σₜ transition[c, hₜ₋₁, hₜ] + Σₜ emission[c, hₜ, xₜ]) / Z(c)
        q(c|x) ∝ Q(c) Σₕ Q(x, h|c)

    The tables are the negatives of the potentials U. For numbers, the emission term is
    log N(xₜ; mean[c, hₜ], scale[c, hₜ]). Each table is a part that the classes share plus each
    class's own offset, and the data set how large the offsets are.

    Args:
        states: The number of hidden states in each class's model.
        topology: "full", or "left_to_right": start in state 0, then stay or move up by one.
        covariance: Of Gaussian emissions: "spherical", "diagonal" or "full".
        position_dependent: Whether each step has its own emissions, for aligned sequences.
        normalised: Whether the tables are log probabilities, so that Z(c) = 1.

    Example:
        words, labels = ["abba", "ab", "cbc", "ccb"], ["x", "x", "y", "y"]
        classifier = pp.Classifier(pp.HMM(states=2), "map").fit(words, labels)
        paths = classifier.model_.viterbi(words)
    """

    standardise_inputs = True
    robust_to = ("wild_cells",)

    def __init__(
        self,
        states: int = 3,
        *,
        topology: str = "full",
        covariance: str = "diagonal",
        position_dependent: bool = False,
        normalised: bool = True,
    ) -> None:
        self.states = states
        self.topology = topology
        self.covariance = covariance
        self.position_dependent = position_dependent
        self.normalised = normalised

    def prior(self, sizes: Sizes) -> Theta:
        rules.check_settings(self, SETTINGS)
        classes, steps = _classes_and_steps(sizes)
        relevance = spread("position_spread", 1.0, steps, 1, 1) if self.position_dependent else 1.0
        table = {name: each.draw(name) for name, each in self._chain_tables(classes).items()}
        table |= {name: each.draw(name, relevance) for name, each in self._emissions(sizes).items()}
        theta = self._restricted(table["initial"], table["transition"])
        if sizes.symbols:
            theta["emission"] = table["emission"]
        if self.normalised:
            theta = {name: value.log_softmax(-1) for name, value in theta.items()}
        if not sizes.symbols:
            log_width = normal("log_width_level", 1.0) + table["log_width"]
            scale = scale_of(log_width, table.get("shear"), sizes.inputs, self.covariance)
            theta |= {"mean": table["mean"], "scale": scale}
        logit = normal("class_logit", 2.0, classes)
        lengths = torch.arange(1, steps + 1, device=logit.device) == steps
        return theta | {"class_logit": logit, "lengths": lengths.to(logit.dtype)}

    def cause(self, theta: Theta) -> Distribution:
        return dist.Categorical(logits=theta["class_logit"])

    def effect(self, c: Tensor, theta: Theta) -> HiddenChain:
        dense = self.topology == "full"
        return HiddenChain(c, theta, dense=dense, by_position=self.position_dependent)

    def head(self, x: Tensor, theta: Theta) -> Distribution:
        each_class = self.effect(torch.arange(len(theta["initial"]), device=x.device), theta)
        states = theta["initial"].numel()
        log_effect = in_batches(lambda x: each_class.log_prob(x[:, None]), x, states)
        return dist.Categorical(logits=theta["class_logit"] + log_effect)

    def scales(self, sizes: Sizes) -> dict[str, tuple[str, ...]]:
        chain, emissions = (
            tuple(site for name, each in tables.items() for site in each.offsets(name))
            for tables in (self._chain_tables(_classes_and_steps(sizes)[0]), self._emissions(sizes))
        )
        scales: dict[str, tuple[str, ...]] = {f"{s}_spread": (s,) for s in chain + emissions}
        return scales | {"position_spread": emissions} if self.position_dependent else scales

    def start(self, x: Tensor, c: Tensor, sizes: Sizes, seed: int) -> Theta:
        """Gaussians start from k-means. Everything else starts with the classes alike."""
        classes, _ = _classes_and_steps(sizes)
        sites = {site: torch.zeros(()) for site, *_ in self.scales(sizes).values()}
        sites["class_logit"] = centred_log(c.bincount(minlength=classes))
        sites["initial_shared"] = torch.zeros(())
        sites["transition_shared"] = torch.eye(self.states)
        if sizes.symbols:
            return sites
        in_order = self.topology == "left_to_right"
        return sites | emission_start(x, c, self._emissions(sizes), self.covariance, in_order, seed)

    def check_inputs(self, x: Tensor, sizes: Sizes, theta: Theta | None = None) -> None:
        if self.position_dependent:
            check_lengths(x, _classes_and_steps(sizes)[1])

    def theta_from_probabilities(
        self,
        initial: ArrayLike,
        transition: ArrayLike,
        emission: ArrayLike | None = None,
        *,
        mean: ArrayLike | None = None,
        scale: ArrayLike | None = None,
        class_prior: ArrayLike | None = None,
        lengths: int | Sequence[int],
    ) -> Theta:
        """θ from ordinary probabilities, with classes on their first axis.

        Simulated sequences take one of the `lengths` at random. `class_prior` defaults to uniform.
        """
        given = {"initial": initial, "transition": transition, "emission": emission}
        given |= {"mean": mean, "scale": scale, "class_prior": class_prior}
        given = {name: value for name, value in given.items() if value is not None}
        return to_potentials(given, lengths, self.position_dependent, self.covariance == "full")

    def probabilities(self, theta: Theta, steps: int | None = None) -> Theta:
        """The arguments of `theta_from_probabilities`, from θ.

        Given `steps`, "transition" is (classes, steps − 1, from, to), and the potentials need not
        be normalised.
        """
        return to_probabilities(self.effect(torch.arange(len(theta["initial"])), theta), steps)

    def describe_fit(self, fitted: Fitted) -> FittedHMM:
        return FittedHMM(self.effect, fitted)

    def _chain_tables(self, classes: int) -> dict[str, ClassTable]:
        return {
            "initial": ClassTable((classes, self.states), shared=1.0, offset=0.5),
            "transition": ClassTable((classes, self.states, self.states), shared=2.0, offset=0.5),
        }

    def _emissions(self, sizes: Sizes) -> dict[str, ClassTable]:
        (classes, steps), states = _classes_and_steps(sizes), self.states
        each = (classes, steps, states) if self.position_dependent else (classes, states)
        if sizes.symbols:
            return {"emission": ClassTable((*each, sizes.symbols), 1.0, offset=0.3, shift=0.3)}
        widths, shears = free_entries(self.covariance, sizes.inputs)
        tables = {
            "mean": ClassTable((*each, sizes.inputs), 1.0, offset=0.3, shift=0.3),
            "log_width": ClassTable((*each, widths), 0.4, offset=0.2, shift=0.2),
        }
        if shears:
            unit = 1 / math.sqrt(sizes.inputs)
            tables["shear"] = ClassTable((*each, shears), unit, 0.2 * unit, 0.2 * unit)
        return tables

    def _restricted(self, initial: Tensor, transition: Tensor) -> Theta:
        if self.topology == "left_to_right":
            state = torch.arange(self.states, device=initial.device)
            rise = state - state[:, None]
            initial = torch.where(state == 0, initial, FORBIDDEN)
            transition = torch.where((rise == 0) | (rise == 1), transition, FORBIDDEN)
        return {"initial": initial, "transition": transition}


def _classes_and_steps(sizes: Sizes) -> tuple[int, int]:
    if sizes.classes is None or sizes.steps is None:
        raise ValueError(f"HMM needs Sizes(inputs, classes, steps=...), not {sizes}.")
    return sizes.classes, sizes.steps
