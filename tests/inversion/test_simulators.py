"""Simulators as they come, and the refusal of those that cannot be inverted."""

import math
import random
from types import ModuleType

import joblib
import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import stats

import ppmodels as pp
from ppmodels.inversion.seeding import seeded

pytestmark = [pytest.mark.filterwarnings("error"), pytest.mark.usefixtures("filters_only")]
OWN = np.random.default_rng(0)
BUFFER = np.zeros(())


def invert(model, *args, **options):
    usual = {"causes": ["c"], "effects": ["x"], "progress": False}
    return pp.invert(
        model, *args, **usual | ({} if "pairs" in options else {"rows": 300}) | options
    )


def with_noise(noise):
    def model():
        c = pyro.sample("c", dist.Normal(0.0, 1.0))
        pyro.deterministic("x", c + noise())

    return model


def assert_halved(guide):
    """x = c + N(0, 1) gives c | x ~ N(x / 2, 1 / 2)."""
    found = guide.summary({guide.effects[0]: 1.0}).loc["c"]
    assert found["mean"] == pytest.approx(0.5, abs=0.2)
    assert found["sd"] == pytest.approx(0.5**0.5, rel=0.15)


IMPORTED = ModuleType("physics")
IMPORTED.rng = OWN


class Detector:
    def __call__(self):
        return OWN.normal()


NOISES = {
    "torch": lambda: torch.randn(()),
    "numpy": lambda: np.random.randn(),
    "scipy": lambda: stats.norm.rvs(),
    "python": lambda: random.gauss(0, 1),
    "a generator of its own": lambda: OWN.normal(),
}


@pytest.mark.parametrize("noise", NOISES.values(), ids=NOISES)
@pytest.mark.long
def test_any_source_of_noise_is_seeded_and_left_as_it_was(noise):
    def states():
        found = np.random.get_state(), random.getstate(), OWN.bit_generator.state
        return joblib.hash([*found, torch.get_rng_state().numpy()])

    before, guide = states(), invert(with_noise(noise))
    assert_halved(guide)
    assert states() == before
    noise()
    first, again, other = (
        each.log_prob({"c": 0.0}, {"x": 1.0})
        for each in (guide, invert(with_noise(noise)), invert(with_noise(noise), seed=1))
    )
    assert first == again != other


@pytest.mark.parametrize(
    "noise", [lambda: IMPORTED.rng.normal(), Detector()], ids=["module", "class"]
)
def test_a_generator_is_found_behind_a_module_or_a_class(noise):
    def draw(seed):
        with seeded(noise, seed):
            return noise()

    assert draw(0) == draw(0) != draw(1)


def test_a_generator_that_is_made_in_each_run_gives_each_row_its_own_noise():
    seeds = iter(range(10**6))
    assert_halved(invert(with_noise(lambda: np.random.default_rng(next(seeds)).normal())))


def test_a_simulator_may_catch_its_own_errors():
    def model():
        c = pyro.sample("c", dist.Normal(0.0, 1.0))
        try:
            centre = math.fsum([c.item()])
        except Exception:
            centre = 0.0
        pyro.sample("x", dist.Normal(centre, 1.0))

    assert_halved(invert(model))


def test_a_simulator_in_torch_is_run_a_few_times():
    calls = []

    def model():
        calls.append(x := torch.zeros(1))
        c = pyro.sample("c", dist.MultivariateNormal(torch.zeros(1), torch.eye(1)))
        x[0] = c[0] + torch.randn(())
        pyro.deterministic("x", x)

    assert invert(model).summary({"x": [1.0]})["mean"].item() == pytest.approx(0.5, abs=0.2)
    assert len(calls) < 20


def test_a_simulator_may_reuse_its_array():
    def model():
        BUFFER[...] = pyro.sample("c", dist.Normal(0.0, 1.0)).item() + np.random.randn()
        return BUFFER

    assert_halved(invert(model, effects=["_RETURN"]))


