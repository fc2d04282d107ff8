"""How unsure a fit is, along one feature or from row to row."""

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from ppmodels.frames import as_pandas
from ppmodels.inference.options import check_count
from ppmodels.plots import style
from ppmodels.plots.checks import (
    check_kind,
    check_takes_tables,
    check_target,
    takes_tables,
    target_values,
)
from ppmodels.plots.slices import Floats, Slice, along, is_one_number, spread_rows, take

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from ppmodels.estimators.base import Estimator
    from ppmodels.estimators.regressor import Regressor

_TICKS = 200
_MOST_ROWS = 300
_MOST_POINTS = 1000


def bands(
    regressor: "Regressor",
    X: Any,
    y: Any,
    *,
    feature: Any = None,
    target: int = 0,
    level: float = 0.9,
    members: int = 20,
    ax: "Axes | None" = None,
) -> "Axes":
    """Draw the prediction, central intervals for a new target and for the mean, and the rows.

    The horizontal axis is X's only column, or else `feature`, and some `members` are drawn along
    it. Other columns are held at typical values, and each row keeps its own residual. With neither,
    rows are put in order of their predictions. `target` is a position among vector targets.

    Returns:
        The matplotlib axes: `ax`, or those of a new figure.

    Example:
        pp.plots.bands(regressor, X, y, feature="dose", level=0.95)
    """
    from matplotlib.lines import Line2D

    from ppmodels.estimators.uncertainty import predictive_quantiles

    check_kind(regressor, "regressor")
    check_target(regressor, target)
    check_count("members", members, 0)
    if not 0 < level < 1:
        raise ValueError(f"level must lie between 0 and 1, as 0.9 does, not {level!r}.")
    X, y = as_pandas(X), as_pandas(y)
    observed = target_values(regressor, X, y)[:, target]

    def chosen(values: Floats) -> Floats:
        return values[..., target] if regressor.sizes_.targets else values

    line = _line(regressor, X, feature)
    shown = spread_rows(len(observed), _MOST_ROWS if line is None else _MOST_POINTS)
    predicted = chosen(regressor.predict(take(X, shown)))
    if line is None:
        shown = shown[np.argsort(predicted, kind="stable")]
        rows, mean, heights = take(X, shown), np.sort(predicted), observed[shown]
        places = ticks = 100 * (np.arange(len(shown)) + 0.5) / len(shown)
    else:
        (ticks,), places = line.ticks(_TICKS), line.points[shown, 0]
        rows = line.rows(ticks[:, None])
        mean = chosen(regressor.predict(rows))
        on_line = chosen(regressor.predict(line.rows(line.points[shown])))
        heights = on_line + observed[shown] - predicted
    tails = [(1 - level) / 2, (1 + level) / 2]
    outer = chosen(predictive_quantiles(regressor, rows, tails))
    means = chosen(regressor.votes(rows))

    ax, colour = style.axes(ax), style.method_style(regressor.method)["color"]
    ax.plot(ticks, mean, color="black", lw=1.5, zorder=3, label="prediction")
    ax.scatter(places, heights, 9, "0.15", linewidths=0, alpha=0.8, zorder=4, label="rows")
    fill = {"color": colour, "lw": 0, "step": "mid" if line is None else None}
    ax.fill_between(ticks, *outer, alpha=0.22, label=f"{100 * level:g}% for a new target", **fill)
    if len(means) > 1:
        inner = np.quantile(means, tails, axis=0)
        ax.fill_between(ticks, *inner, alpha=0.4, label=f"{100 * level:g}% for the mean", **fill)
        for member in means[spread_rows(len(means), 0 if line is None else members)]:
            # Not scaled to: one wild member would flatten the rest.
            ax.add_artist(Line2D(ticks, member, color=colour, lw=0.5, alpha=0.5, label="_member"))
    if line is None:
        ax.set(xlabel="rows in order of prediction (%)", xlim=(0, 100))
    else:
        ax.set(xlabel=line.horizontal_label, xlim=(ticks[0], ticks[-1]))
    moved = line is not None and line.caption
    ax.set_ylabel(_target_name(y, target) + ", less the other features' effect" * bool(moved))
    reach = np.r_[outer.ravel(), heights]
    style.legend_above(ax, 2, reach.min(), reach.max())
    return ax


