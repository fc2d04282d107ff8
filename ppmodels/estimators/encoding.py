"""From the user's X to a process's x, by what was learnt from the training data."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from sklearn.utils.validation import validate_data
from torch import Tensor

from ppmodels.estimators.scaling import Scaling
from ppmodels.process import Process
from ppmodels.sequences import (
    Alphabet,
    SequenceProcess,
    alphabet_of,
    channel_names,
    pack,
    read_sequences,
)
from ppmodels.sizes import Sizes


@dataclass(frozen=True)
class TableEncoding:
    process: Process
    sizes: Sizes
    scaling: Scaling | None
    alphabet = None

    def __call__(self, X: Any) -> Tensor:
        return _scaled(self.process.prepare(X), self.scaling)


@dataclass(frozen=True)
class SequenceEncoding:
    sizes: Sizes
    scaling: Scaling | None
    alphabet: Alphabet | None
    channels: list[str] | None

    def __call__(self, X: Any) -> Tensor:
        x = pack(read_sequences(X, self.alphabet is not None), self.alphabet)
        if x.shape[-1] - 1 != self.sizes.inputs:
            raise ValueError(
                f"The sequences have {x.shape[-1] - 1} channels, but those in training had "
                f"{self.sizes.inputs}."
            )
        names = channel_names(X)
        if names and self.channels and names != self.channels:
            raise ValueError(
                f"The channels are {names}, but in training they were {self.channels}."
            )
        mask = _scaled(x[..., -1:], None)
        return torch.cat([torch.where(mask > 0, _scaled(x[..., :-1], self.scaling), 0), mask], -1)


def learn_encoding(process: Process, X: Any) -> TableEncoding | SequenceEncoding:
    if not isinstance(process, SequenceProcess):
        x = process.prepare(X)
        scaling = Scaling.of(x) if process.standardise_inputs else None
        return TableEncoding(process, process._input_sizes(x), scaling)
    sequences = read_sequences(X, process._takes_symbols())
    alphabet = alphabet_of(sequences)
    x = pack(sequences, alphabet)
    sizes = replace(process._input_sizes(x), symbols=len(alphabet) if alphabet else None)
    real_steps = x[x[..., -1] > 0][:, :-1]
    scaling = Scaling.of(real_steps) if process.standardise_inputs and not alphabet else None
    return SequenceEncoding(sizes, scaling, alphabet, channel_names(X))


def encode(estimator: Any, X: Any, *, reset: bool) -> Tensor:
    """X as the process's x, with its columns recorded or else checked against the record."""
    process = estimator.process_
    if not isinstance(process, SequenceProcess):
        # Wrong names explain a bad table better than the NaNs that they leave behind.
        columns = X if hasattr(X, "columns") else np.empty((0, process.prepare(X).shape[-1]))
        validate_data(estimator, columns, reset=reset, skip_check_array=True)
    return estimator._encoding(X)


def _scaled(x: Tensor, scaling: Scaling | None) -> Tensor:
    if scaling is None:
        return x.double() if x.is_floating_point() else x
    # Nothing was learnt from a constant column, so its later values are ignored.
    return torch.where(scaling.constant, 0.0, scaling.standardise(x))
