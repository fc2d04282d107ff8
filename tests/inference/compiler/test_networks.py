"""Whole networks of torch's layers inside a Pyro model: cost, kinks, prediction and back ends."""

from functools import partial

import pyro
import pyro.distributions as dist
import pytest
import torch
import torch.nn.functional as F
from compiled import eager, native, normal, weighted
from layers import LAYER_CASES, as_in_a_model
from torch import nn
from torch.func import functional_call

import ppmodels as pp
from ppmodels.inference.compiler.ir.switches import switches
from ppmodels.inference.compiler.mapping import NativeMap
from ppmodels.inference.compiler.runtime import program
from ppmodels.inference.compiler.trace import trace_paths
from ppmodels.inference.density.choice import suits_torch
from ppmodels.inference.density.verification import Reference
from ppmodels.inference.model.joint import LogJoint


def convolutional(channels=3, width=3):
    return nn.Sequential(
        *(nn.Conv2d(1, channels, width, padding=1), nn.BatchNorm2d(channels), nn.ReLU(True)),
        *(nn.MaxPool2d(2), nn.Conv2d(channels, channels, 3, padding=1), nn.LeakyReLU()),
        *(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(4 * channels, 3)),
    )


class Recurrent(nn.Module):
    def __init__(self, width=3):
        super().__init__()
        self.loop, self.out = nn.LSTM(2, width, batch_first=True), nn.Linear(width, 3)

    def forward(self, x):
        return self.out(self.loop(x)[0][:, -1])


class Reader(nn.Module):
    """Without gradients, torch runs this encoder by its fused path, on nested tensors."""

    def __init__(self):
        super().__init__()
        self.words, self.out = nn.Embedding(9, 4, padding_idx=0), nn.Linear(4, 3)
        self.encoder = nn.TransformerEncoder(
            nn.TransformerEncoderLayer(4, 2, 5, batch_first=True), 1
        )

    def forward(self, tokens):
        return self.out(self.encoder(self.words(tokens), src_key_padding_mask=tokens == 0)[:, 0])


def tokens(rows):
    ends = 2 + torch.arange(rows)[:, None] % 4
    return (1 + (normal(rows, 5).abs() * 100).long() % 8) * (torch.arange(5) < ends)


NETWORKS = {
    "convolutional": (convolutional, lambda rows: normal(rows, 1, 6, 6)),
    "recurrent": (Recurrent, lambda rows: normal(rows, 5, 2)),
    "reader": (Reader, tokens),
}


def weights_of(network, z):
    parts = z.split([p.numel() for p in network.parameters()])
    return {k: x.view(p.shape) for (k, p), x in zip(network.named_parameters(), parts, strict=True)}


def graph_of(network, x):
    """The sum of a network's squared outputs, and a point."""
    network = network.double().eval()
    z = 0.3 * normal(sum(p.numel() for p in network.parameters()))
    return lambda z: functional_call(network, weights_of(network, z), x).square().sum(), z


def model(network, x, c):
    weights = {
        name: pyro.sample(name, dist.Normal(0.0, 1.0).expand(p.shape).to_event())
        for name, p in network.named_parameters()
    }
    with pyro.plate("rows", len(x)):
        pyro.sample("c", dist.Categorical(logits=functional_call(network, weights, x)), obs=c)


