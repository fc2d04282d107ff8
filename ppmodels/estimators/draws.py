"""Predictions from stored draws, and their reduction over the members, a few rows at a time."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from ppmodels.estimators.members import member_log_density_chunks, member_output_chunks
from ppmodels.process.contract import Process
from ppmodels.process.sizes import Sizes


@dataclass(frozen=True)
class Draws:
    """Each method gives chunks of shape (members, rows, ...), as in `member_outputs`."""

    process: Process
    sizes: Sizes
    samples: Mapping[str, Tensor]

    def member_chunks(self, x: Tensor) -> Iterator[Tensor]:
        return member_output_chunks(self.process, self.sizes, self.samples, x)

    def predictive_chunks(self, x: Tensor) -> Iterator[Tensor]:
        """Outputs whose equal mixture is the prediction."""
        return self.member_chunks(x)

    def log_density_chunks(self, x: Tensor, c: Tensor) -> Iterator[Tensor]:
        """The log densities of that mixture's components."""
        return member_log_density_chunks(self.process, self.sizes, self.samples, x, c)


def summarise(chunks: Iterable[Tensor], summary: Callable[[Tensor], Tensor], rows: int) -> Tensor:
    """Join the summaries of (members, rows, ...) chunks, and refuse a chunk that holds a NaN."""
    joined, start = torch.empty(0), 0
    for chunk in chunks:
        if chunk.isnan().any():
            row = start + int(chunk.isnan().nonzero()[:, 1].min())
            raise ValueError(
                f"The prediction for row {row} is NaN. Is that row far outside the training data, "
                "or outside what the process allows?"
            )
        part = summary(chunk)
        if start == 0:
            # One buffer: small results kept between large temporaries would fragment the heap.
            joined = part.new_empty(rows, *part.shape[1:])
        joined[start : start + len(part)] = part
        start += len(part)
    return joined


def log_mean_exp(values: Tensor) -> Tensor:
    """The log of the members' mean, from their logs."""
    return values.logsumexp(0) - math.log(len(values))
