"""One definition of how data arise, and the three Pyro programs that follow from it."""

import copy
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, ClassVar, Self, TypeVar

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from pyro.poutine.runtime import get_plates
from sklearn.base import BaseEstimator
from sklearn.utils import check_array
from torch import Tensor
from torch.distributions import Distribution

from ppmodels.frames import as_pandas
from ppmodels.inference.model.draws import DrawLatents
from ppmodels.inference.model.isolation import isolated
from ppmodels.inference.model.promotion import Promotion
from ppmodels.inference.options import check_count
from ppmodels.process.arguments import as_parameter, check_cause, complete_theta, count_rows
from ppmodels.process.fitted import Fitted
from ppmodels.process.likelihood import Likelihood
from ppmodels.process.marginals import NoMarginal, log_marginal
from ppmodels.process.simulated import Simulated
from ppmodels.process.sizes import Sizes, Theta

Kind = TypeVar("Kind", bound="Process")


class Process(BaseEstimator):
    """How a cause c gives rise to data x: p(θ), Q(c|θ) and Q(x|c,θ).

    A subclass writes `prior`, `cause` and `effect`, and stores the arguments of its `__init__`
    unchanged under their own names. It holds neither data nor fitted values. `prior` and `head`
    are traced and vectorised over θ, so they should not branch on the value of a tensor. It sees
    X and y in their own units, unless it asks for them to be standardised.

    Example:
        class TwoClouds(pp.Process):
            def prior(self, sizes):
                centres = dist.Normal(0.0, 3.0).expand([2, sizes.inputs]).to_event(2)
                return {"centre": pyro.sample("centre", centres)}

            def cause(self, theta):
                return dist.Categorical(torch.ones(2))

            def effect(self, c, theta):
                return dist.Normal(theta["centre"][c], 1.0).to_event(1)

        classifier = pp.Classifier(TwoClouds()).fit(X, y)
    """

    tasks: ClassVar[tuple[str, ...]] = ("classify",)
    methods: ClassVar[tuple[str, ...]] = (
        "committee",
        "map",
        "laplace",
        "ensemble",
        "early_stopping",
        "variational",
    )
    objectives: ClassVar[tuple[str, ...]] = ("conditional", "joint")
    """The joint objective needs `cause` and `effect` to be normalised and differentiable."""
    vector_targets: ClassVar[bool] = False
    """Whether a continuous c may be a vector, of length `sizes.targets`."""
    takes_arrays: ClassVar[bool] = False
    """Whether X may have any shape (rows, ...), and reaches the process with its values unchanged.

    Whole numbers stay whole, since they may be tokens. `sizes.shape` is the shape of a row.
    """
    standardise_inputs: ClassVar[bool] = False
    """Whether the estimators shift and scale the inputs, for priors that suit any units."""
    standardise_target: ClassVar[bool] = False
    """The same for a continuous c."""
    keeps_units: ClassVar[bool] = False
    """Whether the network's outputs have a meaning already, which no default may change."""
    may_be_cooled: ClassVar[bool] = False
    """Whether a classifier's committee may draw from a cold posterior, if that predicts better."""
    needs_float64: ClassVar[bool] = False
    """Whether float32 is too coarse for the head, even with weights of unit size."""
    features_are_inputs: ClassVar[bool] = True
    """Whether `features` leaves the columns of a table as they are."""
    robust_to: ClassVar[tuple[str, ...]] = ()
    """What else standardising deals with: "wild_cells", "long_tails", "collinearity"."""

    @property
    def has_unit_weights(self) -> bool:
        """Whether the sites are of about unit size, if c is. The methods are then quicker."""
        return self.standardise_inputs

    def prior(self, sizes: Sizes) -> Theta:
        """Draw θ with `pyro.sample`, and return it with any values derived from it."""
        raise NotImplementedError(f"{type(self).__name__} must define prior(sizes).")

    def cause(self, theta: Theta) -> Distribution:
        """Q(c|θ) for one row: a Categorical if c is a class."""
        raise NotImplementedError(f"{type(self).__name__} must define cause(theta).")

    def effect(self, c: Tensor, theta: Theta) -> Distribution:
        """Q(x|c,θ), with the shape of c as its batch shape and one row of x as its event."""
        raise NotImplementedError(f"{type(self).__name__} must define effect(c, theta).")

    def head(self, x: Tensor, theta: Theta) -> Distribution:
        """q(c|x,θ), of batch shape (rows,). By default Bayes' rule: ∝ Q(c|θ) Q(x|c,θ)."""
        return self._bayes_rule(x, theta)

    def marginalised(
        self, x: Tensor, known: Tensor | None, theta: Theta
    ) -> tuple[Tensor, Distribution]:
        """log Q(known inputs) at each row, and q(c | known inputs). The other inputs hold 0.

        The joint objective uses this for missing inputs and unlabelled rows. `known` is None if
        every input is. By default it is Bayes' rule, with the marginals of `effect`.
        """
        cause = self.cause(theta)
        if not isinstance(cause, torch.distributions.Categorical):
            raise NoMarginal(
                f"To sum out missing values with a continuous target, {type(self).__name__} must "
                "define marginalised(x, known, theta). Or impute X, and drop the rows without a y."
            )
        effect = self._row_effect(torch.arange(cause.logits.shape[-1], device=x.device), theta, x)
        if known is None:
            logits = cause.logits + effect.log_prob(x.unsqueeze(1))
        else:
            logits = cause.logits + log_marginal(effect, x.unsqueeze(1), known.unsqueeze(1))
        return logits.logsumexp(-1), dist.Categorical(logits=logits)

    def scales(self, sizes: Sizes) -> dict[str, tuple[str, ...]]:
        """Each site that is a prior scale, with the Normal sites it scales; ("c",) for noise."""
        return {}

    def start(self, x: Tensor, c: Tensor, sizes: Sizes, seed: int) -> Theta:
        """Where one chain starts, for some of the sites. The rest are drawn from the prior."""
        return {}

    def prepare(self, X: Any) -> Tensor:
        """The user's inputs as x, with rows on the first axis and inputs on the last."""
        table = check_array(as_pandas(X), dtype=[np.float64, np.float32], order="C", input_name="X")
        return torch.tensor(table)

    def for_inputs(self, x: Tensor, sizes: Sizes) -> Self:
        """The process for rows like these, whose head takes their `features`."""
        return self

    def for_target(self, mean: Tensor, scale: Tensor) -> Self:
        """The process for a c that stands for y = mean + scale × c."""
        return self

    def features(self, x: Tensor) -> Tensor:
        """What the head of a process from `for_inputs` takes in place of x, row for row.

        It is the part of the head that does not depend on θ, and the estimators compute it once.
        `for_data`, `start` and `fixed_sites` are given features too.
        """
        return x

    def likelihood_for(self, sizes: Sizes) -> Likelihood | None:
        """The likelihood that makes the head. None leaves it to be read off the head itself."""
        return None

    def for_objective(self, objective: str) -> Self:
        """The process to fit. A joint fit may need sites that the head ignores."""
        return self

    def for_data(self, x: Tensor, c: Tensor, sizes: Sizes, target_scale: Tensor) -> Self:
        """The process to fit, with each setting that depends on the data filled in.

        One unit of c is `target_scale` units of the user's y.
        """
        return self

    def fixed_sites(self, x: Tensor, c: Tensor, sizes: Sizes, seed: int) -> Theta:
        """Sites that a fit holds at values taken from the data, and stores with its draws."""
        return {}

    def check_inputs(self, x: Tensor, sizes: Sizes, theta: Theta | None = None) -> None:
        """Refuse an x that the head cannot take. Unlike the head, this may branch on values.

        After a fit it is called once more with one member's θ, and may warn of a doubtful head.
        """

    def log_equivalent_modes(self, sizes: Sizes) -> float | None:
        """The log of the number of modes that differ only by a symmetry, if that is known."""
        return None

    def describe_fit(self, fitted: Fitted) -> Any:
        """What an estimator offers as `model_`: the family's own results, in the user's terms."""
        return None

    def model(
        self,
        x: Tensor | None = None,
        c: Tensor | None = None,
        *,
        sizes: Sizes | None = None,
        theta: Mapping[str, Tensor] | None = None,
        rows: int | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Draw θ, then c, then x, holding fixed whichever are given. Returns (x, c)."""
        rows = count_rows(x, c, rows)
        parameters = theta_for(self, x, c, sizes, theta)
        with pyro.plate("rows", rows, dim=-1):
            c = pyro.sample("c", self.cause(parameters), obs=c)  # type: ignore[arg-type]
            effect = self._row_effect(c, parameters, x)
            return pyro.sample("x", effect, obs=x), c  # type: ignore[arg-type]

    def guide(
        self,
        x: Tensor,
        c: Tensor | None = None,
        *,
        sizes: Sizes | None = None,
        theta: Mapping[str, Tensor] | None = None,
    ) -> Tensor:
        """Invert `model`: draw c from the head. A c that is given leaves no site to draw."""
        if c is None:
            return self.conditional(x, sizes=sizes, theta=theta)
        count_rows(x, c)
        theta_for(self, x, c, sizes, theta)
        return c

    def conditional(
        self,
        x: Tensor,
        c: Tensor | None = None,
        *,
        sizes: Sizes | None = None,
        theta: Mapping[str, Tensor] | None = None,
    ) -> Tensor:
        """Draw θ, then observe c under the head: the density p(θ) Π q(cₙ|xₙ,θ). Returns c."""
        rows = count_rows(x, c)
        head = self.head(x, theta_for(self, x, c, sizes, theta))
        # The plate would broadcast a head of shape (rows, 1) to (rows, rows) without a word.
        if head.batch_shape[-1:] != (rows,) or math.prod(head.batch_shape) != rows:
            raise ValueError(
                f"{type(self).__name__}.head must have batch shape ({rows},), one entry for each "
                f"row, not {tuple(head.batch_shape)}."
            )
        with pyro.plate("rows", rows, dim=-1):
            return pyro.sample("c", head, obs=c)  # type: ignore[arg-type]

    def simulate(
        self, rows: int, sizes: Sizes, theta: Mapping[str, Any] | None = None, *, seed: int = 0
    ) -> Simulated:
        """Draw pairs (x, c) in float64, at θ or else at one draw from the prior.

        Returns:
            The rows, as arrays `X` and `y` and as tensors `x` and `c`. It also has their `theta`,
            and the true `posterior` of c at each row.

        Example:
            data = pp.Linear().simulate(100, pp.Sizes(inputs=2, classes=3))
        """
        check_count("rows", rows, 1)
        check_count("seed", seed, 0)
        with in_float64(seed, validate=True), DrawLatents():
            given = None if theta is None else {k: as_parameter(v) for k, v in theta.items()}
            drawn = theta_for(self, None, None, sizes, given)
            # A stream of its own, so that θ and the rows are independent whichever seed gave θ.
            torch.default_generator.manual_seed(int(np.random.default_rng(seed).integers(2**63)))
            x, c = self.model(sizes=sizes, theta=drawn, rows=rows)
        return Simulated(sizes, drawn, x, c, self._unprepared(x), self._true_posterior)

    def _unprepared(self, x: Tensor) -> Any:
        """The inverse of `prepare`."""
        return x.numpy()

    def _bayes_rule(self, x: Tensor, theta: Theta) -> Distribution:
        cause = self.cause(theta)
        if not isinstance(cause, torch.distributions.Categorical):
            raise TypeError(
                f"{type(self).__name__} must define head(x, theta): Bayes' rule is applied only "
                f"when cause() is a Categorical, and it is a {type(cause).__name__}."
            )
        classes = torch.arange(cause.logits.shape[-1], device=x.device)
        effect = self._row_effect(classes, theta, x)
        return dist.Categorical(logits=cause.logits + effect.log_prob(x.unsqueeze(1)))

    def _true_posterior(self, x: Tensor, theta: Theta) -> Distribution:
        """Q(c|x,θ). A head may be simpler than that, so it is trusted only if it must be."""
        with in_float64(seed=0, validate=True):
            if "joint" not in self.objectives:
                return self.head(x, theta)
            cause = self.cause(theta)
            if isinstance(cause, torch.distributions.Categorical):
                return self._bayes_rule(x, theta)
            head = self.head(x, theta)
        with in_float64(seed=0):
            # If the head is exact, Q(c) Q(x|c) / q(c|x) is Q(x) whatever c is.
            first, second = (
                self.cause(theta).log_prob(c)
                + self._row_effect(c, theta, x).log_prob(x)
                - head.log_prob(c)
                for c in (head.sample(), head.sample())
            )
        if not torch.allclose(first, second, rtol=1e-6, atol=1e-4):
            raise ValueError(
                f"{type(self).__name__}.head is not the exact inversion of its cause and effect, "
                "so the true posterior is not known. E can still be measured, by cross_entropy."
            )
        return head

    def _sizes(self, x: Tensor | None, c: Tensor | None, sizes: Sizes | None) -> Sizes:
        if sizes is None:
            if x is None or (c is None and "classify" in self.tasks):
                raise ValueError(
                    f"The sizes cannot be inferred without {'x' if x is None else 'c'}: pass "
                    "sizes=Sizes(inputs, classes), with classes=None for a continuous c."
                )
            sizes = self._inferred_sizes(x, c)
        if x is not None and (inputs := self._input_sizes(x).inputs) != sizes.inputs:
            raise ValueError(f"x has {inputs} inputs, but sizes says {sizes.inputs}.")
        if sizes.targets is not None and not self.vector_targets:
            raise ValueError(f"{type(self).__name__} takes no vector c: c must have shape (rows,).")
        if c is not None:
            check_cause(c, sizes)
        check_task(self, sizes.task)
        return sizes

    def _input_sizes(self, x: Tensor) -> Sizes:
        if self.takes_arrays:
            return Sizes(math.prod(x.shape[1:]), shape=tuple(x.shape[1:]))
        return Sizes(x.shape[-1])

    def _inferred_sizes(self, x: Tensor, c: Tensor | None) -> Sizes:
        sizes = self._input_sizes(x)
        if c is None:
            return sizes
        if c.is_floating_point():
            return replace(sizes, targets=c.shape[1] if c.ndim == 2 else None)
        return replace(sizes, classes=max(int(c.max()) + 1, 2))

    def _row_effect(self, c: Tensor, theta: Theta, x: Tensor | None) -> Distribution:
        effect = self.effect(c, theta)
        if not effect.event_shape or (x is not None and len(effect.event_shape) != x.ndim - 1):
            raise ValueError(
                f"{type(self).__name__}.effect must have one row of x as its event, but its event "
                f"shape is {tuple(effect.event_shape)}. Is .to_event(1) missing?"
            )
        return effect


def theta_for(
    process: Process,
    x: Tensor | None,
    c: Tensor | None,
    sizes: Sizes | None,
    given: Mapping[str, Tensor] | None,
) -> Theta:
    """The first step of a process's Pyro programs: θ, drawn or given, in the precision of x."""
    sizes = process._sizes(x, c, sizes)
    if given is not None:
        theta = complete_theta(process.prior, process.for_objective("joint").prior, given, sizes)
    elif any(plate.vectorized for plate in get_plates()):
        raise ValueError(
            "A process takes one θ at a time, so it cannot be drawn inside a plate. Use "
            "Predictive(parallel=False), or an ELBO with vectorize_particles=False."
        )
    else:
        theta = process.prior(sizes)
    if x is None or not x.is_floating_point():
        return theta
    return {
        name: value.to(x.dtype) if value.is_floating_point() else value
        for name, value in theta.items()
    }


def check_task(process: Process, task: str) -> None:
    if task not in process.tasks:
        raise ValueError(f"{type(process).__name__} cannot {task}: its tasks are {process.tasks}.")


def with_settings(process: Kind, **settings: Any) -> Kind:
    """A copy with these attributes changed, even if a subclass's `__init__` does not take them."""
    changed = copy.copy(process)
    for name, value in settings.items():
        setattr(changed, name, value)
    return changed


@contextmanager
def in_float64(seed: int | None = None, *, validate: bool = False) -> Iterator[None]:
    """Run a process as inference does, so that its float32 constants can meet float64 values."""
    promotion = Promotion(torch.float64, torch.device("cpu"))
    with isolated(seed=seed, validate=validate), torch.no_grad(), promotion:
        yield
