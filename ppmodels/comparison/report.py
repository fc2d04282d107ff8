"""A comparison as one HTML page that needs no other file and no network."""

import os
import platform
import tempfile
from collections.abc import Mapping
from importlib import resources
from numbers import Integral, Real
from pathlib import Path
from typing import Any

import jinja2

from ppmodels.comparison.report_plots import draw_groups
from ppmodels.comparison.result import Comparison
from ppmodels.comparison.scores import Score
from ppmodels.inference.files.writing import write_atomically

_MOST_NAMES = 100
_MOST_FOLDS = 10
_DIAGNOSTIC_NAMES = {"r_hat": "R-hat", "ess": "ESS"}


def write_report(
    comparison: Comparison, path: str | os.PathLike[str], *, command: str | None = None
) -> Path:
    """Write the verdict, scores, plots, diagnostics and settings to one page, and return its path.

    `command` is shown as the way to repeat the run. If `path` cannot be written, the page goes to
    a temporary file, and an OSError names that file.

    Example:
        >>> pp.write_report(pp.compare(pp.Network(), X, y), "report.html")
    """
    if not isinstance(comparison, Comparison):
        raise TypeError(f"Give the result of compare first, not a {type(comparison).__name__}.")
    destination = Path(path).expanduser()
    page = _render(comparison, command).encode(errors="replace")
    try:
        write_atomically(destination, page)
    except (OSError, ValueError) as error:
        # The caller may hold no other record of a long run.
        with tempfile.NamedTemporaryFile(prefix="ppmodels-", suffix=".html", delete=False) as spare:
            spare.write(page)
        reason = getattr(error, "strerror", None) or error
        raise OSError(
            f"Cannot write {str(path)!r} ({reason}). The report is in {spare.name} instead."
        ) from error
    return destination


def _render(comparison: Comparison, command: str | None) -> str:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    template = resources.files(__package__).joinpath("report.html").read_text(encoding="utf-8")
    header, *rows = comparison._table()
    losses = [score.log_loss for score in comparison.methods.values()]
    settings = dict(comparison.settings)
    versions = settings.pop("versions") | {"Python": platform.python_version()}
    for name in ("folds", "groups", "time", "sample_weight", "baselines"):
        if settings[name] is None:
            del settings[name]
    subject = "" if comparison.target is None else f" for “{comparison.target}”"
    return environment.from_string(template).render(
        title=f"Is the committee worth it{subject}?",
        verdict=comparison.verdict,
        heading=comparison._heading(),
        remarks=comparison._remarks(),
        cautions=comparison._cautions,
        notes=[note for note in comparison.notes if note not in comparison._cautions],
        classifies=bool(comparison.classes),
        header=header,
        rows=rows,
        lowest=losses.index(min(losses)),
        each_fold=_each_fold(comparison),
        groups=draw_groups(comparison),
        diagnostics={
            name: _diagnostics(score)
            for name, score in comparison.methods.items()
            if score.process is not None
        },
        advice={name: text for name, s in comparison.methods.items() if (text := _advice(s))},
        command=command,
        settings={name: _setting(value) for name, value in settings.items()},
        versions=versions,
        data=_data(comparison),
    )


def _each_fold(comparison: Comparison) -> list[list[str]]:
    """A header, and each method's scores on training rows, on test rows, and fold by fold."""
    key, words, form = ("error", "error", ".1%") if comparison.classes else ("rmse", "RMSE", ".4g")
    count = len(comparison.splits)
    numbers = range(1, min(count, _MOST_FOLDS) + 1) if count > 1 else ()
    header = ["method", f"training {words}", f"test {words}", "training log loss", "test log loss"]
    table = [header + [f"fold {number}" for number in numbers]]
    for name, score in comparison.methods.items():
        means = score.folds.mean()
        errors = means[f"training_{key}"], getattr(score, key)
        losses = [
            means["training_log_loss"],
            score.log_loss,
            *score.folds["log_loss"][list(numbers)],
        ]
        table.append([name, *(format(v, form) for v in errors), *(f"{v:.4f}" for v in losses)])
    return table


def _diagnostics(score: Score) -> dict[str, str]:
    """Each figure's range over the folds."""
    shown = {"back end": score.backend}
    for key in dict.fromkeys(key for fold in score.diagnostics for key in fold):
        values = [fold[key] for fold in score.diagnostics if fold.get(key) is not None]
        if values and all(isinstance(value, Real | str) for value in values):
            shown[_DIAGNOSTIC_NAMES.get(key, key.replace("_", " "))] = _over_folds(values)
    if score.monte_carlo_error is not None:
        shown["Monte Carlo error"] = f"{score.monte_carlo_error:.2g}"
    if score.restarts is not None:
        losses = score.restarts["log_loss"]
        shown["restarts' log losses"] = f"{losses.min():.4f} to {losses.max():.4f}"
    return shown


def _advice(score: Score) -> str:
    """The first fold's that has any: the others' differs only in its figures."""
    return " ".join(next(filter(None, (fold.get("advice") for fold in score.diagnostics)), []))


def _over_folds(values: list[Any]) -> str:
    if all(isinstance(value, bool) for value in values):
        if len(set(values)) == 1:
            return "yes" if values[0] else "no"
        return f"in {sum(values)} of {len(values)} folds"
    if any(isinstance(value, str) for value in values):
        return "; ".join(dict.fromkeys(map(str, values)))
    return " to ".join(dict.fromkeys(_number(value) for value in (min(values), max(values))))


def _number(value: float) -> str:
    return f"{value:,.0f}" if isinstance(value, Integral) or abs(value) >= 100 else f"{value:.3g}"


def _setting(value: Any) -> str:
    if isinstance(value, Mapping):
        return "; ".join(
            item if name == item else f"{name} = {item}" for name, item in value.items()
        )
    if isinstance(value, list):
        return ", ".join(map(str, value))
    return "default" if value is None else str(value)


def _data(comparison: Comparison) -> dict[str, str]:
    features, classes = comparison.features, comparison.classes or []
    if features and features == [str(place) for place in range(len(features))]:
        features = [f"{len(features)}, with no names"]
    shown = {
        "sequences" if comparison._sequences else "rows": f"{comparison.rows:,}",
        "scored": f"{comparison.test_rows:,}, "
        + (f"in {comparison.folds} folds" if comparison.folds else "given apart as test data"),
        "groups": f"{comparison._group_count():,}" if comparison.groups is not None else "",
        "target": comparison.target or "",
        "classes": _listed(classes),
        "shape of a row": " × ".join(map(str, comparison.X.shape[1:])) * (comparison.X.ndim > 2),
        "channels" if comparison._sequences else "features": _listed(features),
    }
    return {name: text for name, text in shown.items() if text}


def _listed(names: list[str]) -> str:
    more = len(names) - _MOST_NAMES
    return ", ".join(names[:_MOST_NAMES]) + f" and {more:,} more" * (more > 0)
