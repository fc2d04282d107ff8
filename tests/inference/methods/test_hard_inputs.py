"""Inputs that have broken other samplers. Those of prediction and export have their own files."""

import math
import select
import signal
import subprocess
import sys
import time

import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import stats
from targets import assert_moments, sample

import ppmodels as pp

SCRIPT = """
import pyro, pyro.distributions as dist, torch
import ppmodels as pp
from ppmodels.inference.samplers.nuts import Nuts

class Announced(Nuts):
    def warm_up(self, chains, draws):
        print("started", flush=True)
        super().warm_up(chains, draws)

model = lambda: pyro.sample("theta", dist.Normal(torch.zeros(2), (lambda: 1.0)()).to_event(1))
first = pp.sample(model, num_chains=4).samples["theta"]
print(len(first[:, -1, 0].unique()), flush=True)
try:
    pp.sample(model, method=Announced(), num_warmup=0, num_samples=10, thin=10**9, progress=False)
except KeyboardInterrupt:
    print("stopped", flush=True)
print(torch.equal(first, pp.sample(model, num_chains=4).samples["theta"]), flush=True)
"""


@pytest.mark.long
@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_a_script_with_no_main_guard_samples_twice_and_survives_ctrl_c(tmp_path):
    # A test runner may ignore SIGINT, and its children inherit that.
    listen = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
    (script := tmp_path / "script.py").write_text(listen + SCRIPT)
    with subprocess.Popen([sys.executable, script], stdout=subprocess.PIPE, bufsize=0) as child:

        def line(patience):
            assert select.select([child.stdout], [], [], patience)[0]
            return child.stdout.readline().decode().strip()

        try:
            assert [line(300), line(300)] == ["4", "started"]
            time.sleep(0.5)
            child.send_signal(signal.SIGINT)
            assert line(10) == "stopped"  # left alone, it would run for hours
            assert line(300) == "True"
            assert child.wait(300) == 0
        finally:
            child.kill()


@pytest.mark.long
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_python_control_flow_on_a_latent_gives_both_branches(seed):
    def model():
        theta = pyro.sample("theta", dist.Normal(0.0, 1.0))
        mean = pyro.deterministic("mean", theta if theta > 0 else 0 * theta)
        pyro.sample("y", dist.Normal(mean, 1.0), obs=torch.tensor(0.0))
        pyro.deterministic("only_above" if theta > 0 else "only_below", theta)

    posterior = pp.sample(model, num_chains=2, num_warmup=60, num_samples=120, seed=seed)
    theta = posterior.samples["theta"]
    assert posterior.backend == "native"
    assert "only_above" not in posterior.samples
    assert torch.equal(posterior.samples["mean"], theta.clamp(min=0))
    share = 1 / (1 + math.sqrt(0.5))  # of the wider half
    mean = math.sqrt(2 / math.pi) * ((1 - share) * math.sqrt(0.5) - share)
    assert abs(theta.mean() - mean) < 4.5 * theta.std() / math.sqrt(posterior.diagnostics["ess"])


FAR = 10000 + 0.01 * torch.tensor(stats.norm.ppf((torch.arange(20).double() + 0.5) / 20))


def far_away(is_learnt):
    theta = pyro.sample("theta", dist.Normal(0.0, 1e5))
    noise = pyro.sample("noise", dist.LogNormal(0.0, 100.0)) if is_learnt else 0.01
    with pyro.plate("rows", len(FAR)):
        pyro.sample("y", dist.Normal(theta, noise), obs=FAR)


@pytest.mark.parametrize("is_learnt", [False, True])
def test_data_far_from_zero_give_the_right_posterior(is_learnt, seed):
    sd = float(FAR.std()) * math.sqrt(19 / 17) if is_learnt else 0.01  # Student's t, or normal
    posterior = sample(far_away, is_learnt, seed=seed)
    assert_moments(posterior.samples["theta"], 10000, sd / math.sqrt(20))


def test_a_collapsed_step_size_is_reported(seed):
    def model():
        theta = pyro.sample("theta", dist.Normal(0.0, 1e5).expand([2]).to_event(1))
        pyro.sample("y", dist.Normal(theta.sum(), 0.01), obs=FAR.repeat(50))

    with pytest.warns(pp.ConvergenceWarning) as caught:
        options = {"num_warmup": 25, "num_samples": 20}  # too short to learn a metric
        posterior = pp.sample(model, init_values={"theta": 5000.0}, seed=seed, **options)
    assert not posterior.diagnostics["converged"]
    assert any("step size collapsed" in str(warning.message) for warning in caught)


@pytest.mark.filterwarnings("ignore::ppmodels.ConvergenceWarning")
@pytest.mark.parametrize("method", ["nuts", "mclmc"])
def test_steps_beyond_a_nan_wall_are_undone_and_counted(method, seed):
    def model():
        theta = pyro.sample("theta", dist.Normal(0.0, 1.0).expand([2]).to_event(1))
        pyro.factor("wall", 0 * (0.5 - theta[0]).sqrt())

    posterior = pp.sample(model, method=method, num_samples=4000, seed=seed, progress=False)
    theta, exact = posterior.samples["theta"], stats.truncnorm(-math.inf, [0.5, math.inf])
    assert theta[..., 0].max() <= 0.5
    assert posterior.diagnostics["bad_steps"] > 0
    assert posterior.statistics["step_size"].min() > 0.02
    assert_moments(theta, exact.mean(), exact.std(), bias=0.03 * (method == "mclmc"))


@pytest.mark.long
@pytest.mark.parametrize("method", ["nuts", "mclmc"])
def test_noise_free_data_with_a_learnt_noise_scale_are_reported(method, seed):
    x = torch.linspace(-1, 1, 16, dtype=torch.float64)

    def model():
        slope = pyro.sample("slope", dist.Normal(0.0, 3.0))
        noise = pyro.sample("noise", dist.HalfNormal(1.0))
        pyro.sample("y", dist.Normal(slope * x, noise).to_event(1), obs=2 * x)

    with pytest.warns(pp.ConvergenceWarning) as caught:
        posterior = pp.sample(model, method=method, num_warmup=1000, seed=seed, progress=False)
    assert all(values.isfinite().all() for values in posterior.samples.values())
    assert not posterior.diagnostics["converged"]
    assert any("frozen" in str(w.message) or "collapsed" in str(w.message) for w in caught)


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:.*diverged")
def test_a_network_is_blamed_for_a_short_warm_up_but_not_for_swapped_units(seed):
    x = torch.linspace(-3, 3, 60)
    noise = 0.1 * torch.randn(60, generator=torch.Generator().manual_seed(0))
    y = (2 * x + 2).tanh() - (2 * x - 2).tanh() + noise

    def model():
        with pyro.plate("units", 2):
            w, b, v = (pyro.sample(name, dist.Normal(0.0, 1.0)) for name in "wbv")
        offset = pyro.sample("offset", dist.Normal(0.0, 1.0))
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Normal((x[:, None] * w + b).tanh() @ v + offset, 0.1), obs=y)

    with pytest.warns(pp.ConvergenceWarning, match="have not mixed"):
        pp.sample(model, num_chains=4, num_warmup=5, num_samples=50, seed=seed)
    posterior = pp.sample(model, num_chains=4, target_accept_prob=0.95, seed=seed)
    assert not any("mixed" in advice for advice in posterior.diagnostics["advice"])
    assert posterior.summary()["r_hat"].max() > 1.2
    assert posterior.diagnostics["judged_on"] == "predictions"
