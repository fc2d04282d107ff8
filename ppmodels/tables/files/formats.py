"""Open a file by its name's ending. Some formats declare their columns; the rest hold cells."""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import pandas as pd
from pandas.io.common import get_handle, infer_compression

from ppmodels import limits
from ppmodels.tables.cells import MISSING, as_text, read_numbers
from ppmodels.tables.columns import MOST_CATEGORIES
from ppmodels.tables.files.delimited import split_text
from ppmodels.tables.files.layout import RawCells
from ppmodels.tables.files.reading import Reading
from ppmodels.tables.files.rows import TOP_ROWS
from ppmodels.tables.notation import FEW, read_amounts

_ARROW = {".parquet": "parquet", ".pq": "parquet", ".feather": "feather", ".arrow": "feather"}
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
    compression = infer_compression(path.name, "infer")
    ending = (path.with_suffix("") if compression else path).suffix.lower()
    if ending in _UNREAD:
        raise ValueError(f"{ending} files cannot be read. Save it as CSV, xlsx or Parquet.")
    try:
        with (
            path.open("rb") as packed,
            get_handle(packed, "rb", compression=compression, is_text=False) as unpacked,
        ):
            file = unpacked.handle
            if ending in (".xlsx", ".xlsm"):
                from ppmodels.tables.files.workbook import read_workbook  # slow to import

                return read_workbook(file, reading.sheet)
            if ending in _ARROW:
                return _declared(_read_arrow(file, _ARROW[ending], limited))
            if ending == ".dta":
                return _declared(pd.read_stata(file))
            text = _decoded(file, reading.encoding, limited)
        if ending == ".arff":
            return _declared(_read_arff(text))
    except (ValueError, MemoryError):
        raise
    except Exception as error:  # a damaged file fails in any of several libraries
        reason = getattr(error, "strerror", None) or error
        raise ValueError(f"It cannot be read as {ending or 'text'}: {reason}.") from error
    return split_text(text, limited, is_lone)


def _decoded(file: IO[bytes], encoding: str, limited: bool) -> str:
    not_text = (
        f"It is not {encoding} text. Name its encoding, as in --encoding cp1252 or --encoding "
        "utf-16, or give it its format's ending, such as .xlsx."
    )
    pieces, size, lines = [], 0, 0
    try:
        with io.TextIOWrapper(file, encoding) as stream:
            while piece := stream.read(2**22):
                if "\0" in piece:
                    raise ValueError(not_text)
                size, lines = size + len(piece), lines + piece.count("\n")
                pieces.append(piece)
                if limited:
                    limits.check_file(lines - TOP_ROWS, 1)
                    limits.check_unpacked(size, limits.MAX_TEXT)
    except LookupError:
        raise ValueError(f"--encoding {encoding} is unknown. Try cp1252 or utf-16.") from None
    except UnicodeError as error:
        raise ValueError(not_text) from error
    return "".join(pieces).replace("\ufeff", "").replace("\u200b", "").removesuffix("\x1a")


def _read_arrow(file: IO[bytes], kind: str, limited: bool) -> pd.DataFrame:
    from pyarrow import dataset  # slow to import

    form = dataset.ParquetFileFormat() if kind == "parquet" else dataset.IpcFileFormat()
    source = form.make_fragment(file)
    if limited:
        limits.check_file(source.count_rows(), len(source.physical_schema) - 1)
    table = source.to_table().to_pandas()
    for column in (source.physical_schema.pandas_metadata or {}).get("columns", ()):
        # Parquet itself keeps only categories of text.
        if column.get("pandas_type") == "categorical" and column.get("name") in table:
            table[column["name"]] = table[column["name"]].astype("category")
    named = [name for name in table.index.names if name is not None and name not in table]
    return table.reset_index(named) if named else table


def _read_arff(text: str) -> pd.DataFrame:
    from sklearn.externals import _arff  # SciPy's reader takes no strings and no accents

    content = _arff.loads(text)
    kinds = {
        name: "category" if isinstance(kind, list) else object if kind == "STRING" else float
        for name, kind in content["attributes"]
    }
    return pd.DataFrame(content["data"], columns=list(kinds), dtype=object).astype(kinds)


def _declared(table: pd.DataFrame) -> pd.DataFrame:
    """The columns with their own types. Declared text such as "01" or "NA" stays text."""
    if table.empty:
        raise ValueError("The file is empty.")
    table = table.set_axis(pd.RangeIndex(1, len(table) + 1, name="row")).rename(columns=str)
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
            if text.nunique() <= MOST_CATEGORIES and _holds_codes(text):
                table[name] = text.astype("category")
    return table


def _holds_codes(text: pd.Series) -> bool:
    """Whether it would otherwise be read as numbers, or lose a name such as "NA"."""
    has_numbers = read_amounts(text).values.notna().any()
    return not read_numbers(text)[1].any() or (text.isin(MISSING).any() and not has_numbers)
