"""A file that is read in pieces gives the rows, notes and errors that it gives when read whole."""

import gzip
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from ppmodels.tables.columns import Column
from ppmodels.tables.files import pieces
from ppmodels.tables.files.later import TableToPredict, read_later
from ppmodels.tables.files.reading import Form, Reading

pytestmark = pytest.mark.usefixtures("empty_folder")

ROWS = 330
U = Column("u", "number", extremes=(0.0, 2000.0))
V = Column("v", "number", extremes=(0.0, 9.0))
CODE = Column("code", "category", categories=("01", "1", "x"))
FORM = Form(["u", "v", "code", "y"], True, "y")


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(pieces, "CELLS_AT_ONCE", 30)
    monkeypatch.setattr(pieces, "FEWEST_ROWS", 70)


def text(changes=(), row="{n}.5,{v},01", top="u,v,code\n", end=""):
    lines = [row.format(n=n, v=n % 9, next=n + 1) for n in range(ROWS)]
    for place, line in dict(changes).items():
        lines[place] = line
    return top + "\n".join(lines) + "\n" + end


def both_ways(path, features=(U, V, CODE), form=FORM, **flags):
    def whole():
        later = read_later(path, Reading(**flags), form, features, False)
        return later.X, later.notes, later.doubts

    def in_pieces():
        table = TableToPredict(path, Reading(**flags), form, features)
        parts = list(table)
        assert len(parts) > 2 and table.rows == sum(map(len, parts))
        return pd.concat(parts), table.notes, table.doubts

    def outcome(read):
        try:
            X, notes, doubts = read()
        except ValueError as error:
            return str(error).removeprefix(f"{path}: ")
        return X.astype(object).where(X.notna(), None).to_dict(), sorted(notes), sorted(doubts)

    found = outcome(in_pieces)
    assert found == outcome(whole)
    return found


def write(content, name="data.csv"):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return Path(name)


SEMICOLONS = {"top": "u;v;code\n"}
READABLE = {
    "remarks": text(
        {90: "# a comment", 161: "u,v,code", 233: "# another", 250: ",,", 251: ""},
        top="Monthly report\n\nu,v,code\n",
        end="Total,1,\n\nMeasured at noon by the usual means\n",
    ),
    "short and far rows": text(
        dict.fromkeys(range(5, 330, 37), "3.5") | {9: "1,99,x", 301: "1,98,x"}
    ),
    "a quoted line break": text({69: '1,2,"x\ny"', 70: '1,2,"x\ny"', 201: '1,2,"x\ny"'}),
    "late proof of thousands": text({3: '"1,234",1,x', 203: '"1,234.5",1,x'}, row="{n},{v},01"),
    "a late decimal comma": text({3: "1,234;1;x", 203: "2,5;1;x"}, "{n};{v};01", **SEMICOLONS),
    "late hundreds": text({3: "1 500,1,x", 203: "700,1,x"}, row="{v},{v},01"),
    "row names from R": text(row="{next},{n}.5,{v},01"),
    "no header, and an index": text(row="{n},{n}.5,{v},01", top=""),
    "spaces": text(row="{n}.5  {v}  01", top="u  v  code\n").replace("\n", "\r\n") + "\x1a",
}
REFUSED = {
    "line 205: 'oops' is not a number": text({203: "oops,1,x", 260: "worse,1,x"}),
    "Line 205 has too many cells": text({203: "1,2,x,4"}),
    "line 205: '2,5'": text({203: "2,5;1;x"}, "{n}.25;{v};01", **SEMICOLONS),
    "line 205: '1,234' can be read in two ways": text({203: '"1,234",1,x'}),
    "line 5: '$3'": text({3: "$3,1,x", 203: "€4,1,x"}),
    "left open, perhaps on line 205": text({203: '1,2,"x'}),
    "not utf-8 text": text().encode() + b"1,2,\xe9\n",
}


@pytest.mark.parametrize("name", READABLE)
def test_text_reads_the_same(name):
    X, _, _ = both_ways(write(READABLE[name]))
    assert len(X["u"]) > ROWS - 5 and "01" in X["code"].values()


@pytest.mark.parametrize("message", REFUSED)
def test_a_late_fault_is_named(message):
    assert message in both_ways(write(REFUSED[message]))


def test_codes_for_missing_values_and_compression():
    content = gzip.compress(text({7: "-999,1,x", 250: "-999.0,none given,1"}).encode())
    X, _, _ = both_ways(write(content, "data.csv.gz"), missing=["-999", "none given"])
    assert X["u"][9] is X["u"][252] is X["v"][252] is None
    assert "cannot be read" in both_ways(write(content[:-20], "data.csv.gz"))


def test_blank_lines_of_a_lone_column_are_rows_until_the_last_cell():
    content = text(dict.fromkeys(range(100, 260), ""), row="{n}", top="u\n", end="\n" * 150)
    X, _, _ = both_ways(write(content), [U], Form(["u", "y"], True, "y"))
    assert len(X["u"]) == ROWS


@pytest.mark.parametrize("ending", ["parquet", "feather"])
def test_declared_columns_read_the_same(ending):
    v = pd.array([*[3] * 200, None, *[4] * (ROWS - 201)])
    table = pd.DataFrame({"v": v, "code": ["01"] * 250 + ["x"] * (ROWS - 250)}).rename_axis("u")
    getattr(table, f"to_{ending}")(path := Path(f"data.{ending}"))
    X, _, _ = both_ways(path)
    assert list(X["u"].values()) == np.arange(ROWS).tolist() and X["v"][201] is None
