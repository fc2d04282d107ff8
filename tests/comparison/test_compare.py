import json
from dataclasses import replace

import joblib
import numpy as np
import pandas as pd
import pytest
from scipy import special, stats
from sklearn import metrics

import ppmodels as pp
from ppmodels.comparison import fits
from ppmodels.comparison.sequences import check_sequences
from ppmodels.comparison.splits import stratified_folds
from ppmodels.tables.targets import choose_task, infer_task, target_frame

pytestmark = [
    pytest.mark.usefixtures("small_forests"),
    pytest.mark.filterwarnings("ignore::ppmodels.inference.errors.ConvergenceWarning"),
]

SMALL = pp.Network(hidden=(3,))
QUICK = {"num_warmup": 100, "num_samples": 50, "num_chains": 8, "progress": False}
OURS = ["map", "laplace", "committee"]
LABELS = np.array(["<b>yes</b>", "no & never"])


def logistic_rows(rows, seed):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(rng.normal(size=(rows, 2)), columns=["signal", "noise"])
    return X, LABELS[(rng.random(rows) < special.expit(3 * X["signal"])).astype(int)]


def linear_rows(rows, seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(rows, 2))
    return X, 500 + 30 * X[:, 0] + 10 * rng.normal(size=rows)


@pytest.fixture(scope="module")
def classified():
    training, (X_test, y_test) = logistic_rows(120, 0), logistic_rows(300, 1)
    test = X_test[["noise", "signal"]], y_test
    result = pp.compare(SMALL, *training, test=test, seed=3, **QUICK)
    return result, training, (X_test, y_test)


@pytest.mark.long
@pytest.mark.parametrize("method", OURS)
def test_scores_are_those_of_a_fit_to_the_training_rows_alone(classified, method):
    result, training, (X_test, y_test) = classified
    fitted = pp.Classifier(SMALL, method=method, random_state=3, **QUICK).fit(*training)
    score = result.methods[method]
    q = fitted.predict_proba(X_test)
    np.testing.assert_allclose(score.probabilities[result.tested], q, rtol=1e-9)
    assert score.log_loss == pytest.approx(metrics.log_loss(y_test, q))
    assert score.brier == pytest.approx(metrics.brier_score_loss(y_test == LABELS[1], q[:, 1]))
    assert score.error == pytest.approx(metrics.zero_one_loss(y_test, fitted.predict(X_test)))
    assert score.backend == fitted.posterior_.backend


def test_log_loss_is_near_that_of_the_true_probabilities(classified):
    result, _, (X_test, y_test) = classified
    best = -stats.bernoulli(special.expit(3 * X_test["signal"])).logpmf(y_test == LABELS[1])
    # Fitting k = 3 numbers to n = 120 rows costs χ²ₖ / 2n, and the test rows add their own error.
    cost = stats.chi2(3).ppf(0.99) / (2 * 120)
    for method in [*OURS, "linear"]:
        excess = result.methods[method].row_losses[result.tested] - best
        assert -3 * stats.sem(excess) < excess.mean() < cost + 3 * stats.sem(excess)
    assert result.methods["frequencies"].log_loss == pytest.approx(np.log(2), abs=0.02)


def test_summary_is_strict_json(classified):
    summary = json.loads(json.dumps(classified[0].to_dict(), allow_nan=False))
    assert (summary["rows"], summary["test_rows"], summary["folds"]) == (120, 300, None)
    assert (summary["features"], summary["task"]) == (["signal", "noise"], "classify")
    single, committee = (summary["methods"][name]["log_loss"] for name in ["map", "committee"])
    assert summary["verdict"]["difference"] == pytest.approx(single - committee)
    assert summary["verdict"]["winner"] in ("committee", "map", "undecided")
    assert list(summary["methods"]) == [*OURS, "frequencies", "linear", "forest", "boosting"]
    for method in summary["methods"].values():
        assert {"log_loss", "seconds", "error"} <= set(method)
    assert summary["methods"]["committee"]["diagnostics"][0]["r_hat"] > 0.9


