"""The likelihood of a process that writes its own head for a continuous c, and declares none."""

import math
from typing import Any

import torch
from torch import Tensor, distributions

from ppmodels.likelihoods.closed_form import ClosedForm
from ppmodels.likelihoods.multivariate_normal import MultivariateNormal
from ppmodels.likelihoods.normal import Normal
from ppmodels.process.likelihood import Likelihood


class _HeavyTailed(Likelihood):
    """Student's t, and the Cauchy. The centre is the prediction even where there is no mean."""

    def summary(self, head: Any) -> Tensor:
        each = _each(head)
        df = getattr(each, "df", torch.ones_like(each.loc))
        ratio = torch.where(df > 2, df / (df - 2), math.inf)
        return torch.stack([each.loc, each.scale * ratio.sqrt()], dim=-1)

    def linearised(self, head: Any) -> None:
        """The variance may be infinite, and then says nothing of the head's width."""


_KNOWN: dict[type, Likelihood] = {
    distributions.Normal: Normal(),
    distributions.MultivariateNormal: MultivariateNormal(),
    distributions.StudentT: _HeavyTailed(),
    distributions.Cauchy: _HeavyTailed(),
}


class OwnHead(Likelihood):
    """Answers as the likelihood with the same distribution does, if there is one."""

    def fisher(self, head: Any) -> list[Tensor] | None:
        return _known(head).fisher(head)

    def summary(self, head: Any) -> Tensor:
        return _known(head).summary(head)

    def linearised(self, head: Any) -> list[Tensor] | None:
        return _known(head).linearised(head)


def closed_form_of(likelihood: Likelihood, head: Any) -> ClosedForm | None:
    """What gives the head's quantiles. None means that they must be found from draws."""
    known = _known(head) if isinstance(likelihood, OwnHead) else likelihood
    return known if isinstance(known, ClosedForm) else None


def _each(head: Any) -> Any:
    """The distribution of one target, if the targets are independent."""
    return _each(head.base_dist) if isinstance(head, distributions.Independent) else head


def _known(head: Any) -> Likelihood:
    return next((_KNOWN[k] for k in type(_each(head)).__mro__ if k in _KNOWN), Likelihood())
