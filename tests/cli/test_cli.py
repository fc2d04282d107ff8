"""The commands, mostly in this process. tests/tables/test_reading.py covers the forms of a file."""

import csv
import errno
import io
import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from typer.testing import CliRunner

import ppmodels as pp
from ppmodels.cli.commands import app
from ppmodels.inference.parallel import cluster
from ppmodels.tables.files import pieces
from ppmodels.tables.files.safe_csv import write_csv

pytestmark = [
    pytest.mark.usefixtures("empty_folder", "small_forests"),
    pytest.mark.filterwarnings("ignore::ppmodels.inference.errors.ConvergenceWarning"),
    pytest.mark.filterwarnings("default::sklearn.exceptions.DataConversionWarning"),
]
SHORT = {"num_chains": 2, "num_warmup": 30, "num_samples": 20}
QUICK = [f"--set={name}={value}" for name, value in SHORT.items()]
LINEAR = ["--model", "linear", *QUICK]
CLEAN = "u,v,kind\n1.5,2,a\n-3,4e2,b\n5,0.25,a\n7,8,b\n"
LONG = "sequence,step,u,kind\n10,9,0.5,a\n10,10,1.5,a\n2,0,2.5,b\n3,1,3.5,a\n4,1,4.5,b\n"


def ppmodels(*arguments, status=0):
    done = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert done.exit_code == status, done.stderr
    return done


def predictions(*arguments):
    return pd.read_csv(io.StringIO(ppmodels("predict", *arguments).stdout))


