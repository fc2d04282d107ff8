"""A fitted Module is saved with all its tensors, and a file names only torch's standard layers."""

import pickle
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.base import clone
from torch import nn

import ppmodels as pp
from ppmodels.estimators.storing import FORMAT
from ppmodels.inference.files import container
from ppmodels.saving.modules import LAYERS, describe_module, rebuild_module

pytestmark = [
    pytest.mark.usefixtures("empty_folder", "own_random_state"),
    pytest.mark.filterwarnings("ignore::ppmodels.inference.errors.ConvergenceWarning"),
]
X = np.random.default_rng(0).normal(size=(24, 3))
C = (X[:, 0] > 0).astype(int)


class Own(nn.Module):
    """Its outputs depend on a frozen layer, a buffer outside its state, and a plain tensor."""

    def __init__(self, width=4, activation=torch.tanh):
        super().__init__()
        self.front, self.out = nn.Linear(3, width).requires_grad_(False), nn.LazyLinear(2)
        self.register_buffer("shift", torch.randn(width), persistent=False)
        self.mixing, self.activation = torch.randn(width, width), activation

    def forward(self, x):
        return self.out(self.activation(self.front(x) @ self.mixing + self.shift))


def fit(module):
    short = {"num_chains": 2, "num_warmup": 10, "num_samples": 3, "progress": False}
    return pp.Classifier(pp.Module(module, prior_scale=2.0), **short, random_state=0).fit(X, C)


@pytest.fixture(scope="module")
def own():
    return fit(Own())


@pytest.mark.long
def test_another_instance_gives_its_code_and_none_of_its_values(own):
    own.save("model")
    other = Own()
    other.front.requires_grad_(True)
    before = other.front.weight.clone()
    for given in (pp.Module(other, prior_scale=2.0), other):
        loaded = pp.load("model", given)
        np.testing.assert_array_equal(loaded.predict_proba(X), own.predict_proba(X))
    assert other.front.weight.equal(before)
    # A new fit would have the same frozen layers, and train the same ones.
    again = clone(loaded).process
    assert again.findings is None and again.module.mixing.equal(own.process.module.mixing)
    assert again.module.out.weight.requires_grad and not again.module.front.weight.requires_grad


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (None, r"fitted with a Own, whose code.*pp\.Module\(module\)"),
        (Own(5), r"'front.weight' has the shape \(4, 3\) in the file, but \(5, 3\)"),
        (nn.Linear(3, 2), "its Own had 'front.weight', which the given Linear lacks"),
        (Own(activation=torch.relu), "does not predict what the saved process did"),
        (pp.Module(Own()), "prior_scale=2.0"),
        (pp.Network(), "fitted with Module"),
    ],
    ids=["none", "shape", "names", "code", "setting", "family"],
)
def test_the_wrong_module_is_refused(own, given, message):
    own.save("model")
    with pytest.raises(ValueError, match=message):
        pp.load("model", given)


@pytest.mark.long
def test_standard_layers_load_alone_and_a_file_can_name_no_others():
    net = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.GELU("tanh"), nn.Linear(4, 2))
    net(torch.randn(9, 3) + 2)
    net[:2].requires_grad_(False)
    (fitted := fit(net)).save("model")
    stream = torch.get_rng_state()
    np.testing.assert_array_equal(pp.load("model").predict_proba(X), fitted.predict_proba(X))
    assert torch.get_rng_state().equal(stream)

    document, arrays, _ = container.read(path := Path("model"), FORMAT)
    for kind in ("this", "DataParallel"):
        document["process"]["module"]["layers"]["parts"]["2"]["kind"] = kind
        container.write(path, FORMAT, document, arrays)
        with pytest.raises(ValueError, match="does not follow the format"):
            pp.load(path)
    assert "this" not in sys.modules


ARGUMENTS = {
    "Conv": (2, 4, 3, 2, 1),
    "ConvTranspose": (2, 4, 3, 2, 1, 1, 2, False),
    "LPPool": (2, 3),
    "ConstantPad": (1, 0.5),
    "Dropout": (0.3,),
    "AlphaDropout": (0.3,),
    "Linear": (2, 3, False),
    "Embedding": (5, 3, 0),
    "EmbeddingBag": (5, 3),
    "GroupNorm": (2, 4),
    "Unflatten": (1, (2, 3)),
    "Upsample": (None, 2),
    "GELU": ("tanh",),
    "Hardtanh": (-2, 3),
}


@pytest.mark.long
def test_every_listed_layer_is_rebuilt_with_its_arguments():
    for name, kind in LAYERS.items():
        plain = name.removesuffix("1d").removesuffix("2d").removesuffix("3d")
        sized = "Pool" in name or "Norm" in name or "Pad" in name or name in ("LeakyReLU", "PReLU")
        layer = kind(*ARGUMENTS.get(plain, (2,) * sized))
        record = describe_module(layer)
        assert record["layers"], name
        rebuilt = rebuild_module(record)
        assert repr(rebuilt) == repr(layer)
        torch.testing.assert_close(rebuilt.state_dict(), layer.state_dict())


