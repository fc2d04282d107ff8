"""Members that vote: perceptrons, or networks of any process."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import special
from torch import Tensor

from ppmodels.estimators.members import member_as_module
from ppmodels.frames import as_pandas
from ppmodels.inference.model.chunks import at_once
from ppmodels.inference.version_space.networks import Networks
from ppmodels.process.contract import Process, Theta
from ppmodels.process.sizes import Sizes
from ppmodels.tables.arrays import as_array, as_tensor

Floats = NDArray[np.float64]


def as_x(process: Process, X: Any) -> Tensor:
    """The values of X, unchanged."""
    return as_tensor(as_array(X)).clone() if process.takes_arrays else process.prepare(X).double()


@dataclass(frozen=True)
class Family:
    """What members share: the process, and what it was told of the data."""

    process: Process
    sizes: Sizes
    classes: NDArray[Any]
    columns: list[Any] | None

    def inputs(self, X: Any) -> Tensor:
        X = as_pandas(X)
        if self.columns is not None and list(getattr(X, "columns", self.columns)) != self.columns:
            raise ValueError(f"X has the columns {list(X.columns)}, not {self.columns}.")
        x, shape = as_x(self.process, X), self.sizes.shape
        if shape and x.shape[1:] != shape:
            raise ValueError(f"The rows of X have the shape {tuple(x.shape[1:])}, not {shape}.")
        if not shape and x.shape[-1] != self.sizes.inputs:
            raise ValueError(f"X has {x.shape[-1]} columns, not {self.sizes.inputs}.")
        return self.process.features(x).double()

    def networks(self) -> Networks:
        def logits(x: Tensor, theta: Theta) -> Tensor:
            return self.process.head(x, theta).logits  # type: ignore[attr-defined]

        return Networks(lambda: self.process.prior(self.sizes), logits)


class Committee:
    """Equally weighted members. A tied vote goes to the smallest label."""

    def __init__(self, family: Family, points: Floats) -> None:
        self._family, self._points = family, points
        self.classes_ = family.classes

    def __len__(self) -> int:
        return len(self._points)

    def __repr__(self) -> str:
        return f"<{len(self)} members of {self._family.process!r}>"

    def votes(self, X: Any, soft: bool = False) -> NDArray[Any]:
        """(members, rows) labels; if `soft`, (members, rows, classes) probabilities."""
        if soft:
            return np.concatenate([self._probabilities(x) for x in self._blocks(X)], axis=1)
        return self.classes_[np.hstack([self._labels(x) for x in self._blocks(X)])]

    def shares(self, X: Any) -> Floats:
        """(rows, classes): the share of the members that gives each row each label."""
        classes = np.arange(len(self.classes_))
        return np.vstack([(self._labels(x)[..., None] == classes).mean(0) for x in self._blocks(X)])

    def predict(self, X: Any) -> NDArray[Any]:
        """The majority's label for each row."""
        return self.classes_[self.shares(X).argmax(1)]

    def _blocks(self, X: Any) -> Iterator[Tensor]:
        yield from self._family.inputs(X).split(at_once(4 * len(self) + 1024))

    def _labels(self, x: Tensor) -> NDArray[np.intp]:
        raise NotImplementedError

    def _probabilities(self, x: Tensor) -> Floats:
        return np.eye(len(self.classes_))[self._labels(x)]


class Perceptrons(Committee):
    """A member gives the greater label where weights · x + intercept > 0."""

    @property
    def weights(self) -> Floats:
        """(members, inputs)."""
        return self._points[:, : self._family.sizes.inputs]

    @property
    def intercepts(self) -> Floats:
        """(members,); zeros without a bias."""
        return self._points[:, self._family.sizes.inputs :].sum(1)

    def _sums(self, x: Tensor) -> Floats:
        return self.weights @ x.numpy().T + self.intercepts[:, None]

    def _labels(self, x: Tensor) -> NDArray[np.intp]:
        return (self._sums(x) > 0).astype(np.intp)

    def _probabilities(self, x: Tensor) -> Floats:
        if noise := self._family.process.noise:
            return special.ndtr(self._sums(x)[..., None] * [-1, 1] / noise)
        return super()._probabilities(x)


class NetworkCommittee(Committee):
    """A member gives the label that its head finds most probable."""

    @property
    def samples(self) -> dict[str, Tensor]:
        """The value of each site of the prior, with members on the first axis."""
        with torch.no_grad():
            return self._family.networks().samples(self._points)

    def to_module(self, member: int = 0) -> torch.nn.Module:
        """One member, as a copy of the torch module of a `Module`."""
        return member_as_module(self._family.process, self._family.sizes, self.samples, member)

    def _labels(self, x: Tensor) -> NDArray[np.intp]:
        return self._family.networks().labels(self._points, x).numpy()
