"""Whether memory is the data plus a constant, and time is in proportion to the rows.

fit      A default committee on a table of 20 columns, in memory and as a memory map.
predict  `predict_proba` on the same tables, by a small committee.
command  `ppmodels predict` on the table as CSV, gzipped CSV and Parquet.

Each measurement has a fresh process and one thread, and leaves out the imports and the data. "Own"
is the peak of the memory that no file backs. "Resident" also counts the pages of mapped files,
which the system drops when it runs short.
"""

import gzip
import os
import tempfile
import threading
import time
import warnings
from pathlib import Path

import harness
import numpy as np
import pandas as pd

COLUMNS = 20
NAMES = [f"x{column}" for column in range(COLUMNS)]
FORMS = {
    "fit": ["array", "mapped"],
    "predict": ["array", "mapped"],
    "command": ["csv", "csv.gz", "parquet"],
}


def table(rows):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((rows, COLUMNS)).round(5)
    return X, (X[:, 0] * X[:, 1] + X[:, 2] + rng.logistic(size=rows) > 0).astype(int)


def measured(run):
    """CPU seconds, and the most own and resident memory that a call added."""
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak of the resident memory
    own, resident = [harness.megabytes("RssAnon")], harness.megabytes("VmRSS")
    is_done = threading.Event()

    def watch():  # the system keeps no peak of this one
        while not is_done.wait(0.02):
            own.append(harness.megabytes("RssAnon"))

    threading.Thread(target=watch, daemon=True).start()
    start = time.process_time()
    run()
    is_done.set()
    return time.process_time() - start, max(own) - own[0], harness.megabytes("VmHWM") - resident


def committee(**lengths):
    import torch

    import ppmodels as pp

    torch.set_num_threads(1)
    warnings.simplefilter("ignore", pp.ConvergenceWarning)
    return pp.Classifier(progress=False, random_state=0, **lengths)


def save_model(folder):
    X, y = table(500)
    fitted = committee(num_chains=8, num_warmup=50, num_samples=4)
    fitted.fit(pd.DataFrame(X, columns=NAMES), y).save(Path(folder, "model"))


def measure(case, form, folder):
    import ppmodels as pp
    from ppmodels.cli import predicting  # noqa: F401, so that its imports are not counted
    from ppmodels.cli.commands import app

    os.chdir(folder)
    os.sched_setaffinity(0, harness.CORES[:1])
    estimator = committee()
    if case == "command":
        arguments = ["predict", "model", f"X.{form}", "-o", "predictions.csv"]
        return measured(lambda: app(arguments, standalone_mode=False))
    X, y = np.load("X.npy", mmap_mode="r" if form == "mapped" else None), np.load("y.npy")
    if case == "fit":
        return measured(lambda: estimator.fit(X, y))
    fitted, frame = pp.load("model"), pd.DataFrame(X, columns=NAMES, copy=False)
    return measured(lambda: fitted.predict_proba(frame))


def write_table(rows, folder, as_files):
    X, y = table(rows)
    np.save(folder / "X.npy", X)
    np.save(folder / "y.npy", y)
    if as_files:
        frame = pd.DataFrame(X, columns=NAMES)
        frame.to_parquet(folder / "X.parquet")
        frame.to_csv(folder / "X.csv", index=False)
        (folder / "X.csv.gz").write_bytes(gzip.compress((folder / "X.csv").read_bytes(), 1))


def main():
    parser = harness.parser(__doc__, data=False, cases=FORMS)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    options = parser.parse_args()
    runs = [(case, form) for case in options.case for form in FORMS[case]]
    harness.describe_machine()
    print("case     form          rows    X, MB  CPU s  µs a row  own, MB  resident, MB")
    with tempfile.TemporaryDirectory() as folder:
        harness.in_fresh_process("long_memory", "save_model", folder=folder)
        for rows in options.rows:
            write_table(rows, Path(folder), "command" in options.case)
            for case, form in runs:
                seconds, own, resident = harness.in_fresh_process(
                    "long_memory", "measure", case=case, form=form, folder=folder
                )
                print(
                    f"{case:9}{form:8}{rows:10,}{rows * COLUMNS * 8e-6:9.0f}{seconds:7.1f}"
                    f"{seconds / rows * 1e6:10.1f}{own:9.0f}{resident:14.0f}",
                    flush=True,
                )


if __name__ == "__main__":
    main()