def test_the_frame_pairs_every_method_with_the_committee(classified):
    result = classified[0]
    frame, committee = result.to_frame(), result.methods["committee"].row_losses[120:]
    assert frame["baseline"].tolist() == [False] * 3 + [True] * 4
    for name, row in frame.drop("committee").iterrows():
        gaps = result.methods[name].row_losses[120:] - committee
        assert (row["difference"], row["standard_error"]) == pytest.approx(
            (gaps.mean(), stats.sem(gaps))
        )
    with pytest.raises(ValueError, match="'bagging' is not one of the methods"):
        result.difference("map", "bagging")


def test_the_kept_restart_is_the_most_probable_and_gives_the_verdict(classified):
    result = classified[0]
    restarts = result.methods["map"].restarts
    assert len(restarts) == 8
    assert restarts["log_posterior"].is_monotonic_decreasing
    assert restarts["log_loss"][0] == pytest.approx(result.methods["map"].log_loss)
    assert restarts["difference"][0] == pytest.approx(result.verdict.difference)


def test_each_chain_is_scored_from_its_own_members(classified):
    result = classified[0]
    score, y = result.methods["committee"], result.y[120:]
    q = score.estimator.votes(result.X.iloc[120:], soft=True)[:, np.arange(300), y]
    expected = -np.log(q.reshape(8, -1, 300).mean(1)).T
    np.testing.assert_allclose(score._chain_losses[120:], expected, rtol=1e-8)


@pytest.mark.long
def test_the_settings_repeat_the_run_on_any_number_of_workers(classified):
    result, training, test = classified
    settings = {k: v for k, v in result.settings.items() if k not in ("process", "versions")}
    with joblib.parallel_config("threading"):
        again = pp.compare(SMALL, *training, test=test, n_jobs=2, progress=False, **settings)
    assert result.settings["process"] == "Network(hidden=(3,))"
    for name, score in result.methods.items():
        np.testing.assert_array_equal(again.methods[name].row_losses, score.row_losses)


@pytest.mark.long
def test_one_bar_covers_all_the_fits_and_moves_during_each(monkeypatch):
    reached, make_bar = [], fits.progress_bar

    def watched_bar(description, total, is_shown):
        bar = make_bar(description, total, is_shown)
        update = bar.update
        bar.update = lambda n: (update(n), reached.append(bar.n / total))
        return bar

    monkeypatch.setattr(fits, "progress_bar", watched_bar)
    settings = QUICK | {"progress": True}
    pp.compare(pp.Linear(), *logistic_rows(40, 0), folds=2, methods="committee", **settings)
    assert reached == sorted(reached)
    assert 0 < reached[0] < 0.3
    assert reached[-1] == pytest.approx(1)


@pytest.mark.long
def test_pure_noise_scores_near_log_two():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(700, 2)), rng.integers(2, size=700)
    result = pp.compare(SMALL, X[:200], y[:200], test=(X[200:], y[200:]), **QUICK)
    for method in OURS:
        assert result.methods[method].log_loss == pytest.approx(np.log(2), abs=0.03)


@pytest.mark.slow
def test_several_processes_are_judged_by_the_best_of_each_method():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(300, 2))
    y = X[:, 0] ** 2 + 0.3 * rng.normal(size=300) > 0.5
    processes = {"flat": pp.Linear(), "curved": SMALL}
    settings = {"test": (X[120:], y[120:]), "methods": ["map", "committee"], **QUICK}
    result = pp.compare(processes, X[:120], y[:120], **settings)
    assert list(result.methods)[:3] == ["flat: map", "flat: committee", "curved: map"]
    assert (result.verdict.map, result.verdict.committee) == ("curved: map", "curved: committee")
    flat = result.difference("flat: map", "flat: committee")
    assert result.verdicts["flat"].difference == flat.mean != result.verdict.difference
    assert "picked on the test rows" in str(result)


