"""Find points at which a model's density is finite, and report a model that has none."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import count, islice
from typing import Any

import numpy as np
import torch
from pyro.poutine import Trace
from torch import Tensor
from torch.distributions import Distribution, Independent

from .batching import map_rows
from .bijections import support_of
from .checks import check_model
from .draws import draw, draw_unconstrained
from .faults import density_fault, gradient_fault
from .isolation import isolated
from .joint import LogJoint
from .rejections import Rejections
from .sites import Site, is_masked, is_weighted

Start = Callable[[int], Mapping[str, Tensor]]  # from a seed to values for some of the sites

_RADII = (2.0, 0.5, 2.0, 5.0, 2.0, 0.1, 12.0)
_MOST_TRIED = 200


class BadStart(ValueError):
    """Values at which the density is not finite."""


def _uniform(shape: tuple[int, ...], radius: float, generator: torch.Generator) -> Tensor:
    return radius * (2 * torch.rand(shape, generator=generator, dtype=torch.float64) - 1)


def given_value(joint: LogJoint, site: Site, value: Any) -> Tensor:
    value = torch.as_tensor(value, dtype=torch.float64).detach()
    try:
        value = value.expand(site["fn"].shape())
    except RuntimeError:
        shapes = f"{tuple(value.shape)}, but the site has {tuple(site['fn'].shape())}"
        raise ValueError(f"The initial value of {site['name']!r} has shape {shapes}.") from None
    support = support_of(site["fn"])
    if not (support.check(value).all() and joint.bijection(site).inv(value).isfinite().all()):
        raise BadStart(f"The initial value of {site['name']!r} is not inside its support.")
    return value


def check_names(joint: LogJoint, values: Mapping[str, Any]) -> None:
    if unknown := sorted(set(values) - set(joint.latents)):
        raise ValueError(
            f"The model has no latent site {unknown[0]!r}; it has {list(joint.latents)}."
        )


def _placed(
    joint: LogJoint, z: Tensor, values: Mapping[str, Any], prior_seed: int | None = None
) -> Tensor:
    """z with some sites moved to given values and, if there is a seed, the rest to prior draws."""
    check_names(joint, values)

    def choose(site: Site) -> Tensor:
        if site["name"] in values:
            return given_value(joint, site, values[site["name"]])
        if prior_seed is not None:
            with suppress(NotImplementedError, RuntimeError):  # improper, or ill-formed here
                return draw(site["fn"])
        latent = joint.latents[site["name"]]
        return joint.bijection(site)(z[latent.span].view(latent.shape))

    return joint.unconstrain(choose, prior_seed) if values or prior_seed is not None else z


def _candidates(joint: LogJoint, seed: int) -> Iterator[tuple[Tensor, int | None]]:
    """Endless points to try: uniform boxes of several sizes, and seeds for draws from the prior."""
    generator = torch.Generator().manual_seed(seed)
    for turn in count():
        for radius in _RADII:
            yield _uniform((joint.size,), radius, generator), None
        yield _uniform((joint.size,), 2, generator), seed + turn


def first_points(
    joint: LogJoint, chains: int, seed: int, values: Sequence[Mapping[str, Any]]
) -> Tensor:
    """A start for each chain: its given values, and uniform on (−2, 2) for the rest."""
    z = _uniform((chains, joint.size), 2, torch.Generator().manual_seed(seed + 1))
    for chain, own in enumerate(values):
        with _naming(chain):
            with (rejections := Rejections()):
                z[chain] = _placed(joint, z[chain], own)
            if rejections:
                z[chain] = finite_point(joint, seed + chain, own)[0]
    return z


def _median(fn: Distribution) -> Tensor:
    if isinstance(fn, Independent):
        return _median(fn.base_dist)
    with suppress(NotImplementedError):
        return fn.icdf(torch.full(fn.batch_shape + fn.event_shape, 0.5))
    with isolated(seed=0):  # the same in every row
        return fn.sample((1001,)).median(0).values


def prior_points(
    joint: LogJoint, number: int, seed: int, held: Collection[str] = (), start: Start | None = None
) -> Tensor:
    """Draws of z from the prior, but for what `start` proposes; `held` sites take their medians."""

    def choose(proposed: Mapping[str, Tensor], site: Site) -> Tensor:
        if site["name"] in proposed:
            return given_value(joint, site, proposed[site["name"]])
        return _median(site["fn"]) if site["name"] in held else draw(site["fn"])

    points = []
    for own in np.random.default_rng(seed).integers(2**31, size=number).tolist():
        proposed = start(own) if start else {}
        check_names(joint, proposed)
        points.append(joint.unconstrain(partial(choose, proposed), own))
    return torch.stack(points)


class ImproperPrior(ValueError):
    """A latent site's prior cannot be drawn from."""


