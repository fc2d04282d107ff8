"""Discrete latents. Few are marked for enumeration, since Pyro's NUTS needs no mark."""

from functools import partial

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.infer import config_enumerate
from pyro.infer.reparam import LocScaleReparam
from pyro.ops.indexing import Vindex

from .case import N, T, X, counts, flips, group, labels, noise, normal, positive, x, y
from .case import case as any_case

case = partial(any_case, has_few_states=True)


def chance(name, *shape):
    return pyro.sample(name, dist.Beta(2.0, 2.0).expand(shape).to_event())


def shares(name, *shape):
    return pyro.sample(name, dist.Dirichlet(torch.ones(shape)).to_event())


@case
def multivariate_mixture():
    weights = shares("weights", 2)
    with pyro.plate("components", 2):
        means, factors = normal("means", 3), pyro.sample("factors", dist.LKJCholesky(3, 1.0))
    with pyro.plate("rows", 4):
        k = pyro.sample("k", dist.Categorical(weights))
        pyro.deterministic("centre", means[k])
        pyro.sample("y", dist.MultivariateNormal(means[k], scale_tril=factors[k]), obs=X[:4])


@case
def mixture_of_experts_by_one_hot():
    gate, slopes = normal("gate", 3), normal("slopes", 3)
    with pyro.plate("rows", 3):
        expert = pyro.sample("expert", dist.OneHotCategorical(logits=x[:3, None] * gate))
        pyro.sample("y", dist.Normal((expert * slopes).sum(-1) * x[:3], 0.7), obs=y[:3])


@case
def change_point():
    early, late = positive("early"), positive("late")
    switch = pyro.sample("switch", dist.Categorical(torch.ones(N)))
    with pyro.plate("years", N) as year:
        rate = pyro.deterministic("rate", torch.where(year < switch, early, late), event_dim=0)
        pyro.sample("disasters", dist.Poisson(rate), obs=counts)


@case
def occupancy():
    occupied, seen = chance("occupied"), chance("seen")
    with pyro.plate("sites", 4, dim=-2):
        present = pyro.sample("present", dist.Bernoulli(occupied))
        with pyro.plate("visits", 2, dim=-1):
            sightings = T([[0, 0], [1, 0], [0, 0], [1, 1]])
            pyro.sample("sightings", dist.Bernoulli(present * seen), obs=sightings)


@case
def abundance_from_imperfect_counts():
    density, seen = chance("density"), chance("seen")
    with pyro.plate("sites", 2):
        animals = pyro.sample("animals", dist.Binomial(5, density))
        pyro.sample("counted", dist.ExtendedBinomial(animals, seen), obs=T([3, 1]))


@case
def noisy_annotators():
    prevalence, confusion = shares("prevalence", 3), shares("confusion", 2, 3, 3)
    with pyro.plate("items", 3, dim=-2):
        truth = pyro.sample("truth", dist.Categorical(prevalence))
        with pyro.plate("annotators", 2) as who:
            said = dist.Categorical(Vindex(confusion)[who, truth, :])
            pyro.sample("said", said, obs=labels(3, 3, 2))


@case
def topic_model():
    topics = shares("topics", 2, 4)
    with pyro.plate("documents", 2):
        mix = pyro.sample("mix", dist.Dirichlet(torch.ones(2) / 2))
        with pyro.plate("words", 3):
            topic = pyro.sample("topic", dist.Categorical(mix))
            pyro.sample("word", dist.Categorical(topics[topic]), obs=labels(4, 3, 2))


@case
def variable_selection():
    w, mean = normal("w", 3), 0
    for j in pyro.plate("columns", 3):
        mean = mean + pyro.sample(f"uses_{j}", dist.Bernoulli(0.4)) * w[j] * X[:, j]
    with pyro.plate("rows", N):
        pyro.sample("y", dist.Normal(mean, 1.0), obs=y)


@case(has_few_states=False)
def a_shared_switch_drawn_last():
    """Summed out in the reverse of their order, these would need a table of 3²⁰ entries."""
    means = normal("means", 3)
    kinds = [pyro.sample(f"kind_{i}", dist.Categorical(T([3, 2, 1]))) for i in range(20)]
    is_shifted = pyro.sample("is_shifted", dist.Bernoulli(0.5))
    for i, (kind, value) in enumerate(zip(kinds, noise(20), strict=True)):
        pyro.sample(f"y_{i}", dist.Normal(means[kind] + is_shifted, 1.0), obs=value)


@case(has_few_states=False)
def a_loop_with_more_states_than_numpy_has_axes():
    gap = normal("gap")
    for i in pyro.plate("rows", 34):
        pyro.factor(f"y_{i}", gap * pyro.sample(f"k_{i}", dist.Bernoulli(0.3)) * (i - 17) / 9)


@case
def hidden_markov_path():
    move, means, state = shares("move", 2, 2), normal("means", 2), 0
    for t in pyro.markov(range(4)):
        state = pyro.sample(f"state_{t}", dist.Categorical(move[state]))
        level = pyro.deterministic(f"level_{t}", means[state])
        pyro.sample(f"y_{t}", dist.Normal(level, 0.8), obs=y[t])


