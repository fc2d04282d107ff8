"""Numbers with occasional wild errors: q(c|x) = t(ν; outputs, σ)."""

import math
from functools import cache
from typing import Any

import numpy as np
import pyro.distributions as dist
import torch
from scipy import special
from torch import Tensor
from torch.distributions import Distribution

from ppmodels.inference.model.sites import unwrapped
from ppmodels.likelihoods.closed_form import ClosedForm
from ppmodels.likelihoods.normal import Normal
from ppmodels.process.sites import draw
from ppmodels.process.sizes import Sizes, Theta

_TAIL = 0.1  # the share of the targets, on each side, that cannot stretch their scaling
_FARTHEST, _BEND, _DEGREE = 80.0, 15.0, 13  # of the distribution function; see `_t_cdf`


class StudentT(ClosedForm):
    """σ is as in the normal likelihood. ν = 2 + extra_df, so that the variance is finite."""

    standardise_target = True

    def prior(self, sizes: Sizes, hidden: int) -> Theta:
        extra_df = draw("extra_df", dist.LogNormal(math.log(4), 1.0))
        return Normal().prior(sizes, hidden) | {"extra_df": extra_df}

    def scales(self, sizes: Sizes) -> dict[str, tuple[str, ...]]:
        return {"noise_scale": ("c",)}

    def head(self, outputs: Tensor, theta: Theta, hidden: Tensor) -> Distribution:
        normal = unwrapped(Normal().head(outputs, theta, hidden))
        each = dist.StudentT(2 + theta["extra_df"], normal.loc, normal.scale)
        return each.to_event(normal.loc.ndim - 1)

    def fisher(self, head: Any) -> list[Tensor]:
        """Lange, Little and Taylor (1989). σ and ν are correlated, so they share a root."""
        t = unwrapped(head)
        df = t.df.detach()
        of_loc = ((df + 1) / (df + 3)).sqrt() / t.scale.detach()
        of_log_scale = (2 * df / (df + 3)).sqrt()
        shared = -2 / ((df + 1) * (df + 3)) / of_log_scale
        of_df = (torch.polygamma(1, df / 2) - torch.polygamma(1, (df + 1) / 2)) / 4
        of_df = of_df - (df + 5) / (2 * df * (df + 1) * (df + 3))
        rest = (of_df - shared.square()).clamp(min=0).sqrt()
        return [of_loc * t.loc, of_log_scale * t.scale.log() + shared * t.df, rest * t.df]

    def typical(self, y: Tensor) -> Tensor:
        ordered, skipped = y.sort(0).values, int(_TAIL * len(y))
        low, high = ordered[skipped], ordered[-1 - skipped]
        return torch.where(low < high, y.clamp(low, high), y)

    def summary(self, head: Any) -> Tensor:
        t = unwrapped(head)
        return torch.stack([t.loc, t.scale * (t.df / (t.df - 2)).sqrt()], -1)

    def parameters(self, head: Any) -> Tensor:
        return torch.cat([self.summary(head), unwrapped(head).df[..., None]], -1)

    def cdf(self, c: Tensor, *parameters: Tensor) -> Tensor:
        mean, std, df = parameters
        df = df[:, :1]  # a member has the same in every row
        return _t_cdf((c - mean).div_(std).mul_((df / (df - 2)).sqrt()), df)


def _t_cdf(t: Tensor, df: Tensor) -> Tensor:
    """Φ(z), with z² = s g(s, ν)² and s = (ν − ½) log(1 + t²/ν). For ν > 2, g is nearly 1.

    A polynomial stands for g, since the incomplete beta function would take ten times as long.
    """
    s = t.square().div_(df).log1p_().mul_(df - 0.5).clamp_(max=_FARTHEST)
    u, powers = s / (s + _BEND), (2 / df[..., None]) ** torch.arange(_DEGREE + 1)
    *rest, g = (powers @ _correction().T.to(t)).unbind(-1)
    for coefficient in reversed(rest):
        g = torch.addcmul(coefficient, g, u)
    return s.div_(2).sqrt_().mul_(g).copysign_(t).neg_().erfc_().div_(2)


@cache
def _correction() -> Tensor:
    """The coefficients of g in s / (s + bend) and 2 / ν, from its values at Chebyshev's nodes."""
    nodes = (np.polynomial.chebyshev.chebpts1(_DEGREE + 1) + 1) / 2
    u, df = nodes * _FARTHEST / (_FARTHEST + _BEND), 2 / nodes
    s = (_BEND * u / (1 - u))[:, None]
    g = -special.ndtri(special.stdtr(df, -np.sqrt(df * np.expm1(s / (df - 0.5))))) / np.sqrt(s)
    in_u = np.linalg.solve(np.vander(u, increasing=True), g)
    return torch.tensor(np.linalg.solve(np.vander(nodes, increasing=True), in_u.T).T)
