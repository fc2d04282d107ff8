import base64
import os
import re
import shutil
import tempfile
from html import unescape
from pathlib import Path
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import sync_playwright

import ppmodels as pp

pytestmark = [
    pytest.mark.usefixtures("small_forests"),
    pytest.mark.filterwarnings("ignore::ppmodels.ConvergenceWarning"),
]
QUICK = {"folds": 2, "num_chains": 8, "num_warmup": 20, "num_samples": 10, "progress": False}
LABELS = ["<b>bold</b>", "$x$", '_"><img src=x.png>']
COLUMNS = ["<script>document.title=1</script>", "{{ 7 * 7 }} $y$"]
TARGET = "</title><i>" + "unbroken" * 12
COMMAND = "ppmodels compare '<u>.csv' --seed 7 --report " + "folder/" * 20
QUIET_BROWSER = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]


def words_in_pictures(path):
    sources = re.findall(r'src="data:image/svg\+xml;base64,([^"]+)"', path.read_text("utf-8"))
    pictures = [ElementTree.fromstring(base64.b64decode(source)) for source in sources]
    return [
        {"".join(text.itertext()).lstrip("\u200b") for text in picture.iterfind(".//{*}text")}
        for picture in pictures
    ]


def headings(path):
    return [unescape(text) for text in re.findall("<h3>(.*?)</h3>", path.read_text("utf-8"))]


@pytest.fixture(scope="module")
def comparison():
    c = np.arange(60) % 3
    X = np.array([[0, 2], [2, -1], [-2, -1]])[c] + np.random.default_rng(0).normal(size=(60, 2))
    y = pd.Series(np.array(LABELS)[c], name=TARGET)
    result = pp.compare(pp.Linear(), pd.DataFrame(X, columns=COLUMNS), y, seed=7, **QUICK)
    result.methods["committee"].diagnostics[0]["advice"] = ["Raise <b>num_samples</b>."]
    return result


@pytest.fixture(scope="module")
def report(comparison, tmp_path_factory):
    path = tmp_path_factory.mktemp("report") / "report.html"
    # The user's own style must neither reach the report nor be changed by it.
    with matplotlib.rc_context({"text.usetex": True, "svg.fonttype": "path"}):
        settings = dict(matplotlib.rcParams.copy())
        assert pp.write_report(comparison, str(path), command=COMMAND) == path
        assert dict(matplotlib.rcParams.copy()) == settings
    return path


@pytest.fixture(scope="module")
def browser():
    if (chromium := shutil.which("chromium")) is None:
        required = os.environ.get("PPMODELS_TEST_BROWSER") == "required"
        (pytest.fail if required else pytest.skip)("chromium is not on PATH")
    with sync_playwright() as playwright:
        flags = [*QUIET_BROWSER, "--disable-gpu", "--disable-quic"]
        browser = playwright.chromium.launch(executable_path=chromium, args=flags)
        yield browser
        browser.close()


@pytest.mark.long
@pytest.mark.parametrize("width", [320, 900, 1280])
def test_the_page_fits_the_screen_and_asks_for_nothing_else(browser, report, width):
    page, requests, messages = browser.new_page(viewport={"width": width, "height": 700}), [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: messages.append(message.text))  # a blocked request logs
    page.goto(report.as_uri())
    assert [url for url in requests if not url.startswith("data:")] == [report.as_uri()]
    assert messages == []
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    pictures = page.evaluate("[...document.images].map(i => [i.naturalWidth, i.width, i.alt])")
    assert len(pictures) == 9
    assert all(natural > 0 and shown >= 280 and alt for natural, shown, alt in pictures)
    verdict = page.locator(".verdict").bounding_box()
    assert verdict["y"] + verdict["height"] < 700


def test_the_page_says_what_the_comparison_does_and_labels_stay_text(browser, report, comparison):
    page = browser.new_page()
    page.goto(report.as_uri())
    sections = page.evaluate("[...document.querySelectorAll('section')].map(s => s.id)")
    assert sections == ["verdict", "scores", "folds", "plots", "diagnostics", "notes", "settings"]
    assert page.inner_text(".verdict") == str(comparison.verdict)
    assert page.locator("#notes li").all_inner_texts() == comparison.notes
    assert page.locator("#scores tbody th").all_inner_texts() == list(comparison.methods)
    losses = page.locator("td[data-name='log loss']").all_inner_texts()
    assert losses == [f"{score.log_loss:.4f}" for score in comparison.methods.values()]
    assert page.inner_text("tr.lowest th") == comparison.to_frame()["log_loss"].idxmin()
    assert page.inner_text(".cost") == comparison.verdict.cost
    folds = comparison.methods["map"].folds
    shown = page.locator("#folds tbody tr").first.locator("td").all_inner_texts()
    assert shown[2] == f"{folds['training_log_loss'].mean():.4f}"
    assert shown[4:] == [f"{loss:.4f}" for loss in folds["log_loss"]]
    worst = max(fold["r_hat"] for fold in comparison.methods["committee"].diagnostics)
    assert page.inner_text("dt:text-is('R-hat') + dd").endswith(f"{worst:.3g}")
    assert "num_samples" in page.inner_text(".advice")

    assert page.inner_text("pre") == COMMAND
    for name, value in [("seed", "7"), ("process", "Linear()"), ("numpy", np.__version__)]:
        assert page.inner_text(f"#settings dt:text-is('{name}') + dd") == value
    assert all(text in page.inner_text("#settings") for text in [*LABELS, *COLUMNS, TARGET])
    assert TARGET in page.title()
    assert page.locator("b, i, u, script").count() == 0


