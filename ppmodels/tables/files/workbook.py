"""Read one sheet of an xlsx workbook, as a spreadsheet would show it."""

import warnings
from contextlib import closing
from typing import IO, Any
from xml.etree import ElementTree
from zipfile import ZipFile

import numpy as np
import openpyxl
import pandas as pd
from openpyxl.utils import range_boundaries

from ppmodels import limits
from ppmodels.tables.cells import as_text, listed
from ppmodels.tables.files.layout import RawCells, padded
from ppmodels.tables.files.rows import TOP_ROWS


def read_workbook(file: IO[bytes], name: str | None) -> RawCells:
    """The sheet of that name, or else the first visible one that holds a table."""
    archive = ZipFile(file)
    limits.check_unpacked(sum(part.file_size for part in archive.infolist()), limits.MAX_WORKBOOK)
    is_uncalculated = b'fullCalcOnLoad="1"' in archive.read("xl/workbook.xml")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of styles and extensions, which hold no data
        with closing(openpyxl.load_workbook(file, read_only=True, data_only=True)) as book:
            if name is not None and name not in (titles := [s.title for s in book.worksheets]):
                raise ValueError(f"There is no sheet {name!r}. There are: {listed(titles, 20)}.")
            visible = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
            # A cover sheet of a few remarks often comes first.
            found = []
            for sheet in visible if name is None else [book[name]]:
                if (values := _values(sheet, is_uncalculated)).size:
                    found.append((sheet, values))
                    if min(values.dropna(axis=1, how="all").shape) > 1:
                        found.reverse()
                        break
    if not found:
        raise ValueError("The file is empty." if name is None else f"Sheet {name!r} is empty.")
    sheet, values = found[0]
    others = [other.title for other in visible if other is not sheet and other.max_row != 1]
    notes = [f"Read the sheet {sheet.title!r}, and not {listed(others)} (see --sheet)."]
    text = values.apply(lambda column: as_text(column).fillna(""))
    widths = pd.Series(values.shape[1], values.index)
    return RawCells(text, widths, None, notes * bool(others and name is None), stored=values)


def _values(sheet: Any, is_uncalculated: bool) -> pd.DataFrame:
    """Numbers, text and None, indexed by row. The size is checked while the rows stream in."""
    sheet.reset_dimensions()  # what a sheet declares is often wrong
    rows: list[list[Any]] = []
    width = height = 0
    for cells in sheet.iter_rows():
        rows.append(row := [_value(cell) for cell in cells])
        while row and row[-1] is None:
            row.pop()
        if row:
            width, height = max(width, len(row)), len(rows)
            limits.check_file(height - TOP_ROWS, width - 1)
    values = padded(rows[:height], None)
    for left, top, right, bottom in _merged_ranges(sheet, is_uncalculated):
        area = values[top - 1 : bottom, left - 1 : right]
        # Text across several columns is a title or a group's heading, and no column's value.
        if area.size and (left == right or not isinstance(area[0, 0], str)):
            area[:] = area[0, 0]
    return pd.DataFrame(values, pd.Index(np.arange(height) + 1, name="row"), dtype=object)


def _value(cell: Any) -> Any:
    if cell.value is None or cell.data_type == "e":
        return None
    return cell.value if type(cell.value) in (int, float) else str(cell.value).strip() or None


def _merged_ranges(sheet: Any, is_uncalculated: bool) -> list[Any]:
    """Refuse formulas without values on the way. openpyxl's streaming reader tells of neither."""
    ranges, formulas = [], {}
    with sheet._get_source() as source:
        for _, element in ElementTree.iterparse(source):
            tag = element.tag.rpartition("}")[2]
            if tag == "mergeCell":
                ranges.append(range_boundaries(element.attrib["ref"]))
            elif tag == "c" and len(element) and element[0].tag.endswith("}f"):
                formulas[element.get("r")] = element.findtext("{*}v") or element.get("t") == "str"
            elif tag == "row":
                element.clear()
    # Some writers store 0 for every formula, and ask the spreadsheet to calculate them.
    are_placeholders = is_uncalculated and set(formulas.values()) == {"0"}
    if empty := [cell for cell, value in formulas.items() if not value or are_placeholders]:
        raise ValueError(
            f"The formulas in {listed(empty)} of sheet {sheet.title!r} have no stored values. Open "
            "the workbook in a spreadsheet and save it, so that they are calculated."
        )
    return ranges
