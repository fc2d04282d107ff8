import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.text import Text
from scipy import special, stats
from sklearn.linear_model import LogisticRegression

import ppmodels as pp
from ppmodels.plots import style

pytestmark = pytest.mark.filterwarnings("ignore::ppmodels.ConvergenceWarning")
QUICK = {"num_chains": 8, "num_warmup": 40, "num_samples": 20, "progress": False, "random_state": 0}
LABELS = np.array(["$x$", "<b>", "_under"])


def new_axes(count=1):
    return Figure().subplots(1, count)


def drawn(ax, label):
    return [artist for artist in ax.get_children() if artist.get_label() == label]


def vertices(lines):
    return np.concatenate(lines.get_segments())


def edges(band, ticks):
    """The lower and upper edge of a filled band at each tick."""
    u, v = band.get_paths()[0].vertices.T
    return np.array([[v[u == tick].min(), v[u == tick].max()] for tick in ticks]).T


def pixel_centres(image):
    left, right, bottom, top = image.get_extent()
    steps = (np.arange(len(image.get_array())) + 0.5) / len(image.get_array())
    u, v = np.meshgrid(left + steps * (right - left), bottom + steps * (top - bottom))
    return np.column_stack([u.ravel(), v.ravel()])


def words_set(figure, monkeypatch):
    """The strings that reach the renderer, and whether each is to be set as mathematics."""
    renderer, words = FigureCanvasAgg(figure).get_renderer(), {}

    def draw_text(gc, x, y, text, font, angle, ismath=False, mtext=None):
        words[text.lstrip("\u200b")] = bool(ismath)

    monkeypatch.setattr(renderer, "draw_text", draw_text)
    figure.draw(renderer)
    return words


@pytest.fixture(scope="module")
def three_classes():
    random = np.random.default_rng(0)
    c = np.arange(90) % 3
    X = pd.DataFrame(
        np.array([[0, 2], [2, -1], [-2, -1]])[c] + random.normal(size=(90, 2)),
        columns=["$a_1$", r"$\frac$"],
    )
    fits = [pp.Classifier(pp.Linear(), m, **QUICK).fit(X, LABELS[c]) for m in ("map", "committee")]
    return *fits, X, LABELS[c]


@pytest.fixture(scope="module")
def panels(three_classes):
    axes = new_axes(3)
    assert pp.plots.boundaries(*three_classes, members=5, axes=axes) == tuple(axes)
    return axes


@pytest.fixture(scope="module")
def line_fit():
    random = np.random.default_rng(0)
    X = random.normal(size=(12, 1))
    y = 3 * X[:, 0] + random.normal(size=12)
    return pp.Regressor(pp.Linear(), **QUICK).fit(X, y), X, y


@pytest.fixture(scope="module")
def two_targets():
    random = np.random.default_rng(0)
    X = pd.DataFrame(random.normal(size=(50, 2)), columns=["a", "b"])
    X["kind"] = ["u", "u", "v", "u", "w"] * 10
    y = pd.DataFrame({"first": X["a"], "$second$": 5 * X["b"] - 2 * X["a"]})
    y += 0.1 * random.normal(size=(50, 2))
    return pp.Regressor(pp.Linear(), **QUICK).fit(X, y), X, y


@pytest.mark.long
def test_each_boundary_lies_where_its_fits_two_best_classes_tie(three_classes, panels):
    *fits, X, _ = three_classes
    for fit, ax in zip(fits, panels, strict=False):
        points = vertices(*drawn(ax, "_boundary"))
        q = fit.predict_proba(pd.DataFrame(points, columns=X.columns))
        _, second, best = np.sort(q).T
        assert np.median(best - second) < 0.002 and np.max(best - second) < 0.1
        assert set(q.argmin(1)) == {0, 1, 2}  # all three borders are there
    assert [ax.get_title() for ax in panels[:2]] == [
        "MAP network",
        "Committee, and 5 of its members",
    ]


def test_thin_lines_are_the_boundaries_of_different_members(three_classes, panels):
    _, committee, X, _ = three_classes
    assert not drawn(panels[0], "_member")
    owners = set()
    for lines in drawn(panels[1], "_member"):
        q = np.sort(committee.votes(pd.DataFrame(vertices(lines), columns=X.columns), soft=True))
        gaps = np.median(q[..., 2] - q[..., 1], axis=1)
        assert gaps.min() < 1e-6
        owners.add(gaps.argmin())
    assert len(owners) == 5


def test_disagreement_is_the_share_of_all_members_outside_the_commonest_vote(three_classes, panels):
    _, committee, X, _ = three_classes
    (image,) = panels[2].images
    votes = committee.votes(pd.DataFrame(pixel_centres(image)[::7], columns=X.columns))
    expected = 1 - np.max([(votes == label).mean(0) for label in LABELS], axis=0)
    assert expected.max() > 0.4
    assert image.get_array().ravel()[::7].tolist() == pytest.approx(expected)


