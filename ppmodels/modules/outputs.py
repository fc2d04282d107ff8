"""From whatever a module returns to a table of outputs, one row for each row of x."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

_SQUASHES = {"softmax", "sigmoid", "special_expit", "special_softmax"}


def main_output(returned: Any) -> Tensor:
    """A tensor itself, the "logits" of a mapping or an object, or the first of a tuple."""
    if isinstance(returned, Mapping):
        only = [*returned.values()] if len(returned) == 1 else [None]
        found = returned.get("logits", only[0])
    elif isinstance(returned, tuple | list) and returned and not hasattr(returned, "logits"):
        found = returned[0]
    else:
        found = returned if isinstance(returned, Tensor) else getattr(returned, "logits", None)
    if not isinstance(found, Tensor):
        keys = f" with the keys {list(returned)}" if isinstance(returned, Mapping) else ""
        raise TypeError(
            "The module must return a tensor, a tuple that begins with one, or a dict with the key "
            f"'logits', but it returns a {type(returned).__name__}{keys}."
        )
    return found


def as_table(outputs: Tensor, rows: int) -> Tensor:
    """(rows, outputs). Axes of length one may be missing or left over."""
    has_rows = rows == 1 or outputs.shape[:1] == (rows,)
    if not has_rows or sum(length > 1 for length in outputs.shape) > 1 + (rows > 1):
        raise ValueError(
            f"For {rows} rows the module must return the shape ({rows}, outputs), but it returns "
            f"{tuple(outputs.shape)}. Pool or flatten its other axes, and keep the rows first."
        )
    return outputs.reshape(rows, -1)


class Unsquashed(TorchFunctionMode):
    """Counts the calls of softmax and sigmoid, and leaves out the one numbered `skipped`.

    The logarithm of a probability that has rounded to 0 or 1 would not give its logit back.
    """

    def __init__(self, skipped: int | None) -> None:
        super().__init__()
        self.skipped, self.calls = skipped, 0

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if args and getattr(func, "__name__", "") in _SQUASHES:
            self.calls += 1
            if self.calls == self.skipped:
                return args[0]
        return func(*args, **(kwargs or {}))
