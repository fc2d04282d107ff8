"""From the user's X to a process's x, by what was learnt from the training data."""

import math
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
from ppmodels.estimators.long_tables import LazyRows, Rows, blocks, rows_at_once, sample_of_rows
from ppmodels.estimators.scaling import Scaling
from ppmodels.estimators.stand_ins import stand_in
from ppmodels.frames import as_pandas, unmasked
from ppmodels.inference.errors import held_warnings, warn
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
from ppmodels.tables.arrays import as_array, as_tensor
from ppmodels.tables.cells import is_real, select_columns
from ppmodels.tables.columns import Column, encode_columns
from ppmodels.tables.doubts import note_row_numbers
from ppmodels.tables.inputs import as_table, learn_table, telling_rows
from ppmodels.tables.notes import Overall, added_up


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


@dataclass(frozen=True)
class ArrayEncoding:
    """Rows of any shape, with their values unchanged."""

    sizes: Sizes
    names: list[str] | None  # of a data frame's columns
    conditioning: Conditioning = field(default_factory=Conditioning)
    scaling = alphabet = None

    @property
    def input_names(self) -> list[str]:
        """Each value's place in a row, such as "0,3,7"."""
        places = np.ndindex(*self.sizes.shape or ())
        return self.names or [",".join(map(str, place)) for place in places]

    @property
    def input_columns(self) -> list[str]:
        return self.input_names

    def __call__(self, X: Any) -> Tensor:
        """A large X is not copied."""
        if self.names and _column_names(X := as_pandas(X)):
            X = select_columns(as_table(X), self.names)
        array, shape = as_array(X), self.sizes.shape or ()
        if array.shape[1:] != shape:
            hint = "Reshape it, or move its axes"
            if array.shape == shape:
                hint = "For a single row, pass X[None]"
            elif array[0].size != math.prod(shape):
                hint = "Give it the same form"
            raise ValueError(
                f"X has the shape {array.shape}, but in training it had (rows, "
                f"{', '.join(map(str, shape))}). {hint}."
            )
        x = as_tensor(array)
        # A fit keeps its rows for its posterior, and a later change to X should not reach them.
        is_short = len(x) <= rows_at_once(self.sizes.inputs)
        return x.clone(memory_format=torch.contiguous_format) if is_short else x


Encoding = TableEncoding | SequenceEncoding | ArrayEncoding


def learn_encoding(
    process: Process,
    X: Any,
    weights: NDArray[Any] | None = None,
    target: Tensor | None = None,
    *,
    keep_missing: bool = False,
) -> Encoding:
    """The `target` is as `learn_conditioning` takes it."""
    if process.takes_arrays:
        first = as_tensor(as_array(X := as_pandas(X))[:1])
        dtype = str(first.dtype).removeprefix("torch.")
        sizes = Sizes(first.numel(), shape=tuple(first.shape[1:]), dtype=dtype)
        return ArrayEncoding(sizes, _column_names(X))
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


def encode(estimator: Any, X: Any, *, reset: bool) -> Rows:
    """X as the process's x, with its columns recorded or else checked against the record."""
    encoding = estimator._encoding
    if isinstance(encoding, SequenceEncoding):
        return encoding(X)
    if isinstance(encoding, ArrayEncoding):
        x = encoding(X)
        if reset:
            shown = pd.DataFrame(columns=encoding.names) if encoding.names else np.empty(0)
            validate_data(estimator, shown, reset=True, skip_check_array=True)
            estimator.n_features_in_ = x.shape[1]
        return x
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
    if len(table) > rows_at_once(encoding.sizes.inputs):
        return _lazily_encoded(table, encoding, is_new=not reset)
    return _encoded(table, encoding, is_new=not reset)


def _encoded(table: pd.DataFrame, encoding: TableEncoding, *, is_new: bool) -> Tensor:
    inputs, notes = encode_columns(encoding.columns or (), table)
    _warn(notes if is_new else [])  # learning the encoding has told of the training rows
    return _conditioned(_as_tensor(inputs), encoding, in_place=True)


def _lazily_encoded(table: pd.DataFrame, encoding: TableEncoding, *, is_new: bool) -> LazyRows:
    """Every row is checked now, so that an error or a warning comes once, before any work."""
    used = [column for column in encoding.columns or () if column.kind != "dropped"]
    table, width = select_columns(table, [column.name for column in used]), encoding.sizes.inputs
    for column in used:  # how "1,234" is read depends on the whole of its column
        if column.kind == "number" and not is_real(table[column.name]):
            table[column.name] = column.numbers(table[column.name])

    def with_notes(rows: Any) -> tuple[Tensor, list[str]]:
        with held_warnings() as held:
            x = _encoded(table.iloc[rows], encoding, is_new=is_new)
        return x, [each.message for each in held]

    notes: list[str] = []
    for rows in blocks(len(table), width):
        notes = added_up(notes, with_notes(rows)[1])
    typical = with_notes(sample_of_rows(len(table), width))[1] if is_new else []
    _warn([note for note in typical if isinstance(note, Overall)] + notes)
    return LazyRows(lambda rows: with_notes(rows)[0], len(table), width)


def _column_names(X: Any) -> list[str] | None:
    if not isinstance(X, pd.DataFrame) or list(X.columns) == list(range(X.shape[1])):
        return None
    return list(as_table(X).columns)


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
    width = sum(len(column.input_names) for column in columns)
    if not process.standardise_inputs:
        return TableEncoding(Sizes(width), None, columns, named)
    if len(table) > rows_at_once(width):
        rows = sample_of_rows(len(table), width, telling_rows(settled))
        # A target of another length is refused by the estimator.
        target = target[rows] if target is not None and len(target) == len(table) else None
        table, weights = table.iloc[rows], None if weights is None else weights[rows]
    x = _as_tensor(encode_columns(columns, table)[0])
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