def test_rows_and_their_regions_share_a_colour(three_classes, panels):
    *_, X, y = three_classes
    (image,), markers = panels[1].images, set()
    ink = 1 - image.get_array().reshape(-1, 3)
    for label in LABELS:
        (points,) = drawn(panels[1], style.plain(label))
        assert np.array_equal(points.get_offsets(), X[y == label])
        middle = np.linalg.norm(pixel_centres(image) - X[y == label].mean().to_numpy(), axis=1)
        tint, colour = ink[middle.argmin()], 1 - points.get_facecolor()[0, :3]
        assert (tint / tint.max()).tolist() == pytest.approx(colour / colour.max())
        markers.add(points.get_paths()[0].vertices.tobytes())
    assert len(markers) == 3


@pytest.mark.long
def test_names_and_labels_are_set_as_they_are(three_classes, panels, two_targets, monkeypatch):
    single, committee, X, y = three_classes
    words = words_set(panels[0].figure, monkeypatch)
    assert {*LABELS, *X.columns} <= words.keys() and not any(words.values())
    ax = pp.plots.reliability({"_a": single, "$b$": committee}, X, y, ax=new_axes())
    words = words_set(ax.figure, monkeypatch)
    assert {"_a", "$b$"} <= words.keys() and not any(words.values())
    ax = pp.plots.bands(*two_targets, target=1, ax=new_axes())
    assert words_set(ax.figure, monkeypatch)["$second$"] is False


@pytest.mark.parametrize("label", ["$", "$$", r"\$x\$", r"a\$b$", r"$\$", "50% & #1", "_"])
def test_plain_text_reaches_the_renderer_unchanged(label, monkeypatch):
    figure = Figure()
    figure.add_artist(Text(0.5, 0.5, style.plain(label)))
    assert words_set(figure, monkeypatch) == {label: False}


def test_long_labels_are_cut_to_one_line_that_keeps_both_ends():
    assert style.plain("start\n" + "x" * 99 + "\0end") == f"start {'x' * 14}…{'x' * 15} end"


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:Missing values")
def test_a_plane_uses_the_two_features_that_matter_in_a_mixed_table():
    random = np.random.default_rng(0)
    X = pd.DataFrame(random.normal(size=(150, 5)), columns=list("abcde"))
    y = np.where(X["b"] * X["d"] > 0, "same", "opposite")
    X["kind"] = random.choice(["u", "v"], 150)
    X.loc[0, "b"] = X.loc[1, "e"] = np.nan
    fit = pp.Classifier(pp.Network(hidden=(4,)), "map", **QUICK).fit(X, y)
    ax = pp.plots.boundary(fit, X, y, ax=new_axes())
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("b\n(other features at typical values)", "d")
    ax = pp.plots.boundary(fit, X, y, features=["d", 0], ax=new_axes())
    assert np.array_equal(drawn(ax, "same")[0].get_offsets(), X.loc[y == "same", ["d", "a"]])


@pytest.mark.long
def test_when_every_feature_matters_rows_stay_on_their_own_side_of_a_slanted_plane():
    random = np.random.default_rng(0)
    z = random.normal(size=(200, 8))
    X, y = z * 10.0 ** np.arange(8), (z.sum(1) + 0.5 * random.normal(size=200) > 0).astype(int)
    fit = pp.Classifier(pp.Linear(), "laplace", **QUICK).fit(X, y)
    ax = pp.plots.boundary(fit, X, y, ax=new_axes())
    assert ax.get_xlabel().endswith("(a plane through 8 features)")
    u, v = vertices(*drawn(ax, "_boundary")).T
    points = np.concatenate([drawn(ax, label)[0].get_offsets() for label in "01"])
    sides = points[:, 0] > np.polyval(np.polyfit(v, u, 1), points[:, 1])
    agreement = np.mean(sides == fit.predict(X[np.argsort(y, kind="stable")]))
    assert max(agreement, 1 - agreement) > 0.98


@pytest.mark.long
def test_a_plane_that_misrepresents_the_rows_says_so():
    y = np.arange(120) % 6
    X = 5 * np.eye(6)[y] + np.random.default_rng(0).normal(size=(120, 6))
    fit = pp.Classifier(pp.Linear(), "map", **QUICK).fit(X, y)
    assert "keep their predictions" in pp.plots.boundary(fit, X, y, ax=new_axes()).get_xlabel()


