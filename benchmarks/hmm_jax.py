"""The density of `HMM().conditional`, written by hand in JAX with `scan`, in several ways."""

import math
from itertools import product
from typing import NamedTuple

import jax
import jax.numpy as jnp
from harness import CORES

jax.config.update("jax_num_cpu_devices", len(CORES))

LEAST_SCALE = 1e-3


class Tuning(NamedTuple):
    rows_last: bool
    inside: bool  # compute emissions in the loop
    as_product: bool  # expand the squares, or the choice of a symbol, into a matrix product

    def __str__(self):
        return (
            f"rows {'last' if self.rows_last else 'first'}, emissions "
            f"{'in' if self.inside else 'before'} the loop{', as a product' * self.as_product}"
        )


TUNINGS = [Tuning(*choices) for choices in product([True, False], repeat=3)]


def normal(value, mean, log_scale):
    squares = jnp.sum(((value - mean) * jnp.exp(-log_scale)) ** 2)
    return -0.5 * squares - value.size * (log_scale + 0.5 * math.log(2 * math.pi))


def log_prior(sites, priors):
    """`priors` maps a site to the mean and log scale of its unconstrained normal prior."""
    return sum(
        normal(sites[name], mean, sites.get(f"{name}_spread", log_scale))
        for name, (mean, log_scale) in priors.items()
    )


def table(sites, name):
    return sum(sites.get(f"{name}_{part}", 0) for part in ("shared", "offset", "shift"))


def emitter(sites, tuning):
    """From one step's inputs to its log emissions, (class, state, row) or (row, class, state)."""
    out = "csr" if tuning.rows_last else "rcs"
    if "emission_shared" in sites:
        logs = jax.nn.log_softmax(table(sites, "emission"))
        if tuning.as_product:
            return lambda x: jnp.einsum(
                f"csk,rk->{out}", logs, jax.nn.one_hot(x[:, 0], logs.shape[2])
            )
        return lambda x: jnp.einsum(f"csr->{out}", logs[..., x[:, 0]])
    mean = table(sites, "mean")
    scale = LEAST_SCALE + jnp.exp(sites["log_width_level"] + table(sites, "log_width"))
    constant = -jnp.log(scale).sum(-1)
    if tuning.as_product:
        weights = jnp.concatenate([-0.5 / scale**2, mean / scale**2], -1)
        constant -= 0.5 * ((mean / scale) ** 2).sum(-1)
        constant = constant[..., None] if tuning.rows_last else constant
        return lambda x: constant + jnp.einsum(f"csk,rk->{out}", weights, jnp.hstack([x * x, x]))
    if tuning.rows_last:
        mean, inverse = mean[..., None], 1 / scale[..., None]
        return lambda x: constant[..., None] - 0.5 * (((x.T - mean) * inverse) ** 2).sum(2)
    return lambda x: constant - 0.5 * (((x[:, None, None] - mean) * (1 / scale)) ** 2).sum(-1)


def log_density(sites, x, mask, c, priors, tuning):
    """x is (steps, rows, channels). The potentials are normalised, so Z(c) = 1 is left out."""
    first, moves = (jax.nn.softmax(table(sites, name)) for name in ("initial", "transition"))
    emit, axis = emitter(sites, tuning), 1 if tuning.rows_last else 2

    def step(predicted, now):
        emission = emit(now) if tuning.inside else now
        shift = jax.lax.stop_gradient(emission.max(axis, keepdims=True))
        weights = predicted * jnp.exp(emission - shift)
        total = weights.sum(axis, keepdims=True)
        following = jnp.expand_dims(weights / total, axis + 1)
        following = (following * (moves[..., None] if tuning.rows_last else moves)).sum(axis)
        return following, (jnp.log(total) + shift).squeeze(axis)

    start = jnp.repeat(jnp.expand_dims(first, 2 * tuning.rows_last), len(c), 2 * tuning.rows_last)
    gains = jax.lax.scan(step, start, x if tuning.inside else jax.vmap(emit)(x))[1]
    scores = (
        (gains * mask[:, None]).sum(0).T if tuning.rows_last else (gains * mask[..., None]).sum(0)
    )
    log_q = jax.nn.log_softmax(scores + sites["class_logit"])
    return log_prior(sites, priors) + jnp.take_along_axis(log_q, c[:, None], 1).sum()


def gradients(sites, data, priors, tuning):
    """A function that returns every chain's value and gradient, with a share on each core."""
    function = jax.value_and_grad(lambda sites, *data: log_density(sites, *data, priors, tuning))
    function = jax.jit(jax.vmap(function, in_axes=(0, None, None, None)))
    devices = jax.devices()
    shares = [
        jax.device_put(({k: v[i :: len(devices)] for k, v in sites.items()}, *data), device)
        for i, device in enumerate(devices)
    ]
    return lambda: jax.block_until_ready([function(*share) for share in shares])
