"""A model to fit to rows of data, with what the fitting methods need to know about it."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ..model.batching import map_rows
from ..model.joint import LogJoint
from ..model.starts import Start
from .rows import RowJoint


@dataclass(frozen=True)
class Problem:
    model: Callable[..., Any]
    rows: tuple[Tensor, ...]  # the model's arguments, each with rows on its first axis
    options: Mapping[str, Any]  # its keyword arguments
    scales: Mapping[str, Sequence[str]]  # each prior or noise scale, and the Normal sites it scales
    start: Start | None
    like: Tensor  # has the dtype and the device to compute in
    backend: str
    seed: int

    def joint(self, noncentred: Collection[str] = ()) -> RowJoint:
        return RowJoint(self.model, self.rows, self.options, noncentred)


def latent_values(joint: LogJoint, z: Tensor) -> dict[str, Tensor]:
    """From z of shape (chain, draw, size) to each latent site's values, in float64."""
    values = map_rows(joint.latent_values, z.flatten(0, 1).cpu().double())
    return {name: value.unflatten(0, z.shape[:2]) for name, value in values.items()}
