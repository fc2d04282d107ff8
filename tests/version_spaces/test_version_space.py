import _thread
import math
import pickle
import threading
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from matplotlib.figure import Figure
from scipy import integrate, optimize, special, stats

import ppmodels as pp
from ppmodels.inference.parallel.threads import pool
from ppmodels.inference.results.diagnostics import arviz
from ppmodels.inference.version_space import bounces, chains
from ppmodels.inference.version_space.theory import generalisation_error

pytestmark = pytest.mark.filterwarnings("error::ppmodels.ConvergenceWarning")

TABLE = {
    1: [0.3384, 0.3051, 0.2827, 0.2655, 0.2544],
    2: [0.2403, 0.2101, 0.1930, 0.1814, 0.1745],
    5: [0.1180, 0.1010, 0.0924, 0.0870, 0.0839],
}


def teacher(inputs, patterns, seed):
    generator = np.random.default_rng(seed)
    X = generator.normal(size=(patterns, inputs))
    return X, np.where(X @ generator.normal(size=inputs) > 0, 1, -1)


def at_angles(angles):
    return np.c_[np.cos(angles), np.sin(angles)]


def assert_same_mean(draws, reference):
    """Within 5 standard errors, allowing the draws half their number as effective size."""
    error = np.sqrt(2 * draws.var(0) / len(draws) + reference.var(0) / len(reference))
    assert np.all(np.abs(draws.mean(0) - reference.mean(0)) <= 5 * error)


def assert_volume(space, log_volume):
    assert 0 < space.log_volume_error() < 0.07
    assert abs(space.log_volume() - log_volume) < 4 * space.log_volume_error()


def moments(w):
    return np.c_[w, w**2, w * np.roll(w, 1, axis=1)]


def test_in_two_dimensions_draws_are_uniform_on_an_arc_and_volumes_are_angles(seed):
    space = pp.version_space(at_angles([0, 1, 0.5, 2.5]), np.ones(4), 8000, seed=seed)
    low, width = 2.5 - np.pi / 2, np.pi - 2.5
    w = space.weights[::4]
    assert stats.kstest(np.arctan2(w[:, 1], w[:, 0]), "uniform", (low, width)).pvalue > 1e-4
    assert stats.kstest((w**2).sum(1), "chi2", (2,)).pvalue > 1e-4
    volumes = space.log_volumes()
    arcs = np.array([2 * np.pi, np.pi, np.pi - 1, np.pi - 1, width])
    assert np.all(abs(volumes["log_volume"] - np.log(arcs / 2 / np.pi)) <= 4 * volumes["error"])
    # These queries' boundaries cut off a tenth, a half, none and three quarters of the arc.
    queries = at_angles(low + width * np.array([0.1, 0.5, -1, 0.75]) - np.pi / 2)
    assert space.shares(queries)[:, 1] == pytest.approx([0.1, 0.5, 0, 0.75], abs=0.035)
    assert list(space.rank_queries(queries)) == [1, 3, 0, 2]
    point = space.bayes_point().weights[0]
    assert np.arctan2(point[1], point[0]) == pytest.approx(low + width / 2, abs=0.015)


def test_three_walls_leave_a_spherical_triangle(seed):
    X = np.random.default_rng(seed).normal(size=(3, 3))
    units = X / np.linalg.norm(X, axis=1, keepdims=True)
    angles = np.arccos((units * np.roll(units, 1, axis=0)).sum(1))
    space = pp.version_space(X, [1, 1, 1], seed=seed)
    assert_volume(space, np.log((2 * np.pi - angles.sum()) / 4 / np.pi))


@pytest.mark.long
def test_orthogonal_patterns_halve_the_space_and_their_difference_splits_it(seed):
    X, y = stats.ortho_group.rvs(30, random_state=seed), np.resize([1, -1, -1], 30)
    space = pp.version_space(X, y, 4001, seed=seed)
    assert_volume(space, -30 * math.log(2))
    assert space.shares([X[0] * y[0] - X[1] * y[1]])[0] == pytest.approx([0.5, 0.5], abs=0.05)


