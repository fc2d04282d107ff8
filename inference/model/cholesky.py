"""What a failed Cholesky factorisation does inside a model."""

from typing import Any

import torch
from torch import Tensor

from .callers import model_may_catch


def cholesky(*args: Any, **kwargs: Any) -> Tensor:
    """A failure gives NaN, and so costs one chain's step, or one state of a sum, and not the run.

    If the model may catch it, it is an error as in torch. The tracer can follow that branch.
    """
    factor, failed = torch.linalg.cholesky_ex(*args, **kwargs)
    if not model_may_catch():
        return torch.where(failed[..., None, None] == 0, factor, torch.nan)
    if failed.any():
        raise torch.linalg.LinAlgError(  # type: ignore[attr-defined]
            "linalg.cholesky: The input is not positive-definite."
        )
    return factor
