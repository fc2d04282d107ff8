"""The scores, the verdict, the baselines and the intervals, against answers found another way."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
from scipy import special, stats
from sklearn import metrics
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import LeaveOneOut, cross_val_predict

import ppmodels as pp
from ppmodels.comparison import baselines
from ppmodels.comparison.baselines import as_features, predict_baseline
from ppmodels.comparison.learners import Examples
from ppmodels.comparison.predictions import Predictions, class_predictions
from ppmodels.comparison.scores import Fold, monte_carlo_error, pool
from ppmodels.comparison.splits import Split
from ppmodels.comparison.verdict import judge, remarks, with_restarts_judged
from ppmodels.estimators import uncertainty

pytestmark = pytest.mark.filterwarnings("ignore::ppmodels.inference.errors.ConvergenceWarning")

QUICK = {"num_chains": 8, "num_warmup": 60, "num_samples": 8, "progress": False, "random_state": 0}


def pooled(predictions, y, method="map", process="p", **fold):
    everything = Split(np.arange(0), np.arange(len(y)))
    return pool(method, process, [Fold(predictions, 0.0, **fold)], y, [everything])


def scored(method, losses, process="p", converged=True, **arrays):
    """The score of a method whose rows have these losses."""
    y, log_q = np.zeros(len(losses), int), np.column_stack([-losses, np.log(-np.expm1(-losses))])
    predictions = Predictions(**vars(class_predictions(log_q, y)) | arrays)
    fold = {"diagnostics": {"converged": converged}, "restart_log_posteriors": -np.arange(9.0)}
    return pooled(predictions, y, method, process, **fold)


def shifted(losses, t, rng):
    """Losses whose paired t statistic against the given ones is t."""
    noise = stats.zscore(rng.normal(size=len(losses)), ddof=1)
    return losses + 0.01 * (noise + t / np.sqrt(len(losses)))


def test_scores_of_three_classes_pool_the_folds_as_scikit_learn_would(seed):
    rng = np.random.default_rng(seed)
    q, y = rng.dirichlet([1, 1, 1], 60), rng.integers(3, size=60)
    splits = [Split(np.arange(0), rows) for rows in np.split(rng.permutation(60), [13])]
    folds = [Fold(class_predictions(np.log(q[test]), y[test]), 1.5) for _, test in splits]
    score = pool("map", "p", folds, y, splits)
    np.testing.assert_allclose(score.probabilities, q)
    assert score.log_loss == pytest.approx(metrics.log_loss(y, q))
    assert score.error == pytest.approx(metrics.zero_one_loss(y, q.argmax(1)))
    squares = [metrics.brier_score_loss(y == c, q[:, c]) for c in range(3)]
    assert (score.brier, score.seconds) == pytest.approx((sum(squares), 3.0))


def test_calibration_error_weighs_each_bin_by_its_rows():
    # 30 rows are 95% sure and 80% right; 10 rows are 65% sure and all right.
    q, y = np.repeat([[0.95, 0.05], [0.35, 0.65]], [30, 10], 0), np.repeat([0, 1], [24, 16])
    score = pooled(class_predictions(np.log(q), y), y)
    assert score.calibration_error == pytest.approx(0.75 * 0.15 + 0.25 * 0.35)


def test_monte_carlo_error_is_the_spread_of_the_score_over_fresh_chains(seed):
    rng = np.random.default_rng(seed)
    # A chain's luck is shared by its rows, so rows are not independent units.
    logits = (
        rng.normal(size=40) + rng.normal(0, 0.3, (300, 8, 1)) + rng.normal(0, 0.3, (300, 8, 40))
    )
    q = special.expit(logits)
    spread = np.log(q.mean(1)).mean(1).std()
    estimates = np.array([monte_carlo_error(-np.log(run).T) for run in q[:150]])
    assert np.sqrt(np.mean(estimates**2)) == pytest.approx(spread, rel=0.18)  # 4 standard errors
    assert monte_carlo_error(-np.log(q[0, :1]).T) is None


@pytest.mark.parametrize(
    ("t", "winner", "words"),
    [
        (2.05, "committee", "The committee wins"),
        (1.95, "undecided", "Undecided: these rows cannot tell the committee"),
        (-1.95, "undecided", "Undecided: these rows cannot tell the MAP network"),
        (-2.05, "map", "The MAP network wins"),
    ],
)
def test_verdict_is_a_paired_t_test_at_two_standard_errors(seed, t, winner, words):
    rng = np.random.default_rng(seed)
    committee = 0.2 + rng.exponential(size=100)
    single = shifted(committee, t, rng)
    verdict = judge({"map": scored("map", single), "committee": scored("committee", committee)})
    expected = stats.ttest_rel(single, committee).statistic
    assert verdict.difference / verdict.standard_error == pytest.approx(expected)
    assert verdict.winner == winner
    assert str(verdict).splitlines()[-1].startswith(words)
    assert "but" not in str(verdict)


def test_doubts_about_either_fit_qualify_the_verdict():
    rng = np.random.default_rng(0)
    losses = 1 + rng.exponential(size=100)
    single, committee = scored("map", shifted(losses, 3, rng)), scored("committee", losses)
    noisy = scored("committee", losses, _chain_losses=losses[:, None] + [-0.1, 0.1])
    for scores, words in [
        ((single, noisy), "within the committee's Monte Carlo noise"),
        ((single, scored("committee", losses, converged=False)), "committee did not converge"),
        ((scored("map", losses, converged=False), committee), "MAP network did not converge"),
    ]:
        assert words in str(judge({score.method: score for score in scores}))


@pytest.mark.parametrize(
    ("t", "words", "is_chance"),
    [
        (-5, "random forest, beats both", False),
        (-1, "is ahead of both", True),
        (5, "trails", False),
    ],
)
def test_a_baseline_that_beats_both_is_named(t, words, is_chance):
    rng = np.random.default_rng(0)
    losses = 1 + rng.exponential(size=100)
    scores = {
        "map": scored("map", losses + 0.5),
        "committee": scored("committee", losses),
        "linear": scored("linear", losses + 0.3, None),
        "forest": scored("forest", shifted(losses, t, rng), None),
    }
    (remark,) = remarks(scores, judge(scores))
    assert words in remark
    assert ("could be chance" in remark) == is_chance


def test_a_verdict_that_depends_on_the_restart_is_pointed_out():
    rng = np.random.default_rng(0)
    losses = 1 + rng.exponential(size=100)
    restarts = np.column_stack([shifted(losses, t, rng) for t in (-4, 0, 4, 9)])
    committee = scored("committee", losses)
    single = with_restarts_judged(
        scored("map", restarts[:, 0], _restart_losses=restarts), committee, {}
    )
    assert single.restarts["winner"].tolist() == ["map", "undecided", "committee", "committee"]
    scores = {"map": single, "committee": committee, "mean": scored("mean", losses + 1, None)}
    assert "depends on the restart: 2 would lose, 1 would win" in remarks(scores, judge(scores))[-1]


def contest(t_of_constant, **more):
    """The committee clearly leads the MAP network, and a constant by so many standard errors."""
    rng = np.random.default_rng(0)
    losses = 1 + rng.exponential(size=100)
    scores = {
        "map": scored("map", losses + 0.5),
        "committee": scored("committee", losses),
        "frequencies": scored("frequencies", shifted(losses, t_of_constant, rng), None),
    }
    return scores | {name: scored(name, losses + gap, None) for name, gap in more.items()}


@pytest.mark.parametrize("t", [-3, 0.9])
def test_there_is_no_winner_unless_it_beats_a_constant(t):
    verdict = judge(contest(t))
    assert (verdict.winner, verdict.recommended, verdict.cost) == ("undecided", "frequencies", "")
    assert "No winner: neither" in str(verdict)


def test_a_small_lead_over_a_constant_gives_advice_but_no_winner():
    verdict = judge(contest(1.9))
    assert (verdict.winner, verdict.recommended) == ("undecided", "committee")
    assert "could still be chance" in str(verdict)


def test_the_best_is_recommended_although_another_beats_the_constant_more_surely():
    scores = contest(900)
    noisy = scores["committee"].row_losses + np.tile([-0.9, 0.9], 50)
    scores["frequencies"] = scored("frequencies", scores["committee"].row_losses + 0.02, None)
    assert judge(scores | {"linear": scored("linear", noisy - 0.01, None)}).recommended == "linear"


def test_a_better_shape_of_noise_is_not_taken_for_learning():
    scores = contest(500)
    losses = scores["committee"].row_losses
    assert judge(scores).winner == "committee"
    scores["committee"] = scored("committee", losses, _shuffled_losses=losses[::-1])
    assert judge(scores).winner == "undecided"


@pytest.mark.parametrize(
    ("gaps", "name", "words"),
    [
        ({"linear": 0.1}, "committee", "Use the committee."),
        ({"linear": 0.001}, "linear", "Use the linear model."),
        ({"linear": 0.1, "mine": -0.1}, "mine", "Use your baseline 'mine'."),
    ],
)
def test_the_simplest_method_that_is_as_good_as_the_best_is_recommended(gaps, name, words):
    scores = contest(900, **gaps)
    verdict, own = judge(scores), scores[name]
    assert (verdict.recommended, verdict.winner) == (name, "committee")
    assert str(verdict).startswith(words) and "seconds a fit" in verdict.cost
    truth = stats.gmean(own.probabilities[:, 0])
    assert f"{own.error:.1%} errors" in str(verdict) and f"of {truth:.1%}," in str(verdict)


def test_without_both_sides_there_is_a_ranking_but_no_verdict():
    losses = np.linspace(1, 2, 25)
    verdict = judge({"map": scored("map", 2 * losses), "laplace": scored("laplace", losses)})
    assert (verdict.winner, verdict.difference, verdict.committee) == ("undecided", None, None)
    assert "laplace leads map by 1.5000" in str(verdict)


def test_class_baselines_are_scikit_learns_and_rule_nothing_out(monkeypatch):
    monkeypatch.setattr(baselines, "TREES", 50)
    x, y = np.repeat([-2.0, 0.0, 2.0], 20)[:, None], np.repeat([0, 1, 2], 20)
    linear = predict_baseline("linear", Examples(x, y), x, y)
    np.testing.assert_allclose(
        linear.probabilities, LogisticRegression().fit(x, y).predict_proba(x)
    )
    forest = predict_baseline("forest", Examples(x, y), x[:1], y[-1:])
    np.testing.assert_allclose(forest.probabilities, [np.array([50 + 1 / 3, 1 / 3, 1 / 3]) / 51])


def test_ridge_takes_its_spread_from_rows_left_out():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(30, 12))
    c = 3 + x[:, :1] + 0.5 * rng.normal(size=(30, 1))
    _, residuals, _ = baselines._ridge(Examples(x, c), x)
    refitted = [
        c - cross_val_predict(Ridge(penalty), x, c, cv=LeaveOneOut()).reshape(c.shape)
        for penalty in (0.1, 1.0, 10.0)
    ]
    np.testing.assert_allclose(residuals, min(refitted, key=np.linalg.norm), atol=1e-8)


@pytest.mark.parametrize("name", ["mean", "linear", "forest", "boosting"])
def test_regression_baselines_cover_new_rows_although_they_can_overfit(name, monkeypatch):
    monkeypatch.setattr(baselines, "TREES", 50)
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1200, 60 if name == "linear" else 3))
    y = 1e4 + 50 * (x.sum(1) + rng.normal(size=1200))
    found = predict_baseline(name, Examples(x[:200], y[:200]), x[200:], y[200:])
    assert pooled(found, y[200:]).coverage == pytest.approx(0.9, abs=0.05)
    normal = stats.norm(found.predictions, (found.upper - found.lower) / (2 * stats.norm.ppf(0.95)))
    np.testing.assert_allclose(found.row_losses, -normal.logpdf(y[200:]))


def test_a_baselines_density_of_vectors_has_their_correlation():
    truth = stats.multivariate_normal([5.0, -300.0], [[1.0, 90.0], [90.0, 1e4]])
    y, x = truth.rvs(4000, random_state=0), np.zeros((2000, 1))
    found = predict_baseline("mean", Examples(x, y[:2000]), x, y[2000:])
    assert found.row_losses.mean() == pytest.approx(-truth.logpdf(y[2000:]).mean(), abs=0.01)


def test_baselines_see_the_positions_of_aligned_symbols_and_the_spread_of_channels():
    rng, y = np.random.default_rng(0), np.arange(40) % 2
    symbols = [np.array(list(["xab", "xba"][c]), dtype=object) for c in y]
    numbers = [rng.normal(0, 1 + 9 * c, (rng.integers(30, 40), 2)) for c in y]
    for sequences in (symbols, numbers):
        x = as_features(np.fromiter(sequences, object), np.arange(20))
        found = predict_baseline("linear", Examples(x[:20], y[:20]), x[20:], y[20:])
        assert (found.predictions == y[20:]).all()


class HeavyTails(pp.Process):
    tasks = ("regress",)

    def prior(self, sizes):
        return {"weight": pyro.sample("weight", dist.Normal(0, 1).expand([2]).to_event(1))}

    def head(self, x, theta):
        return dist.StudentT(2.5, x @ theta["weight"], 0.5)


@pytest.mark.parametrize("method", ["committee", "laplace"])
@pytest.mark.parametrize(("process", "tolerance"), [(pp.Linear(), 1e-3), (HeavyTails(), 0.025)])
@pytest.mark.long
def test_intervals_hold_their_share_of_the_predictive_density(process, tolerance, method):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(12, 2))
    fitted = pp.Regressor(process, method, **QUICK).fit(X, 70 + 9 * rng.normal(X[:, 0]))
    rows = np.array([[0.0, 0.0], [3.0, -4.0]])
    lower, upper = uncertainty.predictive_quantiles(fitted, rows, [0.05, 0.75])
    for row, grid in zip(rows, np.linspace(lower, upper, 200).T, strict=True):
        density = np.exp(fitted.log_predictive(np.tile(row, (200, 1)), grid))
        assert density.mean() * np.ptp(grid) == pytest.approx(0.7, abs=tolerance + 0.003)
    np.testing.assert_allclose(uncertainty.predictive_cdf(fitted, rows, upper), 0.75, atol=1e-3)
    if method == "committee":
        noise, ignorance = uncertainty.noise_and_ignorance(fitted, rows)
        np.testing.assert_allclose(ignorance, fitted.votes(rows).var(0))
        np.testing.assert_allclose(noise + ignorance, fitted.predict(rows, return_std=True)[1] ** 2)


def test_the_uncertainty_of_classes_splits_into_mean_entropy_and_the_rest():
    X = np.random.default_rng(0).normal(size=(12, 2))
    fitted = pp.Classifier(pp.Linear(), **QUICK).fit(X, X[:, 0] > 0)
    q = fitted.votes(X, soft=True)
    noise, ignorance = uncertainty.noise_and_ignorance(fitted, X)
    np.testing.assert_allclose(noise, stats.entropy(q, axis=2).mean(0))
    np.testing.assert_allclose(noise + ignorance, stats.entropy(q.mean(0), axis=1))