def uncertainty(
    estimator: "Estimator",
    X: Any,
    *,
    feature: Any = None,
    target: int = 0,
    ax: "Axes | None" = None,
) -> "Axes":
    """Stack the members' disagreement (ignorance) on the noise that they agree on.

    More rows would reduce the ignorance but not the noise. For classes they are the mutual
    information and the mean entropy; for regression, variances. The horizontal axis is X's only
    column, or `feature`, as in `bands`; or else the rows in order of their total.

    Returns:
        The matplotlib axes: `ax`, or those of a new figure.

    Example:
        pp.plots.uncertainty(committee, X, feature="dose")
    """
    from ppmodels.estimators.uncertainty import noise_and_ignorance

    classifies = check_kind(estimator, "classifier", "regressor") == "classifier"
    check_target(estimator, target)
    X = as_pandas(X)
    line = _line(estimator, X, feature)
    if line is None:
        rows = take(X, spread_rows(len(X), _MOST_POINTS))
    else:
        (ticks,) = line.ticks(_TICKS)
        rows = line.rows(ticks[:, None])
    noise, ignorance = (
        part.reshape(len(part), -1)[:, target] for part in noise_and_ignorance(estimator, rows)
    )
    ax = style.axes(ax)
    if line is None:
        return draw_split_by_row(ax, noise, ignorance, classifies)
    places = line.points[spread_rows(len(X), _MOST_POINTS), 0]
    ax.plot(places, np.zeros(len(places)), "k", marker=3, ls="", ms=5, mew=0.6, label="rows")
    _draw_split(ax, ticks, noise, ignorance, classifies, step=None)
    ax.set(xlabel=line.horizontal_label, xlim=(ticks[0], ticks[-1]))
    return ax


def draw_split_by_row(ax: "Axes", noise: Floats, ignorance: Floats, classifies: bool) -> "Axes":
    order = np.argsort(noise + ignorance, kind="stable")
    # Neighbours are averaged, or many rows would be a blur.
    groups = np.array_split(order, min(len(order), 100))
    edges = 100 * np.cumsum([0, *map(len, groups)]) / len(order)
    noise, ignorance = (
        np.array([part[rows].mean() for rows in [*groups, groups[-1]]])
        for part in (noise, ignorance)
    )
    _draw_split(ax, edges, noise, ignorance, classifies, step="post")
    ax.set(xlabel="rows, from the surest to the least sure (%)", xlim=(0, 100))
    return ax


def _draw_split(
    ax: "Axes", ticks: Floats, noise: Floats, ignorance: Floats, classifies: bool, step: Any
) -> None:
    ax.fill_between(ticks, noise, color=style.GREY, lw=0, step=step, label="noise")
    total = noise + ignorance
    ax.fill_between(ticks, noise, total, color=style.BLUE, lw=0, step=step, label="ignorance")
    ax.set_ylabel("entropy of the prediction (nats)" if classifies else "predictive variance")
    style.legend_above(ax, 3, 0, total.max())


def _line(estimator: "Estimator", X: Any, feature: Any) -> Slice | None:
    if feature is not None:
        check_takes_tables(estimator)
        return along(X, [feature])
    return along(X, [0]) if takes_tables(estimator) and is_one_number(X) else None


def _target_name(y: Any, target: int) -> str:
    name = y.columns[target] if isinstance(y, pd.DataFrame) else getattr(y, "name", None)
    if isinstance(name, str):
        return style.plain(name)
    return f"target {target}" if np.ndim(y) == 2 and np.shape(y)[1] > 1 else "target"
