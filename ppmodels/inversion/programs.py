"""Many forward runs of a Pyro program that is written for one: by `vmap`, or in a loop."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from typing import Any, NamedTuple

import numpy as np
import pyro
import torch
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.distributions import Distribution

from ppmodels.inference.model.batching import from_tape
from ppmodels.inference.model.draws import DrawLatents
from ppmodels.inference.model.isolation import isolated
from ppmodels.inference.model.sites import Site, batch_shape
from ppmodels.inversion.seeding import seeded

Values = dict[str, Tensor]
Sites = dict[str, Site]
Reader = Callable[[Sites], Values]  # what to keep of a run

RETURNED = "_RETURN"  # Pyro's name for what a model returns
_FEW, _AT_ONCE = 16, 2000  # runs


class Request(NamedTuple):
    """One kind of run."""

    read: Reader
    redrawn: Sequence[str] = ()  # even if the model observes them
    until: Sequence[str] = ()  # the sites after which the model is stopped
    choose: Callable[[Site], Tensor | None] | None = None  # values for the other latents


class Runs(NamedTuple):
    values: Values  # of the runs that ended, on a first axis
    ended: list[int]
    errors: list[Exception]


class _Enough(BaseException):
    """Not an Exception, which a model might catch."""


class _Forward(Messenger):
    def __init__(self, request: Request, given: Values, sites: Sites) -> None:
        super().__init__()
        self.request, self.given, self.sites = request, given, sites

    def _pyro_sample(self, msg: Site) -> None:
        name, fn = msg["name"], msg["fn"]
        if msg["infer"].get("_deterministic") or site_is_subsample(msg):
            return
        if name in self.given:
            msg["value"] = self.given[name]
        elif name in self.request.redrawn and msg["value"] is not None:
            if isinstance(fn, Distribution):  # the data may have set the shape
                msg["value"] = torch.as_tensor(msg["value"])
                msg["fn"] = fn.expand(batch_shape(msg))
            msg["value"], msg["is_observed"], msg["done"] = None, False, False
        if msg["value"] is None and self.request.choose:
            msg["value"] = self.request.choose(msg)

    def _pyro_post_sample(self, msg: Site) -> None:
        if site_is_subsample(msg):
            return
        if msg["name"] in self.sites:
            raise ValueError(f"The model has two sites that are named {msg['name']!r}.")
        self.sites[msg["name"]] = dict(msg)
        if self.request.until and all(name in self.sites for name in self.request.until):
            raise _Enough


class Program:
    """A model with its arguments."""

    def __init__(
        self, model: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any] | None
    ) -> None:
        self.model, self.args, self.kwargs = model, tuple(args), dict(kwargs or {})
        self._parameters = pyro.get_param_store().get_state()

    @contextmanager
    def context(self, seed: int) -> Iterator[Callable[[], bool]]:
        """Where it runs: apart from the caller's handlers, parameters and random numbers.

        The function says whether any of those numbers have come from outside torch.
        """
        with (
            isolated(seed=seed),
            pyro.get_param_store().scope(self._parameters),
            seeded((self.model, self.args, self.kwargs), seed) as has_drawn,
        ):
            yield has_drawn

    def once(
        self, request: Request, given: Values, sites: Sites | None = None, plate: Any = None
    ) -> Sites:
        """The sites of one run, inside `context`. They are put into `sites` as the run goes on."""
        run = _Forward(request, given, {} if sites is None else sites)
        with DrawLatents(), run, suppress(_Enough):
            with plate or nullcontext():
                returned = self.model(*self.args, **self.kwargs)
            if RETURNED in request.redrawn:
                pyro.deterministic(RETURNED, torch.as_tensor(returned))
        return run.sites

    def each(self, request: Request, given: Values, count: int, seed: int) -> Runs:
        """One run after another. A run that raises an error is left out."""
        found, ended = [], []
        errors: list[Exception] = []
        with self.context(seed):
            for row in range(count):
                try:
                    values = request.read(self.once(request, {k: x[row] for k, x in given.items()}))
                except Exception as error:
                    errors.append(error if not errors else error.with_traceback(None))
                else:  # copies, since a simulator may write every result into one array
                    found.append({name: x.detach().clone()[None] for name, x in values.items()})
                    ended.append(row)
        return Runs(joined(found), ended, errors)

    def together(self, request: Request, given: Values, count: int, seed: int) -> Runs:
        """All at once; or one after another, if that raises an error."""
        with suppress(Exception), self.context(seed):
            return Runs(self._by_vmap(request, given, count), list(range(count)), [])
        return self.each(request, given, count, seed)

    def suits_vmap(self, request: Request, given: Values) -> bool:
        """Not if it draws from NumPy or the like, which would give every row the same noise."""
        some, results = {name: x[[0, -1]] for name, x in given.items()}, []
        with suppress(Exception):
            for _ in range(2):  # a generator that the model makes afresh shows as a difference
                with self.context(0) as has_drawn:
                    results.append(self._by_vmap(request, some, 2).values())
                    if has_drawn():
                        return False
            return all(a.nan_to_num().equal(b.nan_to_num()) for a, b in zip(*results, strict=True))
        return False

    def many(self, request: Request, given: Values, count: int, seed: int) -> Runs:
        run = self.together if count > _FEW and self.suits_vmap(request, given) else self.each
        return run(request, given, count, seed)

    def _by_vmap(self, request: Request, given: Values, count: int) -> Values:
        def one(_: Tensor, row: Values) -> Values:
            return request.read(self.once(request, row))

        # Under `vmap` itself, a simulator that catches errors would take ours for its own.
        found = from_tape(one, torch.zeros(count), given, together=_AT_ONCE)
        return {name: x.detach() for name, x in found.items()}


def as_tensor(value: Any) -> Tensor:
    """Plain numbers keep all their digits."""
    return value.detach().cpu() if isinstance(value, Tensor) else torch.tensor(np.array(value))


def unpadded(rows: Tensor, shape: Sequence[int]) -> Tensor:
    """Without the axes of length 1 that `Predictive` puts between the rows and a site's shape."""
    padding = rows.shape[1 : max(rows.ndim - len(shape), 0)]
    return rows.flatten(0, len(padding)) if set(padding) == {1} else rows


def joined(parts: Sequence[Values]) -> Values:
    """The rows of one part after another."""
    parts = [part for part in parts if part]
    for name in parts[0] if parts else ():
        if len(shapes := {tuple(part[name].shape[1:]) for part in parts}) > 1:
            raise ValueError(
                f"The site {name!r} changes shape between simulations, as from {min(shapes)} to "
                f"{max(shapes)}. Pad it, or summarise it in the model with pyro.deterministic."
            )
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]} if parts else {}
