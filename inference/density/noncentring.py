"""A hierarchical model in coordinates that have no funnel, however much the data say.

Let a number be z = μ + s u, where its prior's location μ and scale s depend on other latents. Let
the rest of the model act on z about as one observation y of precision q would. Given μ and s,

    u = r (w + r q s (y − μ)),    r = 1 / √(1 + q s²),

makes w nearly standard normal. With q = 0 that is the usual non-centred form, and a large q leaves
z centred. Any q and y give the right posterior: they only decide how easy it is to sample. See
Christensen, Roberts and Sköld (2006).
"""

import copy
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor

from ..compiler.trace import adjustable, tracing
from ..compiler.trace.tracer import MAX_OPERATIONS
from ..errors import NotTraceable
from ..model.isolation import isolated
from ..model.joint import LogJoint
from ..model.location_scale import LocationScale, location_scale
from ..model.sites import Site, is_masked, is_weighted

_FEW_SITES = 50
_WRITTEN_OUT_UP_TO = 4  # unknowns; many small systems are slow to solve by a library call
_NUDGE = 1e-3  # of u, to take the slope of its prior


class Effects(NamedTuple):
    """Numbers z = location + scale × u, each under its prior given the numbers before it."""

    location: Tensor
    scale: Tensor
    u: Tensor
    slope: Tensor  # of the log prior, along u

    def width(self, learnt: Tensor) -> Tensor:
        """How far z moves with w."""
        return self.scale * _frame(self.location, self.scale, learnt)[0]

    def w(self, learnt: Tensor) -> Tensor:
        r, shift = _frame(self.location, self.scale, learnt)
        return self.u / r - shift


def _frame(location: Tensor, scale: Tensor, learnt: Tensor) -> tuple[Tensor, Tensor]:
    """r, and what is added to w."""
    precision, observation = learnt
    r = (1 + precision * scale.square()).rsqrt()
    return r, r * precision * scale * (observation - location)


def hierarchical_sites(joint: LogJoint, points: Tensor) -> list[str]:
    """The sites that can be non-centred, and whose prior's scale differs between two points."""
    if joint.spanning:
        return []
    names = list(joint.latents)[1:]
    first, second = (_scales(joint, z, names) if names else {} for z in points[:2])
    names = [k for k, scale in first.items() if k in second and not scale.equal(second[k])]
    if names and joint.enumerates:
        parents = joint.parents()
        return [name for name in names if not parents[name] & joint.summed_out]
    return names


def _plain_prior(site: Site) -> LocationScale | None:
    """Asked in every run of the model, since a branch may mask or scale the site."""
    return None if is_masked(site) or is_weighted(site) else location_scale(site["fn"])


def _scales(joint: LogJoint, z: Tensor, names: Collection[str]) -> dict[str, Tensor]:
    found = {}

    def note(site: Site) -> Tensor:
        value = joint.part(site, z)
        if site["name"] in names and value.numel() and (prior := _plain_prior(site)):
            found[site["name"]] = prior.scale
        return value

    joint.assemble(note, seed=0)
    return found


