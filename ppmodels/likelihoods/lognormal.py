"""Positive numbers whose noise grows with their size: log y = N(outputs, σ²)."""

from torch import Tensor

from ppmodels.likelihoods.normal import Normal


class LogNormal(Normal):
    """The normal likelihood of c, where c is the standardised logarithm of y."""

    log_target = True
    allowed = "positive numbers"

    def allows(self, y: Tensor) -> Tensor:
        return y > 0
