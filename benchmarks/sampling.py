"""Least bulk ESS a second on 19 posteriors and a small network: ours, nutpie's and NumPyro's.

Ours is the whole default call, with compilation and diagnostics. From 20 dimensions on, a peer is
timed on its warm-up and sampling alone; below that its compilation counts too. nutpie gets the
better of its diagonal and low-rank metrics. Seconds are CPU seconds on one core, and wall seconds
on several. A peer's chains are independent, so it runs only as many as fit in --seconds.

The same draws are checked. "Error" is the worst distance of a mean or standard deviation from
posteriordb's reference, or else from NumPyro's, in combined Monte Carlo standard errors. The script
fails if ours is too far, or if a peer's density is not that of the Pyro model. A star marks a
result that comes from --keep.
"""

import json
import sys
import tempfile
from pathlib import Path
from statistics import geometric_mean

import harness
import numpy as np
import posteriordb
import posteriors
import pyro
import torch
from pyro.infer.autoguide.initialization import InitMessenger
from scipy.stats import norm
from torch.distributions import biject_to

NUTPIE = ["nutpie", "nutpie_low_rank"]
SAMPLERS = ["ours", *NUTPIE, "numpyro"]
ORDINARY_SIZE = 20
LEAST_ESS = 100  # chains that have not mixed have errors so wide that anything would agree
CLOCK = int(len(harness.CORES) > 1)  # into (CPU seconds, wall seconds)


def latent_sites(case, arguments, values):
    """The Pyro model's log joint at these values, and its latent sites."""
    given = {name: torch.as_tensor(x) for name, x in values.items()}
    model = InitMessenger(lambda site: given[site["name"]])(getattr(posteriors, case))
    with pyro.validation_enabled(False):
        trace = pyro.poutine.trace(model).get_trace(*arguments)
    sites = {name: site for name, site in trace.iter_stochastic_nodes() if name in given}
    return trace.log_prob_sum(), sites


def check_density(case, arguments, samples, theirs):
    """On unconstrained space, a peer's density must be Pyro's but for a constant."""
    gaps = []
    for draw in (0, 300, 600, 900):
        values = {name: x[0, draw] for name, x in samples.items()}
        total, sites = latent_sites(case, arguments, values)
        for site in sites.values():
            bijection, value = biject_to(site["fn"].support), site["value"]
            total = total + bijection.log_abs_det_jacobian(bijection.inv(value), value).sum()
        gaps.append(float(total) - theirs[0, draw])
    if not np.ptp(gaps) < 1e-4:
        raise RuntimeError(f"This peer's density of {case} differs from Pyro's by {gaps}")


def judged(data, case, samples, sites, reference):
    """The quantities whose ESS is taken, and those whose moments are compared."""
    if case == "network":  # its weights are not identified
        w1, b1, w2, b2 = (samples[name] for name in ["w1", "b1", "w2", "b2"])
        rows = harness.read_standardised_ripley(data)[2][::20]
        logits = [(np.tanh(row @ w1 + b1) * w2).sum(-1) + b2 for row in rows]
        return (posteriordb.flattened({"logit": np.stack(logits, -1)}),) * 2
    latents = posteriordb.flattened({name: samples[name] for name in sites})
    if reference:
        return latents, posteriordb.scalars(samples, reference)
    # A horseshoe's scales have no mean, but their logarithms do.
    free = {
        name: biject_to(site["fn"].support).inv(torch.as_tensor(samples[name])).numpy()
        for name, site in sites.items()
    }
    return latents, posteriordb.flattened(free)


def measure(options, case):
    """Each sampler's result. nutpie's two metrics share a process, and so one compilation."""
    for group in (["numpyro"], NUTPIE, ["ours"]):
        files = {name: options.keep / f"{case}-{name}-{len(harness.CORES)}.json" for name in group}
        kept = {name: json.loads(file.read_text()) for name, file in files.items() if file.exists()}
        chosen = [sampler for sampler in group if sampler in options.sampler]
        if options.better_metric and len(chosen) == len(kept) == 2:
            chosen = [max(kept, key=lambda name: rate(kept[name], name))]
        with tempfile.TemporaryDirectory() as folder:
            figures = chosen and harness.in_fresh_process(
                "sampling_runs",
                "run",
                options.nutpie_python if group is NUTPIE else sys.executable,
                samplers=chosen,
                data=str(options.data.resolve()),
                case=case,
                seed=options.seed,
                seconds=options.seconds,
                folder=folder,
            )
            draws = {sampler: dict(np.load(f"{folder}/{sampler}.npz")) for sampler in chosen}
        for sampler in group:
            if sampler in chosen:
                result = figures[sampler] | summary(options.data, case, draws[sampler])
                files[sampler].write_text(json.dumps(result))
                yield sampler, result
            elif sampler in kept:
                yield sampler, kept[sampler] | {"mark": "*"}


