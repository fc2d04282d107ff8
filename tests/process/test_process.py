"""The Process contract, on processes that a user might write, under stock Pyro."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import MCMC, NUTS, SVI, Predictive, Trace_ELBO, TraceEnum_ELBO, config_enumerate
from pyro.infer.autoguide import AutoDelta, AutoNormal, init_to_value
from pyro.infer.inspect import get_model_relations
from pyro.optim import Adam
from sklearn.base import clone

from ppmodels.process.contract import Process
from ppmodels.process.sizes import Sizes
from ppmodels.processes.network import Network


class Blobs(Process):
    """Each class is a normal blob. The head is left to Bayes' rule."""

    def __init__(self, spread=2.0):
        self.spread = spread

    def prior(self, sizes):
        share = pyro.sample("share", dist.Dirichlet(torch.ones(sizes.classes)))
        centre = dist.Normal(0.0, self.spread).expand([sizes.classes, sizes.inputs]).to_event(2)
        log_width = pyro.sample("log_width", dist.Normal(0.0, 0.3))
        return {"share": share, "centre": pyro.sample("centre", centre), "width": log_width.exp()}

    def cause(self, theta):
        return dist.Categorical(theta["share"])

    def effect(self, c, theta):
        return dist.Normal(theta["centre"][c], theta["width"]).to_event(1)


class Level(Process):
    """c ~ N(level, 1) whatever x is, so that the posterior of `level` has a closed form."""

    tasks = ("regress",)

    def prior(self, sizes):
        return {"level": pyro.sample("level", dist.Normal(0.0, 1.0))}

    def head(self, x, theta):
        return dist.Normal(theta["level"], 1.0).expand(x.shape[:1])


SIZES = Sizes(2, 3)
THETA = {
    "share": torch.tensor([0.5, 0.3, 0.2]),
    "centre": torch.tensor([[0.0, 0.0], [1.5, 0.0], [0.0, -2.0]]),
    "width": torch.tensor(0.8),
}


@pytest.fixture(autouse=True)
def own_state(seed):
    with torch.random.fork_rng(), pyro.get_param_store().scope():
        torch.manual_seed(seed)
        yield


def test_a_process_is_a_settings_object():
    process = clone(Blobs(spread=3.0))
    assert process.get_params() == {"spread": 3.0}
    assert repr(process.set_params(spread=1.5)) == "Blobs(spread=1.5)"


def test_default_head_equals_pyros_enumeration():
    x = 2 * torch.randn(7, 2)
    marginals = TraceEnum_ELBO(max_plate_nesting=1).compute_marginals(
        config_enumerate(Blobs().model), lambda *args, **kwargs: None, x, sizes=SIZES, theta=THETA
    )
    torch.testing.assert_close(Blobs().head(x, THETA).probs, marginals["c"].probs)


def test_model_draws_the_cause_and_then_its_effect():
    rows = 20_000
    x, c = Blobs().model(sizes=SIZES, theta=THETA, rows=rows)
    counts = c.bincount()
    assert ((counts / rows - THETA["share"]).abs() < 4.5 * 0.5 / rows**0.5).all()
    for k in range(3):
        assert ((x[c == k].mean(0) - THETA["centre"][k]).abs() < 4.5 * 0.8 / counts[k] ** 0.5).all()


def test_the_elbo_of_the_exact_guide_is_the_marginal_likelihood():
    x = torch.randn(9, 2)
    blobs = dist.Normal(THETA["centre"], 0.8).to_event(1)
    marginal = dist.MixtureSameFamily(dist.Categorical(THETA["share"]), blobs)
    loss = Trace_ELBO().loss(Blobs().model, Blobs().guide, x, sizes=SIZES, theta=THETA)
    assert -loss == pytest.approx(marginal.log_prob(x).sum().item(), rel=1e-5)


@pytest.mark.long
def test_guide_pairs_with_an_autoguide_for_theta():
    process, sizes = Blobs(), Sizes(1, 2)
    x = torch.cat([torch.full((20, 1), -3.0), torch.full((20, 1), 3.0)]) + torch.randn(40, 1)
    start = {"centre": torch.tensor([[-1.0], [1.0]]), "log_width": torch.tensor(0.0)}
    start["share"] = torch.tensor([0.5, 0.5])
    point = AutoDelta(poutine.block(process.model, hide=["c"]), init_to_value(values=start))

    def guide(x, *, sizes):
        process.guide(x, sizes=sizes, theta=point(x, sizes=sizes))

    elbo = TraceEnum_ELBO(max_plate_nesting=1)
    svi = SVI(process.model, config_enumerate(guide), Adam({"lr": 0.1}), elbo)
    for _ in range(100):
        svi.step(x, sizes=sizes)
    means = torch.stack([x[:20].mean(0), x[20:].mean(0)])
    torch.testing.assert_close(point.median()["centre"], means, atol=0.25, rtol=0)


