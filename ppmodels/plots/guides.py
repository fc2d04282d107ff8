"""Can a guide be trusted? Its coverage, its recovery of the causes, and its posterior."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from ppmodels.plots import style

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes

    from ppmodels.inversion.checks import GuideCheck
    from ppmodels.inversion.guide import Guide

_MOST_PANELS, _MOST_POINTS, _MOST_BARS = 12, 1000, 150
_FEW_VALUES = 100  # distinct whole numbers, which get a bar each


def coverage(check: "GuideCheck", *, ax: "Axes | None" = None) -> "Axes":
    """Draw the expected coverage of all the causes together, by tests of random points (TARP).

    Each region is a ball around a random point that holds some share of the guide's draws. A right
    guide follows the diagonal. A curve that leaves the band is too sure, too unsure, or biased.

    Returns:
        The matplotlib axes: `ax`, or those of a new figure.

    Example:
        pp.plots.coverage(guide.check())
    """
    from ppmodels.inference.results.ranks import band, ecdf

    _check(check)
    ax, (shares, counts), rows = style.axes(ax), ecdf(check), len(check.ranks)
    x, low, high, found = (
        np.r_[0, each, 1] for each in (shares, *np.divide([*band(check), counts[:, -1]], rows))
    )
    ax.fill_between(x, low, high, color="0.92", lw=0, label="within chance")
    ax.plot([0, 1], [0, 1], color="0.3", lw=0.8, ls="--")
    ax.plot(x, found, color=style.BLUE, label="the guide")
    ax.set(xlim=(0, 1), ylim=(0, 1), aspect="equal")
    ax.set(xlabel="credibility of a region", ylabel="share of truths inside it")
    style.legend(ax)
    return ax


def recovery(
    check: "GuideCheck", *, names: Sequence[str] | None = None, axes: "Sequence[Axes] | None" = None
) -> "list[Axes]":
    """Draw the guide's median and 90% interval against each true cause.

    Args:
        names: The causes or elements to show, such as "c" or "c[0]". By default the first twelve.

    Returns:
        The matplotlib axes, one for each element: `axes`, or those of a new figure.

    Example:
        pp.plots.recovery(guide.check())
    """
    _check(check)
    shown = _chosen(list(check.truth), names)
    if axes is None:
        columns = min(len(shown), 4)
        grid = _grid(math.ceil(len(shown) / columns), columns, 2.8).ravel()
        for spare in grid[len(shown) :]:
            spare.remove()
        axes = list(grid[: len(shown)])
    if len(axes) != len(shown):
        raise ValueError(f"There are {len(shown)} causes to draw, but {len(axes)} axes.")
    for ax, name in zip(axes, shown, strict=True):
        frames = check.truth, check.median, check.lower, check.upper
        truth, median, lower, upper = (frame[name].to_numpy()[:_MOST_BARS] for frame in frames)
        if (truth == truth.round()).all():  # side by side, or a few marks would hide all the rest
            truth = truth + np.linspace(-0.2, 0.2, len(truth))
        ax.vlines(truth, lower, upper, color=style.BLUE, lw=0.7, alpha=0.3)
        ax.plot(truth, median, ".", color=style.BLUE, ms=3)
        ax.axline((truth[0], truth[0]), slope=1, color="0.3", lw=0.8, ls="--")
        ax.set(title=style.plain(name), xlabel="truth", ylabel="median and 90% interval")
    return list(axes)


def corner(
    guide: "Guide",
    effects: Mapping[str, Any],
    *,
    truth: Mapping[str, Any] | None = None,
    reference: Any = None,
    names: Sequence[str] | None = None,
    seed: int = 0,
) -> NDArray[Any]:
    """Draw the posterior for one observation: each cause's density, and each pair's draws.

    Args:
        truth: The true causes, if they are known.
        reference: Other draws to set beside the guide's: a `Posterior`, ArviZ's data, or a dict of
            (draws, ...) values, such as `guide.correct(...).samples`.
        names: As for `recovery`.

    Returns:
        The matplotlib axes of a new figure, as a square array. Those above the diagonal are hidden.

    Example:
        pp.plots.corner(guide, {"x": observed}, reference=pp.sample(model, observed))
    """
    from ppmodels.inversion.checks import as_table
    from ppmodels.inversion.guide import Guide
    from ppmodels.inversion.programs import as_tensor

    if not isinstance(guide, Guide):
        raise TypeError(f"corner draws a guide from pp.invert, not a {type(guide).__name__}.")
    tables = {"guide": _draws(guide.to_arviz(effects, seed=seed), guide.causes)}
    shown = _chosen(list(tables["guide"]), names)
    if reference is not None:
        tables["reference"] = _draws(reference, guide.causes)
    true = as_table({name: as_tensor(x)[None] for name, x in truth.items()}) if truth else {}
    if truth and not set(true) & set(shown):
        raise ValueError(f"The truth has {list(true)}, and none of those is among {shown}.")
    axes = _grid(len(shown), len(shown), 2.2 if len(shown) > 1 else 4, sharex="col")
    for (row, column), ax in np.ndenumerate(axes):
        across, up = shown[column], shown[row]
        ax.set_visible(column <= row)
        for colour, (label, table) in zip(style.COLOURS, tables.items(), strict=False):
            if column == row and across in table:
                _density(ax, table[across].to_numpy(), color=colour, label=label)
            elif column < row and across in table and up in table:
                some = table.iloc[:: math.ceil(len(table) / _MOST_POINTS)]
                ax.plot(some[across], some[up], ".", color=colour, ms=3.5, alpha=0.4, mew=0)
        if across in true:
            ax.axvline(true[across][0], color="k", lw=0.8, label="truth")
        if column < row and up in true:
            ax.axhline(true[up][0], color="k", lw=0.8)
        if row == len(shown) - 1:
            ax.set_xlabel(style.plain(across))
        if column == 0 < row:
            ax.set_ylabel(style.plain(up))
    style.legend(axes[0, 0])
    return axes


def _density(ax: "Axes", values: NDArray[Any], **look: Any) -> None:
    from arviz_stats.base import array_stats

    distinct, counts = np.unique(values, return_counts=True)
    if len(distinct) <= _FEW_VALUES:
        ax.bar(distinct, counts / len(values), alpha=0.5, **look)
    else:
        low, high = np.quantile(values, [0.002, 0.998])  # a far draw would flatten the curve
        kept = values[(low <= values) & (values <= high)]
        # Resampled draws repeat, and would each get a spike.
        width = array_stats.kde(np.unique(kept), bw="isj")[2]
        grid, density, _ = array_stats.kde(kept, bw=float(width))
        ax.plot(grid, density, **look)
    ax.set(yticks=[])


def _draws(source: Any, causes: list[str]) -> "pd.DataFrame":
    from ppmodels.inference.results.diagnostics import exported_names
    from ppmodels.inference.results.posterior import Posterior
    from ppmodels.inversion.checks import as_table
    from ppmodels.inversion.programs import as_tensor

    keys, has_chains = {name: name for name in causes}, True
    if isinstance(source, Posterior):
        source = source.samples
    elif hasattr(source, "posterior"):
        source, keys = source.posterior, exported_names(causes)
    else:
        has_chains = False
    found = {name: as_tensor(source[key]) for name, key in keys.items() if key in source}
    if not found:
        raise ValueError(f"The reference has draws of none of the causes {causes}.")
    return as_table({name: x.flatten(0, int(has_chains)) for name, x in found.items()})


def _chosen(columns: list[str], names: Sequence[str] | None) -> list[str]:
    if names is None:
        return columns[:_MOST_PANELS]
    found = {name: [k for k in columns if k == name or k.startswith(f"{name}[")] for name in names}
    if not found or not all(found.values()):
        raise ValueError(f"names must be some of {columns}, not {names!r}.")
    return [column for each in found.values() for column in each]


def _grid(rows: int, columns: int, side: float, **options: Any) -> NDArray[Any]:
    from matplotlib import pyplot

    size = side * columns, side * rows
    return pyplot.subplots(
        rows, columns, figsize=size, squeeze=False, layout="constrained", **options
    )[1]


def _check(check: Any) -> None:
    from ppmodels.inversion.checks import GuideCheck

    if not isinstance(check, GuideCheck):
        raise TypeError(f"This plot draws guide.check(), not a {type(check).__name__}.")