@pytest.mark.filterwarnings("error:X .*feature names")
@pytest.mark.long
def test_a_test_set_of_one_class_is_scored_among_all_the_classes():
    X, y = np.arange(30.0)[:, None], np.repeat(["a", "b", "c"], 10)
    test = X[12:18] + 0.5, y[12:18]
    result = pp.compare(pp.Linear(), X, y, test=test, methods=["map"], **QUICK)
    for score in result.methods.values():
        q = score.probabilities[30:]
        assert score.log_loss == pytest.approx(metrics.log_loss(test[1], q, labels=list("abc")))
    assert result.methods["frequencies"].log_loss == pytest.approx(np.log(3))
    assert result.methods["map"].error == 0
    assert result.methods["map"].estimator.predict(X[[0, 15, 29]]).tolist() == ["a", "b", "c"]
    verdict = json.loads(json.dumps(result.to_dict(), allow_nan=False))["verdict"]
    assert (verdict["winner"], verdict["difference"]) == ("undecided", None)


@pytest.mark.long
@pytest.mark.filterwarnings("error::sklearn.exceptions.DataConversionWarning")
def test_text_and_gaps_reach_every_method_and_are_noted_once():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"town": rng.choice(["Ayr", "Ely", "Rye"], 90), "age": rng.normal(size=90)})
    y = 5.0 * (X["town"] == "Ely") + rng.normal(size=90)
    X.loc[::9, "age"], X.loc[5, "town"] = np.nan, "Wick"
    result = pp.compare(pp.Linear(), X, y, folds=2, methods=["laplace"], **QUICK)
    for method in ["laplace", "linear", "forest"]:
        assert result.methods[method].rmse < 0.7 * result.methods["mean"].rmse
    assert sum("'age'" in note for note in result.notes) == 1


def test_text_and_html_show_the_scores_and_escape_labels(classified):
    result = replace(classified[0], notes=["<script>alert(1)</script>"])
    text, html = str(result), result._repr_html_()
    for score in result.methods.values():
        assert f"{score.log_loss:.4f}" in text
        assert f"<td>{score.log_loss:.4f}</td>" in html
    assert "<b>yes</b>" in text
    assert "&lt;b&gt;yes&lt;/b&gt;, no &amp; never" in html
    assert "<b>" not in html
    assert "<script>" not in html


@pytest.mark.long
def test_regression_is_scored_in_the_units_of_the_target():
    X_test, y_test = linear_rows(300, 1)
    methods = ["map", "ensemble", "committee"]
    result = pp.compare(
        SMALL, *linear_rows(120, 0), test=(X_test, y_test), methods=methods, **QUICK
    )
    noise = y_test - 500 - 30 * X_test[:, 0]
    assert list(result.methods) == [*methods, "mean", "linear", "forest", "boosting"]
    for summary in map(result.to_dict()["methods"].get, [*methods, "linear"]):
        assert summary["coverage"] == pytest.approx(0.9, abs=0.08)
        assert summary["rmse"] == pytest.approx(np.sqrt(np.mean(noise**2)), rel=0.2)
        assert summary["log_loss"] == pytest.approx(
            -stats.norm.logpdf(noise, 0, 10).mean(), abs=0.3
        )
        assert "error" not in summary


@pytest.mark.long
def test_a_row_has_no_influence_on_the_fit_that_scores_it():
    X, y = linear_rows(40, 0)
    X[::7, 1] = np.nan
    before = pp.compare(pp.Linear(prior_scale=1.0), X, y, folds=2, **QUICK)
    training, (changed, *same_fold) = stratified_folds(np.zeros(40, dtype=int), 2, seed=0)[0]
    X[changed], y[changed] = 5.0, 700.0
    after = pp.compare(pp.Linear(prior_scale=1.0), X, y, folds=2, **QUICK)
    for method in before.methods:
        old, new = before.methods[method].row_losses, after.methods[method].row_losses
        np.testing.assert_allclose(new[same_fold], old[same_fold], rtol=1e-9)
        assert (new[training] != old[training]).all()


