"""Test error and log loss of the default RBF and Mixture on Ripley's data and on phoneme.

Ripley has a test file. In phoneme, row i is tested in fold i % 5, and the rows are pooled. The peer
is one scikit-learn GaussianMixture of 2 full components for each class, fitted in this run.
Targets, for the committees: at most 0.24 on Ripley, and 0.8 of the peer's on phoneme.
"""

import time
from functools import partial

import harness
import numpy as np
from scipy.special import log_softmax
from sklearn.mixture import GaussianMixture
from sklearn.preprocessing import StandardScaler

import ppmodels as pp

FITS = {
    "rbf": {"process": pp.RBF()},
    "mixture": {"process": pp.Mixture()},
    "mixture_map": {"process": pp.Mixture(), "method": "map"},
    "generative": {"process": pp.Mixture(), "method": "map", "objective": "joint"},
}


def mixture_for_each_class(X, y, X_test, seed):
    scale = StandardScaler().fit(X).transform
    columns = [
        np.log(np.mean(y == c))
        + GaussianMixture(2, random_state=seed).fit(scale(X[y == c])).score_samples(scale(X_test))
        for c in np.unique(y)
    ]
    return log_softmax(np.transpose(columns), axis=1)


def ours(X, y, X_test, seed, **options):
    classifier = pp.Classifier(progress=False, random_state=seed, **options)
    return classifier.fit(X, y).predict_log_proba(X_test)


def main():
    parser = harness.parser(__doc__, cases=["ripley", "phoneme"])
    parser.add_argument("--fit", nargs="+", choices=list(FITS), default=list(FITS))
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    harness.describe_machine("scikit-learn")
    fits = {"peer": mixture_for_each_class} | {k: partial(ours, **FITS[k]) for k in options.fit}
    print(f"{'':21}  error  log loss  / peer  CPU seconds")
    for name in options.case:
        table, y, splits = harness.split_table(options.data, name)
        X = table.to_numpy()
        c, losses = np.concatenate([y[test] for _, test in splits]), {}
        for label, fit in fits.items():
            start = time.process_time()
            log_q = np.concatenate([fit(X[a], y[a], X[b], options.seed) for a, b in splits])
            losses[label] = -log_q[np.arange(len(c)), c].mean()
            print(
                f"{name:9}{label:12}{np.mean(log_q.argmax(1) != c):7.3f}{losses[label]:10.4f}"
                f"{losses[label] / losses['peer']:8.2f}{time.process_time() - start:13.1f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
