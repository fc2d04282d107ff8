"""Does the truth fall among the draws as often as they say?"""

from typing import TYPE_CHECKING

import numpy as np

from ppmodels.plots import style

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from ppmodels.inference.results.ranks import Ranks

_NAMED, _MOST_DRAWN = 5, 100


def ranks(result: "Ranks", *, ax: "Axes | None" = None) -> "Axes":
    """Draw how far each quantity's ranks are from uniform. A curve that leaves the band fails.

    A curve that is high on the left and low on the right means that the draws are too narrow, and
    the reverse that they are too wide. One hump means that they are too high, and one dip that they
    are too low. The five worst quantities are named.

    Returns:
        The matplotlib axes: `ax`, or those of a new figure.

    Example:
        pp.plots.ranks(pp.studies.calibration(model, x, y))
    """
    from ppmodels.inference.results.ranks import Ranks, band, ecdf

    if not isinstance(result, Ranks):
        raise TypeError(f"ranks draws the result of a calibration, not a {type(result).__name__}.")
    ax, (shares, counts) = style.axes(ax), ecdf(result)
    x = np.r_[0, shares, 1]

    def excess(count: np.ndarray) -> np.ndarray:
        return np.pad(count / len(result.ranks) - shares, 1)

    low, high = map(excess, band(result))
    ax.fill_between(x, low, high, color="0.92", lw=0, label="within chance")
    ax.axhline(0, color="0.3", lw=0.8, ls="--")
    order = np.argsort(result.to_frame()["p_value"].to_numpy(), kind="stable")
    for column in order[_NAMED:_MOST_DRAWN]:
        ax.plot(x, excess(counts[:, column]), color=style.GREY, lw=0.6)
    for colour, column in zip(style.COLOURS, order[:_NAMED], strict=False):
        name = style.plain(result.ranks.columns[column])
        ax.plot(x, excess(counts[:, column]), color=colour, lw=1.5, label=name)
    ax.set(
        xlim=(0, 1),
        xlabel="quantile of the draws",
        ylabel="share of truths below it, less the share expected",
    )
    style.legend(ax, ncols=2)
    return ax