@pytest.mark.long
def test_rare_classes_give_a_result_and_notes():
    y = np.array(["a"] * 15 + ["A"] * 13 + ["pair"] * 2 + ["lone"])
    X = pd.DataFrame({"size": np.random.default_rng(0).normal(size=31), "line": range(31)})
    result = pp.compare(pp.Linear(prior_scale=1.0), X, y, folds=5, methods=["committee"], **QUICK)
    losses = result.methods["committee"].row_losses
    assert all(np.isfinite(score.row_losses[:30]).all() for score in result.methods.values())
    assert np.isnan(losses[30])
    assert result.methods["committee"].log_loss == pytest.approx(losses[:30].mean())
    assert (result.rows, result.test_rows) == (31, 30)
    for note in ["'pair' has only 2", "'lone' has one row", "'line' counts", "'A', 'a'"]:
        assert note in str(result)


@pytest.mark.long
def test_an_unconverged_committee_warns_and_qualifies_the_verdict():
    short = QUICK | {"num_warmup": 5, "num_samples": 8, "methods": ["map", "committee"]}
    with pytest.warns(pp.ConvergenceWarning) as heard:
        result = pp.compare(SMALL, *logistic_rows(240, 0), folds=2, **short)
    assert [w.filename for w in heard if "has not converged" in str(w.message)] == [__file__]
    assert "committee did not converge" in str(result.verdict)
    assert result.to_dict()["verdict"]["converged"] is False


def test_a_probability_of_zero_is_counted_as_scikit_learn_counts_it_and_noted():
    X, X_test = np.array([[-2.0], [-1.0], [1.0], [2.0]]), np.array([[-3.0], [3.0], [4.0]])
    result = pp.compare(pp.Perceptron(), X, list("aabb"), test=(X_test, list("aba")), **QUICK)
    summary = json.loads(json.dumps(result.to_dict(), allow_nan=False))
    assert "laplace" not in summary["methods"]
    for method in map(summary["methods"].get, ["map", "committee"]):
        assert method["log_loss"] == pytest.approx(metrics.log_loss(list("aba"), [0, 1, 1]))
        assert (method["impossible_rows"], method["error"]) == (1, pytest.approx(1 / 3))
    assert "really infinite" in str(result)


@pytest.mark.slow
def test_vector_targets_are_scored_together_and_matched_by_name():
    X, y = linear_rows(60, 0)
    Y = pd.DataFrame({"high": y, "low": X[:, 1] + np.random.default_rng(1).normal(size=60)})
    test = X[40:], Y[40:][["low", "high"]]
    result = pp.compare(pp.Linear(), X[:40], Y[:40], test=test, **QUICK)
    fitted = pp.Regressor(pp.Linear(), "map", random_state=0, **QUICK).fit(X[:40], Y[:40])
    score = result.methods["map"]
    assert score.log_loss == pytest.approx(-fitted.log_predictive(X[40:], Y[40:]).mean())
    assert score.rmse**2 == pytest.approx(
        metrics.mean_squared_error(Y[40:], fitted.predict(X[40:]))
    )


@pytest.mark.slow
def test_folds_over_sequences_set_aside_those_that_cannot_be_scored():
    rng, y = np.random.default_rng(0), np.arange(30) % 2
    X = ["".join(rng.choice(["a", "b"], 5, p=[[0.9, 0.1], [0.1, 0.9]][c])) for c in y]
    X[4], X[7], X[9] = "aaz", "b" * 9, "b"
    process = pp.HMM(1, position_dependent=True)
    result = pp.compare(process, X, y, folds=2, methods=["map"], **QUICK)
    assert np.isnan(result.methods["map"].row_losses).nonzero()[0].tolist() == [4, 7]
    assert result.methods["map"].error < 0.15
    assert result.methods["linear"].error < 0.15
    assert "2 of the sequences could not be tested" in str(result)
    assert "30 sequences; scored on 2 folds" in str(result)


def test_test_sequences_are_matched_by_channel_and_refused_by_index():
    frame = pd.DataFrame({"u": [1.0, 2.0], "v": [5.0, 3.0]})
    (training, test), names = check_sequences([frame], [frame[["v", "u"]]])
    assert names == ["u", "v"] and np.array_equal(training, test)
    with pytest.raises(ValueError, match="'v' is only in the training data"):
        check_sequences([frame], [frame[["u"]]])
    with pytest.raises(ValueError, match="test data: Sequence 1 has the symbol 'c'"):
        pp.compare(pp.HMM(), ["ab", "ba"], [0, 1], test=(["a", "ac"], [0, 1]))


