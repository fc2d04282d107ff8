"""A perceptron's learning curves."""

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from ppmodels.inference.version_space.theory import generalisation_error
from ppmodels.plots.style import axes, series_style

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def learning_curves(curves: pd.DataFrame, *, ax: "Axes | None" = None) -> "Axes":
    """Draw the result of `pp.learning_curves`: measurements, ± 2 standard errors, and theory.

    Returns:
        The matplotlib axes: `ax`, or those of a new figure.

    Example:
        pp.plots.learning_curves(pp.learning_curves(inputs=10, teachers=5))
    """
    ax = axes(ax)
    alphas = 1.05 * curves["alpha"].max() * np.linspace(0, 1, 25) ** 2
    for k, (members, rows) in enumerate(curves.groupby("members")):
        size = None if np.isinf(members) else int(members)
        name = {1: "Gibbs: one draw", None: "Bayes: whole space"}.get(size, f"majority of {size}")
        look = series_style(k)
        ax.plot(alphas, [generalisation_error(a, size) for a in alphas], color=look["color"], lw=1)
        bars = 2 * rows["standard_error"]
        ax.errorbar(rows["alpha"], rows["error"], bars, ls="", ms=4, label=name, **look)
    ax.set(xlabel="patterns per input, α", ylabel="generalisation error", xlim=(0, None))
    ax.set_ylim(bottom=0)
    ax.legend(title="points: measured; lines: theory", frameon=False)
    return ax
