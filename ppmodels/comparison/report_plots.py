"""The report's plots. Each is a figure of its own, so that they can wrap on a narrow screen."""

import base64
import io
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import matplotlib.style
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ppmodels import plots
from ppmodels.comparison.fits import take
from ppmodels.comparison.recommendation import beats_constant
from ppmodels.comparison.result import Comparison
from ppmodels.comparison.scores import Score
from ppmodels.comparison.verdict import ranked
from ppmodels.estimators.methods import METHODS
from ppmodels.plots import style
from ppmodels.plots.calibration import draw_coverage, draw_frequencies
from ppmodels.plots.slices import is_one_number
from ppmodels.plots.spread import draw_split_by_row

# The browser sets the text, since its fonts have the scripts that matplotlib's lacks.
_SVG = {"svg.fonttype": "none", "svg.hashsalt": "ppmodels", "axes.titlesize": "medium"}
# A method that is of both kinds is drawn as either only if no other is there.
_PREFERRED = sorted(
    METHODS.items(), key=lambda item: item[1].is_one_network and item[1].has_members
)
_SINGLES = [name for name, method in _PREFERRED if method.is_one_network]
_COMMITTEES = [name for name, method in _PREFERRED if method.has_members]
_MOST_TARGETS = 3
_MOST_CURVES = 4
_MOST_INPUTS = 15
_MOST_FOLDS = 20


class Picture(NamedTuple):
    source: str
    description: str
    caption: str = ""


class Group(NamedTuple):
    title: str
    caption: str
    pictures: list[Picture]


