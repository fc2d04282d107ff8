"""A user's own torch network as a process."""

import math
from collections.abc import Mapping
from dataclasses import asdict, replace
from functools import partial
from typing import Any, Self

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from sklearn.base import clone
from torch import Tensor, nn
from torch.distributions import Distribution

from ppmodels.inference.errors import warn
from ppmodels.inference.model.isolation import isolated
from ppmodels.likelihoods.categorical import Categorical
from ppmodels.likelihoods.table import DEFAULTS, as_likelihood
from ppmodels.modules.copies import check_module, copy_of, packed, to_float64, unpack
from ppmodels.modules.findings import Findings
from ppmodels.modules.leftovers import find_leftovers, without_leftovers
from ppmodels.modules.overrides import Override
from ppmodels.modules.roles import roles_of
from ppmodels.modules.runner import Habits, Runner, apart
from ppmodels.modules.survey import ROWS, materialised, shaken, survey, varied_rows
from ppmodels.modules.tokens import checked_features
from ppmodels.modules.units import learn_units
from ppmodels.process import rules
from ppmodels.process.contract import Process, in_float64, with_settings
from ppmodels.process.likelihood import Likelihood
from ppmodels.process.sites import draw
from ppmodels.process.sizes import Sizes, Theta

SETTINGS = {
    "prior_scale": rules.scale,
    "centre": rules.one_of(("zero", "trained")),
    "init": rules.optional(rules.one_of(("prior", "trained"))),
    "tempering": rules.flag,
}
_NARROWING = 0.25  # of a prior that is centred on trained weights
_JOG = 0.05  # of a trained start, in units of each weight's spread, so that the chains differ
_START = 1.0  # the size of a fresh start, in the same units


