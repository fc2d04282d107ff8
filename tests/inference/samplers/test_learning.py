"""The metric that is learnt from exact draws of known posteriors."""

import pytest
import torch
from compiled import normal

from ppmodels.inference.samplers.learning import Costs, choose_metric, modes
from ppmodels.inference.samplers.metric import DenseMetric, DiagonalMetric, LowRankMetric, centred


def learn(z, gradient, groups=None, kind="auto"):
    old, groups = DiagonalMetric(torch.ones_like(z[:, 0])), groups or [list(range(len(z)))]
    costs = Costs(step=100.0 * z.shape[-1], steps_per_draw=50)
    return choose_metric(centred(z), centred(gradient), old, groups, kind, costs)


def gaussian(root, chains, draws, seed):
    white = normal(chains, draws, len(root), seed=seed)
    return white @ root.T, -white @ root.inverse()


def condition(metric, root, chain=0):
    """The widest standard deviation over the narrowest, of the whitened posterior."""
    own = type(metric)(*(x[chain] for x in metric))
    return float(torch.linalg.cond(own.force(root.inverse())))


def test_strong_correlations_are_removed_by_a_dense_metric(seed):
    root = normal(40, 40, seed=seed + 1) * torch.logspace(-2, 1, 40)
    metric = learn(*gaussian(root, 8, 30, seed))
    assert isinstance(metric, DenseMetric)
    assert condition(metric, root) < 1.1 < 1000 < torch.linalg.cond(root)


def test_a_few_extreme_directions_get_a_low_rank_metric_from_fewer_draws_than_dimensions(seed):
    axes = torch.linalg.qr(normal(300, 4, seed=seed + 1)).Q
    stretches = torch.tensor([30, 10, 0.1, 0.03], dtype=torch.float64) - 1
    root = normal(300, 1, seed=seed + 2).exp() * (torch.eye(300) + axes * stretches @ axes.T)
    metric = learn(*gaussian(root, 8, 30, seed))
    assert isinstance(metric, LowRankMetric) and metric.directions.shape[1] <= 32
    assert condition(metric, root) < 20  # of 1000, with the best diagonal
    assert isinstance(learn(*gaussian(root, 8, 30, seed), kind="diagonal"), DiagonalMetric)


@pytest.mark.parametrize("size", [50, 5000])
def test_noise_is_not_taken_for_correlation(size, seed):
    uniform = torch.special.ndtr(normal(8, 15, size, seed=seed))
    logistic = (uniform / (1 - uniform)).log()
    assert isinstance(learn(logistic, 1 - 2 * uniform), DiagonalMetric)


def test_a_ring_is_given_no_correlation(seed):
    angle, miss = 3 * normal(8, 50, seed=seed), normal(8, 50, 1, seed=seed + 1)
    outwards = torch.stack([angle.cos(), angle.sin()], -1)
    metric = learn(outwards * (1 + 0.01 * miss), outwards * (1 - 100 * miss))
    assert isinstance(metric, DiagonalMetric)


def test_chains_share_a_metric_unless_they_lie_apart_and_see_other_curvature(seed):
    root = torch.tensor([[1.0, 0, 0], [0.99, 0.1, 0], [0, 0, 1]], dtype=torch.float64)
    mirrored = root * torch.tensor([[1.0], [-1], [1]])
    roots, centres = [root, mirrored, root, root, mirrored], [0, 50, 0, -50, 50]
    parts = [gaussian(each, 1, 40, seed + k) for k, each in enumerate(roots)]
    z, gradient = map(torch.cat, zip(*parts, strict=True))
    z = z + torch.tensor(centres)[:, None, None]
    groups = modes(z, gradient)
    assert groups == [[0, 2, 3], [1, 4]]
    metric = learn(z, gradient, groups)
    assert all(condition(metric, each, k) < 1.1 for k, each in enumerate(roots))
