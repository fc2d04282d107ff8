"""Do the probabilities that a fit gives come true as often as they say?"""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from ppmodels.plots import style
from ppmodels.plots.checks import check_kind, row_classes, target_values
from ppmodels.plots.slices import Floats

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from ppmodels.estimators.base import Estimator

_BINS = 10
_FEWEST_IN_A_BIN = 10
_LEVELS = np.linspace(0, 1, 21)


def reliability(
    estimators: "Estimator | Sequence[Estimator] | Mapping[str, Estimator]",
    X: Any,
    y: Any,
    *,
    ax: "Axes | None" = None,
) -> "Axes":
    """Draw what one fit or several predict against what happens, on rows they have not seen.

    For two classes that is the second one's probability and its frequency; for more, the chosen
    label's probability and its accuracy. Bars are 95% Wilson intervals. For a regressor it is the
    nominal and the actual coverage of central intervals.

    Returns:
        The matplotlib axes: `ax`, or those of a new figure.

    Example:
        pp.plots.reliability([single, committee], X_test, y_test)
    """
    from ppmodels.estimators.uncertainty import predictive_cdf

    named = _named(estimators)
    kinds = {check_kind(fit, "classifier", "regressor") for _, fit in named}
    classes = {tuple(getattr(fit, "classes_", ())) for _, fit in named}
    if len(kinds) != 1 or len(classes) != 1:
        raise ValueError("Give one or more regressors, or else classifiers of the same classes.")
    looks = style.distinct_styles([fit.method for _, fit in named])
    first = named[0][1]
    if kinds == {"regressor"}:
        target_values(first, X, y)
        curves = [(name, predictive_cdf(fit, X, y)) for name, fit in named]
        return draw_coverage(style.axes(ax), curves, looks)
    c = row_classes(first, X, y)
    curves = [(name, fit.predict_proba(X)) for name, fit in named]
    return draw_frequencies(style.axes(ax), curves, looks, c, first.classes_)


def draw_frequencies(
    ax: "Axes",
    probabilities: list[tuple[str, Floats]],
    looks: list[dict[str, Any]],
    c: NDArray[np.intp],
    classes: Sequence[Any],
) -> "Axes":
    """`probabilities` holds a name and a (rows, classes) array for each curve."""
    _draw_diagonal(ax)
    for (name, q), look in zip(probabilities, looks, strict=True):
        said, came_true = (q[:, 1], c == 1) if len(classes) == 2 else (q.max(1), q.argmax(1) == c)
        bins = _bins(said)
        counts = np.bincount(bins)
        shares = np.bincount(bins, came_true) / counts
        centres = np.bincount(bins, said) / counts
        ax.vlines(centres, *_wilson_interval(shares, counts), color=look["color"], lw=1, alpha=0.5)
        ax.plot(centres, shares, label=style.plain(name), lw=1.4, ms=5, **look)
    if len(classes) == 2:
        label = style.plain(classes[1])
        ax.set(xlabel=f"probability given to “{label}”", ylabel=f"share that are “{label}”")
    else:
        ax.set(xlabel="probability given to the chosen label", ylabel="share that are right")
    style.legend(ax)
    return ax


def draw_coverage(
    ax: "Axes", cdfs: list[tuple[str, Floats]], looks: list[dict[str, Any]]
) -> "Axes":
    """`cdfs` holds a name for each curve, and the predictive CDF at each row's own target."""
    from scipy.stats import binom

    _draw_diagonal(ax)
    # Rows, not values: one row's targets may err together.
    rows = len(cdfs[0][1])
    low, high = np.divide(binom.interval(0.95, rows, _LEVELS), rows)
    ax.fill_between(_LEVELS, low, high, color="0.9", lw=0, label="within chance (95%)")
    for (name, cdf), look in zip(cdfs, looks, strict=True):
        narrowest = np.abs(2 * cdf.ravel() - 1)  # the least central interval that holds the target
        covered = [np.mean(narrowest <= level) for level in _LEVELS]
        ax.plot(_LEVELS, covered, label=style.plain(name), lw=1.4, ms=5, markevery=2, **look)
    ax.set(xlabel="probability of the central interval", ylabel="share of targets inside it")
    style.legend(ax)
    return ax


def _named(estimators: Any) -> list[tuple[str, Any]]:
    if isinstance(estimators, Mapping):
        return list(estimators.items())
    fits = estimators if isinstance(estimators, list | tuple) else [estimators]
    names = [getattr(fit, "method", "") for fit in fits]
    if len(set(names)) < len(names):
        names = [f"{k + 1}: {name}" for k, name in enumerate(names)]
    return list(zip(names, fits, strict=True))


def _draw_diagonal(ax: "Axes") -> None:
    ax.plot([0, 1], [0, 1], color="0.3", lw=0.8, ls="--")
    ax.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))


def _bins(probabilities: Floats) -> NDArray[np.intp]:
    """Each row's bin. They have equal widths, but a sparse one joins its sparser neighbour."""
    _, bins = np.unique((probabilities * _BINS).astype(int).clip(0, _BINS - 1), return_inverse=True)
    while len(counts := np.bincount(bins)) > 1 and counts.min() < _FEWEST_IN_A_BIN:
        sparse = int(counts.argmin())
        before, _, after = np.r_[np.inf, counts, np.inf][sparse : sparse + 3]
        bins = bins - (bins >= sparse + (after < before))
    return bins


def _wilson_interval(shares: Floats, counts: NDArray[np.intp]) -> tuple[Floats, Floats]:
    pull = 1.96**2 / counts
    half = np.sqrt(pull * shares * (1 - shares) + pull**2 / 4)
    return (shares + pull / 2 - half) / (1 + pull), (shares + pull / 2 + half) / (1 + pull)
