"""A chain as a Pyro guide: one site for each cause, in the model's own plates."""

import math
from collections.abc import Callable, Container
from contextlib import ExitStack
from typing import Any, ClassVar

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.poutine.runtime import get_plates
from torch import Tensor
from torch.distributions import constraints

from ppmodels.inference.model.sites import Site, is_enumerated
from ppmodels.inversion.causes import Cause
from ppmodels.inversion.chain import Chain
from ppmodels.inversion.programs import Values


class CausePosterior(dist.TorchDistribution):
    """One cause, given the inputs and the causes before it. `outer` is the shape of their rows."""

    arg_constraints: ClassVar[dict[str, Any]] = {}  # type: ignore[misc]
    support = constraints.dependent

    def __init__(
        self, chain: Chain, cause: Cause, inputs: Tensor, earlier: Values, outer: tuple[int, ...]
    ) -> None:
        self.chain, self.cause, self.inputs, self.earlier = chain, cause, inputs, earlier
        self.outer = outer
        split = len(cause.shape) - cause.event_dims
        batch, event = torch.Size([*outer, *cause.shape[:split]]), torch.Size(cause.shape[split:])
        super().__init__(batch, event, validate_args=False)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        values = self.chain.draw_site(self.cause, *self._rows((*sample_shape, *self.outer)))[0]
        return values.view(self.shape(torch.Size(sample_shape)))

    def log_prob(self, value: Tensor) -> Tensor:
        value = value.detach().broadcast_to(torch.broadcast_shapes(value.shape, self.shape()))
        inputs, earlier = self._rows(value.shape[: value.ndim - len(self.cause.shape)])
        values = earlier | {self.cause.name: value.reshape(-1, *self.cause.shape)}
        log_q = self.chain.site_log_prob(self.cause, inputs, values)[0]
        dtype = value.dtype if value.is_floating_point() else torch.get_default_dtype()
        return log_q.view(value.shape[: value.ndim - self.event_dim]).to(dtype)

    def _rows(self, shape: tuple[int, ...]) -> tuple[Tensor, Values]:
        rows = torch.arange(len(self.inputs)).view(self.outer).expand(shape).flatten()
        return self.inputs[rows], {name: x[rows] for name, x in self.earlier.items()}


def draw_causes(chain: Chain, inputs: Tensor, computed: Container[str]) -> Values:
    """For one observation, and for each element of any plates that the caller has opened.

    The model gives a `computed` cause no density, so the guide's must not enter the weights.
    """
    sizes = {frame.dim: frame.size for frame in get_plates() if frame.dim is not None}
    batch = [sizes.get(dim, 1) for dim in range(min(sizes, default=0), 0)]
    inputs = inputs.expand(math.prod(batch), -1)
    plates: dict[str, Any] = {}
    values: Values = {}
    rows: Values = {}
    for cause in chain.causes:
        axes = len(cause.shape) - cause.event_dims
        outer = tuple(batch[: max(len(batch) - axes, 0)])
        if math.prod(outer) != len(inputs):
            raise ValueError(
                f"A plate around the guide lies on a batch axis of {cause.name!r}. Declare that "
                "axis in the model, with a pyro.plate or with to_event."
            )
        posterior = CausePosterior(chain, cause, inputs, dict(rows), outer)
        with ExitStack() as inside:
            for dim, name in cause.plates.items():
                if name not in plates:
                    plates[name] = pyro.plate(name, cause.shape[axes + dim], dim=dim)
                inside.enter_context(plates[name])
            scored = posterior.mask(False) if cause.name in computed else posterior
            values[cause.name] = pyro.sample(cause.name, scored)
        rows[cause.name] = values[cause.name].expand(posterior.shape()).reshape(-1, *cause.shape)
        inputs = chain.links(cause, inputs, rows)[2]
    return values


def draw_other_latents(chain: Chain, model: Callable[[], Any], known: Values) -> None:
    """From their priors. Pyro's weights are right only if the guide draws every latent."""
    hidden = {*known, *(name for cause in chain.causes for name in cause.plates.values())}

    def is_hidden(site: Site) -> bool:
        is_latent = site["type"] == "sample" and not (site["is_observed"] or is_enumerated(site))
        return not is_latent or site["name"] in hidden

    poutine.block(poutine.condition(model, data=known), hide_fn=is_hidden)()