def test_the_task_is_one_that_the_process_can_do():
    labels = pd.DataFrame(np.arange(60) % 30)
    assert choose_task(labels, [pp.Network()])[0] == "regress"
    assert choose_task(labels, [pp.HMM()])[0] == "classify"


def test_folds_are_a_stratified_shuffled_seeded_partition(seed):
    strata = np.repeat([0, 1, 2], [53, 31, 2])
    splits = stratified_folds(strata, 5, seed)
    assert sorted(np.concatenate([test for _, test in splits])) == list(range(86))
    for training, test in splits:
        assert sorted([*training, *test]) == list(range(86))
        assert set(strata[training]) == {0, 1, 2}
        assert np.abs(np.bincount(strata[test], minlength=3) - np.array([53, 31, 2]) / 5).max() < 1
    assert list(stratified_folds(strata, 5, seed)[0].test) == list(splits[0].test)
    assert list(stratified_folds(strata, 5, seed + 1)[0].test) != list(splits[0].test)


@pytest.mark.parametrize(
    ("y", "task"),
    [
        (["a", "b"] * 10, "classify"),
        ([True, False] * 10, "classify"),
        ([1, 2, 3] * 10, "classify"),
        ([-1.0, 1.0] * 2, "classify"),
        (pd.Series([0.5, 1.5] * 10, dtype="category"), "classify"),
        (pd.Series([0, 1] * 10, dtype="Int64"), "classify"),
        ([0.5, 1.5] * 10, "regress"),
        ([3, 9, 27, 81, 243, 729], "regress"),
        (list(range(50)) * 10, "regress"),
    ],
)
def test_task_is_inferred_and_stated(y, task):
    inferred, note = infer_task(target_frame(y, len(y), "training").iloc[:, 0])
    assert inferred == task
    assert {"classify": "Assumed classification", "regress": "Assumed regression"}[task] in note


X6, Y6 = np.arange(12.0).reshape(6, 2), list("ababab")
NAMED = pd.DataFrame(X6, columns=["u", "v"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"X": X6[:, 0]}, r"shape \(rows, features\)"),
        ({"X": X6[:5]}, "5 rows but 6 targets"),
        ({"X": NAMED.replace(4.0, -np.inf)}, "'u', row 2: .* not finite"),
        ({"X": NAMED[["u", "u"]]}, "two columns named 'u'"),
        ({"y": X6, "task": "classify"}, "one column"),
        ({"y": [*"ababa", np.nan]}, "target is missing"),
        ({"y": ["a"] * 6}, "only one class, 'a'"),
        ({"y": list("abcdef")}, "most occur once"),
        ({"y": list("0101?1")}, "mixes numbers with text such as '\\?'"),
        ({"y": [2.5] * 6}, "one value in every row"),
        ({"task": "regress"}, "numeric target"),
        ({"task": "cluster"}, "'classify' or 'regress'"),
        ({"folds": 1}, "from 2 to 6"),
        ({"folds": 7}, "from 2 to 6"),
        ({"folds": 2, "test": (X6, Y6)}, "not both"),
        ({"test": X6}, "a pair"),
        ({"test": (X6[:, :1], Y6)}, "1 features, but the training data have 2"),
        ({"test": (NAMED[["u"]], Y6)}, "'v' is only in the training data"),
        ({"test": (X6, list("ababad"))}, "'d' is only in the test data"),
        ({"test": (X6[:1], Y6[:1])}, "at least two rows"),
        ({"methods": []}, "must name one of"),
        ({"methods": ["laplace"], "objective": "joint"}, "needs objective='conditional'"),
        ({"process": [SMALL, SMALL]}, "Two processes are called"),
        ({"process": [SMALL, pp.HMM()]}, "all take tables, or all take sequences"),
        ({"n_jobs": 0}, "n_jobs"),
        ({"methods": ["map", "committee", "ensembel"]}, "ensembel"),
        ({"seed": -1}, "seed"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        pp.compare(**{"process": SMALL, "X": NAMED, "y": Y6, **arguments})
