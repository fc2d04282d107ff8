"""Write the saved models that every later release must open, with what they predict.

    python tests/support/saved_models.py FOLDER

A release that changes the format, or adds a family or a method, adds cases here and a folder in
tests/compatibility. It gets only the cases that no other folder has. A folder that has been
released is never written again.
"""

import json
import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import torch
from torch import nn

import ppmodels as pp

SHORT = {"num_chains": 2, "num_warmup": 50, "num_samples": 4, "progress": False, "random_state": 0}
ROWS, ROWS_KEPT = 60, 4


class Shifted(pp.Process):
    """Stands for a user's own process: each class is a round Gaussian."""

    def __init__(self, width=1.0):
        self.width = width

    def prior(self, sizes):
        each = dist.Normal(0.0, 1.0).expand([sizes.classes, sizes.inputs])
        return {"mean": pyro.sample("mean", each.to_event(2))}

    def cause(self, theta):
        return dist.Categorical(logits=torch.zeros(len(theta["mean"])))

    def effect(self, c, theta):
        return dist.Normal(theta["mean"][c], self.width).to_event(1)


class Reader(nn.Module):
    """Stands for a user's own module: a frozen embedding, and a layer on its mean."""

    def __init__(self):
        super().__init__()
        self.embedding, self.out = nn.Embedding(5, 3).requires_grad_(False), nn.Linear(3, 1)

    def forward(self, tokens):
        return self.out(self.embedding(tokens).mean(1))


def small_cnn():
    front = [nn.Conv2d(1, 2, 2).requires_grad_(False), nn.BatchNorm2d(2), nn.ReLU()]
    return nn.Sequential(*front, nn.MaxPool2d(2), nn.Flatten(), nn.Linear(2, 3))


# What `load` must be given.
PASSED_IN = {
    "mixture-counts": pp.Mixture(2, family=dist.Poisson, priors={"rate": dist.Gamma(2.0, 0.5)}),
    "own-process": Shifted(),
    "module-tokens": pp.Module(Reader()),
}


