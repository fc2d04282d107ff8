"""Run a function of one draw over many draws, in bounded memory."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_flatten, tree_map, tree_unflatten

from ..errors import FallbackWarning, warn
from .census import Census
from .chunks import at_once
from .draws import draw

_FILLS_AT_RANDOM = {"normal_", "uniform_", "exponential_", "cauchy_", "log_normal_", "bernoulli_"}


class _FreshNoise(TorchFunctionMode):
    """Distributions fill an empty tensor with noise; under vmap each row needs its own."""

    def __init__(self, row: Tensor) -> None:
        super().__init__()
        self.row = row

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func == Tensor.data.__get__:  # type: ignore[attr-defined]  # enumeration reads it
            return args[0].detach()
        if func is torch.binomial:  # its vmap rule needs both parameters to vary by row
            args = [x + self.row.new_zeros((), dtype=x.dtype) for x in args]
        if getattr(func, "__name__", "") in _FILLS_AT_RANDOM and not args[0].requires_grad:
            own = func(
                self.row.new_empty(args[0].shape, dtype=args[0].dtype), *args[1:], **(kwargs or {})
            )
            args[0].fill_(torch.nan)  # so that code which ignores the result cannot go unnoticed
            return own
        return func(*args, **(kwargs or {}))


draw_from = draw  # TEMP


def vectorised(function: Callable[..., Any], *batched: Any) -> Any:
    """Map over the first axis of tensors, or of dicts and tuples of them, and stack the results."""
    try:
        return torch.vmap(function)(*batched)
    except RuntimeError as error:  # vmap refuses control flow; any other error recurs in the loop
        reason = str(error).split(". ")[0]
    leaves, layout = tree_flatten(batched)
    results = [function(*tree_unflatten(each, layout)) for each in zip(*leaves, strict=True)]
    warn(f"The model cannot be vectorised ({reason}), so a slow loop runs it.", FallbackWarning)
    return tree_map(lambda *parts: torch.stack(parts), *results)


def map_rows(function: Callable[[Tensor], dict[str, Tensor]], rows: Tensor) -> dict[str, Tensor]:
    """Stack `function(row)` over the rows: by `vmap`, in chunks, or one at a time if that fails."""

    def with_fresh_noise(row: Tensor) -> dict[str, Tensor]:
        with _FreshNoise(row):
            return function(row)

    with torch.no_grad():
        with Census() as census:
            first = function(rows[0])
        results = {name: x.new_empty((len(rows), *x.shape)) for name, x in first.items()}
        chunk = at_once(census.largest)
        batched = torch.vmap(with_fresh_noise, randomness="different")
        # vmap refuses control flow and some operations. A real fault is raised again below.
        with suppress(Exception), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "There is a performance drop")
            for start in range(0, len(rows), chunk):
                part = slice(start, start + chunk)
                for name, x in batched(rows[part]).items():
                    results[name][part] = x
            if not any(x.isnan().any() for x in results.values()):
                return results
        irregular: set[str] = set()
        for k, row in enumerate(rows):
            found = function(row)
            irregular |= found.keys() ^ results.keys()
            for name in found.keys() - irregular:
                if found[name].shape == first[name].shape:
                    results[name][k] = found[name]
                else:
                    irregular.add(name)
    if irregular:
        warn(
            f"The sites {sorted(irregular)} are left out, since they appear in only some draws, "
            "or change shape.",
        )
    return {name: x for name, x in results.items() if name not in irregular}
