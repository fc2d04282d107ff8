"""Copies of rows must not persuade a regression committee that there is no noise."""

import numpy as np
import pytest
import torch

import ppmodels as pp
from ppmodels.estimators.copies import with_copies_discounted
from ppmodels.estimators.training import Settings, Training
from ppmodels.inference.networks.folds import fold_shares
from ppmodels.process.sizes import Sizes


def noisy_sine(rows, seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(rows, 3))
    return X, np.sin(2 * X[:, 0]) + 0.5 * rng.normal(size=rows)


def training(process, x, c, weights=None):
    x, c = torch.tensor(x), torch.tensor(c)
    return Training(process, Sizes(x.shape[1]), x, c, 0.0, Settings(), weights)


@pytest.mark.long
def test_a_committee_on_copied_rows_stays_honest_on_new_ones():
    (X, y), (X_new, y_new) = noisy_sine(40, 0), noisy_sine(500, 1)
    rows = np.repeat(np.arange(40), 1 + np.arange(40) % 4)
    regressor = pp.Regressor(num_warmup=256, num_samples=256, progress=False, random_state=0)
    with pytest.warns(UserWarning, match="40 separate rows count as 100"):
        regressor.fit(X[rows], y[rows])
    # The true model scores 0.73 and a constant 1.27. A collapsed noise scores in the hundreds.
    assert -regressor.log_predictive(X_new, y_new).mean() < 1.5


def test_copies_with_a_single_input_stay_in_one_validation_fold():
    X, y = noisy_sine(30, 0)
    x, c = torch.tensor(X[:, :1]).repeat(5, 1), torch.tensor(y).repeat(5)
    shares = fold_shares(x, c, torch.ones(150, dtype=torch.float64), 1 / 4, 4, seed=0)
    assert (shares.amax(1) == 1).all()


def test_large_weights_keep_their_shares():
    weights = torch.linspace(500, 1500, 40, dtype=torch.float64)
    with pytest.warns(UserWarning, match="sample_weight"):
        found = with_copies_discounted(training(pp.Network(4), *noisy_sine(40, 0), weights))
    torch.testing.assert_close(found.weights, weights / 1000)


def test_rows_with_one_target_and_jittered_inputs_are_copies():
    X, y = (each.repeat(3, 0) for each in noisy_sine(40, 0))
    X += 0.02 * np.random.default_rng(1).normal(size=X.shape)
    with pytest.warns(UserWarning, match="40 separate rows count as 120"):
        with_copies_discounted(training(pp.Network(4), X, y))


def test_chance_agreement_a_stray_copy_and_linear_models_are_left_alone():
    rng, (X, y) = np.random.default_rng(0), noisy_sine(40, 0)
    cells, grades = rng.integers(3, size=(400, 3)), rng.integers(4, size=400)
    stairs = rng.random(400)
    for each in (
        training(pp.Network(4), cells.astype(float), grades.astype(float)),
        training(pp.Network(4), np.r_[X, X[:1]], np.r_[y, y[:1]]),
        training(pp.Network(4), stairs[:, None], (30 * stairs).round()),
        training(pp.Network(()), np.r_[X, X], np.r_[y, y]),
    ):
        assert with_copies_discounted(each) is each
