"""Where torch's own kernels overtake the native code: the measurement behind `backend="auto"`.

Each line is one network at one width: the milliseconds for a gradient on each back end, in float32,
the back end that "auto" takes, and its time over the faster one's. The rule was not set on the
networks of `--case others`.

Pin it to one core, as in `taskset -c 0 python benchmarks/layer_backends.py`.
"""

import time

import harness
import torch
from layer_models import Case

from ppmodels.inference.compiler.trace import trace_paths
from ppmodels.inference.density.backends import build_density
from ppmodels.inference.density.choice import suits_torch
from ppmodels.inference.model.joint import LogJoint

BACKENDS = ("native", "torch")
CASES = {
    "cnn": [Case("cnn", (32, 3, 8, 8), (n, n)) for n in (16, 64, 128, 256)],
    "cnn-32": [Case("cnn", (16, 3, 32, 32), (n, n)) for n in (16, 64)],
    "gru": [Case("gru", (64, 16, 8), (n,)) for n in (32, 128, 256, 384)],
    "attention": [Case("attention", (64, 16, 8), (n, 4)) for n in (32, 128, 256)],
    "attention-long": [Case("attention", (4, n, 8), (32, 2)) for n in (64, 512)],
    "others": [
        *(Case("dense", (800, 30), (n,)) for n in (90, 220, 350)),
        Case("dense", (300, 784), (100,)),
        Case("dense", (50, 20), (400,)),
        *(Case("lstm", (70, 20, 5), (n,)) for n in (48, 180, 300)),
        Case("lstm", (8, 400, 3), (64,)),
        *(Case("signal", (30, 2, 120), (n,)) for n in (24, 140, 280)),
        *(Case("separable", (24, 3, 18, 18), (n,)) for n in (40, 180, 320)),
        Case("cnn", (4, 3, 96, 96), (8, 16)),
        Case("attention", (20, 100, 8), (64, 8)),
    ],
}


def milliseconds(density, z):
    start = time.process_time()
    density(z)
    return 1000 * (time.process_time() - start) / len(z)


def main():
    parser = harness.parser(__doc__, data=False, cases=CASES)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--chains", type=int, default=16, help="a default committee has 16")
    options = parser.parse_args()
    torch.set_num_threads(1)
    harness.describe_machine()
    print(f"{'case':11}{'X':17}{'sizes':12}{'native':>8}{'torch':>8}{'auto':>8}{'/ faster':>10}")
    for case in (case for name in options.case for case in CASES[name]):
        model, x, c = case.model_and_data()
        joint, z = LogJoint(model, (x, c), None), case.points(options.chains)[0]
        builds = [build_density(joint, z[:1], backend) for backend in BACKENDS]
        rounds = [[milliseconds(each, z) for each in builds] for _ in range(options.repeats)]
        times = dict(zip(BACKENDS, map(min, zip(*rounds, strict=True)), strict=True))
        choice = "torch" if suits_torch(trace_paths(joint, z[0])[0]) else "native"
        line = f"{case.kind:11}{case.shape!s:17}{case.sizes!s:12}"
        line += "".join(f"{each:8.2f}" for each in times.values())
        print(f"{line}{choice:>8}{times[choice] / min(times.values()):10.2f}", flush=True)


if __name__ == "__main__":
    main()
