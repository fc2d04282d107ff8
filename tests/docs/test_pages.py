"""Every page of the manual runs as a reader would run it, and its links lead somewhere."""

import re
import shlex
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import unquote, urlsplit

import numpy as np
import pytest
import torch
from distributed import LocalCluster
from markdown_it import MarkdownIt
from scipy import stats
from sklearn.datasets import load_iris
from targets import assert_moments
from typer.testing import CliRunner

import ppmodels as pp
from ppmodels.cli.commands import app

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
ANY_SCHEDULER = "tcp://HOST:8786"


def parse(page):
    return MarkdownIt().enable("table").parse(page.read_text("utf-8"))


def steps(page):
    """A page's Python blocks and `ppmodels` commands, in order, as (kind, line, text)."""
    for block in parse(page):
        if block.type not in ("fence", "code_block"):
            continue
        if block.info == "python":
            yield "python", block.map[0] + 1, block.content
            continue
        where = f"{page.name}, line {block.map[0] + 1}"
        is_python = block.info.startswith("py") or re.search(r"\bpp\.\w", block.content)
        assert not is_python, f"{where}: Python belongs in a ```python block, where it is run"
        for command in re.findall(r"^(?:\$ )?(ppmodels .*)", block.content, re.MULTILINE):
            yield "shell", block.map[0], command


def write_tables():
    """The files that the manual's commands name."""
    iris = load_iris(as_frame=True)
    table = iris.data.assign(species=iris.target_names[iris.target])
    table[::5].to_csv("data.csv", index=False)
    iris.data[1::30].to_csv("new.csv", index=False)


def run_command(command):
    _, *words = shlex.split(command, comments=True)
    outputs = [Path(words[words.index(flag) + 1]) for flag in ("-o", "--report") if flag in words]
    result = CliRunner().invoke(app, words, catch_exceptions=False)
    assert result.exit_code == 0, f"{command}\n{result.output}"
    assert all(path.stat().st_size for path in outputs)


@contextmanager
def with_a_scheduler(text):
    """The text, with a cluster in this process for the one that it leaves to the reader."""
    if ANY_SCHEDULER not in text:
        yield text
        return
    with LocalCluster(
        n_workers=1,
        threads_per_worker=2,
        processes=False,
        protocol="tcp",
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        silence_logs=50,
    ) as cluster:
        yield text.replace(ANY_SCHEDULER, cluster.scheduler_address)


def run(page, names):
    for kind, line, written in steps(page):
        with with_a_scheduler(written) as text:
            if kind == "python":
                exec(compile("\n" * line + text, str(page), "exec"), names)
            elif not text.startswith("ppmodels demo"):  # the installed package's test runs that
                if not Path("data.csv").exists():
                    write_tables()
                run_command(text)


def check_sampling(page):
    """Given the spread, the rest is a linear model, so one integral gives the exact posterior."""
    design = np.column_stack([page["hours"], np.eye(4)[page["school"]]])

    def exact(y):
        parts = []
        for log_spread in np.linspace(-3, 3, 61):
            prior = np.diag([4, *[np.exp(2 * log_spread)] * 4])
            marginal = stats.multivariate_normal(cov=design @ prior @ design.T + np.eye(40) / 4)
            covariance = np.linalg.inv(4 * design.T @ design + np.linalg.inv(prior))
            mean = 4 * covariance @ design.T @ y
            weight = marginal.pdf(y) * stats.norm(0, 0.5).pdf(log_spread)
            parts.append((weight, mean, mean**2 + covariance.diagonal()))
        weights, *moments = zip(*parts, strict=True)
        mean, square = (np.average(x, 0, weights) for x in moments)
        return mean, np.sqrt(square - mean**2)

    page["by_pyros_names"] = page["mcmc"].posterior
    for name in ("posterior", "longer", "loaded", "refitted", "by_pyros_names"):
        samples, y = page[name].samples, page["retest" if name == "refitted" else "score"]
        assert page[name].backend == "native" and page[name].diagnostics["converged"]
        draws = torch.cat([samples["slope"][..., None], samples["effect"]], -1)
        assert_moments(draws, *exact(y.double().numpy()))
    assert page["prior"]["score"].shape == (1, 1000, 40)
    old, new = page["drawn"]["score"].std((0, 1))
    assert 0.5 < old < 0.6 and new > 2 * old
    assert page["log_predictive"].shape == (2,)


