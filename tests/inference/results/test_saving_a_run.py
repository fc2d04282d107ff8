"""A saved run is the run: it predicts, exports and goes on as the original does."""

import pickle
from collections import namedtuple
from pathlib import Path

import joblib
import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import saved_runs
import torch
from targets import assert_moments, linear, linear_data, regression

import ppmodels as pp
from ppmodels.inference.results import runs, storing
from ppmodels.inference.samplers.driver import Chains

pytestmark = pytest.mark.filterwarnings("ignore::ppmodels.ConvergenceWarning")

X, Y = linear_data(2, 6)
SHORT = {"num_chains": 3, "num_warmup": 50, "num_samples": 12, "progress": False}
KEPT = sorted((Path(__file__).parents[2] / "compatibility").glob("*/runs/*.safetensors"))
Tuning = namedtuple("Tuning", "width")
Walk = namedtuple("Walk", "position log_density tuning")


class RandomWalk(pp.Sampler):
    """Its warm-up pools the chains, and changes both their state and the sampler."""

    statistics, adapted = ("log_density",), ("tuning",)

    def __init__(self, shape=None):
        self.factor, self.shape = 1.0, shape

    def init(self, density, position):
        return Walk(position, density(position)[0], Tuning(torch.full_like(position, 0.3)))

    def step(self, density, state, noise):
        position = state.position + self.factor * state.tuning.width * noise.normal
        value = density(position)[0]
        accepts = noise.uniform[0].log() < value - state.log_density
        position = torch.where(accepts, position, state.position)
        return Walk(position, torch.where(accepts, value, state.log_density), state.tuning)

    def warm_up(self, chains, draws):
        z = chains.run(draws, fields=("position",))["position"]
        chains.set_in("tuning", width=z[:, -10:].std((0, 1)))
        tuned = RandomWalk(self.shape)
        tuned.factor = 0.7
        chains.switch(tuned)


def short(**options):
    return pp.sample(linear, X, Y, **SHORT | options)


def assert_same(found, expected):
    for part in ("samples", "statistics"):
        torch.testing.assert_close(getattr(found, part), getattr(expected, part), rtol=0, atol=0)
    np.testing.assert_equal(found.diagnostics, expected.diagnostics)
    assert (found.backend, found.log_evidence) == (expected.backend, expected.log_evidence)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.safetensors"


@pytest.fixture(scope="module")
def walked():
    return short(method=RandomWalk())


@pytest.fixture(scope="module")
def saved(walked, tmp_path_factory):
    walked.save(path := tmp_path_factory.mktemp("saved") / "run.safetensors")
    return path


@pytest.mark.long
@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("nuts", {"thin": 2}),
        ("mams", {}),
        ("mclmc", {"dtype": torch.float32}),
        ("smc", {}),
        ("map", {}),
        ("laplace", {}),
        ("variational", {}),
        ("pathfinder", {}),
    ],
)
def test_a_loaded_run_of_every_method_is_the_original(method, options, path):
    (original := short(method=method, **options)).save(path)
    loaded = pp.Posterior.load(path, linear, X, Y)
    assert_same(loaded, original)
    assert (loaded.seconds, repr(loaded)) == (original.seconds, repr(original))
    assert torch.equal(loaded.predictive(X + 1)["y"], original.predictive(X + 1)["y"])
    if method in ("nuts", "mams", "mclmc"):
        assert_same(loaded.extended(5), original.extended(5))
    else:
        with pytest.raises(ValueError, match="no chains"):
            loaded.extended(5)


@pytest.mark.long
def test_a_loaded_run_exports_as_the_original(walked, saved):
    found, expected = pp.Posterior.load(saved, linear, X, Y).to_arviz(), walked.to_arviz()
    for group in ("posterior", "sample_stats", "log_likelihood", "observed_data"):
        assert found[group].equals(expected[group])


