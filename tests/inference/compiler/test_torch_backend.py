"""The torch back end, which is also the way onto a GPU."""

from collections import Counter

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from compiled import eager, normal, weighted
from test_models import enumerated_mixture, indexed, mixtures, multivariate_normals, ordered, plates
from test_operations import CASES
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import ppmodels as pp
from ppmodels.inference.density import torch_backend
from ppmodels.inference.density.backends import build_density
from ppmodels.inference.density.torch_backend import EagerDensity, TorchDensity
from ppmodels.inference.errors import NotTraceable
from ppmodels.inference.model.joint import LogJoint
from ppmodels.inference.samplers.driver import Chains
from ppmodels.inference.samplers.mclmc import Mclmc
from ppmodels.inference.samplers.nuts import Nuts

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
READS_VALUES = {"reads by data", "reads by latents", "writes"}
CHANGES_SHAPE = {"least squares", "selections"}
MODELS = [plates, indexed, ordered, multivariate_normals, enumerated_mixture]


@pytest.mark.long
@pytest.mark.parametrize("name", sorted(set(CASES) - READS_VALUES - CHANGES_SHAPE))
@pytest.mark.filterwarnings("ignore::ppmodels.FallbackWarning")
def test_a_replay_is_right_at_other_points(name):
    function, size = weighted(*CASES[name])
    density = TorchDensity(function, normal(size))
    for seed in range(1, 5):
        points = normal(2, size, seed=seed)
        torch.testing.assert_close(density(points), eager(function, points))


@pytest.mark.parametrize("name", sorted(CHANGES_SHAPE))
def test_a_result_whose_shape_depends_on_the_values_is_not_replayed(name):
    function, size = weighted(*CASES[name])
    with pytest.raises(NotTraceable):
        TorchDensity(function, normal(size))


@pytest.mark.long
@pytest.mark.parametrize("sampler", [Mclmc(), Nuts()])
def test_every_back_end_takes_the_same_steps(sampler):
    def function(z):
        return -z.square().cumsum(0).sum() - z[0].exp()

    z = normal(3, 4)
    densities = [build_density(function, z, "native"), build_density(function, z, "torch")]
    draws = [
        Chains(density, sampler, z).run(3, thin=2, fields=("position",))["position"]
        for density in (*densities, EagerDensity(function, z[0]))
    ]
    assert (draws[0][:, 0] != draws[0][:, -1]).all()
    torch.testing.assert_close(draws[1], draws[0])
    torch.testing.assert_close(draws[2], draws[0])


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.append((func, [x for x in tree_leaves(args) if isinstance(x, torch.Tensor)]))
        return func(*args, **(kwargs or {}))


