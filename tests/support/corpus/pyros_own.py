"""The situations that Pyro's tests of NUTS and of valid models cover, on small data."""

from functools import partial

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.contrib.conjugate.infer import BetaBinomialPair, GammaPoissonPair, collapse_conjugate
from pyro.infer.reparam import LatentStableReparam

from .case import N, T, X, case, counts, flips, group, labels, noise, normal, positive, x, y


def own(function, *settings, **facts):
    name = "-".join(["pyro", function.__name__, *map(str, settings)])
    case(partial(function, *settings), name, **facts)


def gaussian_chain(width, length):
    level = torch.zeros(width)
    for step in range(length):
        level = pyro.sample(f"level_{step}", dist.Normal(level, 1.0))
    pyro.sample("y", dist.Normal(level, 1.0), obs=torch.ones(2, width))


def logistic_regression():
    w = pyro.sample("w", dist.Normal(torch.zeros(3), 1.0))
    pyro.sample("y", dist.Bernoulli(logits=(w * X).sum(-1)), obs=flips)


def two_coins(is_plated):
    fn = dist.Bernoulli(pyro.sample("bias", dist.Beta(T([1.1, 1.1]), 1.1)))
    with pyro.plate("tosses", 3, dim=-2) if is_plated else poutine.messenger.Messenger():
        pyro.sample("y", fn, obs=flips.view(3, 2))


def unknown_scales():
    pyro.sample("y", dist.Normal(3, pyro.sample("scales", dist.Gamma(torch.ones(3), 1.0))), obs=X)


def loaded_die():
    pyro.sample("y", dist.Categorical(pyro.sample("p", dist.Dirichlet(torch.ones(3)))), obs=group)


def unknown_shapes():
    a, b = (pyro.sample(name, dist.Gamma(1.0, 1.0)) for name in "ab")
    pyro.sample("y", dist.Beta(a, b), obs=y.sigmoid())


def gaussian_mixture():
    weights = pyro.sample("weights", dist.Dirichlet(torch.ones(3)))
    with pyro.plate("clusters", 3):
        centres = pyro.sample("centres", dist.Normal(T([0, 1, 2]), 1.0))
    with pyro.plate("rows", N):
        cluster = pyro.sample("cluster", dist.Categorical(weights))
        pyro.sample("y", dist.Normal(centres[cluster], 1.0), obs=y)


def two_hidden_coins():
    bias = pyro.sample("bias", dist.Beta(1.0, 1.0))
    with poutine.broadcast(), pyro.plate("rows", N):
        second = pyro.sample("second", dist.Bernoulli(0.2 + 0.6 * coin("first", bias)))
        pyro.sample("y", dist.Normal(2 * second, 1.0), obs=y)


def gaussian_hmm(steps):
    odds = pyro.sample("start", dist.Dirichlet(torch.ones(4)))
    with pyro.plate("states", 4):
        move = pyro.sample("move", dist.Dirichlet(torch.ones(4, 4)))
        means, scales = normal("means"), positive("scales")
    for t, value in pyro.markov(enumerate(noise(steps))):
        state = pyro.sample(f"state_{t}", dist.Categorical(odds), infer={"enumerate": "parallel"})
        pyro.sample(f"y_{t}", dist.Normal(means[state], scales[state]), obs=value)
        odds = move[state]


def _shapes(are_learnt):
    return [pyro.sample(k, dist.HalfCauchy(1.0)) if are_learnt else torch.ones(2) for k in "ab"]


def collapsed_binomial(are_learnt):
    pair, trials = BetaBinomialPair(), torch.tensor([[9, 6], [5, 8]])
    with collapse_conjugate(), pyro.plate("columns", 2):
        a, b = _shapes(are_learnt)
        with pyro.plate("rows", 2):
            bias = pyro.sample("bias", pair.latent(a, b))
            with pyro.plate("repeats", 3):
                fn = pair.conditional(probs=bias, total_count=trials)
                pyro.sample("y", fn, obs=labels(5, 3, 2, 2).double())


