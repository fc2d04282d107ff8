import json
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import ppmodels as pp
from ppmodels.cli.commands import app
from ppmodels.cli.long_form import read_long_form
from ppmodels.cli.table import read_cells, read_rows

CLEAN = "u,v,kind\n1.5,2,a\n-3,4e2,b\n5,0.25,a\n7,8,b\n"


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


LONG = "sequence,step,u,kind\n10,9,0.5,a\n10,10,1.5,a\n2,0,2.5,b\n3,1,3.5,a\n4,1,4.5,b\n"


def write(content, name="data.csv"):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return Path(name)


def read_tables(path, test, target):
    return read_rows(read_cells(path), test, target)


def ppmodels(*arguments):
    return CliRunner().invoke(app, arguments, catch_exceptions=False)


def simulate(rows, seed):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.normal(size=(rows, 2)).round(3), columns=["u", "v"])
    table.insert(0, "level", (table["u"] + 0.5 * rng.normal(size=rows) > 0).astype(int))
    return table


@pytest.mark.filterwarnings("ignore::ppmodels.inference.errors.ConvergenceWarning")
def test_json_agrees_with_the_library_whatever_the_order_of_the_test_columns():
    training, test = simulate(40, 0), simulate(30, 1)
    training.to_csv("training.csv", index=False)
    test[["v", "u", "level"]].to_csv("test.csv", index=False)
    done = subprocess.run(
        [
            *[sys.executable, "-m", "ppmodels", "compare", "training.csv", "--test", "test.csv"],
            *["--target", "level", "--model", "network", "--seed", "4", "--json"],
            *["--set", "hidden=3,2"],
        ],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    printed = json.loads(done.stdout, parse_constant=pytest.fail)
    held_out = test[["u", "v"]], test["level"]
    expected = pp.compare(
        pp.Network((3, 2)), training[["u", "v"]], training["level"], test=held_out, seed=4
    )
    assert (printed["rows"], printed["features"], printed["task"]) == (40, ["u", "v"], "classify")
    assert printed["backend"] == expected.backend
    assert list(printed["methods"]) == ["map", "committee"]
    for name, score in expected.methods.items():
        assert printed["methods"][name]["log_loss"] == pytest.approx(score.log_loss)
        assert printed["methods"][name]["error"] == score.error
    assert printed["verdict"]["winner"] == expected.verdict.winner
    assert printed["verdict"]["standard_error"] == pytest.approx(expected.verdict.standard_error)


def test_table_follows_the_task_folds_and_further_method():
    simulate(20, 0).to_csv("data.csv", index=False)
    options = ["--target", "level", "--task", "regress", "--folds", "2", "--also", "ensemble"]
    done = ppmodels("compare", "data.csv", "--set", "hidden=2", *options)
    assert done.exit_code == 0
    heading, table, verdict = done.stdout.strip().split("\n\n")
    assert heading == "Predicting 'level' (numeric) from 2 features.\n20 rows; scored on 2 folds."
    header, *rows = (line.split() for line in table.splitlines())
    assert header[:2] == ["method", "rmse"]
    assert [row[0] for row in rows] == ["map", "ensemble", "committee"]
    assert "nats a row" in verdict


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(",", " , "),
        CLEAN.replace("a\n", '"a"\n').rstrip(),
        "\n" + CLEAN + ",,\n\n",
    ],
)
def test_harmless_spellings_read_alike(content):
    (X, y), _ = read_tables(write(content), None, None)
    assert X.to_dict("list") == {"u": [1.5, -3, 5, 7], "v": [2, 400, 0.25, 8]}
    assert list(y) == list("abab")


def test_numbered_columns_truth_values_and_a_class_called_none():
    (X, y), _ = read_tables(write("0,1,pain\nTrue,2,None\nFALSE,4,Mild\n"), None, None)
    assert X.to_dict("list") == {"0": [1, 0], "1": [2, 4]}
    assert list(y) == ["None", "Mild"]


