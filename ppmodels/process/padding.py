"""Read ragged sequences, and pad them into one tensor whose last channel is a mask."""

from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from pandas.api.types import infer_dtype
from torch import Tensor

from ppmodels import limits
from ppmodels.frames import as_pandas
from ppmodels.process.sizes import Sizes

Alphabet = tuple[Any, ...]
_SYMBOL_KINDS = {"string", "bytes", "integer", "boolean", "mixed-integer"}


def sequence_sizes(x: Tensor) -> Sizes:
    if x.ndim != 3 or x.shape[-1] < 2:
        raise ValueError(
            f"x must have shape (rows, steps, channels + 1), not {tuple(x.shape)}: "
            "make it with prepare(X)."
        )
    return Sizes(x.shape[-1] - 1, steps=x.shape[1])


def unpack(x: Tensor) -> list[NDArray[Any]]:
    """The sequences in x, each (steps, channels), or (steps,) of indices into the alphabet."""
    values = x[..., :-1] if x.is_floating_point() else x[..., 0]
    lengths = x[..., -1].sum(-1).long().tolist()
    return [
        row[:length] for row, length in zip(values.detach().cpu().numpy(), lengths, strict=True)
    ]


def pack(sequences: list[NDArray[Any]], alphabet: Alphabet | None) -> Tensor:
    """x, from the result of `read_sequences`."""
    if alphabet is not None:
        index = {symbol: number for number, symbol in enumerate(alphabet)}
        sequences = [_numbered(sequence, row, index) for row, sequence in enumerate(sequences)]
    shape = len(sequences), max(map(len, sequences)), sequences[0].shape[1] + 1
    limits.check_sequences(*shape[:2], shape[2] - 1)
    x = np.zeros(shape, np.result_type(*{sequence.dtype for sequence in sequences}))
    for row, sequence in zip(x, sequences, strict=True):
        row[: len(sequence), :-1], row[: len(sequence), -1] = sequence, 1
    return torch.from_numpy(x)


def alphabet_of(sequences: list[NDArray[Any]]) -> Alphabet | None:
    """The symbols that occur, sorted; None if the sequences hold numbers."""
    if sequences[0].ndim == 2:
        return None
    symbols = {symbol for sequence in sequences for symbol in sequence.tolist()}
    try:
        return tuple(sorted(symbols))
    except TypeError:
        kinds = sorted({type(symbol).__name__ for symbol in symbols})
        raise ValueError(f"The symbols must be of one type, but they mix {kinds}.") from None


def read_sequences(X: Any, symbolic: bool | None = None) -> list[NDArray[Any]]:
    """Checked sequences: all (steps,) of symbols, or all (steps, channels) of finite floats.

    Unless `symbolic` says which, text and integers of shape (steps,) are symbols.
    """
    arrays = [_as_array(item, row) for row, item in enumerate(_items(X))]
    channel_names(X)
    if symbolic is None:
        symbolic = all(map(_looks_symbolic, arrays))
    read = _symbols if symbolic else _numbers
    sequences = [read(array, row) for row, array in enumerate(arrays)]
    for row, sequence in enumerate(sequences):
        if sequence.shape[1:] != sequences[0].shape[1:]:
            raise ValueError(
                f"Sequence {row} has {sequence.shape[1]} channels, but sequence 0 has "
                f"{sequences[0].shape[1]}. Each must have shape (steps, channels)."
            )
    return sequences


def channel_names(X: Any) -> list[str] | None:
    """The columns of those sequences that are data frames, on which they must agree."""
    names = None
    for row, item in enumerate(_items(X)):
        if isinstance(item, pd.DataFrame):
            own = [str(name) for name in item.columns]
            if names not in (None, own):
                raise ValueError(f"Sequence {row} has the channels {own}, but others have {names}.")
            names = own
    return names


def _items(X: Any) -> list[Any]:
    X = as_pandas(X)
    if isinstance(X, pd.DataFrame) or not isinstance(
        X, list | tuple | np.ndarray | pd.Series | Tensor
    ):
        raise ValueError(
            "X must be a list of sequences, each (steps, channels) of numbers or (steps,) of "
            f"symbols, not a {type(X).__name__}."
        )
    if getattr(X, "ndim", 1) == 0 or len(X) == 0:
        raise ValueError("X holds no sequences.")
    return [as_pandas(item) for item in X]


def _as_array(item: Any, row: int) -> NDArray[Any]:
    if isinstance(item, str):
        item = list(item)
    if isinstance(item, Tensor):
        item = item.detach().cpu()
    # Lists as objects, so that one text symbol does not turn every number into text.
    array = np.asarray(item, dtype=object if isinstance(item, list | tuple) else None)
    if array.ndim in (1, 2):
        limits.check_sequences(1, len(array), array[:1].size)
    if array.ndim not in (1, 2) or (
        array.dtype == object and not all(np.isscalar(v) or pd.isna(v) is True for v in array.flat)
    ):
        raise ValueError(
            f"Sequence {row} must have shape (steps, channels) or (steps,), with one number or "
            "symbol in each place. X is a list of sequences, even if it holds only one."
        )
    if array.size == 0:
        raise ValueError(f"Sequence {row} is empty.")
    if (missing := pd.isna(array)).any():
        raise ValueError(f"Sequence {row} has a missing value at step {missing.nonzero()[0][0]}.")
    return array


def _looks_symbolic(array: NDArray[Any]) -> bool:
    kind = infer_dtype(array.ravel())
    return kind in _SYMBOL_KINDS if array.ndim == 1 else kind == "string" and array.shape[1] == 1


def _symbols(array: NDArray[Any], row: int) -> NDArray[Any]:
    if array.size != len(array):
        raise ValueError(
            f"Sequence {row} has shape {array.shape}, but symbols come one to a step: (steps,)."
        )
    plain = [v.item() if isinstance(v, np.generic) else v for v in array.ravel().tolist()]
    return np.array(plain, dtype=object)


def _numbers(array: NDArray[Any], row: int) -> NDArray[Any]:
    if array.dtype.kind not in "biuf":
        for value in array.ravel().tolist():
            if not isinstance(value, int | float | np.integer | np.floating | np.bool_):
                raise ValueError(f"Sequence {row} holds {value!r}, where numbers are expected.")
    values = array.astype(np.float32 if array.dtype == np.float32 else np.float64)
    if (infinite := np.isinf(values)).any():
        raise ValueError(f"Sequence {row} is infinite at step {infinite.nonzero()[0][0]}.")
    return values.reshape(len(values), -1)


def _numbered(sequence: NDArray[Any], row: int, index: dict[Any, int]) -> NDArray[np.int64]:
    try:
        return np.array([index[symbol] for symbol in sequence], dtype=np.int64)[:, None]
    except KeyError as error:
        known = f"{list(index)[:20]}" + (f" and {len(index) - 20} more" if len(index) > 20 else "")
        raise ValueError(
            f"Sequence {row} has the symbol {error.args[0]!r}, which was not seen in training. "
            f"The alphabet is {known}."
        ) from None
