"""What each member of a committee predicts, computed from its stored draw."""

from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar

import torch
from pyro import poutine
from torch import Tensor
from torch.distributions import Distribution

from ppmodels.process import Process, Sizes, Theta, in_float64

# Member-row pairs in one pass. A layer of 16 units then takes 4 MB, whatever the table's length.
PAIRS_AT_ONCE = 32_768
MEMBERS_AT_ONCE = 128
SEQUENCE_VALUES_AT_ONCE = 2**18  # pairs × steps × channels; each meets every class's every state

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


def member_output_chunks(
    process: Process, sizes: Sizes, samples: Mapping[str, Tensor], x: Tensor
) -> Iterator[Tensor]:
    """`member_outputs`, a few rows at a time."""

    def outputs(theta: Theta, x: Tensor) -> Tensor:
        head = process.head(x, theta)
        if sizes.classes is None:
            return torch.stack([head.mean, head.stddev], dim=-1)
        return _log_probabilities(head, sizes.classes)

    return member_chunks(outputs, member_thetas(process, sizes, samples), x)


def member_log_density_chunks(
    process: Process, sizes: Sizes, samples: Mapping[str, Tensor], x: Tensor, c: Tensor
) -> Iterator[Tensor]:
    """log q(c|x,θ), of shape (members, rows), a few rows at a time. The head may be any shape."""

    def log_density(theta: Theta, x: Tensor, c: Tensor) -> Tensor:
        return process.head(x, theta).log_prob(c)

    return member_chunks(log_density, member_thetas(process, sizes, samples), x, c)


def member_class_priors(process: Process, sizes: Sizes, samples: Mapping[str, Tensor]) -> Tensor:
    """Q(c|θ), of shape (members, classes)."""
    assert sizes.classes is not None
    thetas, classes = member_thetas(process, sizes, samples), sizes.classes
    with in_float64():
        logits = _over_members(lambda t: _log_probabilities(process.cause(t), classes), thetas)
    return logits.exp()


def _log_probabilities(head: Distribution, classes: int) -> Tensor:
    if not isinstance(head, torch.distributions.Categorical) or head.param_shape[-1] != classes:
        raise TypeError(f"The head must be a Categorical over {classes} classes, not {head}.")
    return head.logits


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


def member_chunks(
    function: Callable[..., Tensor], thetas: Theta, *data: Tensor
) -> Iterator[Tensor]:
    """function(θ, *rows) for all members, in blocks that are small enough to stay in cache."""
    members = len(next(iter(thetas.values())))
    pairs = PAIRS_AT_ONCE
    if data[0].ndim > 2:
        pairs = max(min(pairs, SEQUENCE_VALUES_AT_ONCE // data[0][0].numel()), 1)
    together = min(members, MEMBERS_AT_ONCE, pairs)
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


def _over_members(function: Callable[..., Result], members: Theta, *shared: Tensor) -> Result:
    """Apply a function to each member, stacking the results on a first axis."""
    try:
        return torch.vmap(lambda member: function(member, *shared))(members)
    except RuntimeError:
        # vmap refuses code that branches on values. Any other error will recur in the loop.
        pass
    results = [
        function(dict(zip(members, values, strict=True)), *shared)
        for values in zip(*members.values(), strict=True)
    ]
    if isinstance(results[0], Tensor):
        return torch.stack(results)
    return {name: torch.stack([result[name] for result in results]) for name in results[0]}


def _double(value: Tensor) -> Tensor:
    return value.to("cpu", torch.float64) if value.is_floating_point() else value.cpu()
