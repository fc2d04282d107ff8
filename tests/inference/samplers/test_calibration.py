"""Simulation-based calibration (Talts et al. 2018): the truth's rank among the draws is uniform.

The data are left unobserved, so that they are part of z, and NUTS is kept from moving them. Each
chain is then a replication with its own data and warm-up, and all share one compiled model.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import stats

import ppmodels as pp
from ppmodels.inference.density.backends import build_density
from ppmodels.inference.model.batching import map_rows
from ppmodels.inference.model.joint import LogJoint
from ppmodels.inference.model.starts import prior_draws
from ppmodels.inference.samplers.driver import Chains
from ppmodels.inference.samplers.nuts import Nuts

DRAWS, THIN = 15, 10
X = torch.linspace(-2, 2, 8, dtype=torch.float64)[:, None]
NETWORK, SIZES = pp.Network(hidden=(2,), prior_scale=1.0), pp.Sizes(inputs=1, classes=None)


@dataclass(frozen=True)
class GivenData(Nuts):
    is_free: torch.Tensor = None
    heat: float = 1.0  # anything else breaks the sampler: its momenta have the wrong variance

    def _held(self, density, z):
        value, gradient = density(z)
        return value, gradient * self.is_free

    def init(self, density, position):
        return super().init(partial(self._held, density), position)

    def step(self, density, state, noise):
        noise = noise._replace(normal=self.heat * self.is_free * noise.normal)
        return super().step(partial(self._held, density), state, noise)


def hierarchy():
    centre = pyro.sample("centre", dist.Normal(0.0, 2.0))
    spread = pyro.sample("spread", dist.HalfNormal(1.0))
    with pyro.plate("groups", 5):
        effect = centre + spread * pyro.sample("offset", dist.Normal(0.0, 1.0))
        pyro.sample("c", dist.Normal(effect, 1.0))


def of_hierarchy(theta):
    effect = theta["centre"] + theta["spread"] * theta["offset"]
    misfit = (theta["c"] - effect).square().sum()  # it exposes a sampler that ignores the data
    return torch.stack([theta["centre"], theta["spread"], effect[0], misfit])


def of_network(theta):
    """Predictions, inside the data and beyond them, since hidden units can swap."""
    head = NETWORK.head(torch.cat([X, X.new_tensor([[3.0]])]), theta)
    misfit = ((theta["c"] - head.mean[:-1]) / head.stddev[:-1]).square().sum()
    return torch.stack([head.mean[3], head.mean[-1], head.stddev[0], misfit])


def least_p_value(model, quantities, heat, seed, replications=320):
    joint = LogJoint(model, ())
    is_free = torch.ones(joint.size, dtype=torch.float64)
    is_free[joint.latents["c"].span] = 0
    truth, other = prior_draws(joint, 2 * replications, seed).chunk(2)
    sampler = GivenData(target_accept_prob=0.9, pools=False, is_free=is_free, heat=heat)
    density, starts = build_density(joint, truth[:3], "native"), truth.where(is_free == 0, other)
    chains = Chains(density, sampler, starts, np.random.SeedSequence(seed))
    sampler.warm_up(chains, 150)
    z = torch.cat([truth[:, None], chains.run(DRAWS, THIN, ("position",))["position"]], 1)
    assert (z == truth[:, None])[..., is_free == 0].all()

    values = map_rows(lambda row: {"": quantities(joint.constrain(row))}, z.flatten(0, 1))[""]
    values = values.unflatten(0, z.shape[:2])
    ranks = (values[:, 1:] < values[:, :1]).sum(1)
    return min(stats.chisquare((rank // 2).bincount(minlength=8)).pvalue for rank in ranks.T)


MODELS = {
    "hierarchy": (hierarchy, of_hierarchy),
    "network": (partial(NETWORK.conditional, X, sizes=SIZES), of_network),
}


@pytest.mark.long
@pytest.mark.parametrize("name", ["hierarchy", pytest.param("network", marks=pytest.mark.slow)])
def test_ranks_are_uniform_unless_the_sampler_is_broken(name, seed):
    assert least_p_value(*MODELS[name], 1.0, seed) > 1e-4
    assert least_p_value(*MODELS[name], 1.25, seed) < 1e-4


@pytest.mark.slow
def test_ranks_are_uniform_for_a_network(seed):
    assert least_p_value(*MODELS["network"], 1.0, seed, replications=96) > 1e-4
