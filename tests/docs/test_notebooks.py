"""Each notebook runs, and its numbers bear out what its text says.

A notebook's claims are in the function of its name, which gets one argument for each code cell.
"""

import ast
from pathlib import Path
from types import SimpleNamespace

import nbclient
import nbformat
import numpy as np
import pytest

import ppmodels as pp

FOLDER = Path(__file__).parents[2] / "notebooks"
# These take 5 to 30 s each.
STUDIES = (
    "class_probabilities",
    "committee",
    "evidence",
    "hmm",
    "inversion",
    "learning_curves",
    "missing_values",
    "modules",
    "real_data",
    "samplers",
)
NOTEBOOKS = [
    pytest.param(path.stem, marks=pytest.mark.slow if path.stem in STUDIES else ())
    for path in sorted(FOLDER.glob("*.ipynb"))
]


def read(name):
    return nbformat.read(FOLDER / f"{name}.ipynb", as_version=4)


def run(name, names):
    """The variables after each code cell, with its last expression as `shown`.

    The cells run in this process, which has already paid for the imports.
    """
    after = []
    for cell in read(name).cells:
        if cell.cell_type == "code":
            body, label = ast.parse(cell.source).body, f"{name}.ipynb, cell {len(after)}"
            last = body.pop().value if isinstance(body[-1], ast.Expr) else ast.Constant(None)
            exec(compile(ast.Module(body, []), label, "exec"), names)
            shown = eval(compile(ast.unparse(last), label, "eval"), names)
            after.append(SimpleNamespace(**names | {"shown": shown}))
    return after


def rms(values):
    return np.sqrt(np.mean(np.square(np.asarray(values))))


def class_probabilities(fits, scores):
    few, many = (scores.scores(fit)["−G, in nats"] for fit in fits.by_rows.values())
    assert many < few / 2
    error, divergence = (scores.shown[column] for column in scores.shown)
    assert error["1 unit"] < 0.005
    assert max(divergence["4 units"], divergence["8 units"]) < divergence["1 unit"] / 4


def committee(compared, fits, _, gap, diagnostics):
    scores = compared.result.methods
    assert scores["committee"].log_loss < min(scores[name].log_loss for name in ("map", "forest"))
    assert scores["committee"].calibration_error < 0.05
    _, spread = fits.committee.predict_proba([[0.0, 1.0], [-2.0, -1.0]], return_std=True)
    assert spread[1, 1] > 2 * spread[0, 1]
    _, (among_rows, *elsewhere) = gap.regressor.predict([[-2.0], [0.0], [5.0]], return_std=True)
    assert min(elsewhere) > 1.2 * among_rows
    assert diagnostics.shown["r_hat"] < 1.2


def decisions(cells, space, _, votes):
    assert list(cells.shown["answer"]) == ["0111", "0101", "1110", "1111"]
    assert list(cells.shown.iloc[:, 1:].idxmax()) == ["marginal", "joint", "at_least"]
    assert cells.shown["all right"]["at_least"] == 0
    assert list(space.shown.iloc[:, 1:].idxmax()) == ["marginal", "joint", "at_least"]
    shares = [votes.concepts.shares(votes.day, vote)[0, 1] for vote in ("mitchell", "bayes")]
    assert shares == pytest.approx([3 / 5, 7 / 15])


def evidence(ranked, scored, relevance, _):
    table = ranked.ranking.to_frame()
    small, large = ["linear", "1 hidden"], ["3 hidden", "12 hidden"]
    for column in ("log_evidence", "log_likelihood"):
        assert table[column][large].min() > table[column][small].max() + 20
    assert table["log_evidence"].idxmax() == "3 hidden"
    assert table["log_likelihood"].idxmax() == "12 hidden"
    assert table["well_determined"]["12 hidden"] < 0.75 * table["weights"]["12 hidden"]
    assert max(scored.losses[2:]) < min(scored.losses[:2])
    assert relevance.shown["dose"] > 0.9


def gibbs(fitted, layers, exact, _):
    truth = fitted.truth.head(fitted.data.x, fitted.data.theta).probs
    assert rms(fitted.committee.predict_proba(fitted.data.X) - truth.numpy()) < 0.15
    before, after = (
        pp.webb_lowe(layers.rbf.potentials(layers.x, theta), layers.c, layers.c.var(correction=0))
        for theta in (layers.start, layers.trained)
    )
    assert before < 0.95 < after <= 1
    assert exact.head.effective_sample_size.min() > 500
    costs = [exact.exact.cost_of_dropping_z(exact.one_bump(weight))[0] for weight in (0.5, 2.0)]
    assert costs == pytest.approx([-0.0425, -0.482], rel=0.02)


def hmm(_, fitted, states):
    assert np.corrcoef(fitted.truth, fitted.mean[:, 1])[0, 1] > 0.9
    staying = states.shown.diagonal(axis1=1, axis2=2)
    np.testing.assert_allclose(staying, [[0.85, 0.85], [0.4, 0.4]], atol=0.1)
    np.testing.assert_allclose(np.sort(states.levels), [-1, 1], atol=0.2)


def inversion(simulated, fitted, _, checked, __, again, strange):
    for name, value in simulated.truth.items():
        assert abs(fitted.shown["mean"][name] - value) < 3 * fitted.shown["sd"][name]
    table = checked.check.to_frame()
    assert table["within_90"].between(0.85, 0.97).all()
    assert table["error"]["length"] < 0.1 < table["error"]["drag"] < 0.6
    assert (abs(again.films.mean(0) - again.observed["film"]) < 3 * again.films.std(0)).all()
    assert "unlike anything" in str(strange.caught[0].message)
    assert strange.nats["pushed"] > 2 * strange.nats["real"]


