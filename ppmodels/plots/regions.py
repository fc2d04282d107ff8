"""Where a classifier puts its boundaries, and where its members disagree."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ppmodels.frames import as_pandas
from ppmodels.inference.options import check_count
from ppmodels.plots import style
from ppmodels.plots.checks import check_kind, check_takes_tables, row_classes
from ppmodels.plots.slices import Floats, Slice, along, best_plane, spread_rows

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from ppmodels.estimators.classifier import Classifier

_TICKS = 72
_MOST_POINTS = 1000
_MOST_IN_LEGEND = 12
_DEEPEST_TINT = 0.42


class _Map(NamedTuple):
    """A classifier on a grid. Each array starts with the axes (vertical, horizontal)."""

    log_q: Floats  # (..., classes)
    members: Floats  # (..., members drawn, classes), of log probabilities
    dissent: Floats  # the share of all members whose label is not the commonest


def boundary(
    classifier: "Classifier",
    X: Any,
    y: Any,
    *,
    features: Sequence[Any] | None = None,
    members: int = 20,
    ax: "Axes | None" = None,
) -> "Axes":
    """Draw a classifier's boundary, those of some of its `members`, and the rows of X.

    The tint is the most probable class's, and fades with its probability. `features` names the two
    axes; other columns are then held at their medians, or commonest values. Left out, the plane is
    one on which the rows keep their predictions well, and may be slanted across all the columns.

    Returns:
        The matplotlib axes: `ax`, or those of a new figure.

    Example:
        pp.plots.boundary(classifier, X, y, features=["age", "dose"])
    """
    plane, c = _plane_and_classes(classifier, X, y, features, members)
    grid = _evaluate(classifier, plane, members)
    ax = style.axes(ax)
    _draw_regions(ax, plane, grid)
    _draw_rows(ax, plane, c, classifier, legend=True)
    return ax


def boundaries(
    single: "Classifier",
    committee: "Classifier",
    X: Any,
    y: Any,
    *,
    features: Sequence[Any] | None = None,
    members: int = 20,
    axes: "Sequence[Axes] | None" = None,
) -> "tuple[Axes, Axes, Axes]":
    """Draw one network, a committee with some of its members, and the members' disagreement.

    The three `axes` show one plane, chosen as in `boundary`. Disagreement is the share of all the
    members that vote against the commonest label.

    Returns:
        The three matplotlib axes, from left to right.

    Example:
        left, _, _ = pp.plots.boundaries(single, committee, X, y)
        left.figure.savefig("boundaries.png")
    """
    check_kind(single, "classifier")
    plane, c = _plane_and_classes(committee, X, y, features, members)
    if list(single.classes_) != list(committee.classes_):
        raise ValueError("The two classifiers were fitted to different classes.")
    if axes is not None and np.shape(np.array(axes, dtype=object)) != (3,):
        raise ValueError("axes must hold three axes, as from plt.subplots(1, 3).")
    alone, together = _evaluate(single, plane, 0), _evaluate(committee, plane, members)
    if axes is None:
        from matplotlib import pyplot

        axes = pyplot.subplots(1, 3, figsize=(13, 4.2), layout="constrained")[1]
    left, middle, right = axes
    _draw_regions(left, plane, alone)
    _draw_regions(middle, plane, together)
    _draw_dissent(right, plane, together)
    for ax in axes:
        _draw_rows(ax, plane, c, committee, legend=ax is left)
    drawn = together.members.shape[2]
    left.set_title(style.method_title(single.method))
    middle.set_title(
        style.method_title(committee.method) + f", and {drawn} of its members" * bool(drawn)
    )
    right.set_title("Members that vote against the rest")
    return left, middle, right


def _plane_and_classes(
    classifier: "Classifier", X: Any, y: Any, features: Sequence[Any] | None, members: int
) -> tuple[Slice, NDArray[np.intp]]:
    check_kind(classifier, "classifier")
    check_takes_tables(classifier)
    check_count("members", members, 0)
    X = as_pandas(X)
    c = row_classes(classifier, X, y)
    if features is None:
        return best_plane(X, classifier.predict_proba), c
    if isinstance(features, str) or np.shape(features) != (2,):
        raise ValueError(f"features must name two columns, not {features!r}.")
    return along(X, features), c


def _evaluate(classifier: "Classifier", plane: Slice, members: int) -> _Map:
    import torch

    from ppmodels.estimators.inspection import summarise_votes

    classes = len(classifier.classes_)

    def summary(each: torch.Tensor) -> torch.Tensor:
        drawn = spread_rows(len(each), members if len(each) > 1 else 0)
        votes = each.argmax(-1).T
        counts = votes.new_zeros(len(votes), classes).scatter_add(1, votes, torch.ones_like(votes))
        dissent = 1 - counts.amax(1, keepdim=True).double() / len(each)
        return torch.cat([dissent, *each[drawn]], dim=1)

    rows = plane.rows(np.stack(np.meshgrid(*plane.ticks(_TICKS)), axis=-1).reshape(-1, 2))
    dissent, drawn = np.hsplit(summarise_votes(classifier, rows, summary), [1])
    log_q = np.hstack([classifier.predict_log_proba(rows), drawn])
    # A floor, since a version space's members give probability 0.
    log_q = log_q.clip(-700).reshape(_TICKS, _TICKS, -1, classes)
    return _Map(log_q[:, :, 0], log_q[:, :, 1:], dissent.reshape(_TICKS, _TICKS))


def _draw_regions(ax: "Axes", plane: Slice, grid: _Map) -> None:
    from matplotlib.colors import to_rgb
    from scipy.ndimage import zoom

    classes = grid.log_q.shape[-1]
    # Log probabilities are smooth, so a finer picture can be interpolated from them.
    log_q = zoom(grid.log_q, (4, 4, 1), order=1)
    sureness = (np.exp(log_q.max(-1, keepdims=True)) - 1 / classes) / (1 - 1 / classes)
    colours = np.array([to_rgb(style.series_style(k)["color"]) for k in range(classes)])
    _draw_image(ax, plane, 1 - _DEEPEST_TINT * sureness.clip(0) * (1 - colours[log_q.argmax(-1)]))
    for member in np.moveaxis(grid.members, 2, 0):
        _draw_boundary(
            ax, plane, member, "member", color="0.2", lw=0.6, alpha=max(0.8 / classes, 0.1)
        )
    _draw_boundary(ax, plane, grid.log_q, "boundary", color="black", lw=1.8)


def _draw_dissent(ax: "Axes", plane: Slice, grid: _Map) -> None:
    from matplotlib.colors import LinearSegmentedColormap
    from matplotlib.ticker import PercentFormatter

    shades = LinearSegmentedColormap.from_list("dissent", ["white", "#A99BD1", "#4B2E83"])
    image = _draw_image(ax, plane, grid.dissent, cmap=shades, vmin=0, vmax=0.5)
    image.set_clim(0, max(0.5, grid.dissent.max()))
    ax.figure.colorbar(image, ax.inset_axes((1.03, 0, 0.04, 1)), format=PercentFormatter(1, 0))


def _draw_image(ax: "Axes", plane: Slice, values: Floats, **options: Any) -> Any:
    u, v = plane.ticks(len(values))
    du, dv = (u[1] - u[0]) / 2, (v[1] - v[0]) / 2
    extent = (u[0] - du, u[-1] + du, v[0] - dv, v[-1] + dv)
    image = ax.imshow(
        values, extent=extent, origin="lower", aspect="auto", interpolation="bilinear", **options
    )
    ax.set(xlim=(u[0], u[-1]), ylim=(v[0], v[-1]), ylabel=plane.labels[1])
    ax.set_xlabel(plane.horizontal_label)
    return image


def _draw_boundary(ax: "Axes", plane: Slice, log_q: Floats, name: str, **options: Any) -> None:
    """Where the two most probable classes tie, as one collection of lines."""
    from contourpy import contour_generator
    from matplotlib.collections import LineCollection

    lines: list[Any] = []
    (u, v), winners = plane.ticks(_TICKS), np.unique(log_q.argmax(-1))
    for k in winners[:-1]:  # the last one's border is made of the others'
        margin = log_q[..., k] - log_q[..., winners[winners != k]].max(-1)
        lines += contour_generator(u, v, margin).lines(0)
    ax.add_collection(LineCollection(lines, label=f"_{name}", zorder=1, **options), autolim=False)


def _draw_rows(
    ax: "Axes", plane: Slice, c: NDArray[np.intp], classifier: "Classifier", legend: bool
) -> None:
    shown = spread_rows(len(c), _MOST_POINTS)
    u, v = plane.points[shown].T
    size = float(np.clip(4000 / len(shown), 9, 30))
    is_crowded = len(classifier.classes_) > 4
    handles = [
        ax.scatter(
            u[c[shown] == k],
            v[c[shown] == k],
            s=size,
            edgecolors="0.15",
            linewidths=0.35,
            zorder=2,
            label=style.plain(label, longest=16 if is_crowded else 40),
            **style.series_style(k),
        )
        for k, label in enumerate(classifier.classes_)
    ]
    if legend:
        more = len(handles) - _MOST_IN_LEGEND
        style.legend(
            ax,
            handles=handles[:_MOST_IN_LEGEND],
            title=f"{_MOST_IN_LEGEND} of {len(handles)} classes" if more > 0 else None,
            ncols=2 if is_crowded else 1,
            handletextpad=0.1,
            columnspacing=0.3,
            labelspacing=0.3,
            markerscale=np.sqrt(30 / size),
            fontsize="x-small" if is_crowded else "small",
        )
