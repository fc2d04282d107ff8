"""The chain rule, q(c|x) = Πⱼ q(cⱼ | x, c before j), over the coordinates of all the causes."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ppmodels.inversion.causes import Cause, Coded, Coordinate, flattened
from ppmodels.inversion.factors import Factor
from ppmodels.inversion.priors import limits_given
from ppmodels.inversion.programs import Program, Values
from ppmodels.inversion.supports import Limits


class Link(NamedTuple):
    """What one factor sees of some rows."""

    coordinate: Coordinate
    inputs: Tensor
    cuts: Tensor
    coded: Coded


@dataclass(frozen=True)
class Chain:
    """Throughout, `inputs` is (rows, inputs), and each value has the same rows first."""

    causes: tuple[Cause, ...]
    factors: dict[str, tuple[Factor, ...]]
    program: Program | None  # for limits that follow earlier causes

    def draw(self, inputs: Tensor) -> Values:
        values: Values = {}
        for cause in self.causes:
            values[cause.name], inputs = self.draw_site(cause, inputs, values)
        return values

    def log_prob(self, inputs: Tensor, values: Values) -> Tensor:
        total = torch.zeros(len(inputs), dtype=torch.float64)
        for cause in self.causes:
            each, inputs = self.site_log_prob(cause, inputs, values)
            total += each.reshape(len(total), -1).sum(1)
        return total

    def draw_site(self, cause: Cause, inputs: Tensor, earlier: Values) -> tuple[Tensor, Tensor]:
        """Its values, and the inputs for the next site."""
        limits, columns = self._limits(cause, earlier, len(inputs)), []
        for k, (coordinate, factor) in enumerate(
            zip(cause.coordinates, self.factors[cause.name], strict=True)
        ):
            ends = limits.lower[:, k], limits.upper[:, k]
            columns.append(coordinate.decode(factor.draw(inputs, coordinate.cuts(*ends)), *ends))
            inputs = torch.cat([inputs, coordinate.inputs(columns[-1], *ends)], 1)
        return cause.values(torch.stack(columns, 1), limits), inputs

    def site_log_prob(self, cause: Cause, inputs: Tensor, values: Values) -> tuple[Tensor, Tensor]:
        """(rows, the site's batch, flattened), and the inputs for the next site."""
        links, log_slope, inputs = self.links(cause, inputs, values)
        each = []
        for factor, link in zip(self.factors[cause.name], links, strict=True):
            log_q = torch.cat([part.logsumexp(0) for part in _members(factor, link)])
            each.append(log_q - math.log(factor.size) + link.coded.log_slope)
        shape = len(inputs), math.prod(cause.shape[: len(cause.shape) - cause.event_dims]), -1
        total = torch.stack(each, 1).view(shape).sum(2) + log_slope.view(shape).sum(2)
        return total.where(~total.isnan(), -math.inf), inputs

    def disagreement(self, inputs: Tensor, values: Values) -> Tensor:
        """What each row of drawn values tells of which members drew it, in nats."""
        total = torch.zeros(len(inputs), dtype=torch.float64)
        for cause in self.causes:
            links, _, inputs = self.links(cause, inputs, values)
            for factor, link in zip(self.factors[cause.name], links, strict=True):
                shares = (part.softmax(0) for part in _members(factor, link))
                total += torch.cat([p.xlogy(p * factor.size).sum(0) for p in shares])
        return total

    def links(
        self, cause: Cause, inputs: Tensor, values: Values
    ) -> tuple[list[Link], Tensor, Tensor]:
        """One for each coordinate; the log slope of the map to those; the next site's inputs."""
        columns, log_slope = cause.columns(values[cause.name])
        lower, upper = self._limits(cause, values, len(inputs))
        rows = list(zip(columns.unbind(1), lower.unbind(1), upper.unbind(1), strict=True))
        pairs = list(zip(cause.coordinates, rows, strict=True))
        seen = [coordinate.inputs(*row) for coordinate, row in pairs]
        width, inputs, links = inputs.shape[1], torch.cat([inputs, *seen], 1), []
        for (coordinate, row), own in zip(pairs, seen, strict=True):
            cuts, coded = coordinate.cuts(*row[1:]), coordinate.encode(*row)
            links.append(Link(coordinate, inputs[:, :width], cuts, coded))
            width += own.shape[1]
        return links, log_slope, inputs

    def _limits(self, cause: Cause, values: Values, rows: int) -> Limits:
        limits = cause.limits
        if limits is None:
            assert self.program is not None
            before = self.causes[: [each.name for each in self.causes].index(cause.name)]
            earlier = {c.name: values[c.name].to(getattr(torch, c.dtype)) for c in before}
            limits = limits_given(self.program, cause.name, earlier, rows)
        return flattened(cause.kind, limits, rows, len(cause.coordinates))


def _members(factor: Factor, link: Link) -> Iterator[Tensor]:
    return factor.log_probs(link.inputs, link.cuts, link.coded.target)
