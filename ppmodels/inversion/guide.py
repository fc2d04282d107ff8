"""`Guide`: the posterior over a simulator's causes, for any observation of its effects."""

import os
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from ppmodels.inference.errors import warn
from ppmodels.inference.model.isolation import isolated
from ppmodels.inference.options import check_count
from ppmodels.inference.results.diagnostics import from_groups
from ppmodels.inversion import storing
from ppmodels.inversion.chain import Chain
from ppmodels.inversion.checks import GuideCheck, GuideVerdict, as_table, check_draws, judge
from ppmodels.inversion.correction import Corrected, correct
from ppmodels.inversion.effects import Effects
from ppmodels.inversion.fitting import Lesson, fit_chain
from ppmodels.inversion.priors import check_sites
from ppmodels.inversion.programs import Program, Request, Values, as_tensor, unpadded
from ppmodels.inversion.pyro_guide import draw_causes, draw_other_latents
from ppmodels.inversion.simulation import Simulator, checked_pairs, simulator_for, stream

Given = Mapping[str, Any]  # tensors, arrays or numbers, by the name of their site

_AT_ONCE = 2**17  # draws
_CHECKING, _DRAWING = 2, 3  # uses of a seed


class Guide:
    """q(causes | effects), which `invert` has learnt from simulations.

    Its methods take dicts by the names of sites. Each value has the shape of its site, or one more
    axis in front for several rows.

    Attributes:
        causes, effects: The names of the sites.
        method: "committee" or "map".
        rows: The number of valid pairs that it learnt from.
        invalid: The number of other simulations, by the reason for which they were left out.

    Example:
        guide = pp.invert(model, causes=["c"], effects=["x"])
        guide.sample({"x": observed}, 1000)["c"].mean(0)
    """

    def __init__(
        self,
        effects: Effects,
        chain: Chain,
        facts: Mapping[str, Any],
        simulator: Simulator | None,
        lesson: Lesson | None = None,
    ) -> None:
        self._effects, self._chain = effects, chain
        self._simulator, self._lesson = simulator, lesson
        self.causes, self.effects = [cause.name for cause in chain.causes], list(effects.shapes)
        self.method: str = facts["method"]
        self.rows: int = facts["rows"]
        self.invalid: dict[str, int] = facts["invalid"]

    def __repr__(self) -> str:
        failed = f", {sum(self.invalid.values()):,} more invalid" if self.invalid else ""
        return (
            f"Guide({self.causes} given {self.effects}: {self.method}, {self.rows:,} pairs{failed})"
        )

    def sample(self, effects: Given, draws: int = 1000, *, seed: int = 0) -> dict[str, Tensor]:
        """Draws of the causes, inside the prior's support and in the model's dtype.

        Returns:
            Each cause as (draws, ...); for several observations, as (draws, observations, ...).
            The same seed and observation give the same draws.

        Example:
            guide.sample({"x": observed}, 400)["c"]
        """
        values, is_one = self._observed(effects)
        drawn = self._draw(self._effects.inputs(values), draws, seed)
        return {name: x[:, 0] for name, x in drawn.items()} if is_one else drawn

    def log_prob(self, causes: Given, effects: Given) -> Tensor:
        """log q(causes | effects) in the causes' own units; −∞ outside the prior's support.

        Returns:
            One float64 number for each row. Either side may be a single one, for all the rows.

        Example:
            E = -guide.log_prob({"c": c}, {"x": x}).mean()
        """
        shapes = {cause.name: cause.shape for cause in self._chain.causes}
        (c, is_one), (x, is_one_too) = _rows("causes", causes, shapes), self._observed(effects)
        counts = len(c[self.causes[0]]), len(x[self.effects[0]])
        if min(counts) > 1 and counts[0] != counts[1]:
            raise ValueError("There are {} rows of causes, but {} of effects.".format(*counts))
        c = {name: value.expand(max(counts), *value.shape[1:]) for name, value in c.items()}
        log_q = self._chain.log_prob(self._effects.inputs(x).expand(max(counts), -1), c)
        return log_q[0] if is_one and is_one_too else log_q

    def summary(self, effects: Given, draws: int = 4000, *, seed: int = 0) -> pd.DataFrame:
        """For one observation: each cause's mean, standard deviation, median and 90% interval.

        Example:
            guide.summary({"x": observed}).loc["c[0]", "mean"]
        """
        table = as_table(self.sample(self._one(effects), draws, seed=seed))
        levels = {f"{p:.0%}": table.quantile(p, interpolation="nearest") for p in (0.05, 0.5, 0.95)}
        return pd.DataFrame({"mean": table.mean(), "sd": table.std(), **levels})

    def to_arviz(self, effects: Given, draws: int = 4000, *, seed: int = 0) -> Any:
        """Draws for one observation, as a posterior of one chain.

        Example:
            arviz.plot_pair(guide.to_arviz({"x": observed}))
        """
        drawn = self.sample(self._one(effects), draws, seed=seed)
        return from_groups({"posterior": {name: x[None].numpy() for name, x in drawn.items()}})

    def uncertainty(self, effects: Given, draws: int = 200, *, seed: int = 0) -> Tensor:
        """How unsure the guide is of its own answer: how far its members are from their vote.

        Returns:
            Their mean relative entropy in nats, for each observation. It is 0 if they agree, and
            it falls as simulations are added.

        Example:
            guide.uncertainty({"x": observed})
        """
        if self.method != "committee":
            raise ValueError("One network has no members to disagree. Use method='committee'.")
        values, is_one = self._observed(effects)
        inputs = self._effects.inputs(values)
        drawn = {name: x.flatten(0, 1) for name, x in self._draw(inputs, draws, seed).items()}
        nats = self._chain.disagreement(inputs.repeat(draws, 1), drawn).view(draws, -1).nanmean(0)
        return nats[0] if is_one else nats

    def correct(self, effects: Given, draws: int = 4000, *, seed: int = 0) -> Corrected:
        """Weight the draws for one observation by the model's density, where it has one.

        Returns:
            The corrected `samples`, the `log_evidence`, the guide's `G`, and `pareto_k`.

        Example:
            guide.correct({"x": observed}).log_evidence
        """
        simulator, values = self._model("correct"), self._observed(self._one(effects))[0]
        inputs, sites = self._effects.inputs(values), simulator.first_sites()
        for name in values.keys() & sites.keys():  # plain numbers take the model's own dtype
            values[name] = values[name].to(as_tensor(sites[name]["value"]).dtype)
        drawn = {name: x[:, 0] for name, x in self._draw(inputs, draws, seed).items()}
        log_q = self._chain.log_prob(inputs.expand(draws, -1), drawn)
        return correct(simulator.program, drawn, log_q, values, seed)

    def starts(self, effects: Given, num_chains: int = 8, *, seed: int = 0) -> list[Values]:
        """A draw of the continuous causes for each chain of `pp.sample`.

        Example:
            pp.sample(model, observed, init_values=guide.starts({"x": observed}))
        """
        drawn = self.sample(self._one(effects), num_chains, seed=seed)
        causes = self._chain.causes
        names = [c.name for c in causes if c.is_drawn and c.coordinates[0].kind == "number"]
        return [{name: drawn[name][chain] for name in names} for chain in range(num_chains)]

    def check(
        self,
        pairs: int | Given = 500,
        draws: int = 199,
        *,
        seed: int = 0,
        n_jobs: int | None = None,
        progress: bool = True,
    ) -> GuideCheck:
        """Test the guide on pairs that it has not seen: so many new simulations, or your own.

        Returns:
            Its `E`, the ranks of the true causes, and `is_calibrated`. `pp.plots.ranks`,
            `coverage` and `recovery` draw it.

        Example:
            guide.check().to_frame()
        """
        truth, inputs = self._test_pairs(pairs, seed, n_jobs, progress)
        drawn, log_q = self._draw(inputs, draws, seed), self._chain.log_prob(inputs, truth)
        return check_draws(truth, drawn, log_q, seed)

    def verdict(
        self,
        pairs: int | Given = 1000,
        *,
        seed: int = 0,
        n_jobs: int | None = None,
        progress: bool = True,
    ) -> GuideVerdict:
        """Is the committee worth it? Fits the other method to the same pairs, and tests both.

        Returns:
            The `winner`, and the `difference` in E on so many new simulations, or on your own.

        Example:
            print(guide.verdict())
        """
        if self._lesson is None:
            raise ValueError("A file does not keep the pairs. Ask for the verdict before saving.")
        truth, inputs = self._test_pairs(pairs, seed, n_jobs, progress)
        other = "map" if self.method == "committee" else "committee"
        chains = {self.method: self._chain, other: fit_chain(self._lesson, other, n_jobs, progress)}
        return judge(*(chains[method].log_prob(inputs, truth) for method in ("committee", "map")))

    def __call__(self, *args: Any, **kwargs: Any) -> Values:
        """As a Pyro guide, for the observation that the model makes with these arguments."""
        simulator = self._model("read an observation from its arguments")
        program = Program(simulator.program.model, args, kwargs)
        with program.context(0):
            sites = program.once(Request(dict, until=self.effects), {})
        if unseen := [k for k in self.effects if k not in sites or not _is_given(sites[k])]:
            raise ValueError(
                f"With these arguments the model does not observe {unseen[0]!r}. Pass the data as "
                f"it expects them, or use guide.given({{{unseen[0]!r}: observed}}) as the guide."
            )
        observed, own = {name: sites[name]["value"] for name in self.effects}, simulator.program
        known = {id(x) for x in (*observed.values(), *own.args, *own.kwargs.values())}
        is_new = any(id(x) not in known for x in (*args, *kwargs.values()))
        if is_new and simulator.changes_with(args, kwargs):
            warn(
                "With these arguments the model is not the one that the guide was trained on, so "
                "the draws are not its posterior. Invert the model again with them."
            )
        return self.given(observed)(*args, **kwargs)

    def given(self, effects: Given) -> Callable[..., Values]:
        """A Pyro guide for one observation, whatever the model's arguments.

        Example:
            pyro.infer.Predictive(model, guide=guide.given({"x": observed}), num_samples=100)()
        """
        one = self._one(effects)
        return partial(self._as_guide, one, self._effects.inputs(self._observed(one)[0]))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one safetensors file, which holds no code.

        Example:
            guide.save("guide.safetensors")
        """
        facts = {"method": self.method, "rows": self.rows, "invalid": self.invalid}
        storing.write(Path(path), self._effects, self._chain, facts)

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        model: Any = None,
        *args: Any,
        model_kwargs: Given | None = None,
        vectorised: bool = False,
        summary: Callable[[Tensor], Any] | Given | None = None,
    ) -> "Guide":
        """The guide that `save` wrote. The other arguments are as they were for `invert`.

        The model is needed to simulate, to correct, and for limits that follow other causes. A
        summary is needed if it was a function.

        Example:
            pp.Guide.load("guide.safetensors").sample({"x": observed})
        """
        effects, chain, facts = storing.read(Path(path), summary)
        if model is not None:
            names = [cause.name for cause in chain.causes], list(effects.shapes)
            simulator = simulator_for(model, args, model_kwargs, vectorised, *names)
            check_sites(chain.causes, simulator.first_sites(up_to_causes=True))
            return cls(effects, replace(chain, program=simulator.program), facts, simulator)
        if following := [cause.name for cause in chain.causes if cause.limits is None]:
            raise ValueError(
                f"The limits of {following[0]!r} follow other causes, and a file holds no code. "
                "Pass the model too: pp.Guide.load(path, model, *args)."
            )
        return cls(effects, chain, facts, None)

    def _as_guide(self, effects: Values, inputs: Tensor, /, *args: Any, **kwargs: Any) -> Values:
        values = draw_causes(
            self._chain, inputs, self._simulator.computed if self._simulator else ()
        )
        if self._simulator is not None and self._simulator.may_have_other_latents:
            model = partial(self._simulator.program.model, *args, **kwargs)
            draw_other_latents(self._chain, model, values | effects)
        return values

    def _draw(self, inputs: Tensor, draws: int, seed: int) -> Values:
        """(draws, observations, ...). Other observations get other noise from the same seed."""
        check_count("draws", draws, 1)
        check_count("seed", seed, 0)
        own = stream(seed, _DRAWING) + zlib.crc32(inputs.half().numpy().tobytes())
        with isolated(seed=own):
            rows = (torch.arange(draws * len(inputs)) % len(inputs)).split(_AT_ONCE)
            parts = [self._chain.draw(inputs[part]) for part in rows]
        joined = {name: torch.cat([part[name] for part in parts]) for name in self.causes}
        return {name: x.unflatten(0, (draws, len(inputs))) for name, x in joined.items()}

    def _observed(self, effects: Given) -> tuple[Values, bool]:
        values, is_one = _rows("effects", effects, self._effects.shapes)
        for name, x in values.items():
            if not x.isfinite().all():
                raise ValueError(
                    f"The observed {name!r} has NaN or infinity. A guide can allow for missing "
                    "values only if the simulator marks them, by a finite value or another effect."
                )
        return values, is_one

    def _one(self, effects: Given) -> Values:
        values, _ = self._observed(effects)
        if (count := len(values[self.effects[0]])) != 1:
            raise ValueError(f"This takes one observation, not {count}.")
        return {name: x[0] for name, x in values.items()}

    def _model(self, purpose: str) -> Simulator:
        if self._simulator is None:
            raise ValueError(
                f"To {purpose}, the guide needs the model. Pass it to pp.invert or to "
                "pp.Guide.load."
            )
        return self._simulator

    def _test_pairs(
        self, pairs: int | Given, seed: int, n_jobs: int | None, progress: bool
    ) -> tuple[Values, Tensor]:
        check_count("seed", seed, 0)
        if isinstance(pairs, Mapping):
            values = checked_pairs(pairs, [*self.causes, *self.effects]).values
        else:
            check_count("pairs", pairs, 2)
            simulator = self._model("simulate pairs, if you pass none of your own")
            values = simulator.pairs(pairs, stream(seed, _CHECKING), n_jobs, progress).values
        truth = _rows("causes", values, {cause.name: cause.shape for cause in self._chain.causes})[
            0
        ]
        return truth, self._effects.inputs(self._observed(values)[0])


def _is_given(site: Any) -> bool:
    return site["is_observed"] and not site["infer"].get("_deterministic")


def _rows(role: str, given: Given, shapes: Mapping[str, Sequence[int]]) -> tuple[Values, bool]:
    """The values with the same rows first, and whether none of them had such an axis."""
    if not isinstance(given, Mapping) or not shapes.keys() <= given.keys():
        raise ValueError(f"The {role} must be a dict with the keys {list(shapes)}.")
    values = {name: unpadded(as_tensor(given[name]), shape) for name, shape in shapes.items()}
    for name, x in values.items():
        shape = tuple(shapes[name])
        if (x.shape != shape and x.shape[1:] != shape) or not x.numel():
            raise ValueError(
                f"{name!r} must have the shape {shape}, or one more axis in front for several "
                f"rows, but has {tuple(x.shape)}."
            )
    counts = {len(x) for name, x in values.items() if x.ndim > len(shapes[name])}
    if len(counts) > 1:
        raise ValueError(f"The {role} differ in their number of rows: {sorted(counts)}.")
    rows = max(counts, default=1)
    return {name: x.expand(rows, *shapes[name]) for name, x in values.items()}, not counts
