"""Files as people have them give the clean file's result, or a message. Nothing is fitted."""

import csv
import gzip
import io
import re
import zipfile
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest

from ppmodels import limits
from ppmodels.tables.columns import Column
from ppmodels.tables.files.formats import open_table
from ppmodels.tables.files.later import read_later, read_test
from ppmodels.tables.files.layout import find_table
from ppmodels.tables.files.reading import Reading
from ppmodels.tables.files.training import read_training

pytestmark = pytest.mark.usefixtures("empty_folder")

CLEAN = """u,v,town,kind
1.5,2,Oslo,a
-3.25,400,Bern,b
,0.25,Oslo,a
7,8,,b
2.5,1200.5,Bern,a
0.125,3,Oslo,b
"""
FEATURES = {
    "u": [1.5, -3.25, None, 7, 2.5, 0.125],
    "v": [2, 400, 0.25, 8, 1200.5, 3],
    "town": ["Oslo", "Bern", "Oslo", None, "Bern", "Oslo"],
}
HEADER, _, BODY = CLEAN.partition("\n")
FRAME = pd.read_csv(io.StringIO(CLEAN))
LONG = "sequence,step,u,kind\n10,9,0.5,a\n10,10,1.5,a\n2,0,2.5,b\n3,1,3.5,a\n4,1,4.5,b\n"


def write(content, name="data.csv"):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return Path(name)


def read(content, **flags):
    return read_training(write(content), Reading(**flags))


def values(table):
    return table.astype(object).where(table.notna(), None).to_dict("list")


def told(data, words):
    return any(words in note for note in data.notes)


def spaced(separator):
    return FRAME.to_csv(index=False, na_rep="NA").replace(",", separator)


