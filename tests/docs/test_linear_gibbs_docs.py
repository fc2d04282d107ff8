import re
from pathlib import Path

import pytest
import torch


@pytest.mark.slow
@pytest.mark.parametrize("page", ["linear", "gibbs"])
def test_the_code_on_the_page_runs(page):
    text = (Path(__file__).parents[2] / "docs" / f"{page}.md").read_text()
    blocks = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    assert blocks
    with torch.random.fork_rng():
        torch.manual_seed(0)
        exec("\n".join(blocks), {})
