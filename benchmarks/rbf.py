"""Test log loss of `RBF()` against one scikit-learn Gaussian mixture of 2 for each class.

Ripley has a test file. In phoneme, row i is tested in fold i % 5, and the rows are pooled.
The targets, for the default committee: at most 0.24 on Ripley, and 0.8 of the peer's on phoneme.
"""

import time

import harness
import numpy as np
from scipy.special import log_softmax
from sklearn.mixture import GaussianMixture
from sklearn.preprocessing import StandardScaler
from tables import load

import ppmodels as pp


def mixtures(X, y, X_test, seed):
    scaler = StandardScaler().fit(X)
    X, X_test = scaler.transform(X), scaler.transform(X_test)
    log_joint = [
        GaussianMixture(2, random_state=seed).fit(X[y == c]).score_samples(X_test)
        + np.log(np.mean(y == c))
        for c in np.unique(y)
    ]
    return log_softmax(np.column_stack(log_joint), axis=1)


def rbf(method):
    def fit_and_predict(X, y, X_test, seed):
        classifier = pp.Classifier(pp.RBF(), method, progress=False, random_state=seed)
        return classifier.fit(X, y).predict_log_proba(X_test)

    return fit_and_predict


def main():
    parser = harness.parser(__doc__, cases=["ripley", "phoneme"])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--method", nargs="+", default=["committee"])
    options = parser.parse_args()
    harness.describe_machine("scikit-learn")
    models = {"mixtures": mixtures} | {f"RBF {method}": rbf(method) for method in options.method}
    print(f"{'table':10}{'model':16} error  log loss  / mixtures  seconds")
    for name in options.case:
        X, y, splits = load(options.data, name)
        truth = np.concatenate([y[test] for _, test in splits])
        losses = {}
        for label, model in models.items():
            start = time.perf_counter()
            log_q = np.concatenate(
                [model(X[train], y[train], X[test], options.seed) for train, test in splits]
            )
            losses[label] = -log_q[np.arange(len(truth)), truth].mean()
            print(
                f"{name:10}{label:16}{np.mean(log_q.argmax(1) != truth):6.3f}{losses[label]:10.3f}"
                f"{losses[label] / losses['mixtures']:12.2f}{time.perf_counter() - start:9.1f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
