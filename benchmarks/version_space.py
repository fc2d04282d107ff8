"""Version spaces and decisions, against BoTorch, the theory and exact answers."""

import math
import time
import warnings

import harness
import numpy as np
import torch
from scipy import stats

import ppmodels as pp
from ppmodels.inference.results.diagnostics import mixing

CHAINS = 8


def teacher(inputs, patterns):
    generator = np.random.default_rng(0)
    X = generator.normal(size=(patterns, inputs))
    return X, np.sign(X @ generator.normal(size=inputs))


def timed(function, *arguments, **options):
    start = time.perf_counter()
    return function(*arguments, **options), time.perf_counter() - start


def median_ess(draws):
    """Of the normalised weights, (chain, draw, input)."""
    return np.median(mixing(draws / np.linalg.norm(draws, axis=2, keepdims=True))[1])


def speed():
    """Our time is the whole call. BoTorch is given its start, and its burn-in is not timed."""
    from botorch.utils.probability.lin_ess import LinearEllipticalSliceSampler

    pp.version_space(*teacher(3, 5), progress=False)  # loads the machine code and ArviZ
    print("inputs × patterns   median bulk ESS a second: ours, BoTorch, ratio (target 1,000)")
    for inputs, patterns in [(20, 40), (100, 500)]:
        X, y = teacher(inputs, patterns)
        space, seconds = timed(pp.version_space, X, y, 1000 * CHAINS, progress=False)
        ours = median_ess(space.weights.reshape(CHAINS, -1, inputs)) / seconds
        torch.manual_seed(0)
        peer = LinearEllipticalSliceSampler(
            (torch.tensor(-X * y[:, None]), torch.zeros(patterns, 1, dtype=torch.float64)),
            interior_point=torch.tensor(space.weights[-1:].T),
            burnin=1000,
            num_chains=CHAINS,
        )
        draws, seconds = timed(peer.draw, 20_000)
        theirs = median_ess(draws.reshape(-1, CHAINS, inputs).transpose(0, 1).numpy()) / seconds
        print(f"{inputs:6} × {patterns:<8} {ours:12,.0f} {theirs:10.2f} {ours / theirs:10,.0f}")


def curves():
    table = pp.learning_curves(inputs=100, teachers=100, progress=False)
    print(table.round(4).to_string(index=False))
    print(f"largest gap {abs(table['error'] - table['theory']).max():.4f} (target 0.01)")


def volumes():
    d = 30
    angles = np.linspace(0.2, 2.6, d // 2)
    planes = [
        np.kron(np.eye(d // 2)[k], [[1, 0], [math.cos(a), math.sin(a)]])
        for k, a in enumerate(angles)
    ]
    cones = {
        "orthogonal": (np.eye(d), -d * math.log(2)),
        "correlation 1/2": (np.linalg.cholesky((np.eye(d) + 1) / 2), -math.log(d + 1)),
        "15 arcs": (np.vstack(planes), np.log((np.pi - angles) / 2 / np.pi).sum()),
        "weights in order": (np.diff(np.eye(d), axis=0), -math.lgamma(d + 1)),
    }
    print("cone, 30 inputs      exact  estimate  standard error  gap (target 0.2)  seconds")
    for name, (walls, exact) in cones.items():
        X = walls @ stats.ortho_group.rvs(d, random_state=0)
        space = pp.version_space(X, np.ones(len(X)), progress=False)
        found, seconds = timed(space.log_volume)
        error, gap = space.log_volume_error(), found - exact
        print(f"{name:17} {exact:8.3f} {found:9.3f} {error:15.3f} {gap:17.3f} {seconds:8.1f}")


def large_run():
    X, y = teacher(200, 20_000)
    space, seconds = timed(pp.version_space, X, y, progress=False)
    assert np.all(space.shares(X)[np.arange(len(y)), (y > 0).astype(int)] == 1)
    return harness.megabytes("VmHWM"), seconds, space.diagnostics


def memory():
    peak, seconds, found = harness.in_fresh_process("version_space", "large_run")
    print(f"200 × 20,000: {peak:.0f} MB at the peak, imports included (target 1,000)")
    print(f"{seconds:.0f} s for 1,001 draws; least ESS {found['ess']:.0f}")


def at_least():
    votes = np.random.default_rng(0).integers(2, size=(10_000, 20))
    signal = np.random.default_rng(0).normal(size=2**20)

    def butterflies(x):
        for bit in range(20):
            pairs = x.reshape(-1, 2, 2**bit)
            x = np.stack([pairs[:, 0] + pairs[:, 1], pairs[:, 0] - pairs[:, 1]], axis=1)
        return x

    def least(function, *arguments):
        return min(timed(function, *arguments)[1] for _ in range(5))

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert pp.decide(votes, "at_least", 15).exact
    ours = least(pp.decide, votes, "at_least", 15)
    print(f"exact at_least, 20 queries × 10,000 members: {1e3 * ours:.0f} ms, which is")
    for name, transform in [("Walsh-Hadamard", butterflies), ("Fourier", np.fft.rfft)]:
        print(f"  {ours / least(transform, signal):.1f} NumPy {name} transforms of size 2²⁰")


CASES = {case.__name__: case for case in (speed, curves, volumes, memory, at_least)}

if __name__ == "__main__":
    options = harness.parser(__doc__, data=False, cases=CASES).parse_args()
    harness.describe_machine("numba", "botorch")
    for name in options.case:
        CASES[name]()
        print(flush=True)
