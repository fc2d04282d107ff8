"""Run a model forwards, from draws of its latents or from its prior."""

import copy
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from itertools import zip_longest
from typing import Any

import numpy as np
import torch
from pyro import poutine
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves

from ..errors import warn
from ..model.batching import map_rows
from ..model.dependencies import finding_parents
from ..model.enumeration import Elimination
from ..model.joint import LogJoint
from ..model.sites import (
    Site,
    broadcast,
    is_conditioned,
    is_data,
    is_deterministic,
    is_enumerated,
    is_factor,
    plates,
    sample_sites,
    with_shapes,
)
from .new_elements import Renewal, Renewing, drawn_from_prior, shrunk

Values = dict[str, Tensor]


def discrete_latents(joint: LogJoint, z: Tensor, seed: int) -> Values:
    """For each row of z, the summed-out latents given the data, and what follows from them."""
    if not joint.enumerates:
        return {}

    def run(point: Tensor) -> Values:
        values = _latents(joint, point)
        with joint.context(), _Given(values):
            sites = sample_sites(joint.run(lambda site: values[site["name"]]))
        return {name: sites[name]["value"] for name in sites if name in joint.summed_out}

    return map_rows(run, z.double(), stream(seed))


class AtInputs:
    """A fitted model at other inputs, and what each draw carries over to them.

    A summed-out latent is drawn given the data. At other inputs, that of a row is not carried
    over: it says nothing of the new rows.
    """

    def __init__(self, fitted: LogJoint, twin: LogJoint, renewal: Renewal) -> None:
        self.fitted, self.twin, self.renewal = fitted, twin, renewal
        sites, is_same = fitted.sites, _same_inputs(fitted, twin)
        self.is_as_fitted = is_same and not (renewal.new or renewal.redraw)
        self._rows = [plates(site) for site in sites.values() if is_data(site) and plates(site)]
        self.summed = {name: site for name, site in sites.items() if is_enumerated(site)}

        def is_fresh(site: Site) -> bool:
            if names := renewal.names(site):
                return any(name in renewal.redraw for name in names)
            return plates(site) in self._rows and not is_same

        self._fresh = {name for name, site in self.summed.items() if is_fresh(site)}

    def latents(self, z: Tensor) -> Values:
        values = _latents(self.fitted, z, discrete=len(self._fresh) < len(self.summed))
        return {name: value for name, value in values.items() if name not in self._fresh}

    def has_new_values(self) -> bool:
        return _has_new_values(self.twin, self.fitted)

    def check(self) -> None:
        """After a run of the model at these inputs."""
        self.renewal.check()
        shapes = {site["value"].shape for site in self.fitted.sites.values() if is_data(site)}

        def is_of_rows(site: Site) -> bool:
            """With no plate, as under `to_event` or in a Gaussian process, its shape must tell."""
            shape = site["value"].shape
            if plates(site):
                return plates(site) in self._rows
            return shape.numel() > 1 and shape in shapes

        of_rows = [
            name
            for name, site in self.fitted.sites.items()
            if name in self.fitted.latents and is_of_rows(site)
            if not (name.endswith("_unobserved") or self.renewal.names(site))
        ]
        if of_rows and self.has_new_values():
            warn(
                f"The site {of_rows[0]!r} has one value for each fitted row, and the new rows were "
                "given those values in order. That is right only if they are the same units. For "
                f"others, pass redraw=[{of_rows[0]!r}]."
            )


def posterior_predictive(inputs: AtInputs, z: Tensor, seed: int) -> Values:
    """New data and deterministic sites for each row of z, and the latents that were renewed."""
    fitted, renewal, z = inputs.fitted, inputs.renewal, z.double()
    with fitted.context(seed=0):
        forward = Forward(inputs.twin, _data_names(fitted), inputs.latents(z[0]), renewal)
    inputs.check()

    def run(point: Tensor) -> Values:
        given = inputs.latents(point)
        return {
            name: site["value"]
            for name, site in forward(given).items()
            if name not in fitted.latents or name in renewal.drawn
            if name in given or name not in inputs.summed
        }

    return map_rows(run, z, stream(seed))