@pytest.mark.filterwarnings("error", "ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize("name", NETWORKS)
def test_a_network_in_a_model_has_torchs_values(name, backend, capfd):
    build, rows = NETWORKS[name]
    network, x, c = build().double().eval(), rows(70), torch.arange(70) % 3
    density = pp.log_density(lambda: model(network, x, c), backend=backend)
    z = normal(2, density.size)
    with torch.no_grad():
        logits = [functional_call(network, weights_of(network, each), x) for each in z]
    fits = torch.stack([-F.cross_entropy(each, c, reduction="sum") for each in logits])
    torch.testing.assert_close(density(z)[0], fits + dist.Normal(0.0, 1.0).log_prob(z).sum(1))
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_a_latent_padding_row_gets_the_derivative_of_the_value(backend):
    def with_padding():
        table = pyro.sample("table", dist.Normal(0.0, 1.0).expand([3, 1]).to_event())
        pyro.factor("sum", F.embedding(torch.tensor([0, 0, 2]), table, padding_idx=0).sum())

    z = normal(1, 3)
    gradient = pp.log_density(with_padding, backend=backend)(z)[1]
    torch.testing.assert_close(gradient + z, torch.tensor([[2.0, 0.0, 1.0]]).double())


@pytest.mark.parametrize(
    ("look_up", "backend"),
    [
        (F.embedding, "native"),
        (lambda index, table, **options: F.embedding_bag(index[None], table, **options), "native"),
        (partial(F.embedding_bag, offsets=torch.tensor([0, 1])), "torch"),
    ],
)
def test_an_embeddings_options_neither_overwrite_z_nor_bend_the_gradient(look_up, backend):
    index = torch.tensor([0, 1, 2, 2])

    def bounded():
        table = pyro.sample("table", dist.Normal(0.0, 1.0).expand([3, 2]).to_event())
        pyro.factor("sum", look_up(index, table, max_norm=1.0, scale_grad_by_freq=True).sum())

    def by_hand(z):
        table = z.view(3, 2) / z.view(3, 2).norm(dim=1, keepdim=True).clamp(min=1)
        return look_up(index, table).sum() + dist.Normal(0.0, 1.0).log_prob(z).sum()

    z = torch.tensor([[3.0, 4.0, 0.1, 0.2, -1.0, 2.0]], dtype=torch.float64)
    expected = eager(by_hand, z)
    torch.testing.assert_close(pp.log_density(bounded, backend=backend)(z), expected)
    torch.testing.assert_close(eager(LogJoint(bounded, ()), z), expected)
    LogJoint(bounded, ())(z[0])
    assert z[0, 0] == 3


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("name", NETWORKS)
def test_many_members_predict_natively_on_rows_that_were_not_traced(name):
    build, rows = NETWORKS[name]
    network, (example, x) = build().double().eval(), rows(130).split(65)

    def predict(member, x):
        return functional_call(network, weights_of(network, member["z"]), x)

    members = normal(5, sum(p.numel() for p in network.parameters()))
    with torch.no_grad():
        expected = torch.stack([predict({"z": z}, x) for z in members])
    torch.testing.assert_close(NativeMap(predict, {"z": members}, [example])(x), expected)


@pytest.fixture
def code_of(monkeypatch):
    """The lines of LLVM's input, and the bytes of workspace. Nothing is compiled."""

    def link(self, *args, **kwargs):
        self.cost = self.module.text().count("\n"), self.storage.workspace

    monkeypatch.setattr(program.Program, "link", link)
    return lambda network, x: native(*graph_of(network, x)).program.cost


@pytest.mark.parametrize("name", NETWORKS)
def test_neither_code_nor_workspace_grows_with_the_rows(name, code_of):
    build, rows = NETWORKS[name]
    assert code_of(build(), rows(100)) == code_of(build(), rows(20_000))


@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (lambda: convolutional(4), (1, 30, 30)),
        (lambda: convolutional(64), (1, 10, 10)),
        (lambda: Recurrent(16), (100, 2)),
        (lambda: nn.TransformerEncoderLayer(16, 2, 16, batch_first=True), (40, 16)),
    ],
)
def test_a_small_batch_of_wide_rows_goes_in_blocks_too(build, shape, code_of):
    few, many = (code_of(build(), normal(rows, *shape))[1] for rows in (33, 200))
    assert few < 1.1 * many


def test_code_does_not_grow_with_images_filters_or_sequences(code_of):
    small = code_of(convolutional(width=3), normal(100, 1, 20, 20))[0]
    assert code_of(convolutional(width=9), normal(100, 1, 50, 50))[0] < 1.1 * small
    short = code_of(Recurrent(), normal(100, 100, 2))[0]
    assert code_of(Recurrent(), normal(100, 1000, 2))[0] < 1.1 * short


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", [name for name in LAYER_CASES if name != "reshapes"])
def test_kinks_need_no_search_for_a_jump(name):
    function, shapes = LAYER_CASES[name]()
    total, size = weighted(function, shapes)
    has_positions = name.startswith("pooling")  # where a maximum lies does jump
    assert bool(switches(trace_paths(as_in_a_model(total), normal(size))[0])) == has_positions


def test_a_relu_within_rounding_of_its_kink_does_not_fail_a_build():
    def function(z):
        return (z[0] + z[1] + z[2]).relu().double() * 100 + z.square().sum()

    class Build:
        backend = "native"

        def __init__(self, gradient):
            self.gradient = gradient

        def __call__(self, points):
            return function(points[0])[None], self.gradient[None]

    z = torch.tensor([1.0, -1.0, 1e-8, 5.0])  # in another order, the sum rounds to 0
    reference = Reference(function, z[None])
    assert reference.disagreement(Build(2 * z)) is None
    away = torch.tensor([1.0, -1.0, 1e-2, 5.0])
    assert "gradient" in Reference(function, away[None]).disagreement(Build(2 * away))


@pytest.mark.parametrize(
    ("build", "shape", "is_for_torch"),
    [
        (lambda: convolutional(128), (40, 1, 8, 8), False),
        (lambda: convolutional(256), (32, 1, 8, 8), True),
        (lambda: Recurrent(64), (64, 16, 2), False),
        (lambda: Recurrent(256), (32, 8, 2), True),
        (lambda: Recurrent(256), (2, 300, 2), False),
    ],
)
def test_torch_is_chosen_for_wide_layers(build, shape, is_for_torch):
    assert suits_torch(trace_paths(*graph_of(build(), normal(*shape)))[0]) == is_for_torch
