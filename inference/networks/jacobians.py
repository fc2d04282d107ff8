"""Each row's own gradients, for a model that takes its data row by row."""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..model.batching import vectorised
from ..model.chunks import at_once
from ..model.joint import LogJoint
from ..model.sites import is_data, sample_sites


class Linearised(NamedTuple):
    value: Tensor  # (rows, outputs)
    jacobian: Tensor | None  # (rows, outputs, size); None if the value does not depend on z


def linearise(
    joint: LogJoint,
    z: Tensor,
    outputs: Callable[[Any, Tensor], Sequence[Tensor]],
    fixed: Collection[str] = (),
) -> Iterator[list[Linearised]]:
    """The `outputs` of each row's head and value at z, a few rows at a time.

    Every row gets a copy of z, so that one backward pass gives all the rows' gradients.
    """
    point = {name: z.detach()[at.span].view(at.shape) for name, at in joint.latents.items()}
    free = {name: part for name, part in point.items() if name not in fixed}

    def at_row(own: dict[str, Tensor], *row: Tensor) -> tuple[Tensor, ...]:
        one = joint.with_arguments([x[None] for x in row], joint.kwargs)
        with one.context(z):
            trace = one.run(lambda site: one.bijection(site)((point | own)[site["name"]]))
            (site,) = filter(is_data, sample_sites(trace).values())
            return tuple(x.flatten() for x in outputs(site["fn"], site["value"]))

    def jacobian(value: Tensor, copies: dict[str, Tensor]) -> Tensor | None:
        if not value.requires_grad:
            return None
        result = value.new_zeros((*value.shape, joint.size))
        for k, total in enumerate(value.sum(0).unbind()):
            found = torch.autograd.grad(
                total, list(copies.values()), retain_graph=True, allow_unused=True
            )
            for name, gradient in zip(copies, found, strict=True):
                if gradient is not None:
                    result[:, k, joint.latents[name].span] = gradient.reshape(len(value), -1)
        return result

    chunk = _rows_per_chunk(at_row, free, [x[0] for x in joint.args], joint.size)
    for rows in zip(*(x.split(chunk) for x in joint.args), strict=True):
        with torch.inference_mode(False), torch.enable_grad():
            copies = {k: _leaf(x.expand(len(rows[0]), *x.shape)) for k, x in free.items()}
            values = vectorised(at_row, copies, *(x.clone() for x in rows))
            found = [Linearised(value.detach(), jacobian(value, copies)) for value in values]
        yield found


def _leaf(x: Tensor) -> Tensor:
    return (x.clone() if x.is_inference() else x.detach()).requires_grad_()


def _rows_per_chunk(
    function: Callable[..., tuple[Tensor, ...]],
    free: dict[str, Tensor],
    row: Sequence[Tensor],
    size: int,
) -> int:
    """From what one row keeps for its backward pass: a sequence keeps far more than a table."""
    kept = []

    def count(x: Tensor) -> None:
        kept.append(x.numel())

    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autograd.graph.saved_tensors_hooks(count, lambda _: torch.empty(0)),
    ):
        values = function({k: _leaf(x) for k, x in free.items()}, *(x.clone() for x in row))
    outputs = sum(len(value) for value in values if value.requires_grad)
    return max(4, at_once(2 * (sum(kept) + max(outputs, 1) * size)))  # values, and gradients
