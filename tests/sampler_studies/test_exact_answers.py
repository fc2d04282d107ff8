"""The standard targets' answers, from their own Pyro models and no sampler of ours."""

import numpy as np
import pyro
import pytest
import torch

import ppmodels as pp
from ppmodels.inference.model.batching import map_rows
from ppmodels.inference.model.joint import LogJoint
from ppmodels.inference.model.starts import prior_draws

BY_WEIGHTS = {
    "banana": (),
    "eight_schools": (),
    "funnel": (3,),
    "heavy_tails": (2,),
    "ring": (),
    "simplex": (3,),
    "skewed": (3,),
    "two_modes": (2,),
}
GAUSSIAN = ["collinear", "ill_conditioned", "normal", "time_series"]


def test_every_standard_target_is_checked():
    assert sorted(each.name for each in pp.targets.standard()) == sorted([*BY_WEIGHTS, *GAUSSIAN])


@pytest.mark.parametrize("name", GAUSSIAN)
def test_a_gaussian_has_the_moments_of_its_curvature(name):
    target = getattr(pp.targets, name)(6)

    def log_density(x):
        trace = pyro.poutine.trace(pyro.condition(target.model, {"x": x})).get_trace(*target.args)
        return trace.log_prob_sum()

    zero, derivatives = torch.zeros(6, dtype=torch.float64), torch.autograd.functional
    covariance = -derivatives.hessian(log_density, zero).inverse()
    mean = covariance @ derivatives.jacobian(log_density, zero)
    np.testing.assert_allclose(mean, target.mean["x"], atol=1e-6)
    np.testing.assert_allclose(covariance.diagonal().sqrt(), target.sd["x"], rtol=1e-6)


@pytest.mark.parametrize("name", BY_WEIGHTS)
def test_the_others_have_the_moments_of_weighted_prior_draws(name, seed):
    target = getattr(pp.targets, name)(*BY_WEIGHTS[name])
    joint = LogJoint(target.model, target.args)

    def at(z):
        fit = joint.total(joint.scored(z), lambda site: site["is_observed"])
        return joint.constrain(z) | {"fit": fit}

    values = map_rows(at, prior_draws(joint, 100_000, seed))
    weights = values["fit"].softmax(0).numpy()
    for site, mean in target.mean.items():
        scores = (values[site].numpy() - mean) / target.sd[site]
        for residual in (scores, (scores**2 - 1) / 2):
            error = np.sqrt(weights**2 @ residual**2)
            assert np.all(error < 0.03) and np.all(abs(weights @ residual) < 4.5 * error)