def draw_groups(comparison: Comparison) -> list[Group]:
    with matplotlib.style.context(["default", _SVG]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        pictures = [_differences(comparison), _reliability(comparison), *_split(comparison)]
        groups = [Group("On rows that the fits had not seen", "", pictures)]
        groups.append(
            Group(
                "Fold by fold, and on the training rows",
                "",
                [*_each_fold(comparison), _overfitting(comparison)],
            )
        )
        groups += _importances(comparison)
        for process in comparison.verdicts:
            groups += _fits(comparison, process)
    return groups


def _differences(comparison: Comparison) -> Picture:
    names, reference = list(comparison.methods), comparison.reference
    gaps = np.array([comparison.difference(name, reference) for name in names])
    gaps[np.isinf(gaps)] = 0  # one group has no standard error
    ax = _axes(height=max(3.6, 0.42 * len(names)))
    ax.axvline(0, color="0.3", lw=0.8, ls="--")
    for place, (score, (mean, error)) in enumerate(
        zip(comparison.methods.values(), gaps, strict=True)
    ):
        colour = style.method_style(score.method)["color"]
        ax.errorbar(mean, place, xerr=2 * error, color=colour, marker="o", ms=5, capsize=3)
    # One hopeless method, as guessing usually is, would squeeze the others into a point.
    reaches = np.sort(np.abs(gaps[:, 0]) + 2 * gaps[:, 1])
    low, high = min((gaps @ [1, -2]).min(), 0), (gaps @ [1, 2]).max()
    if 0 < 3 * reaches[-2] < high:
        high = 1.4 * reaches[-2]
        ax.set_xlim(low - 0.05 * high, high)
        for place in np.flatnonzero(gaps[:, 0] > high).tolist():
            note = f"{gaps[place, 0]:+.3g} → "
            ax.text(high, place, note, ha="right", va="center", size="small", color="0.3")
    ax.set_yticks(range(len(names)), [_two_lines(comparison, name) for name in names], size=9)
    ax.set(ylim=(len(names) - 0.5, -0.5), xlabel="extra log loss (nats)")
    ax.locator_params("x", nbins=4)
    caption = f"Each method's log loss less that of “{reference}”, ± two standard errors."
    return _picture(ax, "Paired differences in log loss", f"{caption} Left is better.")


def _each_fold(comparison: Comparison) -> Iterator[Picture]:
    if not 1 < len(comparison.splits) <= _MOST_FOLDS:
        return
    verdict, ax = comparison.verdict, _axes()
    best_baseline = ranked(comparison.methods, baselines=True)[0]
    chosen = [comparison.reference, verdict.map, verdict.recommended, best_baseline]
    scores = {name: comparison.methods[name] for name in chosen if name}
    looks = style.distinct_styles([score.method for score in scores.values()])
    for (name, score), look in zip(scores.items(), looks, strict=True):
        ax.plot(score.folds["log_loss"], label=style.plain(name, longest=24), lw=0.8, **look)
    ax.set(xlabel="fold", ylabel="log loss (nats a row)")
    ax.locator_params("x", integer=True)
    style.legend(ax)
    caption = "A lead that holds in every fold is not the luck of one fit. Lower is better."
    yield _picture(ax, "Log loss in each fold", caption)


def _overfitting(comparison: Comparison) -> Picture:
    names, ax = list(comparison.methods), _axes(max(3.6, 0.42 * len(comparison.methods)))
    test = [score.log_loss for score in comparison.methods.values()]
    training = [score.folds["training_log_loss"].mean() for score in comparison.methods.values()]
    ax.hlines(range(len(names)), training, test, color=style.GREY)
    ax.plot(training, range(len(names)), "o", color="0.3", mfc="white", label="training rows")
    ax.plot(test, range(len(names)), "o", color=style.BLUE, label="test rows")
    ax.set_yticks(range(len(names)), [_two_lines(comparison, name) for name in names], size=9)
    ax.set(ylim=(len(names) - 0.5, -1.5), xlabel="log loss (nats a row)")
    ax.locator_params("x", nbins=4)
    style.legend(ax, ncols=2, loc="upper center", columnspacing=0.5, handletextpad=0)
    caption = "A long line shows a method that memorises its training rows. Only the test counts."
    return _picture(ax, "Log loss on training and test rows", caption)


def _importances(comparison: Comparison) -> Iterator[Group]:
    if not comparison._has_columns:
        return
    name = ranked(comparison.methods, baselines=False)[0]
    rises = comparison.importances(name)
    shown = rises.iloc[:_MOST_INPUTS]
    ax = _axes(height=max(1.8, 0.8 + 0.26 * len(shown)))
    ax.barh(range(len(shown)), shown, color=style.BLUE)
    ax.axvline(0, color="0.3", lw=0.8)
    ax.set_yticks(
        range(len(shown)), [style.plain(each, longest=24) for each in shown.index], size=9
    )
    ax.set(ylim=(len(shown) - 0.5, -0.5), xlabel="rise in log loss (nats)")
    ax.locator_params("x", nbins=4)
    rows = "the first fold" if comparison.folds else "the test rows"
    caption = (
        f"How much worse “{name}” predicts {rows} when one input is shuffled. Inputs that carry "
        "the same information share the credit, and none of this shows a cause."
    )
    if len(rises) > len(shown):
        caption += f" These are the first {len(shown)} of {len(rises):,}."
    if not beats_constant(comparison.methods[name], comparison.methods):
        caption += " This fit does not clearly beat a constant, so the bars may be chance."
    yield Group("Which inputs matter", caption, [_picture(ax, "The importance of each input")])


def _reliability(comparison: Comparison) -> Picture:
    verdict, tested = comparison.verdict, comparison.tested
    ours = [name for name, score in comparison.methods.items() if score.process is not None]
    first = [name for name in (verdict.committee, verdict.map) if name]
    if len(comparison.verdicts) > 1 and first:
        ours = first
    scores = {name: comparison.methods[name] for name in list(dict.fromkeys(first + ours))}
    scores = dict(list(scores.items())[:_MOST_CURVES])
    ax, looks = _axes(), style.distinct_styles([score.method for score in scores.values()])
    if comparison.classes:
        curves = [(name, _held_out(s.probabilities, tested)) for name, s in scores.items()]
        draw_frequencies(ax, curves, looks, comparison.y[tested], comparison.classes)
        caption = "Honest probabilities lie on the diagonal. Bars are 95% intervals."
    else:
        draw_coverage(ax, [(name, _held_out(s.pit, tested)) for name, s in scores.items()], looks)
        caption = "Honest intervals lie on the diagonal; below it, they are too narrow."
    return _picture(ax, "Reliability diagram", caption)


def _split(comparison: Comparison) -> Iterator[Picture]:
    name = comparison.reference
    score = comparison.methods[name]
    if score.method not in _COMMITTEES:
        return
    noise, ignorance = (
        _held_out(part, comparison.tested).reshape(comparison.test_rows, -1)
        for part in (score.noise, score.ignorance)
    )
    targets = _target_names(comparison)
    for k, target in enumerate(targets[:_MOST_TARGETS]):
        ax = draw_split_by_row(_axes(), noise[:, k], ignorance[:, k], bool(comparison.classes))
        if len(targets) > 1:
            ax.set_title(style.plain(target))
        share = ignorance[:, k].sum() / max((noise + ignorance)[:, k].sum(), 1e-300)
        caption = (
            f"For “{name}”, {share:.0%} of the uncertainty is ignorance: its members disagree, "
            "and more rows would help. They agree that the rest is noise."
        )
        yield _picture(ax, "Uncertainty, split into noise and ignorance", caption)


def _fits(comparison: Comparison, process: str) -> Iterator[Group]:
    own = {s.method: s for s in comparison.methods.values() if s.process == process}
    committee = [own[method] for method in _COMMITTEES if method in own][:1]
    single = [own[method] for method in _SINGLES if own.get(method) not in (None, *committee)][:1]
    scores, of_process = single + committee, f", by {process}" * (len(comparison.verdicts) > 1)
    drawings: list[tuple[str, Callable[[], tuple[str, list[Picture]]]]] = []
    if not comparison.classes:
        for k, name in enumerate(_target_names(comparison)[:_MOST_TARGETS]):
            drawings.append((f"Intervals for {name}", partial(_bands, comparison, scores, k)))
    elif comparison._has_columns and not comparison._tokens:
        drawings.append(("Boundaries", partial(_boundaries, comparison, scores)))
    for title, draw in drawings:
        try:
            yield Group(title + of_process, *draw())
        except ValueError as error:  # such as a table of categories, which holds no plane
            yield Group(title + of_process, f"Not drawn. {error}", [])


def _boundaries(comparison: Comparison, scores: list[Score]) -> tuple[str, list[Picture]]:
    rows, fits = comparison.splits[0].training, [score.estimator for score in scores]
    X, y = (
        take(comparison.X, rows, fits[0].process_),
        np.asarray(comparison._labels)[comparison.y[rows]],
    )
    caption = f"{_which_fits(comparison)}, with their training rows. Paler is less sure."
    if len(fits) == 1:
        ax = plots.boundary(fits[0], X, y, ax=_axes())
        ax.set_title(style.method_title(fits[0].method))
        axes = [ax]
    else:
        axes = list(plots.boundaries(fits[0], fits[1], X, y, axes=[_axes() for _ in range(3)]))
    return caption, [_picture(ax, ax.get_title()) for ax in axes]


def _bands(comparison: Comparison, scores: list[Score], target: int) -> tuple[str, list[Picture]]:
    split, targets = comparison.splits[0], _target_names(comparison)
    is_curve = comparison._has_columns and not comparison._tokens and is_one_number(comparison.X)
    rows = split.training if is_curve else split.test
    X = take(comparison.X, rows, scores[0].estimator.process_)
    y = pd.DataFrame(comparison.y[rows].reshape(len(rows), -1), columns=targets)
    axes = [plots.bands(score.estimator, X, y, target=target, ax=_axes()) for score in scores]
    limits = [limit for ax in axes for limit in ax.get_ylim()]
    for ax, score in zip(axes, scores, strict=True):
        ax.set(ylim=(min(limits), max(limits)), title=style.method_title(score.method))
    pictures = [_picture(ax, f"{ax.get_title()}: predictions of {targets[target]}") for ax in axes]
    caption = f"{_which_fits(comparison)}, with their {'training' if is_curve else 'test'} rows."
    if len(targets) > _MOST_TARGETS:
        caption += f" Only the first {_MOST_TARGETS} of the {len(targets)} targets are drawn."
    return caption, pictures


def _which_fits(comparison: Comparison) -> str:
    return "The first fold's fits" if comparison.folds else "The fits"


def _target_names(comparison: Comparison) -> list[str]:
    if comparison.y.ndim == 1:
        return [comparison.target or "target"]
    names, count = (comparison.target or "").split(", "), comparison.y.shape[1]
    return names if len(names) == count else [f"target {k}" for k in range(count)]


def _two_lines(comparison: Comparison, name: str) -> str:
    score = comparison.methods[name]
    if name == score.method:
        return style.plain(name, longest=24)
    return f"{style.plain(score.process, longest=24)}\n{score.method}"


def _held_out(values: Any, tested: np.ndarray) -> np.ndarray:
    return np.asarray(values)[tested]


def _axes(height: float = 3.6) -> Axes:
    return Figure(figsize=(4.2, height), layout="constrained").subplots()


def _picture(ax: Axes, description: str, caption: str = "") -> Picture:
    figure, file = ax.get_figure(), io.BytesIO()
    assert isinstance(figure, Figure)
    figure.savefig(
        file, format="svg", metadata=dict.fromkeys(["Date", "Creator", "Type", "Format"])
    )
    source = f"data:image/svg+xml;base64,{base64.b64encode(file.getvalue()).decode()}"
    return Picture(source, description, caption)
