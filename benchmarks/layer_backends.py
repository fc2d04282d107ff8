"""Where torch's own kernels overtake the native code: the measurement behind `backend="auto"`.

Each line is one network at one width: the milliseconds for a gradient on each back end, in float32
with 8 chains, and the back end that "auto" takes.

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

CHAINS = 8
CASES = {
    "cnn": [Case("cnn", (32, 3, 8, 8), (n, n)) for n in (16, 64, 128, 256, 512)],
    "cnn-32": [Case("cnn", (16, 3, 32, 32), (n, n)) for n in (16, 64)],
    "gru": [Case("gru", (64, 16, 8), (n,)) for n in (32, 128, 256, 384)],
    "attention": [Case("attention", (64, 16, 8), (n, 4)) for n in (32, 128, 256)],
    "attention-long": [Case("attention", (4, n, 8), (32, 2)) for n in (64, 512)],
}


def milliseconds(density, z):
    start = time.process_time()
    density(z)
    return 1000 * (time.process_time() - start) / CHAINS


def main():
    parser = harness.parser(__doc__, data=False, cases=CASES)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    torch.set_num_threads(1)
    harness.describe_machine()
    print(f"{'case':11}{'X':17}{'sizes':12}{'native':>8}{'torch':>8}{'torch / native':>16}  auto")
    for case in (case for name in options.case for case in CASES[name]):
        model, x, c = case.model_and_data()
        joint, z = LogJoint(model, (x, c), None), case.points(CHAINS)[0]
        builds = [build_density(joint, z[:1], backend) for backend in ("native", "torch")]
        rounds = [[milliseconds(each, z) for each in builds] for _ in range(options.repeats)]
        native, in_torch = map(min, zip(*rounds, strict=True))
        choice = "torch" if suits_torch(trace_paths(joint, z[0])[0]) else "native"
        times = f"{native:8.2f}{in_torch:8.2f}{in_torch / native:16.2f}"
        print(f"{case.kind:11}{case.shape!s:17}{case.sizes!s:12}{times}  {choice}", flush=True)


if __name__ == "__main__":
    main()
