"""Tables too long to copy at will. They are read in blocks, and their outline from a sample."""

import math
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

MOST_ROWS = 2**16
_MOST_VALUES = 2**21
_FEWEST_ROWS, _VALUES_IN_WIDE_ROWS = 2048, 2**24
_MOST_BYTES_HELD = 2**26


def rows_at_once(width: int) -> int:
    """The rows in a block or a sample, with so many values in each. A table with more is long."""
    fewest = min(_FEWEST_ROWS, max(_VALUES_IN_WIDE_ROWS // width, 16))
    return min(max(_MOST_VALUES // width, fewest), MOST_ROWS)


def is_long(x: Tensor) -> bool:
    return len(x) > rows_at_once(x[0].numel())


def blocks(rows: int, width: int) -> list[slice]:
    """Of about equal length, so that one piece of compiled code may serve them all."""
    step = math.ceil(rows / math.ceil(rows / rows_at_once(width)))
    return [slice(start, start + step) for start in range(0, rows, step)]


def sample_of_rows(rows: int, width: int, also: Iterable[int] = ()) -> NDArray[np.intp]:
    """The positions of a fixed random sample, in order. A regular one could follow a pattern."""
    drawn = np.random.default_rng(0).choice(rows, min(rows, rows_at_once(width)), replace=False)
    return np.union1d(drawn, np.fromiter(also, dtype=np.intp))


@dataclass(frozen=True)
class LazyRows:
    """The x of a long table. Each block is made from the user's X when it is needed."""

    make: Callable[[slice], Tensor]
    rows: int
    width: int

    def __len__(self) -> int:
        return self.rows

    def __getitem__(self, rows: slice) -> Tensor:
        return self.make(rows)

    def split(self, step: int) -> Iterator[Tensor]:
        return (part for (block,) in in_blocks(self) for part in block.split(step))


Rows = Tensor | LazyRows


def in_blocks(x: Rows, *others: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Blocks of x, each with the same rows of the others."""
    for rows in blocks(len(x), x.width) if isinstance(x, LazyRows) else [slice(None)]:
        yield x[rows], *(other[rows] for other in others)


def chunks_of(
    chunks: Callable[..., Iterable[Tensor]], x: Rows, *others: Tensor
) -> Iterator[Tensor]:
    """Those of one block after another."""
    return (chunk for block in in_blocks(x, *others) for chunk in chunks(*block))


def gathered(parts: Iterable[Tensor], rows: int) -> Tensor:
    """The parts as one tensor. A large one is in a temporary file, so it need not fit in memory."""
    parts = iter(parts)
    first = next(parts).contiguous().numpy()
    if rows * first[0].nbytes <= _MOST_BYTES_HELD:
        whole, done = np.empty((rows, *first.shape[1:]), first.dtype), len(first)
        whole[:done] = first
        for part in parts:
            whole[done : (done := done + len(part))] = part.numpy()
        return torch.from_numpy(whole)
    with tempfile.TemporaryFile() as file:  # it has no name, and goes when the tensor does
        file.write(first.data)
        for part in parts:
            file.write(part.contiguous().numpy().data)
        file.flush()
        return torch.from_numpy(np.memmap(file, first.dtype, "c", shape=(rows, *first.shape[1:])))


def has_nan(x: Tensor) -> bool:
    return x.is_floating_point() and any(
        block.isnan().any() for block in x.split(rows_at_once(x[0].numel()))
    )
