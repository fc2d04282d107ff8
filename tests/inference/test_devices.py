"""Modules and minibatches away from the CPU: on a GPU if there is one, and on a stand-in for it."""

from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
import torch
from compiled import normal
from stand_in_gpu import MixedDevices, Twins, stand_in_gpu
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import ppmodels as pp
from ppmodels.estimators import methods
from ppmodels.inference.density.backends import build_density
from ppmodels.inference.model.joint import LogJoint
from ppmodels.inference.networks import (
    batch_modes,
    batch_plan,
    batches,
    descent,
    early_stopping,
    modes,
    training,
)
from ppmodels.inference.optimisers.batch_adam import BatchAdam

pytestmark = pytest.mark.filterwarnings("ignore::ppmodels.ConvergenceWarning")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICES = ["meta", pytest.param("cuda", marks=needs_gpu)]
RNG = np.random.default_rng(0)
IMAGES, TOKENS = RNG.normal(size=(12, 1, 4, 4)), RNG.integers(1, 5, size=(12, 3))
TOKENS[::2, -1] = 0


def on(device):
    return stand_in_gpu() if device == "meta" else nullcontext()


class Habits(nn.Module):
    """What people's own code does: buffers, plain tensors, and tensors made on the spot."""

    def __init__(self):
        super().__init__()
        self.front, self.out = nn.Conv2d(1, 2, 3), nn.Linear(8, 2)
        self.norm, self.mixing = nn.BatchNorm2d(2), torch.eye(8).roll(1, 0)
        self.register_buffer("order", torch.arange(8).flip(0))

    def forward(self, x):
        x = self.norm(self.front(x)).flatten(1)[:, self.order] @ self.mixing
        total = torch.zeros(len(x), 8)
        total[:, 1:] += x[:, :-1] * torch.linspace(1, 2, 7, device=x.device)
        return self.out(total.tanh() + torch.tensor(0.5))


