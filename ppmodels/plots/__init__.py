"""Plots that take and return matplotlib axes."""

from ppmodels.plots.calibration import reliability
from ppmodels.plots.curves import learning_curves
from ppmodels.plots.guides import corner, coverage, recovery
from ppmodels.plots.regions import boundaries, boundary
from ppmodels.plots.spread import bands, uncertainty
from ppmodels.plots.topologies import evidence
from ppmodels.plots.uniformity import ranks

__all__ = [
    "bands",
    "boundaries",
    "boundary",
    "corner",
    "coverage",
    "evidence",
    "learning_curves",
    "ranks",
    "recovery",
    "reliability",
    "uncertainty",
]


def __dir__() -> list[str]:
    return __all__
