"""Standardise the data without touching them, by a change of units in the first and last layers.

A module always maps X in its own units to y in its own. The layers that read the data, and those
that give the outputs, have their parameters measured in units that the data set.
"""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ppmodels.inference.model.chunks import at_once
from ppmodels.modules.runner import Parameters, Runner
from ppmodels.modules.survey import ROWS, shaken

_MOST_ROWS, _FEWEST_ROWS = 4096, 32
_FAR = 10.0  # a factor by which weights may differ from unit size, and still train well
_CANCELS = 100.0  # a mean of so many standard deviations costs float32 two of its digits
_RUINS = 1e4  # and this, more than a prediction can spare
_SECANT_STEPS = 60  # enough to follow a softplus down to 1e-15
_WITH_ONE_UNIT, _NEVER_LAST = ("length", "spread"), ("spread", "loop")  # kinds of layer
_LOOPS = ("gru", "lstm", "rnn_tanh", "rnn_relu")


@dataclass
class Units:
    """parameter = offset + unit × site. A bias also cancels what its weight makes of the mean."""

    unit: dict[str, Tensor] = field(default_factory=dict)
    offset: dict[str, Tensor] = field(default_factory=dict)
    means: dict[str, tuple[str, Tensor, bool]] = field(default_factory=dict)
    """For a bias: its weight, the mean input of each entry of that, and if it is transposed."""
    reaches_target: bool = True  # whether the outputs can be of y's size
    is_even: bool = True  # whether all sites are then of about unit size
    needs_float64: bool = False  # to fit
    predicts_in_float32: bool = True

    def note_distance(self, deviations: Tensor) -> None:
        """Some values lie so many of their standard deviations from 0."""
        self.needs_float64 |= bool((deviations > _CANCELS).any())
        self.predicts_in_float32 &= not (deviations > _RUINS).any()

    def parameters(self, sites: Parameters) -> dict[str, Tensor]:
        found = {k: v * self.unit[k].to(v) if k in self.unit else v for k, v in sites.items()}
        return found | {name: found[name] + shift for name, shift in self._shifts(found).items()}

    def sites(self, parameters: Parameters) -> dict[str, Tensor]:
        shifts = self._shifts(parameters)
        return {k: (v - shifts.get(k, 0)) / self.unit.get(k, 1) for k, v in parameters.items()}

    def _shifts(self, weights: Parameters) -> dict[str, Tensor]:
        shifts = {name: offset.to(weights[name]) for name, offset in self.offset.items()}
        for bias, (name, mean, is_transposed) in self.means.items():
            terms = weights[name] * mean.to(weights[name])
            total = terms.sum(0) if is_transposed else terms.reshape(len(terms), -1).sum(1)
            shifts[bias] = shifts.get(bias, 0) - total.reshape(weights[bias].shape)
        return shifts


@dataclass
class _Layer:
    """One call of an affine layer. Its weight and bias are named, if they are trainable."""

    inputs: Tensor  # (cases, channels)
    weight: str | None
    bias: str | None
    kind: str = "product"  # or "transposed", "gain", "length" (of weight_norm), "spread" or "loop"
    axis: int = -1  # of the channels in the result
    width: int = 1
    follows_frozen: bool = False