def summary(data, case, samples):
    arguments, reference = posteriordb.load(data, case, torch.as_tensor)
    if (theirs := samples.pop("log density", None)) is not None:
        check_density(case, arguments, samples, theirs)
    _, sites = latent_sites(case, arguments, {name: x[0, 0] for name, x in samples.items()})
    size = sum(biject_to(site["fn"].support).inv(site["value"]).numel() for site in sites.values())
    mixing, compared = judged(data, case, samples, sites, reference)
    return {
        "size": size,
        "chains": len(next(iter(samples.values()))),
        "ess": posteriordb.least_ess(mixing),
        "moments": posteriordb.moments(compared),
    }


def rate(result, sampler):
    counts_compiling = sampler == "ours" or result["size"] < ORDINARY_SIZE
    return result["ess"] / (result["sample"][CLOCK] + counts_compiling * result["compile"][CLOCK])


def worst_error(result, reference, numpyro):
    """The greatest error, the limit on it and its name; None with nothing to compare with."""
    if not reference and (numpyro is None or result is numpyro):
        return None
    errors = posteriordb.distances(result["moments"], reference or numpyro["moments"])
    name = max(errors, key=lambda name: np.nan_to_num(errors[name], nan=np.inf))
    # Among thousands of quantities, chance alone would pass four standard errors.
    return errors[name], max(4.0, norm.isf(0.005 / len(errors))), name


def main():
    parser = harness.parser(__doc__, cases=[*posteriordb.CASES, "network"])
    add = parser.add_argument
    add("--sampler", nargs="*", choices=SAMPLERS, default=SAMPLERS)
    add("--seed", type=int, default=0)
    add("--seconds", type=float, default=15, help="for a peer's chains after its first")
    add("--nutpie-python", default=Path(__file__).parents[1] / ".venv-nutpie/bin/python")
    add("--keep", type=Path, help="a folder for the results, which supplies the samplers not run")
    add("--better-metric", action="store_true", help="rerun only nutpie's better kept metric")
    options, scratch = parser.parse_args(), tempfile.TemporaryDirectory()
    options.keep = options.keep or Path(scratch.name)
    options.keep.mkdir(parents=True, exist_ok=True)
    options.nutpie_python = Path(options.nutpie_python).absolute()
    torch.set_default_dtype(torch.float64)
    harness.describe_machine()
    print(
        f"{'case':18}{'size':>5} {'sampler':17}chains    ESS  divergent   gradients  compile s"
        "  sample s     ESS/s  ESS/1000 gradients  error"
    )
    ratios, failed = {}, []
    for case in options.case:
        results, reference = {}, posteriordb.load(options.data, case, np.asarray)[1]
        for sampler, r in measure(options, case):
            results[sampler] = r
            r["rate"] = rate(r, sampler)
            error = worst_error(r, reference, results.get("numpyro"))
            if sampler == "ours" and error and not error[0] <= error[1]:
                failed.append(f"{case} ({error[2]})")
            elif sampler == "ours" and r["ess"] < LEAST_ESS:
                failed.append(f"{case} (ESS {r['ess']:.0f})")
            print(
                f"{case:18}{r['size']:5} {sampler + r.get('mark', ''):17}"
                f"{r['chains']:6}{r['ess']:7.0f}{r['divergences']:11}{r['gradients']:12,.0f}"
                f"{r['compile'][CLOCK]:11.2f}{r['sample'][CLOCK]:10.2f}{r['rate']:10,.1f}"
                f"{1000 * r['ess'] / r['gradients']:20.2f}{f'{error[0]:7.1f}' if error else ''}",
                flush=True,
            )
        for peer, variants in {"nutpie": NUTPIE, "NumPyro": ["numpyro"]}.items():
            rates = [results[name]["rate"] for name in variants if name in results]
            if rates and "ours" in results:
                ratio = results["ours"]["rate"] / max(rates)
                group = peer, results["ours"]["size"] >= ORDINARY_SIZE
                ratios.setdefault(group, []).append(ratio)
                print(f"{case:24}ours / {peer}: {ratio:.2f}", flush=True)
    for (peer, is_large), each in ratios.items():
        sizes = f"{'from' if is_large else 'below'} {ORDINARY_SIZE} dimensions"
        print(
            f"ours / {peer} on {len(each)} posteriors {sizes}: "
            f"geometric mean {geometric_mean(each):.2f}, least {min(each):.2f}"
        )
    if failed:
        sys.exit(f"Not shown to agree with the reference: {', '.join(failed)}")


if __name__ == "__main__":
    main()