class Reader(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.embedding, self.layer, self.out = nn.Embedding(5, 4, 0), layer, nn.Linear(4, 2)

    def forward(self, tokens):
        x = self.embedding(tokens)
        if isinstance(self.layer, nn.RNNBase):
            return self.out(self.layer(x)[0][:, -1])
        return self.out(
            self.layer(x + torch.arange(3)[:, None], src_key_padding_mask=tokens == 0)[:, 0]
        )


class Packer(Reader):
    def forward(self, tokens):
        lengths = (tokens > 0).sum(1).cpu()
        x = pack_padded_sequence(self.embedding(tokens), lengths, True, enforce_sorted=False)
        return self.out(pad_packed_sequence(self.layer(x)[0], True)[0].sum(1))


def frozen_ends():
    layers = [nn.Conv2d(1, 2, 2), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(2, 3), nn.Tanh()]
    net = nn.Sequential(*layers, nn.Linear(3, 2)).requires_grad_(False)
    net[3].requires_grad_(True)
    return net


MODULES = {
    "habits": (Habits, IMAGES),
    "frozen ends": (frozen_ends, IMAGES),
    "gru": (lambda: Reader(nn.GRU(4, 4, batch_first=True)), TOKENS),
    "lstm": (lambda: Reader(nn.LSTM(4, 2, batch_first=True, bidirectional=True)), TOKENS),
    "packed": (lambda: Packer(nn.GRU(4, 4)), TOKENS),
    "attention": (lambda: Reader(nn.TransformerEncoderLayer(4, 2, 4, batch_first=True)), TOKENS),
}


def row_model_of(module, X, monkeypatch):
    def stop(_, training):
        raise InterruptedError(training.row_model())

    monkeypatch.setattr(methods.BayesCommittee, "fit", stop)
    with pytest.raises(InterruptedError) as stopped:
        pp.Classifier(pp.Module(module, prior_scale=1.0)).fit(X, np.arange(len(X)) % 2)
    return stopped.value.args[0]


def test_the_stand_in_has_values_and_refuses_what_a_gpu_does():
    with stand_in_gpu():
        x = torch.arange(3.0).to("meta")
        x[1:] += torch.tensor(1.0)
        assert x.is_meta and (2 * x)[[0, 2]].tolist() == [0, 6]
        for mixed in (
            lambda: x + torch.ones(3),
            lambda: torch.stack([x[0], torch.tensor(1.0)]),
            lambda: torch.ones(3)[x.long() // 2],
            lambda: torch.randn(3, device="meta", generator=torch.Generator()),
        ):
            with pytest.raises(MixedDevices):
                mixed()


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", MODULES)
def test_a_module_has_the_same_density_and_keeps_to_the_device(name, device, monkeypatch):
    make, X = MODULES[name]
    joint = row_model_of(make(), X, monkeypatch).joint()
    check_density(joint, 0.5 * normal(2, joint.size), device, monkeypatch)


@pytest.mark.long
@pytest.mark.parametrize("device", DEVICES)
def test_a_minibatch_is_gathered_on_the_device(device, monkeypatch):
    model = row_model_of(Habits(), (50 * IMAGES).astype(np.int8), monkeypatch)
    plan = batch_plan.plan_batches(replace(model, batch_size=4))
    joint = plan.sample.joint()
    function = batches.BatchJoint(joint, LogJoint.__call__, *model.rows, plan.deal())
    z = torch.column_stack([0.5 * normal(2, joint.size), torch.tensor([2, 0])])
    check_density(function, z, device, monkeypatch)


def check_density(function, z, device, monkeypatch):
    """It is eager torch's on the CPU, and a call neither reads from the host nor waits for it."""
    values = torch.stack([function(each) for each in z.requires_grad_()])
    expected, seen, run = (values, torch.autograd.grad(values.sum(), z)[0]), [], Twins.run

    def noted(self, func, args, kwargs):
        tensors = [x for x in args if isinstance(x, torch.Tensor)]
        seen.append((str(func), all(x.is_meta for x in tensors), torch.backends.cudnn.allow_tf32))
        return run(self, func, args, kwargs)

    with on(device):
        z = z.detach().to(device)
        density = build_density(function, z, "torch")
        density(z), density(z)  # the first calls record it
        monkeypatch.setattr(Twins, "run", noted)
        found = density(z)
        monkeypatch.setattr(Twins, "run", run)
        assert all(part.device.type == device for part in found)
        torch.testing.assert_close([part.cpu() for part in found], list(expected))
    assert torch.backends.cudnn.allow_tf32 and (seen or device == "cuda")
    assert not [
        op for op, is_there, rounds in seen if rounds or not is_there or "scalar_dense" in op
    ]


@pytest.fixture
def few_steps(monkeypatch):
    """Each operation of the stand-in runs in Python."""
    for module, values in {
        training: {"_STEPS": 4},
        early_stopping: {"MOST_STEPS": 10, "_CHECKS_PER_ROUND": 2, "_CHECKS": 2},
        modes: {"_FIRST_ROUNDS": (2, 2, 2), "_MOVE_ROUNDS": (2,), "_ROUND": 2, "_MOST_ROUNDS": 2},
        batch_plan: {"_PASSES": 2, "_LEAST_PASSES": 2, "_LEAST_VISITS": 1},
        descent: {"_LEAST_STEPS": 2},
        batch_modes: {"_MOST_MOVES": 1, "_MOST_PASSES": 2},
        BatchAdam: {"steps_per_draw": 2},
    }.items():
        for name, value in values.items():
            monkeypatch.setattr(module, name, value)
    monkeypatch.setattr(modes, "_MOST_MOVES", 1)


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("batch_size", [None, 4])
@pytest.mark.parametrize("method", pp.Module.methods)
def test_a_whole_fit_is_that_of_the_cpu(method, batch_size, device, few_steps):
    module, y = frozen_ends(), IMAGES[:, 0, 0, 0]
    module[-1] = nn.Linear(3, 1)
    short = {"num_chains": 2, "num_warmup": 4, "num_samples": 2, "progress": False}
    regressor = pp.Regressor(pp.Module(module), method, **short, backend="torch", random_state=0)
    regressor.set_params(batch_size=batch_size)
    expected = regressor.fit(IMAGES, y).predict(IMAGES, return_std=True)
    with on(device) as stand_in:
        regressor.set_params(device=device).fit(IMAGES, y)
    assert stand_in is None or stand_in.operations > 1000
    # Outside the stand-in, a tensor that had stayed on it would have no values.
    np.testing.assert_allclose(regressor.predict(IMAGES, return_std=True), expected, atol=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_a_cold_committee_is_that_of_the_cpu(device, few_steps, monkeypatch):
    monkeypatch.setattr("ppmodels.inference.networks.cooling._EPOCHS", (3, 3))
    monkeypatch.setattr("ppmodels.inference.networks.cooling._SURE", -np.inf)
    X, module = normal(64, 70).numpy(), nn.Linear(70, 1)
    short = {"num_chains": 2, "num_warmup": 4, "num_samples": 2, "progress": False}
    classifier = pp.Classifier(pp.Module(module), **short, backend="torch", random_state=0)
    expected = classifier.fit(X, X[:, 0] > 0).predict_proba(X)
    gain = classifier.posterior_.diagnostics["gain_from_cooling"]
    with on(device):
        found = classifier.set_params(device=device).fit(X, X[:, 0] > 0).posterior_.diagnostics
    assert found["temperature"] < 1 and found["gain_from_cooling"] == pytest.approx(gain, abs=0.01)
    np.testing.assert_allclose(classifier.predict_proba(X), expected, atol=0.01)


@needs_gpu
def test_a_module_and_rows_that_are_on_the_gpu_stay_there():
    module, X, y = frozen_ends().cuda(), torch.tensor(IMAGES).cuda(), np.arange(12) % 2
    fitted = pp.Classifier(pp.Module(module), "map", device="cuda").fit(X, torch.tensor(y).cuda())
    assert module[0].weight.is_cuda
    np.testing.assert_array_equal(fitted.predict_proba(X), fitted.predict_proba(IMAGES))


@needs_gpu
@pytest.mark.parametrize("batch_size", [None, 64])
def test_a_default_committee_of_a_cnn_learns_on_a_gpu(batch_size):
    X = np.random.default_rng(0).normal(size=(1000, 1, 4, 4))
    y = X[:, 0, :2].sum((1, 2)) > 0
    net = nn.Sequential(nn.Conv2d(1, 4, 2), nn.Tanh(), nn.Flatten(), nn.Linear(36, 2))
    classifier = pp.Classifier(pp.Module(net), device="cuda", batch_size=batch_size, random_state=0)
    assert classifier.fit(X[:800], y[:800]).score(X[800:], y[800:]) > 0.9
