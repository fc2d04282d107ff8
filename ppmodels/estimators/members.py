"""What each member of a committee predicts, computed from its stored draw."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from numbers import Integral
from typing import TypeVar

import torch
from pyro import poutine
from torch import Tensor

from ppmodels.inference.compiler.mapping import NativeMap
from ppmodels.inference.errors import NotLowerable, NotTraceable
from ppmodels.inference.model.batching import vectorised
from ppmodels.inference.model.chunks import at_once
from ppmodels.inference.model.counting import TensorCount
from ppmodels.likelihoods.table import likelihood_of
from ppmodels.process.contract import Process, Theta, in_float64
from ppmodels.process.incomplete import head_for
from ppmodels.process.sizes import Sizes
from ppmodels.processes.module import Module

# These sizes suit the cache. With so many member-row pairs, a layer of 16 units takes 4 MB.
PAIRS_AT_ONCE = 32_768
MEMBERS_AT_ONCE = 128

WORTH_COMPILING = 2**18  # pairs, times a sequence's values: eager torch then takes as long
_USUAL_VALUES = 256  # that a pair makes on the way, in the networks for which that was measured
_FEW_PAIRS = 64
_FEWEST_COMPILED = 4  # members; with fewer, most lanes would be idle
_COMPILED_ROWS_AT_ONCE = 4096
_OUTPUTS_AT_ONCE = 2**20
_INPUTS_AT_ONCE = 2**16

Result = TypeVar("Result", Tensor, Theta)


def member_outputs(
    process: Process, sizes: Sizes, samples: Mapping[str, Tensor], x: Tensor
) -> Tensor:
    """Every member's head at every row, in float64. `samples` are (chain, draw, ...).

    The shape is (members, rows, classes), of log probabilities, or else (members, rows, 2), of
    means and standard deviations; a vector c has its axis before the last. Members are in
    chain-major order.
    """
    return torch.cat(list(member_output_chunks(process, sizes, samples, x)), dim=1)


def last_member_outputs(
    process: Process, sizes: Sizes, samples: Mapping[str, Tensor], x: Tensor
) -> Tensor:
    last = {name: values[-1:, -1:] for name, values in samples.items()}
    return member_outputs(process, sizes, last, x)[0].double()


def member_output_chunks(
    process: Process, sizes: Sizes, samples: Mapping[str, Tensor], x: Tensor
) -> Iterator[Tensor]:
    """`member_outputs`, a few rows at a time."""
    likelihood, head = likelihood_of(process, sizes), head_for(process, x)

    def outputs(theta: Theta, x: Tensor) -> Tensor:
        summary = likelihood.summary(head(x, theta))
        if sizes.classes and summary.shape[-1] != sizes.classes:
            raise TypeError(f"The head must be a Categorical over {sizes.classes} classes.")
        return summary

    return member_chunks(outputs, member_thetas(process, sizes, samples), x)


def member_log_density_chunks(
    process: Process, sizes: Sizes, samples: Mapping[str, Tensor], x: Tensor, c: Tensor
) -> Iterator[Tensor]:
    """log q(c|x,θ), of shape (members, rows), a few rows at a time. The head may be any shape."""
    head = head_for(process, x)

    def log_density(theta: Theta, x: Tensor, c: Tensor) -> Tensor:
        return head(x, theta).log_prob(c)

    return member_chunks(log_density, member_thetas(process, sizes, samples), x, c)


def member_class_priors(process: Process, sizes: Sizes, samples: Mapping[str, Tensor]) -> Tensor:
    """Q(c|θ), of shape (members, classes)."""
    thetas, likelihood = member_thetas(process, sizes, samples), likelihood_of(process, sizes)
    with in_float64():
        return _over_members(lambda theta: likelihood.summary(process.cause(theta)), thetas).exp()


def member_thetas(process: Process, sizes: Sizes, samples: Mapping[str, Tensor]) -> Theta:
    """θ for each member, on a first axis: the prior, run again with its sites held at the draws."""

    def rebuild(draw: Theta) -> Theta:
        trace = poutine.trace(poutine.condition(process.prior, data=draw)).get_trace(sizes)
        sites = poutine.util.prune_subsample_sites(trace)
        if missing := sites.stochastic_nodes:
            raise ValueError(f"The samples are missing the sites {missing}.")
        return trace.nodes["_RETURN"]["value"]  # type: ignore[return-value]

    draws = {name: _double(value.flatten(0, 1)) for name, value in samples.items()}
    with in_float64():
        return _over_members(rebuild, draws)


def member_as_module(
    process: Process, sizes: Sizes, samples: Mapping[str, Tensor], member: int
) -> torch.nn.Module:
    """`samples` have the members on their first axis."""
    if not isinstance(process, Module):
        raise TypeError(f"to_module needs a pp.Module, not a {type(process).__name__}.")
    count = _member_count(dict(samples))
    if not (isinstance(member, Integral) and -count <= member < count):
        raise IndexError(f"member must be a whole number from 0 to {count - 1}, not {member!r}.")
    own = {name: values[member][None, None] for name, values in samples.items()}
    return process.to_module({k: v[0] for k, v in member_thetas(process, sizes, own).items()})


def member_chunks(
    function: Callable[..., Tensor], thetas: Theta, *data: Tensor
) -> Iterator[Tensor]:
    """function(θ, *rows) for all members, a few rows at a time. A large job is compiled."""
    done = 0
    size = max(_sequence_values(data[0]), _values_a_pair(function, thetas, data) // _USUAL_VALUES)
    work = _member_count(thetas) * len(data[0]) * size
    if work >= WORTH_COMPILING and _member_count(thetas) >= _FEWEST_COMPILED:
        for outputs in _compiled_chunks(function, thetas, data):
            done += outputs.shape[1]
            yield outputs
    if done < len(data[0]) or not done:
        yield from eager_chunks(function, thetas, [column[done:] for column in data])


def _compiled_chunks(
    function: Callable[..., Tensor], thetas: Theta, data: Sequence[Tensor]
) -> Iterator[Tensor]:
    """The chunks up to the first that cannot be compiled, or that eager torch disagrees with.

    Every row is checked on one member. That comes first, so it also raises any error of torch's.
    """
    members, rows = _member_count(thetas), len(data[0])

    def eager(member: int, chunk: Sequence[Tensor]) -> Tensor:
        with in_float64():
            return function({name: value[member] for name, value in thetas.items()}, *chunk)

    outputs = members * eager(0, [_double(column[:1]) for column in data]).numel()
    most = _compiled_rows(outputs, data[0][0].numel(), _weight_count(thetas))
    step = math.ceil(rows / math.ceil(rows / most))
    native, tolerance = None, 1e-10 * max(_sequence_values(data[0]) / 50, 1)  # long sums round
    for turn, start in enumerate(range(0, rows, step), 1):
        # The code takes one shape, so the last chunk reaches back into the one before it.
        overlap = max(start + step - rows, 0)
        chunk = [_double(column[start - overlap : start - overlap + step]) for column in data]
        checked = [turn % members, *([] if native else [members // 2, members - 1])]
        expected = torch.stack([eager(member, chunk) for member in checked])
        try:
            with in_float64():
                native = native or NativeMap(function, thetas, chunk)
        except (NotLowerable, NotTraceable, RuntimeError):
            return
        found = native(*chunk)
        if not torch.allclose(found[checked], expected, tolerance, tolerance, equal_nan=True):
            return
        yield found[:, overlap:]


def _compiled_rows(outputs: int, inputs: int, weights: int) -> int:
    """Few enough to stay in cache, and enough to pay for moving the weights into their lanes."""
    by_outputs = max(_OUTPUTS_AT_ONCE // max(outputs, 1), 8)
    by_inputs = max(max(_INPUTS_AT_ONCE, 8 * weights) // inputs, 1)
    return min(by_outputs, by_inputs, _COMPILED_ROWS_AT_ONCE)


def eager_chunks(
    function: Callable[..., Tensor], thetas: Theta, data: Sequence[Tensor]
) -> Iterator[Tensor]:
    members, weights = _member_count(thetas), _weight_count(thetas)
    # A mixture holds a difference for each weight. A sequence's every value meets every state.
    pairs = min(at_once(weights // 4), at_once(16 * _sequence_values(data[0])), PAIRS_AT_ONCE)
    pairs = min(pairs, at_once(_values_a_pair(function, thetas, data) // 4))
    fewest_rows = min(max(len(data[0]), 1), 32)  # or reading the weights would take all the time
    together = min(members, MEMBERS_AT_ONCE, max(pairs // fewest_rows, 1))
    groups = [
        {name: value[start : start + together] for name, value in thetas.items()}
        for start in range(0, members, together)
    ]
    step = pairs // together
    for chunk in zip(*(column.split(step) for column in data), strict=True):
        rows = [_double(column) for column in chunk]
        with in_float64():
            outputs = torch.cat([_over_members(function, group, *rows) for group in groups])
        yield outputs


def _values_a_pair(function: Callable[..., Tensor], thetas: Theta, data: Sequence[Tensor]) -> int:
    """The values that one member makes for one more row. A convolution has few weights for them."""
    theta, counts = {name: value[0] for name, value in thetas.items()}, []
    if _member_count(thetas) * len(data[0]) < _FEW_PAIRS or len(data[0]) < 2:
        return 0
    for rows in (1, 2):
        # Any real fault is raised by the run that follows.
        with suppress(Exception), in_float64(seed=0), TensorCount() as counted:
            function(theta, *(_double(column[:rows]) for column in data))
        counts.append(counted.elements)
    return counts[1] - counts[0]


def _member_count(thetas: Theta) -> int:
    return len(next(iter(thetas.values())))


def _weight_count(thetas: Theta) -> int:
    return sum(value[0].numel() for value in thetas.values())


def _sequence_values(x: Tensor) -> int:
    return math.prod(x.shape[1:]) if x.ndim > 2 else 1


def _over_members(function: Callable[..., Result], members: Theta, *shared: Tensor) -> Result:
    return vectorised(lambda member: function(member, *shared), members)


def _double(value: Tensor) -> Tensor:
    return value.to("cpu", torch.float64) if value.is_floating_point() else value.cpu()
