"""How the build time, gradient time and memory of `HMM()` grow with the number of steps.

Each length runs in a fresh process, on one thread, in CPU time. "compile" is the making of the
machine code. "build" is all of `pp.log_density`, which also evaluates the model in eager Pyro
eight times, to verify that code. "memory" is the workspace of one thread's gradients.
"""

import time

import harness

ROWS, CHANNELS = 4, 2
LENGTHS = [10, 100, 1000, 10_000]


def measure(steps):
    from unittest.mock import patch

    import torch

    import ppmodels as pp
    from ppmodels.inference.density import backends

    torch.set_num_threads(1)
    process, c, built = pp.HMM(), torch.arange(ROWS) % 2, []

    def timed(*arguments, native=backends.NativeDensity, **options):
        start = time.process_time()
        density = native(*arguments, **options)
        built.append((time.process_time() - start, density.program.workspace))
        return density

    def build(process, steps):
        x = process.prepare(torch.randn(ROWS, steps, CHANNELS, dtype=torch.float64))
        with patch.object(backends, "NativeDensity", timed):
            return pp.log_density(process.conditional, x, c, backend="native")

    build(pp.HMM(2), 3)  # so that lazy imports are not counted
    start = time.process_time()
    density = build(process, steps)
    seconds = time.process_time() - start
    z, gradients = torch.zeros(4, density.size, dtype=torch.float64), []
    for _ in range(20):
        start = time.process_time()
        density(z)
        gradients.append(time.process_time() - start)
    return built[-1][0], seconds, min(gradients) / len(z), built[-1][1]


def main():
    harness.parser(__doc__, data=False).parse_args()
    harness.describe_machine()
    print("  steps  compile, s  build, s  gradient, µs a step  memory, kB a step")
    for steps in LENGTHS:
        compiling, building, gradient, memory = harness.in_fresh_process(
            "hmm_scaling", "measure", steps=steps
        )
        print(
            f"{steps:7,}{compiling:12.2f}{building:10.2f}{gradient / steps * 1e6:21.3f}"
            f"{memory / steps / 1e3:19.2f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
