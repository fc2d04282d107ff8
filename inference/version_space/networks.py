"""Any network under a 0/1 likelihood, as a function of coordinates z whose prior is N(0, I)."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution, Independent, Normal, TransformedDistribution

from ..compiler.contract import Density
from ..density.backends import build_density
from ..errors import BackendRefused, FallbackWarning, warn
from ..model.chunks import at_once
from ..model.counting import TensorCount
from ..model.isolation import isolated
from ..model.joint import SetLatents, Site
from ..model.promotion import Promotion
from .workers import Floats

_VALUES_A_PAIR = 128  # for a member and a row: the least room for the hidden layers


class Networks:
    """`prior()` draws θ with `pyro.sample`, and `logits(x, θ)` is (rows, classes)."""

    def __init__(self, prior: Callable[[], Any], logits: Callable[[Tensor, Any], Tensor]) -> None:
        self.prior, self.logits = prior, logits
        self.spans: dict[str, slice] = {}
        self.size = 0
        self._values_a_pair: int | None = None

        def discover(site: Site) -> Tensor:
            shape = site["fn"].shape()
            self.spans[site["name"]] = slice(self.size, self.size + shape.numel())
            self.size += shape.numel()
            try:
                return _from_normal(site["fn"], torch.zeros(shape))
            except NotImplementedError:
                raise ValueError(
                    f"The site {site['name']!r} has no quantile function, so slice sampling cannot "
                    "reach it from a Gaussian. Use a prior such as Normal, LogNormal or Uniform."
                ) from None

        with isolated(), _in_float64(), SetLatents(discover):
            prior()

    def samples(self, z: Floats) -> dict[str, Tensor]:
        """Each site's value, for each row of z."""
        with isolated(), _in_float64():
            return torch.vmap(lambda z: self._run(z)[1])(torch.tensor(z))

    def labels(self, z: Floats, x: Tensor) -> Tensor:
        """(members, rows): the class with the greatest logit."""
        return self._in_blocks(lambda z: self.logits(x, self._run(z)[0]).argmax(-1), z, x)

    def margins(self, z: Floats, x: Tensor, c: Tensor) -> Floats:
        """(members, rows): by how much the true class's logit beats the best of the others."""
        margins = self._in_blocks(lambda z: self._margins(z, x, c), z, x)
        return margins.nan_to_num(-torch.inf).numpy()

    def error_counter(self, x: Tensor, c: Tensor) -> Callable[[Floats, int, float], Floats]:
        """f(z, n, level): each member's errors on the first n rows, the last judged by `level`."""
        place = torch.arange(1, len(x) + 1, dtype=torch.float64)

        def errors(u: Tensor) -> Tensor:
            rows, level = u[-2], u[-1]
            passes = self._margins(u[:-2], x, c) > torch.where(place == rows, level, 0.0)
            return torch.where(passes | (place > rows), 0.0, 1.0).sum()

        def count(z: Floats, rows: int, level: float) -> Floats:
            u = np.empty((len(z), self.size + 2))
            u[:, :-2], u[:, -2], u[:, -1] = z, rows, level
            if native is None:
                return self._in_blocks(errors, u, x).numpy()
            return native(torch.from_numpy(u))[0].numpy()

        native = self._native(errors, [len(x) + 0.5, 0.0])
        return count

    def loss(self, x: Tensor, c: Tensor) -> Callable[[Floats], tuple[Floats, Floats]]:
        """f(z): each member's Σ log(1 + exp(−margin)), and its gradient."""

        def value(z: Tensor) -> Tensor:
            return torch.nn.functional.softplus(-self._margins(z, x, c)).sum()

        def both(z: Floats) -> tuple[Floats, Floats]:
            if native is None:
                results = [self._in_blocks(f, z, x) for f in (value, torch.func.grad(value))]
            else:
                results = list(native(torch.from_numpy(z)))
            return results[0].numpy(), results[1].nan_to_num(0.0, 0.0, 0.0).numpy()

        native = self._native(value, [])
        return both

    def _native(self, function: Callable[[Tensor], Tensor], extra: list[float]) -> Density | None:
        """A scalar function of z and `extra` as machine code, if it can be compiled."""

        def promoted(u: Tensor) -> Tensor:
            with isolated(), _in_float64():
                return function(u)

        z = np.random.default_rng(0).standard_normal((3, self.size))
        try:
            return build_density(promoted, torch.tensor(np.hstack([z, [extra] * 3])), "native")
        except BackendRefused as error:
            warn(f"{error.reason} It runs in torch, which is slower.", FallbackWarning)
            return None

    def _margins(self, z: Tensor, x: Tensor, c: Tensor) -> Tensor:
        logits = self.logits(x, self._run(z)[0])
        if logits.shape[-1] == 2:
            return (logits[:, 1] - logits[:, 0]) * (2 * c - 1)
        is_own = c[:, None] == torch.arange(logits.shape[-1])
        return torch.where(is_own, logits, 0.0).sum(1) - torch.where(
            is_own, -torch.inf, logits
        ).amax(1)

    def _run(self, z: Tensor) -> tuple[Any, dict[str, Tensor]]:
        sites = {}

        def choose(site: Site) -> Tensor:
            own = z[self.spans[site["name"]]].reshape(site["fn"].shape())
            sites[site["name"]] = _from_normal(site["fn"], own)
            return sites[site["name"]]

        with SetLatents(choose):
            return self.prior(), sites

    def _in_blocks(self, function: Callable[[Tensor], Tensor], z: Floats, x: Tensor) -> Tensor:
        with isolated(), torch.no_grad(), _in_float64():
            if self._values_a_pair is None:
                theta = self._run(torch.zeros(self.size))[0]
                with TensorCount() as counted:
                    self.logits(x[:1], theta)
                self._values_a_pair = max(counted.elements, _VALUES_A_PAIR)
            step = at_once(self._values_a_pair * len(x) + self.size)
            blocks = torch.from_numpy(np.ascontiguousarray(z)).split(step)
            return torch.cat([torch.vmap(function)(block) for block in blocks])


def _in_float64() -> Promotion:
    return Promotion(torch.float64, torch.device("cpu"))


def _from_normal(prior: Distribution, z: Tensor) -> Tensor:
    """The value that has this prior when z is standard normal."""
    if isinstance(prior, Independent):
        return _from_normal(prior.base_dist, z)
    if isinstance(prior, Normal):
        return prior.loc + prior.scale * z
    if isinstance(prior, TransformedDistribution):
        z = _from_normal(prior.base_dist, z)
        for transform in prior.transforms:
            z = transform(z)
        return z
    return prior.icdf(torch.special.ndtr(z))
