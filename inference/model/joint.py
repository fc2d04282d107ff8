"""A Pyro model as a function of one flat vector of unconstrained latent values, run eagerly."""

import copy
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import pyro
import torch
from pyro import poutine
from pyro.distributions import Delta, Unit
from pyro.distributions.util import scale_and_mask
from pyro.infer.mcmc.util import TraceEinsumEvaluator
from pyro.poutine import Trace
from pyro.poutine.enum_messenger import EnumMessenger
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import prune_subsample_sites, site_is_subsample
from torch import Tensor
from torch.distributions import AffineTransform, Transform

from .bijections import free_shape, onto
from .bounds import bounded_log_prob
from .census import LimitedGraph
from .isolation import isolated
from .promotion import Promotion

Site = Any  # Pyro's message: a dict with "name", "fn", "value", "is_observed", …


def is_deterministic(site: Site) -> bool:
    return bool(site["infer"].get("_deterministic"))


def is_factor(site: Site) -> bool:
    return isinstance(site["fn"], Unit)


def is_data(site: Site) -> bool:
    """Whether the site is a real observation: `factor` and `deterministic` only pose as one."""
    return site["is_observed"] and not is_deterministic(site) and not is_factor(site)


def is_enumerated(site: Site) -> bool:
    return not site["is_observed"] and site["infer"].get("enumerate") is not None


def sample_sites(trace: Trace) -> dict[str, Site]:
    return {name: site for name, site in trace.nodes.items() if site["type"] == "sample"}


def _is_point_mass(fn: Any) -> bool:
    return isinstance(fn, Delta) or (hasattr(fn, "base_dist") and _is_point_mass(fn.base_dist))


def _is_masked_out(fn: Any) -> bool:
    return getattr(fn, "_mask", None) is False


def _bijection(site: Site) -> Transform:
    """The map from real space onto the site's support."""
    name, fn = site["name"], site["fn"]
    if fn.support.is_discrete:
        raise ValueError(
            f"The latent site {name!r} is discrete, and gradients cannot sample it. Observe it, "
            "or have it summed out by marking it with infer={'enumerate': 'parallel'}."
        )
    try:
        return onto(fn.support)
    except NotImplementedError:
        raise ValueError(
            f"The latent site {name!r} has the support {fn.support}, onto which torch knows no "
            "bijection from real space. Write it in terms of other latents."
        ) from None


def _without_masked_nan(site: Site) -> Tensor:
    """The site's value. A masked NaN gives way to a real observation, since 0 · NaN is NaN."""
    value, mask, event = site["value"], site["mask"], site["fn"].event_shape
    mask = getattr(site["fn"], "_mask", None) if mask is None else mask
    if not (is_data(site) and isinstance(mask, Tensor) and value.is_floating_point()):
        return value
    if not value.numel() or value.shape[value.ndim - len(event) :] != event:
        return value
    rows = value.reshape(-1, math.prod(event))
    is_missing = rows.isnan().any(-1)
    seen = rows.index_select(0, is_missing.long().argmin(0, keepdim=True)).view(event)
    is_missing = is_missing.view(value.shape[: value.ndim - len(event)]) & ~mask
    return torch.where(is_missing[(..., *[None] * len(event))], seen, value)


@dataclass(frozen=True)
class Latent:
    """Where a site's unconstrained values lie in the flat vector."""

    span: slice
    shape: torch.Size


class SetLatents(Messenger):
    """Gives each continuous latent site the value `choose(site)`."""

    def __init__(self, choose: Callable[[Site], Tensor | None]) -> None:
        super().__init__()
        self.choose = choose

    def _pyro_sample(self, msg: Site) -> None:
        if site_is_subsample(msg):
            if msg["value"] is not None or (msg["fn"].subsample_size or 0) not in (
                0,
                msg["fn"].size,
            ):
                raise ValueError(
                    f"The plate {msg['name']!r} subsamples, so the model's density is not the one "
                    "of all the data. Remove its subsample argument."
                )
        elif msg["is_observed"] or msg["value"] is not None:
            if _is_point_mass(msg["fn"]) and _is_masked_out(msg["fn"]):  # what a reparam leaves
                msg["infer"]["_deterministic"] = True
        elif is_enumerated(msg):
            if msg["infer"]["enumerate"] != "parallel" or msg["infer"].get("num_samples"):
                raise ValueError(
                    f"The site {msg['name']!r} can only be summed out exactly and in parallel: "
                    "mark it with infer={'enumerate': 'parallel'}."
                )
        elif _is_point_mass(msg["fn"]):
            msg["value"], msg["is_observed"] = msg["fn"](), True
            msg["infer"]["_deterministic"] = True
        else:
            if msg["name"].endswith("_unobserved") and isinstance(msg["mask"], Tensor):
                # obs_mask's unused elements keep a prior, unscaled, and so do not drift.
                msg["scale"], msg["mask"] = torch.where(msg["mask"], msg["scale"], 1.0), None
            msg["value"] = self.choose(msg)


