"""The result of a study: the verdict at each value of one setting, as a table and as a plot."""

from dataclasses import dataclass
from html import escape
from itertools import groupby
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from ppmodels.comparison.result import Comparison
from ppmodels.plots import style

if TYPE_CHECKING:
    from matplotlib.axes import Axes

LEARNT = "learnt"  # in place of a prior scale that is not fixed
_OUTCOMES = {"committee": "the committee wins", "map": "the MAP network wins"}


@dataclass(frozen=True, eq=False, repr=False)
class Study:
    """`comparisons` holds the full results behind the table."""

    _table: pd.DataFrame
    comparisons: list[Comparison]

    def to_frame(self) -> pd.DataFrame:
        """A row for each value: each method's and baseline's log loss, and then the verdict."""
        return self._table.copy()

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Log loss against the setting. Inside the band, the MAP network is level."""
        ax, table, first = style.axes(ax), self._table, self.comparisons[0]
        is_fixed = np.array([value != LEARNT for value in table.index])
        x = table.index[is_fixed].to_numpy(dtype=float)
        x = np.append(x, [3 * x.max(initial=0) or 1.0] * (~is_fixed).sum())  # apart, on the right

        margin = 2 * table["standard_error"].to_numpy()
        low, high = table["committee"].to_numpy() - margin, table["committee"].to_numpy() + margin
        band: dict[str, Any] = {"color": style.method_style("committee")["color"], "alpha": 0.15}
        ax.fill_between(x, low, high, is_fixed, lw=0, label="undecided if map is here", **band)
        if is_fixed.sum() == 1 or not is_fixed.all():
            alone = ~is_fixed | (is_fixed.sum() == 1)
            ax.vlines(x[alone], low[alone], high[alone], lw=14, **band)

        baseline = table[self._baselines].mean().idxmin()
        for method in [*first.settings["methods"], baseline]:
            losses, look = table[method].to_numpy(), style.method_style(method)
            label = f"best baseline: {style.plain(method)}" if method == baseline else method
            ax.plot(x[is_fixed], losses[is_fixed], label=label, **look)
            ax.plot(x[~is_fixed], losses[~is_fixed], linestyle="", **look)
        if (doubtful := ~table["converged"].to_numpy()).any():
            ring: dict[str, Any] = {"s": 160, "facecolors": "none", "edgecolors": style.VERMILION}
            ax.scatter(x[doubtful], table["committee"][doubtful], label="not converged", **ring)

        ax.set(xscale="log", xlabel=self._setting, ylabel="held-out log loss (nats a row)")
        ax.set_xticks(x, map(_shown, table.index))
        ax.set_xticks([], minor=True)
        style.legend(ax)
        return ax

    def __repr__(self) -> str:
        return f"{self._table.to_string(float_format='{:.4f}'.format)}\n\n{self._summary()}"

    def _repr_html_(self) -> str:
        table = self._table.to_html(float_format="{:.4f}".format)
        return f"<div>{table}<p><strong>{escape(self._summary())}</strong></p></div>"

    @property
    def _baselines(self) -> list[str]:
        return [n for n, score in self.comparisons[0].methods.items() if score.process is None]

    @property
    def _setting(self) -> str:
        return str(self._table.index.name).replace("_", " ")

    def _summary(self) -> str:
        runs = [
            f"{_OUTCOMES.get(winner, 'undecided')} at {', '.join(_shown(v) for v, _ in run)}"
            for winner, run in groupby(self._table["winner"].items(), key=lambda row: row[1])
        ]
        summary = f"By {self._setting}: {'; '.join(runs)}."
        baseline = self._table[self._baselines].min(axis=1)
        if len(
            beaten := self._table.index[baseline < self._table[["map", "committee"]].min(axis=1)]
        ):
            summary += f" A cheap baseline leads both at {', '.join(map(_shown, beaten))}."
        if len(doubtful := self._table.index[~self._table["converged"]]):
            summary += f" The committee did not converge at {', '.join(map(_shown, doubtful))}."
        return summary


def _shown(value: Any) -> str:
    return f"{value:g}" if isinstance(value, float) else str(value)
