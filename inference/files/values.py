"""Python values as strict JSON. What JSON lacks is an object whose "$" names its kind."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .container import Arrays


class Unsavable(ValueError):
    """A value that is neither plain nor an array."""


def to_json(value: Any, arrays: Arrays, place: str = "") -> Any:
    """Arrays of numbers go into `arrays`, named by their place in the document."""

    def each(items: Any) -> list[Any]:
        return [to_json(item, arrays, f"{place}/{index}") for index, item in enumerate(items)]

    if isinstance(value, np.number | np.bool_) and value.dtype.kind in "biuf":
        value = value.item()
    match value:
        case float() if not math.isfinite(value):
            return {"$": "float", "value": repr(value)}
        case None | bool() | int() | float() | str():
            return value
        case bytes():
            return {"$": "bytes", "value": value.hex()}
        case list():
            return each(value)
        case tuple() | range():
            return {"$": "tuple", "value": each(value)}
        case Mapping() if all(isinstance(key, str) and key != "$" for key in value):
            return {key: to_json(item, arrays, f"{place}/{key}") for key, item in value.items()}
        case Mapping():
            return {"$": "dict", "value": each(map(list, value.items()))}
        case Tensor() if value.dtype != torch.bfloat16 and not value.is_complex():
            return {"$": "tensor", "value": _stored(value.detach().cpu().numpy(), arrays, place)}
        case np.ndarray() if value.dtype.kind in "biuf" and value.dtype.itemsize <= 8:
            return {"$": "array", "value": _stored(value, arrays, place)}
        case np.ndarray() if value.dtype.kind in "OUMm":
            flat = value.ravel().astype(np.int64) if value.dtype.kind in "Mm" else value.ravel()
            items = each(flat.tolist())
            return {"$": "items", "value": items, "dtype": value.dtype.str, "shape": value.shape}
    raise Unsavable(f"{value!r}, a {type(value).__name__}, cannot be saved (at {place[1:]}).")


def from_json(value: Any, arrays: Arrays) -> Any:
    if isinstance(value, list):
        return [from_json(item, arrays) for item in value]
    if not isinstance(value, dict):
        return value
    if "$" not in value:
        return {key: from_json(item, arrays) for key, item in value.items()}
    content = from_json(value["value"], arrays)
    match value["$"]:
        case "float":
            return float(content)
        case "bytes":
            return bytes.fromhex(content)
        case "tuple":
            return tuple(content)
        case "dict":
            return dict(content)
        case "tensor":
            return torch.tensor(arrays[content], device="cpu")
        case "array":
            return arrays[content].copy()
        case "items":
            items = np.fromiter(content, object, len(content))
            return items.astype(np.dtype(value["dtype"])).reshape(value["shape"])
    raise ValueError(f"unknown kind of value {value['$']!r}")


def is_savable(value: Any) -> bool:
    try:
        to_json(value, {})
    except Unsavable:
        return False
    return True


def _stored(array: NDArray[Any], arrays: Arrays, place: str) -> str:
    name = place[1:].encode("ascii", "backslashreplace").decode()
    while name in arrays:  # a key may hold a slash
        name += "'"
    arrays[name] = array.astype(array.dtype.newbyteorder("="), copy=False)
    return name
