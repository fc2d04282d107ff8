"""Operations on complex tensors, written in torch on their real and imaginary parts."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from ...errors import NotLowerable

_RADIX, _LARGEST_PRIME = 16, 2048  # a prime length is transformed by a dense matrix
_FROM_REALS = {"complex", "polar", "_fft_r2c"}
_LINEAR = {"neg", "sum", "mean", "cumsum", "cat", "stack", "flip", "roll", "index", "index_select"}
_LINEAR |= {"gather", "clone", "constant_pad_nd", "repeat"}


@dataclass
class Parts:
    real: Any
    imag: Any

    @classmethod
    def of(cls, x: Any) -> Parts:
        if isinstance(x, Parts):
            return x
        if not isinstance(x, Tensor):
            return cls(x.real, x.imag)
        if not x.is_complex():
            return cls(x, torch.zeros_like(x))
        real, imag = torch.view_as_real(x.conj() if x.is_conj() else x).unbind(-1)
        return cls(real, -imag if x.is_conj() else imag)

    def each(self, function: Callable[[Any], Any]) -> Parts:
        return Parts(function(self.real), function(self.imag))

    def times(self, other: Any, product: Callable[[Any, Any], Any] = operator.mul) -> Parts:
        a, b = self, Parts.of(other)
        return Parts(
            product(a.real, b.real) - product(a.imag, b.imag),
            product(a.real, b.imag) + product(a.imag, b.real),
        )

    def plus(self, other: Any, alpha: complex = 1) -> Parts:
        b = Parts.of(other) if alpha == 1 else Parts.of(other).times(alpha)
        return Parts(self.real + b.real, self.imag + b.imag)

    def reciprocal(self) -> Parts:
        square = self.real * self.real + self.imag * self.imag
        return Parts(self.real / square, -self.imag / square)


def _polar(size: Tensor, angle: Tensor) -> Parts:
    return Parts(size * angle.cos(), size * angle.sin())


def _modulus(x: Parts) -> Tensor:
    return torch.linalg.vector_norm(torch.stack([x.real, x.imag]), dim=0)


def _power(x: Any, exponent: Any) -> Parts:
    if not isinstance(exponent, int | float) or exponent not in range(1, 9):
        raise NotLowerable("a complex power")
    return reduce(Parts.times, [x] * int(exponent))


def _waves(rows: int, columns: int, period: int, sign: int, like: Tensor) -> Parts:
    angles = sign * 2 * np.pi / period * (np.outer(np.arange(rows), np.arange(columns)) % period)
    return Parts(np.cos(angles), np.sin(angles)).each(lambda x: torch.from_numpy(x).to(like.dtype))


def _fourier(x: Parts, sign: int) -> Parts:
    """The discrete transform along the last axis, by Cooley and Tukey's splitting."""
    size = x.real.shape[-1]
    divisors = [k for k in range(2, math.isqrt(size) + 1) if size % k == 0]
    if size <= _RADIX or not divisors:
        if size > _LARGEST_PRIME:
            raise NotLowerable(f"a length with a prime factor above {_LARGEST_PRIME}")
        return x.times(_waves(size, size, size, sign, x.real), torch.matmul)
    radix = max((k for k in divisors if k <= _RADIX), default=divisors[0])
    rest = size // radix
    inner = _fourier(x.each(lambda y: y.unflatten(-1, (radix, rest)).mT), sign)
    twiddled = inner.times(_waves(rest, radix, size, sign, x.real))
    return _fourier(twiddled.each(lambda y: y.mT), sign).each(lambda y: y.mT.flatten(-2))


def _transform(x: Parts, dims: Sequence[int], normalization: int, forward: bool) -> Parts:
    for dim in dims:
        swap = partial(torch.transpose, dim0=dim, dim1=-1)
        scale = x.real.shape[dim] ** (-normalization / 2)
        x = (
            _fourier(x.each(swap), -1 if forward else 1)
            .each(swap)
            .each(partial(operator.mul, scale))
        )
    return x


def _from_real(x: Tensor, dims: Sequence[int], normalization: int, onesided: bool) -> Parts:
    size = x.shape[dims[-1]]
    spectrum = _transform(Parts.of(x), dims, normalization, True)
    return spectrum.each(lambda y: y.narrow(dims[-1], 0, size // 2 + 1 if onesided else size))


def _to_real(x: Parts, dims: Sequence[int], normalization: int, size: int) -> Tensor:
    """Each frequency counts twice if it stands for its negative too."""
    half = size // 2 + 1
    counts = torch.tensor([1 + (0 < 2 * k < size) for k in range(half)], dtype=x.real.dtype)

    def filled(y: Tensor) -> Tensor:
        y = y.transpose(dims[-1], -1)[..., :half]
        return pad(y * counts, (0, size - half)).transpose(dims[-1], -1)

    return _transform(x.each(filled), dims, normalization, False).real


_RULES: dict[str, Callable[..., Parts | Tensor]] = {
    "complex": Parts,
    "polar": _polar,
    "add": lambda a, b, alpha=1: Parts.of(a).plus(b, alpha),
    "sub": lambda a, b, alpha=1: Parts.of(a).plus(b, -alpha),
    "rsub": lambda a, b, alpha=1: Parts.of(b).plus(a, -alpha),
    "mul": lambda a, b: Parts.of(a).times(b),
    "div": lambda a, b: Parts.of(a).times(Parts.of(b).reciprocal()),
    **dict.fromkeys(("mm", "bmm", "mv", "dot"), lambda a, b: a.times(b, torch.matmul)),
    "reciprocal": Parts.reciprocal,
    "pow": _power,
    "exp": lambda x: _polar(x.real.exp(), x.imag),
    "log": lambda x: Parts(_modulus(x).log(), x.imag.atan2(x.real)),
    "abs": _modulus,
    "angle": lambda x: x.imag.atan2(x.real),
    "_conj_physical": lambda x: Parts(x.real, -x.imag),
    "_to_copy": lambda x, **options: x,
    "copy": lambda target, source, non_blocking=False: source,
    "_fft_c2c": _transform,
    "_fft_r2c": _from_real,
    "_fft_c2r": _to_real,
}


def _is_complex(x: Any) -> bool:
    if isinstance(x, Tensor):
        return x.is_complex()
    return isinstance(x, complex) or (isinstance(x, torch.dtype) and x.is_complex)


def involves_complex(name: str, operands: Sequence[Any]) -> bool:
    return name in _FROM_REALS or any(map(_is_complex, operands))


def in_parts(name: str, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
    """The result of an operation, with its real and imaginary parts on a new last axis."""
    given = tree_map_only((Tensor, complex), lambda x: Parts.of(x) if _is_complex(x) else x, args)
    if name in _RULES and "out" not in kwargs:
        result = Parts.of(_RULES[name](*given, **kwargs))
    elif name in _LINEAR and not any(map(_is_complex, tree_leaves([args[1:], kwargs]))):
        if name == "constant_pad_nd" and any(args[2:]):
            raise NotLowerable("complex padding")
        first = tree_map(Parts.of, args[0])
        real, imag = (tree_map(operator.attrgetter(part), first) for part in ("real", "imag"))
        result = Parts(real, imag).each(lambda x: func(x, *args[1:], **kwargs))
    else:
        raise NotLowerable("complex numbers")
    return torch.stack(torch.broadcast_tensors(result.real, result.imag), -1)
