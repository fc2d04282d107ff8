"""A Pyro model as a function of one flat vector of unconstrained latent values, run eagerly."""

import copy
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyro
import torch
from pyro import poutine
from pyro.distributions.util import scale_and_mask
from pyro.poutine import Trace
from pyro.poutine.enum_messenger import EnumMessenger
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import prune_subsample_sites, site_is_subsample
from torch import Tensor
from torch.distributions import AffineTransform, Transform

from ..errors import NotTraceable
from .bijections import bijection, free_shape, support_of
from .branchless import branchless_densities
from .counting import LimitedGraph
from .dependencies import Parents, finding_parents
from .draws import draw_unconstrained
from .enumeration import Elimination
from .isolation import isolated
from .log_prob import bounded_log_prob
from .promotion import Promotion
from .rejections import Rejections
from .sites import (
    Site,
    batch_shape,
    is_collapsed,
    is_conditioned,
    is_data,
    is_deterministic,
    is_enumerated,
    is_masked,
    is_weighted,
    plates,
    sample_sites,
    with_shapes,
)
from .tape import is_being_recorded

_FIRST_RUNS = 60  # tried before a model that raises its own error is given up


def _bijection(site: Site, shape: torch.Size | None = None) -> Transform:
    name, fn = site["name"], site["fn"]
    try:
        if not support_of(fn).is_discrete:
            return bijection(fn, shape)
    except NotImplementedError:
        raise ValueError(
            f"The latent site {name!r} is a {type(fn).__name__}, and no map from real space onto "
            "its support is known. Write it in terms of other latents, or reparameterise it."
        ) from None
    raise ValueError(
        f"The latent site {name!r} is discrete, so gradients cannot sample it, and its states "
        "cannot be listed, so it cannot be summed out. Observe it, or cut it off as a Categorical. "
        "For several discrete values, use pyro.plate in place of to_event."
    )


@dataclass(frozen=True)
class Latent:
    """Where a site's unconstrained values lie in the flat vector."""

    span: slice
    shape: torch.Size


class SetLatents(Messenger):
    """Marks the latent sites that are to be summed out, and gives the others `choose(site)`.

    A model's own marks are ignored: as under Pyro's NUTS, it needs none.
    """

    def __init__(
        self,
        choose: Callable[[Site], Tensor | None],
        is_summed: Callable[[Site], bool] = lambda site: False,
    ) -> None:
        super().__init__()
        self.choose, self.is_summed = choose, is_summed

    def _pyro_sample(self, msg: Site) -> None:
        if site_is_subsample(msg):
            size = msg["fn"].size
            if msg["value"] is None and (msg["fn"].subsample_size or size) < size:
                raise ValueError(
                    f"The plate {msg['name']!r} subsamples at random, so the model has no one "
                    "density. Remove its subsample_size, or make that the size of the plate."
                )
            return
        msg["fn"] = with_shapes(msg["fn"], msg["is_observed"])
        if msg["value"] is not None:
            msg["infer"]["is_conditioned"] = is_conditioned(msg)
            if np.ma.is_masked(msg["value"]) and not msg["fn"].event_shape:
                seen = torch.as_tensor(~msg["value"].mask)
                msg["mask"] = seen if msg["mask"] is None else seen & msg["mask"]
            msg["value"] = torch.as_tensor(msg["value"])
        elif self.is_summed(msg):
            msg["infer"].update(enumerate="parallel", num_samples=None)
        elif is_deterministic(msg):
            msg["value"], msg["is_observed"] = msg["fn"](), True
        else:
            msg["infer"].pop("enumerate", None)
            msg["infer"].pop("_do_not_trace", None)  # ConjugateReparam's site has a density too
            if msg["name"].endswith("_unobserved") and isinstance(msg["mask"], Tensor):
                # obs_mask's unused elements keep a prior, unscaled, and so do not drift.
                if is_weighted(msg):
                    msg["scale"] = torch.where(msg["mask"], msg["scale"], 1.0)
                msg["infer"]["is_used"], msg["mask"] = msg["mask"], None
            msg["value"] = self.choose(msg)

    def _pyro_post_sample(self, msg: Site) -> None:
        if is_enumerated(msg) and is_masked(msg):  # drawn with NaN parameters, it is no index
            msg["value"] = msg["value"].nan_to_num()