def cases():
    """Each name's estimator, X and y."""
    generator = np.random.default_rng(0)
    X, noise = generator.normal(size=(2, ROWS, 2)).round(3)
    number = (5 + 2 * np.sin(X[:, 0]) + X[:, 1] + noise[:, 0] / 3).round(3)
    pair = np.column_stack([number, X[:, 1] + noise[:, 1]]).round(3)
    flag, side = X[:, 0] + noise[:, 0] / 2 > 0, np.where(X[:, 0] > X[:, 1], 1, -1)
    grade = np.array(["low", "mid", "élevé"])[np.digitize(number, [4, 6])]
    frame = pd.DataFrame(
        {
            "size": np.where(np.arange(ROWS) % 7 == 1, np.nan, X[:, 0]),
            "kind": np.array(["a", "b", "c"])[np.digitize(X[:, 1], [-0.5, 0.5])],
        }
    )
    counts = generator.poisson(np.where(flag, 5.0, 2.0)[:, None], X.shape)
    words = ["".join(generator.choice(list("aab" if f else "bcc"), 3 + f)) for f in flag]
    walks = [generator.normal(f, 1, (3 + f, 2)).round(3) for f in flag]
    awkward = np.column_stack(
        [np.exp(4 * noise[:, 0]), X[:, 1], X[:, 1] + noise[:, 1] / 1000, X[:, 0]]
    )
    awkward[1, 3] = -99999
    between = (number + 9 * noise[:, 1]).round(3)
    some_labelled = np.where(np.arange(ROWS) % 9 == 8, np.nan, number)

    def with_likelihood(name):
        return pp.Network(2, likelihood=name)

    images = generator.integers(256, size=(ROWS, 1, 3, 3), dtype=np.uint8)
    tokens = generator.integers(5, size=(ROWS, 4))

    def classifier(process, method, **options):
        return pp.Classifier(process, method, **SHORT | options)

    def regressor(process, method, **options):
        return pp.Regressor(process, method, **SHORT | options)

    return {
        "network-default": (classifier(None, "map"), X, flag),
        "network-default-numbers": (regressor(None, "early_stopping"), X, number),
        "network-table": (classifier(pp.Network(2), "committee"), frame, grade),
        "network-laplace": (classifier(pp.Network(2), "laplace"), frame, flag),
        "network-vector": (regressor(pp.Network((2, 2)), "ensemble"), X, pair),
        "rbf": (regressor(pp.RBF(2, covariance="full"), "laplace"), X, number),
        "exact-gibbs": (regressor(pp.ExactGibbs(draws=64), "committee"), X, number),
        "linear": (regressor(pp.Linear(), "variational", num_warmup=200), X, pair),
        "linear-joint": (classifier(pp.Linear(), "map", objective="joint"), X, side),
        "mixture": (regressor(pp.Mixture(), "map"), X, number),
        "mixture-counts": (classifier(PASSED_IN["mixture-counts"], "committee"), counts, flag),
        "hmm-symbols": (classifier(pp.HMM(2), "committee"), words, flag),
        "hmm-numbers": (classifier(pp.HMM(2, topology="left_to_right"), "map"), walks, flag),
        "perceptron": (classifier(pp.Perceptron(), "bayes_point"), X, side),
        "perceptron-noisy": (classifier(pp.Perceptron(noise=1.0), "gibbs"), X, flag),
        "own-process": (classifier(PASSED_IN["own-process"], "committee"), X, grade),
        "network-awkward": (
            regressor(pp.Network(2, linear_path=True), "committee"),
            awkward,
            between,
        ),
        "network-path": (classifier(None, "committee"), frame, grade),
        "network-curved": (regressor(None, "committee"), X, np.exp(number - 5).round(3)),
        "linear-poisson": (regressor(pp.Linear(likelihood="poisson"), "map"), X, counts[:, 0]),
        "linear-awkward": (regressor(pp.Linear(), "committee"), awkward[:, 1:], between),
        "linear-incomplete": (
            regressor(pp.Linear(), "committee", objective="joint"),
            frame[["size"]].assign(other=X[:, 1]),
            some_labelled,
        ),
        "mixture-incomplete": (
            classifier(pp.Mixture(2), "committee", objective="joint"),
            frame[["size"]].assign(other=X[:, 1]),
            flag,
        ),
        "positive": (regressor(pp.Network(2), "committee"), X, np.exp(number - 5).round(3)),
        "counts": (regressor(with_likelihood("negative_binomial"), "committee"), X, counts[:, 0]),
        "poisson": (regressor(with_likelihood("poisson"), "committee"), X, counts[:, 0]),
        "student-t": (regressor(with_likelihood("student_t"), "committee"), X, number),
        "lognormal": (regressor(with_likelihood("lognormal"), "committee"), X, number),
        "mixture-head": (regressor(with_likelihood("mixture"), "committee"), X, number),
        "module-layers": (classifier(pp.Module(small_cnn()), "committee"), images, grade),
        "module-tokens": (regressor(PASSED_IN["module-tokens"], "laplace"), tokens, number),
    }


def answers(estimator, X, y):
    """What a user sees of a fit, as lists. X is a dict of columns, or a list of rows."""
    X = pd.DataFrame(X) if isinstance(X, dict) else X
    found = {"predict": estimator.predict(X), "log_predictive": estimator.log_predictive(X, y)}
    found |= {"votes": estimator.votes(X)[:3], "input_names": estimator.input_names_}
    if isinstance(estimator, pp.Classifier):
        found["predict_proba"] = estimator.predict_proba(X, return_std=True)
        found["uniform"] = estimator.with_class_prior("uniform").predict_proba(X)
        found["classes"] = estimator.classes_
    else:
        found["std"] = estimator.predict(X, return_std=True)[1]
        found["quantiles"] = estimator.predict_quantiles(X, [0.05, 0.95])
    if estimator.method == "laplace":
        found["evidence"] = estimator.evidence_.log_evidence
    if hasattr(estimator, "relevance_"):
        found["relevance"] = estimator.relevance_
    found["converged"] = estimator.posterior_.diagnostics["converged"]
    return {name: np.asarray(value).tolist() for name, value in found.items()}


def main(folder):
    folder.mkdir()
    warnings.simplefilter("ignore")  # the fits are too short to converge
    kept = {path.stem for path in folder.parent.glob("*/*.safetensors")}
    for name, (estimator, X, y) in cases().items():
        if name in kept:
            continue
        estimator.fit(X, y)
        if name == "network-table":
            estimator = estimator.with_class_prior([1, 2, 5])
        estimator.save(folder / f"{name}.safetensors")
        X, y = X[:ROWS_KEPT], y[:ROWS_KEPT].tolist()
        is_frame = isinstance(X, pd.DataFrame)
        X = X.to_dict("list") if is_frame else [np.asarray(row).tolist() for row in X]
        record = {"X": X, "y": y, "answers": answers(estimator, X, y)}
        (folder / f"{name}.json").write_text(json.dumps(record) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