def test_one_pattern_may_remove_nearly_everything(seed):
    space = pp.version_space(at_angles([0, np.pi - 1e-3]), [1, 1], 256, seed=seed)
    assert_volume(space, math.log(1e-3 / 2 / np.pi))


@pytest.mark.slow
def test_the_volumes_error_is_calibrated(seed):
    X = np.diff(np.eye(6), axis=0)  # six weights in rising order
    runs = [
        pp.version_space(X, [1] * 5, 1, seed=100 * seed + k, num_particles=512) for k in range(60)
    ]
    scores = np.array([(s.log_volume() + math.log(720)) / s.log_volume_error() for s in runs])
    assert abs(scores.mean()) < 0.55
    assert 0.6 < scores.std() < 1.4


@pytest.mark.parametrize("has_gram", [True, False])
@pytest.mark.parametrize("noise", [0.0, 0.7])
def test_draws_and_volume_match_rejection_sampling(noise, has_gram, seed, monkeypatch):
    if not has_gram:
        monkeypatch.setattr(bounces, "MOST_WALLS_IN_GRAM", 0)
    X, y = teacher(4, 6, 1)
    generator = np.random.default_rng(seed)
    w = generator.normal(size=(400_000, 5))
    sums = w[:, :4] @ X.T + w[:, 4:] + noise * generator.normal(size=(len(w), 6))
    kept = w[(sums * y > 0).all(1)]
    space = pp.version_space(X, y, 8000, True, seed, noise=noise)
    assert_same_mean(moments(np.c_[space.weights, space.intercepts]), moments(kept))
    assert_volume(space, math.log(len(kept) / len(w)))


def test_a_noisy_volume_is_the_probit_evidence(seed):
    x, y = np.array([1.0, 1.0, -2.0, 0.0, 0.5]), np.array([1, -1, -1, 1, -1])

    def joint(w):
        return stats.norm.pdf(w) * special.ndtr(y * x * w / 0.5).prod()

    space = pp.version_space(x[:, None], y, seed=seed, noise=0.5)
    assert_volume(space, math.log(integrate.quad(joint, -9, 9)[0]))


@pytest.mark.parametrize("misses_a_wall", [False, True])
def test_walls_left_out_of_the_flights_still_bound_the_draws(misses_a_wall, seed, monkeypatch):
    angles = np.linspace(0, 2, 3000)
    if misses_a_wall:

        def far_walls(self):
            return bounces.walls_of(self.normals[[400, -1]], distant=self.normals)

        monkeypatch.setattr(chains._Flights, "_nearest_walls", far_walls)
    space = pp.version_space(at_angles(angles), np.ones(3000), 4000, seed=seed)
    assert (space.diagnostics["refused"] > 0.1) == misses_a_wall
    found = np.arctan2(space.weights[::8, 1], space.weights[::8, 0])
    assert stats.kstest(found, "uniform", (2 - np.pi / 2, np.pi - 2)).pvalue > 1e-4
    assert found.max() < np.pi / 2


@pytest.mark.parametrize(("inputs", "patterns"), [(1, 3), (20, 40), (50, 5), (10, 5000)])
def test_every_member_classifies_every_row(inputs, patterns, seed):
    X, y = teacher(inputs, patterns, seed)
    X, y = np.vstack([X, X[:2], -X[:1]]), np.where(np.r_[y, y[:2], -y[:1]] > 0, "pos", "neg")
    space = pp.version_space(X, y, 201, seed=seed)
    assert space.weights.shape == (201, inputs)
    assert np.all((space.weights @ X.T > 0) == (y == "pos"))
    for members in [space, space.bayes_point(), space.gibbs(), space.max_margin()]:
        assert np.all(members.votes(X) == y)


def test_the_widest_margin_is_that_of_a_quadratic_programme(seed):

    X, y = teacher(5, 200, seed)
    walls = optimize.LinearConstraint(X * y[:, None], lb=1)
    w = optimize.minimize(lambda w: w @ w / 1e3, np.ones(5), constraints=walls, tol=1e-12).x
    found = pp.version_space(X, y, 1).max_margin().weights[0]
    assert found == pytest.approx(w / np.linalg.norm(w), abs=1e-4)


