"""Each lowered operation against torch: every element of its result, and its gradient."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from compiled import assert_like_torch, native, normal, weighted
from layers import LAYER_CASES, as_in_a_model
from pyro.ops.tensor_utils import convolve, dct, idct
from scipy import special as scipy
from torch import fft, linalg, special

from ppmodels.inference.compiler.operations import OPERATIONS
from ppmodels.inference.compiler.trace import tracing
from ppmodels.inference.compiler.trace.lowering import Lowering
from ppmodels.inference.errors import NotLowerable

INDEX = torch.tensor([2, 0, 2, 1, 0])
GRID = torch.tensor([[2, 0, 1, 1], [0, 0, 2, 1]])
ORDER = torch.tensor([[2, 0, 1, 1], [0, 1, 2, 0]])
MASK = torch.tensor([True, False, True])
ROWS = torch.randint(3, (130,), generator=torch.Generator().manual_seed(0))


def positive(x):
    return x.abs() + 0.1


def unit(x):
    return x.tanh() * 0.9


def definite(a):
    return a @ a.mT + torch.eye(a.shape[-2])


def lower(a):
    return a.tril() + 4 * torch.eye(a.shape[-1])


def written(x, where, value):
    x = x.clone()
    x[where] = value
    return x


def in_place(x, y):
    z = x * 2
    row = z[1]
    z[:, 1:3] += y[:, :2]
    z.T[0].mul_(3)
    z[2].zero_()
    z[0, ::2].fill_(1.5)
    buffer = torch.ones(5, 4, dtype=x.dtype)
    buffer[1:4] = z
    buffer.diagonal().copy_(y[0])
    buffer[0].fill_(x[0, 0])
    return z, row, buffer, buffer.view(-1)[3:11]


def spectrum(a, **options):
    values, vectors = linalg.eigh(a + a.mT, **options)
    return values, (vectors * values.exp()[..., None, :]) @ vectors.mT


def singular(a):
    left, values, right = linalg.svd(a, full_matrices=False)
    return values, (left * values.exp()) @ right


def interpolated(x, knots):
    k = torch.searchsorted(knots, x).clamp(1, len(knots) - 1)
    return knots.sin()[k - 1].lerp(knots.sin()[k], (x - knots[k - 1]) / knots.diff()[k - 1])


def selected(x):
    y, mask = torch.zeros_like(x), x > 0
    y[mask] = x[mask].log() * x[0, 0]
    y[~mask] = x[~mask]
    y[mask] += 1
    return y, x[mask].sqrt().sum(), x[x < 1].mean(), x[x[:, 0] > 0].exp().sum()


KNOTS, MANY_KNOTS = (torch.linspace(-2, 2, n, dtype=torch.float64) for n in (7, 70))
MATRIX, PAIR, SQUARES = [(3, 4)], [(3, 4), (3, 4)], [(2, 3, 3), (2, 3, 3)]
CASES = {
    "arithmetic": (
        lambda x, y: [
            *(x + y, x - y[0], x * y[:, :1], x / y, -x, 2 - x, 2 / x, x / y[0, 0], x.abs()),
            *(x.add(y, alpha=2), x.sub(y, alpha=-3), torch.rsub(x, y, alpha=2), x.reciprocal()),
            *(x.addcmul(x, y, value=2), x.addcdiv(x, y), x.lerp(y, 0.3), x.lerp(y, y), x.square()),
        ],
        PAIR,
    ),
    "powers": (
        lambda x, y: [
            *(x**k for k in (0, 1, 2, 3, -1, -2, 9)),
            *(positive(x) ** k for k in (0.5, -0.5, 1.7, y)),
            *((KNOTS[:4].exp() / x.exp()) ** y, x.exp() ** 1.7, x.roll((1, -5), (0, 1)), x.roll(2)),
            *(2**x, positive(x).sqrt(), positive(x).rsqrt(), x.exp2(), x.hypot(y)),
        ],
        PAIR,
    ),
    "logarithms": (
        lambda x, y: [
            *(f(positive(x)) for f in (torch.log, torch.log1p, torch.log2, torch.log10)),
            *(x.exp(), x.expm1(), x.logaddexp(y), x.xlogy(positive(y)), x.sigmoid().logit()),
            *(torch.special.xlog1py(x, positive(y)), torch.special.entr(positive(x))),
        ],
        PAIR,
    ),
    "angles": (
        lambda x, y: [
            *(x.sin(), x.cos(), x.tan(), unit(x).asin(), unit(x).acos(), x.atan(), x.atan2(y)),
            *(x.sinh(), x.cosh(), x.tanh(), unit(x).atanh(), x.asinh(), (1 + positive(x)).acosh()),
        ],
        PAIR,
    ),
    "special": (
        lambda x: [
            *(x.erf(), x.erfc(), x.lgamma(), torch.special.ndtr(x), (2 + x.abs()).mvlgamma(3)),
            *(torch.special.log_ndtr(20 * x), unit(x).erfinv(), torch.special.ndtri(x.sigmoid())),
            *(positive(x).digamma(), torch.special.erfcx(x), torch.special.erfcx(30 * x.abs())),
        ],
        MATRIX,
    ),
    "activations": (
        lambda x: [
            *(f(3 * x) for f in (F.relu, F.gelu, F.elu, F.selu, F.celu, F.silu, F.leaky_relu)),
            *(f(3 * x) for f in (F.softplus, F.logsigmoid, F.softsign, F.hardtanh, F.mish)),
            *(x.sigmoid(), F.gelu(x, approximate="tanh"), F.softplus(x, 2, 1), F.glu(x)),
            *(F.layer_norm(x, (4,)), F.normalize(x), F.prelu(x, x[0, :1])),
        ],
        MATRIX,
    ),
    "losses": (
        lambda x, y: [
            F.binary_cross_entropy_with_logits(x, y.sigmoid(), reduction="none"),
            F.binary_cross_entropy_with_logits(x, y.sigmoid(), normal(4), pos_weight=normal(4)),
            F.binary_cross_entropy_with_logits(x, y.sigmoid(), reduction="sum"),
            *(F.mse_loss(x, y), F.huber_loss(x, y), F.cross_entropy(x, INDEX[:3])),
        ],
        PAIR,
    ),
    "rounding": (
        lambda x, y: [
            *(f(3 * x) for f in (torch.floor, torch.ceil, torch.trunc, torch.round, torch.frac)),
            *(x.sign(), x.sgn(), x % y, x.fmod(y), x.detach() // y.detach(), (3 * x).long()),
            *(x.div(y, rounding_mode="trunc"), x.div(y, rounding_mode="floor"), x.copysign(y)),
            *(
                (3 * x).long() % 2,
                (3 * x).long() / 2,
                (3 * x).long().sum(),
                x.detach().sum(dtype=int),
            ),
        ],
        PAIR,
    ),
    "logic": (
        lambda x, y: [
            *(x < y, x <= y, x > 0, x >= y, x.round() == 0, x.round() != 0, x.isnan(), x.isinf()),
            *((x > 0) & (y > 0), (x > 0) | (y > 0), (x > 0) ^ (y > 0), ~(x > 0), x.isfinite()),
            *(
                f(x.round(), y > 0)
                for f in (torch.logical_and, torch.logical_or, torch.logical_xor)
            ),
            *(x.round().logical_not(), (x > 0) + (y > 0), (x > 0) * (y > 0), x.round().bool()),
            *((x > 0).any(0), (x > -1).all(1), (x > 2).any(), (x > 0).sum(), (x > 0).cumsum(1)),
        ],
        PAIR,
    ),
    "choices": (
        lambda x, y: [
            *(x.maximum(y), x.minimum(y), torch.max(x, y), torch.min(x, y), x.clamp(-0.5, 0.5)),
            *(x.clamp(min=y), x.clamp_min(0.1), x.clamp_max(y), torch.where(x > 0, x, y)),
            *(x.masked_fill(y > 0, 2.0), x.masked_fill(MASK[:, None], y[0, 0]), x.nan_to_num()),
        ],
        PAIR,
    ),
    "reductions": (
        lambda x: [
            *(x.sum(), x.sum(1), x.sum((0, 2), True), x.mean(), x.mean(-1), x.prod(), x.prod(1)),
            *(x.amax((0, 1)), x.amin(2), x.max(), x.min(), *x.max(1), *x.min(0, True)),
            *(x.argmax(), x.argmin(1), x.var(), x.std(1), x.var((0, 2), correction=0)),
            *(x.logsumexp(1), x.softmax(0), x.log_softmax(-1), x.norm(), x.norm(1, 2)),
            *(x.norm(3, 1), x.norm(torch.inf), *torch.var_mean(x, 1), x[:, :0].sum(1)),
        ],
        [(2, 3, 4)],
    ),
    "running": (
        lambda x: [x.cumsum(0), x.cumprod(1), x.logcumsumexp(1), x[:1].cumsum(0), x.diff()],
        MATRIX,
    ),
    "scalars": (
        lambda x: [x.sum(0), x.softmax(0), x.cumsum(0), *x.max(0), x.prod(), x.flip(0), x.argmax()],
        [()],
    ),
    "movement": (
        lambda x, y: [
            *(torch.cat([x, y, x[:0]]), torch.cat([x, y > 0], -1), torch.stack([x, y], 1)),
            *(x.flip(0, 1), F.pad(x, (1, 2, -1, 1), value=3.0), x.tril(), x.triu(1), x.roll(1, 1)),
            *(x.diag_embed(), x[0].diag(1), x.diag_embed(-1, 0, 2), x.diagonal(1), x.trace()),
            *(x.T.reshape(2, 6), x.repeat(2, 2), x.repeat_interleave(2, 0), x.unfold(1, 2, 1)),
            *(x.view(-1)[2:9], x[1:, ::2].flatten(), torch.block_diag(x, y), x.kron(y)),
        ],
        PAIR,
    ),
    "in place": (in_place, PAIR),
    "reads by data": (
        lambda x: [
            *(x[INDEX], x[:, INDEX], x[INDEX, INDEX], x[GRID, :, GRID], x[:, GRID, GRID - 3]),
            *(x[MASK], x[..., INDEX[0]], x.index_select(1, INDEX), x[0].gather(0, GRID)),
            *(x[0].gather(1, GRID[:, :3]), x[ROWS].sum(0), x[ROWS, ROWS.flip(0), 0].exp()),
            *(x[INDEX[:1]], x[[0, 2]], x.take(INDEX), F.embedding(GRID, x[0]), x[INDEX[:0]]),
            *(x[0, 0].expand(130, 4).gather(1, ROWS[:, None]), x.masked_select(MASK[:, None])),
            *(x[:1][INDEX * 0], x[0, :, :1].expand(3, 4)[INDEX], x[0, 0][INDEX[:1].expand(4)]),
        ],
        [(3, 3, 4)],
    ),
    "reads by latents": (
        lambda x, y: [
            *(x[y.argmax(0)], x[y[:, 0].argmax()], x.gather(1, y.argmax(1, True))),
            *(normal(4)[y.argmax(1)], x[:, y[0].argmin()], F.one_hot(y.argmax(1), 4)),
        ],
        PAIR,
    ),
    "writes": (
        lambda x, y: [
            *(x.scatter(0, ORDER, y[:2]), x.scatter(0, ORDER, 2.0), x.scatter_add(0, GRID, y[:2])),
            *(x.scatter_add(1, GRID[:, :3], y[:2, :3]), x.index_add(1, INDEX[:4], y, alpha=2)),
            *(x.index_put((INDEX, INDEX), y.view(-1)[:5], True), written(x, MASK, y[:2])),
            *(written(x, y > 0, 0.0), written(x, (slice(None), INDEX[:2]), y[:, :2])),
            *(written(x, y[:, 0].argmax(), y[0]), x.scatter(1, y.argmax(1, True), y[:, :1])),
            *(x.index_fill(0, INDEX, 1.0), x.index_copy(0, INDEX[:2], y[:2])),
            *(written(x, (slice(None), y[0] > 0), 0.0), written(x, INDEX, 1.0)),
            x[:, 0].index_add(0, ROWS, y[0][ROWS].exp()),
        ],
        PAIR,
    ),
    "sorting": (
        lambda x: [
            *x.sort(),
            *x.sort(0, True),
            x.argsort(),
            *x.topk(2),
            x.median(),
            *x.median(1),
            *x.round().sort(stable=True),
        ],
        MATRIX,
    ),
    "long sorts": (
        lambda x: [*x.sort(), *x.round().sort(stable=True, descending=True), x.quantile(0.3, 1)],
        [(2, 70)],
    ),
    "searches": (
        lambda x: [
            *(interpolated(x, KNOTS), interpolated(x, MANY_KNOTS), torch.bucketize(x, KNOTS)),
            *(torch.searchsorted(x[0].sort()[0], KNOTS, right=True), torch.searchsorted(x[0], 0.3)),
            *(
                torch.searchsorted(x, normal(3, 5)),
                torch.searchsorted(KNOTS, x.round(), side="right"),
            ),
            *(*x.cummax(1), *x.cummin(0), *x.round().cummax(1), *x.kthvalue(2)),
        ],
        MATRIX,
    ),
    "groups": (
        lambda x: [
            *(
                x[0].scatter_reduce(0, INDEX[:4], x[1], how, include_self=own)
                for how in ("sum", "mean", "amax", "prod")
                for own in (True, False)
            ),
            x.scatter_reduce(1, (x > 0).long(), x.sin(), "amax"),
            x.index_reduce(1, INDEX[:4], x.sin(), "amin"),
        ],
        MATRIX,
    ),
    "selections": (lambda x: [*selected(x), x.masked_scatter(MASK[:, None], x.sin())], MATRIX),
    "Bessel": (
        lambda x: [special.i0e(12 * x), special.i1e(12 * x), special.i0(x), special.i1(x)],
        MATRIX,
    ),
    "gamma": (
        lambda x: [
            special.gammainc(KNOTS[:4].exp(), 3 * positive(x)),
            special.gammaincc(50 * KNOTS[:4].exp(), 50 * positive(x)),
            *(special.polygamma(1, 3 * x), special.zeta(2.5, positive(x))),
        ],
        MATRIX,
    ),
    "eigenvalues": (
        lambda a, b: [*spectrum(a), *spectrum(b, UPLO="U"), linalg.eigvalsh(a[0, :1, :1])],
        [(2, 3, 3), (4, 4)],
    ),
    "QR and SVD": (lambda a: [*linalg.qr(a), *linalg.qr(a.T), *singular(a)], MATRIX),
    "least squares": (lambda a: linalg.lstsq(a.T, a[0].sin()).solution, MATRIX),
    "matrix exponential": (
        lambda a: (
            a * torch.tensor([[[0.01]], [[1.0]]]) - 9 * definite(a) * MASK[:2, None, None]
        ).matrix_exp(),
        SQUARES[:1],
    ),
    "Fourier": (
        lambda x: [
            convolve(x[0], normal(35)),
            dct(x[0]),
            idct(x[1]),
            fft.ifft(fft.fft(x, dim=0).conj()).imag,
        ],
        MATRIX,
    ),
    "complex": (
        lambda x: [((1j * x).exp() / (1 + torch.complex(x, x * x) ** 2)).sum(0).abs()],
        MATRIX,
    ),
    "rarities": (
        lambda x, y: [
            *(x.fmax(y), x.fmin(KNOTS[:4].log()), x.masked_fill(y > 0, torch.nan).nanmedian()),
            *(x.put(INDEX[:2], y[0, :2]), F.group_norm(x, 2, y[0], y[1]), F.pdist(x), x.signbit()),
            *(x.round(decimals=1), x.masked_fill(y > 0, torch.nan).nansum(1), x.ldexp(ORDER[0])),
            x.slice_scatter(y[:, :2], 1, 1, None, 2),
            torch.triangular_solve(y, lower(x[:, :3]), upper=False, transpose=True)[0],
        ],
        PAIR,
    ),
    "pooling": (
        lambda x: [
            *(F.avg_pool1d(x, 2, 1), F.avg_pool2d(x[None], 2, 2, 1, count_include_pad=False)),
            *(*F.max_pool2d(x[None], 2, 1, 1, return_indices=True), F.adaptive_avg_pool1d(x, 3)),
            F.interpolate(x[None, None], size=(5, 6), mode="bilinear"),
            F.interpolate(x[None, None], scale_factor=(1.7, 2.4), mode="bilinear"),
        ],
        MATRIX,
    ),
    "products": (
        lambda a, b: [
            *(a @ b, a[0] @ b[0], a[0] @ b[0, 0], a[0, 0] @ b[0, 0], a[0, 0].outer(b[0, 1])),
            *(a.baddbmm(a, b, beta=2, alpha=3), F.linear(a[0], b[0], b[1, 0]), a[0, 0] @ b),
            *(a[0, 0].addmv(a[0], b[0, 0], beta=0), torch.einsum("bij,bkj->ik", a, b)),
            *(torch.cdist(a, b), torch.cdist(a, b, 1), torch.cdist(normal(30, 3), a[0])),
            *(a.matrix_power(3), linalg.cross(a, b), torch.cdist(a, a)),
        ],
        SQUARES,
    ),
    "convolutions": (
        lambda x, w: [
            F.conv2d(x, w, w[:, 0, 0, 0], padding=1),
            F.conv1d(x[:, :, 0], w[:, :, 0], stride=2, dilation=2),
            F.conv1d(x[:, :, 0], w[:2, :1, 0], groups=2),
            F.conv_transpose1d(x[:, :, 0], w[:2, :, 0], stride=2, padding=1, output_padding=1),
        ],
        [(2, 2, 3, 5), (3, 2, 2, 2)],
    ),
    "Cholesky": (
        lambda a, b: [
            *(linalg.cholesky(definite(a)), linalg.cholesky(definite(a[0]), upper=True)),
            *(linalg.cholesky(definite(a[:, :1])), b.cholesky_solve(lower(a))),
            *(lower(a).cholesky_inverse(), b.cholesky_solve(lower(a).mT, upper=True)),
            linalg.cholesky(definite(a[0]).expand(2, 3, 3)),
        ],
        SQUARES,
    ),
    "large Cholesky": (
        lambda a, b: b.cholesky_solve(linalg.cholesky(definite(a))),
        [(67, 5), (67, 1)],
    ),
    "triangular solves": (
        lambda a, b: [
            linalg.solve_triangular(lower(a), b, upper=False),
            linalg.solve_triangular(lower(a[0]).T + a[1].tril(-1), b, upper=True, left=False),
            linalg.solve_triangular(a, b[0, :, :1], upper=False, unitriangular=True),
            linalg.solve_triangular(lower(normal(3, 3)), b, upper=False),
        ],
        SQUARES,
    ),
    "general solves": (
        lambda a, b: [
            *(a.inverse(), linalg.solve(a, b), linalg.solve(a[0], b[0, 0]), a.det()),
            *(definite(a).logdet(), *a.slogdet(), linalg.solve(a, b, left=False)),
            *((a * (1 - torch.eye(3))).inverse(), a[:, :1, :1].det()),
        ],
        SQUARES,
    ),
}


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:index_reduce", "ignore:torch.triangular_solve")
@pytest.mark.parametrize("name", CASES)
def test_operations_match_torch(name):
    function, shapes = CASES[name]
    assert_like_torch(function, *shapes, tolerance=1e-8)


# Torch has no gradient for these, or not in every argument.
BY_SCIPY = {
    **{
        getattr(special, f"bessel_{name}"): getattr(scipy, name)
        for name in ("j0", "j1", "y0", "y1")
    },
    **{
        getattr(special, f"modified_bessel_{k}"): getattr(scipy, k)
        for k in ("i0", "i1", "k0", "k1")
    },
    special.scaled_modified_bessel_k0: scipy.k0e,
    special.scaled_modified_bessel_k1: scipy.k1e,
    lambda a: special.gammaincc(a, KNOTS[:4].exp()): lambda a: scipy.gammaincc(
        a, KNOTS[:4].exp().numpy()
    ),
}


def test_special_functions_match_scipy():
    total, size = weighted(
        lambda x: [f(y.abs()) for f, y in zip(BY_SCIPY, x, strict=True)], [(len(BY_SCIPY), 4)]
    )
    x = torch.tensor([1e-3, 0.7, 3.0, 12.0], dtype=torch.float64)
    z = torch.cat([x.repeat(len(BY_SCIPY)), torch.ones(size // 2)])
    slopes, values = native(total, z)(z[None])[1].view(2, -1, 4)
    for function, value, slope in zip(BY_SCIPY.values(), values, slopes, strict=True):
        above, below = (function(x.numpy() * (1 + step)) for step in (1e-5, -1e-5))
        np.testing.assert_allclose(value, function(x.numpy()), rtol=1e-12)
        np.testing.assert_allclose(slope, (above - below) / (2e-5 * x.numpy()), 1e-6, 1e-7)


@pytest.mark.filterwarnings("ignore:Sparse")
def test_sparse_matrices_match_dense_ones():
    def products(matrix, eye, x):
        mixed = x[1] * eye - x[0] * matrix
        return matrix @ x, x[None] @ matrix, mixed.t() @ x[:, None], mixed.to_dense()

    dense, eye = normal(6, 6).relu(), torch.eye(6, dtype=torch.float64)
    assert_like_torch(
        lambda x: [
            *products(dense.to_sparse(), eye.to_sparse(), x),
            torch.sparse.mm(dense.to_sparse_csr(), x[:, None]),
            torch.bincount(INDEX, x[:5]),
        ],
        (6,),
        reference=lambda x: [*products(dense, eye, x), dense @ x[:, None], x[:5] @ eye[INDEX, :3]],
    )


@pytest.mark.filterwarnings("ignore:index_reduce", "ignore:torch.triangular", "ignore:Using pad")
def test_every_rule_has_a_case(monkeypatch):
    used, lower = set(), Lowering.__call__
    monkeypatch.setattr(Lowering, "__call__", lambda *a: used.add(a[2]) or lower(*a))
    # With no model around them, these functions would be taken to run inside pytest's `try`.
    monkeypatch.setattr("ppmodels.inference.model.callers.model_calls", lambda: ())
    layers = [(as_in_a_model(f), shapes) for f, shapes in (case() for case in LAYER_CASES.values())]
    for function, shapes in [*CASES.values(), *layers]:
        with tracing() as tracer:
            function(*(tracer.variable(normal(*shape))[0] for shape in shapes))
    with tracing() as tracer:
        for function in BY_SCIPY:
            function(tracer.variable(normal(4))[0])
    assert [name for name, op in OPERATIONS.items() if op.on_graph and op not in used] == []


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.mode()[0],
        lambda x: x.scatter(0, INDEX, x, reduce="multiply"),
        lambda x: x.scatter(0, INDEX, x),
        lambda x: x.long() & 3,
        lambda x: x.half(),
        lambda x: x.view(torch.int64),
        lambda x: torch.fft.fft(x).sqrt().real,
        lambda x: x + torch.randn(5),
    ],
)
@pytest.mark.filterwarnings("ignore:The reduce argument")
def test_what_a_rule_does_not_handle_is_refused(function):
    with pytest.raises(NotLowerable):
        native(lambda z: function(z).sum(), normal(5))
