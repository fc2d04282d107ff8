"""What settles how a file is read: the user's flags, and what the training file was like."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True)
class Reading:
    """The user's flags."""

    target: str | None = None
    task: str | None = None
    drop: Sequence[str] = ()
    categorical: Sequence[str] = ()
    missing: Sequence[str] = ()
    header: bool | None = None
    decimal: str | None = None
    encoding: str = "utf-8"
    sheet: str | None = None
    symbols: bool | None = None
    groups: str | bool | None = None  # None looks for a subject's identifier, and False does not
    time: str | None = None
    weights: str | None = None


class Form(NamedTuple):
    """What a later file must be told of the training file. It is saved with a model."""

    columns: list[str]  # all of them, in order
    named: bool
    target: str | None
    decimal: str | None = None
    missing: Sequence[str] = ()
    per_cents: Sequence[str] = ()  # the columns that were written with %
    units: Sequence[str] = ()  # the cells of the row of units
    counted: bool = False  # whether the first column counted the rows
    suffixes: Mapping[str, str] = {}  # the other columns that were written with a unit

    def unit(self, name: str) -> str:
        return "%" if name in self.per_cents else self.suffixes.get(name, "")