class _AllSet(Exception):
    pass


class LogJoint:
    """log p(latents, data) + log |Jacobian|, with marked discrete latents summed out.

    It computes in the dtype and on the device of z, and adds up in float64. For the `noncentred`
    sites z holds (value − mean) / standard deviation, which removes a hierarchical prior's funnel.
    """

    def __init__(
        self,
        model: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any] | None = None,
        noncentred: Collection[str] = (),
    ) -> None:
        if not callable(model):
            raise TypeError(f"The model must be a callable Pyro model, not {type(model).__name__}.")
        self.model, self.args, self.kwargs = model, tuple(args), dict(kwargs or {})
        self._noncentred = noncentred
        with isolated():
            self._parameters = pyro.get_param_store().get_state()
        self.latents: dict[str, Latent] = {}
        self.size = 0
        self._plate_nesting: int | None = None

        def discover(site: Site) -> Tensor:
            transform = self.bijection(site)
            shape = free_shape(transform, site["fn"].shape())
            self.latents[site["name"]] = Latent(slice(self.size, self.size + shape.numel()), shape)
            self.size += shape.numel()
            return transform(torch.rand(shape))

        with self.context(seed=0), LimitedGraph():
            self.sites = sample_sites(self.run(discover))
        if not self.size:
            raise ValueError(
                "The model has no continuous latent site, so there is nothing to infer."
            )
        if any(is_enumerated(site) for site in self.sites.values()):
            frames = [frame for site in self.sites.values() for frame in site["cond_indep_stack"]]
            self._plate_nesting = max((-f.dim for f in frames if f.vectorized), default=0)

    @property
    def enumerates(self) -> bool:
        return self._plate_nesting is not None

    def bijection(self, site: Site) -> Transform:
        if site["name"] in self._noncentred:
            return AffineTransform(site["fn"].mean, site["fn"].stddev, site["fn"].event_dim)
        return _bijection(site)

    def with_arguments(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> "LogJoint":
        """The same model and layout of z, on other data."""
        twin = copy.copy(self)
        twin.args, twin.kwargs = tuple(args), dict(kwargs)
        return twin

    def on_rows(self, rows: slice | Tensor) -> "LogJoint":
        """The same on some of the rows, if every argument has them on its first axis."""
        return self.with_arguments([x[rows] for x in self.args], self.kwargs)

    @contextmanager
    def context(
        self, like: Tensor | None = None, *, validate: bool = False, seed: int | None = None
    ) -> Iterator[None]:
        """Where the model runs: promoted to the kind of `like`, with its own parameter store."""
        dtype, device = (
            (torch.float64, torch.device("cpu")) if like is None else (like.dtype, like.device)
        )
        with (
            isolated(validate=validate, seed=seed),
            pyro.get_param_store().scope(self._parameters) as self._parameters,
            Promotion(dtype, device),
        ):
            yield

    def run(self, choose: Callable[[Site], Tensor | None], *, enumerated: bool = False) -> Trace:
        """Trace the model, inside `context`."""
        with ExitStack() as handlers:
            tracer = handlers.enter_context(poutine.trace())
            if enumerated and self._plate_nesting is not None:
                handlers.enter_context(EnumMessenger(-1 - self._plate_nesting))
            handlers.enter_context(SetLatents(choose))
            self.model(*self.args, **self.kwargs)
        return prune_subsample_sites(tracer.trace)

    def run_at(self, z: Tensor, *, enumerated: bool = False) -> Trace:
        """Trace the model at z, inside `context`. Each latent site gains its "log_jacobian"."""
        jacobians = {}

        def constrain(site: Site) -> Tensor:
            latent, transform = self.latents.get(site["name"]), self.bijection(site)
            if latent is None or (
                not enumerated and latent.shape != free_shape(transform, site["fn"].shape())
            ):
                raise _changing_sites(site["name"])
            free = z[latent.span].view(latent.shape)
            value = transform(free)
            jacobians[site["name"]] = transform.log_abs_det_jacobian(free, value)
            return value

        trace = self.run(constrain, enumerated=enumerated and self.enumerates)
        for name in self.latents:
            if name not in jacobians:
                raise _changing_sites(name)
            site: Site = trace.nodes[name]
            site["log_jacobian"] = jacobians[name]
        return trace

    def scored(self, z: Tensor, *, validate: bool = False, seed: int | None = None) -> Trace:
        """The trace at z, with each site's "log_prob" scaled, masked and bounded."""
        with self.context(z, validate=validate, seed=seed):
            trace = self.run_at(z, enumerated=self.enumerates)
            for name, site in sample_sites(trace).items():
                if is_deterministic(site) and _is_masked_out(site["fn"]):
                    trace.remove_node(name)
                    continue
                try:
                    log_prob = bounded_log_prob(
                        site["fn"], _without_masked_nan(site), check_value=site["is_observed"]
                    )
                except ValueError as error:
                    raise ValueError(f"At the site {name!r}: {error}") from None
                site["unscaled_log_prob"] = log_prob
                site["log_prob"] = scale_and_mask(log_prob, site["scale"], site["mask"])
        return trace

    def total(
        self,
        trace: Trace,
        include: Callable[[Site], bool] = lambda site: True,
        *,
        jacobian: Callable[[Site], bool] = lambda site: True,
        validate: bool = False,
    ) -> Tensor:
        """The sum over the chosen sites of a scored trace, in float64."""
        terms = {}
        for name, site in sample_sites(trace).items():
            if include(site):
                extra = [site["log_jacobian"]] if "log_jacobian" in site and jacobian(site) else []
                terms[name] = [site["log_prob"], *extra]
        if not self.enumerates:
            sums = [x.sum(dtype=torch.float64) for parts in terms.values() for x in parts]
            return sum(sums[1:], sums[0]) if sums else torch.zeros((), dtype=torch.float64)
        chosen = Trace()
        for name, parts in terms.items():
            site = trace.nodes[name] | {"log_prob": sum(parts[1:], parts[0]).double()}
            chosen.add_node(name, **site)
        with isolated(validate=validate):
            return (
                TraceEinsumEvaluator(chosen, True, self._plate_nesting).log_prob(chosen).squeeze()
            )

    def __call__(self, z: Tensor) -> Tensor:
        return self.total(self.scored(z))

    def constrain(self, z: Tensor) -> dict[str, Tensor]:
        """The latent and the deterministic sites at z."""
        with self.context(z):
            sites = sample_sites(self.run_at(z, enumerated=self.enumerates))
        usual = sites | self.sites  # a Python branch may make a site that the first run did not
        return {
            name: site["value"]
            for name, site in sites.items()
            if name in self.latents
            or (is_deterministic(site) and site["value"].shape == usual[name]["value"].shape)
        }

    def latent_values(self, z: Tensor) -> dict[str, Tensor]:
        """The latent sites at z. The model is stopped at the last, before it touches its data."""
        values = {}

        def constrain(site: Site) -> Tensor:
            latent = self.latents[site["name"]]
            values[site["name"]] = self.bijection(site)(z[latent.span].view(latent.shape))
            if len(values) == len(self.latents):
                raise _AllSet
            return values[site["name"]]

        with self.context(z), suppress(_AllSet):
            self.run(constrain)
        return values

    def unconstrain(self, choose: Callable[[Site], Tensor], seed: int | None = None) -> Tensor:
        """The z at which each latent site has the value `choose(site)`. No data are touched."""
        parts = []

        def record(site: Site) -> Tensor:
            value = choose(site)
            parts.append(self.bijection(site).inv(value).reshape(-1))
            if len(parts) == len(self.latents):
                raise _AllSet
            return value

        with self.context(seed=seed):
            with suppress(_AllSet):
                self.run(record)
            return torch.cat(parts)


def _changing_sites(name: str) -> ValueError:
    return ValueError(
        f"The latent site {name!r} appears, vanishes or changes shape with the values of other "
        "latents. Sampling by gradients needs the same sites in every run of the model."
    )
