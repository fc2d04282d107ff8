"""The kinds of site in a trace, and the wrappers around their distributions."""

from collections.abc import Iterator
from itertools import zip_longest
from typing import Any

import torch
from pyro.distributions import Delta, MaskedDistribution, TorchDistribution, Unit, constraints
from pyro.distributions.torch_distribution import ExpandedDistribution
from pyro.poutine import Trace, runtime
from pyro.poutine.condition_messenger import ConditionMessenger
from torch import Tensor
from torch.distributions import Distribution, Independent

Site = Any  # Pyro's message: a dict with "name", "fn", "value", "is_observed", …

WRAPPERS = (Independent, MaskedDistribution, ExpandedDistribution)


class _Bare(TorchDistribution):
    """Gives shapes to a user's distribution that has little more than `log_prob` and `sample`."""

    arg_constraints: dict[str, Any] = {}  # noqa: RUF012

    def __init__(self, given: Any, is_observed: bool) -> None:
        self.given = given
        super().__init__(event_shape=torch.Size() if is_observed else given().shape)

    @property
    def support(self) -> Any:
        return getattr(self.given, "support", constraints.real)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        return self.given(sample_shape) if sample_shape else self.given()

    def log_prob(self, value: Tensor) -> Tensor:
        log_prob = self.given.log_prob(value)
        return log_prob.sum() if self.event_shape else log_prob


def with_shapes(fn: Any, is_observed: bool = False) -> Distribution:
    return fn if isinstance(fn, Distribution) else _Bare(fn, is_observed)


def sample_sites(trace: Trace) -> dict[str, Site]:
    return {name: site for name, site in trace.nodes.items() if site["type"] == "sample"}


def is_deterministic(site: Site) -> bool:
    """Whether the site is a point mass: `pyro.deterministic`, or what a reparameteriser leaves."""
    return isinstance(unwrapped(site["fn"]), Delta)


def is_factor(site: Site) -> bool:
    return isinstance(unwrapped(site["fn"]), Unit)


def is_data(site: Site) -> bool:
    """Whether the site is a real observation: `factor` and `deterministic` only pose as one."""
    return site["is_observed"] and not is_deterministic(site) and not is_factor(site)


def is_conditioned(site: Site) -> bool:
    """Whether `poutine.condition` gave the site its value, and not `obs=`."""
    if "is_conditioned" in site["infer"]:
        return site["infer"]["is_conditioned"]
    for handler in runtime._PYRO_STACK:
        if isinstance(handler, ConditionMessenger):
            data = handler.data
            given = data.values() if not isinstance(data, Trace) else _values(data)
            if any(value is site["value"] for value in given):
                return True
    return False


def _values(trace: Trace) -> list[Tensor]:
    return [site["value"] for site in sample_sites(trace).values()]


def is_collapsed(site: Site) -> bool:
    """Whether `collapse_conjugate` has integrated a latent out of the site."""
    parent = getattr(unwrapped(site["fn"]), "parent", None)
    return type(parent).__module__ == "pyro.contrib.conjugate.infer"


def is_enumerated(site: Site) -> bool:
    return not site["is_observed"] and site["infer"].get("enumerate") is not None


def plates(site: Site) -> dict[int, str]:
    """The name of each batch dimension, counted from the right, that a plate declares."""
    return {frame.dim: frame.name for frame in site["cond_indep_stack"] if frame.vectorized}


def batch_shape(site: Site) -> torch.Size:
    """The shape of the site's log probability."""
    fn, shape = site["fn"], site["value"].shape
    return broadcast(fn.batch_shape, shape[: max(len(shape) - len(fn.event_shape), 0)])


def broadcast(*shapes: tuple[int, ...]) -> torch.Size:
    """`torch.broadcast_shapes` would spend half a second on an import, and NumPy's has 32 axes."""
    axes = [set(sizes) - {1} for sizes in zip_longest(*map(reversed, shapes), fillvalue=1)]
    if any(len(sizes) > 1 for sizes in axes):
        raise ValueError(f"The shapes {[tuple(shape) for shape in shapes]} do not broadcast.")
    return torch.Size(max(sizes, default=1) for sizes in reversed(axes))


def layers(fn: Distribution) -> Iterator[Distribution]:
    """The distribution, then what each `to_event`, `mask` or `expand` around it holds."""
    yield fn
    if isinstance(fn, WRAPPERS):
        yield from layers(fn.base_dist)


def unwrapped(fn: Distribution) -> Any:
    return list(layers(fn))[-1]


def is_counted(site: Site) -> Tensor:
    """Where, in the site's batch, no mask hides the whole of an element."""
    counted = torch.as_tensor(True if site["mask"] is None else site["mask"])
    for layer in layers(site["fn"]):
        if isinstance(layer, MaskedDistribution):
            mask = torch.as_tensor(layer._mask)
            for _ in range(min(len(site["fn"].event_shape) - len(layer.event_shape), mask.ndim)):
                mask = mask.any(-1)
            counted = counted & mask
    return counted


def masks(site: Site) -> list[Any]:
    """Those that may hide some of the site."""
    own = [layer._mask for layer in layers(site["fn"]) if isinstance(layer, MaskedDistribution)]
    return [mask for mask in (site["mask"], *own) if mask is not None and mask is not True]


def is_masked(site: Site) -> bool:
    return bool(masks(site))


def is_weighted(site: Site) -> bool:
    return isinstance(site["scale"], Tensor) or site["scale"] != 1
