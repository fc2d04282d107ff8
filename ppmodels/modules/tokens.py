"""Find the row of X that holds an index which the module cannot look up."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ppmodels.inference.errors import BadRow
from ppmodels.inference.model.chunks import at_once
from ppmodels.modules.runner import Habits, Runner


def checked_features(runner: Runner, x: Tensor) -> Tensor:
    if runner.habits.takes_integers:
        step = at_once(4 * math.prod(x.shape[1:]))
        for first in range(0, len(x), step):
            check_tokens(x[first : first + step], runner.habits, range(first, len(x)))
    looks_up = any(isinstance(m, nn.Embedding | nn.EmbeddingBag) for m in runner.module.modules())
    is_unchecked = looks_up and runner.habits.symbols is None and len(x)
    return _tried(runner, x, 0) if is_unchecked else runner.features(x)


def check_tokens(x: Tensor, habits: Habits, row_numbers: Sequence[int]) -> None:
    """For a module that takes integers."""
    is_bad = x != x.long()
    if habits.symbols is not None:
        is_bad |= (x.long() < 0) | (x.long() >= habits.symbols)
    if is_bad.any():
        place = tuple(is_bad.nonzero()[0].tolist())
        span = "" if habits.symbols is None else f" from 0 to {habits.symbols - 1}"
        raise BadRow(
            f"The module takes whole numbers{span}, but {{row}} of X has the value "
            f"{float(x[place]):g}.",
            row_numbers[place[0]],
        )


def _tried(runner: Runner, x: Tensor, first_row: int) -> Tensor:
    """The features, once every row has been run: only some part of a row may be an index."""
    theta = {name: runner.given[name].double() for name in runner.habits.trainable}
    try:
        features = runner.features(x)
        with torch.no_grad():
            for part in features.split(at_once(runner.habits.values)):
                runner.outputs(theta, part)
    except (IndexError, RuntimeError) as error:
        failure = error
    else:
        return features
    if half := len(x) // 2:
        _tried(runner, x[:half], first_row)
        _tried(runner, x[half:], first_row + half)
        raise failure
    raise BadRow(
        "The module fails on {row} of X, which may hold an index that is beyond one of its "
        f"embeddings: {failure}",
        first_row,
    ) from failure
