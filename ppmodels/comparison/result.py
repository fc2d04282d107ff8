"""A finished comparison, as text, as HTML, as a data frame and as plain values."""

import math
from dataclasses import asdict, dataclass
from html import escape
from typing import Any

import pandas as pd

from ppmodels.comparison.data import Data
from ppmodels.comparison.importances import permutation_importances
from ppmodels.comparison.pairing import Difference
from ppmodels.comparison.scores import Score
from ppmodels.comparison.verdict import Verdict, judge, ranked, remarks

_MEASURES = {
    "classify": ("error", "log_loss", "brier", "calibration_error"),
    "regress": ("rmse", "log_loss", "coverage"),
}
_COLUMNS = {
    "error": ("error", ".1%"),
    "rmse": ("rmse", ".4g"),
    "log_loss": ("log loss", ".4f"),
    "brier": ("Brier", ".4f"),
    "calibration_error": ("calibration", ".3f"),
    "coverage": ("90% coverage", ".1%"),
    "seconds": ("seconds", ".1f"),
}
_DETAILS = ("seconds", "backend", "converged", "impossible_rows", "monte_carlo_error")


@dataclass(frozen=True, eq=False, repr=False)
class Comparison(Data):
    """What `compare` returns.

    Attributes:
        methods: A `Score` for each method and then each baseline. With several processes, a
            method's name is "process: method".
        verdict: What to use, and the committee against the MAP network.
        settings: The arguments and versions that repeat the run.
        rows, test_rows: How many rows the table has, and how many were scored.
        X, y, splits, tested: The training and then the test rows, and how they were used.
        groups, sample_weight: Each of those rows' group, as a number, and its weight; or None.
        notes: What was assumed, and anything odd about the data or the fits.
    """

    methods: dict[str, Score]
    verdict: Verdict
    settings: dict[str, Any]

    @property
    def verdicts(self) -> dict[str, Verdict]:
        """Each process's own verdict."""
        scores: dict[str, dict[str, Score]] = {}
        for name, score in self.methods.items():
            if score.process is not None:
                scores.setdefault(score.process, {})[name] = score
        baselines = {name: self.methods[name] for name in ranked(self.methods, baselines=True)}
        return {process: judge(own | baselines) for process, own in scores.items()}

    @property
    def reference(self) -> str:
        """The method from which the table's differences are taken: the committee, if it ran."""
        return self.verdict.committee or ranked(self.methods, baselines=False)[0]

    @property
    def backend(self) -> str:
        """The back end that ran the committee. Each method's score names its own."""
        return self.methods[self.reference].backend

    def difference(self, method: str, other: str) -> Difference:
        """One method's log loss less another's, paired by row: its mean and standard error."""
        for name in (method, other):
            if name not in self.methods:
                raise ValueError(f"{name!r} is not one of the methods, {list(self.methods)}.")
        return self.methods[method]._minus(self.methods[other])

    def importances(self, method: str | None = None) -> "pd.Series[float]":
        """How much the log loss rises when each input is shuffled, from the largest down.

        It is for the first split's fit by `method`, by default the best that is not a baseline.

        Example:
            >>> result.importances().head()
        """
        names = ranked(self.methods, baselines=False)
        if method not in (None, *names):
            raise ValueError(f"method must be one of {names}, not {method!r}.")
        if not self._has_columns:
            raise ValueError("Only the columns of a table can be shuffled.")
        fitted = self.methods[method or names[0]].estimator
        return permutation_importances(fitted, self, self.settings["seed"])

    def to_frame(self) -> pd.DataFrame:
        """A row for each method. `difference` is its log loss less that of `reference`."""
        return pd.DataFrame.from_dict(self._summaries(), orient="index").rename_axis("method")

    def to_dict(self) -> dict[str, Any]:
        """The summary as plain values: what `ppmodels compare --json` prints."""
        methods = self._summaries()
        for name, score in self.methods.items():
            methods[name]["diagnostics"] = score.diagnostics
            methods[name]["folds"] = score.folds.to_dict("records")
            if score.restarts is not None:
                methods[name]["restarts"] = score.restarts.to_dict("records")
        return _finite(
            {
                "rows": self.rows,
                "test_rows": self.test_rows,
                "folds": self.folds,
                "groups": self._group_count(),
                "features": self.features,
                "target": self.target,
                "task": self.task,
                "classes": self.classes,
                "backend": self.backend,
                "methods": methods,
                "reference": self.reference,
                "verdict": asdict(self.verdict),
                "remarks": self._remarks(),
                "notes": self.notes,
                "settings": self.settings,
            }
        )

    def __repr__(self) -> str:
        table = self._table()
        first, *others = (max(map(len, column)) for column in zip(*table, strict=True))
        lines = [
            "  ".join([name.ljust(first), *map(str.rjust, cells, others)]).rstrip()
            for name, *cells in table
        ]
        parts = [[self._heading()], lines, self.verdict._lines, self._remarks(), self.notes]
        return "\n\n".join("\n".join(part) for part in parts if part)

    def _repr_html_(self) -> str:
        def tags(name: str, texts: list[str]) -> str:
            return "".join(f"<{name}>{escape(text)}</{name}>" for text in texts)

        header, *body = self._table()
        rows = "".join(f"<tr>{tags('td', row)}</tr>" for row in body)
        return (
            # The classes stop MathJax from reading dollar signs in labels as mathematics.
            f'<div class="tex2jax_ignore mathjax_ignore">{tags("p", [self._heading()])}'
            f"<table><thead><tr>{tags('th', header)}</tr></thead><tbody>{rows}</tbody></table>"
            f"<p>{'<br>'.join(tags('strong', [line]) for line in self.verdict._lines)}</p>"
            f"{tags('p', self._remarks() + self.notes)}</div>"
        )

    def _summaries(self) -> dict[str, dict[str, Any]]:
        summaries = {}
        for name, score in self.methods.items():
            gap = self.difference(name, self.reference)
            summaries[name] = {
                **{key: getattr(score, key) for key in _MEASURES[self.task]},
                "difference": gap.mean,
                "standard_error": gap.standard_error,
                **{key: getattr(score, key) for key in _DETAILS},
                "baseline": score.process is None,
            }
        return summaries

    def _remarks(self) -> list[str]:
        return remarks(self.methods, self.verdict)

    def _group_count(self) -> int | None:
        return None if self.groups is None else int(self.groups.max()) + 1

    def _heading(self) -> str:
        feature, rows = ("channel", "sequences") if self._sequences else ("feature", "rows")
        features = f"{len(self.features)} {feature}{'s' * (len(self.features) != 1)}"
        if self.X.ndim > 2:
            features = f"rows of shape {self.X.shape[1:]}"
        values = "numeric"
        if self.classes:
            shown = self.classes if len(self.classes) <= 10 else [*self.classes[:8], "..."]
            values = f"{len(self.classes)} classes: {', '.join(shown)}"
        target = "the target" if self.target is None else repr(self.target)
        scoring = f"{self.folds} folds" if len(self.splits) > 1 else f"{self.test_rows} test {rows}"
        size = f"{self.rows} {'weighted ' * (self.sample_weight is not None)}{rows}"
        if self._is_grouped:
            scoring += f", with {self._group_count()} groups"
            scoring += f" by {self._group_name!r}" if self._group_name else ""
        return (
            f"Predicting {target} ({values}) from {features}.\n"
            f"{size}; scored on {scoring}; {self.backend} back end."
        )

    def _table(self) -> list[list[str]]:
        """The header, and a row of text for each method."""
        columns = {key: _COLUMNS[key] for key in (*_MEASURES[self.task], "seconds")}
        table = [["method", *(title for title, _ in columns.values())]]
        table[0].insert(3, f"minus {self.reference}")
        for name, summary in self._summaries().items():
            row = [name, *(format(summary[key], style) for key, (_, style) in columns.items())]
            gap = f"{summary['difference']:+.4f} ± {summary['standard_error']:.4f}"
            row.insert(3, "" if name == self.reference else gap)
            table.append(row)
        return table


def _finite(value: Any) -> Any:
    """A copy that strict JSON can hold: None stands for NaN and for infinities."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    if hasattr(value, "tolist"):
        return _finite(value.tolist())
    return None if isinstance(value, float) and not math.isfinite(value) else value
