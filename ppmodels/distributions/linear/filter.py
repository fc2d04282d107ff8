"""The optimal linear filter in closed form: from a known model, from data, or batch by batch."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from ppmodels.distributions.linear.arrays import covariance, finite, paired_rows, rounding_error
from ppmodels.process.fitted import Fitted
from ppmodels.process.sizes import Theta

COLLINEAR = 1e-10  # a singular value below this fraction of the largest is rounding error


@dataclass(frozen=True, eq=False)
class LinearFilter:
    """q(c|x) = N(gain x + offset, covariance), in float64. Calling it gives the mean.

    Attributes:
        gain: L₀, of shape (outputs, inputs).
        offset: Of shape (outputs,).
        covariance: C, of shape (outputs, outputs). From data, that of the training residuals.

    Example:
        learnt = pp.LinearFilter.from_data(x[:20], c[:20]).update(x[20:], c[20:])
        estimates = learnt(x)  # (rows, outputs)
    """

    gain: Tensor
    offset: Tensor
    covariance: Tensor
    _moments: "Moments | None" = field(default=None, repr=False)

    @classmethod
    def from_model(cls, S: Any, N: Any, A: Any) -> "LinearFilter":
        """For c ~ N(0, A) and x ~ N(S c, N):  C = (Sᵀ N⁻¹ S + A⁻¹)⁻¹  and  L₀ = C Sᵀ N⁻¹."""
        S, N, A = _checked_model(S, N, A)
        matched = torch.linalg.solve(N, S).T
        C = torch.cholesky_inverse(torch.linalg.cholesky(matched @ S + torch.linalg.inv(A)))
        return cls(C @ matched, C.new_zeros(len(C)), C)

    @classmethod
    def from_data(cls, x: Any, c: Any, *, fit_intercept: bool = True) -> "LinearFilter":
        """L₀ = ⟨c xᵀ⟩ ⟨x xᵀ⟩⁺, with moments about the means, or else about zero."""
        return cls._from_moments(Moments.of(x, c, centred=fit_intercept))

    def update(self, x: Any, c: Any, *, keep: float = 1.0) -> "LinearFilter":
        """The filter for the earlier rows, their weights multiplied by `keep`, and for these."""
        if self._moments is None:
            raise ValueError("Only a filter that was made by from_data can be updated.")
        if not 0 < keep <= 1:
            raise ValueError(f"keep must be above 0 and at most 1, not {keep!r}.")
        batch = Moments.of(x, c, centred=self._moments.centred)
        if batch.columns != self._moments.columns:
            raise ValueError(
                f"The filter has {self._moments.columns} inputs and outputs, but this batch has "
                f"{batch.columns}."
            )
        return self._from_moments(self._moments.joined(batch, keep))

    def __call__(self, x: Any) -> Tensor:
        """The estimate of c, of shape (..., outputs), from x of shape (..., inputs)."""
        x = finite("x", x)
        if x.shape[-1:] != self.gain.shape[1:]:
            raise ValueError(f"x must have {self.gain.shape[1]} inputs, not {tuple(x.shape)}.")
        return x @ self.gain.T + self.offset

    @classmethod
    def _from_moments(cls, moments: "Moments") -> "LinearFilter":
        root_x, root_c = moments.root.split(moments.columns, 1)
        mean_x, mean_c = moments.mean.split(moments.columns)
        # Columns of unit length, so that which of them count as collinear ignores their units.
        length = root_x.norm(dim=0)
        varies = length > moments.rounding * moments.weight**0.5 * mean_x.abs()
        inverse_length = torch.where(varies, 1 / length, 0)
        inverse = torch.linalg.pinv(root_x * inverse_length, rtol=max(COLLINEAR, moments.rounding))
        gain = (inverse @ root_c).T * inverse_length
        residual = root_c - root_x @ gain.T
        return cls(gain, mean_c - gain @ mean_x, residual.T @ residual / moments.weight, moments)


@dataclass(frozen=True)
class Moments:
    """Of the rows (x, c): their total weight, mean, and scatter rootᵀ root about that mean.

    Forming ⟨x xᵀ⟩ would square the condition number, so only its QR factor is kept.
    """

    weight: float
    mean: Tensor
    root: Tensor
    columns: tuple[int, int]  # of x and of c
    rounding: float  # the relative error of x as it was given
    centred: bool

    @classmethod
    def of(cls, x: Any, c: Any, centred: bool) -> "Moments":
        rounding = rounding_error(x)
        x, c = paired_rows(x, c)
        rows = torch.cat([x, c], 1).detach()
        mean = rows.mean(0) if centred else torch.zeros_like(rows[0])
        root = torch.linalg.qr(rows - mean, "r").R
        return cls(len(rows), mean, root, (x.shape[1], c.shape[1]), rounding, centred)

    def joined(self, batch: "Moments", keep: float) -> "Moments":
        old, shift = keep * self.weight, batch.mean - self.mean
        share = batch.weight / (old + batch.weight)
        stack = torch.vstack([keep**0.5 * self.root, batch.root, (old * share) ** 0.5 * shift])
        return replace(
            self,
            weight=old + batch.weight,
            mean=self.mean + share * shift,
            root=torch.linalg.qr(stack, "r").R,
            rounding=max(self.rounding, batch.rounding),
        )


def theta_from_model(S: Any, N: Any, A: Any) -> Theta:
    """`Linear`'s θ: the optimal filter, and the moments of x."""
    optimal, is_vector = LinearFilter.from_model(S, N, A), finite("S", S).ndim == 2
    S, N, A = _checked_model(S, N, A)
    noise = torch.linalg.cholesky(optimal.covariance)
    return {
        "weight": optimal.gain.T,
        "bias": optimal.offset,
        "noise": noise if is_vector else noise[0, 0],
        "x_mean": S.new_zeros(len(S)),
        "x_root": torch.linalg.cholesky(S @ A @ S.T + N),
    }


def mean_filter(fitted: Fitted) -> LinearFilter:
    """The mean of a `Linear` fit's members, in the user's units."""
    thetas, scale = fitted.thetas, fitted.target_scale.reshape(-1)
    weight, mixing = thetas["weight"].mean(0), fitted.input_mixing
    gain = ((weight if mixing is None else mixing @ weight) / fitted.input_scale[:, None] * scale).T
    offset = fitted.target_mean + scale * thetas["bias"].mean(0) - gain @ fitted.input_mean
    roots = thetas["noise"].reshape(-1, len(scale), len(scale))
    return LinearFilter(gain, offset, (roots @ roots.mT).mean(0) * scale.outer(scale))


def _checked_model(S: Any, N: Any, A: Any) -> tuple[Tensor, Tensor, Tensor]:
    """S as (inputs, outputs), from an S that may be (inputs,), with its two covariances."""
    S = finite("S", S)
    if S.ndim not in (1, 2) or not S.numel():
        raise ValueError(f"S must have shape (inputs, outputs) or (inputs,), not {tuple(S.shape)}.")
    S = S.reshape(len(S), -1)
    return S, covariance("N", N, S.shape[0]), covariance("A", A, S.shape[1])
