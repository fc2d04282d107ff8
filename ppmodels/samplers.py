"""Our samplers, with their settings. Each is a `method` for `sample`, or a sampler for a study.

Example:
    pp.sample(model, x, y, method=pp.samplers.Nuts(target_accept_prob=0.95))
"""

from ppmodels.inference.samplers.mams import Mams
from ppmodels.inference.samplers.mclmc import Mclmc
from ppmodels.inference.samplers.nuts import Nuts
from ppmodels.inference.samplers.tuned_hmc import TunedHmc

__all__ = ["Mams", "Mclmc", "Nuts", "TunedHmc"]


def __dir__() -> list[str]:
    return __all__
