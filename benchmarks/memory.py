"""The peak resident memory of a default fit, beyond that of the imports."""

import time

import harness

from ppmodels import Classifier, Network


def main():
    parser = harness.parser(__doc__)
    parser.add_argument("--table", default="phoneme")
    options = parser.parse_args()
    harness.describe_machine()
    X, y = harness.read_table(options.data, options.table)
    before, start = harness.megabytes("VmRSS"), time.perf_counter()
    fitted = Classifier(Network(), progress=False, random_state=0).fit(X, y)
    seconds, after_fit = time.perf_counter() - start, harness.megabytes("VmHWM")
    fitted.predict_proba(X)
    print(f"{options.table}: {len(X)} rows, {fitted.posterior_.backend} back end, {seconds:.1f} s")
    print(f"imports and data        {before:6.0f} MB")
    print(f"fit, at its peak        {after_fit - before:+6.0f} MB")
    print(f"and predicting all rows {harness.megabytes('VmHWM') - before:+6.0f} MB")


if __name__ == "__main__":
    main()
