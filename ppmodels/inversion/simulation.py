"""Pairs of causes and effects from a model or a process, and the count of those that failed."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from copy import copy
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyro
import torch
from torch import Tensor

from ppmodels.inference.errors import warn
from ppmodels.inference.model.promotion import Promotion
from ppmodels.inference.model.sites import is_deterministic, is_factor, plates
from ppmodels.inference.parallel.progress import progress_bar
from ppmodels.inference.parallel.tasks import run_tasks
from ppmodels.inversion.programs import Program, Request, Runs, Sites, Values, as_tensor, joined
from ppmodels.process.contract import Process
from ppmodels.process.simulated import Simulated
from ppmodels.process.sizes import Sizes

_LOOPS, _BATCH = 64, 2000  # the tasks of a loop; the rows of a batch. Neither depends on n_jobs.
_HOPELESS = 200  # runs that all raise an error
_FACTORS = "\0factors"  # no site's name


class Pairs(NamedTuple):
    values: Values  # of the valid ones
    invalid: dict[str, int]  # how many others there were, by the reason


class _Share(NamedTuple):
    values: Values
    errors: list[str]


class Simulator:
    """A Pyro model, run forward. If it `is_vectorised`, that is inside one more plate."""

    def __init__(
        self,
        program: Program,
        causes: Sequence[str],
        effects: Sequence[str],
        is_vectorised: bool = False,
    ) -> None:
        self.program, self.causes, self.effects = program, list(causes), list(effects)
        self.is_vectorised, self.may_have_other_latents = is_vectorised, True
        self.computed: set[str] = set()  # the model's deterministic sites
        self._request = Request(partial(_values, [*causes, *effects]), [*causes, *effects])

    def first_sites(self, up_to_causes: bool = False) -> Sites:
        """Of one run that ends, or else that gets past the causes, where that is enough."""
        up_to_causes |= self.is_vectorised  # which may not take a single row
        names = self.causes if up_to_causes else [*self.causes, *self.effects]
        request = self._request._replace(until=self.causes if up_to_causes else ())
        errors: list[Exception] = []
        with self.program.context(0):
            while len(errors) < _HOPELESS:
                try:
                    sites = self.program.once(request, {})
                    break
                except Exception as error:
                    errors.append(error)
            else:
                errors[0].add_note(f"The model raised an error in each of {_HOPELESS} simulations.")
                raise errors[0]
        if missing := [name for name in names if name not in sites]:
            raise ValueError(
                f"The model has no site {missing[0]!r}; it has {list(sites)}. A computed value "
                "becomes a site through pyro.deterministic."
            )
        self.computed |= {name for name, site in sites.items() if is_deterministic(site)}
        if not up_to_causes:
            others = [site for name, site in sites.items() if name not in names]
            self.may_have_other_latents = not all(site["is_observed"] for site in others)
        return sites

    def pairs(self, rows: int, seed: int, n_jobs: int | None, progress: bool) -> Pairs:
        run, size = self._runner(rows)
        counts = [min(size, rows - start) for start in range(0, rows, size)]
        seeds = np.random.default_rng(seed).integers(2**62, size=len(counts)).tolist()
        tasks = [partial(_share, run, *each) for each in zip(counts, seeds, strict=True)]
        with progress_bar("simulating", rows, progress) as bar:
            shares = run_tasks(tasks, n_jobs, lambda k: bar.update(counts[k]))
        errors = Counter(error for share in shares for error in share.errors)
        return sifted(joined([share.values for share in shares]), errors)

    def changes_with(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        """Whether the same noise gives another pair with these arguments, and not with its own."""
        other = copy(self.program)
        other.args, other.kwargs = tuple(args), dict(kwargs)

        def pair(program: Program) -> Values:
            return program.each(self._request, {}, 1, 0).values

        def differ(a: Values, b: Values) -> bool:
            return any(not a[k].nan_to_num().equal(b[k].nan_to_num()) for k in a.keys() & b.keys())

        return differ(own := pair(self.program), pair(other)) and not differ(
            own, pair(self.program)
        )

    def _runner(self, rows: int) -> tuple[Callable[[int, int], Runs], int]:
        if self.is_vectorised:
            return partial(self._in_plate, self._batch_axes()), min(_BATCH, math.ceil(rows / 8))
        if self.program.suits_vmap(self._request, {}):
            return partial(self.program.together, self._request, {}), _BATCH
        return partial(self.program.each, self._request, {}), math.ceil(rows / _LOOPS)

    def _batch_axes(self) -> int:
        """The model's own, as far as it runs without the outer plate."""
        sites: Sites = {}
        with self.program.context(0), suppress(Exception):
            self.program.once(self._request, {}, sites)
        shapes = [len(getattr(site["fn"], "batch_shape", ())) for site in sites.values()]
        return max([0, *shapes, *(-dim for site in sites.values() for dim in plates(site))])

    def _in_plate(self, axes: int, count: int, seed: int) -> Runs:
        """If the batch raises an error, each of its rows is run alone."""

        def batch(size: int) -> Values:
            plate = pyro.plate("simulations", size, dim=-1 - axes)
            sites = self.program.once(self._request, {}, plate=plate)
            return {k: _rows_first(k, x, size, axes) for k, x in self._request.read(sites).items()}

        found, errors = [], []
        with self.program.context(seed):
            with suppress(Exception):
                return Runs(batch(count), [], [])
            for _ in range(count):
                try:
                    found.append(batch(1))
                except Exception as error:
                    errors.append(error)
        return Runs(joined(found), [], errors)