def test_a_far_outlier_does_not_squeeze_the_other_rows(three_classes):
    single, _, X, y = three_classes
    slipped = X.copy()
    slipped.iloc[0, 0] = 1e4
    low, high = pp.plots.boundary(single, slipped, y, ax=new_axes()).get_xlim()
    assert low < X.iloc[1:, 0].min() and X.iloc[1:, 0].max() < high < 10


def test_bands_hold_their_level_of_the_predictive_density(line_fit):
    fit, X, y = line_fit
    ax = pp.plots.bands(fit, X, y, level=0.8, members=4, ax=new_axes())
    ticks, mean = drawn(ax, "prediction")[0].get_data()
    assert ticks[0] < X.min() and X.max() < ticks[-1]
    assert mean == pytest.approx(fit.predict(ticks[:, None]))
    assert drawn(ax, "rows")[0].get_offsets().data == pytest.approx(np.c_[X, y])
    low, high = edges(*drawn(ax, "80% for a new target"), ticks)
    for k in (0, 100):
        values = np.linspace(low[k], high[k], 200)
        density = np.exp(fit.log_predictive(np.full((200, 1), ticks[k]), values))
        assert density.sum() * (values[1] - values[0]) == pytest.approx(0.8, abs=0.005)
    low, high = edges(*drawn(ax, "80% for the mean"), ticks)
    means = fit.votes(ticks[:, None])
    assert ((low < means) & (means < high)).mean(0) == pytest.approx(0.8, abs=0.02)
    members = [line.get_ydata() for line in drawn(ax, "_member")]
    assert len(members) == 4
    assert all(np.isclose(means, member).all(1).any() for member in members)


def test_bands_of_several_features_order_the_rows_or_follow_one_feature(two_targets):
    fit, X, y = two_targets
    predicted, observed = fit.predict(X)[:, 1], y["$second$"].to_numpy()
    ax = pp.plots.bands(fit, X, y, target=1, ax=new_axes())
    assert drawn(ax, "prediction")[0].get_ydata() == pytest.approx(np.sort(predicted))
    assert np.array_equal(drawn(ax, "rows")[0].get_offsets()[:, 1], observed[predicted.argsort()])

    ax = pp.plots.bands(fit, X, y, feature="a", target=1, ax=new_axes())
    ticks, mean = drawn(ax, "prediction")[0].get_data()
    assert np.polyfit(ticks, mean, 1)[0] == pytest.approx(-2, abs=0.1)
    places, heights = drawn(ax, "rows")[0].get_offsets().data.T
    assert heights - np.interp(places, ticks, mean) == pytest.approx(observed - predicted)


def test_regression_noise_is_flat_and_ignorance_grows_away_from_the_data(line_fit):
    fit, X, _ = line_fit
    ax = pp.plots.uncertainty(fit, X, ax=new_axes())
    ticks = np.unique(drawn(ax, "noise")[0].get_paths()[0].vertices[:, 0])
    noise, total = edges(*drawn(ax, "ignorance"), ticks)
    assert edges(*drawn(ax, "noise"), ticks) == pytest.approx(np.array([0 * noise, noise]))
    assert total == pytest.approx(fit.predict(ticks[:, None], return_std=True)[1] ** 2)
    assert total - noise == pytest.approx(fit.votes(ticks[:, None]).var(0))
    assert np.ptp(noise) < 1e-9 and total[0] - noise[0] > 2 * (total - noise).min()


def test_class_uncertainty_by_row_is_entropy_and_mutual_information(three_classes):
    _, committee, X, _ = three_classes
    ax = pp.plots.uncertainty(committee, X, ax=new_axes())
    q = committee.votes(X, soft=True)
    total, noise = special.entr(q.mean(0)).sum(-1), special.entr(q).sum(-1).mean(0)
    for label, part in [("noise", noise), ("ignorance", total - noise)]:
        u, v = drawn(ax, label)[0].get_paths()[0].vertices[:-1].T
        area = abs(u @ np.roll(v, 1) - v @ np.roll(u, 1)) / 2
        assert area / 100 == pytest.approx(part.mean())


@pytest.mark.long
def test_reliability_of_two_classes_matches_scikit_learn():
    from sklearn.calibration import calibration_curve

    random = np.random.default_rng(0)
    X = random.normal(size=(2000, 1))
    y = random.random(2000) < special.expit(2 * X[:, 0])
    fit = pp.Classifier(pp.Linear(), "map", **QUICK).fit(X[:100], y[:100])
    ax = pp.plots.reliability(fit, X, y, ax=new_axes())
    q = fit.predict_proba(X)[:, 1]
    shares, centres = calibration_curve(y, q, n_bins=10)
    assert drawn(ax, "map")[0].get_xydata() == pytest.approx(np.c_[centres, shares])
    exact = stats.binomtest(y[q < 0.1].sum(), (q < 0.1).sum()).proportion_ci(method="wilson")
    assert ax.collections[0].get_segments()[0][:, 1] == pytest.approx(exact, abs=1e-4)

    few = pp.plots.reliability(fit, X[:25], y[:25], ax=new_axes())
    assert len(drawn(few, "map")[0].get_xdata()) <= 2  # no bin has under ten rows
    with pytest.raises(ValueError, match="two numeric features"):
        pp.plots.boundary(fit, X, y)