def traced_with(
    joint: LogJoint, given: Values, renewal: Renewal, missing: Callable[[Site], Tensor]
) -> dict[str, Site]:
    """One run, inside `context`, with the given latents. These become the ones that it used."""

    def choose(site: Site) -> Tensor:
        name, shape = site["name"], site["fn"].shape()
        if name not in given:
            return missing(site)
        if _fits(site, given[name]):
            return given[name].reshape(shape)
        if shape.numel() < given[name].numel():
            raise shrunk(name, given[name].shape, shape)
        raise ValueError(
            f"The site {name!r} has shape {tuple(shape)} at these inputs, but its draws have "
            f"{tuple(given[name].shape)}: they belong to the old rows. Pass new=[{name!r}] to keep "
            f"them and draw the further ones, or redraw=[{name!r}] to draw them all afresh."
        )

    joint = copy.copy(joint)
    joint.model = Renewing(renewal, given)(joint.model)
    with _Given(given):
        return sample_sites(joint.run(choose))


def in_pyros_dtype(joint: LogJoint, samples: Values) -> Values:
    """The draws as they are, unless plain Pyro can run the model only in the other precision.

    We promote a model's tensors. Pyro's `Predictive` does not, and `x @ w` needs one dtype.
    """
    if not joint.latents:
        return samples
    own = samples[next(iter(joint.latents))].dtype
    for dtype in (own, torch.float32 if own == torch.float64 else torch.float64):
        if dtype != own and any(_is_spoilt_in(dtype, samples[name]) for name in joint.latents):
            break
        first = {name: samples[name][0, 0].to(dtype) for name in joint.latents}
        with suppress(Exception), joint.context(seed=0, promote=False):
            model = poutine.trace(poutine.condition(joint.model, first))
            for site in sample_sites(model.get_trace(*joint.args, **joint.kwargs)).values():
                with suppress(NotImplementedError, ValueError):
                    # The other samplers multiply no matrices, and some are very slow.
                    if is_data(site) and site["name"] not in first and site["fn"].has_rsample:
                        site["fn"].sample()
            return {k: x.to(dtype) if x.is_floating_point() else x for k, x in samples.items()}
    return samples


