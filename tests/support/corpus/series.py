"""Time series and differential equations."""

import pyro
import pyro.distributions as dist
import torch
from pyro.ops.tensor_utils import convolve, periodic_repeat

from .case import N, T, X, case, counts, group, normal, positive, y


@case
def arma():
    ar, ma, scale = normal("ar", 2, scale=0.5), normal("ma", scale=0.5), positive("scale")
    errors = torch.zeros(N)
    for t in range(2, N):
        errors[t] = y[t] - ar @ y[t - 2 : t] - ma * errors[t - 1].clone()
    pyro.sample("errors", dist.Normal(0.0, scale).expand([N - 2]).to_event(), obs=errors[2:])


@case
def stochastic_volatility():
    step = pyro.sample("step", dist.Exponential(5.0))
    volatility = (step * normal("shocks", N)).cumsum(-1).exp()
    tails = pyro.sample("tails", dist.Gamma(2.0, 0.1))
    pyro.sample("returns", dist.StudentT(tails, 0.0, volatility).to_event(1), obs=y)


@case
def trend_and_season():
    season = periodic_repeat(normal("season", 4), N, dim=-1)
    bends = pyro.sample("bends", dist.Laplace(0.0, 0.1).expand([2]).to_event(1))
    trend = (torch.arange(N)[:, None] - T([1, 3])).clamp(min=0) @ bends
    pyro.sample("y", dist.Normal(trend + season, 0.5).to_event(1), obs=y)


@case
def kalman_filter_as_a_distribution():
    def around_zero(scale):
        return dist.Normal(torch.zeros(1), scale).to_event(1)

    move, drift, error = normal("move", 1, 1), positive("drift"), positive("error")
    parts = around_zero(1.0), move, around_zero(drift), torch.eye(1), around_zero(error)
    pyro.sample("y", dist.GaussianHMM(*parts, duration=3), obs=y[:3, None])


@case
def forward_algorithm_as_a_distribution():
    move = pyro.sample("move", dist.Dirichlet(torch.ones(2, 2)).to_event(1))
    fn = dist.DiscreteHMM(torch.zeros(2), move.log(), dist.Poisson(positive("rates", 2)))
    pyro.sample("y", fn, obs=counts)


@case
def forward_algorithm_by_hand():
    with pyro.plate("states", 2):
        move = pyro.sample("move", dist.Dirichlet(torch.ones(2)))
        emit = pyro.sample("emit", dist.Dirichlet(torch.ones(3)))
    forward = emit[:, group[0]].log()
    for symbol in group[1:]:
        forward = (forward[:, None] + move.log()).logsumexp(0) + emit[:, symbol].log()
    pyro.factor("symbols", forward.logsumexp(0))


@case
def predators_and_prey():
    (a, b, c, d), state, path = positive("rates", 4), positive("start", 2), []

    def slope(state):
        prey, predators = state.unbind(-1)
        return torch.stack([(a - b * predators) * prey, (c * prey - d) * predators])

    for _ in range(3):
        state = state + 0.02 * slope(state + 0.01 * slope(state))
        path.append(state)
    pyro.sample("y", dist.LogNormal(torch.stack(path).log(), 0.3).to_event(2), obs=X[:3, :2].exp())


@case
def compartments_by_matrix_exponential():
    into, out = positive("rates", 2)
    flows = into * T([[-1, 0], [1, 0]]) + out * T([[0, 0], [0, -1]])
    blood = torch.linalg.matrix_exp(flows * T([0.5, 1, 2])[:, None, None])[:, 1, 0]
    pyro.sample("y", dist.LogNormal(blood.log(), 0.3).to_event(1), obs=T([0.3, 0.4, 0.2]))


@case
def reporting_delays():
    delay = pyro.sample("delay", dist.Dirichlet(torch.ones(3)))
    reported = convolve(positive("infections", N), delay)[:N]
    pyro.sample("cases", dist.Poisson(reported).to_event(1), obs=counts)
