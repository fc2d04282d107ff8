"""Plots that take and return matplotlib axes."""

from ppmodels.plots.calibration import reliability
from ppmodels.plots.curves import learning_curves
from ppmodels.plots.regions import boundaries, boundary
from ppmodels.plots.spread import bands, uncertainty
from ppmodels.plots.topologies import evidence

__all__ = [
    "bands",
    "boundaries",
    "boundary",
    "evidence",
    "learning_curves",
    "reliability",
    "uncertainty",
]


def __dir__() -> list[str]:
    return __all__
