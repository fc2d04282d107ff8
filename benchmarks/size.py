"""How time and memory grow with the rows, for a network of (16, 16) units on ten columns.

fit      The CPU time of a gradient, and the peak memory of a whole committee fit with few draws.
         The peer is the same network in plain PyTorch, with autograd over all the rows.
predict  The CPU time and peak memory of `predict_proba` with 1,024 members. The peer runs the same
         members in turn, in NumPy, on a sample of the rows.

Each size runs in a fresh process, on one thread. Memory is the peak beyond the imports and X.
"""

import time
import warnings
from itertools import pairwise
from pathlib import Path

import harness
import numpy as np

COLUMNS, HIDDEN, CHAINS = 10, (16, 16), 8
SAMPLED_ROWS = 5000


def peak_of(run):
    """The result of a call, its CPU seconds, and the most memory that it added."""
    Path("/proc/self/clear_refs").write_text("5")  # resets this process's peak
    before, start = harness.megabytes("VmRSS"), time.process_time()
    result = run()
    return result, time.process_time() - start, harness.megabytes("VmHWM") - before


def least_time(run, repeats):
    return min(peak_of(run)[1] for _ in range(repeats))


def table(rows):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((rows, COLUMNS))
    return X, (X[:, 0] * X[:, 1] + X[:, 2] + rng.logistic(size=rows) > 0).astype(int)


def committee(**lengths):
    import torch

    import ppmodels as pp

    torch.set_num_threads(1)
    warnings.simplefilter("ignore", pp.ConvergenceWarning)
    return pp.Classifier(pp.Network(HIDDEN), progress=False, random_state=0, **lengths)


def fit_memory(rows):
    estimator, (X, y) = committee(num_chains=CHAINS, num_warmup=4, num_samples=4), table(rows)
    return peak_of(lambda: estimator.fit(X, y))[2]


def gradient_times(sizes):
    """Seconds a gradient, ours and PyTorch's, and PyTorch's memory. The sizes take turns."""
    import torch

    import ppmodels as pp
    from ppmodels.inference.density.backends import build_density
    from ppmodels.inference.networks.rows import RowJoint

    torch.set_num_threads(1)
    torch.manual_seed(0)
    widths = [COLUMNS, *HIDDEN]
    layers = [
        part for n, m in pairwise(widths) for part in (torch.nn.Linear(n, m), torch.nn.Tanh())
    ]
    network = torch.nn.Sequential(*layers, torch.nn.Linear(HIDDEN[-1], 1))

    def runs(rows):
        x, c = map(torch.from_numpy, table(rows))
        joint = RowJoint(pp.Network(HIDDEN).conditional, (x, c), {"sizes": pp.Sizes(COLUMNS, 2)})
        z, x, c = 0.3 * torch.randn(CHAINS, joint.size), x.float(), c.float()
        density, loss = build_density(joint, z[:3], "native"), torch.nn.BCEWithLogitsLoss()
        return lambda: density(z), lambda: loss(network(x)[:, 0], c).backward()

    pairs = [runs(rows) for rows in sizes]
    memory = [peak_of(peer)[2] for _, peer in pairs]
    rounds = [[[least_time(run, 2) for run in pair] for pair in pairs] for _ in range(5)]
    return (np.median(rounds, 0) / [CHAINS, 1]).tolist(), memory


def prediction(rows):
    X, y = table(rows)
    X[:200] = (X[:200] - X[:200].mean(0)) / X[:200].std(0)  # so that the peer need not scale
    fitted = committee(num_warmup=20, num_samples=64).fit(X[:200], y[:200])
    draws = {name: each.flatten(0, 1).numpy() for name, each in fitted.posterior_.samples.items()}
    members = len(draws["bias_out"])

    def in_numpy():
        total = 0
        for member in range(members):
            x = X[:SAMPLED_ROWS]
            for layer in range(len(HIDDEN)):
                x = np.tanh(x @ draws[f"weight_{layer}"][member] + draws[f"bias_{layer}"][member])
            logit = x @ draws["weight_out"][member] + draws["bias_out"][member]
            total += 1 / (1 + np.exp(-logit[:, 0]))
        return total / members

    q, seconds, memory = peak_of(lambda: fitted.predict_proba(X))
    expected, peer_seconds, _ = peak_of(in_numpy)
    np.testing.assert_allclose(q[:SAMPLED_ROWS, 1], expected, atol=1e-9)
    return members, seconds, peer_seconds * rows / len(expected), memory


def show_fit(sizes):
    print("     rows  gradient, ns a row  PyTorch / ours    X, MB  fit, MB  PyTorch's gradient, MB")
    times, peer_memory = harness.in_fresh_process("size", "gradient_times", sizes=sizes)
    for rows, (ours, peer), theirs in zip(sizes, times, peer_memory, strict=True):
        memory = harness.in_fresh_process("size", "fit_memory", rows=rows)
        print(
            f"{rows:9,}{ours / rows * 1e9:20.1f}{peer / ours:16.1f}{rows * COLUMNS * 8e-6:9.1f}"
            f"{memory:9.0f}{theirs:24.0f}",
            flush=True,
        )


def main():
    parser = harness.parser(__doc__, data=False, cases=["fit", "predict"])
    parser.add_argument("--rows", type=int, nargs="+", default=[5000, 50_000, 500_000])
    parser.add_argument("--predicted-rows", type=int, default=1_000_000)
    options = parser.parse_args()
    harness.describe_machine()
    if "fit" in options.case:
        show_fit(options.rows)
    if "predict" in options.case:
        rows = options.predicted_rows
        members, ours, peer, memory = harness.in_fresh_process("size", "prediction", rows=rows)
        print(
            f"{rows:,} rows, {members:,} members: {ours:.0f} CPU seconds, NumPy / ours "
            f"{peer / ours:.1f}, {memory:.0f} MB"
        )


if __name__ == "__main__":
    main()
