"""A run's own copy of the data that its model is called with."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils._pytree import tree_any, tree_map_only

from .joint import LogJoint


def joint_on_copies(
    model: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any] | None
) -> LogJoint:
    """A run predicts, goes on and is saved with its data, so later edits must not reach them."""
    named = {name: _copied(x) for name, x in (kwargs or {}).items()}
    return LogJoint(model, [_copied(x) for x in args], named)


def _copied(argument: Any) -> Any:
    """An array, or the dicts and lists that hold arrays. Any other object is left to the user."""
    if not tree_any(_is_data, argument):
        return argument
    return tree_map_only(
        _is_data, lambda x: x.clone() if isinstance(x, Tensor) else x.copy("K"), argument
    )


def _is_data(x: Any) -> bool:
    return isinstance(x, np.ndarray) or (type(x) is Tensor and not x.requires_grad)
