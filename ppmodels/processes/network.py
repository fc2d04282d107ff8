"""The multilayer perceptron, as the Gibbs family whose potentials are ridge functions."""

import math
import re
from collections.abc import Callable, Sequence
from typing import Self

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.nn import functional

from ppmodels.distributions.gibbs.simulation import Potentials
from ppmodels.limits import MAX_WEIGHTS
from ppmodels.process import rules
from ppmodels.process.contract import with_settings
from ppmodels.process.likelihood import Likelihood
from ppmodels.process.sites import draw, normal
from ppmodels.process.sizes import Sizes, Theta
from ppmodels.processes.gibbs import Gibbs

_LEAST_NOISE_AT_AN_ATOM = 0.1
WIDTH_FROM_ROWS = {1000: 16, 5000: 32, 300_000: 48}  # of two hidden layers
DEFAULT_HIDDEN = {"classify": (16,), "regress": (16, 16)}
ACTIVATIONS: dict[str, tuple[Callable[[Tensor], Tensor], tuple[float, float]]] = {
    "tanh": (torch.tanh, (-1.0, 1.0)),
    "sigmoid": (torch.sigmoid, (0.0, 1.0)),
    "relu": (functional.relu, (0.0, math.inf)),
    "gelu": (functional.gelu, (-0.17, math.inf)),
    "silu": (functional.silu, (-0.28, math.inf)),
    "sign": (lambda a: 2 * (a > 0).to(a.dtype) - 1, (-1.0, 1.0)),
}
SETTINGS = {
    "hidden": rules.widths,
    "activation": rules.one_of(ACTIVATIONS),
    "prior_scale": rules.scale,
    "noise": rules.one_of(("varying", "constant")),
    "least_noise": rules.optional(rules.not_negative),
    "linear_path": rules.optional(rules.flag),
    "curved_output": rules.optional(rules.flag),
}


