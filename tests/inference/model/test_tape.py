"""A tape gives the function's own results for other arguments, or refuses the function."""

import numpy as np
import pytest
import torch
from torch import distributions

from ppmodels.inference.errors import NotTraceable
from ppmodels.inference.model.tape import record


def test_random_operations_are_drawn_afresh_for_every_row(own_random_state):
    def draws(x):
        beta = distributions.Beta(torch.tensor(2.0), 2.0).expand([1])
        gamma = distributions.Gamma(torch.tensor(4.0), 1.0)
        return (
            torch.randn(1) - torch.randn(1),
            beta.sample(),
            gamma.sample() + x,
            x.clone().normal_(),
        )

    replay = torch.vmap(record(draws, torch.zeros(1)), randomness="different")
    variances = torch.cat(replay(torch.zeros(20_000, 1)), 1).var(0)
    np.testing.assert_allclose(variances, [2, 0.05, 4, 1], rtol=0.07)


@pytest.mark.parametrize("export", [torch.Tensor.tolist, torch.Tensor.numpy, np.asarray])
def test_only_a_constant_may_leave_torch(export):
    def scaled(x, factor):
        return [x * float(export(factor)[0])]

    with pytest.raises(NotTraceable):
        record(lambda x: scaled(x, 2 * x), torch.ones(1))
    replay = record(lambda x: scaled(x, torch.ones(1).add_(2)), torch.ones(1))
    assert replay(torch.full((1,), 2.0))[0] == 6
