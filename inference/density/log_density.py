"""A Pyro model's log density and its gradient, for many chains at once."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from ..compiler.contract import Density
from ..model.batching import map_rows
from ..model.joint import LogJoint
from ..model.starts import finite_points
from .backends import build_density, check_backend


class LogDensity:
    """The log joint on unconstrained space, Jacobian included. `log_density` makes one."""

    def __init__(self, joint: LogJoint, backend: str) -> None:
        self._joint, self._requested = joint, backend
        self._points = finite_points(joint, seed=0)
        self._builds: dict[tuple[torch.dtype, torch.device], Density] = {}
        self._latest = self._build(self._points)

    @property
    def size(self) -> int:
        """The length of z: the latent sites, flattened, in the order that the model draws them."""
        return self._joint.size

    @property
    def backend(self) -> str:
        """The back end that ran last: "native", "torch" or "eager"."""
        return self._latest.backend

    def __call__(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """Values (chains,) and gradients (chains, size), computed in the dtype of z."""
        self._check(z)
        self._latest = self._builds.get((z.dtype, z.device)) or self._build(z)
        values, gradients = self._latest(z)
        return (values.float() if z.dtype == torch.float32 else values), gradients

    def constrain(self, z: Tensor) -> dict[str, Tensor]:
        """The latent and deterministic sites at z, each of shape (chains, ...)."""
        self._check(z)
        return map_rows(self._joint.constrain, z)

    def _check(self, z: Tensor) -> None:
        if not isinstance(z, Tensor) or z.dtype not in (torch.float32, torch.float64):
            raise TypeError(
                f"z must be a float32 or float64 tensor, not {getattr(z, 'dtype', type(z))}."
            )
        if z.ndim != 2 or z.shape[1] != self._joint.size or not z.shape[0]:
            raise ValueError(f"z must have shape (chains, {self.size}), not {tuple(z.shape)}.")

    def _build(self, like: Tensor) -> Density:
        check_backend(self._requested, like.device)
        density = build_density(
            self._joint, self._points.to(like.device, like.dtype), self._requested
        )
        self._builds[like.dtype, like.device] = density
        return density


def log_density(
    model: Callable[..., Any],
    *args: Any,
    backend: str = "auto",
    model_kwargs: Mapping[str, Any] | None = None,
) -> LogDensity:
    """Compile `model(*args, **model_kwargs)` to a function from z to values and gradients.

    `backend` is "native", "torch", or "auto", which takes the first that can run the model and
    warns if that is not the native one. Each build is checked against eager Pyro.

    Returns:
        A `LogDensity`. Called on unconstrained z of shape (chains, size), it gives the log
        densities as (chains,), Jacobian included, and their gradients as (chains, size).

    Example:
        density = pp.log_density(model, x, y)
        z = torch.zeros(4, density.size, dtype=torch.float64)
        values, gradients = density(z)
        sites = density.constrain(z)
    """
    check_backend(backend)
    return LogDensity(LogJoint(model, args, model_kwargs), backend)
