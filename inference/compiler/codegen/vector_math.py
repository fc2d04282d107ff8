"""The elementary functions on vectors, right to a few ulp, with NaN, infinities and denormals."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch

from ..ir.graph import BERNOULLI, COPIES, LIBM
from .assembler import BYTES, Vec, select

_LN2_HIGH = 0.693145751953125  # few digits, so that its whole multiples are exact
_LN2_LOW = 1.42860682030941723212e-6
_HALF_PI = (1.5707963267341256, 6.077100506303966e-11, 2.0222662487959506e-21)  # split likewise
_PADE = (1, 1 / 2, 5 / 44, 1 / 66, 1 / 792, 1 / 15840, 1 / 665280)
# tanh(x)/x as a ratio of polynomials in x², fitted for the least relative error on |x| ≤ 9.
_TANH_TOP = (1.0, 0.1338398038, 0.003498996202, 2.066126468e-05, 1.341982495e-08)
_TANH_BOTTOM = (1.0, 0.4671730186, 0.02589020685, 0.000329103858, 7.804730595e-07)
# erf(x)/x likewise, on |x| ≤ 3.92.
_ERF_TOP = (1.128379146, 0.1904067757, 0.05274876784, 0.003765631133, 2.848831974e-4, 2.050087e-6)
_ERF_BOTTOM = (1.0, 0.5020763524, 0.1141092429, 0.01496924504, 0.001162539224, 3.809173622e-05)


def _polynomial(x: Vec, coefficients: Sequence[float]) -> Vec:
    if len(coefficients) > 6:  # two chains of half the length wait less for each other
        even, odd = (_polynomial(x * x, coefficients[k::2]) for k in (0, 1))
        return odd * x + even
    result = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = result * x + coefficient
    return result


def _clamp(x: Vec, low: float, high: float) -> Vec:
    x = select(x < low, low, x)  # in this form NaN passes through
    return select(x > high, high, x)


def _bits(x: Vec) -> Vec:
    return x.convert("bitcast", f"int{8 * BYTES[x.dtype]}")


def _bits_of(number: float, dtype: str) -> int:
    return int(np.array(number, dtype).view(f"i{BYTES[dtype]}"))


def _rounder(x: Vec) -> float:
    """Adding it leaves a whole number in the low bits."""
    return 1.5 * 2.0 ** np.finfo(x.dtype).nmant


def _reduced(x: Vec) -> tuple[Vec, Vec]:
    """k plus the rounder, and r, where x = k log 2 + r."""
    shifted = x * (1 / math.log(2)) + _rounder(x)
    whole = shifted - _rounder(x)
    return shifted, x - whole * _LN2_HIGH - whole * _LN2_LOW


def _exp_parts(x: Vec) -> tuple[Vec, Vec, Vec]:
    """exp(x) = (1 + q) · a · b, where a and b are powers of two that cannot overflow alone."""
    info = np.finfo(x.dtype)
    x = _clamp(x, math.log(info.smallest_subnormal) - 1, math.log(info.max) + 0.1)
    shifted, r = _reduced(x)
    series = [1 / math.factorial(k) for k in range(2, 8 if x.dtype == "float32" else 14)]
    exponents = _bits(shifted) + (2 * (info.maxexp - 1) - _bits_of(_rounder(x), x.dtype))
    half = exponents.binary("lshr", 1)
    a, b = (
        e.binary("shl", info.nmant).convert("bitcast", x.dtype) for e in (half, exponents - half)
    )
    return _polynomial(r, series) * (r * r) + r, a, b


def exp(x: Vec) -> Vec:
    q, a, b = _exp_parts(x)
    return (q * a + a) * b


def expm1(x: Vec) -> Vec:
    q, a, b = _exp_parts(x)
    return select(x > 40, (q * a + a) * b, q * (a * b) + (a * b - 1))


def _log_of_normal(x: Vec, doublings: Vec | float = 0) -> Vec:
    """x = 2ᵉ(1 + f) with 1 + f in [√½, √2), and log(1 + f) = 2 atanh(f / (2 + f))."""
    info, one = np.finfo(x.dtype), _bits_of(1, x.dtype)
    biased = (_bits(x) + (one - _bits_of(math.sqrt(0.5), x.dtype))).binary("lshr", info.nmant)
    f = (_bits(x) + one - biased.binary("shl", info.nmant)).convert("bitcast", x.dtype) - 1
    large = 2.0**info.nmant
    e = (biased | _bits_of(large, x.dtype)).convert("bitcast", x.dtype) - (large + info.maxexp - 1)
    s = f / (f + 2)
    series = [2 / k for k in range(3, 11 if x.dtype == "float32" else 23, 2)]
    return (e - doublings) * math.log(2) + (f - s * (f - s * s * _polynomial(s * s, series)))


def _with_log_limits(x: Vec, inside: Vec) -> Vec:
    outside = select(x.compare("oeq", 0), -math.inf, select(x < 0, math.nan, x))
    return select((x > 0) & (x < math.inf), inside, outside)


def log(x: Vec) -> Vec:
    is_tiny = x < float(np.finfo(x.dtype).smallest_normal)
    doublings = select(is_tiny, x.like(64), 0)
    return _with_log_limits(x, _log_of_normal(select(is_tiny, x * 2.0**64, x), doublings))


def log1p(x: Vec) -> Vec:
    rounded = x + 1
    return _with_log_limits(rounded, _log_of_normal(rounded) + (x - (rounded - 1)) / rounded)


def _saturating(x: Vec, top: Sequence[float], bottom: Sequence[float], reach: float) -> Vec:
    """An odd function that rounds to ±1 beyond its reach."""
    square = select(x * x > reach**2, reach**2, x * x)
    return _clamp(x * _polynomial(square, top) / _polynomial(square, bottom), -1, 1)


def erf(x: Vec) -> Vec:
    if x.dtype == "float32":  # the dtype in which GELU units are trained
        return _saturating(x, _ERF_TOP, _ERF_BOTTOM, 3.92)
    return called("erf", partial(_each_lane, "erf"), x)


def tanh(x: Vec) -> Vec:
    if x.dtype == "float32":
        return _saturating(x, _TANH_TOP, _TANH_BOTTOM, 9)
    # exp(2x) = a (even + odd) / (even − odd), by Padé's approximant, so one division serves.
    shifted, r = _reduced(_clamp(x, -20, 20) * 2)
    a = (_bits(shifted) + 1023).binary("shl", 52).convert("bitcast", x.dtype)
    even, odd = _polynomial(r * r, _PADE[::2]), r * _polynomial(r * r, _PADE[1::2])
    return ((a - 1) * even + (a + 1) * odd) / ((a + 1) * even + (a - 1) * odd)


def _each_lane(name: str, *args: Vec) -> Vec:
    """The C library's function, for those that densities seldom use."""
    code, kind = args[0].code, args[0].kind
    result = "poison"
    for lane in range(code.module.lanes):
        numbers = [("double", code.value(f"extractelement {x}, i32 {lane}")) for x in args]
        number = code.call(name, "double", numbers)
        result = code.value(f"insertelement {kind} {result}, double {number}, i32 {lane}")
    return Vec(code, result, "float64")


