"""Torch's layers at seeded random shapes, each as a function of its input and its parameters."""

import random
from functools import partial

import torch
import torch.nn.functional as F
from compiled import normal
from torch import nn
from torch.func import functional_call
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils._pytree import tree_leaves

from ppmodels.inference.model.promotion import Promotion


def as_in_a_model(function):
    def promoted(*args):
        with Promotion(args[0].dtype, args[0].device):
            return function(*args)

    return promoted


def of_module(module, shape, call=lambda layer, x: layer(x), training=False):
    """(function, shapes). The function takes the input, and then each of the parameters."""
    module = module.double().train(training)
    names = [name for name, _ in module.named_parameters()]

    def function(x, *values):
        # Small weights keep the gates of a deep layer from saturating.
        weights = {name: 0.5 * value for name, value in zip(names, values, strict=True)}
        result = call(lambda *args, **kw: functional_call(module, weights, args, kw), x)
        return [y for y in tree_leaves(result) if y is not None]

    return function, [shape, *(tuple(p.shape) for p in module.parameters())]


class Draw(random.Random):
    """Even seeds have enough rows to go through in blocks, and a last block that is not full."""

    def __init__(self, seed):
        super().__init__(seed)
        self.rows = self.randint(1, 5) if seed % 2 else self.choice([64, 67, 101])

    def sizes(self, rank, low, high):
        return tuple(self.randint(low, high) for _ in range(rank))

    def flag(self):
        return self.random() < 0.5

    def data(self, *shape):
        return normal(*shape, seed=self.randrange(1000))


def _filter(draw, rank):
    groups = draw.choice([1, 1, 2, 3])
    channels = [groups * n for n in draw.sizes(2, 1, 5)]
    options = {"groups": groups, "bias": draw.flag(), "dilation": draw.sizes(rank, 1, 2)}
    return channels, draw.sizes(rank, 1, 4), options | {"stride": draw.sizes(rank, 1, 3)}


def convolution(draw, rank=None, mode=None):
    rank = rank or draw.choice([1, 2, 2])
    channels, widths, options = _filter(draw, rank)
    mode = mode or draw.choice(["zeros"] * 3 + ["reflect", "replicate", "circular"])
    padding = draw.sizes(rank, 0 if mode == "zeros" else 1, 3)
    if mode == "zeros" or max(widths) > 2:
        padding = draw.choice([padding, padding, "same", "valid" if mode == "zeros" else "same"])
    options["stride"] = 1 if padding == "same" else options["stride"]
    layer = getattr(nn, f"Conv{rank}d")(
        *channels, widths, padding=padding, padding_mode=mode, **options
    )
    return of_module(layer, (draw.rows, channels[0], *draw.sizes(rank, 7, 9)))


def transposed_convolution(draw):
    rank = draw.choice([1, 2])
    channels, widths, options = _filter(draw, rank)
    extra = [draw.randrange(step) for step in options["stride"]]
    layer = getattr(nn, f"ConvTranspose{rank}d")(
        *channels, widths, padding=draw.sizes(rank, 0, 1), output_padding=extra, **options
    )
    return of_module(layer, (draw.rows, channels[0], *draw.sizes(rank, 3, 5)))