def collapsed_poisson(are_learnt):
    pair = GammaPoissonPair()
    with collapse_conjugate(), pyro.plate("columns", 2):
        rate = pyro.sample("rate", pair.latent(*_shapes(are_learnt)))
        with pyro.plate("rows", 3):
            pyro.sample("y", pair.conditional(rate), obs=counts.view(3, 2))


def latents_observed_together(form):
    joined = torch.cat([normal("first", 2, scale=1000.0), normal("second", 1, scale=1000.0)])
    pyro.sample("y", dist.MultivariateNormal(torch.zeros(3), **{form: X.T @ X}), obs=joined)


def reparameterised_stable():
    tails = pyro.sample("tails", dist.Uniform(0.0, 2.0))
    skew = pyro.sample("skew", dist.Uniform(-1.0, 1.0))
    with poutine.reparam(config={"shock": LatentStableReparam()}):
        shock = pyro.sample("shock", dist.Stable(tails, skew))
    pyro.sample("y", dist.Poisson(shock.abs()), obs=T(1))


def coin(name, bias):
    return pyro.sample(name, dist.Bernoulli(bias))


def top_coin():
    return coin("top", pyro.sample("bias", dist.Uniform(0.0, 1.0)))


def only_coins():
    outer = pyro.plate("outer", 2, dim=-1)
    coin("top", 0.3)
    with outer:
        coin("each", 0.3)
    for dim in (-2, -3):
        with outer, pyro.plate(f"inner{dim}", 1, dim=dim):
            coin(f"leaf{dim}", 0.3)


def a_tree_of_plates():
    sizes = {"outer": 3, "left": 2, "right": 2, "deep": 2}
    outer, left, right, deep = (
        pyro.plate(name, size, dim=-1 - k) for k, (name, size) in enumerate(sizes.items())
    )
    odds = 0.5 + 0.25 * top_coin()
    with outer, left:
        pyro.sample("y0", dist.Normal(coin("k0", odds), 1.0), obs=X[:2])
    with outer:
        odds = 0.4 + 0.1 * coin("middle", odds)
        with right, deep:
            pyro.sample("y1", dist.Normal(coin("k1", odds), 1.0), obs=noise(2, 2, 1, 3))
        with left:
            pyro.sample("y2", dist.Normal(coin("k2", odds), 1.0), obs=X[2:4])


def coins_below_a_coin(rows):
    odds = 0.5 + 0.25 * top_coin()
    with pyro.plate("rows", rows):
        pyro.sample("y", dist.Normal(2 * coin("each", odds) - 1, 1.0), obs=y[:rows])


def a_normal_below_a_coin():
    logit = pyro.sample("logit", dist.Normal(2 * top_coin() - 1, 1.0))
    with pyro.plate("rows", N):
        pyro.sample("y", dist.Bernoulli(logits=logit), obs=flips)


def tosses_below_a_coin(plates):
    top = top_coin()
    for k in range(plates):
        with pyro.plate(f"rows_{k}", N):
            pyro.sample(f"y_{k}", dist.Bernoulli(0.5 + 0.25 * top - 0.1 * k), obs=flips)


def a_plate_of_one_between():
    odds = 0.5 + 0.25 * top_coin()
    with pyro.plate("between", 1, dim=-2):
        odds = 0.4 + 0.1 * coin("middle", odds)
        with pyro.plate("rows", N, dim=-1):
            pyro.sample("y", dist.Normal(coin("each", odds), 1.0), obs=x)


for _function in (
    logistic_regression,
    unknown_scales,
    loaded_die,
    unknown_shapes,
    gaussian_mixture,
    two_hidden_coins,
    reparameterised_stable,
    a_tree_of_plates,
    a_plate_of_one_between,
):
    own(_function)
own(only_coins, has_few_states=True)
own(a_normal_below_a_coin, has_potential=False, has_few_states=True)
own(gaussian_chain, 10, 3)
own(gaussian_chain, 5, 9)
for _function, _settings in {
    two_coins: (False, True),
    gaussian_hmm: (2, 3, 30),
    collapsed_binomial: (False, True),
    collapsed_poisson: (False, True),
    latents_observed_together: ("covariance_matrix", "precision_matrix"),
    coins_below_a_coin: (1, 3),
    tosses_below_a_coin: (1, 2),
}.items():
    for _setting in _settings:
        own(_function, _setting)
