"""Modules and minibatches away from the CPU: on a GPU if there is one, and on a stand-in for it."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch
from stand_in_gpu import MixedDevices, Twins, stand_in_gpu
from torch import nn

import ppmodels as pp
from ppmodels.estimators import methods
from ppmodels.inference.density.backends import build_density
from ppmodels.inference.networks import early_stopping, modes, training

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


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(n, marks=getattr(pytest.mark, "long" if n == "habits" else "slow"))
        for n in MODULES
    ],
)
def test_a_module_has_the_same_density_and_keeps_to_the_device(name, device, monkeypatch):
    make, X = MODULES[name]
    model = row_model_of(make(), X, monkeypatch)
    joint, seen, run = model.joint(), [], Twins.run
    z = 0.5 * torch.from_numpy(np.random.default_rng(0).normal(size=(2, joint.size)))
    values = torch.stack([joint(each) for each in z.requires_grad_()])
    expected = values, torch.autograd.grad(values.sum(), z)[0]

    def noted(self, func, args, kwargs):
        tensors = [x for x in args if isinstance(x, torch.Tensor)]
        seen.append((str(func), all(x.is_meta for x in tensors), torch.backends.cudnn.allow_tf32))
        return run(self, func, args, kwargs)

    with on(device):
        z = z.detach().to(device)
        density = build_density(joint, z, "torch")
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
    monkeypatch.setattr(training, "_STEPS", 4)
    monkeypatch.setattr(early_stopping, "MOST_STEPS", 10)
    monkeypatch.setattr(early_stopping, "_CHECKS_PER_ROUND", 2)
    for name, value in {"_FIRST_ROUNDS": (2, 2, 2), "_MOVE_ROUNDS": (2,), "_ROUND": 2}.items():
        monkeypatch.setattr(modes, name, value)
    monkeypatch.setattr(modes, "_MOST_MOVES", 1)
    monkeypatch.setattr(modes, "_MOST_ROUNDS", 2)


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("method", pp.Module.methods)
def test_a_whole_fit_is_that_of_the_cpu(method, device, few_steps):
    module, y = frozen_ends(), IMAGES[:, 0, 0, 0]
    module[-1] = nn.Linear(3, 1)
    short = {"num_chains": 2, "num_warmup": 4, "num_samples": 2, "progress": False}
    regressor = pp.Regressor(pp.Module(module), method, **short, backend="torch", random_state=0)
    expected = regressor.fit(IMAGES, y).predict(IMAGES, return_std=True)
    with on(device) as stand_in:
        regressor.set_params(device=device).fit(IMAGES, y)
    assert stand_in is None or stand_in.operations > 1000
    # Outside the stand-in, a tensor that had stayed on it would have no values.
    np.testing.assert_allclose(regressor.predict(IMAGES, return_std=True), expected, atol=0.01)


@needs_gpu
def test_a_module_and_rows_that_are_on_the_gpu_stay_there():
    module, X, y = frozen_ends().cuda(), torch.tensor(IMAGES).cuda(), np.arange(12) % 2
    fitted = pp.Classifier(pp.Module(module), "map", device="cuda").fit(X, torch.tensor(y).cuda())
    assert module[0].weight.is_cuda
    np.testing.assert_array_equal(fitted.predict_proba(X), fitted.predict_proba(IMAGES))