@pytest.mark.parametrize("old", KEPT, ids=lambda old: f"{old.parents[1].name}/{old.stem}")
@pytest.mark.long
def test_a_run_that_an_earlier_release_saved_opens_scores_and_goes_on(old):
    loaded = pp.Posterior.load(old, saved_runs.model, saved_runs.Y)
    expected = dist.Normal(loaded.samples["mean"], 2.0).log_prob(saved_runs.Y)
    torch.testing.assert_close(loaded.log_likelihood()["y"], expected)
    if old.stem != "smc":
        effect = loaded.extended(8).samples["effect"]
        torch.testing.assert_close(effect[:, :4], loaded.samples["effect"])
        assert effect.abs().max() < 10 and (effect[:, 4:].std(1) > 0).all()


def test_the_kept_runs_cover_every_sampler_and_the_manual_names_their_keys():
    assert {old.stem for old in KEPT} >= {"nuts", "mams", "mclmc", "hmc", "smc"}
    with storing.reading(next(old for old in KEPT if old.stem == "nuts")) as document:
        run = document["run"]
    parts = [document, run, run["model"], run["chains"], run["chains"]["snapshot"]]
    page = (
        (Path(__file__).parents[3] / "docs/saving.md").read_text().partition("## A saved post")[2]
    )
    assert [key for part in parts for key in part if f"`{key}`" not in page] == []


def test_an_own_sampler_goes_on_as_its_warm_up_left_it(walked, saved, path):
    loaded = pp.Posterior.load(saved, linear, X, model_kwargs={"y": Y.clone()})
    assert_same(loaded.extended(6), expected := walked.extended(6))
    loaded.extended(2).save(path)
    pp.Posterior.load(path).save(path)  # with no model, nothing is lost
    assert_same(pp.Posterior.load(path, linear, X, Y).extended(4), expected)


def test_a_sampler_that_holds_code_is_asked_for_only_to_go_on(path):
    (original := short(method=RandomWalk(shape=torch.tanh))).save(path)
    loaded = pp.Posterior.load(path, linear, X, Y)
    assert loaded.predictive()["y"].shape == (3, 12, 6)
    with pytest.raises(ValueError, match=r"sampler=RandomWalk\("):
        loaded.extended(3)
    loaded = pp.Posterior.load(path, linear, X, Y, sampler=RandomWalk(torch.tanh))
    assert_same(loaded.extended(3), original.extended(3))


def variant(prior=2.0, noise=dist.Normal, name="theta", shift=0.0):
    def model(x, y):
        theta = pyro.sample(name, dist.Normal(torch.zeros(2), prior).to_event(1))
        with pyro.plate("rows", len(x)):
            mean = pyro.deterministic("mean", (theta * (x + shift)).sum(-1), event_dim=0)
            pyro.sample("y", noise(mean, 0.5), obs=y)

    return model


NUDGE = 1e-6 * (torch.arange(6) == 4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((linear, X, Y + NUDGE), "other data: the observations at the site 'y'"),
        ((linear, X.flip(0), Y.flip(0)), "other data"),
        ((linear, X[:5], Y[:5]), "other data"),
        ((linear, X + NUDGE[:, None], Y), "other data: an array"),
        ((linear, X), r"observed the sites \['y'\]"),
        ((variant(prior=2.001), X, Y), "another model.*density of the site 'theta'"),
        ((variant(noise=dist.Laplace), X, Y), "another model.*density of the site 'y'"),
        ((variant(name="w"), X, Y), "another model.*its latent sites"),
        ((variant(shift=NUDGE[:, None]), X, Y), "value of the site 'mean'"),
    ],
)
def test_another_model_or_other_data_are_refused(saved, arguments, message):
    with pytest.raises(ValueError, match=message):
        pp.Posterior.load(saved, *arguments)