def learn_units(
    runner: Runner, features: Tensor, target: tuple[Tensor, Tensor] | None, fixed: Collection[str]
) -> Units:
    """`target` has the usual value and spread of each output. `fixed` names keep their units."""
    count = max(min(_MOST_ROWS, 4 * at_once(runner.habits.values)), _FEWEST_ROWS)
    count = _MOST_ROWS if runner.habits.is_split and features.shape[1] < _MOST_ROWS else count
    rows = features[torch.linspace(0, len(features) - 1, min(len(features), count)).long()]
    thetas = [shaken(runner, seed) for seed in range(2)]
    layers, again = (_Watch(runner, theta, rows).layers for theta in thetas)
    units, calls = Units(), Counter(layer.weight for layer in layers)
    for name in filter(None, calls):
        own = [[layer for layer in run if layer.weight == name] for run in (layers, again)]
        inputs = [torch.cat([layer.inputs for layer in run]) for run in own if run]
        if len(runner.places[name]) == 1 and inputs[0].shape == inputs[-1].shape:
            is_data = (inputs[0] == inputs[-1]).all(0)
            _standardise_inputs(units, own[0][0], inputs[0], is_data, runner, fixed)
    if target is not None:
        _standardise_outputs(units, runner, thetas[0], rows, *target)
    for name in fixed:
        unit, offset = units.unit.pop(name, None), units.offset.pop(name, None)
        units.is_even &= not (_is_far(unit) or (offset is not None and offset.abs().max() > _FAR))
    return units


def _is_far(unit: Tensor | None) -> bool:
    return unit is not None and bool(unit.log().abs().max() > math.log(_FAR))


def _standardise_inputs(
    units: Units,
    layer: _Layer,
    inputs: Tensor,
    is_data: Tensor,
    runner: Runner,
    fixed: Collection[str],
) -> None:
    """Only the channels that no trainable parameter has touched."""
    assert layer.weight is not None
    low, high = inputs.aminmax(dim=0)
    varies = is_data & (high - low > 1e-12 * high.abs())
    if not varies.any():
        return
    is_data = is_data if is_data.all() else varies  # a unit that is switched off is no constant
    has_one_unit = layer.kind in _WITH_ONE_UNIT
    is_centred = layer.bias is not None and layer.bias not in fixed and not has_one_unit
    mean = inputs.mean(0) * is_data * is_centred
    spread = (inputs - mean).square().mean(0).sqrt()
    if has_one_unit or layer.follows_frozen:  # learnt features share a unit already
        spread = spread[is_data].square().mean().sqrt().expand_as(spread)
    else:  # a column that seldom leaves one value, as an indicator, must not be blown up
        is_sparse = (inputs == inputs.median(0).values).double().mean(0) > 0.5
        spread = torch.where(is_sparse, spread.maximum((high - low) / 2), spread)
        spread = torch.where(varies, spread, spread.maximum(spread[varies].max()))
    spread = torch.where(is_data, spread, 1.0)
    weight = runner.given[layer.weight]
    if has_one_unit:
        units.unit[layer.weight] = 1 / spread.max()
        return
    units.unit[layer.weight] = _by_input(1 / spread, weight, layer.kind)
    if layer.bias is not None and is_centred:
        means = _by_input(mean, weight, layer.kind)
        units.means[layer.bias] = layer.weight, means, layer.kind == "transposed"
    distance = inputs.mean(0).abs()[varies] / inputs.std(0)[varies]
    units.note_distance(distance)
    units.is_even &= is_centred or bool(distance.max() < _FAR)