def simulate(rows, seed):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame({"u": rng.normal(size=rows).round(3), "code": ["01", "1"] * (rows // 2)})
    table["kind"] = np.where(table["u"] + 0.5 * rng.normal(size=rows) > 0, "=up", "down")
    table.loc[3, "u"] = np.nan
    return table.assign(name=[f"case {row}" for row in range(rows)])


def features(table):
    return table[["u", "code"]].astype({"code": "category"})


READ = ["--target", "kind", "--categorical", "code"]


@pytest.mark.long
def test_json_agrees_with_the_library_and_is_alone_on_standard_output():
    training, test = simulate(40, 0), simulate(30, 1)
    training.to_csv("training.csv")
    test[["kind", "code", "u"]].to_csv("test.tsv", index=False, sep="\t")
    options = ["--test", "test.tsv", "--seed", "4", "--json", *READ, *LINEAR]
    done = ppmodels("compare", "training.csv", *options)
    printed = json.loads(done.stdout, parse_constant=pytest.fail)
    held_out = features(test), test["kind"]
    expected = pp.compare(
        pp.Linear(), features(training), training["kind"], test=held_out, seed=4, **SHORT
    )
    assert (printed["rows"], printed["features"]) == (40, ["u", "code"])
    assert (printed["task"], printed["backend"]) == ("classify", expected.backend)
    assert list(printed["methods"])[:3] == ["map", "laplace", "committee"]
    for name, score in expected.methods.items():
        assert printed["methods"][name]["log_loss"] == pytest.approx(score.log_loss)
    assert printed["verdict"]["standard_error"] == pytest.approx(expected.verdict.standard_error)
    assert "Read training.csv: 40 rows, 2 features." in done.stderr
    assert "dropped:    'column 1', 'name'" in done.stderr
    for words in ("Dropped column 'name'", "Missing values in 'u' (1)"):
        assert sum(note.startswith(words) for note in printed["notes"]) == 1


@pytest.mark.long
def test_several_models_and_methods_with_a_report():
    table = simulate(40, 0)
    table.assign(echo=table["kind"]).to_csv("data.csv", index=False)
    models = ["--model", "linear", "--model", "perceptron", "--set", "noise=0.5", *QUICK]
    options = ["--method", "committee", "--folds", "2", "--report", "page.html", *READ, *models]
    done = ppmodels("compare", "data.csv", *options)
    rows = [line.split("  ")[0] for line in done.stdout.splitlines() if "%" in line]
    assert rows[:2] == ["linear: committee", "perceptron: committee"]
    for text in (done.stdout, Path("page.html").read_text()):
        assert text.count("gives the target away") == 1
    assert "noise=0.5" in Path("page.html").read_text()


@pytest.mark.long
def test_the_demo_writes_the_report_after_the_result(monkeypatch):
    def failing(result, path, command):
        raise OSError(f"{path} is full after {result.rows} rows.")

    table, compare = simulate(20, 0), pp.compare
    settings = {"methods": ["committee"], "folds": 2, **SHORT}
    small = compare(pp.Linear(), features(table), table["kind"], **settings)
    monkeypatch.setattr(pp, "compare", lambda *_, **__: small, raising=False)
    monkeypatch.setattr(pp, "write_report", failing, raising=False)
    done = ppmodels("demo", "--report", "page.html", "--json", status=2)
    assert json.loads(done.stdout)["rows"] == 20
    assert done.stderr.endswith("Error: page.html is full after 20 rows.\n")


ONE_FIT = [
    "--model",
    "linear",
    "--method",
    "map",
    "--set",
    "prior_scale=1",
    "--set",
    "num_chains=1",
]


def visits():
    table = simulate(40, 0)[["u", "kind"]]
    days = pd.date_range("2024-01-01", periods=40, freq="3D")[::-1].strftime("%d/%m/%Y")
    return table.assign(day=days, patient=[f"P{row % 10}" for row in range(40)])


@pytest.mark.long
@pytest.mark.parametrize(
    ("options", "arguments", "groups"),
    [
        ([], {}, 10),
        (["--groups", "patient", "--time", "day"], {"groups": "patient", "time": "day"}, 10),
        (["--no-groups"], {"groups": False}, None),
    ],
)
def test_groups_and_time_are_as_in_the_library(options, arguments, groups):
    table = visits()
    table.to_csv("data.csv", index=False)
    done = ppmodels(
        "compare", "data.csv", "--target=kind", "--folds=2", "--json", *ONE_FIT, *options
    )
    printed, settings = json.loads(done.stdout), {"methods": ["map"], "num_chains": 1, "folds": 2}
    y = table.pop("kind")
    expected = pp.compare(pp.Linear(prior_scale=1), table, y, **settings, **arguments)
    assert (printed["groups"], printed["features"]) == (groups, expected.features)
    assert printed["methods"]["map"]["log_loss"] == pytest.approx(expected.methods["map"].log_loss)
    assert ("identifies subjects" in done.stderr) == (not options)


@pytest.mark.long
def test_a_test_file_brings_its_own_groups_and_a_fit_needs_no_identifier():
    table = visits().drop(columns="day")
    table.to_csv("data.csv", index=False)
    table.assign(patient=table["patient"] + "b", u=table["u"] + 1e-4).dropna().to_csv(
        "test.csv", index=False
    )
    done = ppmodels("compare", "data.csv", "--target=kind", "--test=test.csv", *ONE_FIT)
    assert "with 20 groups by 'patient'" in done.stdout
    ppmodels("fit", "data.csv", "--target=kind", "-o", "model", *ONE_FIT)
    assert pp.load("model").input_names_ == ["u"]


def test_a_likelihood_and_weights_reach_the_fit_and_its_intervals():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"u": rng.normal(size=40), "w": rng.integers(1, 4, 40)})
    table.assign(n=(counts := rng.poisson(np.exp(table["u"] / 2)))).to_csv("data.csv", index=False)
    fit = ["--method=map", "--set=hidden=()", "--set=prior_scale=1", "--set=num_chains=1"]
    ppmodels("fit", "data.csv", "-o", "model", "--likelihood=poisson", "--weights=w", *fit)
    found = predictions("model", "data.csv")
    expected = stats.poisson(found[["prediction"]]).ppf([0.05, 0.95])
    np.testing.assert_array_equal(found[["lower", "upper"]], expected)
    # A Poisson regression's residuals sum to zero, but for its prior.
    assert table["w"] @ (found["prediction"] - counts) == pytest.approx(0, abs=0.5)
    refused = ppmodels(
        "fit", "data.csv", "-o", "model", "--likelihood=poisson", "--model=mixture", status=2
    )
    assert "--likelihood is for --model network" in refused.stderr


def test_the_notes_on_reading_come_before_an_error_that_they_explain():
    Path("data.csv").write_text("u,region\n1.5,NA\n2,EU\n7,EU\n4,NA\n")
    said = ppmodels("fit", "data.csv", "-o", "model", status=2).stderr
    assert said.index("'NA' was taken as missing") < said.index("only one class")


def test_parquet_keeps_a_category_of_integers():
    table = simulate(40, 0)[["u", "kind"]]
    table.assign(ward=pd.Categorical([7, 8, 9, 7] * 10)).to_parquet("data.parquet")
    done = ppmodels("fit", "data.parquet", "--target=kind", "-o", "model", *ONE_FIT)
    assert "categories: 'ward'" in done.stdout


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A classifier from `fit`, and the same from the library."""
    folder, table = tmp_path_factory.mktemp("fit"), simulate(40, 0)
    table.to_csv(folder / "data.csv")
    ppmodels("fit", str(folder / "data.csv"), "-o", str(folder / "model"), *READ, *LINEAR)
    with pytest.warns(UserWarning, match="imputed"):
        twin = pp.Classifier(pp.Linear(), random_state=0, **SHORT)
        return str(folder / "model"), twin.fit(features(table), table["kind"])


@pytest.mark.long
def test_predict_agrees_with_the_library_whatever_the_columns(saved):
    model, twin = saved
    table = simulate(10, 1)
    q = twin.predict_proba(features(table))
    for columns in (table, table[["code", "u"]], table.assign(kind="?", more=1).iloc[:, ::-1]):
        columns.to_csv("new.csv", index=False)
        found = predictions(model, "new.csv")
        np.testing.assert_allclose(found[["probability_=up", "probability_down"]], q, rtol=1e-12)
    assert found["prediction"].tolist() == [["'=up", "down"][c] for c in q.argmax(1)]
    np.testing.assert_allclose(found["entropy"], stats.entropy(q, axis=1))
    members = stats.entropy(twin.votes(features(table), soft=True), axis=-1).mean(0)
    np.testing.assert_allclose(found["ignorance"], found["entropy"] - members, atol=1e-12)


def test_row_order_and_batching_change_no_prediction(saved, seed):
    table, rng = simulate(12, seed), np.random.default_rng(seed)
    table.loc[5, ["u", "code", "kind", "name"]] = None
    table.loc[6, "code"] = "new"
    table.to_csv("new.csv", index=False)
    done = ppmodels("predict", saved[0], "new.csv", "-o", "whole.csv")
    assert (done.stdout, done.stderr.count("not seen in training")) == ("", 1)
    whole = pd.read_csv("whole.csv").iloc[:, 1:]
    assert len(whole) == 12
    for rows in np.split(rng.permutation(12), [1, 2, 5]):
        table.iloc[rows].to_csv("new.csv", index=False)
        found = predictions(saved[0], "new.csv").iloc[:, 1:]
        np.testing.assert_allclose(found, whole.iloc[rows], atol=1e-12)


@pytest.mark.long
def test_a_regression_without_a_header_and_a_model_saved_from_python(seed):
    X = np.random.default_rng(seed).normal(size=(30, 2))
    y = X @ [1, -2] - 50 + X[::-1, 0] / 3
    np.savetxt("data.txt", np.column_stack([X, y]))
    np.savetxt("new.txt", X[:4])
    ppmodels("fit", "data.txt", "-o", "model", "--method", "map", "--model", "linear")
    twin = pp.Regressor(pp.Linear(), "map", random_state=0).fit(X, y)
    twin.save("twin")
    mean, std = twin.predict(X[:4], return_std=True)
    expected = np.transpose([mean, std, *stats.norm.interval(0.9, mean, std)])
    for model in ("model", "twin"):
        found = predictions(model, "new.txt")
        assert list(found) == ["prediction", "std", "lower", "upper"]
        np.testing.assert_allclose(found, expected, rtol=1e-8)
    np.savetxt("new.txt", [[0.5, 0.5], [0.5, 500]])
    assert (
        "Column '2', line 2: 500 is far outside" in ppmodels("predict", "model", "new.txt").stderr
    )


@pytest.mark.long
def test_sequences_are_predicted_in_the_order_of_the_file(seed):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame({"sequence": np.repeat(range(12), 6), "step": np.tile(range(6), 12)})
    table["base"] = np.where((rng.random(72) < 0.95) == (table["sequence"] % 2), "A", "C")
    table.assign(odd=table["sequence"] % 2).to_csv("data.csv", index=False)
    ppmodels("fit", "data.csv", "-o", "model", "--set", "states=1", *QUICK)
    Path("new.csv").write_text(
        "Base;step;sequence\n" + "".join(f"A;{n};z\nC;{n};=b\na;{n};1\n" for n in range(6, 0, -1))
    )
    found = predictions("model", "new.csv")
    assert found["sequence"].tolist() == ["z", "'=b", "1"]
    assert found["prediction"].tolist() == [1, 0, 1]


def test_text_cannot_become_a_formula_and_numbers_stay_numbers():
    cells = [
        "=1+1",
        "+A1",
        "-2+3",
        "@SUM(A1)",
        " =1",
        "\t=1",
        "a;=1",
        "a\n=1",
        "-1",
        "-2e-3",
        "a-b",
    ]
    write_csv([pd.DataFrame({"=name": cells, "value": -1.5})], Path("out.csv"))
    with open("out.csv", newline="") as file:
        header, *rows = csv.reader(file)
    assert header == ["'=name", "value"]
    assert [text for text, _ in rows] == [
        *["'=1+1", "'+A1", "'-2+3", "'@SUM(A1)", "' =1", "'\t'=1", "a;'=1", "a\n'=1"],
        *["-1", "-2e-3", "a-b"],
    ]
    assert {value for _, value in rows} == {"-1.5"}


def test_jobs_and_a_scheduler_reach_the_fit(monkeypatch):
    events = []

    @contextmanager
    def dask_cluster(address):
        events.append(address)
        yield
        events.append("closed")

    def compare(*_, n_jobs, **__):
        events.append(n_jobs)
        raise ValueError("Enough.")

    Path("data.csv").write_text(CLEAN)
    monkeypatch.setattr(cluster, "dask_cluster", dask_cluster)
    monkeypatch.setattr(pp, "compare", compare, raising=False)
    ppmodels("compare", "data.csv", "--jobs", "3", status=2)
    ppmodels("compare", "data.csv", "--scheduler", "first", status=2)
    ppmodels("fit", "data.csv", "-o", "model", "--scheduler", "second", *LINEAR)
    assert events == [3, "first", None, "second", "closed"]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("compare absent.csv", "absent.csv: It cannot be read"),
        ("compare data.csv --test .", "cannot be read"),
        ("compare data.xls", "Save it as CSV"),
        ("compare data.csv --test data.csv --folds 2", "--test or --folds"),
        ("compare data.csv --folds 1", "folds must be"),
        ("compare data.csv --seed -1", "--seed must be"),
        ("compare data.csv --jobs 0", "--jobs takes"),
        ("compare data.csv --jobs 2 --scheduler somewhere", "--jobs or --scheduler"),
        ("compare data.csv --scheduler :", "not a scheduler's address"),
        ("compare data.csv --test other.csv", "'c' is only in the test data"),
        ("compare data.csv --test long.csv", "long.csv: The data lack the columns 'v'"),
        ("compare data.csv --target u --task classify", "most occur once"),
        ("compare data.csv --set hiden=3", "For network: activation, curved_output"),
        ("compare data.csv --set hidden=wide --folds 2", "hidden must be"),
        ("compare data.csv --set num_chains=many --folds 2", "num_chains must be"),
        ("compare long.csv --set normalised=no", "takes true or false"),
        ("compare data.csv --method best --folds 2", "best"),
        ("compare data.csv --model hmm", "takes sequences in long form"),
        ("compare long.csv --model network", "holds sequences"),
        ("compare data.csv --report absent/page.html", "There is no folder"),
        ("compare data.csv --report data.csv", "would overwrite the input"),
        ("demo --report .", "is a folder"),
        ("fit data.csv -o link.csv", "would overwrite the input"),
        ("fit data.csv -o broken", "There is no folder"),
        (f"fit data.csv -o {os.devnull}", "a device"),
        ("fit data.csv -o model --set num_samples=1000000000", "num_samples"),
        ("compare data.csv --folds 2 --set num_chains=1000000000", "num_chains"),
        ("fit data.csv -o model --method best", "no method 'best'"),
        ("fit data.csv -o model --model perceptron --target u --drop kind", "cannot regress"),
        ("predict MODEL data.csv -o link.csv", "would overwrite the input"),
        ("predict MODEL data.csv -o MODEL", "would overwrite the input"),
        ("predict MODEL data.csv", "lack the columns 'code'"),
        ("predict absent data.csv", "absent"),
        ("predict data.csv data.csv", "data.csv"),
    ],
)
def test_bad_input_exits_2_with_one_message(saved, command, message):
    for name, content in [("data", CLEAN), ("long", LONG), ("other", CLEAN.replace("b", "c"))]:
        Path(f"{name}.csv").write_text(content)
    os.link("data.csv", "link.csv")
    os.symlink("absent/model", "broken")
    done = ppmodels(*(saved[0] if word == "MODEL" else word for word in command.split()), status=2)
    (line,) = done.stderr.splitlines()
    assert line.startswith("Error: ")
    assert message in line
    assert Path("data.csv").read_text() == CLEAN
    assert not Path("model").exists()


def test_ctrl_c_exits_130_with_one_line_and_no_model(monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    Path("data.csv").write_text(CLEAN)
    monkeypatch.setattr(pp.Classifier, "fit", interrupted)
    assert ppmodels("fit", "data.csv", "-o", "model", status=130).stderr == "Interrupted.\n"
    assert os.listdir() == ["data.csv"]


INTERRUPTED_FIT = """
import os, signal, threading
import ppmodels as pp
from ppmodels.cli.commands import main

def interrupt_and_fit(self, X, y, fit=pp.Classifier.fit):
    threading.Timer(1, os.kill, [os.getpid(), signal.SIGINT]).start()
    return fit(self, X, y)

signal.signal(signal.SIGINT, signal.default_int_handler)
pp.Classifier.fit = interrupt_and_fit
main()
"""


@pytest.mark.slow
def test_ctrl_c_during_sampling_exits_without_a_traceback_or_a_model():
    simulate(500, 0).to_csv("data.csv", index=False)
    arguments = ["fit", "data.csv", "-o", "model", "--set", "num_warmup=100000", *READ]
    command = [sys.executable, "-c", INTERRUPTED_FIT, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stderr) == (128 + signal.SIGINT, "Interrupted.\n")
    assert os.listdir() == ["data.csv"]


@pytest.mark.long
@pytest.mark.parametrize(
    ("arguments", "status", "unloaded"),
    [(["--help"], 0, {"torch", "sklearn", "pandas"}), (["compare", "absent.csv"], 2, {"torch"})],
)
def test_help_and_a_bad_file_do_not_wait_for_torch(arguments, status, unloaded):
    command = [sys.executable, "-X", "importtime", "-m", "ppmodels", *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == status
    assert "typer" in imported
    assert not imported & unloaded


def column_of(kind, rng, rows):
    amounts = rng.uniform(1, 3000, rows).round(1)
    if "{" in kind:
        cells = np.array([kind.format(amount) for amount in amounts], dtype=object)
    else:
        cells = rng.permutation(np.resize(np.array(kind.split("|"), dtype=object), rows))
    cells[rng.integers(rows)] = ""
    return cells


KINDS = [
    *["{}", "{} mm", "{}%", "${:,.2f}", "{:.3e}", "-{}°C"],
    *["10%|50%|control", "$10|$20|free", "1-|2-|2+", "AA|Aa|aa", "1.1|1.10|2", "1,5|2,5|x"],
    *["é|e\u0301|e", "TRUE|false", "01|02|A3", "size 'L'|a, b|say \"c\"", "10%|50%", "1a|2a"],
]


@pytest.mark.long
def test_predicting_the_training_file_equals_predicting_its_frame(seed):
    rng, separator = np.random.default_rng(seed), ",;"[seed % 2]
    kinds = rng.permutation(KINDS)
    table = pd.DataFrame({f"é\u0301 {n} ": column_of(k, rng, 40) for n, k in enumerate(kinds)})
    table.assign(y=rng.normal(size=40)).to_csv("data.csv", sep=separator, index=False)
    ppmodels("fit", "data.csv", "-o", "model", "--model", "linear", "--method", "map")
    done, model = ppmodels("predict", "model", "data.csv"), pp.load("model")
    assert "not seen" not in done.stderr
    assert len(model.feature_names_in_) == len(KINDS)
    numbers = {name for name in model.input_names_ if "=" not in name and "missing" not in name}
    assert len(numbers) == 8
    found = pd.read_csv(io.StringIO(done.stdout))["prediction"]
    versions = table.columns[list(kinds).index("1.1|1.10|2")]  # which pandas would merge
    for dtype in (str, {versions: str}):
        frame = pd.read_csv("data.csv", sep=separator, dtype=dtype)
        with pytest.warns(UserWarning, match="Missing values"):
            np.testing.assert_allclose(model.predict(frame), found, atol=1e-10)


@pytest.mark.filterwarnings("ignore")
def test_a_later_column_in_other_units_is_named_once(saved):
    table = simulate(10, 1)
    table.assign(u=table["u"] - 7).to_csv("new.csv")
    said = ppmodels("predict", saved[0], "new.csv").stderr
    assert said.count("Warning: Column 'u' lies mostly outside its range in training") == 1


@pytest.mark.long
def test_a_long_file_is_predicted_in_pieces_and_a_late_error_leaves_no_output(saved, monkeypatch):
    table = simulate(300, 1)
    table.loc[[10, 250], "u"], table.loc[[20, 260], "code"] = np.nan, ["new", "newer"]
    table.to_csv("new.csv", index=False)
    whole = ppmodels("predict", saved[0], "new.csv")
    monkeypatch.setattr(pieces, "CELLS_AT_ONCE", 30)
    monkeypatch.setattr(pieces, "FEWEST_ROWS", 70)
    done = ppmodels("predict", saved[0], "new.csv")
    assert done.stderr == whole.stderr and "in 2 of the rows: 'new', 'newer'" in done.stderr
    found, expected = (pd.read_csv(io.StringIO(each.stdout)) for each in (done, whole))
    pd.testing.assert_frame_equal(found, expected, rtol=1e-12)

    table.assign(u=table["u"].mask(table.index == 290, np.inf)).to_parquet("new.parquet")
    Path("out.csv").write_text("old")
    for output in ([], ["-o", "out.csv"]):
        failed = ppmodels("predict", saved[0], "new.parquet", *output, status=2)
        assert "row 291: 'inf' is not finite" in failed.stderr and not failed.stdout
    assert Path("out.csv").read_text() == "old" and len(os.listdir()) == 3


def test_a_failed_write_leaves_the_old_predictions(saved, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    simulate(10, 1).to_csv("new.csv")
    Path("out.csv").write_text("old")
    monkeypatch.setattr(os, "fsync", full)
    assert (
        "out.csv: No space"
        in ppmodels("predict", saved[0], "new.csv", "-o", "out.csv", status=2).stderr
    )
    assert (Path("out.csv").read_text(), sorted(os.listdir())) == ("old", ["new.csv", "out.csv"])


def test_a_model_of_format_1_reads_a_file_by_the_notes_that_it_was_saved_with():
    folder = Path(__file__).parent / "format_1"
    found = predictions(str(folder / "model.safetensors"), str(folder / "data.csv"))
    pd.testing.assert_frame_equal(found, pd.read_csv(folder / "predictions.csv"), atol=1e-12)
