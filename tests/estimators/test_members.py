"""Compiled prediction, against eager torch, and what it must leave to eager torch."""

import numpy as np
import pyro
import pytest
import torch

import ppmodels as pp
from ppmodels.estimators import members
from ppmodels.inference.compiler import mapping
from ppmodels.inference.parallel.threads import single_threaded
from ppmodels.process.contract import in_float64

MEMBERS, ROWS = 11, 151  # neither fills its vectors or its chunks


@pytest.fixture
def calls(monkeypatch):
    """Compile every job, in small chunks, and list the native calls."""
    made, call = [], mapping.NativeMap.__call__
    monkeypatch.setattr(members, "WORTH_COMPILING", 0)
    monkeypatch.setattr(members, "_COMPILED_ROWS_AT_ONCE", 80)
    monkeypatch.setattr(members, "eager_chunks", watched(members.eager_chunks, made, "eager"))
    monkeypatch.setattr(mapping.NativeMap, "__call__", watched(call, made, "native"))
    return made


def watched(function, log, name):
    return lambda *arguments: log.append(name) or function(*arguments)


def prior_draws(process, sizes, seed):
    with in_float64(seed):
        traces = [pyro.poutine.trace(process.prior).get_trace(sizes) for _ in range(MEMBERS)]
    return {
        name: torch.stack([trace.nodes[name]["value"] for trace in traces])[None]
        for name in traces[0].stochastic_nodes
    }


def one_by_one(function, thetas, *data):
    with in_float64():
        each = [{name: value[k] for name, value in thetas.items()} for k in range(MEMBERS)]
        return torch.stack([function(theta, *data) for theta in each])


@pytest.mark.parametrize(
    ("process", "sizes"),
    [
        (pp.Network((5, 4)), pp.Sizes(3, 2)),
        (pp.Network(5), pp.Sizes(3, targets=2)),
        (pp.RBF(4), pp.Sizes(3, 3)),
        (pp.Mixture(3, covariance="full"), pp.Sizes(3)),
        (pp.HMM(2), pp.Sizes(2, 3, steps=5)),
        (pp.HMM(2, position_dependent=True), pp.Sizes(1, 2, steps=5, symbols=3)),
    ],
)
@pytest.mark.long
def test_every_member_gives_its_own_head(process, sizes, calls, seed):
    samples, rng = prior_draws(process, sizes, seed), np.random.default_rng(seed)
    if sizes.steps:
        drawn = process.simulate(ROWS, sizes, seed=seed).X
        ragged = [sequence[: rng.integers(1, 6)] for sequence in drawn]
        x = process.prepare(ragged, range(3) if sizes.symbols else None)
    else:
        x = torch.tensor(rng.normal(size=(ROWS, sizes.inputs)))

    def head(theta, x):
        q = process.head(x, theta)
        return q.logits if sizes.classes else torch.stack([q.mean, q.stddev], -1)

    expected = one_by_one(head, members.member_thetas(process, sizes, samples), x)
    found = members.member_outputs(process, sizes, samples, x)
    assert calls == ["native"] * 2
    torch.testing.assert_close(found, expected, rtol=1e-10, atol=1e-10)


def test_order_batching_and_threads_change_nothing(calls, seed):
    process, sizes = pp.Network(5), pp.Sizes(3, 3)
    samples, rng = prior_draws(process, sizes, seed), np.random.default_rng(seed)
    x, c = torch.tensor(rng.normal(size=(ROWS, 3))), torch.tensor(rng.integers(3, size=ROWS))

    def log_density(rows):
        chunks = members.member_log_density_chunks(process, sizes, samples, x[rows], c[rows])
        return torch.cat(list(chunks), dim=1)

    whole, order = log_density(slice(None)), rng.permutation(ROWS)
    with single_threaded(most=1):
        assert torch.equal(log_density(order), whole[:, order])
    for rows in ([7], order[:30]):
        torch.testing.assert_close(log_density(rows), whole[:, rows], rtol=0, atol=1e-12)
    assert set(calls) == {"native"}


@pytest.mark.parametrize(
    "function",
    [
        lambda theta, x: x * theta["w"] if theta["w"] > 0 else x,
        lambda theta, x: theta["w"] * torch.tensor(np.sin(x.numpy())),
        lambda theta, x: torch.special.airy_ai(x * theta["w"]),
    ],
)
def test_what_cannot_be_compiled_runs_eagerly(function, calls):
    thetas = {"w": torch.linspace(-1, 1, MEMBERS, dtype=torch.float64)}
    x = torch.linspace(0, 1, ROWS, dtype=torch.float64)
    found = torch.cat(list(members.member_chunks(function, thetas, x)), dim=1)
    assert calls == ["eager"]
    torch.testing.assert_close(found, one_by_one(function, thetas, x))


def test_a_chunk_that_disagrees_with_eager_torch_is_not_used(calls, monkeypatch):
    call = mapping.NativeMap.__call__
    monkeypatch.setattr(
        mapping.NativeMap, "__call__", lambda self, x: call(self, x) + 1e-8 * (x == 1)
    )
    thetas = {"w": torch.linspace(-1, 1, MEMBERS, dtype=torch.float64)}
    x = torch.linspace(0, 1, ROWS, dtype=torch.float64)
    found = torch.cat(list(members.member_chunks(lambda t, x: t["w"] * x, thetas, x)), dim=1)
    assert calls == ["native", "native", "eager"]
    assert torch.equal(found, thetas["w"][:, None] * x)


def test_an_index_out_of_range_is_an_error_in_any_chunk(calls):
    thetas, x = {"table": torch.ones(MEMBERS, 3, dtype=torch.float64)}, torch.arange(ROWS) % 3
    x[-1] = 10**9
    with pytest.raises(RuntimeError, match="out of bounds"):
        list(members.member_chunks(lambda theta, x: theta["table"].gather(0, x), thetas, x))
    assert calls == ["native"]
