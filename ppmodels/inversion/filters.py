"""The linear filter of one coordinate, and a test of whether it leaves anything to learn."""

import math
from dataclasses import dataclass

import torch
from scipy.stats import chi2
from torch import Tensor

_LEAST_NOISE = 1e-7  # of a standardised cause: float32's rounding
_UPDATES = 30
_WAVES, _INPUT_WAVES, _RIDGES = 6, 6, 48
_FALSE_ALARMS = 0.002  # each costs only time
_FEWEST_ROWS = 200  # below which the test could miss much


@dataclass(frozen=True)
class Filter:
    """c = slopes · (x, 1) + noise × N(0, 1), with a normal posterior over the slopes."""

    inputs: Tensor
    target: Tensor
    slopes: Tensor
    noise: float
    root: Tensor  # of the slopes' covariance, in units of the noise

    def errors(self, count: int) -> tuple[Tensor, Tensor]:
        """Draws of the slopes less their mean, and of the noise, all in units of the noise."""
        half = torch.randn(count // 2, len(self.slopes) + 1, dtype=torch.float64)
        normal = torch.cat([half, -half])  # so that the draws have the right mean
        return normal[:, 1:] @ self.root.T, (normal[:, 0] / math.sqrt(2 * len(self.target))).exp()

    def no_error(self) -> tuple[Tensor, Tensor]:
        return torch.zeros(1, len(self.slopes)), torch.ones(1)

    def is_enough(self, cuts: Tensor) -> bool:
        """Whether the errors look normal, and independent of x, by Neyman's smooth tests.

        Waves of the errors' levels should be uncorrelated with a constant, with waves of each input
        and of the filter's output, and with random ridge functions of all the inputs.
        """
        rows, generator = len(self.target), torch.Generator().manual_seed(0)
        if rows < _FEWEST_ROWS or self.noise <= _LEAST_NOISE:
            return rows >= _FEWEST_ROWS
        centre = self.inputs @ self.slopes[:-1] + self.slopes[-1]
        level = torch.special.ndtr((self.target - centre) / self.noise)
        if cuts.numel():
            low, high = torch.special.ndtr((cuts - centre[:, None]) / self.noise).unbind(1)
            level = (level - low) / (high - low).clamp(min=1e-12)
        errors, width = waves(level, _WAVES), self.inputs.shape[1]
        directions = torch.randn(width + 1, _RIDGES, generator=generator, dtype=torch.float64)
        ridges = (2 * self.inputs @ directions[1:] / math.sqrt(width) + directions[0]).tanh()
        columns = [*self.inputs.unbind(1), centre]
        tests = [
            (torch.ones_like(level)[:, None], errors),
            (ridges, errors[:, :1]),
            (ridges, errors[:, 1:2]),
            *(
                (waves(levels(x), _INPUT_WAVES), errors[:, :k])
                for x in columns
                for k in (2, _WAVES)
            ),
        ]
        # Waves hardly feel a rare, wild error.
        wildest = 2 * rows * torch.special.ndtr(-(self.target - centre).abs().max() / self.noise)
        p_values = [float(wildest), *(_p_value(*test) for test in tests)]
        return min(p_values) > _FALSE_ALARMS / len(p_values)


def fit_filter(inputs: Tensor, target: Tensor) -> Filter:
    """Each slope has a prior precision of its own, which the evidence sets (MacKay 1992)."""
    x = torch.cat([inputs, torch.ones_like(inputs[:, :1])], 1)
    gram, pull = x.T @ x, x.T @ target
    precisions, noise = torch.ones_like(pull), 1.0
    for _ in range(_UPDATES):
        ridge = (precisions * noise**2).clamp(1e-12 * len(x), 1e4 * len(x))
        covariance = torch.cholesky_inverse(torch.linalg.cholesky(gram + ridge.diag()))
        slopes = covariance @ pull
        determined = (1 - ridge * covariance.diag()).clamp(min=1e-6)
        precisions = determined / slopes.square()
        freedom = max(len(x) - float(determined.sum()), 1.0)
        noise = max(float((target - x @ slopes).norm()) / math.sqrt(freedom), _LEAST_NOISE)
    # The evidence switches some slopes off by luck. The members stay as unsure of them as the data.
    covariance = torch.linalg.inv(gram + ridge.clamp(max=len(x)).diag())
    values, vectors = torch.linalg.eigh(covariance)
    return Filter(inputs, target, slopes, noise, vectors * values.clamp(min=0).sqrt())


def levels(x: Tensor) -> Tensor:
    ordered = x.sort().values
    return torch.searchsorted(ordered, x.contiguous()).double() / len(x)


def waves(level: Tensor, count: int) -> Tensor:
    """Orthonormal functions of a uniform number, with mean 0."""
    return math.sqrt(2) * (math.pi * level[:, None] * torch.arange(1, count + 1)).cos()


def _p_value(features: Tensor, errors: Tensor) -> float:
    basis, sizes, _ = torch.linalg.svd(features, full_matrices=False)
    basis = basis[:, sizes > 1e-6 * sizes[0]]
    return float(
        chi2.sf(float((basis.T @ errors).square().sum()), basis.shape[1] * errors.shape[1])
    )