def learning_curves(theory, trained, queried):
    curves = theory.curves
    assert (abs(curves["error"] - curves["theory"]) < 4 * curves["standard_error"] + 0.005).all()
    distances = trained.shown
    assert distances["drawn"].is_monotonic_decreasing
    assert distances["drawn"][401] < distances["trained"][401]
    chosen, random = (line.get_ydata()[-1] for line in queried.ax.lines[::-1])
    assert chosen < random - 3


def linear(inverted, learnt, few, checked):
    errors = inverted.optimal(inverted.data.X).numpy() - inverted.data.y
    np.testing.assert_allclose(errors.var(0), inverted.optimal.covariance.diagonal(), rtol=0.15)
    assert learnt.distances[-1] < learnt.distances[0] / 4
    assert min(few.std[0], few.std[-1]) > 1.1 * few.std.min()
    exact, drawn = checked.exact, checked.drawn
    sd = exact.covariance[0, 0].sqrt().item()
    assert checked.weight.mean().item() == pytest.approx(exact.weight.item(), abs=0.15 * sd)
    assert checked.weight.std().item() == pytest.approx(sd, rel=0.1)
    assert abs(drawn.log_evidence - exact.log_evidence) < 4 * drawn.log_evidence_error


def missing_values(inputs, labels):
    for scores in (inputs.shown, labels.shown):
        others = scores["log loss"].drop("summed out")
        assert scores["log loss"]["summed out"] < 0.85 * others.min()
    assert inputs.shown["errors"].idxmin() == "summed out"
    summed, imputed, dropped = labels.shown["errors"]
    assert abs(summed - imputed) < 0.01 and summed < dropped / 3


def mixture(_, fitted, folded):
    probability, near = fitted.committee.predict_proba(fitted.train.X, return_std=True)
    assert rms(probability - fitted.train.posterior.probs.numpy()) < 0.15
    assert fitted.spread.mean() > 1.5 * near.mean()
    at_zero = folded.density[:, 20]
    peaks = (at_zero[1:-1] > np.maximum(at_zero[:-2], at_zero[2:])) & (at_zero[1:-1] > 0.2)
    assert peaks.sum() == 3


def modules(built, fitted, clean, _, rotated, member):
    assert sum(value.numel() for value in built.net.parameters()) == 830
    assert fitted.shown < 1
    loss, accuracy, confidence = (clean.shown[column] for column in clean.shown)
    assert accuracy.between(0.965, 0.99).all()
    assert loss.idxmax() == "exact committee" and confidence["exact committee"] < 0.94
    assert loss["committee"] == pytest.approx(loss["deep ensemble"], abs=0.02)
    turned = rotated.turned.unstack()
    assert (turned["accuracy"][45] < 0.3).all() and (turned["confidence"][45] > 0.55).all()
    assert (turned["confidence"].idxmax()[[30, 45, 60]] == "MAP network").all()
    excess = turned["log loss"] - turned["log loss"].loc["exact committee"]
    assert (excess.loc["MAP network", [30, 45, 60]] > 0.3).all()
    assert (excess.loc["committee", [45, 60]] > 0).all()
    assert member.shown


def real_data(first, priors, digits):
    scores = first.shown.methods
    assert scores["committee"].log_loss < scores["frequencies"].log_loss / 2
    assert list(priors.study.to_frame()["winner"]) == ["map", "committee"]
    assert np.ptp(digits.restarts["log_loss"]) > 0.03
    assert digits.restarts["log_posterior"].is_monotonic_decreasing
    assert digits.result.methods["map"].log_loss == pytest.approx(digits.restarts["log_loss"][0])


def samplers(standard, longer, centring, modes, own, calibrated):
    table = standard.study.to_frame().unstack()
    assert not table["biased"][["nuts", "mams"]].any(axis=None) and table["biased"]["mclmc"].any()
    efficiency = table["ess_per_1000_gradients"]
    assert (efficiency["mams"] > efficiency["nuts"]).mean() > 0.5
    assert efficiency["nuts"]["collinear"] > 100 * efficiency["mclmc"]["collinear"]
    assert table["ess"].loc["heavy_tails"].max() < 1000
    assert not table["converged"].loc["two_modes"].any()
    middle = {name: errors[1] for name, errors in longer.errors.items()}
    assert middle["nuts"] < middle["mclmc, shorter steps"] < middle["mclmc"] / 2
    error = centring.shown.to_frame()["error"].unstack()
    assert (error["default"] < error["as written"] / 3).all()
    error = modes.modes.to_frame()["error"]["two_modes"]
    assert error["smc"] < 0.05 < error["nuts"]
    assert list(own.shown.to_frame()["biased"]) == [False, False, False, True, True]
    assert [each.is_calibrated for each in calibrated.results.values()] == [True, False]


@pytest.mark.long
@pytest.mark.parametrize("name", NOTEBOOKS)
def test_the_notebook_shows_what_it_claims(name, fresh_start):
    claims = globals()[name]
    claims(*run(name, fresh_start))


@pytest.mark.slow
def test_a_notebook_runs_in_a_real_kernel(tmp_path, monkeypatch):
    """`make notebooks` runs them all in this way."""
    monkeypatch.delenv("MPLBACKEND", raising=False)
    notebook = nbclient.execute(read("decisions"), cwd=tmp_path, timeout=600)
    printed = "".join(output.get("text", "") for output in notebook.cells[-1].outputs)
    assert "bayes: stay, 47% for swim" in printed