def prior_draws(joint: LogJoint, number: int, seed: int) -> Tensor:
    """Exact draws of z from the prior, (number, size), however far out in its tails they lie."""

    def choose(site: Site) -> Tensor:
        with suppress(NotImplementedError):
            if not (is_weighted(site) or is_masked(site)):
                return draw_unconstrained(site["fn"])
        raise ImproperPrior(
            f"The prior of the site {site['name']!r} is improper, scaled or masked, or has no "
            "sampler."
        )

    rows = torch.zeros(number, dtype=torch.float64)
    z = map_rows(lambda _: {"z": joint.assemble(choose)}, rows, seed)["z"]
    for name, latent in joint.latents.items():
        if not z[:, latent.span].isfinite().all():
            raise ImproperPrior(f"The prior of the site {name!r} has draws that overflow.")
    return z


def finite_points(joint: LogJoint, seed: int, values: Mapping[str, Any] | None = None) -> Tensor:
    """Three points at which to verify a build; the model is validated at the first."""
    with torch.no_grad():
        first, trace = finite_point(joint, seed, values or {})
        check_model(joint, first, trace)
        found, generator, radius = [first], torch.Generator().manual_seed(seed), 1.0
        while len(found) < 3:
            z = first + _uniform((joint.size,), radius, generator)
            if joint(z).isfinite() or radius < 1e-9:
                found.append(z)
            else:
                radius /= 2
    return torch.stack(found)


def finite_point(joint: LogJoint, seed: int, values: Mapping[str, Any]) -> tuple[Tensor, Trace]:
    """The first point found that has these values and a finite density, with its scored trace."""
    is_all_given, tried = values.keys() >= joint.latents.keys(), []
    rejections = Rejections()
    for z, prior_seed in islice(_candidates(joint, seed), 1 if is_all_given else _MOST_TRIED):
        with rejections:
            if (z := _placed(joint, z, values, prior_seed)).isfinite().all():
                if joint.total(trace := joint.scored(z, seed=2)).isfinite():
                    return z, trace
                tried.append(z)
    if rejections and not tried:
        raise rejections[0]
    where = "at the init_values" if is_all_given else f"at any of {_MOST_TRIED} points"
    raise BadStart(
        f"The model's density is not finite {where}. {density_fault(joint, tried[:16])} Check "
        f"the data for NaN or impossible values, or pass {'other ' if values else ''}init_values."
    )


def starting_points(
    joint: LogJoint,
    density: Callable[[Tensor], tuple[Tensor, Tensor]],
    proposed: Tensor,
    known: Tensor,
    seed: int,
    values: Sequence[Mapping[str, Any]] = (),
) -> Tensor:
    """The proposed points. Each bad one is drawn again, ever closer to a known good one.

    A chain that has `values` keeps them, and so needs a known point of its own.
    """

    def are_bad(z: Tensor) -> Tensor:
        value, gradient = density(z)
        return ~(value.isfinite() & gradient.isfinite().all(-1))

    generator = torch.Generator().manual_seed(seed)
    z, known = proposed.clone(), known.repeat(len(proposed), 1)
    is_bad, is_given = are_bad(z), torch.zeros_like(z, dtype=torch.bool)
    for chain in is_bad.nonzero()[:, 0].tolist() if values else ():
        with _naming(chain), torch.no_grad():
            known[chain] = finite_point(joint, seed, values[chain])[0]
        for name in values[chain]:
            is_given[chain, joint.latents[name].span] = True
    for attempt in range(100):
        if not is_bad.any():
            return z
        centre, radius = (0.0, 2.0) if attempt < 20 else (known, 2 * 0.75 ** (attempt - 20))
        moved = (centre + _uniform(z.shape, radius, generator).to(z.device)).to(z.dtype)
        z[is_bad] = torch.where(is_given, known, moved)[is_bad]
        is_bad = are_bad(z)
    raise ValueError(
        f"The model's gradient is not finite at any start tried. "
        f"{gradient_fault(joint, z[is_bad.int().argmax()])}A common cause is torch.where or a mask "
        "around an expression that is NaN or infinite where it is not selected."
        + (" The init_values may also lie on a cusp." if values else "")
    )


@contextmanager
def _naming(chain: int) -> Iterator[None]:
    try:
        yield
    except BadStart as error:
        raise BadStart(f"Chain {chain} cannot start. {error}") from None
