"""A file too long to hold. An outline of it settles how every one of its pieces is read."""

import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import pandas as pd

CELLS_AT_ONCE = 2**18
FEWEST_ROWS = 200  # in a piece, and at each end of an outline
_SAMPLED_ROWS = 4000
_MOST_SPELLINGS = 200
_NINES = str.maketrans("012345678", "9" * 9)

Cells = TypeVar("Cells")


class Pieces(NamedTuple, Generic[Cells]):
    """The outline has the first and the last rows, an even sample, and any row of a new shape.

    That of a short file is the whole of it, which is then also its only piece.
    """

    outline: Cells
    read: Callable[[], Iterable[Cells]]  # from the start, each time that it is called
    unbroken: int | None = None  # the line or row up to which the outline leaves nothing out

    @classmethod
    def whole(cls, cells: Cells) -> "Pieces[Cells]":
        return cls(cells, lambda: [cells])


class Record(NamedTuple):
    line: int
    last_line: int  # a quoted cell may run over several
    cells: list[str]


def sampled_rows(width: int) -> int:
    """About the most rows in an even sample."""
    return max(min(_SAMPLED_ROWS, CELLS_AT_ONCE // max(width, 1)), FEWEST_ROWS)


def outline_of(records: Iterator[Record], width: int) -> tuple[list[Record], int]:
    """The records of the outline, and the line up to which they are unbroken."""
    top = [record for _, record in zip(range(FEWEST_ROWS), records, strict=False)]
    last: deque[Record] = deque(maxlen=FEWEST_ROWS)
    sample, novel, widths = list[Record](), list[Record](), set[int]()
    stride, filled, most, final = 1, 0, sampled_rows(width), top[0]
    for count, record in enumerate(records):
        cells = record.cells
        if len(cells) not in widths or any(map(str.strip, cells[filled:])):
            novel.append(record)
            widths.add(len(cells))
            filled = max([filled, *(n + 1 for n, cell in enumerate(cells) if cell.strip())])
        final = record if cells else final
        if any(map(str.strip, cells)):
            last.append(record)
        if count % stride == 0:
            sample.append(record)
            if len(sample) > most:
                sample, stride = sample[::2], 2 * stride
    by_line = {record.line: record for record in (*top, *sample, *novel, *last, final)}
    return [by_line[line] for line in sorted(by_line)], top[-1].line


def frames_in_pieces(read: Callable[[], Iterator[pd.DataFrame]]) -> Pieces[pd.DataFrame]:
    """For a format that declares its columns. The frames are indexed by their rows, from 1."""
    frames = read()
    first, second = next(frames), next(frames, None)
    if second is None:
        return Pieces.whole(first)
    top = sample = last = first[:FEWEST_ROWS]
    stride = 1
    for frame in chain([first[FEWEST_ROWS:], second], frames):
        last = pd.concat([last, frame[-FEWEST_ROWS:]])[-FEWEST_ROWS:]
        sample = pd.concat([sample, frame[frame.index % stride == 0]])
        while len(sample) > sampled_rows(frame.shape[1]):
            stride *= 2
            sample = sample[sample.index % stride == 0]
    outline = pd.concat([top, sample, last])
    return Pieces(outline[~outline.index.duplicated()].sort_index(), read, len(top))


class Spellings:
    """A column's first few cells of each way to write a number, such as "9,9" and "$9.999,99".

    How "1,234" is read depends on the rest of its column. Beside these, a piece of the column is
    read as the whole would be.
    """

    def __init__(self, each: int) -> None:
        self._each = each
        self._lines: dict[str, dict[Any, int]] = {}  # by spelling, and then by cell

    def learn(self, column: pd.Series) -> None:
        column = column.dropna()
        cells = column.to_numpy(dtype=object)
        # 0.123 cannot be thousands, so it is not spelt as 1.234 is.
        text = "\0".join(map(str, cells)).replace("0.", "o.").replace("0,", "o,")
        forms = np.array(text.translate(_NINES).split("\0")[: len(cells)], dtype=object)
        codes, distinct = pd.factorize(forms)
        for code, form in enumerate(distinct):
            spelling = re.sub("9{4,}", "9999", form)
            if spelling not in self._lines and len(self._lines) >= _MOST_SPELLINGS:
                continue
            known = self._lines.setdefault(spelling, {})
            for place in np.flatnonzero(codes == code) if len(known) < self._each else ():
                known.setdefault(cells[place], column.index[place])
                if len(known) == self._each:
                    break

    def cells(self) -> pd.Series:
        """Indexed by their lines."""
        found = {line: cell for known in self._lines.values() for cell, line in known.items()}
        return pd.Series(list(found.values()), pd.Index(list(found), dtype=int), dtype=object)
