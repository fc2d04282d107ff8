"""Take packed sequences in batches that waste little on padding, and that fit in memory."""

import math
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ppmodels.inference.compiler.scan import scan
from ppmodels.inference.compiler.trace import active_tracer, is_readable

# A further group of lengths is compiled too, so it must save this many steps, and this share.
_MOST_GROUPS, _LEAST_STEPS_SAVED, _LEAST_SHARE_SAVED = 4, 400, 0.08
_KEPT_AT_ONCE = 2**21  # numbers that a gradient keeps for one batch: 64 MB for eight chains

ForEachRow = Callable[[Tensor], Tensor]


def in_batches(function: ForEachRow, x: Tensor, kept_for_a_step: int) -> Tensor:
    """function(x), which has one result for each row."""
    if x.shape[0] * x.shape[1] <= _LEAST_STEPS_SAVED:
        return function(x)
    if not is_readable(lengths := (x[..., -1] > 0).sum(1)):
        return function(x)
    most_steps = _KEPT_AT_ONCE // kept_for_a_step
    order = lengths.argsort(stable=True)
    groups = _length_groups(np.array(lengths[order].tolist()))
    if len(groups) == 1:
        return _in_turn(function, x[:, : groups[0][-1]], most_steps)
    results = [
        _in_turn(function, x[rows, : group[-1]], most_steps)
        for rows, group in zip(order.split([len(group) for group in groups]), groups, strict=True)
    ]
    return torch.cat(results)[order.argsort()]


def _length_groups(lengths: NDArray[np.int64]) -> list[NDArray[np.int64]]:
    """Sorted lengths, cut again and again wherever that saves the most padding."""
    groups = [lengths]
    while len(groups) < _MOST_GROUPS:
        savings = [np.arange(1, len(group) + 1) * (group[-1] - group) for group in groups]
        best = int(np.argmax([saving.max() for saving in savings]))
        steps = sum(len(group) * group[-1] for group in groups)
        if savings[best].max() < max(_LEAST_STEPS_SAVED, _LEAST_SHARE_SAVED * steps):
            break
        groups[best : best + 1] = np.split(groups[best], [savings[best].argmax() + 1])
    return groups


def _in_turn(function: ForEachRow, x: Tensor, most_steps: int) -> Tensor:
    """The gradient of a compiled loop runs each batch again, so it keeps only one's steps."""
    count = min(math.ceil(x.shape[0] * x.shape[1] / max(most_steps, 1)), len(x))
    if count == 1 or active_tracer.get() is None:
        return function(x)
    rows = torch.arange(count * math.ceil(len(x) / count)).clamp(max=len(x) - 1).view(count, -1)
    _, results = scan(lambda _, batch: ((), function(batch)), (), x[rows])
    return results.flatten(0, 1)[: len(x)]


def check_lengths(x: Tensor, steps: int) -> None:
    if x.shape[1] > steps:
        lengths = x[..., -1].sum(1)
        raise ValueError(
            f"Sequence {int(lengths.argmax())} has {int(lengths.max())} steps, but the "
            f"position-dependent emissions were trained on at most {steps}."
        )
