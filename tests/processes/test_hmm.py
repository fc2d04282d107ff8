"""The HMM's mathematics, against sums over every path and against hmmlearn."""

from itertools import product

import numpy as np
import pytest
import torch
from hmmlearn import hmm as hmmlearn
from scipy import stats

import ppmodels as pp
from ppmodels.distributions.hmm import batches
from ppmodels.distributions.hmm import paths as hidden_paths
from ppmodels.distributions.hmm.chain import HiddenChain
from ppmodels.inference.compiler.native import NativeDensity
from ppmodels.inference.compiler.trace import active_tracer, trace_paths

STATES, STEPS = 3, 4
CLASSES = torch.arange(2)
SYMBOLS = pp.Sizes(1, 2, steps=STEPS, symbols=2)
NUMBERS = pp.Sizes(2, 2, steps=STEPS)
KINDS = ["symbols", "spherical", "diagonal", "full"]


def drawn(kind, seed, **options):
    """A process, a θ from its prior, and sequences of every length."""
    process = pp.HMM(STATES, covariance="diagonal" if kind == "symbols" else kind, **options)
    simulated = process.simulate(STEPS, SYMBOLS if kind == "symbols" else NUMBERS, seed=seed)
    sequences = [sequence[: row + 1] for row, sequence in enumerate(simulated.X)]
    return process, simulated.theta, sequences, packed(process, sequences)


def packed(process, sequences):
    return process.prepare(sequences, [0, 1] if np.ndim(sequences[0]) == 1 else None)


def log_emission(process, theta, c, t, state, value):
    at = (c, t, state) if process.position_dependent else (c, state)
    if "emission" in theta:
        return float(theta["emission"][at][value])
    scale = theta["scale"][at].numpy()
    factor = scale if scale.ndim == 2 else np.diag(scale)
    covariance = stats.Covariance.from_cholesky(factor)
    return stats.multivariate_normal(theta["mean"][at].numpy(), covariance).logpdf(value)


def every_path(process, theta, c, sequence):
    """All the paths and their log weights. A step that is None emits nothing."""
    emitted = [
        [0 if x is None else log_emission(process, theta, c, t, i, x) for i in range(STATES)]
        for t, x in enumerate(sequence)
    ]
    paths = np.array(list(product(range(STATES), repeat=len(sequence))))
    weights = theta["initial"][c].numpy()[paths[:, 0]]
    weights = weights + theta["transition"][c].numpy()[paths[:, :-1], paths[:, 1:]].sum(1)
    return paths, weights + np.array(emitted)[range(len(sequence)), paths].sum(1)


def log_z(process, theta, c, length):
    possible = product([0, 1] if "emission" in theta else [None], repeat=length)
    return np.logaddexp.reduce([every_path(process, theta, c, x)[1] for x in possible], axis=None)


@pytest.mark.parametrize("position_dependent", [False, True])
@pytest.mark.parametrize("topology", ["full", "left_to_right"])
@pytest.mark.parametrize("kind", KINDS)
def test_sums_over_every_path_agree(kind, topology, position_dependent, seed):
    process, theta, sequences, x = drawn(
        kind, seed, topology=topology, position_dependent=position_dependent, normalised=False
    )
    effect = process.effect(CLASSES, theta)
    chain = effect.given(x[:, None])
    likelihood = effect.log_prob(x[:, None])
    totals = hidden_paths.log_total(effect.unobserved(chain.mask), dense=effect.dense)
    posteriors, best = hidden_paths.state_posteriors(chain), hidden_paths.best_path(chain)
    expected = np.empty((STEPS, 2))
    for (row, sequence), c in product(enumerate(sequences), range(2)):
        paths, weights = every_path(process, theta, c, sequence)
        total, length = np.logaddexp.reduce(weights), len(sequence)
        normaliser = log_z(process, theta, c, length)
        expected[row, c] = total - normaliser
        assert totals[row, c] == pytest.approx(normaliser, abs=1e-9)
        shares = np.einsum("p,pti->ti", np.exp(weights - total), np.eye(STATES)[paths])
        np.testing.assert_allclose(posteriors[:length, row, c], shares, atol=1e-6)
        found = (paths == best[:length, row, c].numpy()).all(1)
        assert weights[found] == pytest.approx(weights.max(), 1e-12, 1e-9)  # paths may tie
        assert not posteriors[length:, row, c].any() and (best[length:, row, c] == -1).all()
    np.testing.assert_allclose(likelihood, expected, rtol=1e-9, atol=1e-9)
    head = (torch.tensor(expected) + theta["class_logit"]).softmax(-1)
    np.testing.assert_allclose(process.head(x, theta).probs, head, atol=1e-6)


