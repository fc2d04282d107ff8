"""Comparisons, indices and integers come out as in torch, at points chosen to be on the edge."""

import math

import pytest
import torch
import torch.nn.functional as F
from compiled import native, normal
from torch import where

import ppmodels as pp
from ppmodels.inference.density.backends import build_density

pytestmark = pytest.mark.filterwarnings("ignore::ppmodels.FallbackWarning")

TABLE, GRID = 1 + normal(10, seed=1).abs(), normal(4, 10, seed=2)
STAMPS = 1_700_000_000_000_000_001 + torch.arange(10)


def whole(x):
    return (x.abs() * 20).floor() + 1


def ties(z):
    x, k, first = z.exp(), whole(z), torch.eye(8, dtype=z.dtype)[z.argmax()]
    product = z * z[0]
    in_scan = pp.scan(
        lambda carry, y: (y / y[0], carry[0] >= 1), x / x[0], x.view(4, 2).repeat(1, 4)
    )
    from_scan = pp.scan(lambda carry, y: (carry, y / y.amax()), (), x.view(2, 4))[1]
    return [
        *(x / x.amax() >= 1, (x / x.amax()).log() == 0, (x / x.amax() - 1).relu().sign()),
        *((k * k[0] / k[0]).floor(), (k * 49 / 49).long(), (k * 3 / 3) % 1 == 0, k * 7 / 7 // 1),
        *((-k * 49 / 49).ceil(), (k * 49 / 98).round(), (k[0] + 0 * k[:7]).mean() == k[0]),
        *(product - product.amax() == 0, z[1] * z[2] - (z[1] * z)[2] != 0, x / x.amax() - 1 < 0),
        *((x / x.amax()).amax().floor(), ((x / x.amax()).expand(2, 8) * first).sum(1) >= 1),
        *((2 ** k.clamp(max=60)).log2().floor(), (10 ** k.clamp(max=9)).log10().floor()),
        *((5 * k).hypot(12 * k).floor(), (k / 49).pow(4) >= 1, (k - k).exp() == 1),
        *((z.abs() + 30).tanh() == 1, (k / k + 1).lgamma() == 0, (z.abs() + 50).sigmoid() == 1),
        *(torch.stack([k[0] / k[0], *(k / k[0])[:1] * 0, *(k / k[0])[:1]]).flip(0).argmax(),),
        *(in_scan[1], from_scan >= 1, (k * 0.1).float() == (k * 0.1)[0], (k / 10).float() > 0.3),
    ]


def integers(z):
    k = (z * 60).long()
    byte, small, short = k.abs().to(torch.uint8), k.to(torch.int8), k.short()
    return [
        *(byte + 100, byte - 100, byte * byte, -byte, small * 3, small.abs(), short * 1000),
        *((k * 2**24).int() + 2**30, byte.sum(), byte.sum(dtype=torch.uint8), byte.cumsum(0)),
        *(
            byte + small,
            byte + k[0],
            byte // 7,
            small % 7,
            byte > small,
            byte == k[0],
            (byte / 7).floor(),
        ),
        *(k.clone().fill_(2.7), k.masked_fill(z > 0, z[0] * 9), k.clone().fill_(z[1] * 9)),
        *(k // 7, k % -7, k.fmod(7), k.div(-7, rounding_mode="trunc"), k // (2 * k[0] + 1), k**2),
        *((z.abs() * 30).to(torch.uint8), z.bool(), (z > 0) + (z > 1), (z > 0) * 200, k * 0.5 > 3),
        *(k + 2**40 + 1 > 2**40 + 1, (k + 2**24).float(), k + 2**24 == float(2**24), byte.max()),
        *(torch.zeros(8, dtype=torch.uint8).copy_(k), byte.clone().add_(200), (z > 0).byte() - 1),
        *(
            k.view(2, 4) @ (k % 9).view(4, 2),
            (z > 0).prod(),
            where(z > 0, byte, small),
            byte.flip(0),
        ),
    ]


@pytest.mark.long
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize("results", [ties, integers])
def test_discrete_results_are_torchs(results, dtype, seed):
    """The gradient of Σ w · result in w is the result."""
    sizes = [x.numel() for x in results(normal(8, dtype=dtype))]

    def weighted(u):
        pairs = zip(u[8:].split(sizes), results(u[:8]), strict=True)
        return sum((w * x.reshape(-1).to(dtype)).sum() for w, x in pairs)

    points = normal(40, 8 + sum(sizes), seed=seed, dtype=dtype)
    found = native(weighted, points[0])(points)[1][:, 8:].split(sizes, 1)
    expected = zip(*(results(u[:8]) for u in points), strict=True)
    pairs = enumerate(zip(found, expected, strict=True))
    assert [k for k, (a, b) in pairs if not a.equal(torch.stack(b).view(a.shape).to(dtype))] == []


@pytest.mark.parametrize(
    "function",
    [
        lambda k: (k * 6364136223846793005 + 1) % 7,
        lambda k: (k + STAMPS[0]) - STAMPS[2],
        lambda k: STAMPS[k % 10] % 10,
        lambda k: (STAMPS[0] + k > STAMPS[3]).long(),
        lambda k: (k + 3) ** 40 % 10,
        lambda k: (k + 3).expand(50).prod() % 10,
        lambda k: 2 ** (k % 3 - 1),
        lambda k: (k * 10**5).int() * (k * 10**5 + 1).int() % 10,
    ],
)
def test_large_integers_are_exact(function, seed):
    def value(z):
        return function((z[0] * 9).long()) - z[0].square()

    z = normal(20, 1, seed=seed)
    found = build_density(value, 0.01 * normal(3, 1), "auto")(z)[0]
    torch.testing.assert_close(found, torch.stack([value(x) for x in z]))


def written(x, k):
    x = x.clone()
    x[k] = 5.0
    return x * TABLE


INDEXED = {
    "index": lambda x, k: TABLE[k],
    "one number": lambda x, k: TABLE[k[0]],
    "hidden by a comparison": lambda x, k: where(x[k] > 99, 1.0, 0.0),
    "second axis": lambda x, k: (GRID * x)[k.clamp(0, 1), k],
    "gather": lambda x, k: x.gather(0, k),
    "index_select": lambda x, k: x.index_select(0, k),
    "take": lambda x, k: x.take(k),
    "embedding": lambda x, k: F.embedding(k, x[:, None]),
    "one_hot": lambda x, k: F.one_hot(k, 10) * x,
    "scatter": lambda x, k: x.scatter(0, k, 5.0) * TABLE,
    "scatter_add": lambda x, k: x.scatter_add(0, k, x[:1]) * TABLE,
    "index_put": written,
    "index_add": lambda x, k: x.index_add(0, k, x[:1]) * TABLE,
    "index_fill": lambda x, k: x.index_fill(0, k, 5.0) * TABLE,
    "index_copy": lambda x, k: x.index_copy(0, k, x[:1]) * TABLE,
    "in a scan": lambda x, k: pp.scan(lambda j, y: (j - 1, x[j] * y), k, TABLE[:3])[1],
    "by a slice": lambda x, k: pp.scan(lambda _, j: ((), x[j + k]), (), torch.arange(2))[1],
    "divisor": lambda x, k: x * (20 // (k - 10)),
}


@pytest.mark.parametrize(
    ("name", "backend"),
    [(name, "native") for name in INDEXED]
    + [(name, "torch") for name in INDEXED if name not in ("one number", "one_hot")],
)
def test_an_index_out_of_range_gives_no_finite_value(name, backend):
    def value(z):
        return INDEXED[name](TABLE * z[1], z[:1].floor().long()).sum() + z.sum()

    density = build_density(value, 4.5 + 0.3 * normal(3, 2), backend)
    for index in (-11, -10, -1, 0, 9, 10):
        z = torch.tensor([[4.5, 1.0], [index + 0.5, 2.0], [4.5, 3.0]], dtype=torch.float64)
        try:
            expected = value(z[1])
        except (IndexError, RuntimeError):
            expected = -math.inf
        try:
            found = density(z)[0][1]
        except (IndexError, RuntimeError):
            assert backend == "torch"
            found = -math.inf
        assert found == pytest.approx(expected), index
