"""A default committee on Ripley's data against NumPyro's NUTS, 4 × (1,000 + 1,000), in float32.

Both sample the posterior of `Network(16)`. Each runs in a fresh process, and the clock covers the
fit, compilation included. NumPyro gets the non-centred form, which suits NUTS best.
"""

import time
from pathlib import Path

import harness
import numpy as np

CHAINS, HIDDEN = 4, 16


def committee(data, seed):
    import torch

    from ppmodels import Classifier, Network

    torch.set_num_threads(len(harness.CORES))
    training, test = (
        harness.read_table(Path(data), f"ripley_{part}") for part in ["train", "test"]
    )
    start = time.perf_counter()
    fitted = Classifier(
        Network(16), num_warmup=400, num_samples=768, progress=False, random_state=seed
    ).fit(*training)
    seconds = time.perf_counter() - start
    return seconds, float(-fitted.log_predictive(*test).mean())


def nuts(data, seed, chain_method):
    import jax

    jax.config.update("jax_num_cpu_devices", CHAINS if chain_method == "parallel" else 1)
    import jax.numpy as jnp
    import numpyro
    import numpyro.distributions as dist
    import nuts_jax

    def logits(sites, x):
        scale = jnp.exp(0.5 + sites["scale_0"] + sites["input_scale"]) / np.sqrt(x.shape[1])
        hidden = jnp.tanh((sites["weight_0"] * scale).T @ x.T + 3 * sites["bias_0"][:, None])
        weight = sites["weight_out"] * jnp.exp(1.5 + sites["scale_out"]) / np.sqrt(HIDDEN)
        return weight @ hidden + sites["bias_out"]

    def model(x, y):
        shapes = {
            "scale_0": (),
            "input_scale": (x.shape[1], 1),
            "weight_0": (x.shape[1], HIDDEN),
            "bias_0": (HIDDEN,),
            "scale_out": (),
            "weight_out": (HIDDEN,),
            "bias_out": (),
        }
        sites = {
            name: numpyro.sample(name, dist.Normal().expand(shape).to_event())
            for name, shape in shapes.items()
        }
        numpyro.sample("y", dist.Bernoulli(logits=logits(sites, x)).to_event(1), obs=y)

    x, y, x_test, y_test = map(jnp.asarray, harness.read_standardised_ripley(Path(data)))
    start = time.perf_counter()
    samples = nuts_jax.numpyro_nuts(model, (x, y), chain_method, CHAINS, 1000, 1000)(seed)
    seconds = time.perf_counter() - start
    margins = jax.vmap(jax.vmap(lambda sites: logits(sites, x_test)))(samples) * (2 * y_test - 1)
    return seconds, float(-jnp.log(jax.nn.sigmoid(margins).mean((0, 1))).mean())


def main():
    usual = ["committee", "sequential", "vectorized"] + ["parallel"] * (len(harness.CORES) > 1)
    parser = harness.parser(__doc__, cases=usual)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    harness.describe_machine("jax", "numpyro")
    shared = {"data": str(options.data.resolve()), "seed": options.seed}
    results = {}
    print(f"{'':20}seconds  test log loss")
    for case in options.case:
        if case == "committee":
            label, result = case, harness.in_fresh_process("ripley", "committee", **shared)
        else:
            label = f"NumPyro {case}"
            result = harness.in_fresh_process("ripley", "nuts", chain_method=case, **shared)
        results[label] = result
        print(f"{label:20}{result[0]:7.2f}{result[1]:15.4f}", flush=True)
    if ours := results.pop("committee", None):
        for label, (seconds, loss) in results.items():
            print(
                f"ours / {label}: {ours[0] / seconds:.2f} of the time, {ours[1] - loss:+.4f} nats"
            )


if __name__ == "__main__":
    main()
