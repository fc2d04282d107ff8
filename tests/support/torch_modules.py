"""Small torch modules of many kinds, each with rows that it takes. All give three outputs."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations


class Written(nn.Module):
    """A module whose forward pass is `run(self, x)`, over named parts."""

    def __init__(self, run, **parts):
        super().__init__()
        self.run = run
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.run(self, x)


def mlp(*widths, activation=nn.Tanh):
    layers = [nn.Linear(a, b) for a, b in pairwise(widths)]
    return nn.Sequential(*[part for layer in layers for part in (activation(), layer)][1:])


def cnn(outputs=3):
    return nn.Sequential(
        *(nn.Conv2d(2, 4, 3, padding=1, groups=2), nn.BatchNorm2d(4), nn.ReLU(inplace=True)),
        *(nn.MaxPool2d(2), nn.Dropout(0.5), nn.Flatten(), nn.Linear(16, outputs)),
    )


def frozen(module):
    return module.requires_grad_(False)


def with_statistics(module, *shape):
    module.train()(3 + 2 * torch.randn(50, *shape))
    return module


def _tied():
    embed, out = nn.Embedding(3, 4, padding_idx=0), nn.Linear(4, 3)
    out.weight = embed.weight
    return Written(lambda m, x: m.out(m.embed(x).mean(1).tanh()), embed=embed, out=out)


def _attention(m, x):
    return m.out(m.block(m.embed(x) + m.places, src_key_padding_mask=x == 2).mean(1))


def _glued(m, x):
    x /= 2
    h = F.relu(m.conv(x))
    h += m.mix(h)
    return {"logits": m.out(torch.cat([h.view(x.size(0), -1), x[:, 0, 0]], 1)), "hidden": h}


def _steps_first(m, x):
    h = m.embed(x).transpose(0, 1)
    return m.out(m.gru(h, torch.zeros(1, len(x), 4, dtype=h.dtype))[1][0]), h


def _no_grad(m, x):
    with torch.no_grad():
        h = m.body(x)
    return m.out(h)


def table(rows):
    return torch.randn(rows, 4) * torch.tensor([1, 30, 0.1, 1]) + torch.tensor([0, 100, 0, -2])


def images(rows):
    return torch.randint(256, (rows, 2, 4, 4), dtype=torch.uint8)


def tokens(rows):
    return torch.cat([torch.randint(2, (rows, 1)), torch.randint(3, (rows, 4))], 1)


def series(rows):
    return 5 + 2 * torch.randn(rows, 5, 2)


KINDS = {
    "softmax": (lambda: nn.Sequential(mlp(4, 5, 3), nn.Softmax(1)), table),
    "log_softmax": (lambda: nn.Sequential(mlp(4, 3), nn.LogSoftmax(1)).double(), table),
    "half": (lambda: mlp(4, 5, 3).bfloat16(), table),
    "lazy": (lambda: nn.Sequential(nn.LazyBatchNorm2d(), nn.Flatten(), nn.LazyLinear(3)), images),
    "cnn": (cnn, images),
    "cnn with statistics": (lambda: with_statistics(cnn(), 2, 4, 4), images),
    "transposed": (
        lambda: Written(
            lambda m, x: m.out(m.up(x).relu().mean((2, 3), keepdim=True).squeeze()).softmax(1),
            up=nn.ConvTranspose2d(2, 4, 4, stride=2),
            out=nn.Linear(4, 3),
        ),
        images,
    ),
    "weight_norm": (
        lambda: nn.Sequential(
            parametrizations.weight_norm(nn.Linear(4, 5)), nn.PReLU(), nn.LayerNorm(5), mlp(5, 3)
        ),
        table,
    ),
    "bare": (
        lambda: Written(
            lambda m, x: F.linear((x @ m.w + m.c).tanh(), m.v) / m.heat,
            w=nn.Parameter(torch.randn(4, 6)),
            c=nn.Parameter(torch.zeros(6)),
            v=nn.Parameter(torch.randn(3, 6)),
            heat=nn.Parameter(torch.tensor(2.0)),
            unused=nn.Linear(2, 2),
        ),
        table,
    ),
    "tied": (_tied, tokens),
    "lstm": (
        lambda: Written(
            lambda m, x: m.out(m.lstm(x)[0][:, -1]),
            lstm=nn.LSTM(2, 3, batch_first=True, bidirectional=True),
            out=nn.Linear(6, 3),
        ),
        series,
    ),
    "gru": (
        lambda: Written(lambda m, x: m.gru(x)[1][0], gru=nn.GRU(2, 3, batch_first=True)),
        series,
    ),
    "attention": (
        lambda: Written(
            _attention,
            embed=nn.Embedding(3, 4),
            places=nn.Parameter(0.02 * torch.randn(5, 4)),
            block=nn.TransformerEncoderLayer(4, 2, 6, batch_first=True),
            out=nn.Linear(4, 3),
        ),
        tokens,
    ),
    "frozen front": (lambda: nn.Sequential(frozen(cnn(5)), nn.Tanh(), nn.Linear(5, 3)), images),
    "frozen back": (lambda: nn.Sequential(nn.Linear(4, 5), frozen(mlp(5, 4, 3))), table),
    "frozen and glued": (
        lambda: Written(
            _glued,
            conv=frozen(nn.Conv2d(2, 2, 3)),
            mix=frozen(nn.Conv2d(2, 2, 1)),
            out=nn.Linear(12, 3),
        ),
        images,
    ),
    "frozen embedding": (
        lambda: Written(
            _steps_first, embed=frozen(nn.Embedding(3, 2)), gru=nn.GRU(2, 4), out=nn.Linear(4, 3)
        ),
        tokens,
    ),
    "no_grad": (lambda: Written(_no_grad, body=mlp(4, 6, 5), out=nn.Linear(5, 3)), table),
}