class Calls(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.counts[getattr(func, "__name__", "")] += 1
        return func(*args, **(kwargs or {}))


@pytest.mark.long
@pytest.mark.parametrize("sampler", [Mclmc(), Nuts()])
def test_only_a_batch_of_steps_asks_the_host(sampler):
    def masked():
        multivariate_normals()
        z = pyro.sample("z", dist.Normal(0.0, 1.0).expand([3]).to_event(1))
        pyro.factor("chosen", -z[torch.tensor([True, False, True])].square().sum())

    joint = LogJoint(masked, ())
    z = 0.1 * normal(2, joint.size)
    chains = Chains(TorchDensity(joint, z[0]), sampler, z)
    chains.run(1)
    with Calls() as calls, Operations() as operations:
        chains.run(4, fields=("position",))
    for func, tensors in operations.seen:
        assert torch.Tag.data_dependent_output not in func.tags
        assert not any(name in str(func) for name in ("nonzero", "masked_select", "check_errors"))
        assert "index" not in str(func) or all(x.dtype != torch.bool for x in tensors[1:-1])
    steps = calls.counts["index_put_"] + calls.counts["__setitem__"]
    reads = sum(calls.counts[name] for name in ("tolist", "item", "numpy", "cpu", "__bool__"))
    assert 0 < reads < steps


@pytest.mark.long
@pytest.mark.parametrize("model", [indexed, ordered, mixtures, enumerated_mixture])
def test_a_step_takes_nothing_from_the_host(model, monkeypatch):
    """The meta device stands in for a GPU: it has no values to read, and is not the CPU."""
    monkeypatch.setattr(torch_backend, "_agree", lambda *_: True)
    joint = LogJoint(model, ())
    z = torch.zeros(2, joint.size, dtype=torch.float64, device="meta")
    chains = Chains(TorchDensity(joint, z[0]), Nuts(), z)
    noise = [z.new_zeros(2, n) for n in Nuts().noise(joint.size)]
    step = chains._runner._recorded(chains.state, noise)
    for _ in range(3):  # the first ones record the density
        with Operations() as operations:
            step(z[:, 0] > 0, *noise, *(x.contiguous() for x in tree_leaves(chains.state)))
    assert len(operations.seen) > 100
    assert not {func for func, tensors in operations.seen if not all(x.is_meta for x in tensors)}


def wide(rows, width):
    x = normal(rows, width)

    def model():
        w = pyro.sample("w", dist.Normal(0.0, 1.0).expand([width, width]).to_event(2))
        pyro.factor("fit", (x @ w).tanh().sum())

    return model


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("rows", "width", "backend"), [(500, 128, "native"), (30, 384, "native"), (500, 384, "torch")]
)
@pytest.mark.long
def test_auto_takes_torch_for_large_products_only(rows, width, backend):
    assert pp.log_density(wide(rows, width)).backend == backend


@needs_gpu
@pytest.mark.parametrize("model", MODELS)
def test_a_density_on_a_gpu(model):
    density = pp.log_density(model)
    z = 0.5 * normal(64, density.size)
    expected = density(z)
    for _ in range(4):
        found = density(z.cuda())
    assert density.backend == "torch" and found[1].is_cuda
    torch.testing.assert_close(found, expected, check_device=False)


@needs_gpu
@pytest.mark.parametrize("method", ["nuts", "mclmc"])
def test_sampling_on_a_gpu(method):
    def model():
        pyro.sample("x", dist.Normal(torch.tensor([1.0, -2.0, 0.0]), 0.5).to_event(1))

    posterior = pp.sample(
        model, method=method, device="cuda", num_chains=64, num_warmup=200, num_samples=100
    )
    draws = torch.as_tensor(posterior.samples["x"]).cpu().flatten(0, 1)
    assert posterior.backend == "torch"
    np.testing.assert_allclose(draws.mean(0), [1, -2, 0], atol=0.08)
    np.testing.assert_allclose(draws.std(0), 0.5, atol=0.08)


@needs_gpu
@pytest.mark.parametrize("method", ["map", "committee"])
def test_estimators_on_a_gpu(method):
    x = normal(200, 2).numpy()
    options = {"method": method, "device": "cuda", "random_state": 0}
    classifier = pp.Classifier(pp.Network(hidden=(4,)), **options).fit(x, x[:, 0] > 0)
    regressor = pp.Regressor(pp.Network(hidden=(4,)), **options).fit(x, x[:, 0] + x[:, 1] ** 2 / 9)
    assert classifier.score(x, x[:, 0] > 0) > 0.95
    assert regressor.score(x, x[:, 0]) > 0.9


def test_chains_run_in_turn_where_vmap_mixes_them(monkeypatch):
    vmap, z = torch.vmap, normal(3, 2)
    monkeypatch.setattr(torch, "vmap", lambda f: lambda z: vmap(f)(z.flip(0)))
    with pytest.warns(pp.FallbackWarning, match="in turn"):
        density = build_density(lambda z: z.sin().sum(), z, "torch")
    torch.testing.assert_close(density(z), (z.sin().sum(1), z.cos()))
