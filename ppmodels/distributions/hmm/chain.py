"""The distribution of one packed sequence under a hidden Markov model's potentials."""

from collections.abc import Sequence
from functools import partial

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import constraints

from ppmodels.distributions.gaussian import Gaussian
from ppmodels.distributions.hmm.paths import Chain, as_markov_chain, log_total, row_of
from ppmodels.process.sizes import Theta


class HiddenChain(dist.TorchDistribution):
    """Q(x|c, length) = Σₕ w(x, h) / Z(c, length), with the shape of c as its batch shape."""

    arg_constraints: dict[str, constraints.Constraint] = {}  # noqa: RUF012
    support = constraints.independent(constraints.real, 2)

    def __init__(self, c: Tensor, theta: Theta, *, dense: bool, by_position: bool) -> None:
        self.c, self.theta, self.dense, self.by_position = c, theta, dense, by_position
        self.initial, self.transition = theta["initial"][c], theta["transition"][c]
        channels = 1 if "emission" in theta else theta["mean"].shape[-1]
        event = torch.Size([len(theta["lengths"]), channels + 1])
        super().__init__(c.shape, event, validate_args=False)

    def log_prob(self, value: Tensor) -> Tensor:
        chain = self.given(value)
        log_z = log_total(self.unobserved(chain.mask), dense=self.dense)
        return log_total(chain, dense=self.dense) - log_z

    def given(self, x: Tensor) -> Chain:
        """The chain whose paths have the weights w(x, h)."""
        x = x[(None,) * (self.c.ndim + 2 - x.ndim)].movedim(-2, 0)
        mask = x[..., -1] > 0
        chain = partial(Chain, self.initial, self.transition, mask)
        if "emission" in self.theta:
            table = self._each_step("emission", mask).mT
            if self.by_position:
                return chain((table,), symbols=x[..., 0])
            return chain((), lambda: table[0], x[..., 0])
        values = x[..., None, :-1]
        mean, scale = self._each_step("mean", mask), self._each_step("scale", mask)
        if self.by_position:
            return chain((values, mean, scale), lambda x, *now: Gaussian(*now).log_prob(x))
        return chain((values,), Gaussian(mean[0], scale[0]).log_prob)

    def unobserved(self, mask: Tensor) -> Chain:
        """The chain whose paths have the weights Σₓ w(x, h), which add up to Z."""
        if "emission" in self.theta:
            mass = self._each_step("emission", mask).logsumexp(-1)
        else:
            mass = torch.zeros_like(self.initial)[(None,) * (mask.ndim - self.c.ndim)]
        return Chain(
            self.initial, self.transition, mask, (mass.expand(len(mask), *mass.shape[1:]),)
        )

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        shape = torch.Size([*sample_shape, *self.batch_shape])
        last = dist.Categorical(self.theta["lengths"]).sample(shape)
        steps = torch.arange(self.event_shape[0], device=last.device)
        mask = steps.view(-1, *[1] * len(shape)) <= last
        first, moves = as_markov_chain(self.unobserved(mask))
        path = [dist.Categorical(logits=first).sample()]
        for move in moves:
            path.append(dist.Categorical(logits=row_of(move, path[-1])).sample())
        states = torch.stack(path)
        if "emission" in self.theta:
            logits = row_of(self._each_step("emission", mask), states)
            values = dist.Categorical(logits=logits).sample()[..., None]
        else:
            mean, scale = self._each_step("mean", mask), self._each_step("scale", mask)
            mean = mean.expand(*mask.shape, *mean.shape[-2:])
            scale = scale.expand(*mask.shape, *scale.shape[mask.ndim :])
            values = row_of(Gaussian(mean, scale).sample(), states)
        real = mask[..., None].to(values.dtype)
        return torch.cat([values * real, real], dim=-1).movedim(0, -2)

    def _each_step(self, name: str, mask: Tensor) -> Tensor:
        """An emission parameter, with leading axes that broadcast against the mask."""
        value = self.theta[name][self.c][(None,) * (mask.ndim - 1 - self.c.ndim)]
        return value.movedim(mask.ndim - 1, 0)[: len(mask)] if self.by_position else value[None]
