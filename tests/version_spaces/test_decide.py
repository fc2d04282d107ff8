import itertools
import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import stats

import ppmodels as pp
from ppmodels.version_spaces import decisions_hard, decisions_soft

CELLS = np.array([list(map(int, c)) for c in ["0000", "0011", "0101", "0111", "1101", "1110"]])
MASSES = [10, 15, 20, 15, 15, 25]
RULES = ["marginal", "sequential", "joint", "at_least"]
examples = settings(max_examples=60, deadline=None, derandomize=True, database=None)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("as_members", [False, True])
@pytest.mark.parametrize(
    ("rule", "answer", "all_right", "mean", "three"),
    [
        ("marginal", "0111", 0.15, 2.55, 0.50),
        ("sequential", "0101", 0.20, 2.45, 0.50),
        ("joint", "1110", 0.25, 2.05, 0.25),
        ("at_least", "1111", 0.0, 2.35, 0.55),
    ],
)
def test_the_four_rules_disagree(rule, answer, all_right, mean, three, as_members):
    votes, weights = (CELLS.repeat(MASSES, 0), None) if as_members else (CELLS, MASSES)
    choice = pp.decide(votes, rule, m=3, weights=weights)
    assert "".join(map(str, choice.labels)) == answer
    assert choice.exact
    found = choice.all_right, choice.expected_right, choice.at_least(3)
    assert found == pytest.approx((all_right, mean, three))
    assert choice.probability == pytest.approx(three if rule == "at_least" else all_right)


def brute_force(q, weights, rule, m):
    """Score every labelling against every truth. Returns the answer and its agreement counts."""
    _, n, k = q.shape
    labellings = np.array(list(itertools.product(range(k), repeat=n)))
    truth = weights @ q[:, np.arange(n), labellings].prod(2) / weights.sum()
    right = (labellings[:, None] == labellings).sum(2)
    if rule == "sequential":
        left = np.arange(len(labellings))
        for j in range(n):
            mass = np.bincount(labellings[left, j], truth[left])
            left = left[labellings[left, j] == np.argmax(mass > mass.max() - 1e-11)]
        best = left[0]
    else:
        worth = {"marginal": right, "joint": right == n, "at_least": right >= m}[rule] @ truth
        best = np.argmax(worth > worth.max() - 1e-11)
    return labellings[best], np.bincount(right[best], truth, n + 1)


