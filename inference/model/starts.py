"""Find points at which a model's density is finite, and report a model that has none."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import chain, count, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution, Independent

from .batching import map_rows
from .bijections import support_of
from .checks import check_model
from .draws import draw, draw_unconstrained
from .isolation import isolated
from .joint import LogJoint
from .sites import Site, is_masked, is_weighted, sample_sites

Start = Callable[[int], Mapping[str, Tensor]]  # from a seed to values for some of the sites

_RADII = (2.0, 0.5, 2.0, 5.0, 2.0, 0.1, 12.0)


def _uniform(shape: tuple[int, ...], radius: float, generator: torch.Generator) -> Tensor:
    return radius * (2 * torch.rand(shape, generator=generator, dtype=torch.float64) - 1)


def _given(joint: LogJoint, site: Site, value: Any) -> Tensor:
    value = torch.as_tensor(value, dtype=torch.float64)
    try:
        value = value.expand(site["fn"].shape())
    except RuntimeError:
        shapes = f"{tuple(value.shape)}, but the site has {tuple(site['fn'].shape())}"
        raise ValueError(f"The initial value of {site['name']!r} has shape {shapes}.") from None
    support = support_of(site["fn"])
    if not (support.check(value).all() and joint.bijection(site).inv(value).isfinite().all()):
        raise ValueError(f"The initial value of {site['name']!r} is not inside its support.")
    return value


def _check_names(joint: LogJoint, values: Mapping[str, Any]) -> None:
    if unknown := sorted(set(values) - set(joint.latents)):
        raise ValueError(
            f"The model has no latent site {unknown[0]!r}; it has {list(joint.latents)}."
        )


def _placed(
    joint: LogJoint, z: Tensor, values: Mapping[str, Any], prior_seed: int | None = None
) -> Tensor:
    """z with some sites moved to given values and, if there is a seed, the rest to prior draws."""
    _check_names(joint, values)

    def choose(site: Site) -> Tensor:
        if site["name"] in values:
            return _given(joint, site, values[site["name"]])
        if prior_seed is not None:
            with suppress(NotImplementedError, RuntimeError):  # improper, or ill-formed here
                return draw(site["fn"])
        latent = joint.latents[site["name"]]
        return joint.bijection(site)(z[latent.span].view(latent.shape))

    return joint.unconstrain(choose, prior_seed) if values or prior_seed is not None else z


def _candidates(joint: LogJoint, seed: int, values: Mapping[str, Any]) -> Iterator[Tensor]:
    """Endless points to try: uniform boxes of several sizes, and draws from the prior."""
    generator = torch.Generator().manual_seed(seed)
    for turn in count():
        for radius in _RADII:
            yield _placed(joint, _uniform((joint.size,), radius, generator), values)
        yield _placed(joint, _uniform((joint.size,), 2, generator), values, seed + turn)


def first_points(joint: LogJoint, chains: int, seed: int, values: Mapping[str, Any]) -> Tensor:
    """A start for each chain: the given values, and uniform on (−2, 2) for the rest."""
    z = _uniform((chains, joint.size), 2, torch.Generator().manual_seed(seed + 1))
    return torch.stack([_placed(joint, row, values) for row in z])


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
            return _given(joint, site, proposed[site["name"]])
        return _median(site["fn"]) if site["name"] in held else draw(site["fn"])

    points = []
    for own in np.random.default_rng(seed).integers(2**31, size=number).tolist():
        proposed = start(own) if start else {}
        _check_names(joint, proposed)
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
    found: list[Tensor] = []
    tried = islice(_candidates(joint, seed, values or {}), 200)
    first = next(tried)
    with torch.no_grad():
        for z in chain([first], tried):
            if z.isfinite().all() and joint.total(trace := joint.scored(z, seed=2)).isfinite():
                found.append(z)
                break
        if not found:
            raise _no_finite_point(joint, first)
        check_model(joint, found[0], trace)
        generator, radius = torch.Generator().manual_seed(seed), 1.0
        while len(found) < 3:
            z = found[0] + _uniform((joint.size,), radius, generator)
            if joint(z).isfinite() or radius < 1e-9:
                found.append(z)
            else:
                radius /= 2
    return torch.stack(found)


def _no_finite_point(joint: LogJoint, z: Tensor) -> ValueError:
    problem = "The model's density was not finite at any of 200 points."
    advice = "Check the data for NaN or impossible values, or pass init_values."
    try:
        sites = sample_sites(joint.scored(z, validate=True))
    except ValueError as error:
        return ValueError(f"{problem} {advice} {error}")
    names = [name for name, site in sites.items() if not site["log_prob"].isfinite().all()]
    return ValueError(f"{problem} At the first, it failed at the sites {names}. {advice}")


def starting_points(
    density: Callable[[Tensor], tuple[Tensor, Tensor]],
    proposed: Tensor,
    known: Tensor,
    seed: int,
    given: Collection[slice] = (),
) -> Tensor:
    """The proposed points. Each bad one is drawn again, ever closer to a known good one.

    In the `given` spans, which hold the user's own values, it is moved right onto the known one.
    """
    generator = torch.Generator().manual_seed(seed)
    z = proposed.clone()
    for attempt in range(100):
        values, gradients = density(z)
        is_bad = ~(values.isfinite() & gradients.isfinite().all(-1))
        if not is_bad.any():
            return z
        centre, radius = (0.0, 2.0) if attempt < 20 else (known, 2 * 0.75 ** (attempt - 20))
        z[is_bad] = (centre + _uniform(z.shape, radius, generator).to(z.device))[is_bad].to(z.dtype)
        for span in given:
            z[is_bad, span] = known[span].to(z.dtype)
    raise ValueError(
        "The model's gradient is not finite at any start tried. A common cause is torch.where "
        "or a mask around an expression that is NaN or infinite where it is not selected."
        + (" The init_values may also lie on a cusp." if given else "")
    )
