"""How often does `compare` name a winner on noise, and does it still find a real gain?

The tables are simulated, so there is no data folder. Those of noise take turns at being plain,
unbalanced, skewed, grouped by subject, or copied. The forest has no say in the winner, so to save
time it has only 50 trees.
"""

import time
import warnings
from collections import Counter

import numpy as np
import pandas as pd
from harness import parser

import ppmodels as pp
from ppmodels.comparison import baselines

TARGETS = {
    "coin": lambda rng, rows: rng.integers(2, size=rows),
    "normal": lambda rng, rows: rng.normal(size=rows),
    "unbalanced": lambda rng, rows: rng.choice(list("abc"), rows, p=[0.7, 0.2, 0.1]),
    "skewed": lambda rng, rows: rng.lognormal(size=rows),
}
FORMS = ["plain", "plain", "plain", "subjects", "copies"]


def noise(seed):
    rng = np.random.default_rng(seed)
    target, form = list(TARGETS)[seed % len(TARGETS)], FORMS[seed % len(FORMS)]
    rows, columns = rng.choice([60, 90, 120]), rng.choice([3, 6, 10])
    source = np.arange(rows) if form == "plain" else np.arange(rows) // 3
    X = pd.DataFrame(rng.normal(size=(rows, columns))[source]).add_prefix("x")
    if form == "subjects":
        X = (X + 0.2 * rng.normal(size=X.shape)).assign(patient_id=source)
    return f"{target}, {form}", X, TARGETS[target](rng, rows)[source]


def signal(seed):
    rng = np.random.default_rng(seed)
    X, is_linear, classifies = rng.normal(size=(180, 4)), seed % 4 < 2, seed % 2
    f = X @ [1, -0.7, 0.4, 0] if is_linear else 1.5 * X[:, 0] * X[:, 1] + np.sin(2 * X[:, 2])
    y = 3 * f + rng.logistic(size=len(X)) > 0 if classifies else f + 0.4 * rng.normal(size=len(X))
    return f"{'linear' if is_linear else 'curved'}, {'classes' if classifies else 'numbers'}", X, y


def sparse(seed):
    """Two inputs of twenty matter, which a committee finds more easily than one network."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(300, 20))
    return "sparse, numbers", X, X[:, 0] * X[:, 1] + 0.4 * rng.normal(size=len(X))


def run(make, tables):
    verdicts = []
    for seed in range(tables):
        kind, X, y = make(seed)
        start = time.process_time()
        result = pp.compare(
            pp.Network(), X, y, folds=3, methods=["map", "committee"], seed=seed, progress=False
        )
        verdicts.append(verdict := result.verdict)
        print(
            f"{seed:3} {kind:22}{X.shape!s:11}{verdict.difference:+.3f} ± "
            f"{verdict.standard_error:.3f}  {verdict.winner:10} use {verdict.recommended:12}"
            f"{time.process_time() - start:5.1f} s",
            flush=True,
        )
    winners = sum(verdict.winner != "undecided" for verdict in verdicts)
    advice = dict(Counter(verdict.recommended for verdict in verdicts))
    print(f"{make.__name__}: a winner in {winners} of {tables} tables; recommended: {advice}\n")


if __name__ == "__main__":
    arguments = parser(__doc__, data=False)
    arguments.add_argument("--noise", type=int, default=40, help="how many tables of noise")
    arguments.add_argument("--signal", type=int, default=8, help="how many with a real effect")
    options = arguments.parse_args()
    warnings.simplefilter("ignore", pp.ConvergenceWarning)
    baselines.TREES = 50
    run(noise, options.noise)
    run(signal, options.signal)
    run(sparse, options.signal // 4)