def quietly(*arguments, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", pp.ConvergenceWarning)
        return pp.decide(*arguments, progress=False, **options)


def draw_weights(data, members):
    return data.draw(arrays(int, members, elements=st.integers(0, 3)).filter(np.any))


@examples
@given(st.data(), st.integers(1, 12), st.integers(1, 5), st.integers(1, 3))
@pytest.mark.long
def test_hard_votes_match_brute_force_ties_included(data, members, n, k):
    votes = data.draw(arrays(int, (members, n), elements=st.integers(0, k - 1), fill=st.nothing()))
    weights, m = draw_weights(data, members), data.draw(st.integers(0, n))
    names, votes = np.unique(np.array(list("abc"))[votes], return_inverse=True)
    votes = votes.reshape(members, n)
    for rule in RULES:
        labels, counts = brute_force(np.eye(len(names))[votes], weights, rule, m)
        choice = quietly(names[votes], rule, m, weights)
        assert choice.exact
        assert list(choice.labels) == list(names[labels])
        assert choice.distribution == pytest.approx(counts, abs=1e-12)


@examples
@given(st.data(), st.integers(1, 5), st.integers(1, 5), st.integers(2, 3))
def test_probabilities_match_brute_force_ties_included(data, members, n, k):
    q = data.draw(arrays(int, (members, n, k), elements=st.integers(0, 4), fill=st.nothing()))
    q[q.sum(2) == 0] = 1
    q = q / q.sum(2, keepdims=True)
    weights, m = draw_weights(data, members), data.draw(st.integers(0, n))
    for rule in RULES:
        labels, counts = brute_force(q, weights, rule, m)
        choice = quietly(q, rule, m, weights)
        assert choice.exact
        assert list(choice.labels) == list(labels)
        assert choice.distribution == pytest.approx(counts, abs=1e-12)


def perceptron_sums(members, queries, seed):
    generator = np.random.default_rng(seed)
    return (generator.normal(size=(members, 4)) + 0.3) @ generator.normal(size=(4, queries))


def test_twenty_queries_are_exact_and_find_a_centre_that_no_member_holds(seed):
    generator = np.random.default_rng(seed)
    centre = generator.integers(2, size=20)
    flips = generator.permuted(np.tile(np.arange(20) < 4, (10_000, 1)), axis=1)
    choice = pp.decide(centre ^ flips, "at_least", m=16)
    assert choice.exact
    assert list(choice.labels) == list(centre)
    assert (choice.probability, choice.all_right) == pytest.approx((1, 0))


def test_queries_that_all_agree_on_do_not_count_against_exactness():
    votes = np.hstack([np.ones((6, 60), dtype=int), CELLS])
    choice = pp.decide(votes, "at_least", m=63, weights=MASSES)
    assert choice.exact
    assert choice.labels.all()
    assert choice.probability == pytest.approx(0.55)


@pytest.mark.parametrize("is_soft", [False, True])
def test_local_search_is_marked_beats_its_starts_and_nears_the_best(is_soft, seed, monkeypatch):
    ratios = []
    for k in range(6):
        p = stats.norm.cdf(3 * perceptron_sums(200, 12, [seed, k]))
        votes = np.stack([1 - p, p], -1) if is_soft else p > 0.5
        best = quietly(votes, "at_least", 9)
        with monkeypatch.context() as patch:
            for module in (decisions_hard, decisions_soft):
                patch.setattr(module, "MOST_LABELLINGS", 1)
            found = quietly(votes, "at_least", 9)
            rivals = [quietly(votes, rule).at_least(9) for rule in RULES[:3]]
        assert best.exact
        assert not found.exact
        assert max(rivals) - 1e-12 <= found.probability <= best.probability + 1e-12
        ratios.append(found.probability / best.probability)
    assert np.mean(ratios) > 0.95


@pytest.mark.long
def test_soft_joint_survives_probabilities_that_underflow():
    # The second member's favourite has 0.6^2000; the first's 0.55^2000, though it is heavier.
    q = np.array([[[0.55, 0.45]], [[0.4, 0.6]]]).repeat(2000, axis=1)
    assert pp.decide(q, "joint", weights=[9, 1], progress=False).labels.all()


def test_too_small_a_committee_warns_only_of_joint_answers(seed):
    votes = np.random.default_rng(seed).integers(2, size=(100, 40))
    with pytest.warns(pp.ConvergenceWarning, match="too small for a joint answer"):
        pp.decide(votes, "joint")
    with pytest.warns(pp.ConvergenceWarning, match="too small"):
        pp.decide(np.where(np.eye(2)[votes], 0.999, 0.001), "joint")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        pp.decide(votes, "marginal")
        pp.decide(votes[:, :3], "joint")
        pp.decide(votes, "at_least", m=20)


@pytest.mark.parametrize(
    ("votes", "options", "message"),
    [
        (CELLS, {"rule": "best"}, "rule must be"),
        (CELLS, {"rule": "at_least"}, "needs m"),
        (CELLS, {"rule": "at_least", "m": 5}, "only 4 queries"),
        (CELLS, {"rule": "at_least", "m": 2.5}, "whole number"),
        (CELLS, {"weights": [1, 2]}, "shape"),
        (CELLS, {"weights": [0] * 6}, "not all zero"),
        (CELLS, {"weights": [-1, 1, 1, 1, 1, 1]}, "negative"),
        (CELLS, {"X": CELLS}, "fitted committee"),
        (CELLS[0], {}, "members, queries"),
        (CELLS[:0], {}, "at least one"),
        ([[0.3, 0.8]], {}, "Probabilities need the shape"),
        ([[0.0, np.nan]], {}, "NaN"),
        ([["a", np.nan]], {}, "NaN"),
        ([[[0.3, 0.8]]], {}, "summing to 1"),
    ],
)
def test_bad_input_is_named(votes, options, message):
    with pytest.raises(ValueError, match=message):
        pp.decide(votes, **options)
