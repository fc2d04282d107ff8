"""A MAP network and a Bayes committee from one Pyro definition, at native speed."""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from . import plots as plots
    from . import samplers as samplers
    from .comparison import studies as studies
    from .comparison.compare import compare as compare
    from .comparison.ranking import rank_by_evidence as rank_by_evidence
    from .comparison.report import write_report as write_report
    from .distributions.linear.filter import LinearFilter as LinearFilter
    from .estimators.classifier import Classifier as Classifier
    from .estimators.loading import load as load
    from .estimators.regressor import Regressor as Regressor
    from .inference.compiler.scan import scan as scan
    from .inference.density.log_density import log_density as log_density
    from .inference.errors import ConvergenceWarning as ConvergenceWarning
    from .inference.errors import FallbackWarning as FallbackWarning
    from .inference.mcmc import HMC as HMC
    from .inference.mcmc import MCMC as MCMC
    from .inference.mcmc import NUTS as NUTS
    from .inference.results.posterior import Posterior as Posterior
    from .inference.results.prior import prior_predictive as prior_predictive
    from .inference.sample import sample as sample
    from .inference.samplers.base import Sampler as Sampler
    from .inversion.guide import Guide as Guide
    from .inversion.invert import invert as invert
    from .inversion.invert import train_guide as train_guide
    from .inversion.least_squares import fit_hidden_layer as fit_hidden_layer
    from .inversion.least_squares import fit_output_layer as fit_output_layer
    from .inversion.least_squares import webb_lowe as webb_lowe
    from .inversion.objective import cross_entropy as cross_entropy
    from .inversion.objective import relative_entropy as relative_entropy
    from .process.contract import Process as Process
    from .process.likelihood import Likelihood as Likelihood
    from .process.sequences import SequenceProcess as SequenceProcess
    from .process.sizes import Sizes as Sizes
    from .processes.exact_gibbs import ExactGibbs as ExactGibbs
    from .processes.hmm import HMM as HMM
    from .processes.linear import Linear as Linear
    from .processes.mixture import Mixture as Mixture
    from .processes.module import Module as Module
    from .processes.network import Network as Network
    from .processes.perceptron import Perceptron as Perceptron
    from .processes.rbf import RBF as RBF
    from .sampler_studies import targets as targets
    from .sampler_studies.target import Target as Target
    from .version_spaces.curves import learning_curves as learning_curves
    from .version_spaces.decisions import decide as decide
    from .version_spaces.entry import version_space as version_space
    from .version_spaces.mitchell import candidate_elimination as candidate_elimination

# In a clone without symlinks, as on Windows, `inference/` is found beside this folder.
if not Path(__file__).with_name("inference").is_dir():
    __path__.append(str(Path(__file__).parents[1]))

# Names load on first use, so that `ppmodels --help` does not wait for torch.
_MODULE_OF = {
    "Classifier": ".estimators.classifier",
    "ConvergenceWarning": ".inference.errors",
    "ExactGibbs": ".processes.exact_gibbs",
    "FallbackWarning": ".inference.errors",
    "Guide": ".inversion.guide",
    "HMC": ".inference.mcmc",
    "HMM": ".processes.hmm",
    "Likelihood": ".process.likelihood",
    "Linear": ".processes.linear",
    "LinearFilter": ".distributions.linear.filter",
    "MCMC": ".inference.mcmc",
    "Mixture": ".processes.mixture",
    "Module": ".processes.module",
    "NUTS": ".inference.mcmc",
    "Network": ".processes.network",
    "Perceptron": ".processes.perceptron",
    "Posterior": ".inference.results.posterior",
    "Process": ".process.contract",
    "RBF": ".processes.rbf",
    "Regressor": ".estimators.regressor",
    "Sampler": ".inference.samplers.base",
    "SequenceProcess": ".process.sequences",
    "Sizes": ".process.sizes",
    "Target": ".sampler_studies.target",
    "candidate_elimination": ".version_spaces.mitchell",
    "compare": ".comparison.compare",
    "cross_entropy": ".inversion.objective",
    "decide": ".version_spaces.decisions",
    "fit_hidden_layer": ".inversion.least_squares",
    "fit_output_layer": ".inversion.least_squares",
    "invert": ".inversion.invert",
    "learning_curves": ".version_spaces.curves",
    "load": ".estimators.loading",
    "log_density": ".inference.density.log_density",
    "prior_predictive": ".inference.results.prior",
    "rank_by_evidence": ".comparison.ranking",
    "relative_entropy": ".inversion.objective",
    "sample": ".inference.sample",
    "scan": ".inference.compiler.scan",
    "train_guide": ".inversion.invert",
    "version_space": ".version_spaces.entry",
    "webb_lowe": ".inversion.least_squares",
    "write_report": ".comparison.report",
}
_NAMESPACES = {
    "plots": ".plots",
    "studies": ".comparison.studies",
    "samplers": ".samplers",
    "targets": ".sampler_studies.targets",
}
__all__ = [*_MODULE_OF, *_NAMESPACES]


def __getattr__(name: str) -> Any:
    if name in _NAMESPACES:
        return import_module(_NAMESPACES[name], __name__)
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULE_OF[name], __name__), name)


def __dir__() -> list[str]:
    return __all__