def test_data_that_are_edited_after_the_fit_do_not_change_the_run(walked, path):
    def model(x, data):
        linear(x, data["y"])

    x, data = X.clone(), {"y": Y}
    posterior = pp.sample(model, x, data, method=RandomWalk(), **SHORT)
    x += 1
    data["y"] = -Y
    assert torch.equal(posterior.log_likelihood()["y"], walked.log_likelihood()["y"])
    posterior.save(path)
    assert_same(pp.Posterior.load(path, linear, X, Y), walked)


def test_the_same_model_in_other_words_is_accepted(walked, saved):
    assert_same(pp.Posterior.load(saved, variant(), X, Y), walked)


def test_a_run_with_nothing_to_sample_is_saved_and_spoils_no_checkpoint(saved, path):
    def coin():
        heads = pyro.sample("heads", dist.Bernoulli(0.5))
        pyro.sample("y", dist.Normal(heads, 1.0), obs=torch.tensor(0.2))

    original = pp.sample(coin, checkpoint=path, **SHORT)
    found = pp.Posterior.load(path, coin).extended(3).discrete()
    assert torch.equal(found["heads"], original.extended(3).discrete()["heads"])
    with pytest.raises(ValueError, match="not a checkpoint"):
        pp.sample(coin, checkpoint=saved)


def test_a_damaged_or_foreign_file_is_refused(saved, path):
    content = saved.read_bytes()
    for bad, message in [
        (content[:-9], "truncated"),
        (content[:-1] + bytes([content[-1] ^ 1]), "checksum"),
        (content.replace(b'"ppmodels_format":"1"', b'"ppmodels_format":"9"'), "newer ppmodels"),
        (pickle.dumps(list(range(9))), "pickle"),
    ]:
        path.write_bytes(bad)
        with pytest.raises(ValueError, match=message):
            pp.Posterior.load(path, linear, X, Y)
    with pytest.raises(ValueError, match=r"holds a posterior.*Posterior\.load"):
        pp.load(saved)


def test_an_estimators_posterior_is_saved_as_draws(path):
    fitted = pp.Regressor(pp.Linear(), "map", progress=False).fit(X.numpy(), Y.numpy())
    fitted.posterior_.save(path)
    assert_same(pp.Posterior.load(path), fitted.posterior_)
    with pytest.raises(ValueError, match="use its own `save`"):
        pp.Posterior.load(path, linear, X, Y)


@pytest.fixture
def stop_after(monkeypatch):
    """Raise in the middle of the block of draws that would pass a count."""

    def arrange(most, error):
        def run(chains, draws, thin=1, fields=()):
            records = real(chains, draws, thin, fields)
            made.append(draws * ("log_density" in fields))
            if sum(made) > most:
                monkeypatch.undo()
                raise error
            return records

        real, made = Chains.run, []
        monkeypatch.setattr(Chains, "run", run)
        monkeypatch.setattr(runs, "_BLOCK_SECONDS", 0)

    return arrange


def test_ctrl_c_keeps_the_draws_so_far_and_they_can_be_extended(walked, stop_after):
    stop_after(5, KeyboardInterrupt)
    with pytest.warns(UserWarning, match="interrupted. The 5 draws"):
        part = short(method=RandomWalk())
    assert part.diagnostics["interrupted"]
    assert_same(part.extended(7), walked)
    stop_after(0, KeyboardInterrupt)
    with pytest.raises(KeyboardInterrupt):
        part.extended(7)


