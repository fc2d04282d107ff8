"""The densities of `layer_models` by hand in JAX, in each arrangement that might be the fastest."""

import math
from functools import partial
from itertools import product

import jax
import jax.numpy as jnp
from jax import lax
from layer_models import CLASSES, PRIOR_SCALE
from networks_jax import LIBRARY_OPTIONS, normal

# Where the rows, the channels and the two sides of an image lie.
LAYOUTS = {"NCHW": (0, 1, 2, 3), "NHWC": (0, 2, 3, 1), "CHWN": (1, 2, 3, 0)}


def convolve(x, weight, layout, how):
    if how == "lax":
        return lax.conv_general_dilated(
            x, weight, (1, 1), "SAME", None, None, (layout, "OIHW", layout)
        )
    down, channel = layout.index("H"), layout.index("C")
    padded, side = jnp.pad(x, [(int(k in "HW"),) * 2 for k in layout]), x.shape[down]
    taps = list(product(range(3), range(3)))
    shifts = [
        lax.slice_in_dim(
            lax.slice_in_dim(padded, a, a + side, axis=down), b, b + side, axis=down + 1
        )
        for a, b in taps
    ]
    rule = f"{layout},OC->{layout.replace('C', 'O')}"
    if how == "shifts":
        return sum(
            jnp.einsum(rule, x, weight[..., a, b]) for x, (a, b) in zip(shifts, taps, strict=True)
        )
    columns = weight.transpose(0, 2, 3, 1).reshape(len(weight), -1)
    return jnp.einsum(rule, jnp.concatenate(shifts, channel), columns)


def pool(x, layout, how):
    down = layout.index("H")
    if how == "window":
        window = [1 + (k in "HW") for k in layout]
        return lax.reduce_window(x, -jnp.inf, lax.max, window, window, "VALID")
    half = x.shape[down] // 2
    x = x.reshape(*x.shape[:down], half, 2, half, 2, *x.shape[down + 2 :])
    if how == "reshape":
        return x.max((down + 1, down + 3))
    for axis in (down + 3, down + 1):
        first, second = (lax.index_in_dim(x, k, axis, False) for k in range(2))
        x = jnp.where(first >= second, first, second)
    return x


def cnn(layout, convolution, pooling, p, x, sizes):
    for layer in "03":
        bias = p[f"{layer}.bias"].reshape([-1 if k == "C" else 1 for k in layout])
        x = convolve(x, p[f"{layer}.weight"], layout, convolution)
        x = jax.nn.relu(pool(x, layout, pooling) + bias)  # the same, on a quarter of the places
    weight = p["7.weight"].reshape(CLASSES, sizes[1], *[x.shape[layout.index("H")]] * 2)
    return jnp.einsum(f"{layout},OCHW->NO", x, weight) + p["7.bias"]


def affine(x, weight, bias, rows_last):
    """The features are the last axis, or the last but one if the rows come after them."""
    return weight @ x + bias[:, None] if rows_last else x @ weight.T + bias


def gru(rows_last, unroll, p, x, sizes):
    axis = -2 if rows_last else -1

    def step(h, given):
        recalled = affine(h, p["loop.weight_hh_l0"], p["loop.bias_hh_l0"], rows_last)
        a, b = jnp.split(given, 3, axis), jnp.split(recalled, 3, axis)
        new = jnp.tanh(a[2] + jax.nn.sigmoid(a[0] + b[0]) * b[2])
        return new + jax.nn.sigmoid(a[1] + b[1]) * (h - new), None

    def whole_step(h, x):
        return step(h, affine(x, p["loop.weight_ih_l0"], p["loop.bias_ih_l0"], rows_last))

    start = jnp.zeros((sizes[0], x.shape[2]) if rows_last else (x.shape[1], sizes[0]))
    if unroll:
        h = lax.scan(whole_step, start, x, unroll=unroll)[0]
    else:  # a plain loop, with the inputs' products taken out of it
        given = affine(x, p["loop.weight_ih_l0"], p["loop.bias_ih_l0"], rows_last)
        h = lax.scan(step, start, given)[0]
    return (h.T if rows_last else h) @ p["out.weight"].T + p["out.bias"]


