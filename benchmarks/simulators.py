"""Six simulators, from the equations in the benchmark of Lueckmann et al. (2021).

Each takes (rows, causes) and returns (rows, effects). They need only NumPy and torch, so that
sbi's environment draws the very same pairs.
"""

import math

import numpy as np
import torch
from torch.distributions import LogNormal, Normal, Uniform

TEST_ROWS, TEST_SEED = 1000, 10**6


def two_moons(c, rng):
    angle = rng.uniform(-math.pi / 2, math.pi / 2, len(c))
    radius = rng.normal(0.1, 0.01, len(c))
    first = radius * np.cos(angle) + 0.25 - abs(c[:, 0] + c[:, 1]) / math.sqrt(2)
    return np.stack([first, radius * np.sin(angle) + (c[:, 1] - c[:, 0]) / math.sqrt(2)], 1)


def gaussian_linear(c, rng):
    return rng.normal(c, math.sqrt(0.1))


def gaussian_mixture(c, rng):
    return rng.normal(c, rng.choice([1.0, 0.1], (len(c), 1)))


def slcp(c, rng):
    """Four points from a normal with means c₁, c₂, spreads c₃², c₄² and correlation tanh c₅."""
    u, v = rng.normal(size=(2, 4, len(c)))
    correlation = np.tanh(c[:, 4])
    v = correlation * u + np.sqrt(1 - correlation**2) * v
    points = np.stack([c[:, 0] + c[:, 2] ** 2 * u, c[:, 1] + c[:, 3] ** 2 * v], -1)
    return points.swapaxes(0, 1).reshape(len(c), 8)


def sir(c, rng):
    """How many of 1,000 people are infected, every 17 days, in a population of a million."""

    def slope(susceptible, infected):
        infections = c[:, 0] * susceptible * infected
        return np.stack([-infections, infections - c[:, 1] * infected])

    path = integrate(slope, np.tile([[1 - 1e-6], [1e-6]], len(c)), interval=17, steps=170)
    return rng.binomial(1000, path[:, 1].clip(0, 1)).astype(float)


def lotka_volterra(c, rng):
    """Prey and predators at ten times, with 10% of noise. The equations are in their logarithms."""

    def slope(prey, predators):
        return np.stack([c[:, 0] - c[:, 1] * np.exp(predators), c[:, 3] * np.exp(prey) - c[:, 2]])

    path = integrate(slope, np.tile(np.log([[30], [1]]), len(c)), interval=2.1, steps=210)
    return rng.lognormal(path.clip(math.log(1e-10), math.log(1e4)), 0.1).reshape(len(c), 20)


def integrate(slope, state, interval, steps):
    """(rows, variables, 10): the state at ten times from 0, by Runge and Kutta's fourth order."""
    path, h = [state], interval / steps
    for _ in range(9):
        for _ in range(steps):
            k1 = slope(*state)
            k2 = slope(*(state + h / 2 * k1))
            k3 = slope(*(state + h / 2 * k2))
            state = state + h / 6 * (k1 + 2 * k2 + 2 * k3 + slope(*(state + h * k3)))
        path.append(state)
    return np.stack(path).transpose(2, 1, 0)


def box(reach, size):
    return Uniform(torch.full((size,), -reach), torch.full((size,), reach))


TASKS = {
    "two_moons": (box(1.0, 2), two_moons),
    "gaussian_linear": (Normal(torch.zeros(10), math.sqrt(0.1)), gaussian_linear),
    "gaussian_mixture": (box(10.0, 2), gaussian_mixture),
    "slcp": (box(3.0, 5), slcp),
    "sir": (LogNormal(torch.tensor([0.4, 0.125]).log(), torch.tensor([0.5, 0.2])), sir),
    "lotka_volterra": (LogNormal(torch.tensor([-0.125, -3, -0.125, -3]), 0.5), lotka_volterra),
}


def pairs(task, rows, seed):
    """Causes and effects, in float32."""
    prior, simulator = TASKS[task]
    rng = np.random.default_rng([seed, rows])
    c = prior.icdf(torch.from_numpy(rng.uniform(size=(rows, *prior.batch_shape))))
    return c.float(), torch.from_numpy(simulator(c.numpy(), rng)).float()
