"""Where the model has a density, the weights p(c, x) / q(c|x) turn a guide's draws into exact ones.

evidence Q(x) = E_q[weight]          G = −KL(P(c|x) ‖ q(c|x)) = log Q(x) − E_P[log weight]
"""

import math
from dataclasses import dataclass
from functools import partial

import torch
from pyro.distributions.util import scale_and_mask
from torch import Tensor

from ppmodels.inference.errors import ConvergenceWarning, warn
from ppmodels.inference.methods.importance import PARETO_K_BELOW, smoothed
from ppmodels.inference.model.isolation import isolated
from ppmodels.inference.model.log_prob import bounded_log_prob
from ppmodels.inference.model.sites import is_deterministic
from ppmodels.inversion.objective import Estimate
from ppmodels.inversion.programs import Program, Request, Sites, Values

_EVEN, _TOO_FEW = 0.5, 50  # an effective share of the draws, and an effective number


@dataclass(frozen=True, repr=False)
class Corrected:
    """A guide's draws for one observation, corrected by importance weights.

    Attributes:
        samples: Each cause as (draws, ...), resampled by the Pareto-smoothed weights.
        log_evidence: The log density of the observation, with its standard error.
        G: The guide's relative entropy at this observation: 0 at best. None if the model has other
            latents, whose noise in the weights would pass for the guide's error.
        pareto_k: Above 0.7 the weights are not to be trusted, unless they are nearly equal.
            It is 0 if they have no tail, as when all the causes are discrete.
        effective_size: How many independent draws they are worth.
    """

    samples: Values
    log_evidence: Estimate
    G: Estimate | None
    pareto_k: float
    effective_size: float

    def __repr__(self) -> str:
        return (
            f"Corrected(log_evidence={self.log_evidence}, G={self.G}, "
            f"pareto_k={self.pareto_k:.2f}, effective_size={self.effective_size:.0f})"
        )


def correct(
    program: Program, draws: Values, log_q: Tensor, effects: Values, seed: int
) -> Corrected:
    count = len(log_q)
    given = draws | {name: x.expand(count, *x.shape[1:]) for name, x in effects.items()}
    runs = program.many(Request(partial(_log_joint, list(given))), given, count, seed)
    if runs.errors and (isinstance(runs.errors[0], NoDensity) or not runs.ended):
        raise runs.errors[0]
    log_p = torch.full_like(log_q, -math.inf)  # a run that fails could not have given the data
    log_p[runs.ended] = runs.values["log_p"]
    (inside,) = (log_p - log_q).isfinite().nonzero(as_tuple=True)
    if len(inside) < _TOO_FEW:
        raise ValueError(
            f"The model gives this observation no density at {count - len(inside):,} of the "
            f"guide's {count:,} draws. Ask for more draws, or check that the data are possible."
        )
    ratios = (log_p - log_q)[inside]
    raw, tail = ratios.softmax(0), ratios.topk(len(ratios) // 5).values
    # Discrete causes repeat a few weights, to which no Pareto tail can be fitted.
    weights, k = smoothed(ratios) if 2 * len(tail.unique()) > len(tail) else (raw, 0.0)
    effective_size = float(1 / weights.square().sum())
    log_evidence = float(ratios.logsumexp(0)) - math.log(count)
    error = math.sqrt(max(float(raw.square().sum()) - 1 / count, 0))
    mean = float(raw @ ratios)
    # Each draw's influence on G: through the weighted mean, and through the evidence.
    influence = raw * (1 + mean - ratios) - 1 / count
    G = Estimate(log_evidence - mean, float(influence.norm()))
    if effective_size < _TOO_FEW or (k > PARETO_K_BELOW and effective_size < _EVEN * count):
        warn(
            f"The weights are unreliable (Pareto k is {k:.2f}; wanted: at most {PARETO_K_BELOW}; "
            f"they are worth {effective_size:.0f} draws). Train the guide on more rows, name more "
            "of the latents as causes, or start pp.sample's chains at guide.starts(...).",
            ConvergenceWarning,
        )
    with isolated(seed=seed):
        chosen = inside[torch.multinomial(weights, count, replacement=True)]
    return Corrected(
        {name: x[chosen] for name, x in draws.items()},
        Estimate(log_evidence, error),
        None if runs.values["others"].any() else G,
        k,
        effective_size,
    )


class NoDensity(ValueError):
    """A site is computed, or can only be drawn from."""


def _log_joint(names: list[str], sites: Sites) -> Values:
    """Other latents are drawn from their priors, so their densities cancel."""
    total, others = torch.zeros((), dtype=torch.float64), 0
    for name in names:
        if name not in sites or is_deterministic(sites[name]):
            raise _no_density(name)
    for name, site in sites.items():
        if name in names or (site["is_observed"] and not is_deterministic(site)):
            try:
                log_prob = bounded_log_prob(site["fn"], site["value"], site["mask"], None)
            except (NotImplementedError, AttributeError):
                raise _no_density(name) from None
            total = total + scale_and_mask(log_prob, site["scale"], site["mask"]).double().sum()
        else:
            others += not is_deterministic(site)
    return {"log_p": total, "others": torch.tensor(others)}


def _no_density(name: str) -> NoDensity:
    return NoDensity(
        f"The model gives {name!r} no density, so the guide cannot be corrected. guide.check() "
        "needs only simulations."
    )
