"""Groups, copies, splitters, time, weights and the user's baselines, mostly through `compare`."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn import metrics, model_selection
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.svm import LinearSVC

import ppmodels as pp
from ppmodels.comparison.groups import find_copies
from ppmodels.comparison.pairing import Pairing
from ppmodels.comparison.plan import Plan
from ppmodels.comparison.splits import Split, grouped_folds
from ppmodels.tables.subjects import find_subjects

pytestmark = [
    pytest.mark.usefixtures("small_forests"),
    pytest.mark.filterwarnings("ignore::ppmodels.ConvergenceWarning"),
]
RNG = np.random.default_rng(0)
X = pd.DataFrame(RNG.normal(size=(60, 2)), columns=["u", "v"])
Y = (X["u"] + 0.5 * RNG.normal(size=60) > 0).to_numpy(dtype=int)
SUBJECTS = RNG.permutation(60) // 4


def compare(X=X, y=Y, **settings):
    process = pp.Linear(prior_scale=1.0)
    return pp.compare(process, X, y, methods=["map"], num_chains=1, progress=False, **settings)


def planned(X=X, y=Y, **settings):
    """The rows and splits, with nothing fitted."""
    return Plan.of(pp.Linear(), X, y, **settings).data


def keeps_apart(data, groups):
    return not any(np.isin(groups[test], groups[training]).any() for training, test in data.splits)


def test_groups_by_value_by_name_and_by_default_give_the_same_folds():
    named = X.assign(patient_id=SUBJECTS)
    found = [planned(groups=SUBJECTS), planned(named, groups="patient_id"), planned(named)]
    for data in found:
        assert keeps_apart(data, SUBJECTS) and data.test_rows == 60
        assert data.features == ["u", "v"]
        assert data.splits[0].test.tolist() == found[0].splits[0].test.tolist()
    assert any("'patient_id' identifies subjects" in note for note in found[2].notes)
    off = planned(named, groups=False)
    assert off.groups is None and "patient_id" in off.features and not keeps_apart(off, SUBJECTS)


def test_grouped_folds_are_even_and_spread_a_rare_class(seed):
    groups = np.repeat(np.arange(30), np.arange(30) % 5 + 1)
    strata = np.isin(groups, [3, 8, 14]).astype(int)
    splits = grouped_folds(strata, groups, 3, seed)
    assert all(strata[test].any() and abs(len(test) - 30) <= 2 for _, test in splits)


@pytest.mark.parametrize(
    ("name", "values", "is_plain"),
    [
        ("id", SUBJECTS, True),
        ("Subject", [f"M{n:02}" for n in SUBJECTS], True),
        ("patientNo", SUBJECTS, True),
        ("scan_id", SUBJECTS % 15 * 2 + Y, True),  # it settles the target
        ("store_id", SUBJECTS, False),
        ("age", SUBJECTS, False),
        ("PID", SUBJECTS % 7, False),
        ("child_num", SUBJECTS * (np.arange(60) % 2), False),
        ("id", np.arange(60), False),
        ("id", SUBJECTS / 8, False),
        ("patient", SUBJECTS % 2, False),
        ("subject", np.array(list("abcdefghijklmno"))[SUBJECTS], False),
    ],
)
def test_only_a_plain_identifier_is_taken_for_one(name, values, is_plain):
    assert find_subjects(X.assign(**{name: values}), Y)[0] == (name if is_plain else None)


@pytest.mark.long
def test_copies_stay_in_one_fold_and_teach_nothing():
    rng = np.random.default_rng(0)
    x, y = np.tile(rng.normal(size=(40, 4)), (3, 1)), np.tile(rng.integers(2, size=40), 3)
    result = compare(x, y, folds=2)
    assert keeps_apart(result, np.arange(120) % 40) and result.methods["forest"].error > 0.3
    assert result.verdict.recommended == "frequencies"
    assert "80 of the rows are copies" in str(result)
    assert planned(x, y, groups=False).groups is None
    assert planned(x[np.arange(120) % 3], np.arange(120) % 3 % 2, folds=2).test_rows == 120
    assert planned(x[np.arange(120) % 4], np.arange(120) % 2).folds == 4


def test_copies_are_told_from_rows_that_agree_by_chance(seed):
    rng = np.random.default_rng(seed)
    for rows, columns in [(100, 2), (400, 6), (300, 11)]:
        x = pd.DataFrame(rng.integers(2, size=(rows, columns)))
        assert find_copies(x, ((x[0] ^ x[1]) ^ (rng.random(rows) < 0.1)).to_numpy()) is None
    y = rng.integers(2, size=300)
    assert find_copies(pd.concat([x] * 3), np.tile(y, 3)) is not None
    ages = pd.DataFrame(rng.integers(20, 80, 300))
    assert find_copies(ages, y) is None
    numbered = pd.concat([X, X[:5]]).assign(id=range(65))
    assert find_copies(numbered, np.r_[Y, Y[:5]])[60:].tolist() == [0, 1, 2, 3, 4]


def test_what_a_test_set_or_a_splitter_shares_with_training_is_counted():
    assert "20 of the 20 test rows also occur" in planned(test=(X[:20], Y[:20]))._cautions[0]
    assert not planned(test=(X[:20], 1 - Y[:20]))._cautions
    shared = planned(groups=np.arange(60) % 5, folds=model_selection.KFold(3))
    assert "60 of the 60 test rows share a group" in shared._cautions[0]
    named = X.assign(id=np.arange(60) // 3)
    apart = planned(named[:42], Y[:42], test=(named[42:], Y[42:]))
    assert not apart._cautions and len(set(apart.groups[42:])) == 6


@pytest.mark.long
@pytest.mark.parametrize(
    "splitter",
    [
        model_selection.TimeSeriesSplit(2),
        model_selection.ShuffleSplit(2, test_size=0.4, random_state=0),
    ],
)
def test_a_splitter_and_a_baseline_score_as_in_scikit_learn(splitter):
    own = LogisticRegression(C=0.1)
    result = compare(folds=splitter, baselines={"mine": own})
    scores = model_selection.cross_validate(
        own, X, Y, cv=splitter, scoring="neg_log_loss", return_train_score=True
    )
    mine = result.methods["mine"]
    np.testing.assert_allclose(mine.folds["log_loss"], -scores["test_score"])
    np.testing.assert_allclose(mine.folds["training_log_loss"], -scores["train_score"])
    assert mine.log_loss == pytest.approx(-scores["test_score"].mean())
    gap = result.difference("mine", "map").mean
    assert gap == pytest.approx(mine.log_loss - result.methods["map"].log_loss)
    tested = np.unique([test for _, test in splitter.split(X)])
    assert np.isfinite(mine.row_losses).nonzero()[0].tolist() == tested.tolist()
    assert json.loads(json.dumps(result.to_dict()))["settings"]["folds"] == repr(splitter)


def test_a_splitter_is_given_the_groups():
    data = planned(groups=SUBJECTS, folds=model_selection.LeaveOneGroupOut())
    assert data.folds == 15 and keeps_apart(data, SUBJECTS)


@pytest.mark.long
def test_a_class_that_a_fold_never_saw_is_not_scored_there(tmp_path):
    y = np.array(["b", "c"])[Y]
    y[[30, 31, 50]] = "a"
    result = compare(y=y, folds=model_selection.TimeSeriesSplit(2))
    score = result.methods["map"]
    assert np.isnan(score.row_losses[[30, 31]]).all() and np.isfinite(score.row_losses[50])
    assert "2 of the test rows, of 'a', were not scored" in str(result)
    assert score.estimator.classes_.tolist() == ["b", "c"]
    np.testing.assert_allclose(
        score.probabilities[20:30, 1:], score.estimator.predict_proba(X[20:30])
    )
    assert result.importances().index.tolist() == ["u", "v"]


@pytest.mark.parametrize("form", ["%Y-%m-%d", "%d/%m/%Y", "%b %d, %Y %H:%M", None])
def test_time_trains_on_earlier_rows_only(form):
    days = pd.Series(pd.Timestamp("2023-12-01") + pd.to_timedelta(9 * SUBJECTS, "D"))
    data = planned(X.assign(day=days.dt.strftime(form) if form else days), time="day", folds=3)
    assert data.folds == 3 and data.features == ["u", "v"]
    assert all(days[training].max() < days[test].min() for training, test in data.splits)


@pytest.mark.long
def test_a_baseline_gets_the_table_itself_or_else_its_encoding():
    table = X.assign(town=np.array(["Ayr", "Ely"])[Y])
    pipeline = make_pipeline(
        make_column_transformer((OneHotEncoder(), ["town"])), LinearRegression()
    )
    y = 3.0 * Y + np.random.default_rng(1).normal(0, 0.1, 60)
    result = compare(table, y, folds=2, baselines={"towns": pipeline, "bare": LinearRegression()})
    for name in ("towns", "bare"):
        assert result.methods[name].log_loss == pytest.approx(stats.norm(0, 0.1).entropy(), abs=0.3)


def test_one_wild_target_is_named_and_does_not_hide_what_was_learnt():
    y = 3 * X["u"].to_numpy() + np.random.default_rng(1).normal(0, 0.1, 60)
    y[59] += 5
    result = compare(X[:30], y[:30], test=(X[30:], y[30:]))
    assert result.methods["map"].log_loss > result.methods["mean"].log_loss
    assert result.verdict.recommended != "mean" and "row at position 59" in str(result)


@pytest.mark.long
def test_a_weight_of_three_is_the_row_three_times():
    weights = np.arange(60) % 4
    rows, own = np.repeat(np.arange(60), weights), {"mine": make_pipeline(LogisticRegression())}
    halves = [(np.arange(30), np.arange(30, 60)), (np.arange(30, 60), np.arange(30))]
    weighted = compare(sample_weight=weights, folds=halves, baselines=own)
    halves = [[np.isin(rows, part).nonzero()[0] for part in split] for split in halves]
    repeated = compare(X.iloc[rows], Y[rows], folds=halves, baselines=own)
    for name in ("map", "frequencies", "linear", "mine"):
        for key in ("log_loss", "error", "brier", "calibration_error"):
            one, other = (getattr(each.methods[name], key) for each in (weighted, repeated))
            assert one == pytest.approx(other, rel=1e-3)
    gaps = [each.difference("map", "frequencies") for each in (weighted, repeated)]
    assert gaps[0] == pytest.approx(gaps[1], rel=0.01)
    q = weighted.methods["forest"].probabilities[rows]
    assert weighted.methods["forest"].log_loss == pytest.approx(metrics.log_loss(Y[rows], q))


@pytest.mark.long
def test_counts_are_scored_as_probabilities_by_every_method():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(500, 1))
    truth = stats.poisson(np.exp(0.8 * x[:, 0] - 1))
    y = truth.rvs(random_state=rng)
    processes = {
        "counts": pp.Network((), prior_scale=1.0, likelihood="poisson"),
        "normal": pp.Linear(prior_scale=1.0, likelihood="normal"),
    }
    settings = {"task": "regress", "methods": ["map"], "num_chains": 1, "progress": False}
    result = pp.compare(processes, x[:300], y[:300], test=(x[300:], y[300:]), **settings)
    for name in ("counts: map", "linear"):
        best = -truth.logpmf(y)[300:].mean()
        assert result.methods[name].log_loss == pytest.approx(best, abs=0.03)
    assert all((score.row_losses[300:] > 0).all() for score in result.methods.values())
    normal = stats.norm(*result.methods["normal: map"].estimator.predict(x, return_std=True))
    masses = normal.cdf(y + 0.5) - (y > 0) * normal.cdf(y - 0.5)
    np.testing.assert_allclose(
        result.methods["normal: map"].row_losses[300:], -np.log(masses[300:]), atol=0.01
    )


@pytest.mark.parametrize("sizes", [[30] * 3, [5] * 8, [1] * 20 + [40, 60], [4] * 80])
def test_two_standard_errors_are_rarely_passed_by_chance_whatever_the_groups(sizes, seed):
    rng, groups = np.random.default_rng(seed), np.repeat(np.arange(len(sizes)), sizes)
    pairing = Pairing.of([Split(np.arange(0), np.arange(len(groups)))], groups=groups)
    gaps = rng.normal(size=(400, len(sizes)))[:, groups] + rng.normal(size=(400, len(groups)))
    assert np.mean([pairing.difference(each, 0 * each).is_clear for each in gaps]) < 0.09


def test_folds_widen_the_standard_error_as_nadeau_and_bengio_do():
    gaps, rows = np.tile(np.random.default_rng(0).normal(size=40), 5), np.arange(200)
    splits = [Split(*pair) for pair in model_selection.KFold(5).split(rows)]
    found = Pairing.of(splits).difference(gaps, 0 * gaps).standard_error
    assert found == pytest.approx(stats.sem(gaps) * np.sqrt(5 * (1 / 5 + 40 / 160)))
    assert Pairing.of(splits * 3).difference(gaps, 0 * gaps).standard_error == pytest.approx(found)
    unlucky = Pairing.of(splits).difference(gaps + 5 * (rows < 40), 0 * gaps)
    assert not unlucky.is_clear


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"groups": "ward"}, "'ward' is not a column"),
        ({"groups": SUBJECTS[:7]}, "each of the 60 rows"),
        ({"groups": np.where(Y, 1, np.nan)}, "groups is missing at position"),
        ({"groups": np.zeros(60)}, "number of groups, 1"),
        ({"groups": SUBJECTS % 3, "folds": 4}, "number of groups, 3"),
        ({"groups": Y}, "Fewer than two rows can be tested"),
        ({"folds": 2.5}, "whole number, a splitter"),
        ({"folds": [([0, 1, 2], [2, 3])]}, "both trains on row 2"),
        ({"folds": [([0, 1], [99])]}, "positions of rows"),
        ({"time": ["01/02/2024", "02/01/2024"] * 30}, "is not clear"),
        ({"time": np.ones(60)}, "cannot be cut"),
        ({"time": SUBJECTS, "folds": model_selection.KFold()}, "time sets the folds"),
        ({"sample_weight": -np.ones(60)}, "never negative"),
        ({"baselines": [LogisticRegression()]}, "must be a dict"),
        ({"baselines": {"linear": LogisticRegression()}}, "one of ours"),
        ({"baselines": {"a": LinearSVC()}}, "no probabilities"),
        ({"baselines": {"a": LinearRegression()}}, "cannot classify"),
        ({"baselines": {"a": KNeighborsClassifier()}, "sample_weight": Y + 1}, "no sample_weight"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        planned(**arguments)
