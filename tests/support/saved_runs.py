"""Posteriors that every later release must open. To keep a release's own:

python tests/support/saved_runs.py tests/compatibility/RELEASE/runs
"""

import sys
import warnings
from pathlib import Path

import pyro
import pyro.distributions as dist
import torch

import ppmodels as pp

Y = torch.tensor([0.5, -1.25, 2.0], dtype=torch.float64)


def model(y):
    """The files know it by what it computes, so that must never change."""
    shares = pyro.sample("shares", dist.Dirichlet(torch.ones(2)))
    spread = pyro.sample("spread", dist.HalfNormal(1.0))
    with pyro.plate("groups", 3):
        effect = pyro.sample("effect", dist.Normal(0.0, spread))
        mean = pyro.deterministic("mean", effect + shares[0], event_dim=0)
        pyro.sample("y", dist.Normal(mean, 2.0), obs=y)


def runs():
    options = {"num_chains": 2, "num_warmup": 100, "progress": False}
    for method in ("nuts", "mclmc", "mams"):
        yield method, pp.sample(model, Y, method=method, num_samples=4, **options)
    yield "smc", pp.sample(model, Y, method="smc", num_samples=8, **options)
    (mcmc := pp.MCMC(pp.HMC(model), 4, 100, num_chains=2)).run(Y)
    yield "hmc", mcmc.posterior


if __name__ == "__main__":
    warnings.simplefilter("ignore", pp.ConvergenceWarning)
    (folder := Path(sys.argv[1])).mkdir(parents=True)
    for name, posterior in runs():
        posterior.save(folder / f"{name}.safetensors")
