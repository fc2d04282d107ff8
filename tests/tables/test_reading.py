"""Files as people have them give the clean file's result, or a message. Nothing is fitted."""

import io
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from ppmodels import limits
from ppmodels.tables.files.data import Features, read_later, read_test, read_training
from ppmodels.tables.files.reading import Reading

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
    "labels in another case": CLEAN.replace("3,Oslo,b", "3,OSLO, B"),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_clean_result(form):
    data = read(FORMS[form])
    assert values(data.X) == FEATURES
    assert (data.y.name, data.y.tolist()) == ("kind", list("ababab"))


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_clean_result_as_a_test_file(form):
    later = read_test(write(FORMS[form], "test.csv"), Reading(), read(CLEAN))
    assert values(later.X[["u", "v"]]) == {name: FEATURES[name] for name in "uv"}
    assert later.y.tolist() == list("ababab")


@pytest.mark.parametrize(
    "content",
    [
        BODY,
        "Results\n\n" + BODY,
        "The first trial\n" + spaced(" ").partition("\n")[2],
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
    with pytest.raises(ValueError, match="not a readable xlsx"):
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
    assert told(data, "thousands separators")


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
        (CLEAN.replace("400", "40%"), {}, "other units"),
        (CLEAN.replace("400", "40,5"), {}, "Line 3 has 5 cells, but the table has 4"),
        (spaced(" ").replace("NA ", "", 1), {}, "Line 4 has 3 cells"),
        (CLEAN.replace("Bern", '"Bern', 1), {}, "quote is left open, perhaps on line 3"),
        (CLEAN.replace("u,", "v,"), {}, "Two columns are named 'v'"),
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


def test_a_file_past_the_limits_is_refused_before_pandas_parses_it(monkeypatch):
    monkeypatch.setattr(limits, "MAX_ROWS", 50)
    monkeypatch.setattr(pd, "read_csv", None)
    with pytest.raises(ValueError, match="601 rows, and the limit is 50"):
        read(HEADER + "\n" + BODY * 100)
    with pytest.raises(ValueError, match="columns, and the limit is 10,000"):
        read(("1," * 20_000 + "1\n") * 3)


def test_whatever_is_dropped_or_merged_is_told():
    table = FRAME.assign(day="2024-01-0" + pd.Series(list("123456")), year=2024)
    table["kind"] = ["a", "b", "A", "?", "a", "b"]
    data = read(table.to_csv(), target="KIND", drop=["v"])
    assert data.dropped == ["v", "column 1", "day", "year"]
    assert (len(data.X), data.y.tolist()) == (5, list("abaab"))
    assert told(data, "Dropped 1 of the rows, for lack of a target: line 5")
    assert told(data, "Labels 'a', 'A' were taken as one class")
    exact = read(table.to_csv(), target="kind", categorical=["kind", "day"])
    assert exact.y.tolist() == ["a", "b", "A", "?", "a", "b"]
    assert exact.texts == ["town", "day"]


@pytest.mark.parametrize("labels", [["01", "02"], ["True", "False"], ["+", "-"], ["None", "Mild"]])
def test_labels_keep_their_spelling(labels):
    assert read("u,y\n1,{}\n2,{}\n".format(*labels)).y.tolist() == labels


def test_test_labels_take_the_type_of_the_training_labels():
    training = read("u,y\n1,1\n2,2\n3,3+\n", task="classify")
    assert read_test(write("u,y\n1,1\n2,2\n"), Reading(), training).y.tolist() == ["1", "2"]


def for_prediction(training, content, **flags):
    sequences = isinstance(training.X, list)
    categories = [] if sequences else training.X[training.texts].to_numpy().ravel().astype(str)
    features = Features(training.numbers, training.texts, sequences, categories=categories)
    path = content if isinstance(content, Path) else write(content)
    return read_later(path, Reading(**flags), training.form, features)


def test_a_later_file_is_read_as_the_training_file_was():
    training = read(
        "id;code;u;y\n1;01;1,5;a\n2;1;-1;b\n3;x;2,5;a\n", missing=["-1"], categorical=["code"]
    )
    later = for_prediction(training, "U;extra;code\n1,234;7;01\n;;\n-1;7;1\n")
    assert values(later.X) == {"u": [1.234, None, None], "code": ["01", "", "1"]}
    with pytest.raises(ValueError, match="no column 'code', as there was in training"):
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
    assert list(values(for_prediction(training, later).X[training.numbers]).values()) == expected


GRADES = "grade,a,b,y\nGood,5.5,3.75,1\nAverage,3.5,4.25,2\nGood,1.5,8.5,3\nAverage,2.5,1.5,5\n"
COMMAS = GRADES.replace(",", ";").replace(".", ",")
NAMES = "grade,a,b\n"
UNITS = GRADES.replace("y\n", "y\n,kg,m/s,\n")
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
        (GRADES, "grade;a;b\nGood;1,234;2,345\n", "'1,234' can be read in two ways. Add --decimal"),
        (COMMAS, "grade\ta\tb\nGood\t1.234\t2\n", "'1.234' can be read in two ways"),
        (COMMAS, NAMES + 'Good,"1,234",2.345\n', "'1,234' can be read in two ways"),
        (GRADES, NAMES + "Bad,x,x\n" + "Good,1,2\n" * 4, "line 2: 'x' is not a number"),
        (GRADES, "Good,x,x\n" + "Good,1,2\n" * 4, "Add --header or --no-header"),
        (GRADES, "grade a b\nBad 1 2\nBad 3 2\nGood 4.O 2\n", "line 4: '4.O' is not a number"),
        (PER_CENTS, NAMES + "Good,50,2\n", "'a', line 2: '50' has no % sign"),
        (GRADES, NAMES + "Good,50%,2\n", "'a', line 2: '50%' is in per cents"),
        (BARE, numbered(3), "may be an index or the first feature"),
    ],
)
def test_a_later_file_that_could_give_a_wrong_number_is_refused(training, later, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        for_prediction(read(training), later)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a\tb\ty\n5.6\t3,754\tp\n3.6\t4,442\tq\n", "'3,754' can be read in two ways"),
        ("a;b;y\n1.125;4.127;p\n2.125;4,5;q\n3.125;8.479;p\n", "line 3: '4,5' has another"),
        ('b,y\n412.127,p\n"400,5",q\n812.479,p\n', "line 3: '400,5' has another"),
        (FRAME.rename(columns={"u": "body mass"}).to_string(), "name that holds a space"),
        (FRAME.rename(columns={"v": "body mass"}).to_string(index=False), "holds a space"),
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


def test_gaps_are_matched_by_value_and_their_spellings_are_told():
    data = read("u,y\n-999.0,EU\n2,NA\n3,AS\n4,EU\n", missing=["-999", "-99"])
    assert values(data.X) == {"u": [None, 3, 4]}
    assert [n for n in data.notes if "No cell" in n] == ["No cell matches --missing '-99'."]
    assert told(data, "'NA' was taken as missing. If it is a class, add --categorical 'y'")


def test_numbers_far_from_those_of_training_are_pointed_out():
    later = read_test(write(GRADES.replace("3.5", "3500"), "test.csv"), Reading(), read(GRADES))
    (note,) = later.notes
    assert "column 'a', line 3: 3500 is over 20 standard deviations" in note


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


def test_gaps_in_a_sequence_are_interpolated_and_missing_steps_pointed_out():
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


def test_malformed_tables_are_read_or_refused_but_never_crash(seed):
    rng, clean = np.random.default_rng(seed), [read(CLEAN), read(BODY), read(LONG)]
    originals = [*FORMS.values(), *[BODY, LONG] * 10]
    for _ in range(100):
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
