"""Chains as plain values and tensors, from which they go on exactly where they stopped."""

import copy
import pkgutil
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import import_module
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from .. import samplers
from ..compiler.contract import State
from ..density.backends import rebuilt
from ..density.noncentring import NoncentredJoint
from ..files.values import is_savable
from ..model.joint import LogJoint
from ..samplers import metric
from ..samplers.base import Sampler
from ..samplers.driver import Chains

Record = dict[str, Any]

_OURS = "ppmodels"


@dataclass(frozen=True)
class Snapshot:
    """Its fields are keys of the saved format. Nothing is compiled until it is resumed."""

    sampler: Record
    state: Record
    streams: np.ndarray
    backend: str
    points: Tensor  # at which the density was verified, and so built
    noncentred: Record | None = None  # the "sites", and what was "learnt" of them

    @classmethod
    def of(cls, chains: Chains) -> Self:
        density, sampler = chains.density, describe(chains.sampler)
        state, places = _plain(chains.state), chains.streams.places()
        for name in chains.sampler.scratch:
            del state["fields"][name]
        noncentred = None
        if isinstance(joint := density.source[0], NoncentredJoint):
            noncentred = {"sites": list(joint.spans), "learnt": joint.learnt.cpu()}
        return cls(sampler, state, places, density.backend, density.source[1].cpu(), noncentred)

    def resumed(self, joint: LogJoint, given: Sampler | None = None) -> Chains:
        if self.noncentred:
            joint = NoncentredJoint(joint, self.noncentred["sites"], self.points)
            joint.learnt.copy_(self.noncentred["learnt"])
        sampler, density = self._sampler(given), rebuilt((joint, self.points), self.backend)
        chains = Chains(density, sampler, self.state["fields"]["position"])
        fields = self.state["fields"] | {
            k: _plain(getattr(chains.state, k)) for k in sampler.scratch
        }
        chains.state = _restored(self.state | {"fields": fields}, chains.state, sampler)
        chains.streams.move_to(self.streams)
        return chains

    def hand_over(self, chains: Chains) -> None:
        """Give other chains what the warm-up of these has learnt. Spare ones repeat the first."""
        state, saved = chains.state, self.state["fields"]
        rows = torch.arange(len(state.position)) % len(self.streams)

        def fitted(x: Tensor) -> Tensor:
            return x[rows].to(state.position.device)

        learnt = {}
        for name in chains.sampler.adapted:
            if name not in saved:
                raise _other_state(chains.sampler)
            part = _restored(saved[name], getattr(state, name), chains.sampler)
            learnt[name] = tree_map(fitted, part)
        chains.set(**learnt)

    def is_of(self, sampler: Sampler) -> bool:
        return self.sampler["name"] == type(sampler).__qualname__

    def _sampler(self, given: Sampler | None) -> Sampler:
        """With the saved settings, some of which the warm-up may have chosen."""
        name, module = self.sampler["name"], self.sampler["module"]
        if given is not None and not self.is_of(given):
            given = None  # a warm-up may hand over to a sampler of another class
        for file in pkgutil.iter_modules(samplers.__path__):  # a new process has imported few
            import_module(f"{samplers.__name__}.{file.name}")
        kinds = [k for k in _subclasses(Sampler) if (k.__qualname__, _home(k)) == (name, module)]
        if given is None and (not kinds or self.sampler["withheld"]):
            raise ValueError(
                f"This run was drawn by {name}, whose code a file cannot hold. To draw more, pass "
                f"it again: pp.Posterior.load(path, model, ..., sampler={name}(...))."
            )
        # A notebook may have defined the class several times.
        sampler = object.__new__(kinds[-1]) if given is None else copy.copy(given)
        vars(sampler).update(self.sampler["settings"])
        return sampler


class SavedChains:
    """Stands in for the chains of a loaded run."""

    def __init__(self, snapshot: Snapshot, joint: LogJoint, sampler: Sampler | None) -> None:
        self.snapshot, self._joint, self._sampler = snapshot, joint, sampler
        self._resumed: Chains | None = None

    def fork(self) -> Chains:
        self._resumed = self._resumed or self.snapshot.resumed(self._joint, self._sampler)
        return self._resumed.fork()


def describe(sampler: Sampler) -> Record:
    """Its class, its plain settings, and the names of those that a file cannot hold."""
    settings = {k: x for k, x in vars(sampler).items() if _is_plain(x)}
    withheld = sorted(vars(sampler).keys() - settings.keys())
    kind = type(sampler)
    return {
        "name": kind.__qualname__,
        "module": _home(kind),
        "settings": settings,
        "withheld": withheld,
    }


def _is_plain(value: Any) -> bool:
    return is_savable(value) and not hasattr(value, "_fields")  # it would come back a bare tuple


def _home(kind: type) -> str:
    """Our own samplers are free to move between files."""
    return _OURS if kind.__module__.startswith(f"{_OURS}.") else kind.__module__


def _subclasses(kind: Any) -> Iterator[type[Sampler]]:
    for child in kind.__subclasses__():
        yield child
        yield from _subclasses(child)


def _plain(state: State) -> Any:
    if isinstance(state, Tensor):
        return state.cpu()
    fields = {name: _plain(part) for name, part in zip(state._fields, state, strict=True)}
    return {"kind": type(state).__name__, "fields": fields}


def _restored(saved: Any, first: State, sampler: Sampler) -> State:
    """A part of a state, given its first value. A warm-up may have put another kind there."""
    if isinstance(saved, Tensor):
        return saved
    homes = (metric, sys.modules.get(type(sampler).__module__))
    for kind in (type(first), *(getattr(home, saved["kind"], None) for home in homes)):
        fields = getattr(kind, "_fields", ())
        if kind and set(fields) == set(saved["fields"]) and kind.__name__ == saved["kind"]:
            parts = {k: (saved["fields"][k], getattr(first, k, None)) for k in fields}
            return kind(**{k: _restored(*part, sampler) for k, part in parts.items()})
    raise _other_state(sampler)


def _other_state(sampler: Sampler) -> ValueError:
    return ValueError(
        f"{type(sampler).__name__} no longer has the state that it had in that run, so those "
        "chains cannot go on. Their draws can still be used."
    )