@pytest.mark.long
def test_workers_give_the_same_guide():
    model = with_noise(lambda: OWN.normal())
    with joblib.parallel_config("threading"):
        guides = invert(model), invert(model, n_jobs=2)
    assert guides[0].sample({"x": 1.0})["c"].equal(guides[1].sample({"x": 1.0})["c"])


@pytest.mark.slow
def test_other_processes_do_not_repeat_the_noise_of_a_copied_generator():
    own = np.random.default_rng(0)
    guides = [invert(with_noise(lambda: own.normal()), n_jobs=n) for n in (None, 2)]
    assert_halved(guides[1])
    assert guides[0].sample({"x": 1.0})["c"].equal(guides[1].sample({"x": 1.0})["c"])


def test_a_vectorised_simulator_is_called_a_few_times():
    calls = []

    def model():
        c = pyro.sample("c", dist.Normal(0.0, 1.0)).numpy()
        with pyro.plate("parts", 4, dim=-1):
            parts = pyro.sample("parts_noise", dist.Normal(0.0, 0.5)).numpy()
        calls.append(len(c))
        pyro.deterministic("x", torch.tensor(c[:, 0] + parts.sum(1)))

    assert_halved(invert(model, vectorised=True))
    assert len(calls) <= 8 and sum(calls) == 300


@pytest.mark.parametrize("vectorised", [False, True])
@pytest.mark.long
def test_invalid_simulations_are_counted_and_reported(vectorised):
    def model():
        c = pyro.sample("c", dist.Uniform(0.0, 1.0))
        if (c < 0.1).any():
            raise ArithmeticError("no root")
        pyro.factor("allowed", torch.where(c < 0.2, -math.inf, 0))
        pyro.deterministic("x", torch.where(c < 0.5, math.nan, c + torch.randn(c.shape) / 20))

    with pytest.warns(UserWarning, match=r"of 600 simulations were invalid.*no root"):
        guide = invert(model, rows=600, vectorised=vectorised)
    shares = {"ArithmeticError: no root": 0.1, "ruled out by a factor": 0.1}
    shares["NaN or infinity in 'x'"] = 0.3
    assert {k: n / 600 for k, n in guide.invalid.items()} == pytest.approx(shares, abs=0.06)
    assert guide.rows + sum(guide.invalid.values()) == 600


def test_limits_follow_a_cause_across_a_step_that_may_fail():
    def model():
        a = pyro.sample("a", dist.Uniform(1.0, 2.0))
        if np.random.rand() < 0.1:
            raise ArithmeticError
        pyro.sample("x", dist.Normal(pyro.sample("c", dist.Uniform(0.0, a)), 0.5))

    with pytest.warns(UserWarning, match="simulations were invalid"):
        draws = invert(model, causes=["a", "c"], rows=100).sample({"x": 1.5}, 200)
    assert (draws["c"] < draws["a"]).all()


def test_the_data_of_a_model_are_drawn_afresh_in_their_own_shape():
    def model(x):
        pyro.sample("x", dist.Normal(pyro.sample("c", dist.Normal(0.0, 1.0)), 2**0.5), obs=x)

    guide = invert(model, torch.zeros(2))
    assert guide.summary({"x": [0.5, 1.5]})["mean"]["c"] == pytest.approx(0.5, abs=0.2)


def test_data_that_the_guide_would_ignore_get_a_warning():
    def model(u, y=None):
        c = pyro.sample("c", dist.Normal(0.0, 1.0))
        pyro.sample("x", dist.Normal(c * pyro.sample("u", dist.Normal(0.0, 1.0), obs=u), 1.0))
        pyro.sample("y", dist.Normal(c, 1.0), obs=y)

    assert_halved(invert(model, torch.ones(())))  # a covariate says nothing of the cause
    with pytest.warns(UserWarning, match="observes 'y', which is not among the effects"):
        invert(model, torch.ones(()), torch.ones(()))


