"""All that a fit has found out about a module, in working form."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ppmodels.modules.overrides import Override, overrides_for
from ppmodels.modules.roles import Role, padding_rows
from ppmodels.modules.runner import Parameters, Runner
from ppmodels.modules.units import Units
from ppmodels.process.sizes import Sizes

_EVEN = (0.01, 10.0)  # the standard deviations of priors under which weights are of about unit size


class Findings:
    """`record` holds plain values and tensors, so that a file can."""

    def __init__(
        self, record: Mapping[str, Any], runner: Runner, priors: Mapping[str, Override] | None
    ) -> None:
        self.runner, self.sizes = runner, Sizes(**record["sizes"])
        self.sites: dict[str, str] = record["sites"]  # by the parameter's name
        self.roles = {name: Role(*role) for name, role in record["roles"].items()}
        self.overrides = overrides_for(runner, priors)
        self.units = Units(**record.get("units", {}))
        self.target: tuple[Tensor, Tensor] = record.get("target", (torch.zeros(1), torch.ones(1)))
        self.starts_trained: bool = record.get("starts_trained", False)
        given = {name: runner.given[name].double() for name in self.sites}
        self.trained = self.units.sites(given)  # the module's own values, in the sites' units
        self._padding = {
            name: (torch.arange(len(given[name]))[:, None] == row, given[name][row])
            for name, row in padding_rows(runner).items()
        }
        self.is_even = self.units.is_even and all(map(_is_even, self.overrides.values()))

    def parameters(self, sites: Parameters) -> dict[str, Tensor]:
        values = self.units.parameters(sites)
        for name, (is_padding, row) in self._padding.items():
            values[name] = torch.where(is_padding, row.to(values[name]), values[name])
        return values


def _is_even(prior: Any) -> bool:
    """A prior with no finite spread has heavy tails, but its middle is as a rule of unit size."""
    if isinstance(prior, float):
        return _EVEN[0] <= prior <= _EVEN[1]
    try:
        spread, mean = prior.stddev.nan_to_num(1, 1), prior.mean.nan_to_num(0, 0, 0)
    except NotImplementedError:
        return False
    return bool(spread.min() >= _EVEN[0] and spread.maximum(mean.abs()).max() <= _EVEN[1])
