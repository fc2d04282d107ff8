"""The evidence for each of several processes."""

from typing import TYPE_CHECKING, Any

import numpy as np

from ppmodels.plots import style

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def evidence(ranking: Any, *, ax: "Axes | None" = None) -> "Axes":
    """Draw the result of `rank_by_evidence`, with the processes in the order given.

    Each one's log evidence lies below its best fit's log likelihood by the Occam penalty.

    Returns:
        The matplotlib axes: `ax`, or those of a new figure.

    Example:
        pp.plots.evidence(pp.rank_by_evidence([pp.Linear(), pp.Network(2)], X, y))
    """
    table = ranking.to_frame() if hasattr(ranking, "to_frame") else None
    if table is None or "log_evidence" not in table:
        raise TypeError(f"Give the result of rank_by_evidence, not a {type(ranking).__name__}.")
    ax, places = style.axes(ax), np.arange(len(table))
    fit, support = table["log_likelihood"].to_numpy(float), table["log_evidence"].to_numpy(float)
    ax.plot(support, places, "o-", color=style.BLUE, zorder=3, label="log evidence")
    ax.hlines(places, support, fit, color=style.GREY, lw=3, label="Occam penalty")
    ax.plot(fit, places, "s", color=style.ORANGE, label="log likelihood of the best fit")
    best = [int(np.argmin(table["rank"]))]
    ax.plot(support[best], best, "ko", ms=13, mfc="none", zorder=4, label="most evidence")
    if (doubtful := ~table["converged"].to_numpy(bool)).any():
        cross: dict[str, Any] = {"ms": 11, "color": style.VERMILION, "zorder": 4}
        ax.plot(support[doubtful], places[doubtful], "x", label="did not converge", **cross)
    ax.set_yticks(places, [style.plain(name) for name in table.index])
    ax.set(xlabel="nats", ylim=(len(table) - 0.5, -0.5 - 0.2 * len(table)))  # room for the legend
    style.legend(ax, ncols=2, loc="upper center")
    return ax
