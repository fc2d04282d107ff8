"""Climb a density whatever its units: by rescaled L-BFGS, and for the last steps by Newton."""

from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

from ..compiler.contract import Density
from ..samplers.driver import Chains
from .curvature import coordinate_scales, curvature_times, evaluate
from .lbfgs import Lbfgs, LbfgsState

_LONGEST_ROUND = 200


class Round(NamedTuple):
    state: LbfgsState
    gains: Tensor  # of each start, in this round


def rounds(
    density: Density,
    starts: Tensor,
    steps: int,
    free: Tensor | None = None,
    bar: tqdm | None = None,
) -> Iterator[Round]:
    """Ever longer rounds of L-BFGS, each rescaled by the curvature, until no start gains.

    Only the `free` coordinates move.
    """
    chains, done = Chains(density, Lbfgs(), starts, bar=bar), 0
    scale = torch.ones(starts.shape, dtype=torch.float64) * (1 if free is None else free.cpu())
    while True:
        before, length = chains.state, min(1 + done // 2, _LONGEST_ROUND, steps - done)
        scale = coordinate_scales(density, before.position.cpu().double(), scale)
        chains.set(variance=scale.square().clamp(max=torch.finfo(density.dtype).max), gain=1)
        chains.run(length)
        done += length
        state = LbfgsState(*(field.cpu().double() for field in chains.state))
        gains = state.log_density - before.log_density.cpu()
        yield Round(state, gains)
        if done >= steps or (length > 20 and gains.max() < 1e-7):
            return


def climb(
    density: Density,
    starts: Tensor,
    steps: int,
    free: Tensor | None = None,
    bar: tqdm | None = None,
) -> LbfgsState:
    """Where the `rounds` end, in float64 on the CPU."""
    return deque(rounds(density, starts, steps, free, bar), maxlen=1)[0].state


class Summit(NamedTuple):
    position: Tensor
    root: Tensor  # of the inverse curvature, in whose eigenvalues signs are ignored
    is_concave: bool
    gain: float  # in the last step


def newton(density: Density, z: Tensor, scale: Tensor, steps: int) -> Summit:
    """Newton's method, with a line search that also leads away from a saddle.

    Each step measures the curvature along the axes that the last one found, so an ill-conditioned
    Hessian loses no digits.
    """
    lengths = 2.0 ** torch.arange(3, -13, -1, dtype=torch.float64)[:, None]
    root, longest = scale.diag(), torch.finfo(density.dtype).eps ** -0.6
    for _ in range(steps):
        hessian = curvature_times(density, z, root.T) @ root
        if not hessian.isfinite().all():
            return Summit(z, root, False, 0.0)
        curvatures, axes = torch.linalg.eigh((hessian + hessian.T) / 2)
        root = root @ axes * curvatures.abs().clamp(min=1e-6).rsqrt()
        value, gradient = evaluate(density, z)
        moves = lengths * (root @ (gradient @ root))
        if curvatures[0] < 0:
            moves = torch.cat([moves, lengths * root[:, 0], -lengths * root[:, 0]])
        gain, best = (evaluate(density, z + moves)[0] - value).max(0)
        if gain > 1e-13 * (10 + value.abs()):
            z = z + moves[best]
        is_flat = (root / scale[:, None]).abs().max() > longest
        is_measured = curvatures[0] > 1e-3 and curvatures[-1] < 1e3
        if is_flat or (is_measured and gain < 1e-8):
            break
    return Summit(z, root, bool(curvatures[0] > 0 and not is_flat), float(gain))
