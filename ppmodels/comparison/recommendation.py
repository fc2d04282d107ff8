"""Which method to use, what it gains in plain terms, and what it costs."""

from collections.abc import Mapping

import numpy as np

from ppmodels.comparison.scores import Score
from ppmodels.estimators.methods import METHODS

_CONSTANTS = ("frequencies", "mean")
_BASELINES = {
    "frequencies": "the class frequencies",
    "mean": "the mean",
    "linear": "the linear model",
    "forest": "the random forest",
    "boosting": "gradient boosting",
}
_LARGEST_GAP = 5.0  # nats, of one row
# A simpler method may trail the best by one standard error, but never by more or less than this.
_LEEWAY = (0.002, 0.03)


def constant_of(scores: Mapping[str, Score]) -> str | None:
    return next((n for n in _CONSTANTS if n in scores and scores[n].process is None), None)


def beats_constant(score: Score, scores: Mapping[str, Score], margin: float = 2) -> bool:
    """Whether its losses show that the inputs help, by a `margin` of standard errors.

    A better shape of noise also beats the mean, so a regression must do better than it does with
    the inputs shuffled, too. Each row's say is capped, or one wild target would decide.
    """
    constant, own = constant_of(scores), score.row_losses
    rivals = [None if constant is None else scores[constant].row_losses, score._shuffled_losses]
    gaps = [
        score._pairing.difference(losses.clip(own - _LARGEST_GAP, own + _LARGEST_GAP), own)
        for losses in rivals
        if losses is not None
    ]
    return all(gap.mean > margin * gap.standard_error for gap in gaps)


def can_win(score: Score, scores: Mapping[str, Score]) -> bool:
    """Whether it clearly beats a constant, and has the lower log loss with no cap."""
    constant = constant_of(scores)
    is_lower = constant is None or score._minus(scores[constant]).mean < 0
    return is_lower and beats_constant(score, scores)


def recommend(scores: Mapping[str, Score]) -> str:
    """The linear model, or else a single network, if it is about as good as the best.

    One must use something, so a choice needs less evidence than a winner does.
    """
    ranking = sorted(scores, key=lambda name: scores[name].log_loss)
    if not any(beats_constant(score, scores, margin=1) for score in scores.values()):
        return constant_of(scores) or ranking[0]
    useful = [n for n in ranking if beats_constant(scores[n], scores, margin=0)]
    simple = [n for n in useful if n == "linear"] + [n for n in useful if _is_single(scores[n])]
    for name in simple:
        gap = scores[name]._minus(scores[useful[0]])
        if gap.mean <= np.clip(gap.standard_error, *_LEEWAY):
            return name
    return useful[0]


def explain(name: str, scores: Mapping[str, Score]) -> tuple[str, str]:
    """The advice to use that method, and its cost. Only the cost differs from run to run."""
    own, constant = scores[name], constant_of(scores)
    if name == constant:
        return (
            f"Use a constant.\nNo method clearly beats {_BASELINES[name]}, so these rows do not "
            f"show that the inputs help. The constant has {_in_plain_terms(own)}.",
            "",
        )
    rival = _rival(name, scores)
    others = [
        f"{_figures(scores[n])} for {'a constant' if n == constant else title(n, scores)}"
        for n in (rival, constant)
        if n
    ]
    advice = f"Use {title(name, scores)}.\nIt has {_in_plain_terms(own)}"
    advice += f", against {', and '.join(others)}." if others else "."
    if not beats_constant(own, scores):
        advice += " Its lead over a constant could still be chance."
    if rival and scores[rival].log_loss < own.log_loss:
        advice += f" {_capital(title(rival, scores))} gains too little to be worth its complexity."
    cost = f"{_capital(title(name, scores))} costs {_duration(own)} a fit"
    cost += f", against {_duration(scores[rival])} for {title(rival, scores)}" if rival else ""
    if own._members > 1 and not _is_single(own):
        cost += f", and each prediction averages {own._members:,} members"
    return advice, f"{cost}."


def title(name: str, scores: Mapping[str, Score]) -> str:
    """Its name within a sentence."""
    score = scores[name]
    if score.process is None:
        return _BASELINES.get(name, f"your baseline {name!r}")
    words = METHODS[score.method].title if score.method in METHODS else score.method
    if not words.startswith(("MAP", "Laplace")):
        words = words.lower().replace("stopping", "stopping fit")
    return f"the {words}" + f" of {score.process}" * (name != score.method)


def _rival(name: str, scores: Mapping[str, Score]) -> str | None:
    """The best, if that is another; for a committee, the MAP network; or the other side's best."""
    own = scores[name]
    others = [n for n in scores if n not in (name, constant_of(scores))]
    others.sort(key=lambda n: scores[n].log_loss)
    choices = [n for n in others if scores[n].log_loss < own.log_loss]
    if own.method == "committee":
        choices += [n for n in others if scores[n].method == "map"]
    choices += [n for n in others if (scores[n].process is None) != (own.process is None)]
    return next(iter(choices + others), None)


def _is_single(score: Score) -> bool:
    method = METHODS.get(score.method)
    return score.process is not None and method is not None and method.is_one_network


def _in_plain_terms(score: Score) -> str:
    if score.error is None:
        return f"an RMSE of {score.rmse:.4g}"
    typical = np.exp(-score.log_loss)
    return f"{score.error:.1%} errors and gives the truth a typical probability of {typical:.1%}"


def _figures(score: Score) -> str:
    if score.error is None:
        return f"{score.rmse:.4g}"
    return f"{score.error:.1%} and {np.exp(-score.log_loss):.1%}"


def _duration(score: Score) -> str:
    seconds = score.seconds / len(score.folds)
    if seconds < 0.1:
        return "under 0.1 seconds"
    return f"{seconds:.1f} seconds" if seconds < 120 else f"{seconds / 60:.0f} minutes"


def _capital(words: str) -> str:
    return words[0].upper() + words[1:]