def _or_rarely(usual: Vec, is_rare: Vec, rare: Callable[[], Vec]) -> Vec:
    code = usual.code
    slot = code.slot(usual.kind)
    usual.store(slot)
    with code.when(is_rare.in_any_lane()):
        select(is_rare, rare(), usual).store(slot)
    return code.load(slot, usual.dtype)


def _wave(name: str, x: Vec) -> Vec:
    """sin or cos, by Taylor's series around the nearest multiple of π/2."""
    shifted = x * (2 / math.pi) + _rounder(x)
    r, quarter = x, _bits(shifted) + (name == "cos")
    for part in _HALF_PI:
        r = r - (shifted - _rounder(x)) * part
    series = [(-1) ** (k // 2) / math.factorial(k) for k in range(18)]
    is_odd, is_negative = ((quarter & bit).binary("icmp ne", 0, "bool") for bit in (1, 2))
    y = select(is_odd, _polynomial(r * r, series[::2]), r * _polynomial(r * r, series[1::2]))
    return _or_rarely(select(is_negative, -y, y), abs(x) > 1e5, lambda: _each_lane(name, x))


def _lgamma(x: Vec) -> Vec:
    """Stirling's series from 10 up. Below, recurrence to 2 + t with |t| ≤ ½, and a series in t."""
    zetas = torch.special.zeta(torch.arange(2.0, 28.0, dtype=torch.float64), 2).tolist()
    series = [1 - np.euler_gamma, *((-1) ** k * zeta / k for k, zeta in enumerate(zetas, 2))]
    t = x - (x + 0.5).intrinsic("floor")
    product = select(x < 0.5, x * (x + 1), select(x < 1.5, x, 1))
    for k in range(1, 9):
        product = select((x - k).compare("oge", 1.5), product * (x - k), product)
    is_large = x > 10
    logarithm = log(select(is_large, x, product))
    small = t * _polynomial(t, series) + select(x < 1.5, -logarithm, logarithm)
    terms = [b / (2 * k * (2 * k - 1)) for k, b in enumerate(BERNOULLI, 1)]
    tail = _polynomial((1 / x) * (1 / x), terms) * (1 / x) + 0.5 * (math.log(2 * math.pi) - 1)
    usual = select(is_large, (x - 0.5) * (logarithm - 1) + tail, small)
    return _or_rarely(usual, x < 0, lambda: _each_lane("lgamma", x))


def _digamma(x: Vec) -> Vec:
    """The asymptotic series from 10 up, recurrence below, and reflection below 0."""
    y = select(x < 0, 1 - x, x)
    product, slope = y + 1, y.like(1)
    for k in range(2, 10):
        product, slope = product * (y + k), slope * (y + k) + product
    far = select(y < 10, y + 10, y)
    square = (1 / far) * (1 / far)
    terms = [b / (2 * k) for k, b in enumerate(BERNOULLI, 1)]
    value = log(far) - (1 / far) * 0.5 - square * _polynomial(square, terms)
    value = select(y < 10, value - slope / product - 1 / y, value)

    def reflected() -> Vec:
        fraction = x - x.intrinsic("rint")
        pole = math.pi / _each_lane("tan", fraction * math.pi)
        return select(fraction.compare("oeq", 0), math.nan, value - pole)

    return _or_rarely(value, x < 0, reflected)


def called(name: str, function: Callable[..., Vec], *args: Vec) -> Vec:
    """`function(*args)`, by a call to one copy of its code."""
    code, first = args[0].code, args[0]
    name = f"{name}.{first.dtype}"
    if name not in code.module.definitions:
        parameters = [f"{x.kind} %x{k}" for k, x in enumerate(args)]
        with code.module.function(name, parameters, first.kind) as body:
            body.do(f"ret {function(*(Vec(body, f'%x{k}', x.dtype) for k, x in enumerate(args)))}")
    return Vec(code, code.call(name, first.kind, [(x.kind, x.name) for x in args]), first.dtype)


def _in_float64(name: str, function: Callable[..., Vec], *args: Vec) -> Vec:
    return called(name, function, *(x.to("float64") for x in args)).to(args[0].dtype)


def maximum(a: Vec, b: Vec) -> Vec:
    return select(a.compare("uno", a), a, select(a > b, a, b))


ELEMENTARY: dict[str, Callable[..., Vec]] = {f.__name__: f for f in (exp, expm1, log, log1p, tanh)}
FUNCTIONS: dict[str, Callable[..., Vec]] = {
    **ELEMENTARY,
    **{name: partial(_in_float64, name, partial(_each_lane, name)) for name in LIBM},
    **{name: partial(_in_float64, name, partial(_wave, name)) for name in ("sin", "cos")},
    "erf": erf,
    "lgamma": partial(_in_float64, "lgamma", _lgamma),
    "digamma": partial(_in_float64, "digamma", _digamma),
    "add": Vec.__add__,
    "sub": Vec.__sub__,
    "mul": Vec.__mul__,
    "div": Vec.__truediv__,
    "neg": Vec.__neg__,
    "abs": Vec.__abs__,
    "sqrt": lambda x: x.intrinsic("sqrt"),
    "relu": lambda x: select(x.like(0) > x, 0, x),
    "floor": lambda x: x.intrinsic("floor"),
    "maximum": maximum,
    "minimum": lambda a, b: select(a.compare("uno", a), a, select(a < b, a, b)),
    "lt": Vec.__lt__,
    "le": lambda a, b: a.compare("ole", b),
    "eq": lambda a, b: a.compare("oeq", b),
    "ne": lambda a, b: a.compare("une", b),
    "and": Vec.__and__,
    "or": Vec.__or__,
    "not": lambda x: x.binary("xor", 1),
    "where": select,
    # The caller converts each result to its node's dtype.
    **dict.fromkeys(COPIES, lambda x: x),
}