def test_pairs_are_taken_with_or_without_a_prior():
    rng = np.random.default_rng(0)
    pairs = {"c": (c := rng.uniform(size=300)), "x": c + rng.normal(size=300)}
    free = pp.invert(pairs, causes=["c"], effects=["x"], progress=False)
    bounded = invert(lambda: pyro.sample("c", dist.Uniform(0.0, 1.0)), pairs=pairs)
    assert free.sample({"x": 2.0})["c"].max() > 1 > bounded.sample({"x": 2.0})["c"].max()
    assert free.check(pairs).E.value > bounded.check(pairs).E.value
    with pytest.raises(ValueError, match="needs the model"):
        free.check()
    with pytest.raises(ValueError, match="'c' is outside its prior's support"):
        invert(lambda: pyro.sample("c", dist.Uniform(0.0, 0.5)), pairs=pairs)


def ragged():
    c = pyro.sample("c", dist.Poisson(3.0))
    pyro.deterministic("x", torch.randn(int(c) + 1))


def weighted():
    pyro.factor("pull", pyro.sample("c", dist.Normal(0.0, 1.0)))
    pyro.sample("x", dist.Normal(0.0, 1.0))


def padded():
    c, length = pyro.sample("c", dist.Normal(0.0, 1.0)), torch.randint(1, 5, ())
    pyro.sample("x", dist.Normal(c.expand(4), 1.0).mask(torch.arange(4) < length).to_event(1))


def of_prior(prior):
    return lambda: pyro.sample("x", dist.Normal(pyro.sample("c", prior).sum(), 1.0))


PLAIN = with_noise(NOISES["torch"])


@pytest.mark.parametrize(
    ("model", "options", "error", "message"),
    [
        (PLAIN, {"causes": ["d"]}, ValueError, r"no site 'd'; it has \['c', 'x'\]"),
        (PLAIN, {"causes": None}, ValueError, "causes must be a list"),
        (PLAIN, {"causes": ["c", "x"]}, ValueError, "both a cause and an effect"),
        (PLAIN, {"rows": 5}, ValueError, "rows must be a whole number of at least 20"),
        (PLAIN, {"rows": 10**8}, ValueError, "the limit is"),
        (PLAIN, {"method": "flow"}, ValueError, "method must be one of"),
        (PLAIN, {"summary": "set"}, ValueError, "must be one of"),
        (PLAIN, {"summary": {"c": "rows"}}, ValueError, "A key of summary"),
        (PLAIN, {"summary": "series"}, ValueError, "needs a first axis of at least 8"),
        (PLAIN, {"summary": torch.log}, ValueError, "summary of 'x' gave NaN"),
        (PLAIN, {"pairs": {"c": [1.0], "x": [1.0, 2.0]}}, ValueError, "the same rows"),
        (with_noise(lambda: 1 / 0), {}, ZeroDivisionError, "in each of 200 simulations"),
        (with_noise(lambda: math.nan), {}, ValueError, "All 300 simulations were invalid"),
        (ragged, {}, ValueError, "'x' changes shape"),
        (padded, {}, ValueError, "'x' is masked"),
        (pyro.poutine.scale(of_prior(dist.Gamma(2, 1)), 3.0), {}, ValueError, "'c' is scaled"),
        (weighted, {}, ValueError, "has a pyro.factor"),
        (of_prior(dist.Multinomial(5, torch.ones(3))), {}, ValueError, "is a Multinomial"),
        (of_prior(dist.Delta(torch.tensor(0.5))), {}, ValueError, "the same in every pair"),
        (of_prior(dist.Normal(torch.zeros(201), 1.0)), {}, ValueError, "the limit is 200"),
        (pp.Linear(), {}, ValueError, "inverted at one θ"),
        ("model", {}, TypeError, "must be a Pyro program"),
    ],
)
def test_what_cannot_be_inverted_is_refused(model, options, error, message):
    with pytest.raises(error, match=message):
        invert(model, **options)
