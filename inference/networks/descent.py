"""Training by minibatches: runs of Adam, in each of which the rate falls evenly to nothing."""

import math

import torch
from torch import Tensor
from tqdm import tqdm

from ..optimisers.batch_adam import BatchAdam
from .batches import Batches

_RATE, _LEAST_STEPS = 0.015, 400
_TURNS, _GRADIENTS_A_TURN = 30, 24  # of the axes, in a run


class Descent:
    def __init__(self, batches: Batches, z: Tensor, bar: tqdm, temperature: float = 0.0) -> None:
        self._batches, self._rotation = batches, batches.rotation
        self._chains = batches.chains(BatchAdam(batches.rotation, temperature), z)
        self._chains.bar = bar

    @property
    def steps(self) -> int:
        return int(self._chains.state.steps[0])

    @property
    def axes(self) -> Tensor:
        return self._chains.state.axes.cpu().double()

    def begin(
        self, z: Tensor, epochs: float, worth: float, rate: float = 1, among: range | None = None
    ) -> None:
        """A run moves the bar on by `worth`. The `rate` is in units of the usual one."""
        chains, among = self._chains, among or range(self._batches.count)
        steps = max(epochs * len(among), _LEAST_STEPS)
        self._draws, self._scatter = steps / BatchAdam.steps_per_draw, torch.zeros(())
        chains.worth = worth / self._draws
        chains.restart(self._batches.at(z, 0))
        chains.set(rate=rate * _RATE, fall=rate * _RATE / steps)
        chains.set_in("cycle", batch=among.start, first=among.start, end=among.stop)

    def go_on(self, share: float, unit: Tensor) -> Tensor:
        """Where the points are after that share of the run. A `unit` of 0 holds a coordinate."""
        chains, left = self._chains, math.ceil(share * self._draws)
        thin = max(round(self._draws / _TURNS / _GRADIENTS_A_TURN), 1)
        chains.set(unit=unit)
        while self._rotation.matrices and (kept := min(left // thin, _GRADIENTS_A_TURN)):
            self._turn(chains.run(kept, thin, ("gradient",))["gradient"].cpu().double())
            left -= kept * thin
        chains.run(left)
        return chains.state.before.cpu().double()

    def _turn(self, gradients: Tensor) -> None:
        """Follow the axes of the latest gradients, and carry Adam's moments over to them."""
        rotation, state, old = self._rotation, self._chains.state, self.axes
        self._scatter = 0.5 * self._scatter + rotation.scatter(gradients)
        new = rotation.axes(self._scatter)
        mean = rotation.onto(new, rotation.back(old, state.mean.cpu().double()))
        mean_square = rotation.carried(old, new, state.mean_square.cpu().double())
        self._chains.set(axes=new, mean=mean, mean_square=mean_square)
