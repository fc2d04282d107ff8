"""Classes: q(c|x) = softmax(outputs)."""

from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Distribution

from ppmodels.process.likelihood import Likelihood
from ppmodels.process.sizes import Sizes, Theta


class Categorical(Likelihood):
    task = "classify"

    def outputs(self, sizes: Sizes) -> int:
        assert sizes.classes is not None
        return 1 if sizes.classes == 2 else sizes.classes

    def head(self, outputs: Tensor, theta: Theta, hidden: Tensor) -> Distribution:
        return dist.Categorical(logits=for_each_class(outputs))

    def fisher(self, head: Any) -> list[Tensor]:
        roots = (0.5 * head.logits.detach()).exp()
        if head.param_shape[-1] == 2:
            return [roots.prod(-1) * head.logits.diff().flatten()]
        return [roots * head.logits]

    def summary(self, head: Any) -> Tensor:
        """The log probability of each class."""
        if not isinstance(head, torch.distributions.Categorical):
            raise TypeError(f"For classes the head must be a Categorical, not {head}.")
        return head.logits

    def linearised(self, head: Any) -> list[Tensor]:
        """Each class's logit less the first's."""
        logits = head.logits.clamp(min=-1e6)  # a class that is ruled out must not make a NaN
        return [logits[..., 1:] - logits[..., :1]]


def for_each_class(outputs: Tensor) -> Tensor:
    """One output stands for two classes, of which the first has logit 0."""
    if outputs.shape[-1] > 1:
        return outputs
    return torch.cat([torch.zeros_like(outputs), outputs], dim=-1)
