"""pp.invert against sbi's NSF, MAF and MDN, on the same pairs from six simulators.

E is the mean of −log q(c|x) over 1,000 other pairs. Times are CPU seconds of training on one
thread, in a fresh process, with compilation and without imports. Coverage is the share of true
causes inside the guide's central 90% intervals.
"""

import json
import subprocess
import time
from pathlib import Path

import numpy as np
import pandas as pd
from harness import describe_machine, in_fresh_process, parser
from scipy.special import logsumexp
from simulators import TASKS, TEST_ROWS, TEST_SEED, pairs

FOLDER = Path(__file__).parent
ESTIMATORS = ["nsf", "maf", "mdn"]


def ours(task, rows, seed):
    import pyro
    import pyro.distributions as dist
    import torch

    from ppmodels import invert

    torch.set_num_threads(1)
    box = TASKS[task][0]
    prior = getattr(dist, type(box).__name__)(*(getattr(box, k) for k in box.arg_constraints))
    training, test = (
        dict(zip("cx", pairs(task, *each), strict=True))
        for each in ((rows, seed), (TEST_ROWS, TEST_SEED))
    )

    def model():
        pyro.sample("c", prior.to_event(1))

    started = time.process_time()
    guide = invert(model, causes=["c"], effects=["x"], pairs=training, progress=False)
    trained = time.process_time()
    guide.sample({"x": test["x"][0]}, 10_000)
    drawn = time.process_time()
    check = guide.check(test)
    return {
        "seconds": trained - started,
        "drawing": drawn - trained,
        "log_q": guide.log_prob(test, test).tolist(),
        "coverage": check.to_frame()["within_90"].iloc[:-1].tolist(),
    }


def peer(python, **run):
    command = [python, FOLDER / "inversion_sbi.py", json.dumps(run)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr)
    return json.loads(done.stdout.splitlines()[-1])


def kept(options, task, estimator, member, *, afresh=False):
    """The peer's result, from the folder if it is there. None if it is not to be run."""
    run = {"task": task, "rows": options.rows, "seed": options.seed}
    run |= {"estimator": estimator, "member": member}
    path = options.keep and options.keep / f"{'-'.join(map(str, run.values()))}.json"
    if path and path.exists() and not afresh:
        return json.loads(path.read_text())
    if options.only_kept and not afresh:
        return None
    result = peer(options.peer, **run)
    if path:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(result))
    return result


def compare(options, task):
    mine = in_fresh_process("inversion", "ours", task=task, rows=options.rows, seed=options.seed)
    row = {"ours": -np.mean(mine["log_q"])}
    singles = {name: kept(options, task, name, 0) for name in options.estimator}
    row |= {name: -np.mean(each["log_q"]) for name, each in singles.items() if each}
    if found := [name for name in singles if name in row]:
        name = min(found, key=row.get)
        best = kept(options, task, name, 0, afresh=options.retime)
        gain = np.subtract(mine["log_q"], best["log_q"])
        row |= {"gain": gain.mean(), "±": gain.std() / len(gain) ** 0.5}
        members = [best, *(kept(options, task, name, k) for k in range(1, options.members))]
        if len(members) > 1 and all(members):
            log_q = logsumexp([each["log_q"] for each in members], 0) - np.log(len(members))
            row["ensemble"] = -log_q.mean()
        row |= {"best's seconds": best["seconds"], "ratio": mine["seconds"] / best["seconds"]}
    coverage = mine["coverage"]
    row |= {"our seconds": mine["seconds"], "10,000 draws": mine["drawing"]}
    return row | {"coverage": np.mean(coverage), "least": min(coverage), "most": max(coverage)}


def main():
    arguments = parser(__doc__, data=False, cases=TASKS)
    add = arguments.add_argument
    add("--rows", type=int, default=1000, help="simulations to train on")
    add("--seed", type=int, default=0, help="of those simulations")
    add("--estimator", nargs="*", choices=ESTIMATORS, default=ESTIMATORS)
    add("--members", type=int, default=5, help="in the ensemble of sbi's best estimator")
    add("--peer", default=FOLDER.parent / ".venv-sbi/bin/python", help="a Python with sbi")
    add("--keep", type=Path, help="a folder that stores sbi's results, so that each is run once")
    add("--only-kept", action="store_true", help="leave out what that folder does not have")
    add("--retime", action="store_true", help="run sbi's best estimator again, for its time")
    options = arguments.parse_args()
    describe_machine()
    table = pd.DataFrame.from_dict({task: compare(options, task) for task in options.case}, "index")
    print(table.to_string(float_format="{:.3f}".format, na_rep="not run"))
    if "gain" in table:
        print(f"\nMean gain over sbi's best: {table['gain'].mean():.2f} nats")


if __name__ == "__main__":
    main()