@pytest.mark.parametrize("topology", ["full", "left_to_right"])
@pytest.mark.parametrize("kind", ["symbols", "diagonal", "full"])
def test_hmmlearn_agrees_given_the_extracted_matrices(kind, topology, seed):
    process, theta, *_ = drawn(kind, seed, topology=topology)
    p = {name: value.numpy() for name, value in process.probabilities(theta).items()}
    if kind == "symbols":
        peer = hmmlearn.CategoricalHMM(STATES)
        peer.emissionprob_ = p["emission"][1]
    else:
        peer = hmmlearn.GaussianHMM(STATES, kind[:4], min_covar=0)
        scale = p["scale"][1]
        peer.n_features, peer.means_ = 2, p["mean"][1]
        peer.covars_ = scale @ scale.transpose(0, 2, 1) if kind == "full" else scale**2
    peer.startprob_, peer.transmat_ = p["initial"][1], p["transition"][1]
    sequence = peer.sample(200, random_state=seed)[0]
    x = packed(process, [sequence[:, 0] if kind == "symbols" else sequence])[0]
    effect = process.effect(torch.tensor(1), theta)
    assert float(effect.log_prob(x)) == pytest.approx(peer.score(sequence), rel=1e-10)
    posteriors = hidden_paths.state_posteriors(effect.given(x))
    np.testing.assert_allclose(posteriors, peer.predict_proba(sequence), atol=1e-8)
    if kind != "symbols":  # whose best paths can tie
        assert hidden_paths.best_path(effect.given(x)).tolist() == peer.predict(sequence).tolist()


@pytest.mark.parametrize("position_dependent", [False, True])
@pytest.mark.parametrize("kind", ["symbols", "diagonal", "full"])
def test_probabilities_convert_back_to_the_same_model(kind, position_dependent, seed):
    process, theta, _, x = drawn(
        kind, seed, topology="left_to_right", position_dependent=position_dependent
    )
    again = process.theta_from_probabilities(**process.probabilities(theta), lengths=STEPS)
    assert again.keys() == theta.keys()
    assert all(value.isfinite().all() for value in again.values())
    torch.testing.assert_close(process.head(x, again).logits, process.head(x, theta).logits)
    torch.testing.assert_close(again["transition"], theta["transition"])


@pytest.mark.parametrize("position_dependent", [False, True])
def test_unnormalised_potentials_give_matrices_that_vary_with_time(position_dependent, seed):
    process, theta, sequences, _ = drawn(
        "symbols", seed, normalised=False, position_dependent=position_dependent
    )
    with pytest.raises(ValueError, match="Pass steps="):
        process.probabilities(theta)
    p, sequence = process.probabilities(theta, steps=3), sequences[2]
    assert not torch.allclose(p["transition"][:, 0], p["transition"][:, 1])
    emission = p["emission"][1].expand(STEPS, STATES, 2)
    paths, weights = every_path(process, theta, 1, sequence)
    ordinary = p["initial"][1, paths[:, 0]] * emission[range(3), paths, sequence].prod(1)
    ordinary *= p["transition"][1][range(2), paths[:, :-1], paths[:, 1:]].prod(1)
    np.testing.assert_allclose(ordinary, np.exp(weights - log_z(process, theta, 1, 3)))


@pytest.mark.parametrize("position_dependent", [False, True])
def test_simulated_symbols_have_the_frequencies_of_the_density(position_dependent, seed):
    process, theta, *_ = drawn(
        "symbols", seed, normalised=False, position_dependent=position_dependent
    )
    theta |= {"lengths": torch.tensor([0.25, 0, 0.75, 0]), "class_logit": torch.zeros(2)}
    simulated = process.simulate(20_000, SYMBOLS, theta, seed=seed)
    pairs = torch.cat([simulated.c[:, None], simulated.x.flatten(1)], dim=1)
    kinds, counts = pairs.unique(dim=0, return_counts=True)
    x = kinds[:, 1:].view(-1, STEPS, 2)
    chance = process.effect(kinds[:, 0], theta).log_prob(x).exp()
    chance = 0.5 * chance * theta["lengths"][x[..., 1].sum(1) - 1]
    assert chance.sum() > 0.999
    assert (
        min(
            map(lambda k, p: stats.binomtest(k, 20_000, p).pvalue, counts.tolist(), chance.tolist())
        )
        > 1e-5
    )


