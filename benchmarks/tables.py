"""Test log loss of the default committee and MAP network on eight public tables.

Ripley and Pima have test files. Elsewhere row i is tested in fold i % 5, and the rows are pooled.
"Trial" is a recorded result on the same splits: the recipe that our defaults started from, in JAX.
Scikit-learn's logistic regression is fitted in this run.
"""

import harness
import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import ppmodels as pp
from ppmodels.comparison.fits import score
from ppmodels.comparison.splits import Split

TRIAL = {
    "ripley": 0.223,
    "pima": 0.438,
    "sonar": 0.334,
    "ionosphere": 0.184,
    "glass": 0.635,
    "wheat_seeds": 0.101,
    "ecoli": 0.452,
    "haberman": 0.536,
}


def load(data, name):
    if name in ("ripley", "pima"):
        training, test = (harness.read_table(data, f"{name}_{part}") for part in ["train", "test"])
        X, y = map(np.concatenate, zip(training, test, strict=True))
        tests = [np.arange(len(X)) >= len(training[0])]
    else:
        X, y = harness.read_table(data, name)
        tests = [np.arange(len(X)) % 5 == fold for fold in range(5)]
    splits = [Split(np.flatnonzero(~test), np.flatnonzero(test)) for test in tests]
    return X, np.unique(y, return_inverse=True)[1], splits


def logistic_loss(X, y, splits):
    losses = []
    for training, test in splits:
        fitted = make_pipeline(StandardScaler(), LogisticRegression()).fit(X[training], y[training])
        losses.extend(-fitted.predict_log_proba(X[test])[np.arange(len(test)), y[test]])
    return np.mean(losses)


def main():
    parser = harness.parser(__doc__, cases=TRIAL)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    harness.describe_machine("scikit-learn")
    print(f"{'table':12}  logistic     trial committee       MAP   / trial  error and seconds")
    rows = []
    for name in options.case:
        X, y, splits = load(options.data, name)
        committee, single = (
            score(
                pp.Classifier(
                    pp.Network(), method=method, progress=False, random_state=options.seed
                ),
                X,
                y,
                splits,
            )
            for method in ["committee", "map"]
        )
        rows.append([logistic_loss(X, y, splits), TRIAL[name], committee.log_loss, single.log_loss])
        print(
            f"{line(name, rows[-1])}  committee {committee.error:.3f} {committee.seconds:.1f} s, "
            f"MAP {single.error:.3f} {single.seconds:.1f} s"
            f"{'' if committee.converged else ', not converged'}",
            flush=True,
        )
    print(line("mean", np.mean(rows, axis=0)))


def line(name, losses):
    cells = "".join(f"{loss:10.4f}" for loss in losses)
    return f"{name:12}{cells}{losses[2] / losses[1]:10.3f}"


if __name__ == "__main__":
    main()
