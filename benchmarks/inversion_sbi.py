"""One of sbi's estimators on one task, with its default training. `inversion.py` runs this.

It needs an environment with sbi: `make .venv-sbi/has-sbi` sets one up.
"""

import json
import sys
import time
from contextlib import chdir, redirect_stdout
from importlib.metadata import version
from tempfile import TemporaryDirectory

import torch
from sbi.inference import NPE
from simulators import TASKS, TEST_ROWS, TEST_SEED, pairs
from torch.distributions import Independent, constraints

DRAWS = 100  # for each test row


def run(task, rows, seed, estimator, member):
    """The CPU seconds of training, and the log density of each test pair."""
    torch.set_num_threads(1)
    torch.manual_seed(member)
    prior = Independent(TASKS[task][0], 1)
    training, (c, x) = pairs(task, rows, seed), pairs(task, TEST_ROWS, TEST_SEED)
    trainer = NPE(prior, estimator, show_progress_bars=False).append_simulations(*training)
    started = time.process_time()
    network = trainer.train().eval()
    seconds = time.process_time() - started
    with torch.no_grad():
        log_q = network.log_prob(c[None], x)[0]
        if prior.base_dist.support is not constraints.real:
            # As sbi's posterior does, in its favour: mass outside the prior's support is put back.
            inside = prior.support.check(network.sample((DRAWS,), x))
            log_q -= inside.sum(0).clamp(min=1).div(DRAWS).log()
    return {"seconds": seconds, "log_q": log_q.tolist(), "sbi": version("sbi")}


if __name__ == "__main__":
    with TemporaryDirectory() as logs, chdir(logs), redirect_stdout(sys.stderr):
        result = run(**json.loads(sys.argv[1]))
    print(json.dumps(result))
