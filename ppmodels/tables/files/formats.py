"""Open a file by its name's ending. Some formats declare their columns; the rest hold cells."""

import io
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO, Any

import pandas as pd
from pandas.io.common import get_handle, infer_compression

from ppmodels import limits
from ppmodels.tables.cells import MISSING, as_text, read_numbers
from ppmodels.tables.columns import MOST_CATEGORIES
from ppmodels.tables.files.arrow import arrow_pieces, read_arrow
from ppmodels.tables.files.delimited import split_in_pieces, split_text
from ppmodels.tables.files.layout import RawCells
from ppmodels.tables.files.pieces import Pieces, frames_in_pieces
from ppmodels.tables.files.reading import Reading
from ppmodels.tables.files.rows import TOP_ROWS
from ppmodels.tables.notation import FEW, read_amounts

_ARROW = {".parquet": "parquet", ".pq": "parquet", ".feather": "feather", ".arrow": "feather"}
_WORKBOOKS = (".xlsx", ".xlsm")
_UNREAD = (".xls", ".xlsb", ".ods", ".numbers", ".sav", ".sas7bdat", ".rds", ".pkl", ".npy")


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Say which file an error is about."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error


def open_table(
    path: Path, reading: Reading, *, limited: bool, is_lone: Callable[[str], bool] = lambda _: False
) -> RawCells | pd.DataFrame:
    """If `limited`, a table that is too large to fit is refused before its cells are parsed."""
    ending = _ending(path)
    with _unpacked(path) as file:
        if ending in _WORKBOOKS:
            from ppmodels.tables.files.workbook import read_workbook  # slow to import

            return read_workbook(file, reading.sheet)
        if ending in _ARROW:
            return _declared(read_arrow(file, _ARROW[ending], limited), is_training=limited)
        if ending == ".dta":
            return _declared(pd.read_stata(file), is_training=limited)
        text = "".join(_decoded(file, reading.encoding, limited)).removesuffix("\x1a")
    if ending == ".arff":
        with _explaining(ending):
            return _declared(_read_arff(text), is_training=limited)
    return split_text(text, limited, is_lone)


def open_in_pieces(path: Path, reading: Reading, is_lone: Callable[[str], bool]) -> Pieces[Any]:
    """A file to predict, which is opened again for each pass. Some formats come in one piece."""
    ending = _ending(path)
    if ending in (*_WORKBOOKS, ".dta", ".arff"):
        return Pieces.whole(open_table(path, reading, limited=False))

    def frames() -> Iterator[pd.DataFrame]:
        with _unpacked(path) as file:
            for first_row, table in arrow_pieces(file, _ARROW[ending]):
                yield _declared(table, first_row, is_training=False)

    def lines() -> Iterator[str]:
        rest = ""
        with _unpacked(path) as file:
            for text in _decoded(file, reading.encoding, limited=False):
                *whole, rest = (rest + text).split("\n")
                yield from whole
        yield from filter(None, [rest.removesuffix("\x1a")])

    return frames_in_pieces(frames) if ending in _ARROW else split_in_pieces(lines, is_lone)


@contextmanager
def rereadable(path: Path) -> Iterator[Path]:
    """The file itself or, since a pipe can be read only once, a temporary copy of it."""
    if path.is_file():
        yield path
        return
    with TemporaryDirectory() as folder:
        copy = Path(folder, path.name)
        with _explaining(_ending(path)), path.open("rb") as source, copy.open("wb") as file:
            shutil.copyfileobj(source, file)
        yield copy


def _ending(path: Path) -> str:
    is_compressed = infer_compression(path.name, "infer")
    ending = (path.with_suffix("") if is_compressed else path).suffix.lower()
    if ending in _UNREAD:
        raise ValueError(f"{ending} files cannot be read. Save it as CSV, xlsx or Parquet.")
    return ending


@contextmanager
def _unpacked(path: Path) -> Iterator[IO[bytes]]:
    compression = infer_compression(path.name, "infer")
    with (
        _explaining(_ending(path)),
        path.open("rb") as packed,
        get_handle(packed, "rb", compression=compression, is_text=False) as unpacked,
    ):
        yield unpacked.handle


@contextmanager
def _explaining(ending: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, MemoryError):
        raise
    except Exception as error:  # a damaged file fails in any of several libraries
        reason = getattr(error, "strerror", None) or error
        raise ValueError(f"It cannot be read as {ending or 'text'}: {reason}.") from error


def _decoded(file: IO[bytes], encoding: str, limited: bool) -> Iterator[str]:
    not_text = (
        f"It is not {encoding} text. Name its encoding, as in --encoding cp1252 or --encoding "
        "utf-16, or give it its format's ending, such as .xlsx."
    )
    size, lines = 0, 0
    try:
        with io.TextIOWrapper(file, encoding) as stream:
            while piece := stream.read(2**20):
                if "\0" in piece:
                    raise ValueError(not_text)
                size, lines = size + len(piece), lines + piece.count("\n")
                if limited:
                    limits.check_file(lines - TOP_ROWS, 1)
                    limits.check_unpacked(size, limits.MAX_TEXT)
                yield piece.replace("\ufeff", "").replace("\u200b", "")
    except LookupError:
        raise ValueError(f"--encoding {encoding} is unknown. Try cp1252 or utf-16.") from None
    except UnicodeError as error:
        raise ValueError(not_text) from error


def _read_arff(text: str) -> pd.DataFrame:
    from sklearn.externals import _arff  # SciPy's reader takes no strings and no accents

    content = _arff.loads(text)
    kinds = {
        name: "category" if isinstance(kind, list) else object if kind == "STRING" else float
        for name, kind in content["attributes"]
    }
    return pd.DataFrame(content["data"], columns=list(kinds), dtype=object).astype(kinds)


def _declared(table: pd.DataFrame, first_row: int = 1, *, is_training: bool) -> pd.DataFrame:
    """The columns with their own types. Declared text such as "01" or "NA" stays text.

    Only training decides which text is categories. A later file is read as that one was.
    """
    if table.empty:
        raise ValueError("The file is empty.")
    rows = pd.RangeIndex(first_row, first_row + len(table), name="row")
    table = table.set_axis(rows).rename(columns=str)
    for name, column in table.items():
        if column.dtype == "category":
            # Stata may label just a code or two, such as 999, in a column of measurements.
            is_bare = [not isinstance(level, str) for level in column.cat.categories]
            if FEW < sum(is_bare) < len(is_bare):
                table[name] = as_text(column)
            continue
        if column.dtype.kind != "O":
            continue
        if pd.api.types.infer_dtype(column) in ("mixed", "bytes"):
            table[name] = column = column.map(str, na_action="ignore")  # lists, for instance
        if pd.api.types.infer_dtype(column) == "string":
            table[name] = text = as_text(column).replace("", None)
            if is_training and text.nunique() <= MOST_CATEGORIES and _holds_codes(text):
                table[name] = text.astype("category")
    return table


def _holds_codes(text: pd.Series) -> bool:
    """Whether it would otherwise be read as numbers, or lose a name such as "NA"."""
    has_numbers = read_amounts(text).values.notna().any()
    return not read_numbers(text)[1].any() or (text.isin(MISSING).any() and not has_numbers)