class ProcessSimulator(Simulator):
    """A process at one θ. Its cause is the site "c", and its effect "x"."""

    def __init__(self, process: Process, theta: Mapping[str, Any], sizes: Sizes) -> None:
        self.process, self.sizes = process, sizes
        self.theta = process.simulate(1, sizes, theta).theta
        super().__init__(Program(self._one_row, (), None), ["c"], ["x"])
        self.may_have_other_latents = False

    def simulated(self, rows: int, seed: int) -> Simulated:
        return self.process.simulate(rows, self.sizes, self.theta, seed=seed)

    def pairs(self, rows: int, seed: int, n_jobs: int | None, progress: bool) -> Pairs:
        simulated = self.simulated(rows, seed)
        return sifted({"c": simulated.c, "x": simulated.x}, Counter())

    def _one_row(self) -> None:
        with Promotion(torch.float64, torch.device("cpu")):
            c = pyro.sample("c", self.process.cause(self.theta))  # type: ignore[arg-type]
            pyro.sample("x", self.process.effect(c, self.theta))  # type: ignore[arg-type]


def simulator_for(
    model: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None,
    is_vectorised: bool,
    causes: list[str],
    effects: list[str],
) -> Simulator:
    if isinstance(model, Process):
        if len(args) + len(kwargs or ()) != 2 or (causes, effects) != (["c"], ["x"]):
            raise ValueError(
                "A process is inverted at one θ, as in pp.invert(process, theta, sizes). Its cause "
                "is 'c', and its effect 'x'."
            )
        return ProcessSimulator(model, *args, **kwargs or {})
    if not callable(model):
        raise TypeError(
            f"The model must be a Pyro program, a Process or a dict of pairs, not "
            f"{type(model).__name__}."
        )
    return Simulator(Program(model, args, kwargs), causes, effects, is_vectorised)


def checked_pairs(pairs: Any, names: list[str]) -> Pairs:
    """A user's own."""
    if not isinstance(pairs, Mapping) or not set(names) <= set(pairs):
        raise ValueError(f"The pairs must be a dict with the keys {names}.")
    values = {name: as_tensor(pairs[name]).clone() for name in names}
    if len({x.shape[:1] for x in values.values()}) > 1 or not values[names[0]].ndim:
        shapes = {name: tuple(x.shape) for name, x in values.items()}
        raise ValueError(f"The pairs need the same rows on each first axis, but are {shapes}.")
    return sifted(values, Counter())


def stream(seed: int, use: int) -> int:
    """A seed for one use, so that no guide is checked on the pairs that it learnt from."""
    return int(np.random.default_rng([seed, use]).integers(2**31))


def sifted(values: Values, errors: Counter[str]) -> Pairs:
    """Without the rows that are not finite. All that are left out are counted, and warned of."""
    invalid, factors = Counter(errors), values.pop(_FACTORS, None)
    is_valid = torch.ones(len(next(iter(values.values()), ())), dtype=torch.bool)
    tests = {f"NaN or infinity in {name!r}": x for name, x in values.items()}
    for reason, x in (
        tests if factors is None else {"ruled out by a factor": factors} | tests
    ).items():
        is_bad = is_valid & ~x.isfinite().reshape(len(x), -1).all(1)
        invalid[reason] += int(is_bad.sum())
        is_valid &= ~is_bad
    if factors is not None and len(factors[is_valid].unique(dim=0)) > 1:
        raise ValueError(
            "The model has a pyro.factor, which a simulation cannot follow unless it is 0 or −∞. "
            "Write that term as a pyro.sample site."
        )
    invalid, total = +invalid, len(is_valid) + errors.total()
    reasons = "; ".join(f"{reason} ({count:,})" for reason, count in invalid.most_common(3))
    if not is_valid.any():
        raise ValueError(f"All {total:,} simulations were invalid: {reasons}.")
    if invalid:
        warn(
            f"{invalid.total():,} of {total:,} simulations were invalid, and are left out: "
            f"{reasons}. The guide takes causes at which the simulator fails to be that much less "
            "likely. If they can really happen, mend the simulator."
        )
    return Pairs({name: x[is_valid] for name, x in values.items()}, dict(invalid.most_common()))


def _values(names: Sequence[str], sites: Sites) -> Values:
    if missing := [name for name in names if name not in sites]:
        raise LookupError(f"the run had no site {missing[0]!r}")
    values = {name: torch.as_tensor(sites[name]["value"]) for name in names}
    if factors := [
        site["fn"].log_prob(site["value"]) for site in sites.values() if is_factor(site)
    ]:
        values[_FACTORS] = sum(factors[1:], factors[0])
    return values


def _share(run: Callable[[int, int], Runs], count: int, seed: int) -> _Share:
    """Errors travel as text, since not all of them can be pickled."""
    runs = run(count, seed)
    lines = [f"{type(error).__name__}: {error}".splitlines()[0][:100] for error in runs.errors]
    return _Share(runs.values, lines)


def _rows_first(name: str, value: Tensor, rows: int, axes: int) -> Tensor:
    """Without the axes that only kept a site clear of the model's own plates."""
    if value.shape[:1] != (rows,):
        raise ValueError(f"{name!r} has shape {tuple(value.shape)}, not {rows} rows first")
    for _ in range(axes):
        value = value.squeeze(1) if value.ndim > 1 else value
    return value.detach().clone()
