"""Spread groups of chains over threads. Native code holds no GIL."""

import math
import os
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import torch


def shares(chains: int, lanes: int, per_thread: int = 1) -> list[range]:
    """Runs of whole groups of lanes. Torch's thread count is followed, and never set."""
    groups = math.ceil(chains / lanes)
    size = lanes * math.ceil(groups / (torch.get_num_threads() * per_thread))
    return [range(start, min(start + size, chains)) for start in range(0, chains, size)]


@cache
def _pool(process: int, workers: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(workers, "ppmodels")


def pool() -> ThreadPoolExecutor:
    return _pool(os.getpid(), torch.get_num_threads())  # a forked process has lost the threads
