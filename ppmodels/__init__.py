"""A MAP network and a Bayes committee from one Pyro definition, at native speed."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .comparison.compare import compare as compare
    from .estimators.classifier import Classifier as Classifier
    from .estimators.regressor import Regressor as Regressor
    from .inference.compiler.scan import scan as scan
    from .inference.density import log_density as log_density
    from .inference.errors import ConvergenceWarning as ConvergenceWarning
    from .inference.errors import FallbackWarning as FallbackWarning
    from .inference.posterior import Posterior as Posterior
    from .inference.sampling import sample as sample
    from .process import Process as Process
    from .processes.network import Network as Network
    from .sizes import Sizes as Sizes

# Names load on first use, so that `ppmodels --help` does not wait for torch.
_MODULE_OF = {
    "Classifier": ".estimators.classifier",
    "ConvergenceWarning": ".inference.errors",
    "FallbackWarning": ".inference.errors",
    "Network": ".processes.network",
    "Posterior": ".inference.posterior",
    "Process": ".process",
    "Regressor": ".estimators.regressor",
    "Sizes": ".sizes",
    "compare": ".comparison.compare",
    "log_density": ".inference.density",
    "sample": ".inference.sampling",
    "scan": ".inference.compiler.scan",
}
__all__ = list(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULE_OF[name], __name__), name)


def __dir__() -> list[str]:
    return __all__