def check_samplers(page):
    for name, columns in (("posterior", 40), ("own", 1)):
        x, y = page["x"][:, :columns].double().numpy(), page["y"].double().numpy()
        covariance = np.linalg.inv(4 * x.T @ x + np.eye(columns) / 4)
        mean, sd = 4 * covariance @ x.T @ y, np.sqrt(covariance.diagonal())
        assert page[name].backend == "native" and page[name].diagnostics["converged"]
        assert_moments(page[name].samples["weights"][..., :4], mean[:4], sd[:4])
    assert page["posterior"].statistics["n_steps"].mean() < 12
    assert page["posterior"].diagnostics["warmup"] < 400


def check_models(page):
    assert (page["change"] == 3).double().mean() > 0.9
    assert page["smoothed"].diagnostics["converged"]


def check_tutorial(page):
    result, plain = page["result"], page["plain"]
    assert result.verdict.winner == "committee"
    assert page["G"]["map"].value < page["G"]["committee"].value < 0
    assert page["spread"][0, 1] < 0.1 < 0.3 < page["spread"][1, 1]
    assert abs(plain.verdict.difference) < 0.02 < result.verdict.difference
    assert page["loaded"].predict_proba(page["readings"]) == pytest.approx(page["probability"])


def check_decisions(page):
    assert "".join(page["choice"].labels) == "1111"
    assert page["choice"].probability == pytest.approx(0.55)


def check_own_process(page):
    test = page["test"]
    guessing = -np.log(np.bincount(test.y)[test.y] / len(test.y)).mean()
    information = guessing - pp.cross_entropy(test.posterior, test.X, test.y).value
    for name in ("network", "committee", "generative"):
        assert page[name].posterior_.backend == "native"
        assert -information / 3 < pp.relative_entropy(page[name], test.X, test.posterior).value < 0
    assert page["network"].posterior_.diagnostics["priors"] == "set by cross-validation"
    assert page["spread"].mean() > 0.01
    expected = pp.cross_entropy(page["committee"], test.X, test.y).value
    assert page["result"].methods["committee"].log_loss == pytest.approx(expected)


def check_objective(page):
    test = page["test"]
    G = {k: pp.relative_entropy(q, test.X, test.posterior).value for k, q in page["guides"].items()}
    assert min(G["own family"], G["another family"]) > -0.02
    assert G["too simple"] < -0.3


def check_inversion(page):
    assert page["draws"].abs().median() == pytest.approx(2**0.5, abs=0.05)
    assert (page["draws"] > 0).float().mean() == pytest.approx(0.5, abs=0.1)
    assert 5 < page["rough"].invalid["RuntimeError: the solver gave up"] < 40
    assert page["check"].is_calibrated
    assert -0.1 < page["corrected"].G.value < 0
    assert page["posterior"].samples["c"].mean(1).sign().unique().tolist() == [-1, 1]


CHECKS = {
    "decisions": check_decisions,
    "inversion": check_inversion,
    "models": check_models,
    "objective": check_objective,
    "own_process": check_own_process,
    "samplers": check_samplers,
    "sampling": check_sampling,
    "tutorial": check_tutorial,
}


@pytest.mark.long
@pytest.mark.filterwarnings("error::ppmodels.FallbackWarning")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_page_runs(page, fresh_start, request):
    if page.stem not in CHECKS:
        request.getfixturevalue("roughly")
    run(page, fresh_start)
    if page.stem in CHECKS:
        CHECKS[page.stem](fresh_start)


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("```python\nx = 1\n```\n\n```python\nx / 0\n```", ZeroDivisionError),
        ("- In a list:\n\n  ```python\n  1 / 0\n  ```", ZeroDivisionError),
        ("Indented:\n\n    pp.compare(model, X, y)", AssertionError),
        ("```py\nx = 1\n```", AssertionError),
        ("Shell:\n\n    ppmodels fit absent.csv -o model", AssertionError),
    ],
)
def test_a_page_that_cannot_run_fails(text, error, empty_folder):
    Path("page.md").write_text(text)
    with pytest.raises(error):
        run(Path("page.md"), {})


def anchors(page):
    """GitHub's names for the page's headings."""
    tokens = parse(page)
    titles = [tokens[i + 1].content for i, each in enumerate(tokens) if each.type == "heading_open"]
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


def links(page):
    for block in parse(page):
        for each in block.children or ():
            if target := each.attrs.get("href") or each.attrs.get("src"):
                yield urlsplit(target)


@pytest.mark.parametrize(
    "page", [*PAGES, ROOT / "benchmarks/README.md"], ids=lambda page: str(page.relative_to(ROOT))
)
def test_every_relative_link_resolves(page):
    def resolves(link):
        target = page.parent / unquote(link.path) if link.path else page
        return target.exists() and (not link.fragment or unquote(link.fragment) in anchors(target))

    assert [link.geturl() for link in links(page) if not link.scheme and not resolves(link)] == []
