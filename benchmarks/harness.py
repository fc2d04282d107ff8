"""What the benchmarks share: arguments, tables of data, and fresh processes."""

import argparse
import json
import os
import platform
import subprocess
import sys
import time
from importlib.metadata import version
from pathlib import Path

import pandas as pd

CORES = sorted(os.sched_getaffinity(0))


def parser(description, *, data=True, cases=None):
    result = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    if data:
        result.add_argument("data", type=Path, help="the folder with tabular/ and posteriordb/")
    if cases:
        result.add_argument("--case", nargs="+", choices=list(cases), default=list(cases))
    return result


def describe_machine(*packages):
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    versions = ", ".join(f"{name} {version(name)}" for name in ("torch", "llvmlite", *packages))
    print(f"{names[0] if names else platform.machine()}, {len(CORES)} core(s); {versions}\n")


def megabytes(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) * 1024 / 1e6


def read_table(data, name):
    table = pd.read_csv(data / "tabular" / f"{name}.csv")
    return table.iloc[:, :-1].to_numpy(dtype=float), table.iloc[:, -1].to_numpy()


def split_table(data, name):
    """Features, target, and (training, test) rows: its own test file, or else five folds."""
    from ppmodels.comparison.splits import Split

    folder = data / "tabular"
    if (folder / f"{name}_test.csv").exists():
        parts = [pd.read_csv(folder / f"{name}_{part}.csv") for part in ["train", "test"]]
        table = pd.concat(parts, ignore_index=True)
        tests = [table.index >= len(parts[0])]
    else:
        table = pd.read_csv(folder / f"{name}.csv")
        tests = [table.index % 5 == fold for fold in range(5)]
    splits = [Split((~test).nonzero()[0], test.nonzero()[0]) for test in tests]
    return table.iloc[:, :-1], table.iloc[:, -1].to_numpy(), splits


def score(estimator, X, y, splits):
    """Score one estimator on given splits, as `compare` does. For classes, y holds numbers."""
    from ppmodels.comparison.fits import method_jobs, run_jobs
    from ppmodels.comparison.scores import pool

    method = estimator.method
    jobs = [method_jobs(estimator, [method], X, y, split, False)[0] for split in splits]
    folds = [result[method] for result in run_jobs(jobs, None, estimator.progress)]
    return pool(method, repr(estimator.process), folds, y, splits)


def read_standardised_ripley(data):
    (x, y), (x_test, y_test) = read_table(data, "ripley_train"), read_table(data, "ripley_test")
    return (x - x.mean(0)) / x.std(0), y, (x_test - x.mean(0)) / x.std(0), y_test


def in_fresh_process(module, function, python=sys.executable, /, **arguments):
    """Call a function where nothing has been compiled yet. Arguments and result travel as JSON."""
    call = f"import json, {module}; print(json.dumps({module}.{function}(**{arguments!r})))"
    done = subprocess.run(
        [python, "-c", call],
        cwd=Path(__file__).parent,
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    )
    return json.loads(done.stdout.splitlines()[-1])


def rate(run, seconds):
    """`run` returns the number of gradients that it took."""
    count, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < seconds:
        count += run()
    return count / elapsed
