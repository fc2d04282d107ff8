"""Write CSV whose text a spreadsheet will not run as a formula."""

import re
import shutil
import sys
from collections.abc import Iterable
from contextlib import nullcontext
from pathlib import Path
from tempfile import SpooledTemporaryFile

import pandas as pd

from ppmodels.inference.files.writing import writing_atomically
from ppmodels.tables.cells import map_distinct

_BYTES_HELD = 2**22
_NUMBER = re.compile(r"[-+](\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)
# A spreadsheet that expects another separator starts a cell after that one too.
_FORMULA = re.compile(r"(^|[;\t\r\n])(?=[\s\"]*[-=+@－＝＋＠])|^(?=[\t\r])")


def write_csv(pieces: Iterable[pd.DataFrame], path: Path | None) -> None:
    """One table, as UTF-8 whatever the locale; to standard output if there is no path.

    If a piece fails to come, nothing is written to either.
    """
    with SpooledTemporaryFile(_BYTES_HELD) as whole:  # it has no name, so a kill leaves nothing
        for place, table in enumerate(pieces):
            whole.write(_safe(table).to_csv(index=False, header=place == 0).encode())
        whole.seek(0)
        with nullcontext(sys.stdout.buffer) if path is None else writing_atomically(path) as file:
            shutil.copyfileobj(whole, file)


def _safe(table: pd.DataFrame) -> pd.DataFrame:
    return pd.DataFrame(
        {
            _as_text(name): column
            if pd.api.types.is_numeric_dtype(column)
            else map_distinct(column, lambda cells: [_as_text(str(cell)) for cell in cells])
            for name, column in table.items()
        }
    )


def _as_text(cell: str) -> str:
    """With an apostrophe before anything that would start a formula. "-1" is only a number."""
    return cell if _NUMBER.fullmatch(cell) else _FORMULA.sub(r"\1'", cell)
