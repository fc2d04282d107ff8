"""From the user's X to a process's x, by what was learnt from the training data."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from sklearn.exceptions import DataConversionWarning
from sklearn.utils.validation import validate_data
from torch import Tensor

from ppmodels import limits
from ppmodels.estimators.scaling import Scaling
from ppmodels.frames import as_pandas, unmasked
from ppmodels.inference.errors import warn
from ppmodels.process.contract import Process
from ppmodels.process.sequences import (
    Alphabet,
    SequenceProcess,
    alphabet_of,
    channel_names,
    pack,
    read_sequences,
)
from ppmodels.process.sizes import Sizes
from ppmodels.tables.column_kinds import note_gaps, settle_columns
from ppmodels.tables.columns import (
    Column,
    as_table,
    encode_columns,
    learn_columns,
    note_pooling,
)
from ppmodels.tables.indexes import note_row_numbers


@dataclass(frozen=True)
class TableEncoding:
    sizes: Sizes
    scaling: Scaling | None
    columns: tuple[Column, ...] | None  # None if the process has a `prepare` of its own
    named: bool  # whether training was on a data frame
    alphabet = None

    @property
    def input_names(self) -> list[str]:
        """A name for each input that the process sees."""
        if self.columns is None:
            return [str(i) for i in range(self.sizes.inputs)]
        return [name for column in self.columns for name in column.input_names]

    @property
    def input_columns(self) -> list[str]:
        """For each input, the name of the user's column that it comes from."""
        if self.columns is None:
            return self.input_names
        return [column.name for column in self.columns for _ in column.input_names]

    def finds_by_name(self, X: Any) -> bool:
        """Whether X's columns are looked up by name, and not taken in their order."""
        if self.columns is None or not self.named or not hasattr(X, "columns"):
            return False
        names = [column.name for column in self.columns]
        if set(names) <= {str(name) for name in X.columns}:
            return True
        numbered = names == [str(i) for i in range(len(names))]
        return not numbered and not isinstance(X.columns, pd.RangeIndex)


@dataclass(frozen=True)
class SequenceEncoding:
    sizes: Sizes
    scaling: Scaling | None
    alphabet: Alphabet | None
    channels: list[str] | None

    @property
    def input_names(self) -> list[str]:
        return self.channels or [str(i) for i in range(self.sizes.inputs)]

    @property
    def input_columns(self) -> list[str]:
        return self.input_names

    def __call__(self, X: Any) -> Tensor:
        x = pack(read_sequences(X, self.alphabet is not None), self.alphabet)
        if x.shape[-1] - 1 != self.sizes.inputs:
            raise ValueError(
                f"The sequences have {x.shape[-1] - 1} channels, but those in training had "
                f"{self.sizes.inputs}."
            )
        names = channel_names(X)
        if names and self.channels and names != self.channels:
            if sorted(names) != sorted(self.channels) or len(set(names)) < len(names):
                raise ValueError(
                    f"The channels are {names}, but in training they were {self.channels}."
                )
            x = x[..., [*map(names.index, self.channels), -1]]
        mask = _scaled(x[..., -1:], None)
        return torch.cat([torch.where(mask > 0, _scaled(x[..., :-1], self.scaling), 0), mask], -1)


def learn_encoding(process: Process, X: Any) -> TableEncoding | SequenceEncoding:
    if not isinstance(process, SequenceProcess):
        return _learn_table(process, X)
    X = as_pandas(X)
    sequences = read_sequences(X, process._takes_symbols())
    alphabet = alphabet_of(sequences)
    x = pack(sequences, alphabet)
    sizes = replace(process._input_sizes(x), symbols=len(alphabet) if alphabet else None)
    real_steps = x[x[..., -1] > 0][:, :-1]
    scaling = Scaling.of(real_steps) if process.standardise_inputs and not alphabet else None
    return SequenceEncoding(sizes, scaling, alphabet, channel_names(X))


def encode(estimator: Any, X: Any, *, reset: bool) -> Tensor:
    """X as the process's x, with its columns recorded or else checked against the record."""
    encoding = estimator._encoding
    if isinstance(encoding, SequenceEncoding):
        return encoding(as_pandas(X))
    if encoding.columns is None:
        x = estimator.process_.prepare(unmasked(X))
        X = as_pandas(X)
        shown = X if hasattr(X, "columns") else np.empty((0, x.shape[-1]))
        validate_data(estimator, shown, reset=reset, skip_check_array=True)
        return _scaled(x, encoding.scaling)
    table = as_table(X := as_pandas(X))
    if reset or not encoding.finds_by_name(X):
        shown = X if hasattr(X, "columns") else table.iloc[:0].to_numpy()
        validate_data(estimator, shown, reset=reset, skip_check_array=True)
        table = table.set_axis([column.name for column in encoding.columns], axis=1)
    inputs, notes = encode_columns(encoding.columns, table)
    _warn([] if reset else notes)  # learning the encoding has told of these
    return _scaled(_as_tensor(inputs), encoding.scaling, in_place=True)


def _learn_table(process: Process, X: Any) -> TableEncoding:
    if type(process).prepare is not Process.prepare:
        x = process.prepare(unmasked(X))
        scaling = Scaling.of(x) if process.standardise_inputs else None
        return TableEncoding(
            process._input_sizes(x), scaling, None, hasattr(as_pandas(X), "columns")
        )
    table = as_table(X := as_pandas(X))
    limits.check_table(*table.shape)
    settled, _, notes = settle_columns(table)
    columns = learn_columns(settled, list(table.columns))
    limits.check_table(len(table), sum(len(column.input_names) for column in columns))
    if hasattr(X, "columns") and settled.shape[1] > 1:
        notes += note_row_numbers(settled)
    _warn(notes + note_gaps(settled) + note_pooling(columns))
    inputs, _ = encode_columns(columns, table)
    x = _as_tensor(inputs)
    scaling = Scaling.of_inputs(x) if process.standardise_inputs else None
    return TableEncoding(process._input_sizes(x), scaling, columns, hasattr(X, "columns"))


def _as_tensor(inputs: NDArray[Any]) -> Tensor:
    """A copy. float32 is kept, since it tells a constant column's rounding error."""
    dtype = np.float32 if inputs.dtype == np.float32 else np.float64
    return torch.from_numpy(np.array(inputs, dtype=dtype, order="C"))


def _scaled(x: Tensor, scaling: Scaling | None, in_place: bool = False) -> Tensor:
    if scaling is None:
        return x.double() if x.is_floating_point() else x
    x = x.to(torch.float64, copy=not in_place).sub_(scaling.mean).div_(scaling.scale)
    # Nothing was learnt from a constant column, so its later values are ignored.
    return x.masked_fill_(scaling.constant, 0.0)


def _warn(notes: list[str]) -> None:
    for note in notes:
        warn(note, DataConversionWarning)
