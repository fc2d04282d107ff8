"""A plain Pyro `model(x, y=None)` as a process: its latents are θ, and its observed site the head.

The methods take rows in batches, so the model must treat each row on its own. `for_data` checks it.
"""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor, distributions
from torch.distributions import Distribution

from ppmodels.inference.model.sites import (
    Site,
    is_data,
    is_deterministic,
    is_factor,
    is_masked,
    unwrapped,
)
from ppmodels.process.contract import Process, in_float64, with_settings
from ppmodels.process.sizes import Sizes, Theta

ProcessOrModel = Process | Callable[..., Any]

_CLASS_HEADS = (distributions.Categorical, distributions.Bernoulli)
_ROW_BY_ROW = (
    "The model is given other rows to predict, so it must take any number, and treat each on its "
    "own. Size its plate by len(x), and compute constants such as a mean or the number of groups "
    "outside it."
)


def as_process(given: Any) -> Process:
    """The process itself, or that of a plain Pyro model."""
    if isinstance(given, Process):
        return given
    if not callable(given) or isinstance(given, type):
        raise TypeError(
            "process must be a Process, such as Network(), or a Pyro model(x, y=None), not "
            f"{given!r}."
        )
    if isinstance(given, torch.nn.Module) and len(inspect.signature(given.forward).parameters) == 1:
        raise TypeError(f"{type(given).__name__} is a torch network. Pass pp.Module(network).")
    return PlainModel(given)