def test_reliability_of_more_classes_is_about_the_chosen_label(three_classes):
    _, committee, X, y = three_classes
    ax = pp.plots.reliability(committee, X[:15], y[:15], ax=new_axes())
    expected = [committee.predict_proba(X[:15]).max(1).mean(), committee.score(X[:15], y[:15])]
    assert drawn(ax, "committee")[0].get_xydata() == pytest.approx(np.array([expected]))


@pytest.mark.long
def test_coverage_falls_below_the_diagonal_when_the_noise_doubles(line_fit):
    fit = pp.Regressor(pp.Linear(), "map", **QUICK).fit(*line_fit[1:])
    X = np.zeros((1000, 1))
    mean, std = fit.predict(X, return_std=True)
    y = mean + 2 * std * stats.norm.ppf((np.arange(1000) + 0.5) / 1000)
    levels, covered = drawn(pp.plots.reliability(fit, X, y, ax=new_axes()), "map")[0].get_data()
    expected = 2 * stats.norm.cdf(stats.norm.ppf((1 + levels) / 2) / 2) - 1
    assert covered == pytest.approx(expected, abs=0.002)


@pytest.mark.long
def test_evidence_shows_the_ranking_in_the_order_given(line_fit):
    _, X, y = line_fit
    processes = {"$wide$": pp.Network(hidden=(3,)), "linear": pp.Linear()}
    ranking = pp.rank_by_evidence(processes, X, y, progress=False)
    table, ax = ranking.to_frame(), pp.plots.evidence(ranking, ax=new_axes())
    assert [label.get_text() for label in ax.get_yticklabels()] == [r"\$wide\$", "linear"]
    assert list(drawn(ax, "log evidence")[0].get_xdata()) == list(table["log_evidence"])
    penalties = [np.diff(bar[:, 0])[0] for bar in drawn(ax, "Occam penalty")[0].get_segments()]
    assert penalties == pytest.approx(list(-table["log_occam_factor"]))
    assert list(drawn(ax, "most evidence")[0].get_ydata()) == [table["log_evidence"].argmax()]


def test_bad_arguments_are_named(three_classes, line_fit, two_targets):
    single, committee, X, y = three_classes
    plots = pp.plots
    for error, message, call in [
        (TypeError, "pp.Classifier, not a Regressor", lambda: plots.boundary(*line_fit)),
        (TypeError, "not a LogisticRegression", lambda: plots.uncertainty(LogisticRegression(), X)),
        (TypeError, "rank_by_evidence", lambda: plots.evidence(single)),
        (ValueError, "not fitted", lambda: plots.boundary(pp.Classifier(), X, y)),
        (ValueError, "90 rows, but y has 9", lambda: plots.boundary(single, X, y[:9])),
        (ValueError, "label 'new'", lambda: plots.reliability(single, X, ["new"] * 90)),
        (ValueError, "no feature 'z'", lambda: plots.boundary(single, X, y, features=["z", 0])),
        (ValueError, "must differ", lambda: plots.boundary(single, X, y, features=[0, "$a_1$"])),
        (ValueError, "two columns", lambda: plots.boundary(single, X, y, features="ab")),
        (ValueError, "members must", lambda: plots.boundary(committee, X, y, members=-1)),
        (ValueError, "members must", lambda: plots.boundary(committee, X, y, members=True)),
        (ValueError, "three axes", lambda: plots.boundaries(*three_classes, axes=new_axes(2))),
        (ValueError, "'kind' cannot be", lambda: plots.bands(*two_targets, feature="kind")),
        (ValueError, "from 0 to 1", lambda: plots.bands(*two_targets, target=2)),
        (ValueError, "level must", lambda: plots.bands(*line_fit, level=90)),
        (ValueError, "same classes", lambda: plots.reliability([single, line_fit[0]], X, y)),
    ]:
        with pytest.raises(error, match=message):
            call()


def test_plots_leave_matplotlibs_settings_and_the_data_alone(three_classes, line_fit):
    settings, X = dict(matplotlib.rcParams.copy()), three_classes[2].astype(str)
    pp.plots.boundary(three_classes[0], X, three_classes[3], ax=new_axes())
    pp.plots.bands(*line_fit, ax=new_axes())
    assert dict(matplotlib.rcParams.copy()) == settings
    assert X.equals(three_classes[2].astype(str))
