"""What a failed Cholesky factorisation does inside a model."""

import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

Cholesky = Callable[..., Tensor]

_Failure = torch.linalg.LinAlgError  # type: ignore[attr-defined]


def nan_on_failure(*args: Any, **kwargs: Any) -> Tensor:
    """A failure must cost one chain's step, or one state of a sum, and not the run."""
    factor, failed = torch.linalg.cholesky_ex(*args, **kwargs)
    return torch.where(failed[..., None, None] == 0, factor, torch.nan)


def error_on_failure(*args: Any, **kwargs: Any) -> Tensor:
    """As in torch, for a model that catches the error. The tracer can follow this branch."""
    factor, failed = torch.linalg.cholesky_ex(*args, **kwargs)
    if failed.any():
        raise _Failure("linalg.cholesky: The input is not positive-definite.")
    return factor


class Rehearsal:
    """Notes where a run of a model factorises. With `fails_at`, that one call is made to fail."""

    def __init__(self, fails_at: int | None = None) -> None:
        self.fails_at, self.calls, self.has_failed = fails_at, 0, False
        self.first_calls: dict[Any, int] = {}  # for each stack of callers

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        self.calls += 1
        callers = tuple((frame.f_code, line) for frame, line in traceback.walk_stack(None))
        self.first_calls.setdefault(callers, self.calls)
        if self.calls == self.fails_at:
            self.has_failed = True
            raise _Failure("linalg.cholesky: The input is not positive-definite.")
        return nan_on_failure(*args, **kwargs)

    def finds_retry(self, run: Callable[[Cholesky], Any]) -> bool:
        """Whether the model carries on after a failure at any of the places that were noted."""
        for call in self.first_calls.values():
            with suppress(Exception):
                run(rehearsal := Rehearsal(call))
                if rehearsal.has_failed:
                    return True
        return False
