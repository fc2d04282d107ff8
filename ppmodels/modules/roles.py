"""What each parameter does, and so where its prior lies and how wide it is."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from ppmodels.modules.copies import Place
from ppmodels.modules.runner import Runner
from ppmodels.modules.survey import shaken

_GAIN_SPREAD = 0.2
_TRANSPOSED = nn.ConvTranspose1d | nn.ConvTranspose2d | nn.ConvTranspose3d
_PRODUCT_LAYERS = nn.Linear | nn.Bilinear | nn.modules.conv._ConvNd | nn.MultiheadAttention
_PRODUCT_LAYERS |= nn.RNNBase | nn.RNNCellBase
_NORMS = nn.modules.batchnorm._NormBase | nn.LayerNorm | nn.GroupNorm | nn.RMSNorm
_PRODUCTS = {"linear", "bilinear", "matmul", "__matmul__", "__rmatmul__", "mm", "bmm", "mv", "dot"}
_PRODUCTS |= {"addmm", "baddbmm", "einsum", "tensordot"}
_PRODUCTS |= {f"conv{kind}{axes}d" for kind in ("", "_transpose") for axes in (1, 2, 3)}


class Role(NamedTuple):
    """The prior N(centre, (scale × spread)²). A bias has no scale."""

    spread: float = 1.0
    centre: float = 0.0
    has_scale: bool = True


BIAS = Role(has_scale=False)


def roles_of(runner: Runner, features: Tensor) -> dict[str, Role]:
    """A tied parameter takes the narrowest of its priors."""
    theta = shaken(runner)
    with torch.no_grad(), _FanIns(theta) as used:
        runner.outputs(theta, features)
    roles = {}
    for name in runner.habits.trainable:
        value = runner.given[name]
        known = [_in_a_layer(runner.module, place, value) for place in runner.places[name]]
        if name in used.fan_ins and not any(role and role.centre for role in known):
            is_bare = None in known or isinstance(runner.places[name][0].owner, nn.Embedding)
            known += [_weight(used.fan_ins[name])] * is_bare
        roles[name] = min(filter(None, known), default=_elementwise(value))
    return roles


def padding_rows(runner: Runner) -> dict[str, int]:
    """The row of each embedding that training leaves alone."""
    return {
        name: owner.padding_idx
        for name in runner.habits.trainable
        for _, owner, _ in runner.places[name]
        if isinstance(owner, nn.Embedding | nn.EmbeddingBag) and owner.padding_idx is not None
    }


def _weight(fan_in: float) -> Role:
    return Role(1 / math.sqrt(max(fan_in, 1)))


def _elementwise(value: Tensor) -> Role:
    """A gain or a temperature begins with all its entries equal, and is centred there."""
    first = float(value.flatten()[0])
    return Role(_GAIN_SPREAD, first) if first and (value == first).all() else Role()


def _in_a_layer(module: nn.Module, place: Place, value: Tensor) -> Role | None:
    """None if the parameter is not one that torch's own layers have."""
    name, owner, key = place
    is_length = key in ("weight_g", "original0")
    kinds = [
        type(part).__name__ for part in (*owner.children(), *owner._forward_pre_hooks.values())
    ]
    if any(kind.endswith("SpectralNorm") for kind in kinds) and not key.startswith("bias"):
        raise ValueError(
            f"{name!r} is under spectral_norm, whose estimate holds only for its present value. "
            "Freeze it, or remove the norm: the prior keeps the weights small."
        )
    if isinstance(owner, nn.utils.parametrize.ParametrizationList):
        *path, _, key, _ = name.split(".")
        owner = module.get_submodule(".".join(path))
    if getattr(owner, "max_norm", None) is not None:
        raise ValueError(f"max_norm overwrites {name!r} as it runs. Freeze it, or leave that out.")
    layers = _PRODUCT_LAYERS | _NORMS | nn.Embedding | nn.EmbeddingBag | nn.PReLU
    if not isinstance(owner, layers) or not {"weight", "bias"} & set(key.split("_")):
        return None
    if "bias" in key:
        return BIAS
    if is_length or isinstance(owner, _NORMS):
        return Role(_GAIN_SPREAD, 1.0)
    if isinstance(owner, nn.PReLU):
        return Role(_GAIN_SPREAD, 0.25)
    if isinstance(owner, _TRANSPOSED):  # a stride spreads each input over more outputs
        taps = math.prod(
            max(k / s, 1) for k, s in zip(owner.kernel_size, owner.stride, strict=True)
        )
        return _weight(owner.in_channels // owner.groups * taps)
    return _weight(value[0].numel() if isinstance(owner, _PRODUCT_LAYERS) else 1)


class _FanIns(TorchFunctionMode):
    """For each parameter that enters a sum of products, the most terms that such a sum has."""

    def __init__(self, theta: dict[str, Tensor]) -> None:
        super().__init__()
        self.fan_ins: dict[str, float] = {}
        self._sources = {id(value): (name, value) for name, value in theta.items()}

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        arguments = args, kwargs or {}
        result = func(*args, **arguments[1])
        tensors = [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, Tensor)]
        own = [tensor for tensor in tensors if id(tensor) in self._sources]
        if getattr(func, "__name__", "") in _PRODUCTS:
            for tensor in own:
                name, _ = self._sources[id(tensor)]
                terms = _with_ones(func, arguments, None) - _with_ones(func, arguments, tensor)
                self.fan_ins[name] = max(terms, self.fan_ins.get(name, 1))
        elif len(own) == 1 and isinstance(result, Tensor):
            is_masked = result.shape == own[0].shape
            if is_masked or len(tensors) == 1:  # or transposed, say
                self._sources.setdefault(id(result), (self._sources[id(own[0])][0], result))
        return result


def _with_ones(func: Any, arguments: Any, but: Tensor | None) -> float:
    """The mean result when one tensor is all zeros, and the others are all ones."""
    args, kwargs = tree_map_only(
        Tensor, lambda x: torch.full(x.shape, float(x is not but), dtype=torch.float64), arguments
    )
    return float(func(*args, **kwargs).mean())