class NoncentredJoint(LogJoint):
    """The log joint as a function of w, which is z but for the numbers of some sites.

    Attributes:
        columns: Where those numbers lie in w and z.
        learnt: Their q and y, (2, number). A write into it changes every density built from this.
    """

    def __init__(self, joint: LogJoint, names: Collection[str], like: Tensor) -> None:
        vars(self).update(vars(joint))
        self.spans, count = {}, 0
        for name in names:
            self.spans[name] = slice(count, count := count + joint.latents[name].shape.numel())
        everything = torch.arange(joint.size)
        self.columns = torch.cat([everything[joint.latents[name].span] for name in names])
        # To begin with, as written where the scale is above 1, and non-centred below.
        self.learnt = torch.stack([like.new_ones(count), like.new_zeros(count)])

    def part(self, site: Site, z: Tensor) -> Tensor:
        w, prior = super().part(site, z), self._prior(site)
        if prior is None:
            return w
        learnt = adjustable(self.learnt[:, self.spans[site["name"]]], w).view(2, *w.shape)
        r, shift = _frame(prior.location, prior.scale, learnt)
        u = r * (w + shift)
        if prior.factor is not None:  # each number's location moves with those before it
            feedback = (r * r * learnt[0] * prior.scale)[..., None] * prior.factor.tril(-1)
            u = _solved(feedback + torch.eye(w.shape[-1]), u)
        site["noncentred"] = prior, u, r
        if prior.factor is None:
            return prior.location + prior.scale * u
        return prior.location + (prior.factor * u[..., None, :]).sum(-1)

    def _log_density(self, z: Tensor) -> Tensor:
        """These priors are taken from u, since a narrow one's z has lost the digits."""
        trace = self.scored(z)
        total = self.total(trace, lambda site: "noncentred" not in site)
        with self.context(z):
            for name in self.spans:
                site: Site = trace.nodes[name]
                if "noncentred" in site:
                    prior, u, r = site["noncentred"]
                    terms = (
                        prior.log_prob(u) + r.log() + torch.where(prior.scale > 0, 0, -torch.inf)
                    )
                    total = total + terms.sum(dtype=torch.float64)
        return total

    def to_model(self, w: Tensor, learnt: Tensor) -> tuple[Tensor, Tensor, Effects]:
        """The model's own z at w, the log Jacobian of that map, and the non-centred numbers."""
        twin, found = copy.copy(self), []
        twin.learnt = learnt

        def place(site: Site) -> Tensor:
            z = twin.part(site, w)
            if site["name"] in self.spans:
                found.append(_effects(z, *site.get("noncentred", ())[:2]))
            return z

        z = self.assemble(place, seed=0)
        effects = Effects(*(torch.cat(parts) for parts in zip(*found, strict=True)))
        return z, effects.width(learnt).log().nansum(), effects

    def unconstrain(self, choose: Callable[[Site], Tensor], seed: int | None = None) -> Tensor:
        return self.from_model(super().unconstrain(choose, seed))

    def from_model(self, z: Tensor) -> Tensor:
        """w at the model's own z."""
        own, learnt = z.cpu().double(), self.learnt.cpu().double()
        parts: dict[str, Tensor] = {}

        def place(site: Site) -> Tensor:
            value, name = LogJoint.part(self, site, own), site["name"]
            if prior := self._prior(site):
                gap = value - prior.location
                u = gap / prior.scale if prior.factor is None else _solved(prior.factor, gap)
                parts[name] = _effects(value, prior, u).w(learnt[:, self.spans[name]])
            return value

        w = self.assemble(place, seed=0)
        for name, part in parts.items():
            w[self.latents[name].span] = part
        return w.to(z)

    def is_too_large(self, w: Tensor) -> bool:
        """For the compiler. Each site adds some twenty operations, so a long loop's may not fit."""
        if len(self.spans) <= _FEW_SITES:
            return False
        with isolated(), tracing(skips_long=True) as tracer, suppress(NotTraceable, RuntimeError):
            self(tracer.variable(w)[0])
        return tracer.operations > MAX_OPERATIONS

    def _prior(self, site: Site) -> LocationScale | None:
        return _plain_prior(site) if site["name"] in self.spans else None


def _solved(triangle: Tensor, x: Tensor) -> Tensor:
    if x.shape[-1] > _WRITTEN_OUT_UP_TO:
        return torch.linalg.solve_triangular(triangle, x[..., None], upper=False)[..., 0]
    found: list[Tensor] = []
    for k, rest in enumerate(x.unbind(-1)):
        for j, known in enumerate(found):
            rest = rest - triangle[..., k, j] * known
        found.append(rest / triangle[..., k, k])
    return torch.stack(found, -1)


def _effects(z: Tensor, prior: LocationScale | None = None, u: Tensor | None = None) -> Effects:
    """Flattened. Without a prior, Python has taken another branch than before."""
    if prior is None or u is None:
        return Effects(*[torch.full((z.numel(),), torch.nan)] * 4)
    location = prior.location if prior.factor is None else z - prior.scale * u
    slope = (prior.log_prob(u + _NUDGE) - prior.log_prob(u - _NUDGE)) / (2 * _NUDGE)
    return Effects(*(x.expand(z.shape).flatten() for x in (location, prior.scale, u, slope)))
