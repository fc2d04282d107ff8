"""Refuse a fit that is beyond the limits, before anything of its size is allocated."""

import math
from typing import Any

from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample

from ppmodels import limits
from ppmodels.process.contract import Process, in_float64
from ppmodels.process.sizes import Sizes


class _CountWeights(Messenger):
    """Adds up the sizes of the latent sites, each before it is drawn."""

    weights = 0

    def _pyro_sample(self, msg: Any) -> None:
        if not (msg["is_observed"] or site_is_subsample(msg)):
            self.weights += math.prod(msg["fn"].shape())
            limits.check_weights(self.weights)


def check_size(process: Process, sizes: Sizes, rows: int) -> None:
    limits.check_table(rows, sizes.inputs)
    limits.check_classes(sizes.classes or 0)
    with in_float64(seed=0), _CountWeights():
        process.prior(sizes)
