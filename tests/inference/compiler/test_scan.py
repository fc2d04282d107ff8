import pyro
import pyro.distributions as dist
import pytest
import torch
from compiled import assert_like_torch, native, normal

import ppmodels as pp
from ppmodels.inference.compiler.runtime import program

SYMBOLS = torch.tensor([2, 0, 1, 1, 2, 0, 0])


def python_loop(step, carry, xs):
    ys = []
    for x in zip(*xs, strict=True) if isinstance(xs, tuple) else xs:
        carry, y = step(carry, x)
        ys.append(y)
    if isinstance(ys[0], tuple):
        return carry, tuple(map(torch.stack, zip(*ys, strict=True)))
    return carry, None if ys[0] is None else torch.stack(ys)


def recurrence(scan, start, xs, weights):
    return scan(lambda h, x: ((weights @ h + x).tanh(), h.sum() * x), start, xs)


def tuples(scan, a, b, xs):
    def step(carry, x):
        (a, b), (u, v) = carry, x
        return (b.sum() * 0.3 + u[0], (a * v).sin()), (a, b * u)

    (a, b), (first, second) = scan(step, (a, b), (xs, xs.flip(0).exp()))
    return a, b, first, second


def swapped_carries(scan, a, b, xs):
    (a, b), ys = scan(lambda c, x: ((c[1], c[0]), c[0] * x), (a, b), xs)
    return a, b, ys


def nested(scan, start, xs, gain):
    def outer(h, row):
        last, inner = scan(lambda c, x: ((c * gain + x * h).tanh(), c), h, row)
        return last + inner.mean(), inner

    return scan(outer, start, xs)


def symbols(scan, transition, emission):
    def step(alpha, symbol):
        return (alpha[:, None] + transition).logsumexp(0) + emission[:, symbol], None

    return scan(step, torch.zeros(2, dtype=torch.float64), SYMBOLS)[0]


def padded_batch(scan, transition, emission):
    rows = (9 * normal(5, 70)).long() % 3
    mask = torch.arange(5)[:, None] <= rows[0] * 2

    def step(alpha, x):
        moved = (alpha @ transition.softmax(-1)) * emission.softmax(-1).T[x[0]]
        scale = moved.sum(-1, keepdim=True)
        return torch.where(x[1][:, None], moved / scale, alpha), scale.log()[:, 0] * x[1]

    return scan(step, torch.ones(70, 2, dtype=torch.float64), (rows, mask))


def counters_and_flags(scan, xs):
    def step(carry, x):
        count, seen, total = carry
        return (count + 1, seen | (x > 0), total + x * count * seen), xs[count]

    (count, seen, total), ys = scan(step, (torch.tensor(0), xs[0] > 9, torch.tensor(0)), xs)
    return count, seen, total, ys


def ignores_its_inputs(scan, a, xs):
    return scan(lambda c, x: (a * 2, a.exp()), a, xs)


def only_data(scan, a):
    return a * scan(lambda c, x: (c * 0.5 + x, c), normal(2), normal(6, 2))[1]


def one_after_another(scan, start, xs):
    last, ys = scan(lambda c, x: ((c + x).sin(), c * x), start, xs)
    return scan(lambda c, y: (c * y.cos() + last, c), last, ys)


def factorises(scan, root, xs):
    def step(covariance, x):
        factor = torch.linalg.cholesky(covariance + torch.eye(2) + x[:, None] * x)
        return 0.5 * factor.T @ factor, factor.diagonal().log().sum()

    return scan(step, root @ root.T, xs)


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (recurrence, [(3,), (5, 3), (3, 3)]),
        (recurrence, [(3,), (1, 3), (3, 3)]),
        (recurrence, [(1,), (1, 1), (1, 1)]),
        (recurrence, [(1,), (70, 1), (1, 1)]),
        (tuples, [(), (2,), (4, 2)]),
        (swapped_carries, [(2,), (2,), (3,)]),
        (nested, [(), (3, 4), ()]),
        (nested, [(), (1, 1), ()]),
        (symbols, [(2, 2), (2, 3)]),
        (padded_batch, [(2, 2), (2, 3)]),
        (counters_and_flags, [(5,)]),
        (ignores_its_inputs, [(2,), (3,)]),
        (only_data, [(2,)]),
        (one_after_another, [(66,), (66, 66)]),
        (factorises, [(2, 2), (4, 2)]),
    ],
)
def test_scan_is_a_python_loop(function, shapes):
    def looped(*args):
        return function(python_loop, *args)

    assert_like_torch(lambda *args: function(pp.scan, *args), *shapes, reference=looped)
    args = [normal(*shape, seed=k) for k, shape in enumerate(shapes)]
    torch.testing.assert_close(function(pp.scan, *args), looped(*args))


def test_the_code_does_not_grow_with_the_number_of_steps(monkeypatch):
    texts, build = [], program.machine_code
    monkeypatch.setattr(program, "machine_code", lambda *a: texts.append(a[0]) or build(*a))

    def smoothed(data):
        return lambda z: pp.scan(lambda c, x: (z[0] * c + x, c), z[1], data)[1].square().sum()

    z = torch.tensor([[0.5, 2.0]], dtype=torch.float64)
    native(smoothed(normal(100)), z[0])
    long = smoothed(normal(10_000))
    torch.testing.assert_close(native(long, z[0])(z)[0][0], long(z[0]))
    assert len(texts[0].splitlines()) == len(texts[1].splitlines())


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_a_model_with_a_scan(backend):
    y = normal(12, dtype=torch.float32)

    def model(scan):
        decay = pyro.sample("decay", dist.Beta(2.0, 2.0))
        _, variances = scan(lambda v, x: (0.1 + decay * v + 0.2 * x**2, v), torch.tensor(1.0), y)
        pyro.sample("y", dist.Normal(0.0, variances.sqrt()).to_event(1), obs=y)

    z = normal(3, 1)
    expected = pp.log_density(model, python_loop, backend="native")(z)
    torch.testing.assert_close(pp.log_density(model, pp.scan, backend=backend)(z), expected)


@pytest.mark.parametrize(
    ("step", "xs", "message"),
    [
        (lambda c, x: (c, x), torch.zeros(0), "non-empty"),
        (lambda c, x: (c, x), (torch.zeros(2), torch.zeros(3)), "common"),
        (lambda c, x: (c + x, x), torch.zeros(3, 2), "shape"),
        (lambda c, x: (pyro.sample("a", dist.Normal(c, 1.0)), x), torch.zeros(3), "'a'"),
    ],
)
def test_a_bad_scan_is_refused(step, xs, message):
    with pytest.raises(ValueError, match=message):
        pp.scan(step, torch.tensor(0.0), xs)


@pytest.mark.parametrize("steps", [1, 2, 3, 70])
def test_a_step_looks_up_a_table_by_its_own_symbols(steps):
    symbols = torch.arange(steps * 5).view(steps, 5) * 7 % 4

    def walk(start, table):
        def step(carry, symbol):
            return (carry * table.gather(0, symbol[:, None].expand(5, 3))).tanh(), None

        return pp.scan(step, start, symbols)[0]

    assert_like_torch(walk, (5, 3), (4, 3))
