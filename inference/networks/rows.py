"""The joint density of a model of independent rows, in memory that does not grow with them."""

import copy
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from pyro.poutine import Trace
from pyro.poutine.messenger import Messenger
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..model.chunks import at_once
from ..model.counting import TensorCount
from ..model.joint import LogJoint
from ..model.sites import Site, is_data, is_deterministic
from ..model.tape import is_being_recorded

_FEW_VALUES = 2**13


@dataclass(frozen=True)
class Weighted:
    """`model(x, c)` with a third argument: how many times each row counts."""

    model: Callable[..., Any]

    def __call__(
        self, x: Tensor, c: Tensor | None = None, weights: Tensor | None = None, **options: Any
    ) -> Any:
        with _ScaleData(1.0 if weights is None else weights):
            return self.model(x, c, **options)


class _ScaleData(Messenger):
    def __init__(self, scale: Tensor | float) -> None:
        super().__init__()
        self.scale = scale

    def _pyro_sample(self, msg: Site) -> None:
        if is_data(msg):
            msg["scale"] = self.scale


def row_weights(joint: LogJoint) -> Tensor:
    """(rows,), for a model whose arguments are x, c and, if it is `Weighted`, the weights."""
    x, _, *weights = joint.args
    return weights[0] if weights else torch.ones(len(x), dtype=torch.float64)


def row_count(joint: LogJoint) -> float:
    """The number of rows that the data count as."""
    return float(row_weights(joint).sum())


class RowJoint(LogJoint):
    """Each argument has rows on its first axis. Eager runs take a long table in pieces.

    In `sites`, an observed site has all its values, but the distribution of the first rows only.
    """

    def __init__(
        self,
        model: Callable[..., Any],
        args: Sequence[Tensor],
        kwargs: Mapping[str, Any] | None = None,
        noncentred: Collection[str] = (),
    ) -> None:
        self._piece: int | None = None
        self.basis: tuple[Tensor, ...] = ()
        if len(args[0]) > 2 and args[0].numel() > _FEW_VALUES:
            first = [x[:1] for x in args]
            super().__init__(model, first, kwargs, noncentred)
            self._observed = {
                name: next((x for x, one in zip(args, first, strict=True) if one is value), None)
                for name, site in self.sites.items()
                if site["is_observed"] and not is_deterministic(site)
                for value in [site["value"]]
            }
            # Any other term, such as a factor, might belong to each row or to none.
            if not self.enumerates and all(x is not None for x in self._observed.values()):
                self.args = tuple(args)
                for name, values in self._observed.items():
                    self.sites[name]["value"] = values
                for_a_row = max(self._elements(2) - self._elements(1), args[0][0].numel())
                self._piece = at_once(for_a_row)  # autograd may keep every tensor of a run
                return
        super().__init__(model, args, kwargs, noncentred)

    def in_basis(self, centre: Tensor, root: Tensor) -> "RowJoint":
        """The same, up to a constant, as a function of u: z = centre + root u.

        The root is a matrix, or its diagonal.
        """
        twin = copy.copy(self)
        twin.basis = centre, root
        return twin

    def run_at(self, z: Tensor, **options: Any) -> Trace:
        return super().run_at(self._from_basis(z), **options)

    def latent_values(self, z: Tensor) -> dict[str, Tensor]:
        return super().latent_values(self._from_basis(z))

    def _from_basis(self, z: Tensor) -> Tensor:
        if not self.basis:
            return z
        centre, root = (part.to(z) for part in self.basis)
        return centre + (root * z if root.ndim == 1 else root @ z)

    def _elements(self, rows: int) -> int:
        some = self.on_rows(slice(rows))
        with TensorCount() as counted:
            some.scored(torch.zeros(self.size, dtype=torch.float64))
        return counted.elements

    def pieces(self) -> Iterator[LogJoint]:
        """The same model on one run of rows after another."""
        runs = (x.split(self._piece or len(x)) for x in self.args)
        return (self.with_arguments(rows, self.kwargs) for rows in zip(*runs, strict=True))

    def scored(self, z: Tensor, *, validate: bool = False, seed: int | None = None) -> Trace:
        """If the rows are taken in pieces, an observed site's "log_prob" is their sum."""
        if self._piece is None or len(self.args[0]) <= self._piece or is_being_recorded(z):
            return super().scored(z, validate=validate, seed=seed)
        first, *rest = self.pieces()

        def sums(piece: LogJoint, z: Tensor) -> Tensor:
            sites = piece.scored(z, validate=validate, seed=seed).nodes
            return torch.stack(
                [sites[name]["log_prob"].sum(dtype=torch.float64) for name in self._observed]
            )

        trace = first.scored(z, validate=validate, seed=seed)
        for name, others in zip(self._observed, _SumOver.apply(z, sums, rest), strict=True):
            site: Any = trace.nodes[name]
            site["log_prob"] = site["log_prob"].sum(dtype=torch.float64) + others
        return trace


class _SumOver(torch.autograd.Function):
    """Σ function(piece, z). The gradient runs each piece again, so autograd holds one at a time."""

    @staticmethod
    def forward(ctx: Any, z: Tensor, function: Callable[..., Tensor], pieces: list[Any]) -> Tensor:
        ctx.z, ctx.function, ctx.pieces = z.detach(), function, pieces
        return torch.stack([function(piece, z) for piece in pieces]).sum(0)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor, None, None]:
        z, total = ctx.z.clone().requires_grad_(), torch.zeros_like(ctx.z)
        for piece in ctx.pieces:
            with torch.enable_grad():
                total += torch.autograd.grad((ctx.function(piece, z) * cotangent).sum(), z)[0]
        return total, None, None