class _AllSet(Exception):
    pass


class LogJoint:
    """log p(latents, data) + log |Jacobian|, with the discrete latents summed out.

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
        self.batch_dims: int | None = None  # if it enumerates: how many lie right of the states
        self.sites: dict[str, Site] = {}
        self.summed_out: set[str] = set()  # with the deterministic sites that depend on them
        self.spanning: set[str] = set()  # latents whose bounds depend on a summed-out site
        self._find_sites()

    def _find_sites(self) -> None:
        rejections = Rejections()
        for attempt in range(_FIRST_RUNS):
            with rejections:
                self.sites = self._first_run(attempt)
                break
        else:
            raise rejections[0]
        if not self.size and not any(
            is_enumerated(s) or is_collapsed(s) for s in self.sites.values()
        ):
            raise ValueError("The model has no latent site, so there is nothing to infer.")
        if names := {k for k, site in self.sites.items() if is_enumerated(site)}:
            _check_plated([site for site in self.sites.values() if is_enumerated(site)])
            self.batch_dims = max(map(_batch_dims, self.sites.values()))
            self._try_states_at_once(names)
            dependants = (name for name, parents in self.parents().items() if parents & names)
            self.summed_out = names | {k for k in dependants if is_deterministic(self.sites[k])}

    def _first_run(self, attempt: int) -> dict[str, Site]:
        """Lay out z. Later attempts try other boxes and the prior, to get past a model's checks."""

        def discover(site: Site) -> Tensor:
            transform = self.bijection(site)
            shape = free_shape(transform, site["fn"].shape())
            self.latents[site["name"]] = Latent(slice(self.size, self.size + shape.numel()), shape)
            self.size += shape.numel()
            if attempt % 2:
                with suppress(NotImplementedError):
                    return transform(draw_unconstrained(site["fn"]))
            return transform(4 * torch.rand(shape) - 2 if attempt else torch.rand(shape))

        self.latents, self.size = {}, 0
        with self.context(seed=(seed := 2**40 + attempt)), LimitedGraph():
            trace = self.run(discover)
            if torch.initial_seed() != seed:
                raise ValueError(
                    "The model sets torch's seed, so all its draws would have the same random "
                    "numbers. Set the seed outside it, or give it a torch.Generator of its own."
                )
        return sample_sites(trace)

    @property
    def enumerates(self) -> bool:
        return self.batch_dims is not None

    def is_summed(self, site: Site) -> bool:
        """Of a site with no value. At new inputs, data that are left out are drawn instead."""
        fitted = (self.sites.get(site["name"] + suffix) for suffix in ("", "_observed"))
        if site["infer"].get("was_observed") or any(s and is_data(s) for s in fitted):
            return False
        return getattr(site["fn"], "has_enumerate_support", False)

    def _try_states_at_once(self, names: Collection[str]) -> None:
        def as_before(site: Site) -> Tensor:
            name, value = site["name"], self.sites[site["name"]]["value"]
            if self.bijection(site)(torch.ones(self.latents[name].shape)).shape != value.shape:
                self.spanning.add(name)
            return value

        try:
            with self.context(seed=0):
                self.run(as_before, enumerated=True)
        except (RuntimeError, IndexError, TypeError, ValueError, AssertionError) as error:
            raise ValueError(
                f"The discrete sites {sorted(names)[:5]} cannot be summed out: the "
                "model fails when it is given all their states at once, along new axes on the "
                "left. Use torch.where for `if`, pyro.ops.indexing.Vindex for indexing, and "
                f"pyro.markov for a long loop. The error was: {error}"
            ) from error

    def bijection(self, site: Site) -> Transform:
        if site["name"] in self._noncentred:
            return AffineTransform(site["fn"].mean, site["fn"].stddev, site["fn"].event_dim)
        if site["name"] in self.spanning:
            return _bijection(site, self.sites[site["name"]]["value"].shape)
        return _bijection(site)

    def part(self, site: Site, z: Tensor) -> Tensor:
        """A latent site's unconstrained value at z."""
        latent = self.latents[site["name"]]
        return z[latent.span].view(latent.shape)

    def parents(self) -> Parents:
        """The sites on which each site depends."""
        with self.context(seed=0), finding_parents() as parents:
            self.run(lambda site: self.sites[site["name"]]["value"])
        return parents

    def with_arguments(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> "LogJoint":
        """The same model and layout of z, on other data."""
        twin = copy.copy(self)
        twin.args, twin.kwargs = tuple(args), dict(kwargs)
        return twin

    def on_rows(self, rows: slice | Tensor) -> "LogJoint":
        """The same on some of the rows, if every argument has them on its first axis."""
        return self.with_arguments([x[rows] for x in self.args], self.kwargs)

    def pieces(self) -> Iterator["LogJoint"]:
        """The model on one part of its data after another, if all at once would be too much."""
        yield self

    @contextmanager
    def context(
        self,
        like: Tensor | None = None,
        *,
        validate: bool = False,
        seed: int | None = None,
        promote: bool = True,
    ) -> Iterator[None]:
        """Where the model runs: promoted to the kind of `like`, with its own parameter store."""
        dtype, device = (
            (torch.float64, torch.device("cpu")) if like is None else (like.dtype, like.device)
        )
        with (
            isolated(validate=validate, seed=seed),
            branchless_densities(),
            pyro.get_param_store().scope(self._parameters) as self._parameters,
            Promotion(dtype, device) if promote else nullcontext(),
        ):
            yield

    def run(self, choose: Callable[[Site], Tensor | None], *, enumerated: bool = False) -> Trace:
        """Trace the model, inside `context`."""
        with ExitStack() as handlers:
            tracer = handlers.enter_context(poutine.trace())
            if enumerated and self.batch_dims is not None:
                handlers.enter_context(EnumMessenger(-1 - self.batch_dims))
            handlers.enter_context(SetLatents(choose, self.is_summed))
            self.model(*self.args, **self.kwargs)
        return prune_subsample_sites(tracer.trace)

    def run_at(self, z: Tensor, *, enumerated: bool = False) -> Trace:
        """Trace the model at z, inside `context`. Each latent gains its "z" and "log_jacobian"."""
        found = {}

        def constrain(site: Site) -> Tensor:
            latent, transform = self.latents.get(site["name"]), self.bijection(site)
            if latent is None or (
                not enumerated and latent.shape != free_shape(transform, site["fn"].shape())
            ):
                raise _changing_sites(site["name"])
            free = self.part(site, z)
            value = transform(free)
            found[site["name"]] = free, transform.log_abs_det_jacobian(free, value)
            return value

        trace = self.run(constrain, enumerated=enumerated and self.enumerates)
        for name in self.latents:
            if name not in found:
                raise _changing_sites(name)
            site: Site = trace.nodes[name]
            site["z"], site["log_jacobian"] = found[name]
        return trace

    def scored(self, z: Tensor, *, validate: bool = False, seed: int | None = None) -> Trace:
        """The trace at z, with each site's "log_prob" scaled, masked and bounded."""
        with self.context(z, validate=validate, seed=seed):
            trace = self.run_at(z, enumerated=self.enumerates)
            for name, site in sample_sites(trace).items():
                if is_deterministic(site) and getattr(site["fn"], "_mask", None) is False:
                    trace.remove_node(name)
                    continue
                self._check_room_for_states(site)
                mask = site["mask"] if site["is_observed"] else None
                free = None if name in self.spanning else site.get("z")
                try:
                    log_prob = bounded_log_prob(site["fn"], site["value"], mask, free)
                except NotTraceable:
                    raise
                except ValueError as error:
                    raise ValueError(f"At the site {name!r}: {error}") from None
                site["log_prob"] = scale_and_mask(log_prob, site["scale"], site["mask"])
        return trace

    def _check_room_for_states(self, site: Site) -> None:
        """The axes of the states were settled in the first run, which took one branch."""
        if self.batch_dims is None:
            if is_enumerated(site):  # it has been drawn at random
                raise _changing_sites(site["name"])
        elif min(plates(site), default=0) < -self.batch_dims:
            raise ValueError(
                f"The site {site['name']!r} has a plate that the model's first run did not reach. "
                "For discrete sites to be summed out, every run needs the same plates."
            )

    def total(
        self,
        trace: Trace,
        include: Callable[[Site], bool] = lambda site: True,
        *,
        jacobian: Callable[[Site], bool] = lambda site: True,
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
        log_probs = {name: sum(parts[1:], parts[0]).double() for name, parts in terms.items()}
        with self.context(next(iter(log_probs.values()))):
            return Elimination(trace, log_probs).total()

    def __call__(self, z: Tensor) -> Tensor:
        with nullcontext() if is_being_recorded(z) else Rejections():  # a tracer follows those
            return self._log_density(z)
        return 0 * z.sum(dtype=torch.float64) - torch.inf

    def _log_density(self, z: Tensor) -> Tensor:
        return self.total(self.scored(z))

    def constrain(self, z: Tensor) -> dict[str, Tensor]:
        """The latent and the deterministic sites at z, but for those that are summed over."""
        with self.context(z):
            sites = sample_sites(self.run_at(z, enumerated=self.enumerates))
        return {
            name: site["value"]
            for name, site in sites.items()
            if name in self.latents or (is_deterministic(site) and name not in self.summed_out)
        }

    def latent_values(self, z: Tensor) -> dict[str, Tensor]:
        """The latent sites at z. The model is stopped at the last, before it touches its data."""
        values = {}

        def constrain(site: Site) -> Tensor:
            values[site["name"]] = self.bijection(site)(self.part(site, z))
            if len(values) == len(self.latents):
                raise _AllSet
            return values[site["name"]]

        with self.context(z), suppress(_AllSet):
            self.run(constrain, enumerated=bool(self.spanning))
        return values

    def unconstrain(self, choose: Callable[[Site], Tensor], seed: int | None = None) -> Tensor:
        """The z at which each latent site has the value `choose(site)`. No data are touched."""
        return self.assemble(lambda site: self.bijection(site).inv(choose(site)), seed)

    def assemble(self, choose: Callable[[Site], Tensor], seed: int | None = None) -> Tensor:
        """The z of which each latent site has the part `choose(site)`."""
        parts: dict[str, Tensor] = {}
        values: dict[str, Tensor] = {}

        def record(site: Site) -> Tensor:
            parts[site["name"]] = part = choose(site)
            if len(parts) == len(self.latents) and not self.spanning:
                raise _AllSet
            return values.setdefault(site["name"], self.bijection(site)(part))

        def across_states(site: Site) -> Tensor:  # the first run saw one state's bounds only
            if (name := site["name"]) in self.spanning:
                parts[name] = self.bijection(site).inv(values[name])
            return values[name]

        with self.context(seed=seed):
            with suppress(_AllSet):
                self.run(record)
            if self.spanning:
                self.run(across_states, enumerated=True)
            return torch.cat([torch.zeros(0), *(parts[k].reshape(-1) for k in self.latents)])


def _batch_dims(site: Site) -> int:
    """Axes that no plate declares count too, or the states would be laid along one of them."""
    shape = () if is_deterministic(site) else batch_shape(site)
    return -min([0, *plates(site), *(dim for dim in range(-len(shape), 0) if shape[dim] > 1)])


def _check_plated(summed: list[Site]) -> None:
    for site in summed:
        shape = site["fn"].batch_shape
        if any(shape[dim] > 1 and dim not in plates(site) for dim in range(-len(shape), 0)):
            raise ValueError(
                f"The discrete site {site['name']!r} has the batch shape {tuple(shape)}. To be "
                "summed out, it needs a pyro.plate for each of those axes."
            )


def _changing_sites(name: str) -> ValueError:
    return ValueError(
        f"The latent site {name!r} appears, vanishes or changes shape with the values of other "
        "latents. Sampling by gradients needs the same sites in every run of the model."
    )