@pytest.mark.long
def test_labels_stay_text_in_the_pictures(report, comparison):
    differences, reliability, split, *more, single, committee, dissent = words_in_pictures(report)
    assert set(comparison.methods) <= differences
    assert {"map", "laplace", "committee"} <= reliability and {"noise", "ignorance"} <= split
    assert {"MAP network", *LABELS, *COLUMNS} <= single
    folds, overfitting, importances = more
    assert "fold" in folds and set(comparison.methods) <= overfitting and COLUMNS[1] in importances
    assert set(COLUMNS) <= committee & dissent


@pytest.mark.slow
def test_several_processes_with_vector_targets(tmp_path):
    random = np.random.default_rng(0)
    X = random.normal(size=(30, 1))
    y = pd.DataFrame(X * [1, -2] + 0.3 * random.normal(size=(30, 2)), columns=["up", "$down$"])
    processes = {"<one>": pp.Linear(prior_scale=1.0), "$two$": pp.Linear(prior_scale=2.0)}
    comparison = pp.compare(processes, X, y, methods=["map", "committee"], **QUICK)
    path = pp.write_report(comparison, tmp_path / "report.html")
    assert headings(path)[3:7] == [f"Intervals for {t}, by {p}" for p in processes for t in y]
    differences, coverage, *others = words_in_pictures(path)
    assert set(processes) <= differences and "share of targets inside it" in coverage
    assert len(others) == 2 + 3 + 8
    assert {"Committee", "$down$", "feature 0", "90% for the mean"} <= others[-1]


@pytest.mark.slow
def test_sequences_with_one_method(tmp_path):
    random, y = np.random.default_rng(0), np.arange(12) % 2
    X = [random.normal(c, 1, (random.integers(2, 5), 1)) for c in y]
    comparison = pp.compare(pp.HMM(states=1), X, y, methods=["map"], **QUICK)
    path = pp.write_report(comparison, tmp_path / "report.html")
    differences, reliability, _, _ = words_in_pictures(path)
    assert "map" in differences & reliability
    assert "<dt>sequences</dt><dd>12</dd>" in path.read_text("utf-8")


@pytest.fixture(scope="module")
def categories_only():
    X = pd.DataFrame({"colour": ["red", "blue", "green"] * 8, "size": ["S", "L"] * 12})
    y = np.random.default_rng(0).integers(2, size=24)
    return pp.compare(pp.Linear(), X, y, test=(X, y), methods=["map"], progress=False)


@pytest.mark.long
def test_a_plot_that_cannot_be_drawn_gives_its_reason(categories_only, tmp_path):
    page = pp.write_report(categories_only, tmp_path / "report.html").read_text("utf-8")
    assert "Not drawn. Boundaries need two numeric features" in page
    assert "given apart as test data" in page
    assert "<dt>folds</dt>" not in page.partition('id="settings"')[2]


@pytest.mark.long
@pytest.mark.parametrize("name", ["absent/report.html", "."])
def test_a_bad_path_does_not_lose_the_report(categories_only, tmp_path, monkeypatch, name):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with pytest.raises(OSError, match="Cannot write") as raised:
        pp.write_report(categories_only, tmp_path / name)
    spare = Path(re.search(r"The report is in (.*) instead", str(raised.value))[1])
    assert str(categories_only.verdict) in unescape(spare.read_text("utf-8"))


def test_swapped_arguments_are_refused(categories_only):
    with pytest.raises(TypeError, match="result of compare"):
        pp.write_report("report.html", categories_only)


@pytest.mark.long
def test_a_leak_is_shown_beside_the_verdict(tmp_path):
    y = np.arange(60) % 2
    X = pd.DataFrame({"answer": y + np.random.default_rng(0).random(60) / 2})
    comparison = pp.compare(pp.Linear(), X, y, methods=["map"], **QUICK)
    page = pp.write_report(comparison, tmp_path / "report.html").read_text(encoding="utf-8")
    assert page.count("gives the target away") == 1
    assert page.index("gives the target away") < page.index('id="scores"')
