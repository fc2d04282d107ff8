"""The vector functions over their whole range, special values included."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from compiled import elementwise

from ppmodels.inference.compiler.codegen.vector_math import ELEMENTARY
from ppmodels.inference.compiler.ir.graph import CYLINDER, LIBM

# Name: (function, greatest error in ulp). Near a zero of lgamma or digamma the ulp is that of 1.
UNARY = {
    name: (getattr(torch, name), 4)
    for name in {*ELEMENTARY, *(LIBM - CYLINDER)} - {"pow", "fmod", "atan2", "hypot"}
}
UNARY |= {name: (getattr(torch, name), 0) for name in ("floor", "ceil", "trunc", "round", "abs")}
UNARY |= {name: (getattr(torch, name), 4) for name in ("sqrt", "rsqrt", "log2", "log10", "exp2")}
UNARY |= {name: (getattr(torch, name), 6) for name in ("sinh", "cosh", "asinh", "acosh", "atanh")}
UNARY |= {
    "tanh": (torch.tanh, 6),
    "sigmoid": (torch.sigmoid, 6),
    "logsigmoid": (F.logsigmoid, 6),
    "softplus": (F.softplus, 6),
    "relu": (torch.relu, 0),
    "lgamma": (torch.lgamma, 8),
    "digamma": (torch.digamma, 16),
    "erfinv": (torch.erfinv, 16),
    "ndtri": (torch.special.ndtri, 16),
}
BINARY = [torch.add, torch.sub, torch.mul, torch.div, torch.pow, torch.atan2, torch.fmod]
BINARY += [torch.maximum, torch.minimum, torch.logaddexp, torch.xlogy, torch.hypot, torch.copysign]
BINARY += [torch.lt, torch.le, torch.eq, torch.ne, torch.clamp_min, torch.clamp_max]
DTYPES = [torch.float32, torch.float64]


def special_values(dtype):
    info = torch.finfo(dtype)
    sizes = [0, info.tiny * info.eps, info.tiny, info.eps, 0.5, 1, 2, 2.5, 3, info.max, np.inf]
    return [np.nan, *sizes, *(-float(size) for size in sizes)]


def whole_range(dtype):
    info, rng = torch.finfo(dtype), np.random.default_rng(0)
    top = np.log(info.max)
    sizes = np.concatenate(
        [
            np.exp(rng.uniform(np.log(info.tiny * info.eps), top, 3000)),
            rng.uniform(0, 1.1 * top, 2000),
            rng.uniform(0, 12, 3000),
            top + rng.uniform(-1, 1, 200),
            1 + rng.uniform(-1, 1, 500) ** 15,
        ]
    )
    return torch.tensor([*special_values(dtype), *sizes, *-sizes], dtype=dtype)


def ulps(found, exact, least):
    info, rounded = torch.finfo(found.dtype), exact.to(found.dtype)
    error = (found - exact).abs() / (info.eps * exact.abs().clamp(min=least))
    is_same = (found == rounded) | (found.isnan() & rounded.isnan())
    return torch.where(is_same, 0, error.nan_to_num(np.inf))


@pytest.mark.long
@pytest.mark.parametrize("dtype", DTYPES)
def test_functions_of_one_argument(dtype):
    x, info = whole_range(dtype), torch.finfo(dtype)
    results = elementwise(lambda z: [f(z[0]) for f, _ in UNARY.values()], x[:, None])
    faults = {}
    for (name, (function, allowed)), found in zip(UNARY.items(), results.T, strict=True):
        exact, least = function(x.double()), 1 if "gamma" in name else info.tiny
        if name == "sigmoid":  # torch's own underflows early
            exact = torch.where(x < -40, x.double().exp(), exact)
        if name in ("sinh", "cosh"):  # and these overflow early
            exact = torch.from_numpy(
                np.errstate(over="ignore")(getattr(np, name))(x.double().numpy())
            )
        if name == "digamma":  # torch's own loses digits next to a pole
            is_near = (x < 0) & ((x - x.round()).abs() < 0.2) & (x != x.round())
            fraction = (x - x.round()).double()
            reflected = (1 - x.double()).digamma() - np.pi / (np.pi * fraction).tan()
            exact = torch.where(is_near, reflected, exact)
        error = ulps(found, exact, least)
        if error.max() > allowed:
            worst = error.argmax()
            faults[name] = [v[worst].item() for v in (error, x, found, exact)]
    assert not faults, faults


@pytest.mark.parametrize("dtype", DTYPES)
def test_functions_of_two_arguments(dtype):
    values = torch.tensor(special_values(dtype), dtype=dtype)
    pairs = torch.cartesian_prod(values, values)
    results = elementwise(lambda z: [f(z[0], z[1]) for f in BINARY], pairs)
    faults = {}
    for function, found in zip(BINARY, results.T, strict=True):
        exact = torch.stack([function(*pair) for pair in pairs.double()]).double()
        error = ulps(found, exact, torch.finfo(dtype).tiny)
        if error.max() > 4:
            worst = error.argmax()
            faults[function.__name__] = [v[worst].tolist() for v in (pairs, found, exact)]
    assert not faults, faults