@pytest.mark.slow
def test_svi_and_mcmc_on_the_conditional_find_the_closed_form():
    x, c = torch.zeros(15, 1), torch.linspace(0, 4, 15)
    mean, std = c.sum().item() / 16, 1 / 4

    point = AutoDelta(Level().conditional)
    svi = SVI(Level().conditional, point, Adam({"lr": 0.1}), Trace_ELBO())
    for _ in range(200):
        svi.step(x, c)
    assert point.median()["level"].item() == pytest.approx(mean, abs=1e-2)

    mcmc = MCMC(NUTS(Level().conditional), num_samples=300, warmup_steps=100, disable_progbar=True)
    mcmc.run(x, c)
    effective = mcmc.diagnostics()["level"]["n_eff"].item()
    assert abs(mcmc.get_samples()["level"].mean() - mean) < 4.5 * std / min(effective, 300) ** 0.5


@pytest.mark.parametrize("sizes", [Sizes(2, 2), Sizes(2, 3), Sizes(2)], ids=str)
def test_predictive_draws_fresh_causes_from_a_network(sizes):
    process, x = Network(hidden=3), torch.randn(40, 2, dtype=torch.float64)
    c = process.conditional(x, sizes=sizes)
    guide = AutoNormal(process.conditional)
    SVI(process.conditional, guide, Adam({"lr": 0.1}), Trace_ELBO()).step(x, c, sizes=sizes)
    draws = Predictive(process.conditional, guide=guide, num_samples=5)(x, sizes=sizes)["c"]
    assert draws.shape == (5, 40)
    assert len(torch.cat([draws, c[None]]).unique(dim=0)) == 6


def test_predictive_simulates_from_the_model():
    draws = Predictive(Blobs().model, num_samples=4)(sizes=SIZES, rows=6)
    assert (draws["x"].shape, draws["c"].shape) == ((4, 6, 2), (4, 6))


@pytest.mark.parametrize("process", [Blobs(), Network(hidden=3, prior_scale=0.5)], ids=repr)
def test_pyro_reads_the_graph_that_render_model_draws(process):
    data = (torch.randn(4, 2), torch.tensor([0, 1, 2, 0]))
    model = get_model_relations(process.model, data)
    conditional = get_model_relations(process.conditional, data)
    assert model["plate_sample"] == {"rows": ["c", "x"]}
    assert "c" in model["sample_sample"]["x"]
    assert set(conditional["sample_sample"]["c"]) == set(conditional["sample_sample"]) - {"c"}


def test_render_model():
    graph = pyro.render_model(Blobs().model, (torch.randn(4, 2), torch.tensor([0, 1, 2, 0])))
    assert "c -> x" in graph.source


def test_theta_may_be_given_by_its_latent_sites():
    x, c = torch.randn(5, 2), torch.tensor([0, 1, 2, 1, 0])
    sites = {"share": THETA["share"], "centre": THETA["centre"], "log_width": THETA["width"].log()}
    state = torch.get_rng_state()
    traces = [poutine.trace(Blobs().conditional).get_trace(x, c, theta=t) for t in (sites, THETA)]
    assert traces[0].stochastic_nodes == ["rows"]
    torch.testing.assert_close(traces[0].log_prob_sum(), traces[1].log_prob_sum())
    assert torch.equal(state, torch.get_rng_state())


X, C = torch.zeros(3, 2), torch.tensor([0, 1, 2])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": X, "c": C, "theta": THETA | {"center": THETA["centre"]}}, "unknown name 'center'"),
        ({"x": X, "c": C, "theta": {"share": THETA["share"]}}, "missing.*'centre'"),
        ({"x": X, "c": C, "theta": THETA | {"width": torch.ones(3)}}, r"'width'\] has shape"),
        ({"x": X}, "cannot be inferred without c"),
        ({"rows": 3}, "cannot be inferred without x"),
        ({"sizes": SIZES}, "how many rows"),
        ({"x": X, "c": C[:2]}, "rows differ"),
        ({"x": X, "c": C[:, None]}, r"shape \(rows,\)"),
        ({"x": X[0], "sizes": SIZES}, r"shape \(rows, inputs\)"),
        ({"x": X, "sizes": Sizes(5, 3)}, "x has 2 inputs"),
        ({"x": X, "c": C.float(), "sizes": SIZES}, "int64"),
        ({"x": X, "c": C.float()}, "cannot regress"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        Blobs().model(**arguments)


def test_shapes_that_would_broadcast_silently_are_refused():
    class Column(Level):
        def head(self, x, theta):
            return dist.Normal(x[:, :1] * theta["level"], 1.0)

    class NoEvent(Blobs):
        def effect(self, c, theta):
            return super().effect(c, theta).base_dist

    with pytest.raises(ValueError, match=r"batch shape \(3,\)"):
        Column().conditional(X, C.float())
    with pytest.raises(ValueError, match="to_event"):
        NoEvent().conditional(X, C)
    with pytest.raises(ValueError, match="parallel=False"):
        Predictive(Network().conditional, num_samples=3, parallel=True)(X, C)
