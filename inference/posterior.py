"""The result of inference."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor


@dataclass
class Posterior:
    samples: dict[str, Tensor]
    backend: str
    diagnostics: dict[str, Any] = field(default_factory=dict)
