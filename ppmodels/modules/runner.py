"""A private copy of a module, run as a function of its trainable parameters."""

import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import _get_current_function_mode_stack

from ppmodels.inference.model.chunks import at_once
from ppmodels.inference.model.promotion import Promotion
from ppmodels.modules.copies import copy_of, places_of
from ppmodels.modules.outputs import Unsquashed, as_table, main_output
from ppmodels.modules.splitting import Split

Parameters = Mapping[str, Tensor]
Result = TypeVar("Result")


@dataclass(frozen=True)
class Habits:
    """How one module has to be run. `survey` finds them."""

    shape: tuple[int, ...]  # of a row
    trainable: tuple[str, ...] = ()
    takes_integers: bool = False
    symbols: int | None = None  # the size of the embedding, if x goes straight to one
    needs_two_rows: bool = False  # as after a bare `squeeze()`
    values: int = 1  # that a run makes for one row
    is_single: bool = False  # whether the frozen front runs in float32
    is_split: bool = False
    squash: int | None = None  # which call of softmax or sigmoid turns the logits to probabilities
    gives_probabilities: bool = False  # in some other way


class Runner:
    """The copy is in evaluation mode, so dropout is off and the buffers are constants."""

    def __init__(self, module: nn.Module, habits: Habits) -> None:
        self.module, self._lock = copy_of(module).cpu(), threading.RLock()
        self.module.eval()
        for part in self.module.modules():
            part._backward_hooks.clear()
            part._backward_pre_hooks.clear()
            if isinstance(part, nn.Embedding | nn.EmbeddingBag):
                part.sparse = False
            if (uncompiled := part._modules.get("_orig_mod")) is not None:  # of torch.compile
                vars(part)["forward"] = uncompiled.__call__
        self.places = places_of(self.module)
        self.given = {name: value.detach() for name, value in self.module.named_parameters()}
        self._put(self.given)
        self.adopt(habits)

    def adopt(self, habits: Habits) -> None:
        self.habits, self._split = habits, None
        if habits.is_split:
            trainable = {name: self.given[name] for name in habits.trainable}
            with self.precision():
                self._split = Split(self.module, trainable, self.ones)

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32 if self.habits.is_single else torch.float64

    def precision(self) -> Promotion:
        return Promotion(self.dtype, torch.device("cpu"))

    def ones(self, rows: int) -> Tensor:
        return self._as_input(torch.ones(rows, *self.habits.shape))

    def features(self, x: Tensor) -> Tensor:
        """(rows, features): what the frozen front makes of x, or else x itself."""
        if self._split is None:
            return x.flatten(1)
        table, done = torch.empty(0), 0
        with self._lock, torch.no_grad(), self.precision():
            for rows in x.split(at_once(self.habits.values // 4)):
                part = self._split.front(self._as_input(self._enough(rows)), self.dtype)
                table = table if done else part.new_empty(len(x), part.shape[1])
                table[done : done + len(rows)] = part[: len(rows)]
                done += len(rows)
        return table

    def outputs(self, parameters: Parameters, features: Tensor) -> Tensor:
        """(rows, outputs). For classes they are logits."""
        habits, enough = self.habits, self._enough(features)
        unsquashed = nullcontext() if habits.squash is None else Unsquashed(habits.squash)
        with self._holding(parameters), _promoted_to(parameters), unsquashed:
            if self._split is None:
                outputs = main_output(self.module(self._as_input(enough)))
            else:
                outputs = self._split.rest(parameters, enough)
        outputs = as_table(outputs, len(enough))[: len(features)]
        if not habits.gives_probabilities:
            return outputs
        if outputs.shape[1] == 1:
            outputs = torch.cat([1 - outputs, outputs], 1)
        return outputs.clamp(min=1e-30).log()

    def _enough(self, x: Tensor) -> Tensor:
        return torch.cat([x, x]) if self.habits.needs_two_rows and len(x) == 1 else x

    def _as_input(self, x: Tensor) -> Tensor:
        """A copy, since the module may write into it. The promotion in force sets the precision."""
        dtype = torch.int64 if self.habits.takes_integers else torch.float64
        x = x.reshape(len(x), *self.habits.shape)
        return x.to(dtype, copy=True, memory_format=torch.contiguous_format)

    @contextmanager
    def _holding(self, parameters: Parameters) -> Iterator[None]:
        with self._lock:
            self._put(parameters)
            try:
                yield
            finally:
                self._put({name: self.given[name] for name in parameters})

    def _put(self, parameters: Parameters) -> None:
        for name, value in parameters.items():
            for _, owner, key in self.places[name]:
                owner._parameters[key] = value  # type: ignore[assignment]


def _promoted_to(parameters: Parameters) -> AbstractContextManager[Any]:
    """Inference has chosen a precision already. Other callers get that of the parameters."""
    if any(isinstance(mode, Promotion) for mode in _get_current_function_mode_stack()):
        return nullcontext()
    like = next(iter(parameters.values()))
    return Promotion(like.dtype, like.device)


def apart(function: Callable[[], Result]) -> Result:
    """Run it outside any trace, vmap, promotion or `no_grad`, each of which binds one thread."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()