def test_test_labels_take_the_type_of_the_training_labels():
    test = write("u,y\n1,1\n2,2\n", "test.csv")
    _, (_, labels) = read_tables(write("u,y\n1,1\n2,2\n3,3+\n"), test, None)
    assert list(labels) == ["1", "2"]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (CLEAN, ["--test", "absent.csv"], "Cannot read absent.csv"),
        (CLEAN, ["--test", "."], "Cannot read ."),
        (CLEAN, ["--target", "sort"], "no column 'sort'. It has: u, v, kind"),
        (CLEAN, ["--test", "data.csv", "--folds", "2"], "--test or --folds"),
        (CLEAN, ["--folds", "1"], "folds must be"),
        (CLEAN, ["--task", "regress"], "numeric target"),
        (CLEAN.replace("b", "c"), ["--test", "test.csv"], "'b' is only in the test data"),
        (CLEAN.replace("v", "w"), ["--test", "test.csv"], "Column 'v' is only in the test data"),
        (CLEAN.replace("kind", "sort"), ["--test", "test.csv"], "test.csv has no column 'sort'"),
        ("", [], "data.csv is empty"),
        ("u,v,kind\n", [], "no rows"),
        (CLEAN.replace("4e2", "NaN"), [], "row 2, column 'v': 'NaN' is missing"),
        (CLEAN.replace("4e2", "inf"), [], "row 2, column 'v': 'inf'"),
        (CLEAN.replace("4e2", "1e999"), [], "row 2, column 'v': '1e999'"),
        (CLEAN.replace("4e2", ""), [], "row 2, column 'v': '' is missing"),
        (CLEAN.replace("4e2", "red"), [], "row 2, column 'v': 'red' is not a finite number"),
        (CLEAN.replace("4e2", '"1,234"'), [], "'1,234' is not a finite number"),
        (CLEAN.replace("8,b", "8,NA"), [], "row 4, column 'kind': 'NA' is missing"),
        (CLEAN.replace("b", "a"), [], "only one class, 'a'"),
        (CLEAN.replace(",a", ",1").replace(",b", ",2O"), [], "mixes numbers with text"),
        (CLEAN.partition("\n")[2], [], "looks like data"),
        ("1,2,0.5\n3,4,0.7\n5,6,0.9\n", [], "looks like data"),
        ("Results\n" + CLEAN, [], "uneven rows"),
        (CLEAN + "1,2,a,9\n", [], "uneven rows (Expected 3 fields in line 6, saw 4)"),
        (CLEAN + "1,2\n", [], "row 5, column 'kind': '' is missing"),
        (CLEAN.replace("u,", ""), [], "uneven rows"),
        (CLEAN.replace("u,", ","), [], "Column 1 of data.csv has no name"),
        (CLEAN.replace("u,", "id,"), [], "'id' of data.csv looks like a row label"),
        (CLEAN.replace("u,", "Unnamed: 0,"), [], "looks like a row label"),
        (CLEAN.replace("u,", "v,"), [], "two columns named 'v'"),
        (CLEAN.replace(",", ";"), [], "only one column, 'u;v;kind'"),
        (CLEAN.encode("utf-16"), [], "not UTF-8"),
        (CLEAN, ["--set", "hiden=3"], "For network: activation, hidden"),
        (CLEAN, ["--set", "hidden=wide", "--folds", "2"], "hidden must be"),
        (CLEAN, ["--symbols"], "for sequences"),
        (CLEAN, ["--model", "hmm"], "must have one column 'sequence'"),
        (LONG, ["--model", "network"], "holds sequences"),
        (LONG, ["--test", "test.csv"], "test.csv must have one column 'sequence'"),
        (LONG, ["--target", "step"], "cannot be the column 'step'"),
        (LONG, ["--task", "regress"], "HMM cannot regress"),
        (LONG + "2,0.0,7,b\n", [], "row 6: sequence '2' has step 0.0 twice"),
        (LONG + "2,1,7,a\n", [], "row 6: sequence '2' has both 'b' and 'a'"),
        (LONG + "2,last,7,b\n", [], "row 6, column 'step': 'last' is not a number"),
        (LONG + ",1,7,b\n", [], "row 6, column 'sequence': '' is missing"),
        (LONG + "2,1,,b\n", [], "row 6, column 'u': '' is missing"),
        (LONG + "2,1,7.O,b\n", [], "'7.O' is text among numbers"),
        ("sequence,step,kind\n1,1,a\n", [], "needs a channel and a label"),
    ],
)
def test_bad_input_exits_2_with_one_message(content, options, message):
    write(content)
    write(CLEAN, "test.csv")
    done = ppmodels("compare", "data.csv", "--json", *options)
    assert (done.exit_code, done.stdout) == (2, "")
    assert len(done.stderr.splitlines()) == 1
    assert message in done.stderr


def read_sequences(content, symbolic=None):
    (X, y), _ = read_long_form(read_cells(write(content)), None, None, symbolic)
    return [steps.to_numpy().ravel().tolist() for steps in X], y.tolist()


def test_long_form_is_read_in_the_order_of_its_steps_whatever_the_order_of_the_file(seed):
    table = pd.read_csv(write(LONG)).sample(frac=1, random_state=seed)
    shuffled = table[["u", "kind", "step", "sequence"]].rename(columns={"step": "Step"})
    for content in (LONG, shuffled.to_csv(index=False)):
        assert read_sequences(content) == ([[2.5], [3.5], [4.5], [0.5, 1.5]], list("baba"))


def test_a_lone_channel_of_text_or_of_a_few_whole_numbers_holds_symbols():
    assert read_sequences("sequence,step,base,y\ns,0,A,1\ns,1,-,1\n") == ([["A", "-"]], [1])
    whole = LONG.replace(".5", "")
    with pytest.warns(UserWarning, match="taken as symbols"):
        assert read_sequences(whole)[0][0] == ["2"]
    assert read_sequences(whole, symbolic=False)[0][0] == [2.0]


def test_a_missing_step_is_pointed_out():
    with pytest.warns(UserWarning, match="row 7: sequence '10' jumps to step 13"):
        read_sequences(LONG + "10,11,1,a\n10,13,1,a\n")


INTERRUPTED_FIT = """
import os, signal, threading
import ppmodels as pp
from ppmodels.cli.commands import main

def interrupt_and_fit(self, X, y, fit=pp.Classifier.fit):
    threading.Timer(1, os.kill, [os.getpid(), signal.SIGINT]).start()
    pp.Classifier.fit = fit
    return fit(self, X, y)

signal.signal(signal.SIGINT, signal.default_int_handler)
pp.Classifier.fit = interrupt_and_fit
main()
"""


def test_ctrl_c_during_a_fit_exits_without_a_traceback():
    simulate(500, 0).to_csv("data.csv", index=False)
    arguments = ["compare", "data.csv", "--target", "level", "--folds", "100"]
    done = subprocess.run(
        [sys.executable, "-c", INTERRUPTED_FIT, *arguments],
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert (done.returncode, done.stdout) == (128 + signal.SIGINT, "")
    assert done.stderr.endswith("Interrupted.\n")
    assert "Traceback" not in done.stderr


def test_help_does_not_load_torch():
    command = [sys.executable, "-X", "importtime", "-m", "ppmodels", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "compare" in done.stdout
    assert "typer" in imported
    assert not imported & {"torch", "pyro", "sklearn", "pandas"}
