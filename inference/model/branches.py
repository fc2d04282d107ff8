"""Let a function under `vmap` branch in Python, by running it down each path that rows take."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch as functorch
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

from ..errors import NotTraceable

_MOST_PATHS = 64


class _OnePath(TorchFunctionMode):
    """Answers Python's questions as the first of some rows would, and drops those that differ."""

    def __init__(self, rows: Tensor) -> None:
        super().__init__()
        self.rows, self.level = rows, 0

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name == "allclose":
            return bool(self._answer(torch.isclose(*args, **kwargs).all()))
        if name == "equal":
            return args[0].shape == args[1].shape and bool(self._answer(torch.eq(*args).all()))
        if name in ("__bool__", "__index__", "item", "__format__") and self._varies(args[0]):
            if name == "__format__":  # the message of an assertion, made before it is needed
                return "a value"
            if name == "item" and args[0].is_floating_point():
                return args[0].detach().reshape(())
            return self._answer(args[0] != 0 if name == "__bool__" else args[0]).item()
        if name in ("__getitem__", "__setitem__") and self._is_mask(args[1]):
            args = [args[0], self._answer(args[1]), *args[2:]]
        if name in ("empty", "new_empty") or (name == "new" and isinstance(args[-1], torch.Size)):
            blank = func(*args, **kwargs)  # a sampler fills it in place, differently in each row
            if not functorch.is_functorch_wrapped_tensor(blank):
                blanks = blank.new_empty(len(self.rows), *blank.shape)
                return functorch._add_batch_dim(blanks, 0, self.level)
            return blank
        return func(*args, **kwargs)

    def _varies(self, x: Tensor) -> bool:
        return functorch.is_batchedtensor(x) and functorch.maybe_get_level(x) == self.level

    def _is_mask(self, index: Any) -> bool:
        return isinstance(index, Tensor) and index.dtype == torch.bool and self._varies(index)

    def _answer(self, question: Tensor) -> Tensor:
        if not self._varies(question):
            return question
        answers = functorch._remove_batch_dim(question, self.level, len(self.rows), 0)
        with temporarily_clear_interpreter_stack():
            answer = answers[self.rows][0]
            agree = (answers == answer).reshape(len(answers), -1).all(1).cpu()
            self.rows = self.rows & agree
            if not agree.all():  # from here on, each path has random numbers of its own
                first = int(agree.int().argmax())
                torch.default_generator.manual_seed(int(torch.randint(2**62, ())) + first)
        return answer


def by_paths(function: Callable[..., Any]) -> Callable[..., Any]:
    """`vmap` of the function. Every run takes all the rows, and those on its path keep its result.

    The runs start from one random state: a row that drew again would favour the common branch.
    """

    def on_all(*batched: Tensor) -> Any:
        waiting, state = torch.ones(len(batched[0]), dtype=torch.bool), torch.get_rng_state()
        merged = None
        for _ in range(_MOST_PATHS):
            torch.set_rng_state(state)
            result, rows = _down_one_path(function, batched, waiting)
            merged = result if merged is None else _merged(merged, result, rows)
            if not (waiting := waiting & ~rows).any():
                return merged
        raise NotTraceable("Python branches on its values in too many ways")

    return on_all


def _down_one_path(
    function: Callable[..., Any], batched: Sequence[Tensor], rows: Tensor
) -> tuple[Any, Tensor]:
    path = _OnePath(rows)

    def followed(*one: Tensor) -> Any:
        path.level = functorch.current_level()
        with path:
            return function(*one)

    return torch.vmap(followed, randomness="different")(*batched), path.rows


def _merged(earlier: Any, latest: Any, rows: Tensor) -> Any:
    def merge(old: Tensor, new: Tensor) -> Tensor:
        if old.shape != new.shape:
            raise NotTraceable("the shape of a result depends on a branch")
        return torch.where(rows.view(-1, *[1] * (new.ndim - 1)).to(new.device), new, old)

    try:
        return tree_map(merge, earlier, latest)
    except ValueError:
        raise NotTraceable("its sites depend on a branch") from None