def one_signal(draw):
    rank, stride, padding, dilation = draw.randint(1, 2), *draw.sizes(3, 1, 3)
    convolve, outputs = getattr(F, f"conv{rank}d"), draw.randint(1, 3)
    shapes = [(2, *draw.sizes(rank, 9, 80 // rank**2)), (outputs, 2, *draw.sizes(rank, 1, 3))]
    return lambda x, w: convolve(x, w, None, stride, padding - 1, dilation), shapes


def pooling(draw, rank=None):
    rank = rank or draw.choice([1, 2])
    widths, sizes = draw.sizes(rank, 1, 4), draw.sizes(rank, 1, 8)
    options = {
        "stride": draw.choice([None, draw.sizes(rank, 1, 3)]),
        "padding": tuple(draw.randint(0, width // 2) for width in widths),
        "ceil_mode": draw.flag(),
    }
    divisor = {"divisor_override": draw.choice([None, None, 3])} if rank > 1 else {}

    def named(name):
        return getattr(nn, f"{name}Pool{rank}d")

    layers = [
        named("Max")(widths, dilation=draw.sizes(rank, 1, 2), return_indices=True, **options),
        named("Max")(widths, **options),
        named("Avg")(widths, count_include_pad=draw.flag(), **options, **divisor),
        named("AdaptiveAvg")(sizes),
        named("AdaptiveMax")(sizes, return_indices=True),
    ]
    shape = (draw.rows, draw.randint(1, 3), *draw.sizes(rank, 7, 9))
    return lambda x: tree_leaves([layer(x) for layer in layers]), [shape]


class _Each(nn.ModuleList):
    def forward(self, x):
        return [layer(x) for layer in self]


def normalisation(draw):
    rank, groups, is_affine = draw.randint(1, 2), draw.randint(1, 3), draw.flag()
    channels = groups * draw.randint(1, 3)
    shape, batch_norm = (draw.rows, channels, *draw.sizes(rank, 2, 4)), f"BatchNorm{rank}d"
    trained = getattr(nn, batch_norm)(channels, affine=is_affine)
    trained.running_mean, trained.running_var = draw.data(channels), draw.data(channels).exp()
    layers = [
        trained,
        getattr(nn, batch_norm)(channels, affine=draw.flag(), track_running_stats=False),
        getattr(nn, f"InstanceNorm{rank}d")(channels, affine=draw.flag()),
        nn.GroupNorm(groups, channels, affine=draw.flag()),
        nn.LayerNorm(shape[-draw.randint(1, 2) :], elementwise_affine=is_affine, bias=draw.flag()),
        nn.RMSNorm(shape[-1], 1e-6, elementwise_affine=draw.flag()),
    ]
    return of_module(_Each(layers), shape)


def activations(draw):
    layers = [
        *(nn.ReLU(), nn.ReLU6(), nn.LeakyReLU(), nn.PReLU(4), nn.ELU(), nn.CELU(0.7), nn.SELU()),
        *(nn.GELU(), nn.GELU("tanh"), nn.SiLU(), nn.Mish(), nn.Hardswish(), nn.Hardsigmoid()),
        nn.GLU(),
    ]
    return of_module(_Each(layers), (draw.rows, 4), lambda layer, x: layer(3 * x))


def embedding(draw):
    words, width, length = draw.randint(2, 40), draw.randint(1, 6), draw.randint(1, 5)
    tokens = (draw.data(draw.rows, length).abs() * 100).long() % words
    return lambda table: F.embedding(tokens, table), [(words, width)]


def dot_product_attention(draw):
    heads, shared, queries, keys, width = draw.sizes(5, 1, 3)
    kind = draw.choice(["none", "causal", "boolean", "additive"])
    mask = draw.data(*draw.choice([(queries, keys), (draw.rows, 1, 1, keys)]))
    options = {
        "attn_mask": {"boolean": mask > -0.3, "additive": mask}.get(kind),  # some hide every key
        "is_causal": kind == "causal",
        "scale": draw.choice([None, 0.7]),
        "enable_gqa": shared > 1,
    }

    def function(*qkv):
        with sdpa_kernel(SDPBackend.MATH):
            by_products = F.scaled_dot_product_attention(*qkv, **options)
        return F.scaled_dot_product_attention(*qkv, **options), by_products

    return function, [
        (draw.rows, heads * shared, queries, width),
        *[(draw.rows, heads, keys, width)] * 2,
    ]


def _sequences(draw, width):
    """Whether the rows come first, the input's shape, and a mask of the padding at its end."""
    batch_first, length = draw.flag(), draw.randint(2, 5)
    is_padding = torch.arange(length) >= torch.tensor(draw.sizes(draw.rows, 1, length))[:, None]
    shape = (draw.rows, length, width) if batch_first else (length, draw.rows, width)
    return batch_first, shape, draw.choice([None, is_padding, is_padding])


def multihead_attention(draw):
    heads = draw.randint(1, 3)
    width = heads * draw.randint(1, 3)
    batch_first, shape, is_padding = _sequences(draw, width)
    extras = {name: draw.random() < 0.2 for name in ("add_bias_kv", "add_zero_attn")}
    layer = nn.MultiheadAttention(width, heads, bias=draw.flag(), batch_first=batch_first, **extras)
    options = {"key_padding_mask": is_padding, "need_weights": draw.flag()}
    is_self = draw.flag()
    return of_module(layer, shape, lambda f, x: f(x if is_self else x.sin(), x, x, **options))


def encoder_layer(draw):
    heads = draw.randint(1, 2)
    width = heads * draw.randint(3, 4)
    batch_first, shape, is_padding = _sequences(draw, width)
    layer = nn.TransformerEncoderLayer(
        *(width, heads, draw.randint(2, 6)),
        activation=draw.choice(["relu", "gelu"]),
        batch_first=batch_first,
        norm_first=draw.flag(),
    )
    future = torch.ones(shape[batch_first], shape[batch_first], dtype=torch.bool).triu(1)
    is_causal = draw.flag()
    return of_module(
        layer, shape, lambda f, x: f(x, future if is_causal else None, is_padding, is_causal)
    )


def recurrent(draw, kind=None):
    kind = kind or draw.choice(["GRU", "LSTM", "tanh", "relu"])
    (inputs, length), hidden, depth = draw.sizes(2, 1, 5), draw.randint(2, 5), draw.randint(1, 2)
    options = {name: draw.flag() for name in ("bias", "batch_first", "bidirectional")}
    if kind == "LSTM":
        options["proj_size"] = draw.choice([0, hidden - 1])
    elif kind != "GRU":
        options["nonlinearity"] = kind
    layer = getattr(nn, kind, nn.RNN) if kind.isupper() else nn.RNN
    layer = layer(inputs, hidden, depth, **options)
    lead = (depth * (1 + options["bidirectional"]), draw.rows)
    starts = [draw.data(*lead, options.get("proj_size") or hidden), draw.data(*lead, hidden)]
    has_start = draw.flag()

    def call(f, x):
        state = [start * x[0, 0, 0] for start in starts]
        return f(x, tuple(state) if kind == "LSTM" else state[0]) if has_start else f(x)

    shape = (draw.rows, length) if options["batch_first"] else (length, draw.rows)
    return of_module(layer, (*shape, inputs), call)


def packed(draw, kind=None):
    kind = kind or draw.choice([nn.GRU, nn.LSTM, nn.RNN])
    projection = {"proj_size": draw.choice([0, 2])} if kind is nn.LSTM else {}
    layer = kind(2, 3, draw.randint(1, 2), bidirectional=draw.random() < 0.7, **projection)
    lengths, first = torch.tensor(draw.sizes(draw.rows, 1, 5)), draw.flag()

    def call(f, x):
        y, state = f(pack_padded_sequence(x, lengths, first, enforce_sorted=False))
        return pad_packed_sequence(y, not first, 0.5, 6)[0], state

    return of_module(layer, (draw.rows, 5, 2) if first else (5, draw.rows, 2), call)


def bags(draw):
    tokens = (draw.data(draw.rows, draw.randint(1, 4)).abs() * 100).long() % 5
    padding = draw.choice([None, 0, -1])

    def function(table, weight):
        modes = ("sum", "mean", "max")
        found = [F.embedding_bag(tokens, table, mode=m, padding_idx=padding) for m in modes]
        return *found, F.bilinear(
            input1=found[0], input2=found[1], weight=weight, bias=weight[:, 0, 0]
        )

    return function, [(5, 3), (2, 3, 3)]


class _Twice(nn.ModuleList):
    def forward(self, x):
        return [cell(x.cos(), cell(x)) for cell in self]


def cells(draw):
    sizes = (*draw.sizes(2, 1, 4), draw.flag())
    layers = [nn.GRUCell(*sizes), nn.LSTMCell(*sizes), nn.RNNCell(*sizes)]
    return of_module(_Twice([*layers, nn.RNNCell(*sizes, "relu")]), (draw.rows, sizes[0]))


def reshapes(draw):
    """Rows merged with other axes and split again, around products, sums and joins."""
    rows, moves = draw.choice([64, 66, 72]), draw.sizes(8, 0, 10)
    steps, width = draw.choice([2, 3, 4]), draw.choice([2, 4, 6])

    def moved(x, w, move):
        flat = x.reshape(-1, width)
        return [
            lambda: (flat @ w).tanh(),
            lambda: (flat @ w).sigmoid() + flat,
            lambda: (flat @ w).softmax(-1),
            lambda: (x.transpose(0, 1) @ w).transpose(0, 1),
            lambda: torch.cat([(flat @ w)[:, 1:], flat[:, :1]], 1),
            lambda: (flat @ w).flip(0) / (1 + flat.square().sum(1, keepdim=True)),
            lambda: torch.where(flat @ w > 0.3, flat, -flat),
            lambda: (x @ x.mT).softmax(-1) @ x,
            lambda: (flat @ w).view(2, rows // 2, -1).transpose(0, 1).sin(),
            lambda: torch.einsum("ntd,de->tne", x, w).reshape(-1).roll(width),
            lambda: x.flatten(1).cumsum(1) * 0.3,
        ][move]()

    def function(x, w):
        for move in moves:
            x = moved(x, w, move).reshape(rows, steps, width)
        return x, x[:, -1], x.reshape(-1)[5:70]

    return function, [(rows, steps, width), (width, width)]


FAMILIES = [
    *(convolution, transposed_convolution, one_signal, pooling, normalisation, activations),
    *(embedding, dot_product_attention, multihead_attention, encoder_layer, recurrent, cells),
    *(bags, reshapes, packed),
]
# Between them, these reach every rule of the compiler that is about layers.
LAYER_CASES = {
    **{family.__name__: lambda family=family: family(Draw(0)) for family in FAMILIES[:-1]},
    **{f"pooling in {k}-D": lambda k=k: pooling(Draw(2 * k + 1), k) for k in (1, 2, 3)},
    **{
        f"{mode} padding": lambda mode=mode, k=k: convolution(Draw(k), k, mode)
        for mode, k in (("reflect", 1), ("replicate", 2), ("circular", 2), ("zeros", 3))
    },
    **{
        f"{kind} layers": lambda kind=kind, seed=seed: recurrent(Draw(seed), kind)
        for seed, kind in enumerate(["LSTM", "GRU", "tanh", "relu"])
    },
    **{
        f"packed {seed}": lambda kind=kind, seed=seed: packed(Draw(seed), kind)
        for seed, kind in enumerate([nn.LSTM, nn.GRU, nn.RNN, partial(nn.RNN, nonlinearity="relu")])
    },
}
