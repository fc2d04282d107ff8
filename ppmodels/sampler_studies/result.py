"""The result of a study of samplers, as a table and as a plot."""

from collections.abc import Sequence
from dataclasses import dataclass
from html import escape
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy.stats import norm

from ppmodels.plots import style

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_SHOWN = {
    "gradients": "{:,.0f}",
    "cpu_seconds": "{:.2f}",
    "ess": "{:,.0f}",
    "ess_per_1000_gradients": "{:.1f}",
    "ess_per_second": "{:,.0f}",
    "divergences": "{:.0f}",
    "error": "{:.3f}",
    "monte_carlo_error": "{:.3f}",
    "worst_z": "{:.1f}",
}
_PANELS = {
    "ess_per_1000_gradients": "least ESS for 1,000 gradients",
    "ess_per_second": "least ESS a CPU second",
    "error": "error, in standard deviations",
}
_FALSE_ALARMS = 0.001  # of one run, over all its moments


@dataclass(frozen=True, eq=False, repr=False)
class SamplerStudy:
    """`moments` has a row for each known mean and standard deviation in each run."""

    _table: pd.DataFrame
    moments: pd.DataFrame

    def to_frame(self) -> pd.DataFrame:
        """A row for each target and sampler. The manual's page on studies explains the columns.

        Example:
            study.to_frame()["ess_per_1000_gradients"].unstack()
        """
        table = self._table.copy()
        table.insert(table.shape[1] - 1, "biased", table["worst_z"] > self._z_limits())
        return table

    def plot(self, axes: "Sequence[Axes] | None" = None) -> "Sequence[Axes]":
        """Efficiency by gradients and by time, and the error, on three axes, which are returned.

        A line runs from each error to its Monte Carlo error. Hollow marks did not converge.

        Example:
            study.plot()[0].figure.savefig("study.png")
        """
        table = self._table
        targets, samplers = (table.index.unique(level) for level in ("target", "sampler"))
        if axes is None:
            from matplotlib import pyplot

            size = 11, 1.6 + len(targets) * (0.2 + 0.08 * len(samplers))
            axes = pyplot.subplots(1, 3, figsize=size, sharey=True, layout="constrained")[1]
        if len(axes) != len(_PANELS):
            raise ValueError(f"The plot needs three axes, not {len(axes)}.")
        for ax, (column, label) in zip(axes, _PANELS.items(), strict=True):
            for k, sampler in enumerate(samplers):
                rows, look = table.xs(sampler, level="sampler"), style.series_style(k)
                y = np.arange(len(targets)) + 0.8 * ((k + 0.5) / len(samplers) - 0.5)
                x, colour = rows[column].where(rows[column] > 0), look["color"]
                if column == "error":
                    ax.hlines(y, rows["monte_carlo_error"], x, color=colour, lw=1)
                    ax.plot(rows["monte_carlo_error"], y, "|", color=colour)
                ax.plot(x, y, ls="", markerfacecolor="white", **look)
                ax.plot(
                    x.where(rows["converged"]), y, ls="", label=style.plain(sampler, 60), **look
                )
            for row in range(0, len(targets), 2):
                ax.axhspan(row - 0.5, row + 0.5, color="0.95", lw=0, zorder=0)
            ax.set(xlabel=label, ylim=(len(targets) - 0.5, -0.5))
            _log_scale(ax, table[column])
        axes[0].set_yticks(range(len(targets)), map(style.plain, targets))
        axes[0].plot([], [], "o", color="0.3", markerfacecolor="white", label="not converged")
        axes[0].plot([], [], "|", color="0.3", label="Monte Carlo error")
        figure: Any = axes[0].figure
        place = "outside upper center" if figure.get_constrained_layout() else "upper center"
        entries = axes[0].get_legend_handles_labels()
        figure.legend(*entries, loc=place, ncols=min(len(entries[0]), 4), frameon=False)
        return axes

    def __repr__(self) -> str:
        return "\n".join([self._shown().to_string(), "", *self._findings()])

    def _repr_html_(self) -> str:
        notes = "".join(f"<p>{escape(line)}</p>" for line in self._findings())
        return f'<div class="tex2jax_ignore mathjax_ignore">{self._shown().to_html()}{notes}</div>'

    def _z_limits(self) -> Any:
        """Four standard errors, or more where there are so many moments that chance gives four."""
        if self.moments.empty:
            return np.inf
        counts = self.moments.groupby(["target", "sampler"]).size().reindex(self._table.index)
        return np.maximum(4, norm.isf(_FALSE_ALARMS / 2 / counts))

    def _shown(self) -> pd.DataFrame:
        shown = {k: self._table[k].map(f.format, na_action="ignore") for k, f in _SHOWN.items()}
        return pd.DataFrame(shown).dropna(axis=1, how="all").fillna("")

    def _findings(self) -> list[str]:
        table, lines = self.to_frame(), []
        kinds = {
            "Not converged": ~table["converged"],
            "Further from the reference than chance allows, with no warning": table["biased"]
            & table["converged"],
            "Not tested for bias, for lack of a reference or of draws": table["worst_z"].isna(),
        }
        for title, is_so in kinds.items():
            runs = table[is_so].reset_index().groupby("sampler", sort=False)["target"]
            if parts := [f"{sampler} on {', '.join(targets)}" for sampler, targets in runs]:
                lines.append(f"{title}: {'; '.join(parts)}.")
        return lines or ["Every run converged, and none is found to be biased."]


def _log_scale(ax: "Axes", values: pd.Series) -> None:
    from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

    if (shown := values[values > 0]).empty:
        ax.set_xticks([])
        return
    ax.set_xscale("log")
    low, high = ax.get_xlim()
    ax.set_xlim(min(low, shown.min() / 2), max(high, shown.max() * 2))
    ax.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 20 * low else (1,)))
    ax.xaxis.set_major_formatter(FuncFormatter(lambda x, _: f"{x:,.10g}"))
    ax.xaxis.set_minor_formatter(NullFormatter())
