"""The likelihoods by name, and the one that a process has."""

from ppmodels.inference.options import check_choice
from ppmodels.likelihoods.categorical import Categorical
from ppmodels.likelihoods.lognormal import LogNormal
from ppmodels.likelihoods.mixture import NormalMixture
from ppmodels.likelihoods.multivariate_normal import MultivariateNormal
from ppmodels.likelihoods.negative_binomial import NegativeBinomial
from ppmodels.likelihoods.normal import Normal
from ppmodels.likelihoods.own_head import OwnHead
from ppmodels.likelihoods.poisson import Poisson
from ppmodels.likelihoods.student_t import StudentT
from ppmodels.likelihoods.zero_inflated import ZeroInflated
from ppmodels.process.contract import Process
from ppmodels.process.likelihood import Likelihood
from ppmodels.process.sizes import Sizes, Theta

LIKELIHOODS: dict[str, type[Likelihood]] = {
    "categorical": Categorical,
    "normal": Normal,
    "multivariate_normal": MultivariateNormal,
    "student_t": StudentT,
    "lognormal": LogNormal,
    "poisson": Poisson,
    "negative_binomial": NegativeBinomial,
    "zero_inflated": ZeroInflated,
    "mixture": NormalMixture,
}
DEFAULTS = {"classify": "categorical", "regress": "normal"}
_UNDECLARED = {"classify": Categorical(), "regress": OwnHead()}


def as_likelihood(given: str | Likelihood) -> Likelihood:
    if isinstance(given, Likelihood):
        return given
    check_choice("likelihood", given, LIKELIHOODS)
    return LIKELIHOODS[given]()


def likelihood_of(process: Process, sizes: Sizes) -> Likelihood:
    """The one that the process declares, unless a subclass has since replaced the head."""
    author = next(k for k in type(process).__mro__ if vars(k).keys() & {"head", "likelihood_for"})
    declared = process.likelihood_for(sizes) if "likelihood_for" in vars(author) else None
    return declared or _UNDECLARED[sizes.task]


def has_default_noise(process: Process) -> bool:
    """Whether the process takes a likelihood, and is normal only because it was told of none."""
    settings = process.get_params(deep=False)
    is_unset = settings.get("likelihood", "") is None and settings.get("noise_covariance") is None
    is_unset &= not process.keeps_units
    return is_unset and isinstance(likelihood_of(process, Sizes(1)), Normal)


def has_default_likelihood(process: Process) -> bool:
    """Whether y may choose another. A linear filter stays one, so it may not there."""
    return has_default_noise(process) and type(likelihood_of(process, Sizes(1))) is Normal


def task_of(theta: Theta) -> str:
    """The task that a family with no stated likelihood drew θ for: only a continuous c has noise.

    `head`, `cause` and `effect` are given θ and no sizes, so this is all that they have to go on.
    """
    return "regress" if theta.keys() & {"noise", "noise_scale"} else "classify"