class Network(Gibbs):
    """A network of any depth, for classes or for regression.

        weight ~ N(0, (scale / √fan_in)²)      bias ~ N(0, 1)      scale ~ LogNormal(½, 1)

    Each layer has a scale, and each input has another, on its row of the first weights. The first
    hidden biases are N(0, 3²), so that steep units can lie anywhere among the data. The scale from
    hidden units to logits is e times greater, so that bounded units can make a class certain.

    Args:
        hidden: The width of each hidden layer. None means (16, 16) for regression, and (16,) for
            classes, to which the estimators add a second layer from 1,000 rows. They widen both to
            32 from 5,000 rows, and to 48 from 300,000. () is linear.
        activation: "tanh", "sigmoid", "relu", "gelu" or "silu"; or "sign", threshold units for
            `version_space`.
        prior_scale: A number fixes every layer's scale to it, drops the inputs' scales, and makes
            every bias N(0, 1).
        noise: For regression. "varying" lets the last hidden layer move the log of the noise;
            "constant" does not.
        least_noise: A varying noise stays above this, in standard deviations of the target. None
            lets the estimators take 0.1 if a fifth of the targets are equal, and otherwise 0.
        linear_path: Whether the inputs also feed the outputs directly, by weights with a scale that
            can switch them off. None lets the estimators add it, if they choose `hidden` and no
            `prior_scale` is given.
        curved_output: For regression: whether the output passes through a learnt curve, which can
            stay straight or make effects multiply. None lets the estimators add it where they add
            the linear path, if the likelihood is the normal or Student's t.
        likelihood: A `Likelihood`, or its name. None means "categorical" or "normal", by the task.

    Example:
        classifier = pp.Classifier(pp.Network(hidden=(16, 8))).fit(X, y)
    """

    def __init__(
        self,
        hidden: Sequence[int] | int | None = None,
        *,
        activation: str = "tanh",
        prior_scale: float | None = None,
        noise: str = "varying",
        least_noise: float | None = None,
        linear_path: bool | None = None,
        curved_output: bool | None = None,
        likelihood: str | Likelihood | None = None,
    ) -> None:
        self.hidden = hidden
        self.activation = activation
        self.prior_scale = prior_scale
        self.noise = noise
        self.least_noise = least_noise
        self.linear_path = linear_path
        self.curved_output = curved_output
        self.likelihood = likelihood

    def prior(self, sizes: Sizes) -> Theta:
        rules.check_settings(self, SETTINGS)
        theta: Theta = {}
        fan_in, layers = sizes.inputs, self._layers(sizes)
        for index, (layer, width) in enumerate(layers.items()):
            scale: Tensor | float | None = self.prior_scale
            if scale is None:
                gives_logits = layer == "out" and index > 0 and sizes.task == "classify"
                name = f"scale_{layer}"
                scale = theta[name] = draw(name, dist.LogNormal(0.5 + gives_logits, 1.0))
                if index == 0:
                    theta["input_scale"] = draw("input_scale", dist.LogNormal(0.0, 1.0), fan_in, 1)
                    scale = scale * theta["input_scale"]
            spread = scale / math.sqrt(fan_in)
            theta[f"weight_{layer}"] = normal(f"weight_{layer}", spread, fan_in, width)
            reach = 3.0 if layer == "0" and self.prior_scale is None else 1.0
            theta[f"bias_{layer}"] = normal(f"bias_{layer}", reach, width)
            fan_in = width
        if self.linear_path:
            theta |= self._path(sizes, theta.get("input_scale", 1.0), layers["out"])
        if self.curved_output and sizes.task == "regress":
            theta["output_curve"] = normal("output_curve", 1.0, layers["out"])
        varies = self.noise == "varying" and len(layers) > 1
        theta |= self.likelihood_for(sizes).prior(sizes, len(theta["weight_out"]) * varies)
        if self.least_noise and "weight_noise" in theta:
            theta["least_noise"] = theta["noise_scale"].new_tensor(self.least_noise)
        return theta

    def scales(self, sizes: Sizes) -> dict[str, tuple[str, ...]]:
        self._check_gradient()  # every fit by gradients asks for the scales first
        scales: dict[str, tuple[str, ...]] = {}
        if self.prior_scale is None:
            layers = list(self._layers(sizes))
            scales = {f"scale_{layer}": (f"weight_{layer}",) for layer in layers}
            scales["input_scale"] = (f"weight_{layers[0]}",)
            if self.linear_path:
                scales["scale_path"] = ("weight_path",)
                scales["input_scale"] += ("weight_path",)
        return scales | self.likelihood_for(sizes).scales(sizes)

    def start(self, x: Tensor, c: Tensor, sizes: Sizes, seed: int) -> Theta:
        """Every layer at one scale: a single network that starts with wider logits overfits."""
        if sizes.task == "regress":
            return {"output_curve": torch.zeros(())} if self.curved_output else {}
        return {"scale_out": torch.tensor(0.5).exp()} if self.prior_scale is None else {}

    def potentials(self, x: Tensor, theta: Theta) -> Tensor:
        activation, _ = ACTIVATIONS[self.activation]
        layer = 0
        while f"weight_{layer}" in theta:
            x = activation(x @ theta[f"weight_{layer}"] + theta[f"bias_{layer}"])
            layer += 1
        return x

    def noise_inputs(self, U: Tensor) -> Tensor:
        """Unbounded units are squashed, or σ would grow or vanish exponentially with x."""
        return U if self._is_bounded else U.tanh()

    def for_data(self, x: Tensor, c: Tensor, sizes: Sizes, target_scale: Tensor) -> Self:
        is_default = type(self) is Network and self.hidden is None and self.prior_scale is None
        is_default &= self.activation != "sign"
        gives_a_mean = sizes.task == "regress" and self.likelihood in (None, "normal", "student_t")
        could_collapse = sizes.task == "regress" and self.standardise_target and _has_an_atom(c)
        widest = max(MAX_WEIGHTS / 2 / sizes.inputs, min(WIDTH_FROM_ROWS.values()))
        widths = [w for rows, w in WIDTH_FROM_ROWS.items() if len(x) >= rows and w <= widest]
        defaults = {
            "hidden": (widths[-1],) * 2 if widths else DEFAULT_HIDDEN[sizes.task],
            "linear_path": is_default,
            "curved_output": is_default and gives_a_mean,
            "least_noise": _LEAST_NOISE_AT_AN_ATOM * could_collapse,
        }
        unset = {name: value for name, value in defaults.items() if getattr(self, name) is None}
        return with_settings(self, **unset)

    def log_equivalent_modes(self, sizes: Sizes) -> float:
        """The units of a layer can swap places, and a tanh unit can flip its sign."""
        *hidden, _ = self._layers(sizes).values()
        flip = math.log(2) if self.activation == "tanh" else 0.0
        return sum(math.lgamma(width + 1) + width * flip for width in hidden)

    def potentials_at(self, theta: Theta) -> Potentials:
        if "weight_0" not in theta:
            return self._bounded(theta, len(theta["weight_out"]), -math.inf, math.inf)
        return self._bounded(theta, len(theta["weight_0"]), *ACTIVATIONS[self.activation][1])

    def hidden_sites(self, theta: Theta) -> list[str]:
        self._check_gradient()
        return [name for name in theta if re.fullmatch(r"(weight|bias)_\d+", name)]

    @property
    def _is_bounded(self) -> bool:
        return math.isfinite(ACTIVATIONS[self.activation][1][1])

    def _path(self, sizes: Sizes, input_scale: Tensor | float, outputs: int) -> Theta:
        theta: Theta = {}
        scale: Tensor | float | None = self.prior_scale
        if scale is None:
            usual = 0.0 if sizes.task == "classify" else -1.0
            scale = theta["scale_path"] = draw("scale_path", dist.LogNormal(usual, 1.5))
        spread = scale * input_scale / math.sqrt(sizes.inputs)
        return theta | {"weight_path": normal("weight_path", spread, sizes.inputs, outputs)}

    def _check_gradient(self) -> None:
        if self.activation == "sign":
            raise ValueError(
                "Threshold units have no gradient to fit by. Use activation='tanh', or "
                "pp.version_space(X, y, process=Network(activation='sign'))."
            )

    def _layers(self, sizes: Sizes) -> dict[str, int]:
        """The width of each layer by its name: "0", "1", …, "out"."""
        hidden = DEFAULT_HIDDEN[sizes.task] if self.hidden is None else self.hidden
        widths = hidden if isinstance(hidden, Sequence) else (hidden,)
        outputs = self.likelihood_for(sizes).outputs(sizes)
        return {str(layer): int(width) for layer, width in enumerate(widths)} | {"out": outputs}


def _has_an_atom(c: Tensor) -> bool:
    """Whether many targets are equal. A density can be infinite there, by a noise of zero."""
    return c.ndim == 1 and int(c.unique(return_counts=True)[1].max()) >= max(len(c) / 5, 10)
