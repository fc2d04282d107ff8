"""The log likelihood of each observation, whose sum is the model's."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..model.batching import map_rows
from ..model.enumeration import Elimination
from ..model.joint import LogJoint
from ..model.sites import Site, batch_shape, is_conditioned, is_data, is_factor, sample_sites


class _Term(NamedTuple):
    """The log likelihood of one site, or of several that a summed-out latent ties together."""

    sites: list[Site]
    log_prob: Tensor

    @property
    def frames(self) -> frozenset[tuple[str, int]]:
        """The plates that all its sites share, with the turn of any that is a Python loop."""
        each = ({(f.name, f.counter) for f in site["cond_indep_stack"]} for site in self.sites)
        return frozenset(set.intersection(*each))


class Pointwise:
    """Sorts a model's likelihood into named arrays, with one element for each observation.

    An array is named after its observed site. A `factor` is added to the site whose plates it
    shares, and in a plate of its own keeps its name. `caveats` says what is in no array.

    A summed-out latent may tie all the observations together. Their one value is of no use for
    leaving some out, and is given only if `takes_total`.
    """

    def __init__(self, joint: LogJoint, example: Tensor, takes_total: bool = False) -> None:
        self._joint, self._takes_total = joint, takes_total
        conditioned = [k for k, site in joint.sites.items() if is_conditioned(site)]
        parents = joint.parents() if conditioned else {}
        unknown = joint.summed_out | set(joint.latents)
        self._constants = {k for k in conditioned if not parents[k] & unknown}  # pinned parameters
        self.caveats = self._arrays(next(joint.pieces()), example)[1]

    def __call__(self, z: Tensor, seed: int = 0) -> dict[str, Tensor]:
        """Each array at each row of z."""
        parts = [
            map_rows(lambda point, piece=piece: self._arrays(piece, point)[0], z, seed)  # type: ignore[misc]
            for piece in self._joint.pieces()
        ]
        if len(parts) == 1:
            return parts[0]
        return {name: torch.cat([part[name] for part in parts], 1) for name in parts[0]}

    def at(self, z: Tensor) -> dict[str, Tensor]:
        """The arrays at one point; of a long table, for its first rows."""
        return self._arrays(next(self._joint.pieces()), z)[0]

    def _arrays(self, joint: LogJoint, z: Tensor) -> tuple[dict[str, Tensor], list[str]]:
        of_data: dict[str, _Term] = {}
        of_factors: dict[str, _Term] = {}
        for term in _terms(joint, z):
            data = [s for s in term.sites if is_data(s) and s["name"] not in self._constants]
            if data and not _is_separable(term, data, joint, self._takes_total):
                return {}, [
                    "The log likelihood is left out: summing out the discrete latents ties the "
                    "observations together, so they have none of their own."
                ]
            if data:
                shape, log_prob = batch_shape(joint.sites[data[0]["name"]]), term.log_prob
                is_tied = len(term.sites) > 1 and log_prob.numel() == shape.numel()
                of_data[data[0]["name"]] = term._replace(
                    log_prob=log_prob.reshape(shape) if is_tied else log_prob
                )
            elif factors := [site["name"] for site in term.sites if is_factor(site)]:
                of_factors[factors[0]] = term

        arrays, loose = {name: term.log_prob for name, term in of_data.items()}, []
        for name, factor in of_factors.items():
            has_rows = bool(factor.frames) or factor.log_prob.numel() > 1
            hosts = [
                host
                for host, term in of_data.items()
                if (term.frames, term.log_prob.shape) == (factor.frames, factor.log_prob.shape)
            ]
            if has_rows and len(hosts) == 1:
                arrays[hosts[0]] = arrays[hosts[0]] + factor.log_prob
            elif factor.frames or (has_rows and not of_data):
                arrays[name] = factor.log_prob
            else:
                loose.append(name)
        caveat = (
            f"The factors {loose} are in no plate, so they count as prior, and are left out of the "
            "log likelihood. If one belongs to the rows, put it, unsummed, in their plate."
        )
        return arrays, [caveat] if loose and arrays else []


def _terms(joint: LogJoint, z: Tensor) -> list[_Term]:
    trace = joint.scored(z)
    sites = sample_sites(trace)
    if not joint.enumerates:
        return [_Term([site], site["log_prob"]) for site in sites.values()]
    with joint.context(z):
        summed = Elimination(trace)
    terms = []
    for term in summed.terms:
        tied = [site for name, site in sites.items() if name in term.sites]
        is_plain = len(tied) == 1 and tied[0]["is_observed"]
        terms.append(_Term(tied, tied[0]["log_prob"] if is_plain else summed.by_plate(term)))
    return terms


def _is_separable(term: _Term, data: list[Site], joint: LogJoint, takes_total: bool) -> bool:
    if len(term.sites) == 1:
        return True
    is_one_observation = sum(batch_shape(joint.sites[s["name"]]).numel() for s in data) == 1
    has_prior = any(site["name"] in joint.latents for site in term.sites)
    return (bool(term.frames) or is_one_observation or takes_total) and not has_prior
