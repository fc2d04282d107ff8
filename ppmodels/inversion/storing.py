"""A guide as a document of plain values and arrays, in the library's one kind of file."""

from collections.abc import Callable, Mapping
from dataclasses import fields, is_dataclass, replace
from pathlib import Path
from typing import Any

from torch import Tensor

from ppmodels.inference.files import container
from ppmodels.inference.files.values import from_json, to_json
from ppmodels.inversion.causes import Cause, Coordinate
from ppmodels.inversion.chain import Chain
from ppmodels.inversion.effects import Effects, Familiar, Group
from ppmodels.inversion.factors import Factor
from ppmodels.inversion.pooling import Bank, Pooling
from ppmodels.inversion.supports import Limits
from ppmodels.inversion.warps import Warp

FORMAT = container.Format("guide", 1)
# The names of these classes and of their fields are part of the format.
_PARTS = {
    part.__name__: part
    for part in (Bank, Cause, Coordinate, Effects, Factor, Familiar, Group, Limits, Pooling, Warp)
}


def write(path: Path, effects: Effects, chain: Chain, facts: dict[str, Any]) -> None:
    unsaved: Any = dict.fromkeys(effects.functions)
    parts = {"effects": replace(effects, functions=unsaved), "causes": chain.causes}
    arrays: container.Arrays = {}
    document = to_json(_plain(parts | {"factors": chain.factors, "facts": facts}), arrays)
    container.write(path, FORMAT, document, arrays)


def read(
    path: Path, summary: Callable[[Tensor], Any] | Mapping[str, Any] | None
) -> tuple[Effects, Chain, dict[str, Any]]:
    document, arrays, _ = container.read(path, FORMAT)
    try:
        parts = _built(from_json(document, arrays))
        effects, facts = parts["effects"], parts["facts"]
        chain = Chain(parts["causes"], parts["factors"], None)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise ValueError(
            f"{path} does not follow the format of a saved guide, although its checksum is right "
            f"({type(error).__name__}: {error}). Was it written by another program?"
        ) from error
    for name in effects.functions:
        function = summary.get(name) if isinstance(summary, Mapping) else summary
        if not callable(function):
            raise ValueError(
                f"This guide summarises {name!r} by a function of yours, and a file holds no code. "
                "Pass it again: pp.Guide.load(path, summary=...)."
            )
        effects.functions[name] = function
    return effects, chain, facts


def _plain(value: Any) -> Any:
    """Each part becomes a list: its class's name, and its fields."""
    if type(value) in _PARTS.values():
        names = [field.name for field in fields(value)] if is_dataclass(value) else value._fields
        return [type(value).__name__, {name: _plain(getattr(value, name)) for name in names}]
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return tuple(map(_plain, value)) if isinstance(value, tuple | list) else value


def _built(value: Any) -> Any:
    if isinstance(value, list):
        return _PARTS[value[0]](**_built(value[1]))
    if isinstance(value, dict):
        return {key: _built(item) for key, item in value.items()}
    return tuple(map(_built, value)) if isinstance(value, tuple) else value
