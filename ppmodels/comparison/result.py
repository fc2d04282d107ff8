"""A finished comparison, as text, as HTML and as plain values."""

from dataclasses import asdict, dataclass
from html import escape
from typing import Any

from .scores import Score
from .verdict import Verdict


@dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    """What `compare` returns. `rows` counts the table it was given, `test_rows` those scored."""

    rows: int
    test_rows: int
    folds: int | None
    features: list[str]
    target: str | None
    task: str
    classes: list[str] | None
    methods: dict[str, Score]
    verdict: Verdict
    notes: list[str]
    sequences: bool = False

    @property
    def backend(self) -> str:
        """The back end that ran the committee. Each method's score names its own."""
        return self.methods["committee"].backend

    def to_dict(self) -> dict[str, Any]:
        """The summary as plain values: what `ppmodels compare --json` prints."""
        keys = ["log_loss", self._miss, "seconds", "backend", "converged", "impossible_rows"]
        return {
            "rows": self.rows,
            "test_rows": self.test_rows,
            "folds": self.folds,
            "features": self.features,
            "target": self.target,
            "task": self.task,
            "classes": self.classes,
            "backend": self.backend,
            "methods": {
                name: {key: getattr(score, key) for key in keys}
                for name, score in self.methods.items()
            },
            "verdict": asdict(self.verdict),
            "notes": self.notes,
        }

    def __repr__(self) -> str:
        table = self._table()
        first, *others = (max(map(len, column)) for column in zip(*table, strict=True))
        lines = [
            "   ".join([name.ljust(first), *map(str.rjust, cells, others)])
            for name, *cells in table
        ]
        parts = [self._heading(), "\n".join(lines), str(self.verdict), "\n".join(self.notes)]
        return "\n\n".join(filter(None, parts))

    def _repr_html_(self) -> str:
        def tags(name: str, texts: list[str]) -> str:
            return "".join(f"<{name}>{escape(text)}</{name}>" for text in texts)

        header, *body = self._table()
        rows = "".join(f"<tr>{tags('td', row)}</tr>" for row in body)
        return (
            # The classes stop MathJax from reading dollar signs in labels as mathematics.
            f'<div class="tex2jax_ignore mathjax_ignore">{tags("p", [self._heading()])}'
            f"<table><thead><tr>{tags('th', header)}</tr></thead><tbody>{rows}</tbody></table>"
            f"<p>{tags('strong', [str(self.verdict)])}</p>{tags('p', self.notes)}</div>"
        )

    @property
    def _miss(self) -> str:
        return "error" if self.task == "classify" else "rmse"

    def _heading(self) -> str:
        feature, rows = ("channel", "sequences") if self.sequences else ("feature", "rows")
        features = f"{len(self.features)} {feature}{'s' * (len(self.features) != 1)}"
        values = "numeric"
        if self.classes:
            shown = self.classes if len(self.classes) <= 10 else [*self.classes[:8], "..."]
            values = f"{len(self.classes)} classes: {', '.join(shown)}"
        target = "the target" if self.target is None else repr(self.target)
        scoring = f"{self.folds} folds" if self.folds else f"{self.test_rows} test {rows}"
        return (
            f"Predicting {target} ({values}) from {features}.\n"
            f"{self.rows} {rows}; scored on {scoring}."
        )

    def _table(self) -> list[list[str]]:
        style = ".1%" if self.task == "classify" else ".4g"
        return [["method", self._miss, "log loss", "seconds", "back end"]] + [
            [
                name,
                format(getattr(score, self._miss), style),
                f"{score.log_loss:.4f}",
                f"{score.seconds:.1f}",
                score.backend,
            ]
            for name, score in self.methods.items()
        ]
