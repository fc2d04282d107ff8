"""Label n queries at once, as is best for a stated goal (Eisenstein and Kanter, 1993)."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from ppmodels.frames import as_pandas
from ppmodels.inference.errors import ConvergenceWarning, warn
from ppmodels.inference.options import check_choice, check_count
from ppmodels.version_spaces.decisions_hard import Cells
from ppmodels.version_spaces.decisions_soft import Beliefs

RULES = ("marginal", "sequential", "joint", "at_least")


@dataclass(frozen=True, eq=False)
class Choice:
    """A labelling, and how it fares if the truth is a member drawn from the committee.

    Attributes:
        labels: One for each query.
        probability: Of m or more right for the rule "at_least", and of all right otherwise.
        exact: Whether the labels are known to be the rule's answer. False after a local search;
            the probabilities are those of the labels either way.
        all_right, expected_right: The chance that all are right, and the mean number right.
        distribution: The chance that exactly 0, 1, …, n are right.
    """

    labels: NDArray[Any]
    probability: float
    exact: bool
    all_right: float
    expected_right: float
    distribution: NDArray[np.float64] = field(repr=False)

    def at_least(self, m: int) -> float:
        """The chance that m or more of the labels are right."""
        _check_m(m, len(self.labels))
        return min(float(self.distribution[m:].sum()), 1.0)


def decide(
    votes: Any,
    rule: str = "marginal",
    m: int | None = None,
    weights: ArrayLike | None = None,
    *,
    X: Any = None,
    progress: bool = True,
) -> Choice:
    """Choose a label for each query. Ties go to the smallest labelling, in dictionary order.

    Args:
        votes: (members, queries) labels; or (members, queries, classes) probabilities, whose
            classes are then called 0, 1, …; or a fitted committee, with the queries as `X`.
        rule: "marginal" maximises the expected number right, "joint" the chance that all are
            right, and "at_least" the chance that `m` or more are. "sequential" takes the majority
            on each query among the members that agree with the labels so far.
        weights: The mass of each member, on any scale. None means equal.

    Returns:
        A `Choice`, with the `labels`, their `probability` under the rule, and whether they are
        known to be its `exact` answer.

    Example:
        choice = pp.decide([[0, 0], [0, 1], [1, 1]], "joint", weights=[3, 3, 4])
        choice.labels, choice.probability  # [1, 1], and 0.4
    """
    check_choice("rule", rule, RULES)
    committee, classes = _committee(votes, weights, X)
    queries = committee.queries
    if m is not None:
        _check_m(m, queries)
    elif rule == "at_least":
        raise ValueError("The rule 'at_least' needs m, the number of labels that must be right.")
    needed = m if rule == "at_least" and m is not None else queries

    if rule == "marginal":
        labels, exact = committee.marginal(), True
    elif rule == "sequential":
        labels, exact = committee.sequential(), True
    else:
        labels, exact = committee.best(queries - needed, progress)
    if rule != "marginal" and committee.is_too_small(labels, queries - needed):
        warn(
            f"The committee is too small for a joint answer to {queries} queries: nearly every "
            "member labels them in its own way, so the answer rests on a few members and its "
            "probability is overstated. Use more members, fewer queries, or rule='marginal'.",
            ConvergenceWarning,
        )
    distribution = committee.number_right(labels)
    return Choice(
        labels=classes[labels],
        probability=min(float(distribution[needed:].sum()), 1.0),
        exact=exact,
        all_right=min(float(distribution[-1]), 1.0),
        expected_right=float(distribution @ np.arange(queries + 1)),
        distribution=distribution,
    )


def _check_m(m: int, queries: int) -> None:
    check_count("m", m, 0)
    if m > queries:
        raise ValueError(f"m is {m}, but there are only {queries} queries.")


def _committee(votes: Any, weights: Any, X: Any) -> tuple[Cells | Beliefs, NDArray[Any]]:
    """The members that have mass, and the label that each class index stands for."""
    classes, votes = None, as_pandas(votes)
    if hasattr(votes, "votes") and not isinstance(votes, pd.DataFrame):
        if X is None:
            raise ValueError("A fitted committee needs its queries: pass them as X=.")
        if not hasattr(votes, "classes_"):
            raise ValueError(f"decide needs a fitted classifier, not this {type(votes).__name__}.")
        votes, classes = votes.votes(X, soft=True), votes.classes_
    elif X is not None:
        raise ValueError("X is for a fitted committee; an array of votes has its queries already.")
    table = np.asarray(votes)
    if table.ndim not in (2, 3) or not table.size:
        raise ValueError(
            "votes must be (members, queries) labels or (members, queries, classes) "
            f"probabilities, with at least one of each, not of shape {table.shape}."
        )
    mass = _masses(weights, len(table))
    kept = mass > 0
    if table.ndim == 2:
        classes, indices = _class_indices(votes, table)
        return Cells(indices[kept], mass[kept], len(classes)), classes
    table = _probabilities(table)[kept]
    classes = np.arange(table.shape[2]) if classes is None else classes
    if np.all((table == 0) | (table == 1)):
        return Cells(table.argmax(2), mass[kept], len(classes)), classes
    return Beliefs(table, mass[kept]), classes


def _class_indices(votes: Any, table: NDArray[Any]) -> tuple[NDArray[Any], NDArray[np.intp]]:
    # NumPy turns a NaN among strings into the label "nan".
    if pd.isna(np.asarray(votes, dtype=object) if table.dtype.kind == "U" else table).any():
        raise ValueError("votes contains NaN or a missing value.")
    if table.dtype.kind == "f" and not np.all(np.isfinite(table) & (table == np.round(table))):
        raise ValueError(
            "votes of shape (members, queries) must be labels, but these are not whole numbers. "
            "Probabilities need the shape (members, queries, classes): np.stack([1 - p, p], -1)."
        )
    try:
        classes = np.unique(table)
    except TypeError:
        raise ValueError("votes mixes labels that cannot be sorted, such as 1 and 'a'.") from None
    return classes, np.searchsorted(classes, table)


def _probabilities(table: NDArray[Any]) -> NDArray[np.float64]:
    if table.dtype.kind not in "fiub":
        raise ValueError(f"Probabilities must be numbers, not {table.dtype}.")
    table = table.astype(np.float64)
    totals = table.sum(2, keepdims=True)
    if not (np.all(table >= 0) and np.all(np.abs(totals - 1) < 1e-4)):
        raise ValueError(
            "votes of shape (members, queries, classes) must be probabilities: none negative or "
            "NaN, and summing to 1 over the classes."
        )
    return table / totals


def _masses(weights: Any, members: int) -> NDArray[np.float64]:
    mass = np.ones(members) if weights is None else np.asarray(weights, dtype=np.float64)
    if mass.shape != (members,):
        raise ValueError(f"weights must have shape ({members},), one a member, not {mass.shape}.")
    if not (np.isfinite(mass).all() and mass.min() >= 0 and mass.max() > 0):
        raise ValueError("weights must be finite, not negative, and not all zero.")
    mass = mass / mass.max()
    return mass / mass.sum()
