"""Write CSV whose text a spreadsheet will not run as a formula."""

import re
import sys
from pathlib import Path

import pandas as pd

from ppmodels.inference.files.writing import write_atomically
from ppmodels.tables.cells import map_distinct

_NUMBER = re.compile(r"[-+](\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)
# A spreadsheet that expects another separator starts a cell after that one too.
_FORMULA = re.compile(r"(^|[;\t\r\n])(?=[\s\"]*[-=+@－＝＋＠])|^(?=[\t\r])")


def write_csv(table: pd.DataFrame, path: Path | None) -> None:
    """As UTF-8, whatever the locale; to standard output if there is no path."""
    safe = pd.DataFrame(
        {
            _as_text(name): column
            if pd.api.types.is_numeric_dtype(column)
            else map_distinct(column, lambda cells: [_as_text(str(cell)) for cell in cells])
            for name, column in table.items()
        }
    )
    content = safe.to_csv(index=False).encode()
    if path is None:
        sys.stdout.buffer.write(content)
    else:
        write_atomically(path, content)


def _as_text(cell: str) -> str:
    """With an apostrophe before anything that would start a formula. "-1" is only a number."""
    return cell if _NUMBER.fullmatch(cell) else _FORMULA.sub(r"\1'", cell)
