"""Test accuracy and log loss of the default HMM committee on three public sets of sequences.

The peers are fitted in this run: one hmmlearn model of 5 states for each class, and logistic
regression on each channel's mean and standard deviation (for splice, on the base at each position).
hmmlearn's loss varies widely with the seed, so three are shown. On splice, our emissions depend on
the position, and the rare codes for an uncertain base all become N.
"""

import logging
import time

import harness
import numpy as np
import pandas as pd
from hmmlearn import hmm
from scipy.special import log_softmax
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import ppmodels as pp

CASES = ["japanese_vowels", "basic_motions", "splice"]
BASES = "ACGTN"
SHORT = {"num_chains": 8, "num_warmup": 150, "num_samples": 256}
DIAGNOSTICS = ("warmup", "draws", "r_hat", "ess")


def read_sequences(data, name):
    table = pd.read_csv(data / "sequences" / f"{name}.csv").sort_values(["sequence", "step"])
    if "base" in table:
        table["base"] = [BASES.index(base if base in BASES else "N") for base in table["base"]]
    groups = [rows for _, rows in table.groupby("sequence")]
    X = [rows.iloc[:, 2:-1].to_numpy() for rows in groups]
    return [x[:, 0] for x in X] if "base" in table else X, np.array([g.iloc[0, -1] for g in groups])


def hmmlearn_for_each_class(X, y, X_test, seed):
    columns = []
    for label in np.unique(y):
        own = [x.reshape(len(x), -1) for x, c in zip(X, y, strict=True) if c == label]
        if X[0].ndim == 1:
            model = hmm.CategoricalHMM(
                5, n_features=len(BASES), emissionprob_prior=1.1, n_iter=50, random_state=seed
            )
        else:
            model = hmm.GaussianHMM(5, "diag", n_iter=50, random_state=seed)
        model.fit(np.concatenate(own), [len(x) for x in own])
        prior = np.log(len(own) / len(X))
        columns.append([prior + model.score(x.reshape(len(x), -1)) for x in X_test])
    return log_softmax(np.transpose(columns), axis=1)


def logistic(X, y, X_test):
    if X[0].ndim == 1:
        train, test = (np.eye(len(BASES))[np.array(x)].reshape(len(x), -1) for x in (X, X_test))
        return LogisticRegression(max_iter=1000).fit(train, y).predict_log_proba(test)
    train, test = ([np.r_[x.mean(0), x.std(0)] for x in part] for part in (X, X_test))
    model = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))
    return model.fit(train, y).predict_log_proba(test)


def show(name, method, log_q, c):
    accuracy, loss = np.mean(log_q.argmax(1) == c), abs(log_q[np.arange(len(c)), c].mean())
    print(f"{name:18}{method:18}{accuracy:8.3f}{loss:10.3f}", flush=True)


def main():
    parser = harness.parser(__doc__, cases=CASES)
    parser.add_argument("--method", default="committee")
    parser.add_argument("--objective", default="conditional")
    parser.add_argument("--short", action="store_true", help="8 chains of 150 + 256 draws")
    parser.add_argument("--peers-only", action="store_true")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    logging.getLogger("hmmlearn").setLevel(logging.ERROR)
    harness.describe_machine("hmmlearn", "scikit-learn")
    print(f"{'':36}accuracy  log loss")
    for name in options.case:
        (X, y), (X_test, y_test) = (
            read_sequences(options.data, f"{name}_{part}") for part in ("train", "test")
        )
        c = np.searchsorted(np.unique(y), y_test)
        for seed in range(3):
            show(name, f"hmmlearn, seed {seed}", hmmlearn_for_each_class(X, y, X_test, seed), c)
        show(name, "logistic", logistic(X, y, X_test), c)
        if options.peers_only:
            continue
        start = time.process_time()
        ours = pp.Classifier(
            pp.HMM(position_dependent=name == "splice"),
            options.method,
            objective=options.objective,
            progress=False,
            random_state=options.seed,
            **(SHORT if options.short else {}),
        ).fit(X, y)
        trained = time.process_time()
        show(name, "ours", ours.predict_log_proba(X_test), c)
        found = ours.posterior_.diagnostics
        shown = (f"{key} {found[key]:.4g}" for key in DIAGNOSTICS if key in found)
        print(
            f"{'':18}CPU seconds: fit {trained - start:.0f}, predict "
            f"{time.process_time() - trained:.0f}; {', '.join(shown)}"
            f"{'' if found['converged'] else '; not converged'}",
            flush=True,
        )


if __name__ == "__main__":
    main()
