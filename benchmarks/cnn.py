"""A two-layer CNN on 600 of scikit-learn's digits: the default committee against plain torch.

The peer is a deep ensemble: five copies trained by Adam (rate 0.01, batches of 64, 60 epochs,
weight decay 0.001), with their probabilities averaged. laplace-torch puts its Gaussian around the
first copy, over the last layer and over all weights, with its default Kronecker factors, and tunes
the prior by the evidence. The exact posterior is the committee with tempering=False. The other
1,197 digits are the test set. Times are CPU seconds on one thread, with compilation and without
imports.

Exits with an error unless the committee runs natively, has the lower mean log loss, and takes at
most 4 times the ensemble's time to fit and predict.
"""

import sys
import time
import warnings
from functools import partial
from itertools import product
from pathlib import Path

import harness
import numpy as np
import pandas as pd
import torch
from sklearn.datasets import load_digits
from sklearn.metrics import log_loss
from sklearn.model_selection import train_test_split
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import ppmodels as pp

ROWS, COPIES, EPOCHS, BATCH, MOST_RATIO = 600, 5, 60, 64, 4
OURS, ADAM = "ppmodels committee", "five copies by Adam"


def cnn(channels):
    first, second = channels
    return nn.Sequential(
        *(nn.Conv2d(1, first, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(first, second, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(4 * second, 10)),
    )


def trained(channels, x, y, seed, epochs=EPOCHS):
    torch.manual_seed(seed)
    net = cnn(channels)
    optimiser = torch.optim.Adam(net.parameters(), 0.01, weight_decay=0.001)
    for _ in range(epochs):
        for rows in torch.randperm(len(x)).split(BATCH):
            optimiser.zero_grad()
            nn.functional.cross_entropy(net(x[rows]), y[rows]).backward()
            optimiser.step()
    return net.eval()


def committee(channels, x, y, seed, tempering=True):
    process = pp.Module(cnn(channels), tempering=tempering)
    fitted = pp.Classifier(process, random_state=seed, progress=False).fit(x, y)
    if temperature := fitted.posterior_.diagnostics.get("temperature"):
        print(f"Split {seed}: temperature {temperature}")
    if fitted.posterior_.backend != "native":
        sys.exit(f"The committee ran on the {fitted.posterior_.backend} back end.")
    return fitted.predict_proba


def ensemble(channels, x, y, seed):
    nets = [trained(channels, x, y, COPIES * seed + copy) for copy in range(COPIES)]
    return torch.no_grad()(lambda x: sum(net(x).double().softmax(1) for net in nets) / COPIES)


def laplace(subset):
    # A file here has the peer's name, and must not be found in its place.
    sys.path = [
        path for path in sys.path if Path(path).resolve() != Path(__file__).resolve().parent
    ]
    from laplace import Laplace
    from laplace.curvature import CurvlinopsGGN

    def fit(channels, x, y, seed):
        net = trained(channels, x, y, COPIES * seed)
        peer = Laplace(net, "classification", subset, "kron", backend=CurvlinopsGGN)
        peer.fit(DataLoader(TensorDataset(x, y), 100))
        peer.optimize_prior_precision(pred_type="glm", method="marglik")
        return lambda x: torch.cat([peer(rows) for rows in x.split(100)]).double()

    return fit


def measure(fit, channels, seed):
    X, y = load_digits(return_X_y=True)
    X = (X / 16).reshape(-1, 1, 8, 8).astype(np.float32)
    parts = train_test_split(X, y, train_size=ROWS, stratify=y, random_state=seed)
    x, x_test, y, y_test = map(torch.tensor, parts)
    start = time.process_time()
    predict = fit(channels, x, y, seed)
    fitted = time.process_time()
    p = np.asarray(predict(x_test))
    return {
        "fit": fitted - start,
        "predict": time.process_time() - fitted,
        "log loss": log_loss(y_test, p / p.sum(1, keepdims=True)),
        "accuracy": (p.argmax(1) == y_test.numpy()).mean(),
    }


def main():
    parser = harness.parser(__doc__, data=False)
    parser.add_argument("--channels", nargs=2, type=int, default=[8, 16])
    parser.add_argument("--seeds", nargs="+", type=int, default=[10, 11, 12], help="of the splits")
    parser.add_argument("--brief", action="store_true", help="only the two that are judged")
    arguments = parser.parse_args()
    harness.describe_machine()
    torch.set_num_threads(1)
    warnings.simplefilter("always", pp.ConvergenceWarning)
    fits = {OURS: committee, ADAM: ensemble}
    if not arguments.brief:
        fits["ppmodels, exact posterior"] = partial(committee, tempering=False)
        fits["laplace-torch, last layer"] = laplace("last_layer")
        fits["laplace-torch, all weights"] = laplace("all")
    trained((1, 1), torch.zeros(2, 1, 8, 8), torch.arange(2), 0, 1)  # Adam's first step imports
    pp.Classifier, pp.Module  # noqa: B018
    results = {}
    for seed, (name, fit) in product(arguments.seeds, fits.items()):
        results[name, seed] = found = measure(fit, arguments.channels, seed)
        print(f"Split {seed}, {name}:", *(f"{k} {v:.4f}" for k, v in found.items()), flush=True)
    means = pd.DataFrame(results).T.groupby(level=0, sort=False).mean()
    seconds = means["fit"] + means["predict"]
    means["time ratio"] = seconds / seconds[ADAM]
    print(means.round(4))
    if means["log loss"][OURS] >= means["log loss"][ADAM] or means["time ratio"][OURS] > MOST_RATIO:
        sys.exit("The committee misses its target.")


if __name__ == "__main__":
    main()
