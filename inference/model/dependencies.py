"""Which sites each site of a model depends on, found by following tensors through one run."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.distributions import Distribution, Transform
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from .sites import Site, is_deterministic

Parents = dict[str, frozenset[str]]

_READ_BY_PYTHON = {"__bool__", "__int__", "__float__", "__index__", "item", "tolist", "numpy"}


class _Provenance(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.sources = WeakIdKeyDictionary()
        self.read: frozenset[str] = frozenset()  # whatever follows may depend on these

    def of(self, *things: Any) -> frozenset[str]:
        found: set[str] = set()
        for x in tree_leaves(things):
            if isinstance(x, Tensor):
                found.update(self.sources.get(x, ()))
            elif isinstance(x, Distribution | Transform):
                found.update(self.of({k: v for k, v in vars(x).items() if k != "_inv"}))
        return frozenset(found)

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result, name = func(*args, **(kwargs or {})), getattr(func, "__name__", "")
        takes_shape_only = name.endswith("_like") or name in ("new_zeros", "new_ones", "new_full")
        if not takes_shape_only and (sources := self.of(args, kwargs)):
            if name in _READ_BY_PYTHON:
                self.read |= sources
            for x in tree_leaves(args[0] if name == "__setitem__" else result):
                if isinstance(x, Tensor):
                    self.sources[x] = sources
        return result


class _Recorder(Messenger):
    def __init__(self, provenance: _Provenance) -> None:
        super().__init__()
        self.provenance = provenance
        self.parents: Parents = {}

    def _pyro_post_sample(self, msg: Site) -> None:
        if site_is_subsample(msg):
            return
        self.parents[msg["name"]] = self.provenance.of(msg["fn"]) | self.provenance.read
        if not is_deterministic(msg):
            msg["value"] = msg["value"].clone()
            self.provenance.sources[msg["value"]] = frozenset([msg["name"]])


@contextmanager
def finding_parents() -> Iterator[Parents]:
    """Fills in each site's parents as the model runs. Deterministic sites are looked through."""
    with _Provenance() as provenance, _Recorder(provenance) as recorder:
        yield recorder.parents
