"""Build a function's density on the fastest back end that gives eager Pyro's answers."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..compiler.codegen.schedule import work
from ..compiler.contract import Density
from ..compiler.ir.graph import Array, ordered
from ..compiler.ir.sums import simplified
from ..compiler.ir.switches import switches
from ..compiler.native import NativeDensity
from ..compiler.trace import trace_paths
from ..errors import (
    BackendRefused,
    FallbackWarning,
    NotLowerable,
    NotTraceable,
    held_warnings,
    warn,
)
from ..options import check_choice
from .choice import suits_torch, suits_turns
from .jumps import finds_jump
from .torch_backend import EagerDensity, TorchDensity
from .verification import Function, Reference

BACKENDS = ("auto", "native", "torch")

_SIGN_TRIALS = 32
_NOT_A_DERIVATIVE = (
    "The backward pass of an autograd.Function in the model is not the derivative of its forward "
    "pass. NUTS stays exact, though slower, but MAP and the approximations will be wrong. If that "
    "is not meant, check the function with torch.autograd.gradcheck."
)


def check_backend(backend: str, device: str | torch.device = "cpu") -> torch.device:
    check_choice("backend", backend, BACKENDS)
    try:
        device = torch.device(device)
    except (RuntimeError, TypeError):
        raise ValueError(f"device must be 'cpu' or 'cuda', not {device!r}.") from None
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"device must be 'cpu' or 'cuda', not {str(device)!r}.")
    if device.type == "cuda" and backend == "native":
        raise ValueError("The native back end runs on the CPU. With a GPU, use backend='torch'.")
    if device.type == "cuda" and not torch.cuda.is_available():
        raise ValueError("device='cuda' was asked for, but torch sees no GPU. Use device='cpu'.")
    return device


def may_jump(function: Function, example: Tensor) -> bool:
    example = example.cpu().double()
    return finds_jump(function, example, *trace_paths(function, example))


def _has_spoilt_gradient(density: Density, points: Tensor) -> bool:
    """Whether a NaN that the value does not use, as in a masked row, reaches the gradient."""
    if density.backend == "eager":
        return False  # it looks at every call
    for z in (torch.cat([points, -points]), points):  # the first may be out of an index's range
        with suppress(RuntimeError, IndexError):
            values, gradients = density(z)
            return bool((values.isfinite() & ~gradients.isfinite().all(1)).any())
    return False


def rebuilt(source: tuple[Function, Tensor], backend: str) -> Density:
    """A density from the `source` and `backend` of one that has already given its warnings."""
    with held_warnings():
        return build_density(*source, "auto" if backend == "eager" else backend)


def _depends_on_free_signs(density: Density, value: Array, points: Tensor) -> bool:
    """Whether it matters which way an eigenvector points. LAPACK's choice cannot be foretold."""
    free = [node.args[0].node.detail for node in ordered([value]) if node.op == "free_sign"]
    generator = np.random.default_rng(0)
    found = []
    for trial in range(_SIGN_TRIALS if free else 0):
        for signs in free:  # the machine code reads these very arrays
            signs[...] = generator.choice([-1, 1], signs.shape) if trial < _SIGN_TRIALS - 1 else 1
        found.append(density(points)[0])
    return not all(torch.allclose(x, found[0], 1e-6, 1e-6) for x in found)


def _has_own_backward(value: Array) -> bool:
    """Whether a user's `autograd.Function` gives part of the gradient."""
    nodes = ordered([value])
    for node in nodes:  # the list grows by the body of each loop
        nodes += node.detail.body if node.op == "scan" else ()
    return any(node.op == "with_backward" and not node.detail.is_continuous for node in nodes)


def build_density(
    function: Function, points: Tensor, backend: str, chains: int | None = None
) -> Density:
    """`function` maps a vector to a float64 scalar. It should be finite at the first point.

    `chains`, if it is known, changes the speed and nothing else.
    """
    reference, example = Reference(function, points), points[0]
    cost: int | None = None
    looks_for_jump: Callable[[], bool] | None = None

    def verified(build: Callable[..., Density], *args: Any) -> Density:
        density = build(*args)
        if _has_spoilt_gradient(density, reference.points):
            density = build(*args, is_guarded=True)
        if density.backend == "native" and _depends_on_free_signs(density, value, points):
            raise NotLowerable("a density that depends on the signs of eigenvectors")
        if problem := reference.disagreement(density):
            raise NotLowerable(problem)
        density.work, density.source = cost, (function, points)
        density.looks_for_jump = looks_for_jump or density.looks_for_jump
        if (
            density.backend == "native"
            and _has_own_backward(value)
            and not reference.is_slope_of_values(density)
        ):
            warn(_NOT_A_DERIVATIVE)
            density.looks_for_jump = lambda: True  # so that only an exact sampler runs
        return density

    try:
        value, variable = trace_paths(function, example.cpu())
    except NotTraceable as error:
        reason = f"cannot be traced: {error}"
    else:
        reason, cost = "", work(ordered([value]))
        looks_for_jump = partial(may_jump, function, example) if switches(value) else lambda: False
        in_torch = partial(TorchDensity, in_turn=suits_turns(value, example.device))
        if backend != "torch" and example.device.type == "cpu":
            if backend == "auto" and suits_torch(value):
                with suppress(NotLowerable, NotTraceable, RuntimeError):
                    return verified(in_torch, function, example)
            try:
                native = partial(NativeDensity, chains=chains)
                return verified(native, simplified(value), variable, example)
            except NotLowerable as error:
                reason = f"cannot run on the native back end, because of {error}"
            if backend == "native":
                raise BackendRefused(f"The model {reason}.", "Use backend='auto' or 'torch'.")
        try:
            density = verified(in_torch, function, example)
        except (NotLowerable, NotTraceable, RuntimeError) as error:
            reason = f"cannot be vectorised over chains, because of {error}"
        else:
            if reason:
                warn(f"The model {reason}. It runs in torch, which is slower.", FallbackWarning)
            return density
    if backend != "auto":
        advice = "With backend='auto' it runs eagerly, and slowly."
        raise BackendRefused(f"The model {reason}.", advice)
    try:
        density = verified(EagerDensity, function, example)
    except (NotLowerable, RuntimeError) as error:
        # The function has run without autograd, so the fault lies with its gradient.
        raise ValueError(
            f"The model {reason}. It cannot run eagerly either, because its gradient is wrong: "
            "a latent value leaves torch (by .item(), .detach(), NumPy or torch.tensor([a, b])), "
            "or is overwritten in place. Keep to torch operations, and use torch.stack to join "
            "latents."
        ) from error
    warn(f"The model {reason}. It runs eagerly, which is slow.", FallbackWarning)
    return density