def attention(rows_last, how, p, x, sizes):
    axis, (width, heads) = -2 if rows_last else -1, sizes

    def layer(name, x):
        return affine(x, p[f"{name}weight"], p[f"{name}bias"], rows_last)

    def norm(name, x):
        centred = x - x.mean(axis, keepdims=True)
        y = centred * lax.rsqrt((centred**2).mean(axis, keepdims=True) + 1e-5)
        weight, bias = p[f"{name}.weight"], p[f"{name}.bias"]
        return y * weight[:, None] + bias[:, None] if rows_last else y * weight + bias

    x = layer("into.", x)
    split = (len(x), heads, -1, x.shape[2]) if rows_last else (*x.shape[:2], heads, -1)
    q, k, v = (y.reshape(split) for y in jnp.split(layer("block.self_attn.in_proj_", x), 3, axis))
    scale = 1 / math.sqrt(width // heads)
    if how == "library":
        mixed = jax.nn.dot_product_attention(q, k, v)
    elif how == "sums":  # which XLA fuses
        weights = jax.nn.softmax((q[:, None] * scale * k).sum(3, keepdims=True), 1)
        mixed = (weights * v).sum(1)
    else:
        of_q, of_k = ("qhdn", "khdn") if rows_last else ("nqhd", "nkhd")
        weights = jax.nn.softmax(jnp.einsum(f"{of_q},{of_k}->nhqk", q * scale, k))
        mixed = jnp.einsum(f"nhqk,{of_k}->{of_q}", weights, v)
    x = norm("block.norm1", x + layer("block.self_attn.out_proj.", mixed.reshape(x.shape)))
    x = norm("block.norm2", x + layer("block.linear2.", jax.nn.relu(layer("block.linear1.", x))))
    return (x.mean(0).T if rows_last else x.mean(1)) @ p["out.weight"].T + p["out.bias"]


def _rows(rows_last):
    return "rows last" if rows_last else "rows first"


# By name: a function from the weights and X to the logits, and the order of X's axes that it wants.
ARRANGEMENTS = {
    "cnn": {
        f"{layout}, {how}, pooling by {pooling}": (partial(cnn, layout, how, pooling), order)
        for layout, order in LAYOUTS.items()
        for how, pooling in [
            *product(["lax"], ["window", "reshape", "where"] if layout == "NHWC" else ["where"]),
            *product(["im2col"], ["reshape", "where"] if layout != "NCHW" else []),
            *product(["shifts"], ["where"] if layout != "NCHW" else []),
        ]
    },
    "gru": {
        f"{_rows(last)}, unroll {unroll}": (
            partial(gru, last, unroll),
            (1, 2, 0) if last else (1, 0, 2),
        )
        for last, unroll in product([False, True], [0, 1, 4, 16])
    },
    "attention": {
        f"{_rows(last)}, {how}": (partial(attention, last, how), (1, 2, 0) if last else (0, 1, 2))
        for last, how in [(False, "library"), (False, "einsum"), (True, "einsum"), (True, "sums")]
    },
}


def compiled(case, sites, x, c, arrangement, over_chains, library):
    """A function that returns the values and the gradients of all the chains."""
    logits, order = ARRANGEMENTS[case.kind][arrangement]

    def log_density(p, x, targets):
        prior = sum(normal(value, math.log(PRIOR_SCALE)) for value in p.values())
        return prior + jnp.sum(targets * jax.nn.log_softmax(logits(p, x, case.sizes)))

    def gradients(sites, *data):
        def one(p):
            return jax.value_and_grad(log_density)(p, *data)

        return jax.vmap(one)(sites) if over_chains == "vmap" else lax.map(one, sites)

    arguments = jax.device_put((sites, x.transpose(order).copy(), jax.nn.one_hot(c, CLASSES)))
    function = jax.jit(gradients, compiler_options=LIBRARY_OPTIONS[library])
    return lambda: jax.block_until_ready(function(*arguments))