def test_what_the_layers_alone_would_not_restore_needs_the_module():
    def net():
        return nn.Sequential(nn.Linear(2, 2), nn.Tanh(), nn.Linear(2, 2))

    tied, hooked, patched, twice = net(), net(), net(), net()
    tied[2].weight = tied[0].weight
    hooked[1].register_forward_hook(lambda _, __, output: 2 * output)
    patched[1].forward = torch.sin
    twice[2] = twice[0]
    imposter = type("Tanh", (nn.Tanh,), {})()
    normed = nn.utils.parametrizations.weight_norm(nn.Linear(2, 2))
    assert describe_module(net())["layers"]
    for module in (tied, hooked, patched, twice, imposter, normed):
        assert describe_module(module)["layers"] is None


def quick(module, X=X, c=C):
    return pp.Classifier(pp.Module(module), "map", progress=False, random_state=0).fit(X, c)


class Keeper(nn.Module):
    """It keeps its input in several ways, caches a table, and rebinds a constant."""

    def __init__(self):
        super().__init__()
        self.out, self.mask = nn.Linear(3, 2), torch.rand(3)
        self.last, self.table, self.seen = None, None, {}
        self.register_buffer("held", torch.zeros(1))

    def forward(self, x):
        self.last, self.held, self.seen["x"], self.pair = x, x + 0, x, (x, x)
        if self.training:
            self.batch = x
        if self.table is None:
            self.table = torch.arange(3.0)
        self.mask = self.mask.clone()
        return self.out(x * self.mask + self.table)


def keeper(rows):
    module = Keeper()
    if rows is not None:
        module(torch.tensor(rows).float())
    return module


@pytest.mark.parametrize("rows", [X, None], ids=["run", "fresh"])
def test_what_a_module_keeps_of_its_last_run_is_neither_saved_nor_demanded(rows):
    fitted, secret = quick(module := keeper(rows)), X.astype("float32").tobytes()
    fitted.save("model")
    assert secret not in Path("model").read_bytes() + pickle.dumps(fitted)
    assert (module.last is None) == (rows is None)
    others = [pp.load("model", keeper(given)) for given in (None, X)]
    for other in (*others, pickle.loads(pickle.dumps(fitted))):
        np.testing.assert_array_equal(other.predict_proba(X), fitted.predict_proba(X))
        other.save("again")
        assert secret not in Path("again").read_bytes()


def test_a_table_drawn_on_the_first_run_comes_back():
    module = Keeper()
    module.table = torch.rand(3)
    (fitted := quick(module)).save("model")
    loaded = pp.load("model", Keeper())
    np.testing.assert_array_equal(loaded.predict_proba(X), fitted.predict_proba(X))


def test_a_bfloat16_module_comes_back_as_one():
    net = nn.Sequential(nn.Linear(3, 4).requires_grad_(False), nn.Linear(4, 2)).bfloat16()
    (fitted := quick(net)).save("model")
    for given in (None, net):
        found = pp.load("model", given).to_module().state_dict()
        torch.testing.assert_close(found, fitted.to_module().state_dict(), rtol=0, atol=0)


def saved_probe():
    document, arrays, _ = container.read(Path("model"), FORMAT)
    return arrays[document["probe"]["x"]["value"]]


@pytest.mark.parametrize("rows", [X * 1e-4, X + 300], ids=["small", "offset"])
def test_another_activation_is_refused_whatever_the_units(rows):
    def net(activation):
        return nn.Sequential(nn.Linear(3, 4), activation, nn.Linear(4, 2))

    quick(net(nn.ReLU()), rows).save("model")
    assert not np.isin(saved_probe(), rows).any()
    pp.load("model", net(nn.ReLU())).save("model")
    with pytest.raises(ValueError, match="does not predict"):
        pp.load("model", net(nn.GELU()))


class Padded(nn.Module):
    def __init__(self, pad):
        super().__init__()
        self.embedding = nn.Embedding(5000, 2).requires_grad_(False)
        self.out, self.pad = nn.Linear(2, 2), pad

    def forward(self, x):
        return self.out((self.embedding(x) * (x != self.pad)[..., None]).sum(1))


@pytest.mark.parametrize("pad", [0, 1234, 4999])
def test_another_padding_token_is_refused(pad):
    tokens = np.random.default_rng(0).integers(10, 4000, (24, 5))
    tokens[::2, 3:] = 1234
    # The labels are noise, so a free scale would shrink the weights until no token mattered.
    process = pp.Module(Padded(pad), prior_scale=1.0)
    pp.Classifier(process, "map", progress=False, random_state=0).fit(tokens, C).save("model")
    pp.load("model", Padded(pad))
    with pytest.raises(ValueError, match="does not predict"):
        pp.load("model", Padded(-1))


class Wide(nn.Module):
    """Its frozen layer is large enough to run in float32, and can add up in another order."""

    def __init__(self, is_reversed=False, activation=torch.relu):
        super().__init__()
        self.front, self.out = nn.Linear(2000, 60).requires_grad_(False), nn.Linear(60, 2)
        self.is_reversed, self.activation = is_reversed, activation

    def forward(self, x):
        weight = self.front.weight
        x, weight = (x.flip(1), weight.flip(1)) if self.is_reversed else (x, weight)
        return self.out(self.activation(x @ weight.T))


def test_rounding_in_frozen_layers_is_not_taken_for_another_module():
    rows = np.random.default_rng(0).normal(size=(24, 2000)) + 1e6
    quick(Wide(), rows).save("model")
    pp.load("model", Wide(is_reversed=True))
    with pytest.raises(ValueError, match="does not predict"):
        pp.load("model", Wide(activation=torch.tanh))
