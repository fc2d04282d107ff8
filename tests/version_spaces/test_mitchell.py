import itertools

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ppmodels as pp

SPORT = pd.DataFrame(
    [
        ["sunny", "warm", "normal", "strong", "warm", "same"],
        ["sunny", "warm", "high", "strong", "warm", "same"],
        ["rainy", "cold", "high", "strong", "warm", "change"],
        ["sunny", "warm", "high", "strong", "cool", "change"],
    ],
    columns=["sky", "air", "humidity", "wind", "water", "forecast"],
)
ENJOYED = ["yes", "yes", "no", "yes"]


def covers(concept, row):
    return concept is not None and all(row[j] == value for j, value in concept.items())


def enumerated(X, y, sizes):
    """All the consistent concepts, then S and G."""
    choices = itertools.product(*[[None, *range(size)] for size in sizes])
    concepts = [None] + [{j: v for j, v in enumerate(c) if v is not None} for c in choices]
    space = [c for c in concepts if [covers(c, row) for row in X] == list(y)]

    def is_below(a, b):
        return a != b and (a is None or (b is not None and b.items() <= a.items()))

    specific = [c for c in space if not any(is_below(other, c) for other in space)]
    return space, specific, [c for c in space if not any(is_below(c, other) for other in space)]


def check_against_enumeration(X, y, sizes):
    space, specific, general = enumerated(X, y, sizes)
    values = {j: list(range(size)) for j, size in enumerate(sizes)}
    if not space:
        with pytest.raises(ValueError, match="inconsistent"):
            pp.candidate_elimination(X, y, values=values)
        return
    found = pp.candidate_elimination(X, y, values=values)
    assert (found.size, found.specific) == (len(space), specific)
    assert sorted(map(str, found.general)) == sorted(map(str, general))
    queries = list(itertools.product(*map(range, sizes)))
    boundary = specific + [c for c in general if c not in specific]
    for vote, voters in [("bayes", space), ("mitchell", boundary)]:
        inside = np.array([np.mean([covers(c, row) for c in voters]) for row in queries])
        assert found.shares(queries, vote) == pytest.approx(np.c_[1 - inside, inside])
        assert list(found.predict(queries, vote)) == list(inside > 0.5)


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(st.data(), st.lists(st.integers(1, 3), min_size=1, max_size=4))
@pytest.mark.long
def test_boundaries_and_votes_match_enumeration(data, sizes):
    rows = st.tuples(*[st.integers(0, size - 1) for size in sizes])
    X = data.draw(st.lists(rows, min_size=1, max_size=6))
    positives = data.draw(st.integers(0, 2))
    y = data.draw(st.permutations([n < positives for n in range(len(X))]))
    check_against_enumeration(X, y, sizes)


def test_mitchell_and_bayes_disagree():
    X, y, query = [[1, 1, 1, 1], [0, 0, 0, 0]], [True, False], [[1, 1, 1, 0]]
    check_against_enumeration(X, y, [2] * 4)
    concepts = pp.candidate_elimination(X, y)
    assert concepts.shares(query, "mitchell")[0, 1] == pytest.approx(3 / 5)
    assert concepts.shares(query, "bayes")[0, 1] == pytest.approx(7 / 15)
    assert concepts.predict(query, "mitchell")[0]
    assert not concepts.predict(query, "bayes")[0]


def test_the_textbook_case_with_names_and_an_unseen_value():
    concepts = pp.candidate_elimination(SPORT, ENJOYED)
    assert concepts.specific == [{"sky": "sunny", "air": "warm", "wind": "strong"}]
    assert concepts.general == [{"sky": "sunny"}, {"air": "warm"}]
    assert concepts.size == 6
    queries = SPORT.iloc[[0, 0]].assign(wind="light", air=["warm", "cold"]).iloc[:, ::-1]
    assert concepts.shares(queries)[:, 1] == pytest.approx([3 / 6, 1 / 6])
    assert list(concepts.predict(SPORT)) == ENJOYED


def test_concepts_are_counted_without_being_listed():
    concepts = pp.candidate_elimination([[1] * 80, [0] * 80], [1, 0])
    assert concepts.size == 2**80 - 1
    assert concepts.shares([[0, 0] + [1] * 78])[0, 1] == pytest.approx(0.25)


@pytest.mark.long
def test_an_exponential_boundary_is_refused():
    X = np.vstack([np.ones(60), 1 - np.eye(20).repeat(3, axis=1)])  # G would have 3²⁰ members
    with pytest.raises(ValueError, match="too intricate"):
        pp.candidate_elimination(X, [1] + [0] * 20)


@pytest.mark.parametrize(
    ("X", "y", "options", "message"),
    [
        ([[0, 1], [1, 0], [1, 1]], [1, 1, 0], {}, "inconsistent.*row 2"),
        ([["a"], ["a"]], [0, 1], {}, "inconsistent.*row 0"),
        ([["a"], [None]], [0, 1], {}, "missing value"),
        (SPORT, list("abca"), {}, "two labels"),
        (SPORT, ["no"] * 4, {}, "classes="),
        (SPORT, ENJOYED[:3], {}, "4 rows"),
        (SPORT, ENJOYED, {"values": {"sky": ["sunny"]}}, "leaves out"),
        (SPORT, ENJOYED, {"values": {"sea": ["calm"]}}, "'sea'"),
    ],
)
def test_bad_input_is_named(X, y, options, message):
    with pytest.raises(ValueError, match=message):
        pp.candidate_elimination(X, y, **options)