@pytest.mark.parametrize(
    ("X", "y", "has_bias"),
    [
        ([[0, 0], [0, 1], [1, 0], [1, 1]], [0, 1, 1, 0], True),
        ([[1, 1], [1, -1], [-1, 1], [-1, -1]], [0, 1, 1, 0], False),
        ([[1, 2], [1, 2]], [0, 1], True),
        ([[1, 2], [0, 0]], [0, 1], False),
        ([[1, 0], [1, 0], [0, 1]], [0, 1, 1], False),
    ],
    ids=["xor", "xor without a bias", "both labels", "zero row", "flat cone"],
)
def test_inseparable_data_point_to_the_noise_model(X, y, has_bias):
    with pytest.raises(ValueError, match=r"not separable.*noise"):
        pp.version_space(X, y, fit_intercept=has_bias)
    assert np.isfinite(pp.version_space(X, y, fit_intercept=has_bias, noise=1.0).weights).all()


def test_columns_a_million_apart_give_valid_draws_and_a_warning(seed, monkeypatch):
    monkeypatch.setattr(chains, "_WORK_OF_A_FLIGHT", 10**6)  # the same, ten times sooner
    X = np.random.default_rng(seed).normal(size=(40, 2))
    X, y = X * [1, 1e6], X.sum(1) > 0
    with pytest.warns(pp.ConvergenceWarning, match="mix slowly.*one scale"):
        space = pp.version_space(X, y, 256, seed=seed)
    assert not space.diagnostics["converged"]
    assert np.all((space.weights @ X.T > 0) == y)


@pytest.mark.parametrize("unit", [1e-200, 1e200])
def test_a_common_unit_does_not_matter(unit):
    X, y = teacher(3, 10, 0)
    assert np.all(pp.version_space(X * unit, y, 50).votes(X) == y)


def test_results_depend_on_the_seed_and_not_on_the_threads(monkeypatch):
    X, y = teacher(10, 30, 0)

    def run(threads, seed):
        monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
        space = pp.version_space(X, y, 64, seed=seed, num_particles=256)
        return np.r_[
            space.weights.ravel(), space.trained(3, seed).weights.ravel(), space.log_volume()
        ]

    assert np.array_equal(run(1, 0), run(3, 0))
    assert not np.any(run(1, 0) == run(1, 1))


def test_ctrl_c_stops_the_threads_in_mid_run(ctrl_c_raises):
    pp.version_space(*teacher(3, 5, 0))
    timer = threading.Timer(0.5, _thread.interrupt_main)
    timer.start()
    try:
        with pytest.raises(KeyboardInterrupt):  # hours of work
            pp.version_space(*teacher(2, 3000, 0), 10**6, noise=0.5, progress=False)
    finally:
        timer.cancel()
    assert pool().submit(int).result(timeout=60) == 0


def test_export_and_pickle_keep_the_draws():
    X, y = teacher(3, 10, 0)
    space = pp.version_space(X, y, 800, fit_intercept=True)
    data = space.to_arviz()
    assert np.array_equal(data.posterior["weight"].values.reshape(800, 3), space.weights)
    assert arviz().summary(data).shape[0] == 4
    assert np.array_equal(pickle.loads(pickle.dumps(space)).votes(-X), space.votes(-X))


def test_trained_committees_fit_the_data_and_approach_the_whole_vote(seed):
    X, y = teacher(20, 40, seed)
    space, queries = pp.version_space(X, y, 2001, seed=seed), teacher(20, 1000, [seed, 1])[0]
    committee = space.trained(21, seed)
    assert np.all(committee.votes(X) == y)
    assert len(np.unique(committee.weights[:, 0])) == 21
    distances = space.distances(queries, (1, 7, 101), seed)
    assert (distances.diff().iloc[1:] < 0).all(axis=None)
    assert distances.loc[101, "drawn"] < distances.loc[1, "drawn"] / 3


