"""Processes whose rows are sequences."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from ppmodels.process.contract import Process
from ppmodels.process.padding import alphabet_of, pack, read_sequences, sequence_sizes, unpack
from ppmodels.process.sizes import Sizes


class SequenceProcess(Process):
    """A process whose x is (rows, steps, channels + 1), with a mask as its last channel.

    The mask is 1 at real steps, which come first, and everything is 0 after them. Symbols take one
    channel, which holds their index in the alphabet, and make x an int64 tensor.

    Example:
        pp.HMM().prepare(["abb", "ba"]).shape  # (2, 3, 2)
    """

    def prepare(self, X: Any, alphabet: Sequence[Any] | None = None) -> Tensor:
        """Pad sequences, each (steps, channels) of numbers or (steps,) of symbols, into x.

        Symbols are numbered by `alphabet`, which by default is those of X, sorted.
        """
        sequences = read_sequences(X, True if alphabet is not None else None)
        return pack(sequences, alphabet_of(sequences) if alphabet is None else tuple(alphabet))

    def _unprepared(self, x: Tensor) -> Any:
        return unpack(x)

    def _input_sizes(self, x: Tensor) -> Sizes:
        return sequence_sizes(x)

    def _inferred_sizes(self, x: Tensor, c: Tensor | None) -> Sizes:
        symbols = None if x.is_floating_point() else int(x[..., 0].max()) + 1
        return replace(super()._inferred_sizes(x, c), symbols=symbols)
