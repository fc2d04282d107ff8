import re
from pathlib import Path

import numpy as np
import pytest
import torch
from targets import assert_moments

PAGE = Path(__file__).parents[2] / "docs" / "sampling.md"


@pytest.mark.filterwarnings("error::ppmodels.ConvergenceWarning", "error::ppmodels.FallbackWarning")
def test_the_manual_runs_and_its_own_sampler_is_right(seed):
    page = {"__name__": __name__}
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        for block in re.findall(r"```python\n(.*?)```", PAGE.read_text("utf-8"), re.DOTALL):
            exec(block, page)

    design = np.column_stack([np.ones(20), page["x"]])
    covariance = np.linalg.inv(design.T @ design / 0.25 + np.eye(2) / 4)
    mean = covariance @ design.T @ page["y"].numpy() / 0.25
    for name in ("posterior", "longer", "tempered", "own"):
        draws = torch.stack([page[name].samples[site] for site in ("intercept", "slope")], -1)
        assert page[name].backend == "native"
        assert_moments(draws, mean, np.sqrt(covariance.diagonal()))
    assert page["new_y"].shape == (8, 1000, 2)
    assert page["prior_y"].shape == (1, 1000, 20)
