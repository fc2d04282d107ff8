"""Functions of a long effect, given as (simulations, steps, channels). A step may be a row."""

import math

import torch
from torch import Tensor

FEW_CHANNELS = 4
LAGS = (0, 1, 2, 4)  # that a window of a series spans
_MOST_POSITIONS, _BANDS, _AUTOCORRELATIONS = 1024, 32, 16


def statistics(raw: Tensor, warped: Tensor, is_ordered: bool) -> Tensor:
    """The figures that a statistician would try first."""
    steps, channels = raw.shape[1:]
    if channels > FEW_CHANNELS:
        return torch.cat([warped.mean(1), _log(warped.std(1))], 1)
    ordered, spread = raw.sort(1).values, raw.std(1)
    low, high = ordered[:, steps // 4], ordered[:, -1 - steps // 4]
    found = [
        raw.mean(1),
        warped.mean(1),
        (ordered[:, steps // 2] + ordered[:, (steps - 1) // 2]) / 2,
    ]
    found += [_log(spread), _log(high - low), ordered[:, 0], ordered[:, -1]]
    first, second = torch.triu_indices(channels, channels, 1)
    unit = standardised(raw)
    correlations = (unit[..., first] * unit[..., second]).mean(1)
    found += [correlations.clamp(-1 + 1e-9, 1 - 1e-9).atanh()]
    found += [correlations * spread[:, second] / spread[:, first]]
    if is_ordered:
        peak = _power(warped).argmax(1).double()
        found += [autocorrelations(raw)[:, :3].flatten(1), _log(raw.diff(dim=1).std(1)), peak]
    return torch.cat(found, 1).nan_to_num(0, 1e150, -1e150)


def positions(raw: Tensor, warped: Tensor) -> Tensor:
    """The values themselves, or else their means over as few neighbours as will do."""
    if raw[0].numel() <= _MOST_POSITIONS:
        return raw.flatten(1)
    blocks = max(_MOST_POSITIONS // raw.shape[2], 1)
    return torch.nn.functional.adaptive_avg_pool1d(warped.mT, blocks).flatten(1)


def pooled(warped: Tensor, weights: Tensor, lags: tuple[int, ...] = (0,)) -> Tensor:
    """The mean over steps of a layer of random tanh units, which see the steps at these lags.

    Half see the values, and half see them standardised within their own simulation.
    """
    found, (steps, channels) = [], warped.shape[1:]
    for values, own in zip((warped, standardised(warped)), weights.chunk(2, 1), strict=True):
        lagged = [values[:, lags[-1] - lag : steps - lag] for lag in lags]
        slopes = own[1 : 1 + channels * len(lags)] / math.sqrt(channels * len(lags))
        found.append((torch.cat(lagged, -1) @ slopes + own[0]).tanh_().mean(1))
    return torch.cat(found, 1)


def rhythm(warped: Tensor) -> Tensor:
    """Autocorrelations, and the log power in bands that widen with the frequency."""
    power = _power(warped[..., :FEW_CHANNELS])
    ends = torch.linspace(0, 1, _BANDS + 1).square().mul(power.shape[1]).round().long().unique()
    bands = torch.stack([band.mean(1) for band in power.split(ends.diff().tolist(), 1)], 1)
    return torch.cat([_log(bands), autocorrelations(warped[..., :FEW_CHANNELS])], 1).flatten(1)


def autocorrelations(values: Tensor) -> Tensor:
    unit, lags = standardised(values), range(1, min(_AUTOCORRELATIONS, values.shape[1] // 2) + 1)
    return torch.stack([(unit[:, lag:] * unit[:, :-lag]).mean(1) for lag in lags], 1)


def standardised(values: Tensor) -> Tensor:
    centred = values - values.mean(1, keepdim=True)
    return (centred / centred.square().mean(1, keepdim=True).sqrt()).nan_to_num(0, 0, 0)


def _power(values: Tensor) -> Tensor:
    return torch.fft.rfft(values, dim=1)[:, 1:].abs().square()


def _log(x: Tensor) -> Tensor:
    """0 gives NaN, which a warp takes for an ordinary value, where −∞ would be a wild one."""
    return x.where(x > 0, math.nan).log()