FORMS = {
    "clean": CLEAN,
    "byte-order mark": "\ufeff" + CLEAN,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "tabs and decimal commas": CLEAN.replace(",", "\t").replace(".", ","),
    "spaces and decimal commas": spaced(" ").replace(".", ","),
    "quoted decimal commas": FRAME.to_csv(index=False, decimal=","),
    "thousands": CLEAN.replace("1200.5", '"1,200.5"'),
    "German thousands": CLEAN.replace(",", ";").replace(".", ",").replace("1200", "1.200"),
    "currency": CLEAN.replace("-3.25", "($3.25)").replace("2.5,", "$2.5,"),
    "trailing minus": CLEAN.replace("-3.25", "3.25-"),
    "runs of spaces": spaced("   "),
    "spaces and tabs": spaced(" \t").replace("\n", " \n"),
    "aligned": FRAME.to_string(index=False),
    "stray spaces": CLEAN.replace(",", " ,  ").replace("\n", "\u00a0\n"),
    "double quotes": re.sub(r"[^,\n]+", r'"\g<0>"', CLEAN),
    "single quotes": re.sub(r"[^,\n]+", r"'\g<0>'", CLEAN),
    "empty rows": "\n\n" + CLEAN.replace("b\n", "b\n\n,,,\n \n"),
    "empty columns": "".join(f",{line},,\n" for line in CLEAN.splitlines()),
    "trailing separator": HEADER + "\n" + BODY.replace("\n", ",\n"),
    "title": "Results of the trial\n" + CLEAN,
    "title with a comma": "Results, 2024\n\n" + CLEAN,
    "title as wide as the table": "Oslo, Bern, and more, in brief\n\n" + CLEAN,
    "title in as many cells": "Oslo, Bern, trial, 2024\n" + CLEAN,
    "facts above the table": "By,Ann,Bob\nDate,2024-01-31\n\n" + CLEAN,
    "padded title": "Results,,,\nRows,6,,\n,,,\n" + CLEAN,
    "title over tabs": "Results of the trial\n" + CLEAN.replace(",", "\t"),
    "title over spaces": "Results of the first, small trial\n" + spaced(" "),
    "four words over spaces": "Results of the trial\n" + spaced(" "),
    "comments": "# by hand, in May\n" + CLEAN.replace("7,8", "# second day\n7,8"),
    "Excel's hint": "sep=;\n" + CLEAN.replace(",", ";"),
    "NumPy's header": "# " + spaced(" "),
    "units": HEADER + "\nkg,m/s,,\n" + BODY,
    "footer": CLEAN + "Total,8,1613,\nSource: the town hall\n",
    "joined files": CLEAN.replace("7,8", HEADER + "\n7,8"),
    "pandas index": FRAME.to_csv(),
    "two-level index": FRAME.set_index([FRAME.index // 2, FRAME.index % 2]).to_csv(),
    "shuffled index": FRAME.set_axis([4, 0, 4, 9, 2, 1]).to_csv(),
    "index saved twice": FRAME.reset_index(names="Unnamed: 0").to_csv(),
    "R's write.csv": FRAME.set_axis(range(1, 7)).to_csv(quoting=2, na_rep="NA"),
    "R's write.table": FRAME.to_csv(sep=" ", na_rep="NA", index_label=False),
    "rownames": FRAME.to_csv(index_label="rownames"),
    "id": FRAME.set_axis([31, 7, 12, 90, 4, 55]).to_csv(index_label="patient_id"),
    "question marks": FRAME.to_csv(index=False, na_rep="?"),
    "units in the cells": re.sub(r"(?m)^(-?[\d.]+),", r"\1 mm,", CLEAN),
}


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return read_training(write(CLEAN, tmp_path_factory.mktemp("clean") / "data.csv"), Reading())


@pytest.mark.long
@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_clean_result_for_training_and_for_testing(form, clean):
    data = read(FORMS[form])
    assert values(data.X) == FEATURES
    assert (data.y.name, data.y.tolist()) == ("kind", list("ababab"))
    later = read_test(Path("data.csv"), Reading(), data if "mm" in FORMS[form] else clean)
    assert values(later.X[["u", "v"]]) == {name: FEATURES[name] for name in "uv"}
    assert later.y.tolist() == list("ababab")


@pytest.mark.parametrize(
    "content",
    [
        BODY,
        "Results\n\n" + BODY,
        "The very first small trial\n\n" + spaced(" ").partition("\n")[2],
        BODY.replace(",", ";").replace(".", ","),
        FRAME.to_csv(header=False),
        FRAME.to_string(index=False, header=False),
    ],
)
def test_a_missing_header_is_noticed(content):
    data = read(content)
    assert list(values(data.X).values()) == list(FEATURES.values())
    assert told(data, "no header")


@pytest.mark.parametrize(
    ("content", "names"),
    [
        ("0,1,2\n" + "0.5,1.5,2.5\n1.5,0.5,3.5\n" * 3, ["0", "1"]),
        ("0,1,pain\n" + "3,2,None\n5,4,Mild\n" * 2, ["0", "1"]),
        ("2019,2020,size\n" + "5,6,7\n8,9,1\n" * 3, ["2019", "2020"]),
        ("400,410,420,430,kind\n" + "5,6,7,1,a\n8,9,1,2,b\n" * 3, ["400", "410", "420", "430"]),
        ("sky,wind,play\n" + "sun,calm,yes\nrain,gale,no\n" * 3, ["sky", "wind"]),
        ("sun,calm,yes\nrain,gale,no\n" * 3, ["1", "2"]),
        ("1,2,3\n4,4,5\n2,1,1\n", ["1", "2"]),
        ("NA,?,1\n4,4,5\n2,1,1\n", ["1", "2"]),
    ],
)
def test_headers_of_numbers_and_tables_of_text(content, names):
    data = read(content)
    assert list(data.X) == names
    assert len(data.X) == content.count("\n") - (names != ["1", "2"])


def test_a_workbook_reads_like_text():
    with pd.ExcelWriter("data.xlsx") as book:
        pd.DataFrame([["About this trial"]]).to_excel(
            book, sheet_name="cover", header=False, index=False
        )
        FRAME.to_excel(book, sheet_name="first", startrow=2, startcol=1)
        book.sheets["first"]["A1"] = "Results"
        FRAME.assign(v=FRAME["v"] > 5).to_excel(book, sheet_name="second", index=False)
    data = read_training(Path("data.xlsx"), Reading())
    assert values(data.X) == FEATURES
    assert told(data, "Read the sheet 'first', and not 'cover', 'second' (see --sheet)")
    assert read_training(Path("data.xlsx"), Reading(sheet="second")).X["v"].sum() == 3
    with pytest.raises(ValueError, match="no sheet 'third'"):
        read_training(Path("data.xlsx"), Reading(sheet="third"))
    with pytest.raises(ValueError, match=r"cannot be read as \.xlsx"):
        read_training(write(Path("data.xlsx").read_bytes()[:900], "cut.xlsx"), Reading())


@pytest.mark.parametrize(
    ("content", "message", "flags", "first"),
    [
        (CLEAN.encode("utf-16"), "--encoding", {"encoding": "utf-16"}, 1.5),
        (
            CLEAN.replace("Bern", "Zürich").encode("cp1252"),
            "--encoding",
            {"encoding": "cp1252"},
            1.5,
        ),
        ('u,y\n"1,234",a\n5,b\n', "line 2: '1,234'.*--decimal", {"decimal": "."}, 1234),
        ('u,y\n"1,234",a\n2.5,b\n', "--decimal", {"decimal": "."}, 1234),
        ("u;y\n1,234;a\n5;b\n", "--decimal", {"decimal": ","}, 1.234),
        ("u;y\n1.234;a\n5;b\n", "--decimal", {"decimal": ","}, 1234),
        ("0,1,2\n4,4,5\n2,1,1\n", "--no-header", {"header": False}, 0),
        ("0,1,2\n4,4,5\n2,1,1\n", "--header", {"header": True}, 4),
        ("1.O,9,3\n4,4,5\n2,1,1\n", "Line 1 may be", {"header": True}, 4),
        (CLEAN.replace("400", "n.d."), "line 3: 'n.d.'.*--missing", {"missing": ["n.d."]}, 1.5),
        (CLEAN.replace("1.5", "1.S"), "--categorical 'u'", {"categorical": ["u"]}, "1.S"),
        ("u,y\n1,1\n2,2\n3,3+\n", "line 4: '3\\+'.*--task classify", {"task": "classify"}, 1),
    ],
)
def test_a_doubt_is_settled_by_the_flag_that_its_message_names(content, message, flags, first):
    with pytest.raises(ValueError, match=message):
        read(content)
    assert read(content, **flags).X.iloc[0, 0] == first


def test_the_decimal_mark_is_shown_by_a_columns_own_cells_before_the_others():
    data = read("u;v;w;y\n1,5;1.5;7%;a\n1,234;1.234;12,5 %;b\n")
    assert values(data.X) == {"u": [1.5, 1.234], "v": [1.5, 1.234], "w": [0.07, 0.125]}
    data = read("u;v;y\n1,5;1.234;a\n2;700;b\n", decimal=",")
    assert data.X["v"].tolist() == [1234, 700]


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        ("", {}, "data.csv: The file is empty"),
        (",,\n \n", {}, "The file is empty"),
        ("u,v,kind\n", {}, "no rows"),
        ("u\n1\n2\n", {}, "only one column"),
        (CLEAN, {"encoding": "klingon"}, "klingon is unknown"),
        (CLEAN, {"target": "sort"}, "no column 'sort' for --target. There are: 'u', 'v'"),
        (CLEAN, {"drop": ["u,v", "3"]}, "A feature and a target are needed"),
        (CLEAN, {"task": "regress"}, "line 2: 'a' is not a number"),
        (CLEAN, {"symbols": True}, "for sequences"),
        (CLEAN.replace("400", "1e999"), {}, "'v', line 3: '1e999' is not finite"),
        ("u y\n1.S a\n2 b\n3 a\n4 b\n5 a\n", {}, "line 2: '1.S' is text among numbers"),
        (CLEAN.replace("400", "4_00"), {}, "'4_00' is text among numbers"),
        (CLEAN.replace("400", '"40,5"'), {}, "'40,5' is text among numbers"),
        (CLEAN.replace("400", "40%"), {}, "Write them all in one unit"),
        (CLEAN.replace("400", "40,5"), {}, "Line 3 has too many cells: 5, in a table of 4"),
        (spaced(" ").replace("NA ", "", 1), {}, "Line 4 has too few cells"),
        (CLEAN.replace("Bern", '"Bern', 1), {}, "quote is left open, perhaps on line 3"),
        (CLEAN.replace("-3.25", "4 500"), {}, "'4 500' can be read in two ways"),
        ("u,y\n1,1.1\n2,1.10\n", {}, "Add --task classify or --task regress"),
        ("u,y\n1,\n2,NA\n", {}, "has no values"),
        ("u,y\n1,a\n1,b\n", {}, "Every feature is constant"),
        (LONG, {"target": "step"}, "cannot be the column 'step'"),
        (LONG + "2,0.0,7,b\n", {}, "Line 7: sequence '2' has step 0.0 twice"),
        (LONG + "2,1,7,a\n", {}, "Line 7: sequence '2' has both 'b' and 'a'"),
        (LONG + "2,last,7,b\n", {}, "'step', line 7: 'last' is not a number"),
        (LONG + ",1,7,b\n", {}, "'sequence', line 7: '' is missing"),
        (LONG + "5,1,,b\n", {}, "missing, as in every step of its sequence"),
        (LONG + "2,1,7.O,b\n", {}, "'7.O' is text among numbers"),
        ("sequence,step,kind\n1,1,a\n", {}, "A feature and a target are needed"),
    ],
)
def test_bad_files_are_named_with_their_fault(content, flags, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        read(content, **flags)


def test_a_file_past_the_limits_is_refused_before_it_is_parsed(monkeypatch):
    monkeypatch.setattr(limits, "MAX_ROWS", 50)
    monkeypatch.setattr(pd, "DataFrame", None)
    with pytest.raises(ValueError, match="rows, and the limit is 50"):
        read(HEADER + "\n" + BODY * 100)
    with pytest.raises(ValueError, match="columns, and the limit is 10,000"):
        read(("1," * 20_000 + "1\n") * 3)


def test_whatever_is_dropped_is_told():
    table = FRAME.assign(day="2024-01-0" + pd.Series(list("123456")), year=2024)
    table["kind"] = ["a", "b", "A", "?", "a", "b"]
    data = read(table.to_csv(), target="KIND", drop=["v"])
    assert data.dropped == ["column 1", "v", "day", "year"]
    assert (len(data.X), data.y.tolist()) == (5, list("abAab"))
    assert told(data, "Dropped 1 of the rows, for lack of a target: line 5")
    exact = read(table.to_csv(), target="kind", categorical=["kind", "day"])
    assert exact.y.tolist() == ["a", "b", "A", "?", "a", "b"]
    assert list(exact.X.select_dtypes("category")) == ["town", "day"]


@pytest.mark.parametrize("labels", [["01", "02"], ["True", "False"], ["+", "-"], ["None", "Mild"]])
def test_labels_keep_their_spelling(labels):
    assert read("u,y\n1,{}\n2,{}\n".format(*labels)).y.tolist() == labels


def test_test_labels_take_the_type_of_the_training_labels():
    training = read("u,y\n1,1\n2,2\n3,3+\n", task="classify")
    assert read_test(write("u,y\n1,1\n2,2\n"), Reading(), training).y.tolist() == ["1", "2"]


def for_prediction(training, content, **flags):
    features = [Column.of(column) for _, column in training.features.items()]
    path = content if isinstance(content, Path) else write(content)
    return read_later(path, Reading(**flags), training.form, features, training.has_sequences)


def test_a_later_file_is_read_as_the_training_file_was():
    training = read(
        "id;code;u;y\n1;01;1,5;a\n2;1;-1;b\n3;x;2,5;a\n", missing=["-1"], categorical=["code"]
    )
    later = for_prediction(training, "U;extra;code\n1,234;7;01\n;;\n-1;7;1\n")
    assert values(later.X) == {"u": [1.234, None, None], "code": ["01", None, "1"]}
    with pytest.raises(ValueError, match="lack the columns 'code'"):
        for_prediction(training, "u;y\n1;a\n")


@pytest.mark.parametrize(
    ("training", "later", "expected"),
    [
        (CLEAN, "town,v,u\n,,\nOslo,2,\nBern,,\n,,\n", [[None] * 4, [None, 2, None, None]]),
        (CLEAN, "u,v,town\n5,6,Oslo", [[5], [6]]),
        (CLEAN, "5,6,Oslo\n", [[5], [6]]),
        (BODY, "5,6,Oslo,a\n", [[5], [6]]),
        (BODY, ",6,Oslo,a\n", [[None], [6]]),
        (BODY, "5,6,\n7,8,\n", [[5, 7], [6, 8]]),
        (BODY, ",6,\n7,8,Oslo\n9,9,Bern\n", [[None, 7, 9], [6, 8, 9]]),
        (BODY, "a,b,c\n5,6,Oslo\n", [[5], [6]]),
        ("u,y\n1,a\n2,b\n", 'u\n5\n""\n6\n', [[5, None, 6]]),
        ("u;y\n1,5;a\n2;b\n", "u\n5,5\n6,5\n7,5\n", [[5.5, 6.5, 7.5]]),
        ("body mass,y\n1,a\n2,b\n", "body mass\n5\n6\n", [[5, 6]]),
    ],
)
def test_prediction_loses_no_row_and_shifts_no_column(training, later, expected):
    training = read(training)
    assert (
        list(values(for_prediction(training, later).X.select_dtypes("number")).values()) == expected
    )


GRADES = "grade,a,b,y\nGood,5.5,3.75,1\nAverage,3.5,4.25,2\nGood,1.5,8.5,3\nAverage,2.5,1.5,5\n"
COMMAS = GRADES.replace(",", ";").replace(".", ",")
NAMES = "grade,a,b\n"
UNITS = GRADES.replace("y\n", "y\n,kg,m/s,mm\n")
PER_CENTS = GRADES.replace(".5,3", ".5%,3", 1).replace("3.5", "3%").replace("1.5,8", "1%,8")
PER_CENTS = PER_CENTS.replace("2.5", "2%")
BARE = "5.5,3.75,1\n3.5,4.25,2\n1.5,8.5,3\n"
TOWNS = "home town,y\nNew York,a\nLos Angeles,b\n"


def numbered(rows, line="{0},{0}.5,7\n"):
    return "".join(line.format(row) for row in range(rows))


@pytest.mark.parametrize(
    ("training", "later", "flags", "expected"),
    [
        (COMMAS, NAMES + "Good,1.234,2.345\n", {}, [["Good", 1.234, 2.345]]),
        (COMMAS, NAMES + "Good,1.234,2.345\n", {"decimal": ","}, [["Good", 1.234, 2.345]]),
        (COMMAS, "Good;1,234;2,345\n", {}, [["Good", 1.234, 2.345]]),
        (GRADES, "Good;1,234;2,345\n", {"decimal": ","}, [["Good", 1.234, 2.345]]),
        (
            GRADES,
            NAMES + 'Good,"1,234",2\nGood,"1,200.5",2\n',
            {},
            [["Good", 1234, 2], ["Good", 1200.5, 2]],
        ),
        (GRADES, NAMES + "Good,1,2\nAverage,1,2\n", {}, [["Good", 1, 2], ["Average", 1, 2]]),
        (
            GRADES,
            NAMES + "Good,1,2\nGood,3,4\nBad\n",
            {},
            [["Good", 1, 2], ["Good", 3, 4], ["Bad", None, None]],
        ),
        (GRADES, "a,b,grade\n1,2,Good\nTotal,2,\n", {}, [["Good", 1, 2]]),
        (
            GRADES,
            NAMES + "Bad,x,x\n" + "Good,1,2\n" * 4,
            {"missing": ["x"]},
            [["Bad", None, None], *[["Good", 1, 2]] * 4],
        ),
        (
            GRADES,
            "Bad,x,x\n" + "Good,1,2\n" * 4,
            {"missing": ["x"]},
            [["Bad", None, None], *[["Good", 1, 2]] * 4],
        ),
        (GRADES, "Good\n" + "Good,1,2\n" * 2, {}, [["Good", None, None], *[["Good", 1, 2]] * 2]),
        (UNITS, NAMES + ",kg,m/s\nGood,1,2\n", {}, [["Good", 1, 2]]),
        (COMMAS, "Good;-999,0;-9,99e2\n", {"missing": ["-999"]}, [["Good", None, None]]),
        (PER_CENTS, NAMES + "Good,50%,2\n", {}, [["Good", 0.5, 2]]),
        (BARE, numbered(5), {}, [[row + 0.5, 7] for row in range(5)]),
        (BARE, "id,a,b\n8,1.5,7\n", {}, [[1.5, 7]]),
        (BARE, numbered(2, "{0},{0}.5,7,1\n"), {}, [[0.5, 7], [1.5, 7]]),
        (numbered(4, "{0},{0}.5,{0}{0},1\n"), "1.5,7,1\n", {}, [[1.5, 7]]),
        (numbered(6, "{0},{0}.5\n"), numbered(6, "{0},{0}.5\n"), {}, [[row] for row in range(6)]),
        ("u,y\n1,a\n2,b\n", "u\n5\n\n6\n\n", {}, [[5], [None], [6]]),
        ("u,y\n1,a\n2,b\n", "u\n1 200\n2 500\n", {}, [[1200], [2500]]),
        ("u,y\n1,a\n2,b\n", "   u\n0  5\n1  6\n", {}, [[5], [6]]),
        ("body mass,y\n1,a\n2,b\n", "body mass\n5.5\n", {}, [[5.5]]),
        (TOWNS, "home town\nNew York\nSan Jose\n", {}, [["New York"], ["San Jose"]]),
        (TOWNS, "New York\nLos Angeles\n", {"header": False}, [["New York"], ["Los Angeles"]]),
    ],
)
def test_a_later_file_gives_each_of_its_rows_its_right_values(training, later, flags, expected):
    training = read(training)
    X = for_prediction(training, later, **flags).X[list(training.X)]
    assert [list(row) for row in zip(*values(X).values(), strict=True)] == expected


@pytest.mark.parametrize(
    ("training", "later", "message"),
    [
        (GRADES, "grade;a;b\nGood;1,234;2,345\n", "'1,234' can be read in two ways"),
        (COMMAS, "grade\ta\tb\nGood\t1.234\t2\n", "'1.234' can be read in two ways"),
        (COMMAS, NAMES + 'Good,"1,234",2.345\n', "can be read in two ways"),
        (GRADES, NAMES + "Bad,x,x\n" + "Good,1,2\n" * 4, "line 2: 'x' is not a number"),
        (GRADES, "Good,x,x\n" + "Good,1,2\n" * 4, "Add --header or --no-header"),
        (GRADES, "grade a b\nBad 1 2\nBad 3 2\nGood 4.O 2\n", "line 4: '4.O' is not a number"),
        (
            PER_CENTS,
            NAMES + "Good,50,2\n",
            "'a', line 2: '50' does not fit a column of numbers in '%'",
        ),
        (
            GRADES,
            NAMES + "Good,50%,2\n",
            "'a', line 2: '50%' does not fit a column of plain numbers",
        ),
    ],
)
def test_a_later_file_that_could_give_a_wrong_number_is_refused(training, later, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        for_prediction(read(training), later)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a\tb\ty\n5.6\t3,754\tp\n3.6\t4,442\tq\n", "'3,754' can be read in two ways"),
        ("a;b;y\n1.125;4.127;p\n2.125;4,5;q\n3.125;8.479;p\n", "'1.125' can be read in two ways"),
        ('b,y\n412.127,p\n"400,5",q\n812.479,p\n', "'412.127' can be read in two ways"),
        (FRAME.rename(columns={"u": "body mass"}).to_string(), "quote any name"),
        (FRAME.rename(columns={"v": "body mass"}).to_string(index=False), "quote any name"),
        ("g a y\nBad 1 p\nBad 3 q\nBad 2 p\nBad 5 q\nGood 4.O p\n", "'4.O' is text among numbers"),
    ],
)
def test_a_training_file_that_could_give_a_wrong_number_is_refused(content, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        read(content)


def test_a_workbooks_numbers_take_no_decimal_mark():
    table = pd.DataFrame({"a": ["1,5", "2,5"], "b": [3.754, 4.442], "grade": ["Good", "Bad"]})
    table.to_excel("data.xlsx", index=False)
    path, expected = Path("data.xlsx"), {"a": [1.5, 2.5], "b": [3.754, 4.442]}
    for flags in ({}, {"decimal": ","}):
        assert values(read_training(path, Reading(**flags)).X) == expected
    assert values(for_prediction(read(COMMAS), path).X[["a", "b"]]) == expected


@pytest.mark.parametrize(
    ("last", "rows"),
    [("Mean,0.5,7,4", 5), ("Total,13,18,11", 4), ("Mean,3.3,4.5,2.75", 4), ("Total,1,2,", 4)],
)
def test_a_row_is_a_total_only_if_its_numbers_or_its_target_say_so(last, rows):
    assert len(read(GRADES + last).y) == rows
    assert len(read(COMMAS + last.replace(",", ";").replace(".", ",")).y) == rows


def test_missing_values_are_matched_by_value_and_their_spellings_are_told():
    data = read("u,y\n-999.0,EU\n2,NA\n3,AS\n4,EU\n", missing=["-999", "-99"])
    assert values(data.X) == {"u": [None, 3, 4]}
    assert [n for n in data.notes if "No cell" in n] == ["No cell matches --missing '-99'."]
    assert told(data, "'NA' was taken as missing. If it is a class, add --categorical 'y'")


def test_numbers_far_from_those_of_training_are_pointed_out():
    later = read_test(write(GRADES.replace("3.5", "3500"), "test.csv"), Reading(), read(GRADES))
    (doubt,) = later.doubts
    assert "Column 'a', line 3: 3500 is far outside the range in training, 1.5 to 5.5" in doubt


@pytest.mark.parametrize(
    ("header", "line", "kept"),
    [
        ("sample,u,y", "{0},{0}.5,a", ["u"]),
        ("plant,u,y", "{0},{0}.5,a", ["u"]),
        ("c,,u,y", "{0}.25,{0},{0}.5,a", ["c", "u"]),
        ("time (s),u,y", "{0},{0}.5,a", ["time (s)", "u"]),
        ("sample,y", "{0},a", ["sample"]),
        (",sample,y", "{0},{0},a", ["sample"]),
    ],
)
def test_an_index_is_dropped_but_not_a_time_or_a_lone_feature(header, line, kept):
    assert list(read(f"{header}\n" + numbered(12, line + "\n")).X) == kept


def sequences(content, **flags):
    data = read(content, **flags)
    return [steps.to_numpy().ravel().tolist() for steps in data.X], data.y.tolist()


def test_long_form_is_read_in_the_order_of_its_steps_whatever_the_form_of_the_file(seed):
    table = pd.read_csv(write(LONG)).sample(frac=1, random_state=seed)
    shuffled = table[["u", "kind", "step", "sequence"]].rename(columns={"step": "Step"})
    untidy = "Gestures\n" + shuffled.assign(site="here").to_csv(sep=";", decimal=",")
    dated = table.assign(step=pd.to_datetime(table["step"], unit="D")).to_csv(index=False)
    for content in (LONG, untidy, dated, LONG.replace("0.5,a", "0.5,") + "5,0,1,?\n"):
        expected = [[2.5], [3.5], [4.5], [0.5, 1.5]], list("baba")
        assert sequences(content, target="kind") == expected


def test_a_lone_channel_of_text_or_of_a_few_whole_numbers_holds_symbols():
    content = "sequence,step,base,y\ns,0,A,1\ns,1,-,1\ns,2,,1\n"
    assert sequences(content) == ([["A", "-", "?"]], [1])
    whole = LONG.replace(".5", "")
    assert told(read(whole), "taken as symbols")
    assert sequences(whole)[0][0] == ["2"]
    assert sequences(whole, symbols=False)[0][0] == [2.0]


def test_missing_values_in_a_sequence_are_interpolated_and_missing_steps_pointed_out():
    data = read(LONG + "10,11,NA,a\n10,12,4.5,a\n10,15,,a\n")
    assert data.X[-1]["u"].tolist() == [0.5, 1.5, 3, 4.5, 4.5]
    assert told(data, "Missing values in 'u' (2) were interpolated")
    assert told(data, "Line 9: sequence '10' jumps to step 15")


PIECES = [*",,;\t|  \n\n\r\"'#.-%(\0\ufeff²", "NA", "inf", "1e999", "9" * 400, "a", "1", "step"]


def damaged(content, rng):
    for _ in range(rng.integers(1, 5)):
        start = rng.integers(len(content) + 1)
        end = start + rng.choice([0, 0, 1, 3, 20, 1000])
        content = content[:start] + PIECES[rng.integers(len(PIECES))] + content[end:]
    return content


@pytest.mark.long
def test_malformed_tables_are_read_or_refused_but_never_crash(seed):
    rng, clean = np.random.default_rng(seed), [read(CLEAN), read(BODY), read(LONG)]
    originals = [*FORMS.values(), *[BODY, LONG] * 10]
    for _ in range(20):
        content, training = (
            damaged(originals[rng.integers(len(originals))], rng),
            clean[rng.integers(3)],
        )
        for attempt in (
            lambda: read(content),  # noqa: B023
            lambda: read_test(write(content), Reading(), training),  # noqa: B023
            lambda: for_prediction(training, content),  # noqa: B023
        ):
            try:
                assert len(attempt().X), content
            except ValueError as error:
                # One of our messages, and not an accident inside a library.
                cause = error.__cause__.__traceback__
                while cause.tb_next:
                    cause = cause.tb_next
                line = Path(cause.tb_frame.f_code.co_filename).read_text().splitlines()
                assert "raise ValueError" in line[cause.tb_lineno - 1], (content, error)
                assert "ppmodels" in cause.tb_frame.f_globals["__name__"], (content, error)


def test_the_rows_of_a_valid_csv_are_read_as_they_were_written():
    pieces = ["a", "b c", ",", ";", "|", "\t", '"', "'", "\n", "#", "é", "'L'", "x" * 140_000]
    rng, limit = np.random.default_rng(0), csv.field_size_limit()
    for rows in [3, 3, 5, 5, 8, 8, 12, 12, 30, 30, 260]:
        choices = [rng.choice(len(pieces) - (rows != 3), rng.integers(4)) for _ in range(8)]
        texts = [
            ("".join(pieces[k] for k in chosen) + "'z"[rows % 2]).strip() for chosen in choices
        ]
        table = [[texts[row % 8], row % 7 + 0.5, texts[row % 3]] for row in range(rows)]
        with open("data.csv", "w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([["text", "u", "y"], *table])
        cells = find_table(open_table(Path("data.csv"), Reading(), limited=True), None, ()).cells
        assert cells.astype({"u": float}).to_numpy().tolist() == table
    assert csv.field_size_limit() == limit


@pytest.mark.parametrize(
    ("content", "first"),
    [
        ("t,y\n" + "1 2 3 4,5\n4 3 2 1,6\n" * 2, "1 2 3 4"),
        ("a;b,1.5,p\nc;d,2.5,q\n" * 2, "a;b"),
        ("t,u,y\n'tis,1,dogs'\n'twas,2,cats'\n", "'tis"),
        ("t,u,y\nsize 'L',1,p\n" + "m,2,q\nn,3,p\n" * 110 + '"Smith, J",1,p\n', "size 'L'"),
        ("t,t,y\na,1,p\nb,2,q\n", "a"),
        ("t,u,y\n#1,1,p\n#2,2,q\n#3,5,q\n", "#1"),
    ],
)
def test_a_valid_csv_is_not_taken_for_another_dialect(content, first):
    data = read(content, categorical=["1"])
    assert data.X.iloc[0, 0] == first
    assert len(data.X) == content.count("\n") - content.startswith("t,")


@pytest.mark.parametrize("line", ["{0}7,5,u", "Oslo,{0}7,5,u", "name{0},{0}7,5,u", "{0}7,5,1,5,u"])
def test_a_cell_that_an_unquoted_comma_added_is_not_taken_for_row_names(line):
    header = "length,y\n" if line.count(",") == 2 else "a,length,y\n"
    with pytest.raises(ValueError, match="too many cells"):
        read(header + numbered(12, line + "\n"))


def test_a_header_may_leave_out_a_first_column_of_classes():
    data = read(";;; notes\n\nu,v\n\n" + "sky,1.5,2\ngrass,2.5,3\n" * 3, target="1")
    assert (values(data.X)["u"][:2], data.y.tolist()[:2]) == ([1.5, 2.5], ["sky", "grass"])


def test_spaces_with_one_tab_and_lines_padded_with_commas():
    data = read("u v name\n" + '1.5  2\t"a \'b"\n?  3.\t"c d"\n' * 2)
    assert (values(data.X)["v"], data.y.tolist()[:2]) == ([2, 3, 2, 3], ["a 'b", "c d"])
    data = read("u;y;;,,,\n1,5;2,5;;\n2,5;3;;,\n;;;,,,\n")
    assert (values(data.X), data.y.tolist()) == ({"u": [1.5, 2.5]}, [2.5, 3])


@pytest.mark.parametrize("label", ["Summe", "Totals (all)", None, "合計"])
@pytest.mark.parametrize("figure", ["sum", "mean"])
def test_a_total_is_known_by_its_numbers_whatever_its_name(label, figure):
    table = pd.DataFrame(np.random.default_rng(0).random((40, 3)) * 50, columns=list("aby"))
    total = table.agg([figure]).assign(region=label)
    table["region"] = ["N", "S"] * 20
    for parts in ([table, total], [total, table])[: 1 + (label == "Summe")]:
        data = read(pd.concat(parts)[["region", *"aby"]].round(2).to_csv(index=False))
        assert data.y.tolist() == table["y"].round(2).tolist()
        assert told(data, "as a total")


def test_the_centre_point_of_a_designed_experiment_is_no_total():
    corners = [f"{a},{b},{a // 100 + b % 7}\n" for a in (100, 300) for b in (500, 1000, 1500)]
    assert len(read("a,b,y\n" + "".join(corners) + "200,1000,19\n").y) == 7


@pytest.mark.parametrize("labels", [["1.1", "1.10", "2.1"], ["1-", "1", "2"], ["AA", "Aa", "aa"]])
def test_labels_and_categories_that_differ_stay_different(labels):
    data = read("g,y\n" + "".join(f"{label},{label}\n" for label in labels * 4), task="classify")
    assert data.y.tolist() == data.X["g"].tolist() == labels * 4


def test_composed_and_decomposed_accents_are_one():
    for flags in ({}, {"categorical": ["g", "y"]}):
        data = read("g,y\n" + "é,é\ne\u0301,e\u0301\ne,e\n" * 2, **flags)
        assert data.y.tolist() == data.X["g"].tolist() == ["é", "é", "e"] * 2


def test_a_repeated_sentinel_is_named_with_its_flag():
    content = "u,y\n" + "".join(f"{n % 5},{n % 7}.5\n" for n in range(20)) + "1,-200\n2,-200,0\n"
    content = content.replace(",", ";").replace(".", ",").replace("200;0", "200,0")
    assert told(read(content), "--missing=-200")
    assert read(content, missing=["-200"]).y.min() == 0.5


TYPED = pd.DataFrame(
    {
        "u": [1.5, None, 3.5, 2.5],
        "code": pd.Categorical([30, 1, 2, 1]),
        "zip": ["01", "1", "02", "01"],
        "y": pd.Categorical([1, 2, 1, 2]),
    }
)
ARFF = """% about it
@relation trial
@attribute u real
@attribute code {1, 2, 30}
@attribute 'zip' string
@attribute y {1,2}
@data
1.5,30,'01',1
?,1,1,2
3.5,2,02,1
2.5,1,01,2
"""


def to_stata(path):
    named = {name: TYPED[name].cat.rename_categories(str) for name in ("code", "y")}
    TYPED.assign(**named).to_stata(path, write_index=False)


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("t.parquet", TYPED.astype({"code": str, "y": str}).set_axis([9, 2, 4, 7]).to_parquet),
        ("t.FEATHER", TYPED.to_feather),
        ("t.dta", to_stata),
        ("t.arff", lambda path: write(ARFF, path)),
        ("t.arff.gz", lambda path: write(gzip.compress(ARFF.encode()), path)),
    ],
)
def test_typed_formats_keep_their_declared_types(name, save):
    save(name)
    data = read_training(Path(name), Reading())
    expected = {"u": [1.5, None, 3.5, 2.5], "code": ["30", "1", "2", "1"], "zip": [*TYPED["zip"]]}
    assert (values(data.X), data.y.tolist()) == (expected, list("1212"))
    assert read_test(Path(name), Reading(), data).y.tolist() == list("1212")
    with pytest.raises(ValueError, match="cut"):
        read_training(write(Path(name).read_bytes()[:45], "cut" + name), Reading())