class Module(Process):
    """Any `torch.nn.Module`, with a prior on its trainable parameters.

        weight ~ N(0, (scale / √fan_in)²)      bias ~ N(0, 1)      scale ~ LogNormal(½, 1)

    Each weight tensor has a scale of its own, and the gain of a norm is centred on 1. The module
    sees X as it is, and its outputs are logits, or are in the units of y. The first and last layers
    have these priors in units in which the data are standardised.

    The module itself is never changed. A copy runs as after `eval()`: dropout is off, and buffers
    such as a batch norm's statistics are constants. Parameters with `requires_grad=False` stay
    fixed, and what they make of X is computed once. Tied parameters are one.

    Args:
        module: It maps a tensor of shape (rows, ...) to (rows, outputs), row by row.
        likelihood: A `Likelihood`, or its name. None means "categorical" or "normal", by the task.
        priors: By a parameter's name, a submodule's, or a pattern such as "*.bias": a standard
            deviation, or a distribution. Both are in the parameter's own units.
        prior_scale: A number fixes every scale to it.
        centre: "trained" centres the prior on the module's present values, and narrows it.
        init: Whether the fit starts at the "trained" values, or afresh from the "prior". None means
            "trained" if the prior is centred there, or if the module has frozen parameters or batch
            statistics and already predicts better than a constant.
        tempering: Whether a classifier's committee may draw from a cold posterior. It does so
            if the module is fresh, has more weights than rows, and clearly gains on held-out rows.
        findings: What a fit has learnt of the module and the data's units. Leave it out.

    Example:
        net = nn.Sequential(nn.Conv2d(1, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(288, 10))
        classifier = pp.Classifier(pp.Module(net)).fit(images, labels)
    """

    objectives = ("conditional",)
    vector_targets = True
    takes_arrays = True
    keeps_units = True

    def __init__(
        self,
        module: nn.Module,
        likelihood: str | Likelihood | None = None,
        *,
        priors: Mapping[str, Override] | None = None,
        prior_scale: float | None = None,
        centre: str = "zero",
        init: str | None = None,
        tempering: bool = True,
        findings: dict[str, Any] | None = None,
    ) -> None:
        self.module = module
        self.likelihood = likelihood
        self.priors = priors
        self.prior_scale = prior_scale
        self.centre = centre
        self.init = init
        self.tempering = tempering
        self.findings = findings

    def prior(self, sizes: Sizes) -> Theta:
        """The module's trainable parameters, in their own units, and the likelihood's."""
        known, values = self._known(sizes), {}
        for name, role in known.roles.items():
            site, given = known.sites[name], known.overrides.get(name)
            if isinstance(given, Distribution):
                values[name] = pyro.sample(site, given)  # type: ignore[arg-type]
                continue
            spread: Any = role.spread * (_NARROWING if self.centre == "trained" else 1)
            if role.has_scale and given is None:
                spread = spread * (self.prior_scale or draw(_scale(site), dist.LogNormal(0.5, 1.0)))
            centre = known.trained[name] if self.centre == "trained" else role.centre
            each = dist.Normal(centre, given or spread)
            values[name] = draw(site, each, *known.trained[name].shape)
        theta = {known.sites[name]: value for name, value in known.parameters(values).items()}
        return theta | self.likelihood_for(sizes).prior(sizes, 0)

    def head(self, x: Tensor, theta: Theta) -> Distribution:
        known = self._known()
        outputs = known.runner.outputs({k: theta[site] for k, site in known.sites.items()}, x)
        likelihood = self.likelihood_for(known.sizes)
        if (target := likelihood.output_units(known.sizes, theta, *known.target)) is not None:
            outputs = (outputs - target[0].to(outputs)) / target[1].to(outputs)
        return likelihood.head(outputs, theta, outputs[:, :0])

    def scales(self, sizes: Sizes) -> dict[str, tuple[str, ...]]:
        known = self._known(sizes)
        scales = {_scale(known.sites[name]): (known.sites[name],) for name in self._scaled(known)}
        return scales | self.likelihood_for(sizes).scales(sizes)

    def start(self, x: Tensor, c: Tensor, sizes: Sizes, seed: int) -> Theta:
        """Small weights, as torch would begin with, or the trained ones."""
        known = self._known(sizes)
        proposed: Theta = {}
        is_trained = self.init == "trained" or known.starts_trained
        for name, role in known.roles.items():
            site, given, trained = known.sites[name], known.overrides.get(name), known.trained[name]
            noise = role.spread * torch.randn(trained.shape, dtype=torch.float64)
            if isinstance(given, Distribution):
                proposed |= {site: trained} if is_trained else {}
            elif is_trained:
                proposed[site] = trained + _JOG * noise * (given is None)
            elif given is None or known.is_even:
                size = _START if role.has_scale else _JOG
                proposed[site] = role.centre + min(size, (given or math.inf) / role.spread) * noise
        if is_trained and self.centre == "zero":
            for name in self._scaled(known):
                role = known.roles[name]
                own = (known.trained[name] - role.centre).square().mean().sqrt() / role.spread
                proposed[_scale(known.sites[name])] = own.clamp(min=1)
        return proposed

    def likelihood_for(self, sizes: Sizes) -> Likelihood:
        return self._likelihood(sizes.task)

    @property
    def tasks(self) -> tuple[str, ...]:  # type: ignore[override]
        return tuple(task for task in DEFAULTS if self._likelihood(task).task == task)

    @property
    def standardise_target(self) -> bool:  # type: ignore[override]
        return self._likelihood("regress").standardise_target

    @property
    def _habits(self) -> Habits:
        return self._known().runner.habits

    @property
    def has_unit_weights(self) -> bool:
        return self._known().is_even

    @property
    def needs_float64(self) -> bool:  # type: ignore[override]
        return self._known().units.needs_float64

    @property
    def may_be_cooled(self) -> bool:  # type: ignore[override]
        """Not if any part may have been trained on these rows, which would fool the folds."""
        known = self._known()
        is_fresh = all(value.requires_grad for value in self.module.parameters())
        is_fresh &= not (known.starts_trained or self._habits.is_split)
        return self.tempering and is_fresh and not (self.priors or self.prior_scale)

    def for_inputs(self, x: Tensor, sizes: Sizes) -> Self:
        return self._surveyed(x, sizes, may_split=True)

    def features(self, x: Tensor) -> Tensor:
        return x if self.findings is None else checked_features(self._known().runner, x)

    @property
    def features_are_inputs(self) -> bool:  # type: ignore[override]
        habits = self._habits
        return len(habits.shape) == 1 and not (habits.is_split or habits.takes_integers)

    def takes_tokens(self, x: Tensor | None = None) -> bool:
        """Whether X holds indices, and not quantities. Before a fit, some of its rows tell."""
        if x is None:
            return self._habits.takes_integers
        check_module(self.module)
        x = x[rows := varied_rows(x)]
        with isolated(seed=0):
            run = partial(survey, x=x, row_numbers=rows, has_classes=False, may_split=False)
            return apart(lambda: run(materialised(self.module, x))).habits.takes_integers

    def for_target(self, mean: Tensor, scale: Tensor) -> Self:
        return self._having(target=(mean, scale))

    def for_data(self, x: Tensor, c: Tensor, sizes: Sizes, target_scale: Tensor) -> Self:
        known, likelihood = self._known(sizes), self.likelihood_for(sizes)
        with in_float64(seed=0):
            theta = likelihood.prior(sizes, 0) | likelihood.fixed_sites(c)
            target = likelihood.output_units(sizes, theta, *known.target)
            units = learn_units(known.runner, x, target, known.overrides)
            fitted = self._having(units=asdict(units))
            starts_trained = fitted._suits_as_a_start(x, c, theta)
        if not (units.reaches_target or starts_trained):
            warn(
                "y is far from unit size, and the module does not end in a trainable linear layer "
                "that could take on its units. The prior may keep the outputs too small. End the "
                "module with nn.Linear, or rescale y."
            )
        return fitted._having(starts_trained=starts_trained)

    def to_module(self, theta: Theta) -> nn.Module:
        """A copy of the module, in evaluation mode, with the parameters in θ.

        It is in float64 if X or y lies so far from 0 that float32 would lose its digits.
        """
        module = copy_of(self.module)
        if not self._known().units.predicts_in_float32:
            to_float64(module)
        with torch.no_grad():
            for name, site in self._known().sites.items():
                module.get_parameter(name).copy_(theta[site])
        module.eval()
        return module

    def _without_leftovers(self, fitted: "Module") -> Self:
        """Itself, less what its module keeps of its last run, as that fit found."""
        names = (fitted.findings or {}).get("leftovers", ())
        return with_settings(self, module=without_leftovers(self.module, names))

    def __sklearn_clone__(self) -> Self:
        check_module(self.module)
        settings = self.get_params(deep=False)
        others = {k: clone(v, safe=False) for k, v in settings.items() if k != "module"}
        return type(self)(module=copy_of(self.module), **others)

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        twin.__dict__ = dict(vars(self))
        return twin

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name != "_cache"}
        return state | {"module": packed(self.module)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__ = dict(state)
        unpack(self.module)

    def __repr__(self, N_CHAR_MAX: int = 700) -> str:
        settings, usual = self.get_params(deep=False), Module(self.module, findings=self.findings)
        shown = [
            f"{k}={v!r}" for k, v in settings.items() if not _is_same(v, getattr(usual, k, None))
        ]
        return f"Module({', '.join([type(self.module).__name__, *shown])})"

    def _likelihood(self, task: str) -> Likelihood:
        return as_likelihood(self.likelihood or DEFAULTS[task])

    def _input_sizes(self, x: Tensor) -> Sizes:
        if self.findings is None:
            return super()._input_sizes(x)
        return replace(self._known().sizes, classes=None, targets=None)  # x holds features

    def _scaled(self, known: Findings) -> list[str]:
        scaled = [name for name, role in known.roles.items() if role.has_scale]
        return [] if self.prior_scale else [name for name in scaled if name not in known.overrides]

    def _suits_as_a_start(self, x: Tensor, c: Tensor, theta: Theta) -> bool:
        known = self._known()
        if self.init is not None or self.centre == "trained":
            return self.init != "prior"
        given, parts = known.runner.given, known.runner.module.modules()
        has_statistics = any(getattr(part, "num_batches_tracked", None) for part in parts)
        if len(known.sites) == len(given) and not has_statistics:
            return False
        rows = slice(0, None, len(x) // 256 + 1)
        head = self.head(x[rows], theta | {site: given[k] for k, site in known.sites.items()})
        nothing = torch.zeros(len(x[rows]), self.likelihood_for(known.sizes).outputs(known.sizes))
        constant = self.likelihood_for(known.sizes).head(nothing, theta, nothing[:, :0])
        return bool(head.log_prob(c[rows]).mean() > constant.log_prob(c[rows]).mean() + 0.1)

    def _surveyed(self, x: Tensor, sizes: Sizes, *, may_split: bool) -> Self:
        check_module(self.module)
        rules.check_settings(self, SETTINGS)
        likelihood, x = self.likelihood_for(sizes), x[rows := varied_rows(x)]
        with in_float64(seed=0):
            taken = {"c", "rows", *poutine.trace(likelihood.prior).get_trace(sizes, 0).nodes}

        def surveyed() -> Any:
            module = materialised(self.module, x)
            has_classes = sizes.task == "classify"
            runner = survey(module, x, rows, has_classes=has_classes, may_split=may_split)
            features = runner.features(x)
            _check_width(runner.outputs(shaken(runner), features).shape[1], likelihood, sizes)
            roles = roles_of(runner, features)
            leftovers = find_leftovers(module, runner.habits, x[:2])
            module = without_leftovers(module, leftovers)
            findings = {
                "leftovers": leftovers,
                "sizes": asdict(sizes),
                "habits": asdict(runner.habits),
                "roles": {name: tuple(role) for name, role in roles.items()},
                "sites": {name: f"module.{name}" if name in taken else name for name in roles},
            }
            return with_settings(self, module=module, findings=findings)._run_by(runner)

        with isolated(seed=0):
            return apart(surveyed)

    def _having(self, **findings: Any) -> Self:
        changed = with_settings(self, findings=(self.findings or {}) | findings)
        return changed._run_by(self._known().runner)

    def _run_by(self, runner: Runner) -> Self:
        self._cache = self._settings(), Findings(self.findings or {}, runner, self.priors)
        return self

    def _known(self, sizes: Sizes | None = None) -> Findings:
        """Before a fit, the findings come from made-up rows of the sizes that were last given."""
        settings, known = vars(self).get("_cache", ((), None))
        is_current = [*map(id, settings)] == [*map(id, self._settings())]
        if is_current and (self.findings is not None or sizes in (None, known.sizes)):
            return known
        if self.findings is not None:
            habits = Habits(**self.findings["habits"])
            return apart(lambda: self._run_by(Runner(self.module, habits)))._known()
        if sizes is None:
            raise ValueError("Call prior(sizes) first: it finds out how to run the module.")
        bits = np.random.default_rng(0).integers(2, size=(ROWS, *(sizes.shape or [sizes.inputs])))
        known = self._surveyed(torch.from_numpy(bits), sizes, may_split=False)._known()
        self._cache = self._settings(), known
        return known

    def _settings(self) -> tuple[Any, ...]:
        return self.module, self.priors, self.findings


def _is_same(value: Any, usual: Any) -> bool:
    return value is usual or (isinstance(value, str) and value == usual)


def _scale(site: str) -> str:
    return f"{site}.scale"


def _check_width(width: int, likelihood: Likelihood, sizes: Sizes) -> None:
    needed = likelihood.outputs(sizes)
    is_binary = sizes.classes == 2 and isinstance(likelihood, Categorical)
    if width != needed and not (is_binary and width == 2):
        what = f"{sizes.classes} classes" if sizes.classes else f"{sizes.targets or 1} target(s)"
        raise ValueError(
            f"The module gives {width} output(s) for each row, but the likelihood "
            f"{type(likelihood).__name__} needs {'1 or 2' if is_binary else needed} for {what}. "
            "Change the width of its last layer."
        )
