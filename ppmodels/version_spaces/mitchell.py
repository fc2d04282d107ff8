"""Candidate elimination over conjunctions of attribute values (Mitchell, 1982)."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ppmodels.frames import as_pandas
from ppmodels.inference.version_space.conjunctions import (
    ANY,
    Conjunctions,
    Inconsistent,
    Row,
    covers,
)
from ppmodels.tables.targets import encode_labels

Concept = dict[Any, Any] | None
_UNSEEN = -2


def candidate_elimination(
    X: Any, y: Any, *, values: Mapping[Any, Sequence[Any]] | None = None, classes: Any = None
) -> "Concepts":
    """Every conjunction that covers the rows with the greater label, and none of the others.

    Args:
        X: A table of attribute values, of any type.
        values: For each column named, all the values that it can take; by default those in X.
            They matter only while there is no positive row.
        classes: Both labels, if y has only one.

    Returns:
        `Concepts`, with the boundaries `specific` and `general`, and the `size` of the space.

    Example:
        concepts = pp.candidate_elimination([["sun", "warm"], ["rain", "cold"]], [True, False])
        concepts.size, concepts.predict([["sun", "warm"]])  # 3, and [True]
    """
    table = _table(X)
    labels, c = encode_labels(y, len(table), classes)
    if len(labels) != 2:
        raise ValueError(f"A concept has two labels, outside and inside it, not {labels.tolist()}.")
    domains = {name: table[name].unique().tolist() for name in table}
    for name, given in (values or {}).items():
        if name not in domains:
            raise ValueError(f"values names {name!r}, but the columns are {list(domains)}.")
        if missing := [value for value in domains[name] if value not in given]:
            raise ValueError(f"X has {missing[0]!r} in column {name!r}, which values leaves out.")
        domains[name] = list(dict.fromkeys(given))
    sizes = [len(domain) for domain in domains.values()]
    try:
        space = Conjunctions(_rows(table, domains), (c == 1).tolist(), sizes)
    except Inconsistent as error:
        raise ValueError(
            f"The examples are inconsistent: every conjunction that covers the positive rows also "
            f"covers row {error.row}, which is negative. Either a label is wrong, or the concept "
            f"is not a conjunction. (The positive label is the greater, {labels.tolist()[1]!r}.)"
        ) from None
    return Concepts(space, domains, labels)


class Concepts:
    """A concept is a dict of the values that it asks for: {} covers every row, and None no row.

    Attributes:
        specific, general: The boundaries S and G, as lists of concepts.
        size: The number of concepts between them, both included.
    """

    def __init__(
        self, space: Conjunctions, domains: dict[Any, list[Any]], classes: NDArray[Any]
    ) -> None:
        self._space, self._domains, self.classes_ = space, domains, classes
        general: list[Row | None] = [*space.general] or [None]
        self._boundary = list(dict.fromkeys([space.specific, *general]))
        self.specific = [self._named(space.specific)]
        self.general = [self._named(concept) for concept in general]
        self.size = space.size

    def __repr__(self) -> str:
        return f"<{self.size} concepts between S = {self.specific} and G = {self.general}>"

    def shares(self, X: Any, vote: str = "bayes") -> NDArray[np.float64]:
        """(rows, 2): each label's share of all concepts ("bayes"), or of S and G ("mitchell")."""
        if vote not in ("bayes", "mitchell"):
            raise ValueError(f"vote must be 'bayes' or 'mitchell', not {vote!r}.")
        rows = _rows(self._queries(X), self._domains)
        if vote == "bayes":
            voters, inside = self.size, {row: self._space.covering(row) for row in set(rows)}
        else:
            voters, concepts = len(self._boundary), list(filter(None, self._boundary))
            inside = {row: sum(covers(concept, row) for concept in concepts) for row in set(rows)}
        return np.array([[(voters - inside[row]) / voters, inside[row] / voters] for row in rows])

    def predict(self, X: Any, vote: str = "bayes") -> NDArray[Any]:
        """The majority's label for each row. A tie goes to the negative label."""
        return self.classes_[self.shares(X, vote).argmax(1)]

    def _queries(self, X: Any) -> pd.DataFrame:
        table, names = _table(X), list(self._domains)
        if table.shape[1] != len(names):
            raise ValueError(f"X has {table.shape[1]} columns, not {len(names)}.")
        if not hasattr(as_pandas(X), "columns") or names == list(range(len(names))):
            return table.set_axis(names, axis=1)
        if set(table) != set(names):
            raise ValueError(f"X has the columns {list(table)}, not {names}.")
        return table

    def _named(self, concept: Row | None) -> Concept:
        if concept is None:
            return None
        pairs = zip(self._domains.items(), concept, strict=True)
        return {name: domain[value] for (name, domain), value in pairs if value != ANY}


def _table(X: Any) -> pd.DataFrame:
    X = as_pandas(X)
    cells = np.asarray(X, dtype=object)
    if cells.ndim != 2 or not cells.size:
        raise ValueError(f"X must be a table with rows and columns, not of shape {cells.shape}.")
    table = pd.DataFrame(cells, columns=getattr(X, "columns", None), dtype=object)
    if table.columns.has_duplicates:
        raise ValueError("X has two columns of the same name.")
    if table.isna().any(axis=None):
        raise ValueError(
            "X has a missing value. Give it a name, such as 'unknown', or drop its row."
        )
    return table


def _rows(table: pd.DataFrame, domains: dict[Any, list[Any]]) -> list[Row]:
    columns = []
    for name, domain in domains.items():
        index = {value: k for k, value in enumerate(domain)}
        columns.append([index.get(value, _UNSEEN) for value in table[name]])
    return list(zip(*columns, strict=True))