@pytest.mark.parametrize("ending", ["gz", "bz2", "xz", "zip"])
def test_compressed_text_reads_like_text(ending, monkeypatch):
    FRAME.to_csv(path := Path(f"t.csv.{ending}"), sep=";", decimal=",")
    assert values(read_training(path, Reading()).X) == FEATURES
    monkeypatch.setattr(limits, "MAX_TEXT", 50)
    with pytest.raises(ValueError, match="unpacks to more than"):
        read_training(path, Reading())


def workbook(edit):
    book = openpyxl.Workbook()
    for row in [["a", "b", "y"], *([n * n % 7 + 0.5, n % 5, "pq"[n % 2]] for n in range(6))]:
        book.active.append(row)
    edit(book.active)
    book.save("t.xlsx")
    return read_training(Path("t.xlsx"), Reading())


def test_merged_cells_fill_their_rows_and_a_merged_title_is_skipped():
    def edit(sheet):
        sheet.insert_rows(1)
        for area, value in [("A1:C1", "The trial"), ("B3:B5", "north"), ("B6:B8", "south")]:
            sheet[area[:2]] = value
            sheet.merge_cells(area)

    assert values(workbook(edit).X)["b"] == ["north"] * 3 + ["south"] * 3


def test_a_heading_merged_over_two_columns_loses_neither():
    assert workbook(lambda sheet: sheet.merge_cells("A1:B1")).X.shape == (6, 2)


