"""What a module keeps of its last run, such as its input or an attention map."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ppmodels.modules.copies import copy_of
from ppmodels.modules.runner import Habits, Runner

_TORCH_OWN = {*vars(nn.Module()), "_flat_weights"}


def find_leftovers(module: nn.Module, habits: Habits, x: Tensor) -> list[str]:
    """The attributes that a run sets, and whose earlier values do not bear on its outputs."""
    runner = Runner(module, replace(habits, is_split=False))
    theta = {name: runner.given[name].to(runner.dtype) for name in habits.trainable}
    module, found = runner.module, []

    def run() -> Tensor:
        with torch.no_grad(), runner.precision():
            return runner.outputs(theta, x)

    before = {name: _tensors_in(home[key]) for name, home, key in _places(module)}
    with suppress(Exception):  # some are set only in training, which need not work on these rows
        module.train()
        run()
    module.eval()
    expected = run()
    for name, home, key in list(_places(module)):
        value, is_buffer = home[key], "_buffers" not in home
        was_set = [*map(id, _tensors_in(value))] != [*map(id, before.get(name, []))]
        if not _tensors_in(value) or (is_buffer and not was_set):
            continue
        home[key] = _blank(value)
        with suppress(Exception):  # it is needed
            is_same = torch.allclose(run(), expected, 0, 0, equal_nan=True)
            if is_same and (was_set or _tensors_in(home[key])):
                found.append(name)
        home[key] = value
    return found


def without_leftovers(module: nn.Module, names: Iterable[str]) -> nn.Module:
    """A copy in which they are blank, or the module itself if it holds none."""
    names = set(names)
    if not any(name in names and _tensors_in(home[key]) for name, home, key in _places(module)):
        return module
    module = copy_of(module)
    for name, home, key in list(_places(module)):
        if name in names:
            home[key] = _blank(home[key])
    return module


def _places(module: nn.Module) -> Iterator[tuple[str, dict[str, Any], str]]:
    """Each buffer and plain attribute, with the dict that holds it and its key there."""
    for path, part in module.named_modules():
        for home in (vars(part), part._buffers):
            for key in (key for key in home if key not in _TORCH_OWN):
                yield f"{path}.{key}".removeprefix("."), home, key


def _tensors_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


def _blank(value: Any) -> Any:
    if isinstance(value, list | dict):
        (value := value.copy()).clear()
        return value
    return None
