"""Test log loss of the default committee on every classification table, against scikit-learn.

Ripley and Pima have test files. Elsewhere row i is tested in fold i % 5, and the rows are pooled.
The peers run here with their defaults, on imputed, one-hot and standardised inputs. The
MLP's default of 200 epochs stops it short, so it is also trained to the end. The best is picked
afresh for each table, by its test score.

Targets: the committee's log loss over the best peer's is at most 1 in the geometric mean, and at
most 1.25 on every table.
"""

import warnings

import harness
import numpy as np
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import ppmodels as pp

TABLES = [
    "ripley",
    "pima",
    "sonar",
    "ionosphere",
    "glass",
    "wheat_seeds",
    "ecoli",
    "haberman",
    "german_credit",
    "penguins",
    "phoneme",
]
ENCODER = make_column_transformer(
    (SimpleImputer(strategy="median"), make_column_selector(dtype_include="number")),
    remainder=OneHotEncoder(handle_unknown="ignore", sparse_output=False),
)
PEERS = {
    "logistic": LogisticRegression(),
    "MLP": MLPClassifier(),
    "long MLP": MLPClassifier(max_iter=2000),
    "boosting": HistGradientBoostingClassifier(),
    "forest": RandomForestClassifier(300),
}


def peer_loss(peer, X, y, splits):
    probabilities = []
    for training, test in splits:
        x = make_pipeline(ENCODER, StandardScaler()).fit(X.iloc[training]).transform(X)
        probabilities.append(peer.fit(x[training], y[training]).predict_proba(x[test]))
    tested = np.concatenate([y[test] for _, test in splits])
    return log_loss(tested, np.concatenate(probabilities))


def main():
    parser = harness.parser(__doc__, cases=TABLES)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--also", nargs="*", default=["map"], help="methods beside the committee")
    options = parser.parse_args()
    harness.describe_machine("scikit-learn")
    warnings.simplefilter("ignore", ConvergenceWarning)
    methods = ["committee", *options.also]
    print(f"{'table':14}" + "".join(f"{name:>10}" for name in [*PEERS, *methods, "/ best"]))
    ratios = []
    for name in options.case:
        X, labels, splits = harness.split_table(options.data, name)
        y = np.unique(labels, return_inverse=True)[1]
        peers = [
            peer_loss(peer.set_params(random_state=options.seed), X, y, splits)
            for peer in PEERS.values()
        ]
        ours = [
            harness.score(
                pp.Classifier(pp.Network(), m, progress=False, random_state=options.seed),
                X,
                y,
                splits,
            )
            for m in methods
        ]
        ratios.append(ours[0].log_loss / min(peers))
        cells = [*peers, *(method.log_loss for method in ours), ratios[-1]]
        print(
            f"{name:14}{''.join(f'{cell:10.4f}' for cell in cells)}  "
            f"{', '.join(f'{method.seconds:.1f}' for method in ours)} s"
            f"{'' if ours[0].converged else ', not converged'}",
            flush=True,
        )
    print(f"\nGeometric mean {np.exp(np.log(ratios).mean()):.3f}; worst {max(ratios):.3f}.")


if __name__ == "__main__":
    main()
