"""Copies of a user's module, and where its parameters are."""

import copy
import inspect
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from ppmodels.modules.closures import Rebinding


class Place(NamedTuple):
    """`owner` holds a parameter under `key`. A tied parameter has several places."""

    name: str
    owner: nn.Module
    key: str


def check_module(module: Any) -> None:
    if not isinstance(module, nn.Module):
        raise TypeError(f"Module takes an instance of torch.nn.Module, not {module!r}.")
    if any(isinstance(part, torch.jit.ScriptModule) for part in module.modules()):
        raise TypeError("Module cannot take TorchScript. Pass the module that it was made from.")
    try:
        (signature := inspect.signature(module.forward)).bind(None)
    except TypeError:
        raise TypeError(
            f"{type(module).__name__}.forward must take X alone, but it takes "
            f"{[*signature.parameters]}. Wrap it in a module that works out the others."
        ) from None
    for name, value in (*module.named_parameters(), *module.named_buffers()):
        if nn.parameter.is_lazy(value):
            continue
        if value.is_meta:
            raise ValueError(f"The module's {name!r} is on the meta device, and holds no values.")
        if value.layout == torch.strided and value.isnan().any():
            raise ValueError(f"The module's {name!r} holds NaN. Its training may have diverged.")


def copy_of(module: nn.Module) -> nn.Module:
    """A deep copy, even if the module keeps results of its last run, as `weight_norm` does."""
    copies: dict[int, Any] = {}  # of the tensors that `deepcopy` refuses
    for part in module.modules():
        for value in (*vars(part).values(), *part._buffers.values()):
            if isinstance(value, nn.UninitializedBuffer):
                copies[id(value)] = nn.UninitializedBuffer().to(value.device, value.dtype)
            elif isinstance(value, Tensor) and value.grad_fn is not None:
                copies[id(value)] = value.detach().clone()
    with torch.inference_mode(False):
        twin = copy.deepcopy(module, copies)
        Rebinding(copies).run()
    return twin


def to_float64(module: nn.Module) -> None:
    """`double` alone leaves out the tensors that are plain attributes."""
    for part in module.double().modules():
        for key, value in vars(part).items():
            if isinstance(value, Tensor) and value.is_floating_point():
                vars(part)[key] = value.double()


def packed(module: nn.Module) -> nn.Module:
    """For pickle, which refuses the classes that torch makes up for parametrized layers."""
    if not any(map(parametrize.is_parametrized, module.modules())):
        return module
    module = copy_of(module)
    for part in filter(parametrize.is_parametrized, module.modules()):
        part.__class__ = parametrize.type_before_parametrizations(part)
        # weight_norm's hook for old state dicts is a local function.
        part._load_state_dict_pre_hooks.clear()
    return module


def unpack(module: nn.Module) -> None:
    for part in filter(parametrize.is_parametrized, module.modules()):
        parametrize._inject_new_class(part)
        for name in part.parametrizations:  # type: ignore[union-attr]
            parametrize._inject_property(part, str(name))


def places_of(module: nn.Module) -> dict[str, list[Place]]:
    """Each parameter by its first name, as in `named_parameters`, with all of its places."""
    places: dict[int, list[Place]] = {}
    for path, owner in module.named_modules(remove_duplicate=False):
        for key, value in owner._parameters.items():
            if value is not None:
                name = f"{path}.{key}" if path else key
                places.setdefault(id(value), []).append(Place(name, owner, key))
    return {found[0].name: found for found in places.values()}
