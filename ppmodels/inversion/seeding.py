"""Seeds for the random numbers that a simulator takes from NumPy, SciPy or Python."""

import gc
import pickle
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

_GENERATORS = np.random.BitGenerator, torch.Generator
_PLAIN = str, int, float, bool, type(None), torch.Tensor, np.ndarray
# They draw only from the global generators, or from one that they are given.
_LIBRARIES = {"numpy", "pandas", "ppmodels", "pyro", "scipy", "torch", *sys.stdlib_module_names}
_MOST_OBJECTS, _MOST_PARTS = 2000, 1000  # to look at; past the latter an object holds data


@contextmanager
def seeded(model: Any, seed: int) -> Iterator[Callable[[], bool]]:
    """Seed the global generators and the model's own, and put their states back afterwards.

    Each worker gets a copy of the model's own, so unseeded they would all draw the same noise.
    The function says whether any has been drawn from.
    """
    found = _generators([np.random.mtrand._rand._bit_generator, random._inst, model])
    states, legacy = [_state(each) for each in found], np.random.get_state(legacy=False)
    try:
        np.random.set_state({**legacy, "has_gauss": 0})  # it keeps one of each pair of normals
        for each, own in zip(found, np.random.SeedSequence(seed).spawn(len(found)), strict=True):
            _restore(each, _fresh_state(each, int(own.generate_state(1, np.uint64)[0] // 2)))
        first = [_state(each) for each in found]
        yield lambda: any(
            pickle.dumps(a) != pickle.dumps(_state(b)) for a, b in zip(first, found, strict=True)
        )
    finally:
        for each, state in zip(found, states, strict=True):
            _restore(each, state)
        np.random.set_state(legacy)


def _fresh_state(generator: Any, seed: int) -> Any:
    if isinstance(generator, torch.Generator):
        return _state(torch.Generator(generator.device).manual_seed(seed))
    return _state(type(generator)(seed))


def _state(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy()
    return generator.getstate() if isinstance(generator, random.Random) else generator.state


def _restore(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.from_numpy(state))
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.state = state


def _generators(roots: list[Any]) -> list[Any]:
    """Those that the roots hold, close over or name, nearest first."""
    found, seen, queue = [], {id(torch.default_generator)}, [*roots]
    for each in islice(queue, _MOST_OBJECTS):  # the queue grows as it is read
        if type(each) is random.Random or issubclass(type(each), _GENERATORS):
            found.append(each)
        elif len(parts := _parts(each)) <= _MOST_PARTS:
            fresh = {id(x): x for x in parts if id(x) not in seen and type(x) not in _PLAIN}
            seen.update(fresh)
            queue += fresh.values()
    return list({id(each): each for each in found}.values())


def _parts(thing: Any) -> list[Any]:
    if isinstance(thing, FunctionType):
        names = list(_names(thing.__code__))
        named = [thing.__globals__.get(name) for name in names]
        for each in named:  # the list grows, as in `package.module.simulate`
            if isinstance(each, ModuleType) and _is_users(each.__name__):
                inside = (vars(each).get(name) for name in names)
                named += [x for x in inside if not any(x is other for other in named)]
        return [thing.__closure__, thing.__defaults__, thing.__kwdefaults__, *named]
    if isinstance(thing, type):
        return [*vars(thing).values(), *thing.__bases__] if _is_users(thing.__module__) else []
    return [] if isinstance(thing, ModuleType) else gc.get_referents(thing)


def _is_users(module: Any) -> bool:
    return str(module).partition(".")[0] not in _LIBRARIES


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
