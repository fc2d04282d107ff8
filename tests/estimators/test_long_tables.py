"""A long table is read in blocks, with the results and the warnings of a short one."""

import tracemalloc
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import ppmodels as pp
from ppmodels.estimators import long_tables, methods
from ppmodels.estimators.copies import with_copies_discounted
from ppmodels.inference.compiler.trace import rows_at
from ppmodels.inference.density.backends import build_density

pytestmark = pytest.mark.filterwarnings("ignore::ppmodels.inference.errors.ConvergenceWarning")
SHORT = {"num_chains": 2, "num_warmup": 20, "num_samples": 4, "progress": False, "random_state": 0}


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(long_tables, "MOST_ROWS", 100)
    monkeypatch.setattr(long_tables, "_MOST_BYTES_HELD", 0)


def training_of(estimator, *data):
    """What the method would be given."""
    given = []

    def stop(_, training):
        given.append(training)
        raise InterruptedError

    with pytest.MonkeyPatch.context() as patch, pytest.raises(InterruptedError):
        patch.setattr(methods.BayesCommittee, "fit", stop)
        estimator.fit(*data)
    return given[0]


def table(rows):
    rng = np.random.default_rng(0)
    return pd.DataFrame({"u": rng.normal(size=rows), "town": rng.choice(["Oslo", "Bern"], rows)})


@pytest.fixture(scope="module")
def regressor():
    X = table(60)
    return pp.Regressor(pp.Linear(), **SHORT).fit(X, X["u"] + np.sin(range(60)))


def with_warnings(call):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        return call(), sorted({str(each.message) for each in caught})


@pytest.mark.long
def test_blocks_predict_and_warn_as_the_whole_does(regressor, request):
    X = table(450)
    X.loc[:99, "u"] += 30  # most of one block, but not most of the table
    X.loc[[3, 140, 449], "u"], X.loc[[150, 300], "u"] = np.nan, 1e9
    X.loc[[5, 200, 201], "town"] = ["Rome", "Rome", "Riga"]

    def everything():
        mean, std = regressor.predict(X, return_std=True)
        others = regressor.votes(X).T, regressor.predict_quantiles(X, [0.1, 0.9])
        return np.column_stack([mean, std, *others, regressor.log_predictive(X, np.arange(450))])

    expected, told = with_warnings(everything)
    request.getfixturevalue("small_blocks")
    found, notes = with_warnings(everything)
    np.testing.assert_allclose(found, expected, 1e-7)
    assert notes == told and len(told) == 3


def test_each_block_draws_its_own_noise_from_the_same_members(regressor, small_blocks):
    draws = regressor.sample_y(table(1).iloc[[0] * 2000], 8, random_state=0)
    assert len(np.unique(draws)) == draws.size
    means = regressor.votes(table(1))[:, 0]
    assert (
        np.abs(np.sort(draws.mean(0)) - np.sort(means)).max() < 4.5 * draws.std(0).max() / 2000**0.5
    )


def test_a_sample_misses_no_rare_value_or_class(small_blocks):
    X, y = table(3000).assign(flag=0.0), np.arange(3000) % 2
    X.loc[1234, "flag"], X.loc[777, "town"], X.loc[2222, "u"], y[1500] = 1, "Rome", 1e12, 2
    with pytest.warns(UserWarning, match="'u' is far outside its ordinary range in 1 of"):
        training = training_of(pp.Classifier(pp.Linear()), X, y)
    x = training.x  # u, Bern, Oslo, Rome, flag
    assert x.dtype == torch.float32 and x.shape == (3000, 5)
    assert x[1234, 4] - x[0, 4] == pytest.approx(2) == x[777, 3] - x[0, 3]
    assert np.corrcoef(x[:2000, 0], X["u"][:2000])[0, 1] > 0.99999 and 0.7 < x[:, 0].std() < 1.3
    assert training._stand_ins[1].unique().tolist() == [0, 1, 2]


@pytest.mark.parametrize(("cases", "counted"), [(12, 12), (6000, 6000)])
def test_copied_rows_are_counted_from_a_sample(small_blocks, monkeypatch, cases, counted):
    monkeypatch.setattr(long_tables, "MOST_ROWS", 1000)
    X = np.resize(np.random.default_rng(0).normal(size=(cases, 2)), (6000, 2))
    training = training_of(pp.Regressor(), X, X.sum(1))
    weights = with_warnings(lambda: with_copies_discounted(training).weights)[0]
    assert (6000 if weights is None else float(weights.sum())) == pytest.approx(counted)


def test_a_module_reads_a_memory_map_in_place_and_never_writes_to_it(small_blocks, tmp_path):
    np.save(tmp_path / "X.npy", np.random.default_rng(0).normal(size=(300, 2, 2)).astype("f4"))
    X = np.load(tmp_path / "X.npy", mmap_mode="r")  # a write would end the process
    net = nn.Sequential(nn.ReLU(inplace=True), nn.Flatten(), nn.Linear(4, 1))
    data = X, X[:, 0, 0] > 0, np.full(300, 0.5)
    assert training_of(pp.Classifier(pp.Module(net)), *data).x.data_ptr() == X.ctypes.data


@pytest.mark.long
def test_numpy_holds_no_copy_of_a_long_table(small_blocks, monkeypatch):
    monkeypatch.setattr(long_tables, "MOST_ROWS", 2000)
    X = np.random.default_rng(0).normal(size=(20_000, 50))
    tracemalloc.start()
    try:
        training_of(pp.Regressor(pp.Linear()), X, X[:, 0] + X[:, 1])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < X.nbytes / 2


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16, torch.int64, torch.bool])
def test_native_code_reads_a_table_of_whole_numbers_where_it_lies(dtype):
    table = torch.tensor([[1, 0], [200, -3], [0, 7]]).to(dtype)

    def function(z):
        return (rows_at(table, z[-1:].detach().long()).double() * z[:2]).sum()

    z = torch.ones(1, 3, dtype=torch.float64)
    density = build_density(function, z, "native")
    assert density(z)[1][0, :2].equal(table[1].double())
    table[1] = table[2]  # a copy would not show this
    assert density(z)[1][0, :2].equal(table[2].double())


def test_a_bad_token_in_a_late_block_is_named_by_its_own_row(small_blocks):
    X = np.random.default_rng(0).integers(5, size=(350, 2))
    net = nn.Sequential(nn.Embedding(5, 1), nn.Flatten())
    fitted = pp.Classifier(pp.Module(net), **SHORT).fit(X[:20], X[:20, 0] > 2)
    X[301, 1] = 5
    with pytest.raises(ValueError, match="from 0 to 4, but row 301 of X has the value 5"):
        fitted.predict(X)
