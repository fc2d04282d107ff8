"""A NaN that the value does not use leaves the gradient alone."""

import math

import pytest
import torch
from compiled import eager, normal

import ppmodels as pp
from ppmodels.inference.density.backends import build_density

pytestmark = pytest.mark.filterwarnings("ignore::ppmodels.FallbackWarning")

X, IS_SEEN = normal(70, 2), torch.arange(70) % 9 > 0
SPOILT = torch.where(IS_SEEN[:, None], X, torch.tensor([math.nan, math.inf]))


def layers(z, x):
    hidden = (x @ z[:6].view(2, 3)).tanh()
    logits = hidden * z[6:9] + z[9] * x[:, :1]
    drift = pp.scan(lambda h, w: ((h * w).sigmoid(), None), x[:, 0], z[:3])[0]
    noise = z[10].exp() * x[:, 0].abs()
    factor = torch.linalg.cholesky_ex(torch.eye(2) + noise[:, None, None])[0]
    fit = -((hidden @ z[6:9] - x[:, 1]) / (1 + noise)).square() - noise.log() + drift
    return (
        fit + logits.log_softmax(1)[:, 0] + logits.logsumexp(1) + logits.amax(1) + factor[:, 1, 0]
    )


@pytest.mark.parametrize("backend", ["native", "torch", "eager"])
@pytest.mark.long
def test_masked_rows_with_nan_do_not_count(backend):
    def masked(z):
        z = z + (0 * int(z[0]) if backend == "eager" else 0)
        return torch.where(IS_SEEN, layers(z, SPOILT), 0).sum()

    density = build_density(masked, normal(3, 11), "auto" if backend == "eager" else backend)
    z = normal(4, 11, seed=1)
    assert density.backend == backend
    torch.testing.assert_close(density(z), eager(lambda z: layers(z, X[IS_SEEN]).sum(), z))


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_a_branch_that_is_not_taken_may_be_nan_away_from_the_start(backend):
    density = build_density(
        lambda z: torch.where(z > 0, z**1.5, 0).sum(), 3 + normal(3, 1), backend
    )
    assert density(torch.tensor([[-1.0], [4.0]], dtype=torch.float64))[1].tolist() == [[0], [3]]
