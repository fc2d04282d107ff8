"""Learning curves of a perceptron with a random teacher, measured and in theory."""

import math
from collections.abc import Sequence
from numbers import Real

import numpy as np
import pandas as pd
from scipy import stats

from ppmodels.inference.options import check_count
from ppmodels.inference.parallel.progress import progress_bar
from ppmodels.inference.version_space.theory import generalisation_error
from ppmodels.version_spaces.entry import version_space

_QUERIES = 2000


def learning_curves(
    alphas: Sequence[float] = (1, 2, 5),
    members: Sequence[int] = (1, 3, 7, 21),
    *,
    inputs: int = 100,
    teachers: int = 40,
    num_samples: int = 401,
    seed: int = 0,
    progress: bool = True,
) -> pd.DataFrame:
    """The error of the majority of each number of draws, after α × inputs Gaussian patterns.

    There is a row for each α and each of `members`, and one with infinite members for the vote of
    all the draws. Its columns are the mean "error" over the teachers, its "standard_error", and
    the "theory" for many inputs.

    Example:
        curves = pp.learning_curves(inputs=10, teachers=5)
        curves.pivot(index="alpha", columns="members", values="error")
    """
    check_count("inputs", inputs, 1)
    check_count("teachers", teachers, 2)
    for size in members:
        check_count("Each of members", size, 1)
    check_count("num_samples", num_samples, max(members, default=1))
    if not all(isinstance(a, Real) and 0.5 < a * inputs < math.inf for a in alphas):
        raise ValueError(f"Each α must give at least one pattern, but alphas is {alphas!r}.")
    generator, rows = np.random.default_rng(seed), []
    with progress_bar("learning curves", len(alphas) * teachers, progress) as bar:
        for alpha in alphas:
            errors = []
            for _ in range(teachers):
                wrong = _wrong_votes(round(alpha * inputs), inputs, num_samples, generator)
                errors.append([_error(wrong, n, num_samples) for n in (*members, num_samples)])
                bar.update()
            for voters, own in zip((*members, None), np.transpose(errors), strict=True):
                theory = generalisation_error(alpha, voters)
                rows.append((alpha, voters or math.inf, own.mean(), stats.sem(own), theory))
    return pd.DataFrame(rows, columns=["alpha", "members", "error", "standard_error", "theory"])


def _wrong_votes(
    patterns: int, inputs: int, draws: int, generator: np.random.Generator
) -> np.ndarray:
    """For a new teacher, how many draws are wrong on each of many new queries."""
    teacher = generator.standard_normal(inputs)
    X, queries = np.split(generator.standard_normal((patterns + _QUERIES, inputs)), [patterns])
    seed = int(generator.integers(2**31))
    space = version_space(X, X @ teacher > 0, draws, seed=seed, progress=False)
    return (space.votes(queries) != (queries @ teacher > 0)).sum(0)


def _error(wrong: np.ndarray, size: int, draws: int) -> float:
    """The mean over every committee of this size that the draws can form. A tie is half wrong."""
    counts = np.arange(size + 1)
    loss = (1 + np.sign(2 * counts - size)) / 2
    distinct, times = np.unique(wrong, return_counts=True)
    if size == draws:
        return float(times @ loss[distinct]) / len(wrong)
    chances = np.exp(stats.hypergeom.logpmf(counts, draws, distinct[:, None], size))
    return float(times @ chances @ loss) / len(wrong)
