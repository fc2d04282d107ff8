"""Sum out discrete latents by variable elimination (Obermeyer et al. 2019), and draw them back.

A weight w on a discrete site repeats the whole sum over it: Σ terms becomes w log Σ exp(terms / w).
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
from pyro.ops import packed
from pyro.poutine import Trace
from torch import Tensor

from .log_prob import without_nan
from .sites import Site, is_counted, is_enumerated, is_masked, is_weighted, plates, sample_sites


class Term(NamedTuple):
    """The summed log probability of some sites. Pyro's packed tensors name their axes."""

    log_prob: Tensor
    plates: frozenset[str]  # their symbols
    sites: frozenset[str]


class Elimination:
    """Sums the discrete sites out of `log_probs`, which are those of some sites of a scored trace.

    `terms` is what remains: a term for each set of sites that discrete latents tie together.
    """

    def __init__(self, trace: Trace, log_probs: Mapping[str, Tensor] | None = None) -> None:
        if log_probs is None:
            log_probs = {name: site["log_prob"] for name, site in sample_sites(trace).items()}
        trace.symbolize_dims()
        self._trace = trace
        sites: list[Site] = [trace.nodes[name] for name in log_probs]
        self.terms = [self._term(site, log_probs[site["name"]]) for site in sites]
        self._plates = {_symbol(s): _plate_symbols(s) for s in sites if is_enumerated(s)}
        self._conditionals: list[tuple[Site, Tensor]] = []
        for site in _order(list(filter(is_enumerated, sites)), self.terms):
            self._sum_out(site)

    def total(self) -> Tensor:
        return torch.stack([term.log_prob.sum() for term in self.terms]).sum()

    def by_plate(self, term: Term) -> Tensor:
        """The term's log probability, with each axis where its plate has it."""
        return packed.unpack(term.log_prob, self._trace.symbol_to_dim)

    def draw(self) -> dict[str, Tensor]:
        """The discrete sites, jointly, given the data and the continuous latents."""
        indices: dict[str, Tensor] = {}
        values = {}
        for site, table in reversed(self._conditionals):
            for symbol in indices.keys() & set(_axes(table)):
                table = packed.gather(table, indices[symbol], symbol)
            support, symbol = site["fn"].enumerate_support(expand=False), _symbol(site)
            index = torch.zeros((), dtype=torch.int64)
            if symbol in _axes(table):
                gumbel = -(-torch.rand_like(table).log()).log()
                chosen = (table + gumbel).argmax(_axes(table).index(symbol))
                indices[symbol] = _named(chosen, _axes(table).replace(symbol, ""))
                index = packed.unpack(indices[symbol], self._trace.symbol_to_dim)
            sizes = {f.dim: f.size for f in site["cond_indep_stack"] if f.vectorized}
            shape = [sizes.get(dim, 1) for dim in range(min(sizes, default=0), 0)]
            event = site["fn"].event_shape
            chosen = support.reshape(-1, *event).index_select(0, index.expand(shape).flatten())
            values[site["name"]] = chosen.view((*shape, *event))
        return values

    def at(self, states: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Each site's whole log probability if the discrete sites have these values."""
        sites, is_chosen, totals = sample_sites(self._trace), {}, {}
        for name, state in states.items():
            is_same, event = sites[name]["value"] == state, sites[name]["fn"].event_shape
            is_same = is_same.flatten(-len(event)).all(-1) if event else is_same
            is_chosen[_symbol(sites[name])] = is_same
        for name, site in sites.items():
            log_prob = site["log_prob"]
            for dim, symbol in site["infer"]["_dim_to_symbol"].items():
                if symbol in is_chosen and -dim <= log_prob.ndim and log_prob.shape[dim] > 1:
                    log_prob = torch.where(is_chosen[symbol], log_prob, 0).sum(dim, keepdim=True)
            totals[name] = log_prob.sum()
        return totals

    def _term(self, site: Site, log_prob: Tensor) -> Term:
        symbols = site["infer"]["_dim_to_symbol"]
        if is_enumerated(site) and is_masked(site):  # a masked row must add up to 1, and count 0
            each = -math.log(len(site["value"])) * site["scale"]
            log_prob = torch.where(is_counted(site), log_prob, each)
        if others := [dim for dim in range(-log_prob.ndim, 0) if dim not in symbols]:
            log_prob = log_prob.sum(others, keepdim=True)
        return Term(packed.pack(log_prob, symbols), _plate_symbols(site), frozenset([site["name"]]))

    def _sum_out(self, site: Site) -> None:
        symbols, symbol = site["infer"]["_dim_to_symbol"], _symbol(site)
        own = self._plates[symbol]
        tied = [t for t in self.terms if symbol in _axes(t.log_prob) or site["name"] in t.sites]
        parts = [self._within(own, term, site) for term in tied]
        if is_weighted(site):
            weight = torch.as_tensor(site["scale"], dtype=torch.float64)
            *parts, weight = packed.broadcast_all(*parts, packed.pack(weight, symbols))
        parts = packed.broadcast_all(*parts)
        axes, table = _axes(parts[0]), without_nan(sum(parts[1:], parts[0]))
        if is_weighted(site):
            table = table / torch.where(weight > 0, weight, 1)
        self._conditionals.append((site, _named(table, axes)))
        summed = table
        if symbol in axes:
            summed = table.logsumexp(axes.index(symbol))
        if is_weighted(site):
            summed = summed * (weight.select(axes.index(symbol), 0) if symbol in axes else weight)
        names = frozenset().union(*(term.sites for term in tied))
        self.terms = [term for term in self.terms if not term.sites <= names]
        self.terms.append(Term(_named(summed, axes.replace(symbol, "")), own, names))

    def _within(self, own: frozenset[str], term: Term, site: Site) -> Tensor:
        """The term, summed over the plates that lie inside the site's own."""
        axes = _axes(term.log_prob)
        if not own <= term.plates or any(not self._plates.get(x, own) <= own for x in axes):
            raise ValueError(
                f"The discrete site {site['name']!r} cannot be summed out, because the sites "
                f"{sorted(term.sites)} use it outside its plates, or together with a discrete site "
                "of a plate that crosses them. Make one of those plates a Python loop."
            )
        if not (inner := [k for k, axis in enumerate(axes) if axis in term.plates - own]):
            return term.log_prob
        kept = "".join(axis for k, axis in enumerate(axes) if k not in inner)
        return _named(term.log_prob.sum(inner), kept)


def _order(sites: list[Site], terms: list[Term]) -> list[Site]:
    """The innermost plates first. Within them, whichever site is tied to the fewest others.

    Among equals the latest goes first, as in a backward pass. Weights nest only in that order.
    """
    waiting = {_symbol(s): s for s in sorted(sites, key=lambda site: len(plates(site)))[::-1]}
    if any(map(is_weighted, sites)):
        return list(waiting.values())
    depth = {symbol: len(plates(site)) for symbol, site in waiting.items()}
    ties: dict[str, set[str]] = {symbol: set() for symbol in waiting}
    for term in terms:
        for symbol in (together := ties.keys() & set(_axes(term.log_prob))):
            ties[symbol] |= together
    order = []
    while waiting:
        chosen = min(waiting, key=lambda symbol: (-depth[symbol], len(ties[symbol])))
        for symbol in ties[chosen] - {chosen}:
            ties[symbol] = (ties[symbol] | ties[chosen]) - {chosen}
        order.append(waiting.pop(chosen))
    return order


def _symbol(site: Site) -> str:
    return site["infer"]["_enumerate_symbol"]


def _plate_symbols(site: Site) -> frozenset[str]:
    return frozenset(site["infer"]["_dim_to_symbol"][dim] for dim in plates(site))


def _axes(table: Tensor) -> str:
    return table._pyro_dims  # type: ignore[attr-defined]


def _named(table: Tensor, axes: str) -> Tensor:
    table._pyro_dims = axes  # type: ignore[attr-defined]
    return table
