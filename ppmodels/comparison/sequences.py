"""Sequences as the rows of a comparison."""

from dataclasses import replace
from typing import Any

import numpy as np

from ppmodels.comparison.splits import Split
from ppmodels.estimators.encoding import learn_encoding
from ppmodels.process.contract import Process
from ppmodels.process.padding import Alphabet, alphabet_of, channel_names, pack, read_sequences
from ppmodels.process.sizes import Sizes

_MOST_POSITION_FEATURES = 2000


def check_sequences(X: Any, X_test: Any) -> tuple[np.ndarray, list[str]]:
    """Return the training and then the test sequences, as objects, and their channels' names."""
    sequences, names = read_sequences(X), channel_names(X)
    alphabet, channels = alphabet_of(sequences), sequences[0][:1].size
    if X_test is not None:
        try:
            held_out, test_names = read_sequences(X_test, bool(alphabet)), channel_names(X_test)
            test_channels = pack(held_out, alphabet).shape[-1] - 1
        except ValueError as error:
            raise ValueError(f"In the test data: {error}") from None
        if names and test_names:
            for name in sorted(set(names) ^ set(test_names)):
                part = "training" if name in names else "test"
                raise ValueError(f"Channel {name!r} is only in the {part} data.")
            order = [test_names.index(name) for name in names]
            held_out = held_out if alphabet else [sequence[:, order] for sequence in held_out]
        if test_channels != channels:
            raise ValueError(
                f"The test data have {test_channels} channels, but the training data have "
                f"{channels}."
            )
        sequences = sequences + held_out
    return np.fromiter(sequences, dtype=object), names or [str(i) for i in range(channels)]


def without_unscorable(
    process: Process, sequences: np.ndarray, splits: list[Split], may_train: bool
) -> tuple[list[Split], list[str]]:
    """Test no sequence that its fold's fit would refuse. If it `may_train` on it, it does."""
    kept, reasons = [], []
    for training, test in splits:
        encoding = learn_encoding(process, sequences[training])
        sizes = replace(encoding.sizes, classes=2)
        found = [_why_unscorable(sequences[row], process, sizes, encoding.alphabet) for row in test]
        is_scorable = np.array([reason is None for reason in found])
        reasons += [f"sequence {row} {why}" for row, why in zip(test, found, strict=True) if why]
        if is_scorable.any():
            training = np.union1d(training, test[~is_scorable]) if may_train else training
            kept.append(Split(training, test[is_scorable]))
    if sum(len(split.test) for split in kept) < 2:
        raise ValueError(f"Too few of the sequences can be scored. For instance, {reasons[0]}.")
    note = f"{len(reasons)} of the sequences could not be tested. For instance,"
    return kept, [f"{note} {reason}." for reason in reasons[:1]]


def _why_unscorable(
    sequence: np.ndarray, process: Process, sizes: Sizes, alphabet: Alphabet | None
) -> str | None:
    if alphabet and (unseen := set(sequence) - set(alphabet)):
        return f"has the symbol {min(unseen)!r}, which no other fold has"
    if len(sequence) > (sizes.steps or 0):
        try:
            process.check_inputs(pack([sequence], alphabet), sizes)
        except ValueError:
            return "is longer than any in the other folds"
    return None


def summarise_sequences(X: np.ndarray, training: np.ndarray) -> np.ndarray:
    """A row of numbers for each sequence, for the baselines.

    It holds the log length, and each channel's mean and standard deviation or each symbol's share.
    If the training sequences are symbols of one length, it also says which stands at each position.
    """
    alphabet, lengths = alphabet_of(list(X[training])), set(map(len, X[training]))
    symbols = np.array(alphabet or (), dtype=object)
    aligned = len(lengths) == 1 and max(lengths) * len(symbols) <= _MOST_POSITION_FEATURES
    positions = max(lengths) if aligned else 0

    def summary(sequence: np.ndarray) -> np.ndarray:
        if alphabet is None:
            return np.r_[np.log(len(sequence)), sequence.mean(0), sequence.std(0)]
        is_symbol = sequence[:, None] == symbols
        at_position = np.zeros((positions, len(symbols)))
        at_position[: len(sequence)] = is_symbol[:positions]
        return np.r_[np.log(len(sequence)), is_symbol.mean(0), at_position.ravel()]

    return np.array([summary(sequence) for sequence in X])