@case(masked_states=2)
def sequences_of_unequal_length():
    move, tones, lengths, state = shares("move", 2, 2), chance("tones", 2, 3), T([3, 2]), 0
    notes = pyro.plate("notes", 3, dim=-1)
    with pyro.plate("songs", 2, subsample_size=2, dim=-2) as batch:
        for t in pyro.markov(range(3)):
            with poutine.mask(mask=(t < lengths[batch])[:, None]):
                state = pyro.sample(f"state_{t}", dist.Categorical(move[state]))
                with notes:
                    played = labels(2, 2, 3, seed=t).double()[batch]
                    pyro.sample(f"y_{t}", dist.Bernoulli(tones[state.squeeze(-1)]), obs=played)


@case
def second_order_chain():
    move, gap, before, last = shares("move", 2, 2, 2), normal("gap"), 0, 0
    for t in pyro.markov(range(4), history=2):
        step = dist.Categorical(Vindex(move)[before, last])
        before, last = last, pyro.sample(f"state_{t}", step)
        pyro.sample(f"y_{t}", dist.Normal(gap * last, 1.0), obs=y[t])


@case
def factorial_chains():
    stay, effects, a, b = chance("stay", 2), normal("effects", 2), 0, 0
    for t in pyro.markov(range(3)):
        a = pyro.sample(f"a_{t}", dist.Bernoulli(a * stay[0] + (1 - a) * 0.3))
        b = pyro.sample(f"b_{t}", dist.Bernoulli(b * stay[1] + (1 - b) * 0.6))
        pyro.sample(f"y_{t}", dist.Normal(a * effects[0] + b * effects[1], 1.0), obs=y[t])


@case(masked_states=2)
def capture_recapture():
    survival, capture = chance("survival"), chance("capture")
    history, alive, is_marked = T([[1, 0, 1, 0], [0, 1, 0, 0]]), torch.ones(2), T([1, 0]) == 1
    with pyro.plate("birds", 2):
        for t in pyro.markov(range(1, 4)):
            with poutine.mask(mask=is_marked):
                chance_alive = torch.where(is_marked, survival * alive, 1 - 1e-9)
                alive = pyro.sample(f"alive_{t}", dist.Bernoulli(chance_alive))
                pyro.sample(f"seen_{t}", dist.Bernoulli(capture * alive), obs=history[:, t])
            is_marked = is_marked | (history[:, t] == 1)


@case
def recursion_over_a_tree():
    mutation = chance("mutation")

    @pyro.markov
    def descend(name, parent):
        fn = dist.Bernoulli(parent + mutation * (1 - 2 * parent))
        if len(name) == 3:
            pyro.sample(name, fn, obs=T(name.count("l") % 2))
        else:
            state = pyro.sample(name, fn)
            descend(name + "l", state)
            descend(name + "r", state)

    descend("n", T(0))


@case(masked_states=2**3)
def labels_known_for_some_rows():
    share, gap = chance("share"), normal("gap")
    with pyro.plate("rows", N):
        label = pyro.sample(
            "label", dist.Bernoulli(share), obs=(x > 0).double(), obs_mask=flips == 1
        )
        pyro.sample("y", dist.Normal(gap * label, 1.0), obs=y)


@case(name="states_expanded_over_the_plate")
@config_enumerate(expand=True)
def states_expanded_over_the_plate():
    means = normal("means", 3)
    with pyro.plate("rows", 3):
        k = pyro.sample("k", dist.Categorical(logits=torch.zeros(3)))
        pyro.sample("y", dist.Laplace(means[k], 1.0), obs=y[:3])


@case
def replicated_data_inside_the_model():
    slope = normal("slope")
    with pyro.plate("rows", N):
        pyro.sample("y", dist.Bernoulli(logits=slope * x), obs=flips)
        pyro.sample("again", dist.Bernoulli(logits=slope * x))


@case(has_potential=False)
def spike_and_slab():
    share = chance("share")
    with pyro.plate("columns", 3):
        is_used = pyro.sample("is_used", dist.Bernoulli(share))
        w = pyro.sample("w", dist.Normal(0.0, 0.3 + 2 * is_used))
    with pyro.plate("rows", N):
        pyro.sample("y", dist.Normal(X @ w, 1.0), obs=y)


@case(has_potential=False)
def clustered_random_effects():
    shapes, weights = positive("shapes", 2), shares("weights", 2)
    with pyro.plate("groups", 3):
        kind = pyro.sample("kind", dist.Categorical(weights))
        rate = pyro.sample("rate", dist.Gamma(shapes[kind], 1.0))
        pyro.sample("mix", dist.Dirichlet(T([[1, 2], [4, 1]])[kind]))
    with pyro.plate("rows", N):
        pyro.sample("y", dist.Poisson(rate[group]), obs=counts)


@case(has_potential=False)
def switching_dynamics():
    move, pull, state, level = shares("move", 2, 2), normal("pull", 2), 0, T(0.5)
    for t in pyro.markov(range(4)):
        state = pyro.sample(f"state_{t}", dist.Categorical(move[state]))
        level = pyro.sample(f"level_{t}", dist.Normal(pull[state] * level, 1.0))
        pyro.sample(f"y_{t}", dist.Normal(level, 0.5), obs=y[t])


@case(has_potential=False)
def noncentred_below_a_cluster():
    centres = normal("centres", 2)
    with pyro.plate("rows", 4), poutine.reparam(config={"effect": LocScaleReparam(0.0)}):
        k = pyro.sample("k", dist.Categorical(T([0.4, 0.6])))
        effect = pyro.sample("effect", dist.Normal(centres[k], 0.5))
        pyro.sample("y", dist.Normal(effect, 1.0), obs=y[:4])