def _is_spoilt_in(dtype: torch.dtype, draws: Tensor) -> bool:
    """Whether rounding would blur their spread, or turn some into 0 or ∞."""
    few = draws[:, :: -(-draws.shape[1] // 50)]
    limits, size, spread = torch.finfo(dtype), draws.abs(), few.std((0, 1), correction=0)
    largest = size.amax((0, 1))
    is_blurred = (spread < 100 * limits.eps * largest) & (spread > 1e-14 * largest)
    is_lost = size.min() < limits.tiny and ((size > 0) & (size < limits.tiny)).any()
    return bool(is_lost or (is_blurred | (largest > limits.max)).any())


def stream(seed: int) -> int:
    """Not the seed itself, with which the user may well have simulated the data."""
    return int(np.random.default_rng(seed).integers(2**62))


def _data_names(joint: LogJoint) -> list[str]:
    """With an `obs_mask`, the data of a site y are at y_observed."""
    names = [name for name, site in joint.sites.items() if is_data(site)]
    return names + [name.removesuffix("_observed") for name in names]


def with_inputs(
    joint: LogJoint,
    model: Callable[..., Any] | None,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None,
) -> LogJoint:
    is_new = bool(args) or kwargs is not None
    twin = joint.with_arguments(args, kwargs or {}) if is_new else copy.copy(joint)
    twin.model = model or joint.model
    return twin


def _same_inputs(one: LogJoint, other: LogJoint) -> bool:
    (first, layout), (second, others_layout) = (
        tree_flatten((joint.args, sorted(joint.kwargs.items()))) for joint in (one, other)
    )
    return layout == others_layout and all(map(_is_equal, first, second))


def _has_new_values(twin: LogJoint, fitted: LogJoint) -> bool:
    """Whether some argument is neither None nor equal to one of those that were fitted."""
    new, old = (tree_leaves((joint.args, dict(joint.kwargs))) for joint in (twin, fitted))
    pairs = zip_longest(new, old)  # most are where they were
    others = [x for x, y in pairs if x is not None and not _is_equal(x, y)]
    return not all(any(_is_equal(x, y) for y in old) for x in others)


def _is_equal(*pair: Any) -> bool:
    """Numbers, text and arrays of them are compared by value, and other objects by identity."""
    if pair[0] is pair[1]:
        return True
    if not all(np.isscalar(x) or hasattr(x, "__array__") for x in pair):
        return False
    if not np.array_equal(np.ma.getmask(pair[0]), np.ma.getmask(pair[1])):
        return False
    a, b = (x.to_dense().numpy(force=True) if torch.is_tensor(x) else np.asarray(x) for x in pair)
    kinds = {a.dtype.kind, b.dtype.kind}
    return "O" not in kinds and np.array_equal(a, b, equal_nan=kinds == {"f"})


def _latents(joint: LogJoint, z: Tensor, discrete: bool = True) -> Values:
    if not (joint.enumerates and discrete):
        return joint.latent_values(z)
    trace = joint.scored(z)
    sites = sample_sites(trace)
    with joint.context():
        drawn = Elimination(trace).draw()
    return {name: sites[name]["value"] for name in joint.latents} | drawn


class _Given(Messenger):
    """Gives the summed-out latents their values. One that has other rows now loses its own."""

    def __init__(self, values: Values) -> None:
        super().__init__()
        self.values = values

    def _pyro_sample(self, msg: Site) -> None:
        if is_enumerated(msg) and (name := msg["name"]) in self.values:
            if _fits(msg, self.values[name]):
                msg["value"] = self.values[name].reshape(msg["fn"].shape())
            else:
                del self.values[name]


def _fits(site: Site, value: Tensor) -> bool:
    return [n for n in value.shape if n != 1] == [n for n in site["fn"].shape() if n != 1]


class _Unobserve(Messenger):
    """Makes observed sites latent again, but for the pinned ones."""

    def __init__(self, pinned: Collection[str]) -> None:
        super().__init__()
        self.pinned = pinned

    def _pyro_sample(self, msg: Site) -> None:
        if site_is_subsample(msg) or not is_data(msg) or msg["name"] in self.pinned:
            return
        fn, msg["value"] = with_shapes(msg["fn"]), torch.as_tensor(msg["value"])
        own = msg["value"].shape[: max(msg["value"].ndim - len(fn.event_shape), 0)]
        unplated = tuple(1 if dim in plates(msg) else own[dim] for dim in range(-len(own), 0))
        if (batch := broadcast(fn.batch_shape, unplated)) != fn.batch_shape:
            msg["fn"] = fn.expand(batch)
        msg["value"], msg["is_observed"] = None, False
        msg["infer"].update(was_observed=True, enumerate=None)

    def _pyro_get_init_messengers(self, msg: Site) -> None:
        """A reparameteriser then asks us first, before it has worked the data into its sites."""
        msg["value"] = [*(msg["value"] or []), self]


class Forward:
    """One run of a model, with its data drawn afresh.

    If `drawn` is given, only those sites may lack a value: a misspelt latent must not come from
    its prior.
    """

    def __init__(
        self,
        joint: LogJoint,
        drawn: Collection[str] | None,
        example: Values,
        renewal: Renewal | None = None,
    ) -> None:
        self.joint, self.drawn, self.renewal = joint, drawn, renewal or Renewal(joint)
        self.pinned = {*example, *self._held(example)}

    def __call__(self, given: Values) -> dict[str, Site]:
        joint = copy.copy(self.joint)
        joint.model = _Unobserve(self.pinned)(joint.model)
        with joint.context():
            sites = traced_with(joint, given, self.renewal, self._missing)
        for name in filter(given.__contains__, joint.latents):
            if not {name, name.removesuffix("_unobserved")} & sites.keys():  # obs_mask may be gone
                raise ValueError(f"The model has no site {name!r}, only {list(sites)}.")
        return {name: site for name, site in sites.items() if not is_factor(site)}

    def _missing(self, site: Site) -> Tensor:
        name = site["name"]
        if self.drawn is None or name in self.drawn or site["infer"].get("was_observed"):
            return drawn_from_prior(site)
        raise ValueError(
            f"There are no draws of the site {name!r}, only of {list(self.joint.latents)}. To "
            f"draw it from its prior, pass new=[{name!r}]."
        )

    def _held(self, example: Values) -> set[str]:
        """Pinned parameters, and the observed parents of data that these inputs leave out.

        `condition` gives both data and parameters. Data depend on a latent, and nothing random
        depends on them.
        """
        with self.joint.context(seed=0), finding_parents() as parents:
            sites = traced_with(self.joint, dict(example), self.renewal, self._missing)
        random = [k for k, site in sites.items() if not (is_deterministic(site) or is_factor(site))]
        asked = {k for k in random if not sites[k]["is_observed"]} & set(_data_names(self.joint))
        inputs, causes = (set().union(*(parents[k] for k in names)) for names in (asked, random))
        pinned = {k for k in random if is_conditioned(sites[k]) and (k in causes or not parents[k])}
        return pinned | {name for name in inputs if sites[name]["is_observed"]}