class PlainModel(Process):
    """`task` and `targets` say what y is. A fit fills them in."""

    tasks = ("classify", "regress")
    objectives = ("conditional",)
    vector_targets = True

    def __init__(
        self, program: Callable[..., Any], task: str | None = None, targets: int | None = None
    ) -> None:
        self.program = program
        self.task = task
        self.targets = targets

    def __repr__(self, N_CHAR_MAX: int = 700) -> str:
        return _name(self.program)

    def prior(self, sizes: Sizes) -> Theta:
        return self._run(_any_rows(sizes)).theta

    def head(self, x: Tensor, theta: Theta) -> Distribution:
        return self._head(self._run_at(theta, x).observed, len(x))

    def conditional(
        self,
        x: Tensor,
        c: Tensor | None = None,
        *,
        sizes: Sizes | None = None,
        theta: Mapping[str, Tensor] | None = None,
    ) -> Tensor:
        """One run of the model, where `prior` and then `head` would be two."""
        site = (self._run(x) if theta is None else self._run_at(dict(theta), x)).observed
        return pyro.sample(site["name"], self._head(site, len(x)), obs=c)  # type: ignore[arg-type]

    def scales(self, sizes: Sizes) -> dict[str, tuple[str, ...]]:
        """The positive latents that do nothing but set the spread of Normal sites."""
        with in_float64(seed=0), torch.enable_grad():
            x = _any_rows(sizes)
            theta = {name: v.detach().requires_grad_() for name, v in self._run(x).theta.items()}
            run = self._run_at(theta, x)
            sites = {name: unwrapped(site["fn"]) for name, site in run.latents.items()}
            fns = sites | {(head := run.observed["name"]): unwrapped(run.observed["fn"])}
            scaled: dict[str, list[str]] = {name: [] for name in theta}
            others: set[str] = set()
            for name, fn in fns.items():
                if isinstance(fn, distributions.Normal):
                    for scale in _sources(fn.scale, theta):
                        scaled[scale].append(name)
                    others |= _sources(fn.loc, theta)
                else:
                    others |= _sources(fn.log_prob(fn.sample()), theta)
        return {
            name: tuple(names)
            for name, names in scaled.items()
            if names and name not in others and _is_positive(sites[name])
            if head not in names or (len(names) == 1 and theta[name].numel() == 1)
        }

    def with_task(self, x: Tensor, y: Tensor) -> Self:
        """A copy that offers only the task which the model's own distribution for y implies."""
        with in_float64(seed=0):
            fn = unwrapped(self._run(x, y).observed["fn"])
        is_class = isinstance(fn, _CLASS_HEADS) and y.ndim == 1
        return with_settings(self, tasks=("classify" if is_class else "regress",))

    def for_data(self, x: Tensor, c: Tensor, sizes: Sizes, target_scale: Tensor) -> Self:
        process = with_settings(self, task=sizes.task, targets=sizes.targets)
        with in_float64(seed=0):
            whole = process._run(x, c)
            process._check_observed(whole.observed, c, sizes)
            for rows in (slice(1), slice(-2, None), slice(0, None, 2)):
                process._check_rows(whole, x, c, rows)
        return process

    def _run(self, x: Tensor, y: Tensor | None = None) -> "_Sites":
        """Without a y the model is given a stand-in, which marks the site that observes it."""
        if y is None:
            dtype = torch.int64 if self.task == "classify" else x.dtype
            y = x.new_ones((len(x), *self._target_shape), dtype=dtype)
        with _SortSites() as split:
            _call(self.program, x, y)
        if len(split.observed) != 1:
            names = [site["name"] for site in split.observed]
            raise ValueError(
                f"The model must have one observed site, with obs=y, but it has {len(names)}: "
                f"{names[:4]}. For any other model, use pp.sample."
            )
        return _Sites(split.observed[0], split.latents, split.factors)

    def _run_at(self, theta: Theta, x: Tensor, y: Tensor | None = None) -> "_Sites":
        with poutine.block(), _Hold(theta):
            return self._run(x, y)

    @property
    def _target_shape(self) -> tuple[int, ...]:
        return (self.targets,) if self.targets else ()

    def _head(self, site: Site, rows: int) -> Distribution:
        """The site's distribution with one entry for each row, whatever its plates and events."""
        fn = unwrapped(site["fn"])
        wanted = torch.Size((rows, *self._target_shape))
        batch = wanted[: len(wanted) - len(fn.event_shape)]
        if fn.batch_shape == (*batch, 1):
            # Slow to import, and only a network with one output that is left unsqueezed needs it.
            from pyro.contrib.forecast.util import reshape_batch

            fn = reshape_batch(fn, batch)
        if not (batch and fn.event_shape == wanted[len(batch) :] and _fits(fn.batch_shape, batch)):
            raise ValueError(
                f"The site {site['name']!r} must have y's shape, {tuple(wanted)}, but it has "
                f"{tuple(fn.shape())}. Check its plate, and whether a .squeeze(-1) is missing."
            )
        fn = fn.expand(batch).to_event(len(batch) - 1)
        if self.task == "classify" and isinstance(fn, distributions.Bernoulli):
            return dist.Categorical(
                logits=torch.stack([torch.zeros_like(fn.logits), fn.logits], dim=-1)
            )
        return fn

    def _check_observed(self, site: Site, c: Tensor, sizes: Sizes) -> None:
        name, value = site["name"], site["value"]
        if value.numel() != c.numel() or not value.reshape(c.shape).double().equal(c.double()):
            raise ValueError(
                f"The site {name!r} must observe y itself. To model a function of y, transform y "
                "before the fit, or use a distribution such as LogNormal."
            )
        if is_masked(site) or (torch.as_tensor(site["scale"]) != 1).any():
            raise ValueError(f"The site {name!r} is scaled or masked. For that, use pp.sample.")
        head: Any = self._head(site, len(c))
        if sizes.task == "regress":
            if isinstance(head, distributions.Categorical):
                raise ValueError(f"The site {name!r} is a Categorical: use a Classifier.")
        elif not isinstance(head, distributions.Categorical):
            raise ValueError(
                f"To classify, the site {name!r} must be a Bernoulli or a Categorical, but it is "
                f"a {type(head).__name__}. Use a Regressor."
            )
        elif head.param_shape[-1] != sizes.classes:
            raise ValueError(
                f"The site {name!r} has {head.param_shape[-1]} classes, but y has {sizes.classes}."
            )

    def _check_rows(self, whole: "_Sites", x: Tensor, c: Tensor, rows: slice) -> None:
        """On some of the rows, and without their y, the model must say what it does on all."""
        try:
            with poutine.block():
                alone = self._run(x[rows])
            self._head(alone.observed, len(x[rows]))
        except (RuntimeError, ValueError, IndexError) as error:
            raise ValueError(f"The model fails on some rows ({error}). {_ROW_BY_ROW}") from error
        for name, value in whole.theta.items():
            if name not in alone.theta or alone.theta[name].shape != value.shape:
                raise ValueError(
                    f"The latent site {name!r} changes shape with the rows. A latent for each row "
                    f"cannot predict new rows: sum it out, or use pp.sample. {_ROW_BY_ROW}"
                )
        part = self._run_at(whole.theta, x[rows])
        expected, found = whole.log_priors(), part.log_priors()
        head = whole.observed["name"]
        expected[head] = self._head(whole.observed, len(x)).log_prob(c)[rows]
        found[head] = self._head(part.observed, len(c[rows])).log_prob(c[rows])
        for name, value in expected.items():
            if name not in found or not torch.allclose(found[name], value, 1e-7, equal_nan=True):
                raise ValueError(f"The site {name!r} depends on other rows, or on y. {_ROW_BY_ROW}")


