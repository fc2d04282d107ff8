"""Gradients a second from two threads in one process, against two one-thread processes.

The threads share 16 chains, and each process takes 8, so the work of a core is the same. It is
either calls of the density from Python, or MCLMC with its random numbers.
"""

import multiprocessing
import os
from itertools import product
from statistics import median

import harness
import networks
import torch

import ppmodels as pp
from ppmodels.inference.samplers.driver import Chains
from ppmodels.inference.samplers.mclmc import Mclmc


def serve(connection, case, work, cores, chains):
    """Build the density, then time it whenever asked, on the given cores."""
    os.sched_setaffinity(0, cores)
    torch.set_num_threads(len(cores))
    model, x, c = networks.model_and_data(networks.SHAPES[case], "Network")
    density = pp.log_density(model, x, c, backend="native")
    z = networks.points(density.size, chains)
    density(z)
    sampler = Mclmc()
    running = Chains(density._latest, sampler, z)
    draws = 1 + 20_000_000 // (len(x) * density.size)

    def run():
        if work == "density":
            return len(density(z)[0])
        running.run(draws)
        return chains * draws * 2 * sampler.steps_per_draw

    while seconds := connection.recv():
        connection.send(harness.rate(run, seconds))


def start(*arguments):
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    context.Process(target=serve, args=(theirs, *arguments), daemon=True).start()
    return ours


def together(workers, seconds):
    for worker in workers:
        worker.send(seconds)
    return sum(worker.recv() for worker in workers)


def main():
    parser = harness.parser(__doc__, data=False, cases=networks.SHAPES)
    parser.add_argument("--chains", type=int, default=networks.CHAINS, help="over both cores")
    parser.add_argument("--repeats", type=int, default=7)
    options = parser.parse_args()
    cores = harness.CORES[:2]
    if len(cores) < 2:
        parser.error("this benchmark needs two cores")
    harness.describe_machine()
    print(f"{'case':17}{'processes':>11}{'threads':>11}  threads / processes (range)")
    for case, work in product(options.case, ["density", "MCLMC"]):
        processes = [start(case, work, [core], options.chains // 2) for core in cores]
        threads = [start(case, work, cores, options.chains)]
        together(processes + threads, 0.1)  # waits for every build
        rounds = [
            (together(processes, 0.5), together(threads, 0.5)) for _ in range(options.repeats)
        ]
        for worker in processes + threads:
            worker.send(None)
        apart, shared = map(median, zip(*rounds, strict=True))
        ratios = [shared / apart for apart, shared in rounds]
        print(
            f"{case:9}{work:8}{apart:11,.0f}{shared:11,.0f}"
            f"  {median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})",
            flush=True,
        )


if __name__ == "__main__":
    main()
