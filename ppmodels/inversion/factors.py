"""One factor of a guide, q(cⱼ | x, c before j): a committee of networks, or the MAP network.

The networks learn what a linear filter leaves over, in units of its error. So a posterior that is
a million times narrower than its prior is no harder to learn than a wide one.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import pyro
import torch
from torch import Tensor

from ppmodels.inference.model.isolation import isolated
from ppmodels.inference.networks.committee import draw_committee
from ppmodels.inference.networks.modes import MOST_STEPS, find_modes
from ppmodels.inference.networks.row_model import CHAINS_IN_A_VECTOR, RowModel
from ppmodels.inference.parallel.progress import progress_bar
from ppmodels.inversion.filters import fit_filter
from ppmodels.inversion.heads import COMPONENTS, CauseNetwork
from ppmodels.process.sizes import Sizes, Theta

MEMBERS = 128
HIDDEN = (16, 16)
_WARMUP, _DRAWS = 64, 128
_ROWS_JUDGED = 64
_AT_ONCE = 2**14  # members × rows, which then stay in cache
_FAR = 1e4  # in the filter's errors: a limit that is as good as none


@dataclass(frozen=True)
class Factor:
    kind: str
    members: Theta  # on each tensor's first axis
    slopes: Tensor  # of the filter, whose intercept is last
    unit: float
    monte_carlo_loss: float = 0.0

    @property
    def size(self) -> int:
        return len(self.members["weight_out"])

    def log_probs(self, inputs: Tensor, cuts: Tensor, target: Tensor) -> Iterator[Tensor]:
        """Each member's, as (members, rows), for one run of rows after another."""
        x, c = self._rows(inputs, cuts, target)
        log_unit = math.log(self.unit) if self.kind == "number" else 0.0
        for part in zip(*(each.split(_AT_ONCE // self.size) for each in (x, c)), strict=True):
            yield _log_probs(CauseNetwork(self.kind), self.members, *part) - log_unit

    def draw(self, inputs: Tensor, cuts: Tensor) -> Tensor:
        """A point or a class for each row. The rows are dealt out to the members at random."""
        (x, _), rows = self._rows(inputs, cuts), len(inputs)
        chosen = torch.randperm(self.size)[:rows]
        members = {name: values[chosen] for name, values in self.members.items()}
        each, network = math.ceil(rows / len(chosen)), CauseNetwork(self.kind)
        places = torch.randperm(each * len(chosen))
        dealt = x[places % rows].unflatten(0, (len(chosen), each))
        drawn = torch.cat(
            [
                network.of_members(part, members).sample()
                for part in dealt.split(_AT_ONCE // len(chosen), 1)
            ],
            1,
        ).flatten()[places.argsort()[:rows]]
        return drawn if self.kind == "class" else self._centre(inputs) + self.unit * drawn

    def _centre(self, inputs: Tensor) -> Tensor:
        return inputs @ self.slopes[:-1] + self.slopes[-1]

    def _rows(self, inputs: Tensor, cuts: Tensor, target: Any = None) -> tuple[Tensor, Tensor]:
        """x and c, as the network takes them."""
        if self.kind == "class":
            return torch.cat([inputs, cuts], 1), target
        centre = self._centre(inputs)
        cuts = ((cuts - centre[:, None]) / self.unit).clamp(-_FAR, _FAR)
        if target is not None and self.kind == "count":
            target = torch.stack([target[:, 0] - centre, target.diff()[:, 0]], 1) / self.unit
        elif target is not None:
            target = (target - centre) / self.unit
        return torch.cat([inputs, cuts], 1), target


def fit_factor(
    kind: str, classes: int, inputs: Tensor, cuts: Tensor, target: Tensor, method: str, seed: int
) -> Factor:
    factor = Factor(kind, {}, inputs.new_zeros(inputs.shape[1] + 1), 1.0)
    if kind != "class":
        found = fit_filter(inputs, target.mean(1) if kind == "count" else target)
        factor = replace(factor, slopes=found.slopes, unit=found.noise)
        if kind == "number" and found.is_enough(cuts):
            with isolated(seed=seed):
                errors = found.errors(MEMBERS) if method == "committee" else found.no_error()
            return replace(factor, members=_as_networks(*errors))
        if kind == "count":  # a count that is certain still fills its cell
            factor = replace(
                factor, unit=math.hypot(found.noise, float(target.diff().median()) / 4)
            )
    x, c = factor._rows(inputs, cuts, target)
    network = CauseNetwork(kind, HIDDEN, is_rough=True)
    sizes = Sizes(inputs.shape[1], classes or None)
    model = RowModel(
        model=partial(_conditional, network, sizes),
        rows=(x.float(), c if kind == "class" else c.float()),
        options={},
        fixed={},
        scales=network.scales(sizes),
        fisher=lambda head: None,
        start=partial(network.small_weights, sizes),
        is_standardised=True,
        device="cpu",
        backend="auto",
        seed=seed,
    )
    members, loss = METHODS[method](
        model, partial(_log_probs, network, x=x[:_ROWS_JUDGED], c=c[:_ROWS_JUDGED])
    )
    return replace(factor, members=members, monte_carlo_loss=loss)


def _committee(model: RowModel, judged: Callable[[Theta], Tensor]) -> tuple[Theta, float]:
    def predictions(samples: Theta) -> Tensor:
        return judged({name: x.flatten(0, 1) for name, x in samples.items()})

    posterior = draw_committee(
        model, predictions, "mclmc", CHAINS_IN_A_VECTOR, _WARMUP, _DRAWS, False
    )
    each = MEMBERS // CHAINS_IN_A_VECTOR
    members = {
        name: x.flip(1)[:, :: x.shape[1] // each][:, :each].flatten(0, 1).float()
        for name, x in posterior.samples.items()
    }
    return members, posterior.diagnostics["monte_carlo_loss"]


def _map(model: RowModel, judged: Callable[[Theta], Tensor]) -> tuple[Theta, float]:
    with progress_bar("map", MOST_STEPS, False) as bar:
        modes = find_modes(model, CHAINS_IN_A_VECTOR, bar)
    return {name: x[0].float() for name, x in modes.posterior(modes.z[:1]).samples.items()}, 0.0


METHODS = {"committee": _committee, "map": _map}


def _conditional(network: CauseNetwork, sizes: Sizes, x: Tensor, c: Tensor) -> None:
    head = network.head(x, network.prior(sizes))
    with pyro.plate("rows", len(x), dim=-1):
        pyro.sample("c", head, obs=c)  # type: ignore[arg-type]


def _log_probs(network: CauseNetwork, members: Theta, x: Tensor, c: Tensor) -> Tensor:
    return network.of_members(x, members).log_prob(c)


def _as_networks(slopes: Tensor, noise: Tensor) -> Theta:
    """Linear filters, as networks with no hidden layer whose components coincide."""
    outputs = slopes[..., None] * torch.tensor([0.0, 1.0, 0.0]).repeat_interleave(COMPONENTS)
    return {
        "weight_out": outputs[:, :-1].float(),
        "bias_out": outputs[:, -1].float(),
        "weight_path": torch.zeros_like(outputs[:, :-1]).float(),
        "noise_scale": noise.float(),
    }