@pytest.mark.long
def test_a_run_that_died_goes_on_from_its_checkpoint(walked, stop_after, path, monkeypatch):
    options = {"method": RandomWalk(), "checkpoint": path, "checkpoint_seconds": 0}
    stop_after(5, SystemExit)
    with pytest.raises(SystemExit):
        short(**options)
    assert (part := pp.Posterior.load(path, linear, X, Y)).samples["theta"].shape == (3, 5, 2)
    monkeypatch.delattr(RandomWalk, "warm_up")  # it is not run again
    assert_same(whole := short(**options), walked)
    assert_same(pp.Posterior.load(path), walked)
    assert all(whole.seconds[part_of] > spent for part_of, spent in part.seconds.items())

    before = path.read_bytes()
    for change, message in [
        ({"seed": 1}, "differs in its seed"),
        ({"init_values": {"theta": [0.0, 0.0]}}, "differs in its starting values"),
        ({"method": "nuts"}, "differs in its method"),
        ({"method": "smc"}, "checkpoint is not a setting"),
        ({"num_samples": 3}, "already has 12 draws"),
    ]:
        with pytest.raises(ValueError, match=message):
            short(**options | change)
    with pytest.raises(ValueError, match=r"other data.*name another checkpoint"):
        pp.sample(linear, X, Y + 1, **SHORT, **options)
    assert path.read_bytes() == before


def hierarchy(y):
    spread = pyro.sample("spread", dist.HalfNormal(1.0))
    with pyro.plate("groups", len(y)):
        pyro.sample("y", dist.Normal(pyro.sample("effect", dist.Normal(0.0, spread)), 3), obs=y)


@pytest.mark.long
def test_a_warm_start_keeps_the_coordinates_in_which_its_adaptation_was_learnt():
    centred, noncentred = (pp.sample(hierarchy, Y, noncentre=k, **SHORT) for k in (False, True))
    assert "noncentred" not in pp.sample(hierarchy, Y, warm_start=centred, **SHORT).diagnostics
    with pytest.raises(ValueError, match="was non-centred"):
        pp.sample(hierarchy, Y, warm_start=noncentred, noncentre=False, **SHORT)


@pytest.mark.long
def test_a_hierarchical_run_goes_on_from_its_checkpoint_on_workers(path):
    whole = pp.sample(hierarchy, Y, **SHORT)
    assert whole.diagnostics["noncentred"]
    with joblib.parallel_config(backend="threading"):
        for draws in (1, 12):
            options = SHORT | {"num_samples": draws, "checkpoint": path, "n_jobs": 2}
            resumed = pp.sample(hierarchy, Y, **options)
    assert_same(resumed, whole)


def test_a_checkpoint_replaces_no_other_file_and_fails_before_the_work(saved, path):
    with pytest.raises(ValueError, match="not a checkpoint"):
        short(checkpoint=saved)
    with pytest.raises(FileNotFoundError, match="no folder"):
        pp.sample(None, checkpoint=path / "run.safetensors")


def test_a_warm_start_takes_over_the_adaptation_from_a_file_alone(walked, saved):
    earlier = pp.Posterior.load(saved)
    options = SHORT | {"method": RandomWalk(), "num_chains": 5, "num_warmup": 0}
    later = pp.sample(linear, X, Y + 0.1, warm_start=earlier, **options)
    old, new = (run._run.chains.state.tuning.width for run in (walked, later))
    assert torch.equal(new, old[[0, 1, 2, 0, 1]])
    with pytest.raises(ValueError, match="same latent sites in the same shapes"):
        pp.sample(linear, *linear_data(3, 6), warm_start=walked, **options)
    with pytest.raises(ValueError, match="drawn by RandomWalk"):
        short(warm_start=walked)
    with pytest.raises(ValueError, match="needs Markov chains"):
        short(warm_start=pickle.loads(pickle.dumps(walked)))


@pytest.mark.long
@pytest.mark.parametrize("method", ["nuts", "mams", "mclmc"])
def test_a_warm_start_finds_the_posterior_of_ten_times_the_data(method, seed):
    x, y = linear_data(3, 200)
    options = {"method": method, "seed": seed, "progress": False}
    earlier = pp.sample(linear, x[:20], y[:20], num_samples=5, **options)
    later = pp.sample(linear, x, y, warm_start=earlier, **options)
    target = regression(3, 200)
    assert later.diagnostics["converged"]
    assert later.diagnostics["warmup"] < earlier.diagnostics["warmup"]
    assert_moments(later.samples["theta"], target.mean, target.sd, bias=0.05 * (method == "mclmc"))
