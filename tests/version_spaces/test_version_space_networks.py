import math

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch

import ppmodels as pp
from ppmodels.inference.errors import BackendRefused

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

XOR = np.array([[-1.0, -1], [-1, 1], [1, -1], [1, 1]])
QUERIES = np.array([[0.0, 0], [2, 0], [-1, 0.5], [0.5, -2]])


def prior_labels(x, classes, activation, has_scales, seed, draws=400_000, hidden=3):
    """The labels of networks drawn from the prior, written out again in NumPy."""
    normal = np.random.default_rng(seed).standard_normal

    def scale(*shape):
        return np.exp(normal((draws, *shape))) if has_scales else 2.0

    outputs = 1 if classes == 2 else classes
    first = normal((draws, 2, hidden)) * scale(1, 1) * (scale(2, 1) if has_scales else 1)
    median, reach, logit_median = (math.exp(0.5), 3, math.exp(1.5)) if has_scales else (1, 1, 1)
    units = activation(x @ first * median / math.sqrt(2) + reach * normal((draws, 1, hidden)))
    second = normal((draws, hidden, outputs)) * logit_median * scale(1, 1) / math.sqrt(hidden)
    logits = units @ second + normal((draws, 1, outputs))
    return (logits[..., 0] > 0).astype(int) if classes == 2 else logits.argmax(-1)


@pytest.mark.parametrize(
    ("activation", "function", "prior_scale", "y"),
    [("sign", np.sign, 2.0, [0, 1, 1, 0]), ("tanh", np.tanh, None, [0, 1, 2, 2])],
    ids=["threshold units on xor", "three classes and learnt scales"],
)
@pytest.mark.long
def test_volumes_and_votes_match_rejection_sampling(activation, function, prior_scale, y, seed):
    network = pp.Network((3,), activation=activation, prior_scale=prior_scale)
    space = pp.version_space(XOR, y, 1001, seed=seed, process=network, progress=False)
    assert np.all(space.votes(XOR) == y)

    labels = prior_labels(np.r_[XOR, QUERIES], max(y) + 1, function, prior_scale is None, seed)
    fits = np.logical_and.accumulate(labels[:, :4] == y, axis=1)
    volumes = space.log_volumes().iloc[1:]
    errors = np.sqrt(volumes["error"] ** 2 + 1 / fits.sum(0))
    assert np.all(abs(volumes["log_volume"] - np.log(fits.mean(0))) < 4 * errors)
    assert space.log_volume_error() < 0.2
    kept = labels[fits[:, -1], 4:]
    shares = (kept[..., None] == np.unique(y)).mean(0)
    # Copies of one particle are alike, so they are allowed a quarter of their number.
    error = np.sqrt(shares * (1 - shares) * (4 / 1001 + 1 / len(kept)))
    assert np.all(abs(space.shares(QUERIES) - shares) < 4 * error + 0.005)

    committee = space.trained(5, seed)
    assert np.all(committee.votes(XOR) == y)
    assert len(committee.samples["weight_0"][:, 0, 0].unique()) == 5
    assert space.to_arviz().posterior["weight_0"].shape == (1, 1001, 2, 3)


@pytest.mark.slow
def test_a_network_without_hidden_units_has_the_perceptrons_volume(seed):
    X = np.random.default_rng(seed).normal(size=(80, 4))
    y = X[:, 0] > 0.3
    network = pp.Network((), prior_scale=2.0)  # which is √fan_in, so every weight is N(0, 1)
    sliced = pp.version_space(X, y, seed=seed, process=network, progress=False)
    exact = pp.version_space(X, y, 1, True, seed)
    error = math.hypot(sliced.log_volume_error(), exact.log_volume_error())
    assert abs(sliced.log_volume() - exact.log_volume()) < 4 * error < 1.2
    assert np.all(sliced.votes(X) == y)


class Threshold(pp.Process):
    """c = [x > cut], with a prior that is not Gaussian."""

    def __init__(self, prior_of_cut=None):
        self.prior_of_cut = prior_of_cut

    def prior(self, sizes):
        return {"cut": pyro.sample("cut", self.prior_of_cut or dist.Uniform(0.0, 1.0))}

    def head(self, x, theta):
        return dist.Categorical(logits=(x - theta["cut"]) * torch.tensor([0.0, 1.0]))


def test_a_users_process_has_a_version_space_and_global_state_is_left_alone(seed):
    state = torch.get_rng_state()
    space = pp.version_space([[0.7], [0.71]], [0, 1], seed=seed, process=Threshold())
    assert abs(space.log_volume() - math.log(0.01)) < 4 * space.log_volume_error() < 0.5
    assert space.shares([[0.7025]])[0, 1] == pytest.approx(0.25, abs=0.08)
    assert torch.equal(state, torch.get_rng_state())


def test_a_network_that_cannot_be_compiled_runs_in_torch(seed, monkeypatch):
    def refuse(*arguments):
        raise BackendRefused("The model cannot run on the native back end.", "Use another.")

    monkeypatch.setattr("ppmodels.inference.version_space.networks.build_density", refuse)
    with pytest.warns(pp.FallbackWarning, match="slower"):
        space = pp.version_space([[0.2], [0.7]], [0, 1], seed=seed, process=Threshold())
        committee = space.trained(9)
    assert abs(space.log_volume() - math.log(0.5)) < 4 * space.log_volume_error()
    assert np.all(committee.votes([[0.2], [0.7]]) == [0, 1])


def test_what_no_network_can_fit_is_refused():
    with pytest.raises(ValueError, match=r"not separable: rows 0 and 2.*noise"):
        pp.version_space([[1.0], [2.0], [1.0]], [0, 1, 1], process=pp.Network())
    with pytest.raises(ValueError, match=r"row 1.*not separable by this network"):
        pp.version_space([[0.2], [0.8]], [1, 0], 1, process=Threshold(), num_particles=128)
    with pytest.raises(ValueError, match="'cut' has no quantile function"):
        pp.version_space([[0.2]], [1], process=Threshold(dist.Beta(2.0, 2.0)))