def _by_input(values: Tensor, weight: Tensor, kind: str) -> Tensor:
    """One value for each input channel, in a shape that broadcasts with the weight."""
    if weight.ndim == 1:
        return values
    if kind == "transposed":
        return values[:, None]
    groups = values.view(-1, weight.shape[1], *[1] * (weight.ndim - 2))
    return groups if len(groups) == 1 else groups.repeat_interleave(len(weight) // len(groups), 0)


def _standardise_outputs(
    units: Units, runner: Runner, theta: Parameters, rows: Tensor, usual: Tensor, spread: Tensor
) -> None:
    """An output layer is one whose result, when it is pushed far, moves an output by just as much.

    A softplus or the like may still follow it, so its units come from the pushes that take the
    outputs to their usual values, and to one spread above those.
    """
    base = _Watch(runner, theta, rows[:ROWS])
    step = 1e7 * float(base.outputs.nan_to_num(0, 0, 0).abs().max() + 1)
    last = _output_layers(runner, theta, rows[:ROWS], base, step)
    silent = {**theta, **{name: 0 * theta[name] for layer, _ in last for name in _names(layer)}}
    offsets: dict[str, Tensor] = {}

    def excess(name: str, share: Tensor, level: Tensor, push: Tensor) -> Tensor:
        outputs = _Watch(runner, silent, rows, offsets | {name: push}).outputs
        return torch.where(share.any(1), outputs.nanmean(0) - level, 0) @ share

    is_reached = torch.zeros(len(usual), dtype=torch.bool)
    for layer, feeds in reversed(sorted(last, key=lambda each: bool(each[0].bias))):  # noqa: C413
        name, share = _names(layer)[0], feeds / feeds.sum(0).clamp(min=1)
        size = torch.where(feeds.any(0), spread @ share, 1.0)
        offset, above = (
            _root(partial(excess, name, share, level), step * feeds.any(0).double(), size)
            for level in (usual, usual + spread)
        )
        unit, offset = torch.where(above > offset, above - offset, size), offset.nan_to_num(0)
        unit = unit if layer.bias else unit.hypot(offset)
        if layer.weight:
            weight = runner.given[layer.weight]
            shape = (-1,) if layer.kind == "transposed" else (-1, *[1] * (weight.ndim - 1))
            units.unit[layer.weight] = units.unit.get(layer.weight, 1) * unit.view(shape)
        if layer.bias:
            shape = runner.given[layer.bias].shape
            units.unit[layer.bias], units.offset[layer.bias] = unit.view(shape), offset.view(shape)
            offsets[name] = offset
        is_reached |= feeds.any(1)
    gap = usual - _Watch(runner, silent, rows, offsets).outputs.nanmean(0)
    is_far = (spread.log().abs() > math.log(_FAR)) | (gap.abs() > _FAR * spread.clamp(max=1))
    units.is_even &= not (is_far & ~is_reached).any() and bool((gap.abs() < _FAR * spread).all())
    units.reaches_target = not ((spread.hypot(gap) > _FAR**2) & ~is_reached).any()
    units.note_distance(usual.abs() / spread)


def _output_layers(
    runner: Runner, theta: Parameters, rows: Tensor, base: "_Watch", step: float
) -> list[tuple[_Layer, Tensor]]:
    """Each with a table (outputs, channels) of which channel feeds which output."""
    names = Counter(name for layer in base.layers for name in (layer.weight, layer.bias))
    found: list[tuple[_Layer, Tensor]] = []
    for layer in base.layers:
        if layer.kind not in _NEVER_LAST and all(names[name] == 1 for name in _names(layer)):
            pushes = _pushes(layer.width)
            pushed = _Watch(runner, theta, rows, {_names(layer)[0]: step * pushes}).outputs
            is_fed = (((pushed - base.outputs)[..., None] / step - pushes).abs() < 1e-5).all(0)
            found += [(layer, is_fed.double())] * bool(is_fed.any())
    return found


def _root(function: Callable[[Tensor], Tensor], start: Tensor, size: Tensor) -> Tensor:
    """Where each entry is 0 to within a sliver of `size`, or NaN. The slope at `start` is 1."""
    point, value, slope = start, function(start), torch.ones_like(start)
    for _ in range(_SECANT_STEPS):
        is_open = (value.abs() > 1e-9 * size) & (slope > 0)
        if not is_open.any():
            break
        moved = torch.where(is_open, point - value / slope, point)
        reached = function(moved)
        point, value, slope = moved, reached, (reached - value) / (moved - point)
    return torch.where(value.abs() < 0.01 * size, point, torch.nan)


def _names(layer: _Layer) -> list[str]:
    return [name for name in (layer.weight, layer.bias) if name]


def _pushes(width: int) -> Tensor:
    """A push for each channel, of which none is a simple multiple of another."""
    return math.sqrt(2) + torch.arange(width, dtype=torch.float64)


class _Watch(TorchFunctionMode):
    """The affine layers of one run. `pushes` are added to their results, by their first names."""

    def __init__(
        self, runner: Runner, theta: Parameters, rows: Tensor, pushes: Parameters | None = None
    ) -> None:
        super().__init__()
        self.layers: list[_Layer] = []
        self._pushes, self._follows_frozen = pushes or {}, runner.habits.is_split
        self._frozen = {id(value) for name, value in runner.given.items() if name not in theta}
        self._known = {id(value): (name, "product", value) for name, value in theta.items()}
        self._unbiased: dict[int, tuple[_Layer, Tensor]] = {}
        with self:
            self.outputs = runner.outputs(theta, rows)

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result, name = func(*args, **(kwargs or {})), getattr(func, "__name__", "")
        if name == "_weight_norm" and id(args[1]) in self._known and len(args[1]) == len(result):
            self._known[id(result)] = self._known[id(args[1])][0], "length", result
        elif (name == "t" or func == Tensor.T.__get__) and id(args[0]) in self._known:  # type: ignore[attr-defined]
            self._known[id(result)] = self._known[id(args[0])][0], "turned", result
        elif name in ("add", "__add__", "__radd__") and len(args) == 2:
            for product, bias in (args, args[::-1]):
                layer, _ = self._unbiased.get(id(product), (None, None))
                if layer and self._name(bias) and bias.numel() == layer.width:
                    layer.bias = self._name(bias)
        for layer in self._layers(name, args, kwargs or {}):
            if not _names(layer):
                continue
            if layer.kind not in _NEVER_LAST:
                layer.width = result.shape[layer.axis] if result.ndim == args[0].ndim else 1
                if (push := self._pushes.get(_names(layer)[0])) is not None:
                    shape = (-1, *[1] * (result.ndim - 2)) if layer.axis == 1 else (-1,)
                    result = result + push.view(shape)
                if layer.bias is None:
                    self._unbiased[id(result)] = layer, result
            layer.follows_frozen = self._follows_frozen
            self.layers.append(layer)
        self._follows_frozen |= any(id(each) in self._frozen for each in args)
        return result

    def _name(self, value: Any) -> str | None:
        return self._known.get(id(value), (None,))[0]

    def _layers(
        self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Iterator[_Layer]:
        def layer(x: Tensor, weight: Any, bias: Any, kind: str, axis: int = -1) -> _Layer:
            inputs = x.movedim(axis, -1).reshape(-1, x.shape[axis]).clone()
            return _Layer(inputs, self._name(weight), self._name(bias), kind, axis)

        kind = self._known.get(id(args[1]), (None, "product"))[1] if len(args) > 1 else None
        if name in ("linear", "conv1d", "conv2d", "conv3d") and kind:
            bias = args[2] if len(args) > 2 else kwargs.get("bias")
            kind = "transposed" if kind == "turned" else kind
            yield layer(args[0], args[1], bias, kind, -1 if name == "linear" else 1)
        elif name in ("matmul", "__matmul__", "mm") and self._name(args[1]) and args[1].ndim < 3:
            yield layer(args[0], args[1], None, "product" if kind == "turned" else "transposed")
        elif name.startswith("conv_transpose") and kind:
            yield layer(args[0], args[1], None, "spread", 1)
        elif name == "batch_norm" and "weight" in kwargs and args[1] is not None:
            x = torch.nn.functional.batch_norm(args[0], args[1], args[2], eps=kwargs["eps"])
            yield layer(x, kwargs["weight"], kwargs["bias"], "gain", 1)
        elif name in _LOOPS and isinstance(args[2], list):
            weights, has_biases, layers, *_, is_bidirectional, _ = args[2:]
            each = len(weights) // (layers * (1 + is_bidirectional))
            for first in (0, each)[: 1 + is_bidirectional]:
                yield layer(args[0], weights[first], has_biases and weights[first + 2], "loop")
        elif name.removesuffix("_cell") in _LOOPS and name.endswith("_cell"):
            yield layer(args[0], args[2], args[4] if len(args) > 4 else None, "loop")
