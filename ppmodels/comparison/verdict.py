"""The paired test of the committee against the MAP network, and what else a reader should know."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from ppmodels.comparison.pairing import Difference
from ppmodels.comparison.predictions import SMALLEST_PROBABILITY
from ppmodels.comparison.recommendation import can_win, explain, recommend, title
from ppmodels.comparison.scores import Score

_WILD = 20.0  # nats: over six standard deviations of a normal


@dataclass(frozen=True)
class Verdict:
    """What to use, and whether the committee beats the MAP network.

    Attributes:
        recommended: The name of the method or baseline to use.
        winner: "committee", "map" or "undecided". A winner leads the other by two standard errors,
            and a constant too.
        difference, standard_error: The MAP network's log loss less the committee's, paired by row;
            None if either was not run.
        map, committee: The names of the scores compared: of several processes, the best of each.
        converged: Whether the committee did, in every fold.
        sentence: All this in words, with the recommended method's gain.
        cost: Its time in words, which unlike the rest differs from run to run.
    """

    winner: str
    difference: float | None
    standard_error: float | None
    converged: bool
    map: str | None
    committee: str | None
    sentence: str
    recommended: str
    cost: str

    def __str__(self) -> str:
        return self.sentence

    @property
    def _lines(self) -> list[str]:
        """What to use; its gain and its cost; and the contest."""
        advice, _, contest = self.sentence.rpartition("\n")
        return [*f"{advice} {self.cost}".rstrip().split("\n"), contest]


def judge(scores: Mapping[str, Score]) -> Verdict:
    single, committee = _best(scores, "map"), _best(scores, "committee")
    converged = committee is None or scores[committee].converged
    winner, gap = "undecided", None
    if single is None or committee is None:
        contest = _without_a_contest(scores, converged)
    else:
        winner, gap = decide(scores[single], scores[committee], scores)
        contest = _contest(scores, single, committee, winner, gap)
    advice, cost = explain(recommended := recommend(scores), scores)
    sentence, (mean, error) = f"{advice}\n{contest}", gap or (None, None)
    return Verdict(winner, mean, error, converged, single, committee, sentence, recommended, cost)


def decide(
    single: Score, committee: Score, baselines: Mapping[str, Score]
) -> tuple[str, Difference]:
    """The winner, and the MAP network's log loss less the committee's."""
    gap = single._minus(committee)
    winner, leader = ("committee", committee) if gap.mean > 0 else ("map", single)
    return winner if gap.is_clear and can_win(leader, baselines) else "undecided", gap


def with_restarts_judged(single: Score, committee: Score, baselines: Mapping[str, Score]) -> Score:
    """Add to the MAP's table of restarts the verdict that each would have led to."""
    if single.restarts is None or single._restart_losses is None:
        return single
    each = [replace(single, row_losses=losses) for losses in single._restart_losses.T]
    winners, gaps = zip(*(decide(restart, committee, baselines) for restart in each), strict=True)
    restarts = single.restarts.assign(
        difference=[gap.mean for gap in gaps],
        standard_error=[gap.standard_error for gap in gaps],
        winner=list(winners),
    )
    return replace(single, restarts=restarts)


def remarks(scores: Mapping[str, Score], verdict: Verdict) -> list[str]:
    """What could change a reader's mind about the verdict."""
    found = [_on_baselines(scores, verdict), _on_other_methods(scores, verdict)]
    if verdict.committee and (noise := scores[verdict.committee].monte_carlo_error) is not None:
        found.append(f"Monte Carlo noise in the committee's log loss is about ±{_number(noise)}.")
    found += [_on_cooling(name, score) for name, score in scores.items()]
    if verdict.map:
        found.append(_on_restarts(scores[verdict.map]))
    if len({score.process for score in scores.values()} - {None}) > 1:
        found.append(
            "The best processes were picked on the test rows, which flatters their scores."
        )
    return [remark for remark in found if remark]


def _on_cooling(name: str, score: Score) -> str:
    is_cold = [fold["temperature"] < 1 for fold in score.diagnostics if "gain_from_cooling" in fold]
    if not any(is_cold):
        return ""
    return (
        f"In {sum(is_cold)} of {len(score.diagnostics)} fits the {name} drew from a cold "
        "posterior, which predicted held-out training rows better. Module(tempering=False) gives "
        "the exact one."
    )


def note_doubtful_scores(scores: Mapping[str, Score], verdict: Verdict) -> list[str]:
    judged = () if verdict.difference is None else (verdict.committee,)
    return [
        f"The {name} fit did not converge, so its scores are doubtful."
        for name, score in scores.items()
        if not score.converged and name not in judged
    ] + [
        f"The {name} fit gave probability 0 to the true label of {score.impossible_rows} of the "
        f"test rows, so its log loss is really infinite. Each was counted as "
        f"{SMALLEST_PROBABILITY:.1e}; the errors are the fairer comparison."
        for name, score in scores.items()
        if score.impossible_rows
    ]