@pytest.mark.parametrize("position_dependent", [False, True])
@pytest.mark.parametrize("kind", ["diagonal", "full"])
def test_simulated_numbers_have_the_moments_of_the_chain(kind, position_dependent, seed):
    process, theta, *_ = drawn(kind, seed, position_dependent=position_dependent)
    theta["class_logit"] = torch.tensor([-1e30, 0])
    last = process.simulate(20_000, NUMBERS, theta, seed=seed).x[:, -1, :2]
    p = {name: value[1] for name, value in process.probabilities(theta).items()}
    shares = p["initial"] @ p["transition"].matrix_power(STEPS - 1)
    mean, scale = (p[name][-1] if position_dependent else p[name] for name in ("mean", "scale"))
    scale = scale if kind == "full" else scale.diag_embed()
    second = torch.einsum("i,ijk->jk", shares, scale @ scale.mT + mean[..., None] * mean[:, None])
    for values, expected in ((last, shares @ mean), (last[..., None] * last[:, None], second)):
        assert ((values.mean(0) - expected).abs() < 4.5 * values.std(0) / 20_000**0.5).all()


@pytest.mark.parametrize("topology", ["full", "left_to_right"])
@pytest.mark.parametrize("symbols", [None, 3])
@pytest.mark.long
def test_pairwise_products_of_long_sequences_agree_with_the_loop(symbols, topology, monkeypatch):
    process = pp.HMM(topology=topology, position_dependent=True, normalised=False)
    simulated = process.simulate(4, pp.Sizes(1, 2, steps=30, symbols=symbols))
    x = simulated.x * (torch.arange(30) < torch.tensor([[1], [9], [14], [30]]))[..., None]
    effect = process.effect(CLASSES, simulated.theta)
    looped = effect.log_prob(x[:, None])
    monkeypatch.setattr(hidden_paths, "_LONG", 7)
    monkeypatch.setattr(hidden_paths, "_TERMS_IN_CACHE", 500)
    monkeypatch.delattr(hidden_paths, "scan")
    torch.testing.assert_close(effect.log_prob(x[:, None]), looped)


def two_narrow_states(topology):
    process = pp.HMM(2, topology=topology)
    moves = [[0.5, 0.5], [0.0, 1.0]] if topology == "left_to_right" else [[0.5, 0.5]] * 2
    theta = process.theta_from_probabilities(
        [[1.0, 0.0]] * 2,
        [moves] * 2,
        mean=[[[10_000.0], [10_001.0]]] * 2,
        scale=np.full((2, 2, 1), 2.0**-5),
        lengths=5,
    )
    return process, {name: value.float() for name, value in theta.items()}


def test_a_state_that_falls_500_nats_behind_is_not_lost_from_left_to_right():
    process, theta = two_narrow_states("left_to_right")
    x = process.prepare([np.float32([10_000, 10_001, 10_000, 10_000, 10_000])])
    expected = 5 * stats.norm(0, 2.0**-5).logpdf(0) - 512 + 4 * np.log(0.5)
    assert float(process.effect(CLASSES[:1], theta).log_prob(x)) == pytest.approx(expected, 1e-6)


def test_narrow_states_far_from_zero_keep_their_digits_in_float32():
    process, theta = two_narrow_states("full")
    x = process.prepare([np.float32([10_000, 10_001 + 2.0**-5])])
    expected = stats.norm(0, 2.0**-5).logpdf([0, 2.0**-5]).sum() + np.log(0.5)
    assert float(process.effect(CLASSES[:1], theta).log_prob(x)) == pytest.approx(expected, 1e-5)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("symbols", {"position_dependent": True, "normalised": False}),
        pytest.param("diagonal", {}, marks=pytest.mark.slow),
        ("full", {"topology": "left_to_right", "position_dependent": True}),
    ],
)
@pytest.mark.long
def test_the_native_gradient_is_that_of_the_torch_back_end(kind, options, seed):
    process, _, _, x = drawn(kind, seed, **options)
    sizes, c = SYMBOLS if kind == "symbols" else NUMBERS, torch.tensor([0, 1, 1, 0])
    native, reference = (
        pp.log_density(process.conditional, x, c, model_kwargs={"sizes": sizes}, backend=backend)
        for backend in ("native", "torch")
    )
    generator = torch.Generator().manual_seed(seed)
    z = 0.5 * torch.randn(3, native.size, dtype=torch.float64, generator=generator)
    torch.testing.assert_close(native(z), reference(z))


