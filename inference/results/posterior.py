"""The result of inference: draws, what is known of their quality, and what follows from them."""

import html
import math
import os
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor

from ..errors import advise, warn
from ..model.arguments import joint_on_copies
from ..model.sites import is_deterministic
from ..options import check_count
from ..parallel.threads import single_threaded
from ..samplers.base import Sampler
from . import export, storing
from .held_out import log_likelihood
from .new_elements import Names, Renewal
from .predictive import AtInputs, discrete_latents, posterior_predictive, with_inputs
from .prior import simulated
from .runs import Run, check_size, every

if TYPE_CHECKING:
    import pandas as pd

_ROWS_SHOWN = 30
_SAVED = ("statistics", "seconds", "log_evidence", "log_evidence_error")


class Posterior:
    """Draws from a posterior. `sample` and the estimators make one.

    Attributes:
        samples: Each latent and deterministic site's values, constrained, (chain, draw, ...).
        statistics: What the sampler recorded with each draw, (chain, draw).
        backend: What computed the density: "native", "torch" or "eager".
        diagnostics: Plain values; "converged" says whether anything was doubtful.
        seconds: The time spent to "compile", and to "sample", warm-up included.
        log_evidence, log_evidence_error: From SMC. Laplace's method gives the first only.

    A pickled or deep-copied Posterior keeps all of these, but not the model or its machine code.
    """

    _saved_run: dict[str, Any] | None = None  # of a file that was loaded with no model

    def __init__(
        self, samples: dict[str, Tensor], backend: str, diagnostics: dict[str, Any] | None = None
    ) -> None:
        self.samples, self.backend, self.diagnostics = samples, backend, diagnostics or {}
        self.statistics: dict[str, Tensor] = {}
        self.seconds: dict[str, float] = {}
        self.log_evidence: float | None = None
        self.log_evidence_error: float | None = None
        self._run: Run | None = None
        self._derived: list[str] = []  # the deterministic sites

    def summary(self) -> "pd.DataFrame":
        """Each number's mean, standard deviation, quantiles, bulk ESS and R-hat.

        Example:
            posterior.summary().loc["slope", "mean"]
        """
        return self._summary(None)

    def to_arviz(
        self,
        *,
        coords: Mapping[str, Any] | None = None,
        dims: Mapping[str, Sequence[str]] | None = None,
    ) -> Any:
        """ArviZ's InferenceData or, from ArviZ 1 on, its DataTree.

        Args:
            coords: The labels along each dimension. A plate is a dimension of its own name.
            dims: The names of a site's dimensions, after chain and draw.

        Example:
            data = posterior.to_arviz(coords={"feature": ["age", "dose"]}, dims={"w": ["feature"]})
            arviz.loo(data)
        """
        return export.to_arviz(self.samples, self.statistics, self._run, coords or {}, dims or {})

    def thinned(self, step: int) -> Self:
        """Every `step`-th draw of each chain. The diagnostics stay those of all the draws.

        Example:
            posterior.thinned(10).predictive(new_x)
        """
        check_count("step", step, 1)
        if step > (draws := self._shape()[1]):
            raise ValueError(f"step is {step}, but each chain has only {draws} draws.")
        samples, statistics = every(step, self.samples), every(step, self.statistics)
        run = self._run and self._run.thinned(step)
        return self._changed(samples=samples, statistics=statistics, _run=run, _saved_run=None)

    def extended(self, num_samples: int) -> Self:
        """These draws and `num_samples` more a chain, from where it stopped, with no warm-up.

        Example:
            posterior = posterior.extended(1000)
        """
        check_count("num_samples", num_samples, 1)
        run, started = self._require_run("draw more"), time.perf_counter()
        check_size(run.joint, len(run.z), run.z.shape[1] + int(num_samples))
        with single_threaded():
            run = run.extended(num_samples)
        longer = self._changed(**vars(from_run(run)))
        spent = self.seconds.get("sample", 0.0) + time.perf_counter() - started
        longer.seconds = self.seconds | {"sample": spent}
        announce(longer)
        return longer

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the draws, and the chains as they stopped, to one safetensors file, atomically.

        The file holds no code and no data, only a few sums by which `load` knows them again.

        Example:
            posterior.save("run.safetensors")
        """
        storing.write(Path(path), self._document())

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        model: Callable[..., Any] | None = None,
        *args: Any,
        model_kwargs: Mapping[str, Any] | None = None,
        sampler: Sampler | None = None,
    ) -> "Posterior":
        """The run that `save` or a checkpoint wrote. No code from the file is run.

        Args:
            model, args, model_kwargs: Those of the run; any others are refused. With no model,
                the result can be summarised and be a `warm_start`, but cannot predict or go on.
            sampler: Needed only to extend a run of your own `Sampler`, if that has a function or
                an object among its settings, or its class has moved to another module.

        Example:
            posterior = pp.Posterior.load("run.safetensors", model, x, y)
        """
        with storing.reading(Path(path)) as document:
            posterior = Posterior(*(document[k] for k in ("samples", "backend", "diagnostics")))
            vars(posterior).update({key: document[key] for key in _SAVED})
            posterior._derived, record = document["derived"], document["run"]
        if model is None:
            posterior._saved_run = record
        else:
            joint = joint_on_copies(model, args, model_kwargs)
            posterior._run = storing.restored_run(Path(path), document, joint, sampler)
        return posterior

    def predictive(
        self,
        *args: Any,
        model: Callable[..., Any] | None = None,
        model_kwargs: Mapping[str, Any] | None = None,
        new: Names = (),
        redraw: Names = (),
        seed: int = 0,
    ) -> dict[str, Tensor]:
        """New data and deterministic sites, (chain, draw, ...): `model(*args)` at each draw.

        With no arguments, the inputs are those that were fitted. Observed sites are drawn afresh,
        but a parameter that `condition` pins stays pinned, and so does an observed input of a
        site that these arguments leave unobserved. `model` may be another one with the same
        latent sites.

        Args:
            new: Latent sites, or plates, that have grown. They keep their old elements, which
                come first, and the further ones are drawn from the model at each draw.
            redraw: Latent sites, or plates, of which every element is drawn afresh.

        Example:
            new_y = posterior.predictive(new_x)["y"]
            with_new_groups = posterior.predictive(group, new=["effect"])
        """
        check_count("seed", seed, 0)
        run = self._require_run("predict")
        twin = with_inputs(run.joint, model, args, model_kwargs)
        inputs = AtInputs(run.joint, twin, Renewal(run.joint, new, redraw))
        return run.over_draws(posterior_predictive(inputs, run.z.flatten(0, 1), seed))

    def log_likelihood(
        self,
        *args: Any,
        model_kwargs: Mapping[str, Any] | None = None,
        new: Names = (),
        redraw: Names = (),
        seed: int = 0,
    ) -> dict[str, Tensor]:
        """Each observation's log likelihood in `model(*args)` at each draw: (chain, draw, ...).

        With no arguments, of the fitted data. `new` and `redraw` are as in `predictive`.

        Example:
            each = posterior.log_likelihood(test_x, test_y)["y"].flatten(0, 1)
            log_predictive = each.logsumexp(0) - math.log(len(each))  # one for each row
        """
        check_count("seed", seed, 0)
        run = self._require_run("score data")
        twin = with_inputs(run.joint, None, args, model_kwargs)
        inputs = AtInputs(run.joint, twin, Renewal(run.joint, new, redraw))
        return run.over_draws(log_likelihood(inputs, run.z.flatten(0, 1), seed))

    def discrete(self, *, seed: int = 0) -> dict[str, Tensor]:
        """The summed-out latents given the data, at each draw: (chain, draw, ...).

        The deterministic sites that depend on them are included.

        Example:
            shares = posterior.discrete()["cluster"].double().mean((0, 1))
        """
        check_count("seed", seed, 0)
        run = self._require_run("draw its discrete latents")
        return run.over_draws(discrete_latents(run.joint, run.z.flatten(0, 1), seed))

    def to_pyro(self) -> dict[str, Tensor]:
        """The latent sites alone, with all draws on one axis, as `pyro.infer.Predictive` needs.

        A deterministic site among them would keep its fitted value at new inputs.

        Example:
            pyro.infer.Predictive(model, posterior.to_pyro())(new_x)
        """
        return {k: x.flatten(0, 1) for k, x in self.samples.items() if k not in self._derived}

    def prior_predictive(
        self,
        *args: Any,
        num_samples: int = 1000,
        model_kwargs: Mapping[str, Any] | None = None,
        seed: int = 0,
    ) -> dict[str, Tensor]:
        """Every site, latents too, drawn from the prior: (1, num_samples, ...).

        Example:
            prior_y = posterior.prior_predictive()["y"]
        """
        joint = self._require_run("simulate").joint
        return simulated(with_inputs(joint, None, args, model_kwargs), num_samples, seed)

    def _document(self) -> dict[str, Any]:
        run = storing.run_record(self._run) if self._run else self._saved_run
        plain = {key: getattr(self, key) for key in ("samples", "backend", "diagnostics", *_SAVED)}
        return plain | {"derived": self._derived, "run": run, "checkpoint": None}

    def _changed(self, **attributes: Any) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self) | attributes)
        return twin

    def _require_run(self, purpose: str) -> Run:
        if self._run is None:
            raise ValueError(
                f"This Posterior holds no model, so it cannot {purpose}: it was pickled, copied or "
                "loaded without one. Use `save` and pp.Posterior.load(path, model, *args), or give "
                "its `to_pyro()` to pyro.infer.Predictive."
            )
        return self._run

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_run": None}

    def _lines(self) -> list[str]:
        chains, draws = self._shape()
        size = "one point" if self._is_one_point() else f"{chains} chains of {draws} draws"
        lines = [f"Posterior: {size}, {self.backend} back end."]
        if (temperature := self.diagnostics.get("temperature", 1)) < 1:
            lines.append(f"It is cold, at temperature {temperature:.3g}, and so not the exact one.")
        if "pareto_k" in self.diagnostics:
            lines.append(f"An approximation, with Pareto k {self.diagnostics['pareto_k']:.2f}.")
        if self.log_evidence is not None:
            error = "" if self.log_evidence_error is None else f" ± {self.log_evidence_error:.2f}"
            lines.append(f"Log evidence {self.log_evidence:.2f}{error}.")
        if shares := self.diagnostics.get("noncentred"):
            shown = ", ".join(f"{name} {share:.0%}" for name, share in list(shares.items())[:5])
            rest = f", and {len(shares) - 5} more" * (len(shares) > 5)
            lines.append(f"Non-centred while sampling: {shown}{rest}.")
        if self.diagnostics.get("judged_on") == "predictions":
            lines.append(
                "Convergence was judged on predictions. Units or components can swap, so the "
                "summaries of single parameters may mean little."
            )
        if not self.samples:
            lines.append("Every latent is summed out. discrete() draws the discrete ones exactly.")
        numbers = sum(x[0, 0].numel() for x in self.samples.values())
        if numbers > _ROWS_SHOWN:
            lines.append(f"The first {_ROWS_SHOWN} of {numbers} numbers; summary() has all.")
        return lines + self.diagnostics.get("advice", [])

    def _shape(self) -> torch.Size:
        """The chains, and the draws in each."""
        return (
            self._run.z if self._run else next(iter(self.samples.values()), torch.empty(0, 0))
        ).shape[:2]

    def _is_one_point(self) -> bool:
        return self._shape().numel() == 1

    def _summary(self, most: int | None) -> "pd.DataFrame":
        table = export.summary(self.samples, most)
        return table.assign(ess_bulk=math.nan, r_hat=math.nan) if self._is_one_point() else table

    def _table(self) -> "pd.DataFrame":
        table = self._summary(_ROWS_SHOWN)
        if self._is_one_point():
            return table[["mean"]].rename(columns={"mean": "value"})
        return table.round({"ess_bulk": 0, "r_hat": 3})

    def __repr__(self) -> str:
        table = [self._table().to_string(float_format="{:.6g}".format)] if self.samples else []
        return "\n".join([*self._lines(), *table])

    def _repr_html_(self) -> str:
        notes = "".join(f"<p>{html.escape(line)}</p>" for line in self._lines())
        table = self._table().to_html(float_format="{:.6g}".format)
        return f'<div class="tex2jax_ignore mathjax_ignore">{notes}{table}</div>'


def announce(posterior: Posterior) -> None:
    """Give the warnings of a run that has just ended."""
    if posterior.diagnostics.get("interrupted"):
        warn(
            f"Sampling was interrupted. The {posterior._shape()[1]} draws a chain so far are kept, "
            "and `extended` goes on from them."
        )
    advise(posterior.diagnostics["advice"])


def from_run(run: Run, kind: type[Posterior] = Posterior) -> Posterior:
    """The Posterior of any method's run. Its advice is for the caller to give as warnings."""
    samples = run.samples()
    found, further = run.judge(samples)
    advice = [*run.advice, *further]
    diagnostics = {"converged": not advice, **run.diagnostics, **found, "advice": advice}
    posterior = kind(samples, run.backend, diagnostics)
    posterior.statistics, posterior._run = run.statistics, run
    posterior.log_evidence, posterior.log_evidence_error = run.log_evidence, run.log_evidence_error
    sites = run.joint.sites
    posterior._derived = [k for k in samples if k in sites and is_deterministic(sites[k])]
    return posterior