def test_an_even_committees_tie_goes_to_the_smaller_label():
    X, y = teacher(5, 5, 0)
    pair, queries = pp.version_space(X, y).trained(2), teacher(5, 200, 1)[0]
    votes = pair.votes(queries)
    assert np.any(votes[0] != votes[1])
    assert np.array_equal(pair.predict(queries), votes.min(0))


def test_the_theory_gives_the_table_and_its_limits():
    for alpha, row in TABLE.items():
        found = [generalisation_error(alpha, n) for n in (1, 3, 7, 21, None)]
        assert found == pytest.approx(row, abs=1e-4)
    assert 1000 * generalisation_error(1000, 1) == pytest.approx(0.625, abs=1e-3)
    assert 1000 * generalisation_error(1000, None) == pytest.approx(0.442, abs=1e-3)


@pytest.mark.slow
def test_measured_learning_curves_follow_the_theory(seed):
    curves = pp.learning_curves(inputs=50, teachers=10, num_samples=201, seed=seed, progress=False)
    # The 0.005 allows for 50 inputs, where the theory has infinitely many.
    gaps = abs(curves["error"] - np.ravel(list(TABLE.values())))
    assert np.all(gaps < 4 * curves["standard_error"] + 0.005)
    assert curves["standard_error"].max() < 0.015
    assert np.all(np.diff(curves["error"].to_numpy().reshape(3, 5)[:, :4]) < 0)
    ax = Figure().subplots()
    assert pp.plots.learning_curves(curves, ax=ax) is ax
    assert len(ax.get_legend().texts) == 5


@pytest.mark.slow
def test_learning_curves_at_a_hundred_inputs_are_within_a_hundredth(seed):
    curves = pp.learning_curves(teachers=100, seed=seed, progress=False)
    assert list(curves["error"]) == pytest.approx(np.ravel(list(TABLE.values())), abs=0.01)


@pytest.mark.parametrize("inputs", [2, 3])
def test_the_plot_gives_each_cell_its_share(inputs):
    space, ax = pp.version_space(np.eye(inputs), [1] * inputs), Figure().subplots()
    query = np.array([[1, -math.sqrt(3), 0]])[:, :inputs]  # its boundary is at 30° of 90°
    assert space.plot(query, ax) is ax
    assert [text.get_text() for text in ax.get_legend().texts][:2] == ["-1: 67%", "1: 33%"]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert pp.version_space(np.eye(inputs)[:1], [1]).plot(ax=Figure().subplots()).get_legend()


@pytest.mark.parametrize(
    ("X", "y", "options", "message"),
    [
        ([[1.0], [np.nan]], [0, 1], {}, "NaN"),
        ([[1.0], [-1.0]], [0, np.nan], {}, "NaN"),
        ([[1.0], [-1.0]], [0, 1, 1], {}, "2 rows"),
        ([[1.0], [-1.0]], [0.5, 1.5], {}, "continuous"),
        ([[1.0], [2.0], [3.0]], [0, 1, 2], {}, "two classes"),
        ([[1.0]], ["a"], {}, "classes="),
        ([[1.0]], ["a"], {"classes": ["b", "c"]}, "'a'"),
        ([[1.0]], [1], {"num_samples": 0}, "num_samples"),
        ([[1.0]], [1], {"noise": -1}, "noise"),
        ([[1.0]], [1], {"noise": 1, "process": pp.Network()}, "default process"),
    ],
)
def test_bad_input_is_named(X, y, options, message):
    with pytest.raises(ValueError, match=message):
        pp.version_space(X, y, **options)


def test_a_noisy_volume_of_many_rows_is_refused():
    space = pp.version_space(*teacher(2, 1001, 0), 1, noise=3.0, progress=False)
    with pytest.raises(ValueError, match="1000 rows"):
        space.log_volume()


def test_queries_must_have_the_training_columns():
    table = pd.DataFrame(np.eye(4), columns=list("abcd"))
    space = pp.version_space(table, [0, 1, 0, 1])
    for queries in [table.iloc[:, ::-1], np.eye(3)]:
        with pytest.raises(ValueError, match="columns"):
            space.votes(queries)
    with pytest.raises(ValueError, match="2 or 3 weights"):
        space.plot()