@pytest.mark.long
def test_the_step_is_traced_as_often_for_10_steps_as_for_1000(monkeypatch):
    traced, scan = [], hidden_paths.scan

    def counting(step, *arguments):
        def counted(*now):
            traced[-1] += active_tracer.get() is not None
            return step(*now)

        return scan(counted, *arguments)

    monkeypatch.setattr(hidden_paths, "scan", counting)
    for steps in (10, 1000):
        traced.append(0)
        x = pp.HMM().prepare(np.random.default_rng(0).normal(size=(2, steps, 1)))
        pp.log_density(pp.HMM().conditional, x, CLASSES, backend="native")
    assert 0 < traced[0] == traced[1] < 10


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"initial": [1.0, 0.0]}, r"initial must have shape \(classes, states\)"),
        ({"transition": np.eye(2)}, r"transition must have shape \(2, 2, 2\)"),
        ({"transition": np.ones((2, 2, 2))}, "transition must hold probabilities"),
        ({"emission": np.full((2, 2, 2), np.nan)}, "emission holds a NaN"),
        ({"mean": np.ones((2, 2, 1))}, "either emission"),
        ({"emission": None, "mean": np.ones((2, 2, 1)), "scale": np.zeros((2, 2, 1))}, "positive"),
        ({"lengths": [3, 0]}, "lengths must be"),
    ],
)
def test_bad_probabilities_are_refused(change, message):
    halves = np.full((2, 2, 2), 0.5)
    good = {"initial": halves[0], "transition": halves, "emission": halves, "lengths": 3}
    with pytest.raises(ValueError, match=message):
        pp.HMM(2).theta_from_probabilities(**good | change)


@pytest.mark.parametrize("kind", ["symbols", "diagonal"])
def test_grouping_by_length_changes_no_row(kind, seed, monkeypatch):
    process, theta, sequences, _ = drawn(kind, seed, position_dependent=True, normalised=False)
    sequences = [sequences[k] for k in (0, 3, 1, 0, 2, 0, 1)]
    alone = torch.cat([process.head(packed(process, [each]), theta).logits for each in sequences])
    shapes, given = [], HiddenChain.given
    monkeypatch.setattr(batches, "_LEAST_STEPS_SAVED", 2)
    monkeypatch.setattr(
        HiddenChain, "given", lambda self, x: shapes.append(x.shape[::2]) or given(self, x)
    )
    torch.testing.assert_close(process.head(packed(process, sequences), theta).logits, alone)
    assert shapes == [(3, 1), (2, 2), (2, 4)]


@pytest.mark.long
@pytest.mark.parametrize("kind", ["symbols", "diagonal"])
def test_many_sequences_are_compiled_as_a_loop_over_batches(kind, seed, monkeypatch):
    process, sizes = pp.HMM(), pp.Sizes(1, 2, steps=40, symbols=3 if kind == "symbols" else None)
    data = process.simulate(50, sizes, seed=seed)
    monkeypatch.setattr(batches, "_KEPT_AT_ONCE", 2000)
    density = pp.log_density(  # which is verified against eager Pyro on all the rows at once
        process.conditional, data.x, data.c, model_kwargs={"sizes": sizes}, backend="native"
    )
    program = density._latest.program
    assert program.workspace < 8 * program.lanes * (50 * 40 * 2 * STATES)


@pytest.mark.parametrize("topology", ["full", "left_to_right"])
def test_100_000_steps_add_up_in_float32(topology):
    process = pp.HMM(2, topology=topology)
    x = process.prepare(np.random.default_rng(0).normal(size=(1, 100_000, 1)).astype(np.float32))
    theta = {
        "initial": torch.zeros(1, 2),
        "transition": torch.zeros(1, 2, 2),
        "lengths": x[0, :, 1],
    }

    def log_likelihood(z):
        gaussians = {"mean": z.expand(1, 2, 1), "scale": torch.ones(1, 2, 1)}
        return process.effect(CLASSES[0], theta | gaussians).log_prob(x[0])

    z = torch.tensor([[0.3]])
    value, gradient = NativeDensity(*trace_paths(log_likelihood, z[0]), z[0])(z)
    steps = x[0, :, 0].double().numpy()
    assert float(value) == pytest.approx(stats.norm(0.3).logpdf(steps).sum(), abs=0.3)
    assert float(gradient) == pytest.approx((steps - 0.3).sum(), rel=1e-3)


@pytest.mark.long
def test_torch_func_can_differentiate_the_head_of_long_sequences(seed):
    process = pp.HMM(2)
    data = process.simulate(3, pp.Sizes(1, 2, steps=500), seed=seed)

    def logit(mean, x):
        return process.head(x, data.theta | {"mean": mean}).logits[:, 0].sum()

    mean = data.theta["mean"].clone().requires_grad_()
    (expected,) = torch.autograd.grad(logit(mean, data.x), mean)
    by_row = torch.vmap(torch.func.grad(logit), (None, 0))(mean, data.x[:, None])
    torch.testing.assert_close(by_row.sum(0), expected)
    torch.testing.assert_close(torch.func.grad(logit)(mean, data.x), expected)
