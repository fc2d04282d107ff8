"""A torch module as its tensors and, if it is made of standard layers, as their arguments."""

import inspect
from collections import OrderedDict
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from ppmodels.inference.files.values import is_savable
from ppmodels.modules.copies import copy_of
from ppmodels.saving.errors import WrongProcess

Record = dict[str, Any]

_IN_EACH_DIMENSION = (
    *("Conv", "ConvTranspose", "MaxPool", "AvgPool", "LPPool", "AdaptiveMaxPool"),
    *("AdaptiveAvgPool", "BatchNorm", "InstanceNorm", "Dropout", "ZeroPad", "ConstantPad"),
    *("ReflectionPad", "ReplicationPad", "CircularPad"),
)
_OTHERS = (
    *("Sequential", "Identity", "Flatten", "Unflatten", "Linear", "Embedding", "EmbeddingBag"),
    *("LayerNorm", "GroupNorm", "RMSNorm", "Dropout", "AlphaDropout", "Upsample", "ReLU", "ReLU6"),
    *("LeakyReLU", "PReLU", "ELU", "SELU", "CELU", "GELU", "SiLU", "Mish", "GLU", "Softplus"),
    *("Softsign", "Tanh", "Hardtanh", "Sigmoid", "Hardsigmoid", "Hardswish", "LogSigmoid"),
    *("Softmax", "LogSoftmax"),
)
# The only classes that a file can name.
LAYERS: dict[str, type[nn.Module]] = {
    name: getattr(nn, name)
    for name in (*_OTHERS, *(f"{kind}{n}d" for kind in _IN_EACH_DIMENSION for n in (1, 2, 3)))
}


def describe_module(module: nn.Module) -> Record:
    """`layers` is None if they alone would not give this very module."""
    tensors = _tensors(module)
    record = {
        "class": type(module).__name__,
        "layers": None,
        "tensors": {name: _storable(value) for name, value in tensors.items()},
        "trainable": [name for name, value in tensors.items() if value.requires_grad],
        "bfloat16": [name for name, value in tensors.items() if value.dtype == torch.bfloat16],
    }
    with suppress(LookupError, TypeError, ValueError):
        whole = record | {"layers": _layers(module)}
        if is_savable(whole["layers"]) and _traits(rebuild_module(whole)) == _traits(module):
            return whole
    return record


def rebuild_module(record: Record) -> nn.Module:
    with torch.device("meta"):  # so nothing is allocated, and no random number is drawn
        module = _built(record["layers"])
    _check_tensors(module, record)
    for name, value in _saved_tensors(record).items():
        path, _, key = name.rpartition(".")
        owner = module.get_submodule(path)
        is_trainable = name in record["trainable"]
        setattr(
            owner, key, nn.Parameter(value, is_trainable) if key in owner._parameters else value
        )
    return module.eval()


def with_saved_tensors(module: nn.Module, record: Record) -> nn.Module:
    """A copy of the caller's module, which keeps its code but none of its values."""
    module, tensors = copy_of(module).cpu(), _saved_tensors(record)
    for path, part in module.named_modules():  # a table that it makes on its first run
        for key, value in vars(part).items():
            if value is None:
                vars(part)[key] = tensors.get(f"{path}.{key}".removeprefix("."))
    _check_tensors(module, record)
    for name, own in _tensors(module).items():
        saved = tensors[name]
        if nn.parameter.is_lazy(own):
            own.materialize(saved.shape)  # type: ignore[attr-defined]
        own.requires_grad_(False).data = saved
        own.requires_grad_(name in record["trainable"])
    return module


def _tensors(module: nn.Module) -> dict[str, Tensor]:
    """The parameters, all the buffers, and the tensors that are plain attributes."""
    found = {**dict(module.named_parameters()), **dict(module.named_buffers())}
    seen = set(map(id, found.values()))
    for path, part in module.named_modules():
        for key, value in vars(part).items():
            if isinstance(value, Tensor) and id(value) not in seen:
                found[f"{path}.{key}".removeprefix(".")] = value
    return {name: value for name, value in found.items() if _fits_a_file(value)}


def _fits_a_file(value: Tensor) -> bool:
    """Any other is left to the check of the module's outputs."""
    return nn.parameter.is_lazy(value) or (value.layout == torch.strided and not value.is_complex())


def _storable(value: Tensor) -> Tensor:
    return value.detach().to("cpu", torch.float32 if value.dtype == torch.bfloat16 else None)


def _saved_tensors(record: Record) -> dict[str, Tensor]:
    tensors = record["tensors"]
    return tensors | {name: tensors[name].bfloat16() for name in record["bfloat16"]}


def _check_tensors(module: nn.Module, record: Record) -> None:
    own, saved, given = _tensors(module), record["tensors"], type(module).__name__
    for name in (name for name in saved if name not in own):
        raise WrongProcess(f"its {record['class']} had {name!r}, which the given {given} lacks.")
    for name, value in own.items():
        if name not in saved:
            raise WrongProcess(f"the given {given} has {name!r}, which the saved module lacked.")
        if not nn.parameter.is_lazy(value) and value.shape != saved[name].shape:
            raise WrongProcess(
                f"{name!r} has the shape {tuple(saved[name].shape)} in the file, but "
                f"{tuple(value.shape)} in the given {given}."
            )


def _layers(module: Any) -> Record:
    kind = type(module).__name__
    if LAYERS[kind] is not type(module):
        raise TypeError(f"{kind} is not torch's own.")
    if kind == "Sequential":
        return {"kind": kind, "parts": {k: _layers(part) for k, part in module._modules.items()}}
    names = inspect.signature(type(module)).parameters
    arguments = {name: value for name, value in vars(module).items() if name in names}
    if "bias" in names and module.bias is None and getattr(module, "weight", None) is not None:
        arguments["bias"] = False
    return {"kind": kind, "arguments": arguments}


def _built(layers: Record) -> nn.Module:
    if layers["kind"] == "Sequential":
        return nn.Sequential(OrderedDict({k: _built(part) for k, part in layers["parts"].items()}))
    if "device" in layers["arguments"]:
        raise ValueError("A layer cannot name its device.")
    return LAYERS[layers["kind"]](**layers["arguments"])


def _traits(module: nn.Module) -> list[Any]:
    """All that may bear on its outputs but its tensors. A hook or a patched method shows here."""
    ignored = {"training", "_parameters", "_buffers", "_modules"}
    return [
        (path, type(part), {k: v for k, v in vars(part).items() if k not in ignored})
        for path, part in module.named_modules(remove_duplicate=False)
    ]
