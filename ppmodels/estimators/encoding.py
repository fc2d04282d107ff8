"""From the user's X to a process's x, by what was learnt from the training data."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from sklearn.exceptions import DataConversionWarning
from sklearn.utils.validation import validate_data
from torch import Tensor

from ppmodels.estimators.conditioning import Conditioning, learn_conditioning
from ppmodels.estimators.scaling import Scaling
from ppmodels.estimators.stand_ins import stand_in
from ppmodels.frames import as_pandas, unmasked
from ppmodels.inference.errors import warn
from ppmodels.process.contract import Process
from ppmodels.process.padding import (
    Alphabet,
    alphabet_of,
    channel_names,
    pack,
    read_sequences,
    sequence_sizes,
)
from ppmodels.process.sequences import SequenceProcess
from ppmodels.process.sizes import Sizes
from ppmodels.tables.columns import Column, encode_columns
from ppmodels.tables.doubts import note_row_numbers
from ppmodels.tables.inputs import as_table, learn_table


@dataclass(frozen=True)
class TableEncoding:
    sizes: Sizes
    scaling: Scaling | None
    columns: tuple[Column, ...] | None  # None if the process has a `prepare` of its own
    named: bool  # whether training was on a data frame
    conditioning: Conditioning = field(default_factory=Conditioning)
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

    def with_units(self, unit_of: Callable[[str], str]) -> "TableEncoding":
        """The same encoding, for cells that are written with the unit of their column."""
        columns = tuple(replace(c, unit=unit_of(c.name)) for c in self.columns or ())
        return replace(self, columns=columns)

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
    conditioning: Conditioning = field(default_factory=Conditioning)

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
        if self.scaling is None:
            return x.double() if x.is_floating_point() else x
        is_real, x = x[..., -1] > 0, x.to(torch.float64, copy=True)
        x[..., :-1][is_real] = _conditioned(x[is_real][:, :-1], self)
        return x


def learn_encoding(
    process: Process,
    X: Any,
    weights: NDArray[Any] | None = None,
    target: Tensor | None = None,
    *,
    keep_missing: bool = False,
) -> TableEncoding | SequenceEncoding:
    """The `target` is as `learn_conditioning` takes it."""
    if not isinstance(process, SequenceProcess):
        return _learn_table(process, X, weights, target, keep_missing)
    sequences = read_sequences(X)
    alphabet = alphabet_of(sequences)
    x = stand_in(pack(sequences, alphabet), weights)
    sizes = replace(sequence_sizes(x), symbols=len(alphabet) if alphabet else None)
    real_steps = x[x[..., -1] > 0][:, :-1]
    if alphabet or not process.standardise_inputs:
        return SequenceEncoding(sizes, None, alphabet, channel_names(X))
    scaling, conditioning = learn_conditioning(real_steps, Scaling.of, process.robust_to)
    return SequenceEncoding(sizes, scaling, alphabet, channel_names(X), conditioning)


def encode(estimator: Any, X: Any, *, reset: bool) -> Tensor:
    """X as the process's x, with its columns recorded or else checked against the record."""
    encoding = estimator._encoding
    if isinstance(encoding, SequenceEncoding):
        return encoding(X)
    if encoding.columns is None:
        x = estimator.process_.prepare(unmasked(X))
        X = as_pandas(X)
        shown = X if hasattr(X, "columns") else np.empty((0, x.shape[-1]))
        validate_data(estimator, shown, reset=reset, skip_check_array=True)
        return _conditioned(x, encoding)
    table = as_table(X := as_pandas(X))
    # Columns that pandas numbered from 0 are not those that a file's reader named "1", "2", ...
    is_unnamed = isinstance(getattr(X, "columns", None), pd.RangeIndex) and hasattr(
        estimator, "feature_names_in_"
    )
    if reset or is_unnamed or not encoding.finds_by_name(X):
        shown = X if hasattr(X, "columns") else table.iloc[:0].to_numpy()
        validate_data(estimator, shown, reset=reset, skip_check_array=True)
        table = table.set_axis([column.name for column in encoding.columns], axis=1)
    inputs, notes = encode_columns(encoding.columns, table)
    _warn([] if reset else notes)  # learning the encoding has told of these
    return _conditioned(_as_tensor(inputs), encoding, in_place=True)


def _learn_table(
    process: Process,
    X: Any,
    weights: NDArray[Any] | None,
    target: Tensor | None,
    keep_missing: bool,
) -> TableEncoding:
    given = as_pandas(X)
    named = hasattr(given, "columns")
    if type(process).prepare is not Process.prepare:
        x = process.prepare(unmasked(X))
        scaling = Scaling.of(stand_in(x, weights)) if process.standardise_inputs else None
        return TableEncoding(Sizes(x.shape[-1]), scaling, None, named)
    table = as_table(given)
    settled, columns, notes = learn_table(
        table, weights, by_position=not process.standardise_inputs, keep_missing=keep_missing
    )
    _warn(notes + (note_row_numbers(settled) if named and settled.shape[1] > 1 else []))
    x = _as_tensor(encode_columns(columns, table)[0])
    if not process.standardise_inputs:
        return TableEncoding(Sizes(x.shape[-1]), None, columns, named)
    # An input that is mixed with others could not be summed out when it is missing.
    robust_to = set(process.robust_to) - ({"collinearity"} if keep_missing else set())
    scaling, conditioning = learn_conditioning(
        x, lambda x: Scaling.of_inputs(stand_in(x, weights)), robust_to, target, weights
    )
    return TableEncoding(Sizes(x.shape[-1]), scaling, columns, named, conditioning)


def _as_tensor(inputs: NDArray[Any]) -> Tensor:
    """A copy. float32 is kept, since it tells a constant column's rounding error."""
    dtype = np.float32 if inputs.dtype == np.float32 else np.float64
    return torch.from_numpy(np.array(inputs, dtype=dtype, order="C"))


def _conditioned(
    x: Tensor, encoding: TableEncoding | SequenceEncoding, in_place: bool = False
) -> Tensor:
    scaling, conditioning = encoding.scaling, encoding.conditioning
    if scaling is None:
        return x.double() if x.is_floating_point() else x
    is_replaced = None
    if wild_cells := conditioning.wild_cells:
        _warn(wild_cells.notes(x, encoding.input_names))
        is_replaced, x = wild_cells.finds(x), wild_cells(x)
    x = x.to(torch.float64, copy=not in_place).sub_(scaling.mean).div_(scaling.scale)
    # Nothing was learnt from a constant column, so its later values are ignored.
    return conditioning.reshaped(x.masked_fill_(scaling.constant, 0.0), is_replaced)


def _warn(notes: list[str]) -> None:
    for note in notes:
        warn(note, DataConversionWarning)
