"""Each row's own gradients, for a model that takes its data row by row."""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..model.joint import LogJoint, Site, is_data, sample_sites

_ELEMENTS_PER_CHUNK = 2**21

Outputs = Callable[[Any, Tensor], Sequence[Tensor]]  # of one row's distribution and its value


class Linearised(NamedTuple):
    value: Tensor  # (rows, outputs)
    jacobian: Tensor | None  # (rows, outputs, size); None if the value does not depend on z


def observed_site(joint: LogJoint, parts: dict[str, Tensor]) -> Site:
    """The one observed site, given each latent's part of z. Call it inside `joint.context`."""
    trace = joint.run(lambda site: joint.bijection(site)(parts[site["name"]]))
    (site,) = (site for site in sample_sites(trace).values() if is_data(site))
    return site


def split(joint: LogJoint, z: Tensor) -> dict[str, Tensor]:
    return {name: z[latent.span].view(latent.shape) for name, latent in joint.latents.items()}


def linearise(
    joint: LogJoint, z: Tensor, outputs: Outputs, fixed: Collection[str] = ()
) -> Iterator[list[Linearised]]:
    """Each of the `outputs` at z, a few rows at a time. The model's args are its rows.

    Every row gets a copy of z, so that one backward pass gives all the rows' gradients.
    """
    point = split(joint, z.detach())
    free = {name: part for name, part in point.items() if name not in fixed}

    def at_row(own: dict[str, Tensor], *row: Tensor) -> tuple[Tensor, ...]:
        one = joint.with_arguments([x[None] for x in row], joint.kwargs)
        with one.context(z):
            site = observed_site(one, point | own)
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
            values = _over_rows(at_row, copies, [x.clone() for x in rows])
            found = [Linearised(value.detach(), jacobian(value, copies)) for value in values]
        yield found


def _leaf(x: Tensor) -> Tensor:
    return (x.clone() if x.is_inference() else x.detach()).requires_grad_()


def _over_rows(
    function: Callable[..., tuple[Tensor, ...]], copies: dict[str, Tensor], rows: Sequence[Tensor]
) -> Sequence[Tensor]:
    try:
        return torch.vmap(function)(copies, *rows)
    except RuntimeError:  # the model branches on values; any other error recurs in the loop
        pass
    each = zip(*(x.unbind() for x in copies.values()), strict=True)
    results = [
        function(dict(zip(copies, own, strict=True)), *row)
        for own, *row in zip(each, *rows, strict=True)
    ]
    return [torch.stack(values) for values in zip(*results, strict=True)]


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
    return max(4, _ELEMENTS_PER_CHUNK // (sum(kept) + max(outputs, 1) * size))