@dataclass(frozen=True)
class _Sites:
    observed: Site
    latents: dict[str, Site]
    factors: dict[str, Site]

    @property
    def theta(self) -> Theta:
        return {name: site["value"] for name, site in self.latents.items()}

    def log_priors(self) -> Theta:
        sites = self.latents | self.factors
        return {name: site["fn"].log_prob(site["value"]).sum() for name, site in sites.items()}


class _SortSites(Messenger):
    """Lets the latents and factors through to the handlers outside, and keeps the rest back."""

    def __init__(self) -> None:
        super().__init__()
        self.observed: list[Site] = []
        self.latents: dict[str, Site] = {}
        self.factors: dict[str, Site] = {}

    def _pyro_sample(self, msg: Site) -> None:
        if site_is_subsample(msg):
            return
        if is_factor(msg):
            self.factors[msg["name"]] = msg
        elif is_deterministic(msg):
            msg["stop"] = True
        elif is_data(msg):
            self.observed.append(msg)
            msg["stop"] = True
        elif msg["fn"].support.is_discrete:
            raise ValueError(
                f"The latent site {msg['name']!r} is discrete. If it is y, give it obs=y. "
                "Otherwise sum it out, as MixtureSameFamily does, or use pp.sample."
            )
        else:
            self.latents[msg["name"]] = msg

    def _pyro_param(self, msg: Site) -> None:
        value = msg["args"][-1]
        if not isinstance(value, torch.nn.Parameter) or value.requires_grad:
            raise ValueError(
                f"The parameter {msg['name']!r} has no prior, so no method would fit it. Draw it "
                "with pyro.sample or PyroSample, or freeze it with requires_grad_(False)."
            )
        msg["value"], msg["stop"] = value, True


class _Hold(Messenger):
    """Gives each latent its value in θ. Unlike `condition`, it leaves the site a latent."""

    def __init__(self, theta: Theta) -> None:
        super().__init__()
        self.theta = theta

    def _pyro_sample(self, msg: Site) -> None:
        if msg["value"] is None and not site_is_subsample(msg):
            msg["value"] = self.theta[msg["name"]]


def _call(program: Callable[..., Any], x: Tensor, y: Tensor) -> None:
    """y goes by name if it has that name, since other arguments may stand before it."""
    named = inspect.signature(getattr(program, "forward", program)).parameters.get("y")
    if named and named.kind is not named.POSITIONAL_ONLY:
        program(x, y=y)
    else:
        program(x, y)


def _any_rows(sizes: Sizes) -> Tensor:
    """The prior does not depend on x, but the model needs some. Ones are safe to divide by."""
    return torch.ones(2, sizes.inputs)


def _fits(shape: torch.Size, wanted: torch.Size) -> bool:
    pairs = zip(reversed(shape), reversed(wanted), strict=False)
    return len(shape) <= len(wanted) and all(size in (1, target) for size, target in pairs)


def _is_positive(fn: Any) -> bool:
    bound = getattr(fn.support, "lower_bound", None)
    return bound is not None and bool((torch.as_tensor(bound) >= 0).all())


def _sources(value: Tensor, theta: Theta) -> set[str]:
    """The latents that a value is computed from."""
    if not value.requires_grad:
        return set()
    slopes = torch.autograd.grad(
        value.sum(), list(theta.values()), retain_graph=True, allow_unused=True
    )
    return {name for name, slope in zip(theta, slopes, strict=True) if slope is not None}


def _name(program: Any) -> str:
    if isinstance(program, partial):
        plain = {k: v for k, v in program.keywords.items() if isinstance(v, int | float | str)}
        shown = ", ".join(f"{name}={value!r}" for name, value in plain.items())
        return _name(program.func) + (f"({shown})" if shown else "")
    return getattr(program, "__name__", type(program).__name__)
