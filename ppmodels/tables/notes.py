"""Notes on a table that is read in pieces, which must come out as if it had been read whole."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, Self

import pandas as pd

from ppmodels.tables.cells import listed

MOST_EXAMPLES = 1000


class Tally(str):
    """A note that counts rows. Those of one `topic` add up.

    `wording` makes the text from the count and the first distinct examples.
    """

    topic: Hashable
    rows: int
    examples: list[Any]
    wording: Callable[[int, list[Any]], str]

    def __new__(
        cls,
        topic: Hashable,
        rows: int,
        examples: Iterable[Any],
        wording: Callable[[int, list[Any]], str],
    ) -> Self:
        first = list(dict.fromkeys(examples))[:MOST_EXAMPLES]
        note = super().__new__(cls, wording(rows, first))
        note.topic, note.rows, note.examples, note.wording = topic, rows, first, wording
        return note

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)


class Overall(str):
    """A note on what most rows are like. One piece of a sorted table cannot tell that."""


def tally_rows(topic: Hashable, index: pd.Index, wording: Callable[[str], str]) -> list[str]:
    """A note on these rows, if there are any. `wording` is given such words as "lines 3, 7"."""
    name = index.name

    def with_rows(count: int, first: list[Any]) -> str:
        return wording(f"{name}{'s' * (count > 1)} {listed(first, total=count)}")

    return [Tally(topic, len(index), index[:5].tolist(), with_rows)] if len(index) else []


def added_up(earlier: Sequence[str], piece: Iterable[str]) -> list[str]:
    """The notes so far, with those on one more piece. `Overall` ones are left out."""
    notes = {getattr(note, "topic", note): note for note in earlier}
    for note in piece:
        if isinstance(note, Tally) and isinstance(known := notes.get(note.topic), Tally):
            examples = known.examples + note.examples
            notes[note.topic] = Tally(note.topic, known.rows + note.rows, examples, known.wording)
        elif not isinstance(note, Overall):
            notes.setdefault(getattr(note, "topic", note), note)
    return list(notes.values())
