"""The result of inference: draws, what is known of their quality, and what follows from them."""

import html
import math
import time
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Self

from torch import Tensor

from ..errors import advise, warn
from ..model.joint import LogJoint, is_data, is_enumerated
from ..options import check_count
from . import export
from .predictive import is_row_by_row, simulate
from .runs import Run, check_size, every

if TYPE_CHECKING:
    import pandas as pd

_ROWS_SHOWN = 30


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

    def __init__(
        self, samples: dict[str, Tensor], backend: str, diagnostics: dict[str, Any] | None = None
    ) -> None:
        self.samples, self.backend, self.diagnostics = samples, backend, diagnostics or {}
        self.statistics: dict[str, Tensor] = {}
        self.seconds: dict[str, float] = {}
        self.log_evidence: float | None = None
        self.log_evidence_error: float | None = None
        self._run: Run | None = None

    def summary(self) -> "pd.DataFrame":
        """Each number's mean, standard deviation, quantiles, bulk ESS and R-hat."""
        return self._summary(None)

    def to_arviz(self) -> Any:
        """ArviZ's InferenceData or, from ArviZ 1 on, its DataTree."""
        return export.to_arviz(self.samples, self.statistics, self._run)

    def thinned(self, step: int) -> Self:
        """Every `step`-th draw of each chain. The diagnostics stay those of all the draws."""
        check_count("step", step, 1)
        if step > (draws := next(iter(self.samples.values())).shape[1]):
            raise ValueError(f"step is {step}, but each chain has only {draws} draws.")
        samples, statistics = every(step, self.samples), every(step, self.statistics)
        run = self._run and self._run.thinned(step)
        return self._changed(samples=samples, statistics=statistics, _run=run)

    def extended(self, num_samples: int) -> Self:
        """These draws and `num_samples` more a chain, from where it stopped, with no warm-up."""
        check_count("num_samples", num_samples, 1)
        run, started = self._require_run("draw more"), time.perf_counter()
        check_size(run.joint, len(run.z), run.z.shape[1] + int(num_samples))
        longer = self._changed(**vars(from_run(run.extended(num_samples))))
        spent = self.seconds.get("sample", 0.0) + time.perf_counter() - started
        longer.seconds = self.seconds | {"sample": spent}
        advise(longer.diagnostics["advice"])
        return longer

    def predictive(
        self,
        *args: Any,
        model: Callable[..., Any] | None = None,
        model_kwargs: Mapping[str, Any] | None = None,
        seed: int = 0,
    ) -> dict[str, Tensor]:
        """New data and deterministic sites, (chain, draw, ...): `model(*args)` at each draw.

        With no arguments, the inputs are those that were fitted. Observed sites are always drawn
        afresh. `model` may be another one with the same latent sites.
        """
        check_count("seed", seed, 0)
        run = self._require_run("predict")
        if not is_row_by_row(run.joint):
            warn(
                "The summed-out discrete latents are drawn afresh from their priors, although "
                "they are shared between observations. pyro.infer.infer_discrete conditions them.",
            )
        draws = {name: self.samples[name].flatten(0, 1).double() for name in run.joint.latents}
        number = run.z.shape[:2].numel()
        joint, drawn = _rerun(run.joint, model, args, model_kwargs)
        return run.over_draws(simulate(joint, draws, number, seed, drawn))

    def prior_predictive(
        self,
        *args: Any,
        num_samples: int = 1000,
        model_kwargs: Mapping[str, Any] | None = None,
        seed: int = 0,
    ) -> dict[str, Tensor]:
        """Every site, latents too, drawn from the prior: (1, num_samples, ...)."""
        check_count("num_samples", num_samples, 1)
        check_count("seed", seed, 0)
        joint, drawn = _rerun(self._require_run("simulate").joint, None, args, model_kwargs)
        check_size(joint, 1, num_samples)
        values = simulate(joint, {}, num_samples, seed, [*drawn, *joint.latents])
        return {name: x[None] for name, x in values.items()}

    def _changed(self, **attributes: Any) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self) | attributes)
        return twin

    def _require_run(self, purpose: str) -> Run:
        if self._run is None:
            raise ValueError(
                f"This Posterior holds no model, so it cannot {purpose}: it was pickled, copied or "
                "loaded from a file. Its `samples` can go to pyro.infer.Predictive."
            )
        return self._run

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_run": None}

    def _lines(self) -> list[str]:
        chains, draws = next(iter(self.samples.values())).shape[:2]
        size = "one point" if self._is_one_point() else f"{chains} chains of {draws} draws"
        lines = [f"Posterior: {size}, {self.backend} back end."]
        if "pareto_k" in self.diagnostics:
            lines.append(
                f"An approximation, with Pareto k {self.diagnostics['pareto_k']:.2f}."
            )
        if self.log_evidence is not None:
            error = "" if self.log_evidence_error is None else f" ± {self.log_evidence_error:.2f}"
            lines.append(f"Log evidence {self.log_evidence:.2f}{error}.")
        if self.diagnostics.get("judged_on") == "predictions":
            lines.append(
                "Convergence was judged on predictions. Units or components can swap, so the "
                "summaries of single parameters may mean little."
            )
        numbers = sum(x[0, 0].numel() for x in self.samples.values())
        if numbers > _ROWS_SHOWN:
            lines.append(f"The first {_ROWS_SHOWN} of {numbers} numbers; summary() has all.")
        return lines + self.diagnostics.get("advice", [])

    def _is_one_point(self) -> bool:
        return next(iter(self.samples.values())).shape[:2].numel() == 1

    def _summary(self, most: int | None) -> "pd.DataFrame":
        table = export.summary(self.samples, most)
        return table.assign(ess_bulk=math.nan, r_hat=math.nan) if self._is_one_point() else table

    def _table(self) -> "pd.DataFrame":
        table = self._summary(_ROWS_SHOWN)
        if self._is_one_point():
            return table[["mean"]].rename(columns={"mean": "value"})
        return table.round({"ess_bulk": 0, "r_hat": 3})

    def __repr__(self) -> str:
        return "\n".join([*self._lines(), self._table().to_string(float_format="{:.6g}".format)])

    def _repr_html_(self) -> str:
        notes = "".join(f"<p>{html.escape(line)}</p>" for line in self._lines())
        table = self._table().to_html(float_format="{:.6g}".format)
        return f'<div class="tex2jax_ignore mathjax_ignore">{notes}{table}</div>'


def from_run(run: Run, kind: type[Posterior] = Posterior) -> Posterior:
    """The Posterior of any method's run. Its advice is for the caller to give as warnings."""
    samples = run.samples()
    found, further = run.judge(samples)
    advice = [*run.advice, *further]
    diagnostics = {"converged": not advice, **run.diagnostics, **found, "advice": advice}
    posterior = kind(samples, run.backend, diagnostics)
    posterior.statistics, posterior._run = run.statistics, run
    posterior.log_evidence, posterior.log_evidence_error = run.log_evidence, run.log_evidence_error
    return posterior


def _rerun(
    joint: LogJoint,
    model: Callable[..., Any] | None,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any] | None,
) -> tuple[LogJoint, list[str]]:
    """The model on other inputs, and the sites that it may draw without a posterior draw."""
    is_new = bool(args) or kwargs is not None
    twin = joint.with_arguments(*((args, kwargs or {}) if is_new else (joint.args, joint.kwargs)))
    twin.model = model or joint.model
    return twin, [
        name for name, site in joint.sites.items() if is_data(site) or is_enumerated(site)
    ]