def note_wild_row(scores: Mapping[str, Score]) -> list[str]:
    """A density has no floor, so one far target can outweigh all the other rows."""
    name = ranked(scores, baselines=False)[0]
    score, pairing = scores[name], scores[name]._pairing
    excess = score.row_losses[pairing.tested] - np.median(score.row_losses[pairing.tested])
    worst = excess.argmax()
    if score.rmse is None or excess[worst] < _WILD or excess[worst] * pairing.shares[worst] < 0.1:
        return []
    return [
        f"The row at position {pairing.tested[worst]} alone adds "
        f"{excess[worst] * pairing.shares[worst]:.3g} to the log loss of {name}. Check that row. "
        "If such targets are real, try a network with the likelihood 'student_t'."
    ]


def ranked(scores: Mapping[str, Score], *, baselines: bool) -> list[str]:
    """The names of the baselines, or of all the rest, from the lowest log loss up."""
    names = [name for name, score in scores.items() if (score.process is None) == baselines]
    return sorted(names, key=lambda name: scores[name].log_loss)


def _best(scores: Mapping[str, Score], method: str) -> str | None:
    names = ranked(scores, baselines=False)
    return next((name for name in names if scores[name].method == method), None)


def _contest(
    scores: Mapping[str, Score], single: str, committee: str, winner: str, gap: Difference
) -> str:
    loser, leader = (single, committee) if gap.mean >= 0 else (committee, single)
    first, second = title(leader, scores), title(loser, scores)
    if winner != "undecided":
        sentence = f"T{first[1:]} wins against {second}: its log loss is lower by {_margin(gap)}"
    elif not can_win(scores[leader], scores):
        sentence = f"No winner: neither {first} nor {second} clearly beats a constant"
        if can_win(scores[loser], scores):
            sentence = f"No winner: {first} leads {second}, but does not clearly beat a constant"
    else:
        sentence = (
            f"Undecided: these rows cannot tell {first} from {second}, since its lead in log "
            f"loss, {_margin(gap)}, is within two standard errors"
        )
    if not scores[committee].converged:
        sentence += "; but the committee did not converge, so do not rely on this"
    elif not scores[single].converged:
        sentence += "; but the MAP network did not converge, so do not rely on this"
    elif winner != "undecided" and abs(gap.mean) < 2 * (scores[committee].monte_carlo_error or 0):
        sentence += "; but that is within the committee's Monte Carlo noise, so raise num_samples"
    return f"{sentence}."


def _without_a_contest(scores: Mapping[str, Score], converged: bool) -> str:
    best, *others = ranked(scores, baselines=False)
    sentence = "No winner is named without both 'map' and 'committee'"
    if others:
        gap = scores[others[0]]._minus(scores[best])
        sentence += f": of those run, {best} leads {others[0]} by {_margin(gap)}{_caveat(gap)}"
    return sentence + ("." if converged else "; and the committee did not converge.")


def _on_baselines(scores: Mapping[str, Score], verdict: Verdict) -> str | None:
    judged = ranked(scores, baselines=False)
    if verdict.difference is not None:
        judged = [name for name in judged if name in (verdict.map, verdict.committee)]
    ours, baseline = judged[0], ranked(scores, baselines=True)[0]
    gap = scores[ours]._minus(scores[baseline])
    named = title(baseline, scores)
    if gap.mean <= 0:
        return f"The best cheap baseline, {named}, trails {ours} by {_margin(gap)}{_caveat(gap)}."
    beaten = "every method run" if verdict.difference is None else "both"
    return (
        f"A cheap baseline, {named}, {'beats' if gap.is_clear else 'is ahead of'} "
        f"{beaten}: it leads {ours} by {_margin(gap)}{_caveat(gap)}."
    )


def _on_other_methods(scores: Mapping[str, Score], verdict: Verdict) -> str | None:
    names, judged = ranked(scores, baselines=False), (verdict.map, verdict.committee)
    if verdict.difference is None or names[0] in judged:
        return None
    better = next(name for name in names if name in judged)
    gap = scores[better]._minus(scores[names[0]])
    if not gap.is_clear:
        return None
    return f"The {names[0]} fit beats both: it leads {better} by {_margin(gap)}."


def _on_restarts(single: Score) -> str | None:
    if single.restarts is None or len(single.restarts) < 2:
        return None
    losses = single.restarts["log_loss"]
    lowest, highest = f"{losses.min():.4f}", f"{losses.max():.4f}"
    if lowest == highest:
        return f"All {len(losses)} restarts of the MAP network score alike."
    remark = (
        f"The MAP network is the most probable of {len(losses)} restarts, whose log losses run "
        f"from {lowest} to {highest}"
    )
    if "winner" not in single.restarts:
        return f"{remark}."
    counts = single.restarts["winner"].value_counts()
    if len(counts) == 1:
        return f"{remark}; each gives the same verdict."
    outcomes = {"map": "win", "committee": "lose", "undecided": "be undecided"}
    tally = ", ".join(f"{count} would {outcomes[winner]}" for winner, count in counts.items())
    return f"{remark}. The verdict depends on the restart: {tally}."


def _margin(gap: Difference) -> str:
    return f"{_number(abs(gap.mean))} ± {_number(gap.standard_error)} nats a row"


def _caveat(gap: Difference) -> str:
    return "" if gap.is_clear else ", which could be chance"


def _number(value: float) -> str:
    return (
        f"{value:.4f}"
        if 5e-5 <= value < 1e6 or value == 0
        else np.format_float_scientific(value, 1)
    )
