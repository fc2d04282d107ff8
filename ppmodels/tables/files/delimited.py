"""Cut text into cells, at whichever separator it uses."""

import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import pandas as pd

from ppmodels import limits
from ppmodels.tables.files.layout import RawCells, padded
from ppmodels.tables.files.rows import TOP_ROWS, is_word
from ppmodels.tables.notation import looks_numeric

_SEPARATORS = "\t;|,"  # in a tie the first wins, since a comma may be a decimal mark
_SAMPLED_LINES = 200
_SAMPLED_CELLS = 5000


def split_text(text: str, limited: bool, is_lone: Callable[[str], bool]) -> RawCells:
    """`is_lone` tells from the first line that the file is one column, with no separator."""
    top = text.split("\n", _SAMPLED_LINES)[:_SAMPLED_LINES]
    sample = [line for line in top if line.strip()]
    if not sample:
        raise ValueError("The file is empty.")
    with _cells_of_any_length():
        separator, quote, width = ("\0", '"', 1) if is_lone(sample[0]) else _dialect(sample)
        if limited and separator != " " and text.count(separator) > limits.MAX_HELD_VALUES:
            limits.check_file(text.count("\n"), width)
        # The added blank line comes back as a record of its own, unless a quote is open.
        reader = _records(text.removesuffix("\n") + "\n\n", separator, quote)
        records, ends = [], [0]
        for record in reader:
            records.append([cell.strip() for cell in record])
            ends.append(reader.line_num)
    if separator == " " and top[0][: len(sample[-1].split()[0]) + 1].isspace():
        records[0].insert(0, "")  # aligned text, with no name above its index
    lines = pd.Index(np.add(ends[:-1], 1), name="line")
    if records[-1]:
        raise ValueError(f"A quote is left open, perhaps on line {lines[-1]}.")
    notes = [
        f"A quoted cell runs from line {lines[row]} to line {ends[row + 1]}."
        for row in np.flatnonzero(ends[1:] > lines)[:1]
    ]
    widths = pd.Series(list(map(len, records)), lines)
    if limited:
        limits.check_file(int((widths > 0).sum()) - TOP_ROWS, int(widths.max()) - 1)
    cells = pd.DataFrame(padded(records, ""), lines, dtype=object)
    if separator != ",":  # a spreadsheet that took the file for CSV pads its lines with commas
        last = cells.columns[-1]
        cells[last] = cells[last].where(cells[last].str.strip(",").str.len() > 0, "")
    written = (widths > 1) | (cells[0] != "")
    if width == 1:  # a spreadsheet writes a lone column's empty cell as a blank line
        written, widths = (widths > 0)[::-1].cummax()[::-1], widths.clip(lower=1)
    return RawCells(cells[written], widths[written], separator, notes)


def _records(text: str, separator: str, quote: str) -> "csv.Reader":  # type: ignore[name-defined]
    if separator == " ":
        text = "\n".join(" ".join(line.split()) for line in text.split("\n"))
    return csv.reader(
        io.StringIO(text), delimiter=separator, quotechar=quote, skipinitialspace=True
    )


@contextmanager
def _cells_of_any_length() -> Iterator[None]:
    usual = csv.field_size_limit(2**31 - 1)
    try:
        yield
    finally:
        csv.field_size_limit(usual)


def _dialect(sample: list[str]) -> tuple[str, str, int]:
    """The separator and quote that cut the most lines into equally many cells, and how many."""

    def merit(separator: str, quote: str) -> tuple[float, float, int]:
        rows = list(_records("\n".join(sample), separator, quote))
        widths = Counter(len(row) for row in rows if len(row) > 1)
        if widths.total() < len(rows) / 3:
            return 0, 0, 1
        count, width = max((count, width) for width, count in widths.items())
        cells = [cell for row in rows if len(row) == width for cell in row][:_SAMPLED_CELLS]
        return count / len(rows), float(np.mean([looks_numeric(c.strip()) for c in cells])), width

    # Spaces separate cells only if nothing else does. A comma within a number is no separator.
    bare = (re.sub(r'"[^"]*"|(?<!\S)[-+]?\d*,\d+(?!\S)', "", line) for line in sample)
    is_spaced = sum(bool(re.search("[,;|]", line)) for line in bare) < len(sample) / 2
    # Apostrophes are text, as in RFC 4180, unless they enclose every word of the rows.
    rows = "\n".join(sample[len(sample) // 2 :])
    outside = re.split(r"[,;|\s]+", re.sub(r"(?<![^,;|\s])'[^'\n]*'(?![^,;|\s])", "", rows))
    quotes = "'\"" if "'" in rows and not any(map(is_word, outside)) else '"'
    merits = {(s, q): merit(s, q) for s in _SEPARATORS + " " * is_spaced for q in quotes}
    best = max(merits, key=lambda dialect: merits[dialect][:2])
    return (*best, merits[best][2]) if merits[best][0] else (",", quotes[0], 1)
