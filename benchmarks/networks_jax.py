"""The same densities written by hand in JAX, in every arrangement that might be the fastest."""

import math
from itertools import product
from typing import NamedTuple

import jax
import jax.numpy as jnp
from harness import CORES
from networks import CHAINS

# XLA does not spread products this small over cores; a device for each core does.
jax.config.update("jax_num_cpu_devices", len(CORES))

# What XLA hands to its kernel library. The best choice depends on the shape.
LIBRARY_OPTIONS = {
    "default": {},
    "none": {"xla_cpu_experimental_ynn_fusion_type": ""},
    "products": {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"},
}


class Tuning(NamedTuple):
    rows_last: bool
    chains: int
    thin_as_sums: bool  # write a product with a very short side as sums, which XLA fuses
    library: str  # a key of LIBRARY_OPTIONS

    def __str__(self):
        return (
            f"rows {'last' if self.rows_last else 'first'}, {self.chains} chain(s), "
            f"{'thin products as sums, ' * self.thin_as_sums}library: {self.library}"
        )


TUNINGS = [
    Tuning(rows_last, chains, thin_as_sums, library)
    for rows_last, thin_as_sums in [(True, False), (True, True), (False, False)]
    for chains, library in product([1, CHAINS], LIBRARY_OPTIONS)
]


def normal(value, log_scale=0.0):
    """Σ log N(value; 0, exp(log_scale)²), with one logarithm a scale and none a value."""
    log_scales = jnp.sum(log_scale) * (value.size / jnp.size(log_scale))
    squares = jnp.sum((value * jnp.exp(-log_scale)) ** 2)
    return -0.5 * squares - log_scales - 0.5 * math.log(2 * math.pi) * value.size


def log_prior(sites):
    """Scales are held as their logarithms, so a LogNormal with its Jacobian is a Normal."""
    total = 0.0
    for name, value in sites.items():
        scale_name = name.replace("weight", "scale")
        if name.startswith("weight") and scale_name in sites:
            log_scale = sites[scale_name] - 0.5 * math.log(len(value))
            total += normal(value, log_scale + (sites["input_scale"] if name == "weight_0" else 0))
        elif name == "noise_scale":
            total += normal(value + 1.5, math.log(1.55))
        elif name == "weight_noise":
            total += normal(value, math.log(0.3 / math.sqrt(len(value))))
        elif name.startswith("scale"):
            total += normal(
                value - (1.5 if name == "scale_out" and "noise_scale" not in sites else 0.5)
            )
        elif name == "bias_0" and "scale_0" in sites:
            total += normal(value, math.log(3))
        else:
            total += normal(value)
    return total


def affine(h, weight, bias, tuning):
    fan_in, width = weight.shape
    if tuning.rows_last:
        if tuning.thin_as_sums and fan_in <= 3:
            return sum(weight[i][:, None] * h[i] for i in range(fan_in)) + bias[:, None]
        if tuning.thin_as_sums and width <= 3:
            return (weight[:, :, None] * h[:, None]).sum(0) + bias[:, None]
        return weight.T @ h + bias[:, None]
    return h @ weight + bias


def log_density(sites, x, targets, tuning):
    """`targets` is one column of values, or one-hot classes; both are laid out as x is."""
    h, layer = x, 0
    while f"weight_{layer}" in sites:
        h = jnp.tanh(affine(h, sites[f"weight_{layer}"], sites[f"bias_{layer}"], tuning))
        layer += 1
    outputs = affine(h, sites["weight_out"], sites["bias_out"], tuning)
    if len(sites["bias_out"]) > 1:
        fit = jnp.sum(targets * jax.nn.log_softmax(outputs, axis=0 if tuning.rows_last else 1))
    elif "weight_noise" in sites:
        log_noise = affine(h, sites["weight_noise"], sites["noise_scale"][None], tuning)
        fit = normal(targets - outputs, log_noise)
    else:
        fit = normal(targets - outputs, sites.get("noise_scale", math.log(0.5)))
    return log_prior(sites) + fit


def arrange(x, c, classes, tuning):
    x, targets = jnp.asarray(x), jax.nn.one_hot(c, classes) if classes else jnp.asarray(c)[:, None]
    return (x.T, targets.T) if tuning.rows_last else (x, targets)


def compiled_loop(sites, x, c, classes, tuning, steps):
    """Return a function that takes `steps` gradients on every core, and says how many in all.

    `sites` maps names to arrays with a leading axis of chains.
    """
    gradient = jax.value_and_grad(lambda sites, *data: log_density(sites, *data, tuning))
    if tuning.chains == 1:
        sites = {name: value[0] for name, value in sites.items()}
    else:
        gradient = jax.vmap(gradient, in_axes=(0, None, None))

    def loop(sites, *data):
        def step(_, state):
            # Each step depends on the last, and the values are kept, so none can be skipped.
            value, slopes = gradient(state[0], *data)
            return jax.tree.map(lambda s, g: s + 1e-12 * g, state[0], slopes), state[1] + value

        total = jnp.zeros(() if tuning.chains == 1 else tuning.chains)
        return jax.lax.fori_loop(0, steps, step, (sites, total))

    loop = jax.jit(loop, compiler_options=LIBRARY_OPTIONS[tuning.library])
    arguments = (sites, *arrange(x, c, classes, tuning))
    copies = [jax.device_put(arguments, device) for device in jax.devices()]

    def run():
        jax.block_until_ready([loop(*copy) for copy in copies])
        return steps * tuning.chains * len(copies)

    run()
    return run