def test_a_label_that_is_declared_text_is_never_missing():
    FRAME.assign(kind=["NA", "EU", "AS"] * 2).to_parquet(path := Path("t.parquet"))
    assert read_training(path, Reading()).y.tolist() == ["NA", "EU", "AS"] * 2


def test_one_labelled_code_does_not_turn_statas_measurements_into_categories():
    table = pd.DataFrame({"age": [999, *range(60, 20, -2)], "y": [0, 1, 1] * 7})
    table.to_stata(path := Path("t.dta"), write_index=False, value_labels={"age": {999: "refused"}})
    with pytest.raises(ValueError, match=r"'refused'.*--missing"):
        read_training(path, Reading())
    ages = values(read_training(path, Reading(missing=["refused"])).X)["age"]
    assert ages == [None, *range(60, 20, -2)]


def test_a_hidden_sheet_is_read_only_by_name():
    def edit(sheet):
        old = sheet.parent.create_sheet("old", 0)
        old.sheet_state, sheet.parent.active = "veryHidden", 1
        for row in [["u", "y"], [1, "p"], [5, "q"]]:
            old.append(row)

    assert len(workbook(edit).X) == 6
    assert len(read_training(Path("t.xlsx"), Reading(sheet="old")).X) == 2


def test_a_formula_gives_its_stored_value_and_is_refused_without_one():
    with pytest.raises(ValueError, match="formulas in 'B2' of sheet 'Sheet' have no stored values"):
        workbook(lambda sheet: sheet.cell(2, 2, "=A2*A2"))
    with zipfile.ZipFile("t.xlsx") as old, zipfile.ZipFile("u.xlsx", "w") as new:
        for name in old.namelist():
            new.writestr(name, re.sub(rb"<v ?/>|<v></v>", b"<v>0.25</v>", old.read(name)))
    assert read_training(Path("u.xlsx"), Reading()).X["b"].iloc[0] == 0.25


def test_a_workbook_is_measured_before_it_is_loaded(monkeypatch):
    with pytest.raises(ValueError, match="columns, and the limit is 10,000"):
        workbook(lambda sheet: sheet.cell(20_000, 16_384, 1))
    monkeypatch.setattr(limits, "MAX_WORKBOOK", 1000)
    monkeypatch.setattr(openpyxl, "load_workbook", None)
    with pytest.raises(ValueError, match="unpacks to more than"):
        read_training(Path("t.xlsx"), Reading())


def test_a_shuffled_index_is_not_read_as_a_feature_of_a_file_without_a_header():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(30, 3)).round(2))
    training, shuffled = read(table.to_csv(header=False, index=False)), table.sample(frac=1)
    later = for_prediction(training, shuffled[[0, 1]].to_csv(header=False))
    np.testing.assert_array_equal(later.X, shuffled[[0, 1]])
    alike = pd.DataFrame(rng.permuted(np.tile(range(30), (3, 1)), axis=1).T)
    training = read(alike.to_csv(header=False, index=False), header=False)
    with pytest.raises(ValueError, match="may be an index or the first feature"):
        for_prediction(training, alike[[0, 1]].iloc[::-1].to_csv(header=False))
