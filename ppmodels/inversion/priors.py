"""Learn from a model what each cause's prior allows, and whether that follows other causes."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ppmodels.inference.model.bijections import bijection, free_shape, support_of
from ppmodels.inference.model.sites import Site, plates
from ppmodels.inversion.causes import Cause, fit_coordinate, flattened
from ppmodels.inversion.programs import Program, Request, Runs, Sites, Values, joined
from ppmodels.inversion.supports import JOINT, Limits, envelope, kind_of, limits_of, read_off

_EXTREME_RUNS, _FAR = 64, 1e6
_TRIES = 20


def describe_causes(values: Values, program: Program | None, sites: Sites) -> list[Cause]:
    """In the order in which the model draws them. `values` holds the causes of every pair."""
    kinds = {name: kind_of(site) for name, site in sites.items() if name in values}
    causes: list[Cause] = []
    for name in [*kinds] or values:
        x, kind = values[name], kinds.get(name)
        fixed: Limits | None
        if kind is None or program is None:
            kind, fixed = read_off(x)
            limits, event_dims, frames, dtype = fixed, x.ndim - 1, {}, x.dtype
        else:
            site = sites[name]
            if x.shape[1:] != (shape := site["value"].shape):
                raise ValueError(
                    f"The pairs' {name!r} must have shape {(len(x), *shape)}, not {tuple(x.shape)}."
                )
            earlier = {cause.name: values[cause.name] for cause in causes}
            limits, fixed = _limits(program, site, earlier, len(x))
            event_dims, frames = len(site["fn"].event_shape), plates(site)
            dtype = site["value"].dtype
        cause = Cause(
            name,
            kind,
            tuple(x.shape[1:]),
            event_dims,
            frames,
            str(dtype)[6:],
            kinds.get(name) is not None,
            fixed,
            (),
        )
        causes.append(_with_coordinates(cause, x, limits))
    return causes


def check_sites(causes: Sequence[Cause], sites: Sites) -> None:
    """Refuse a model that is not the one of a saved guide, as far as its causes show that."""
    for cause in causes:
        site = sites[cause.name]
        found = kind_of(site), tuple(site["value"].shape)
        if cause.is_drawn and found != (cause.kind, cause.shape):
            raise ValueError(
                f"The guide was trained on another model: its {cause.name!r} is a {cause.kind} of "
                f"shape {cause.shape}, and this model's is a {found[0]} of shape {found[1]}."
            )


def limits_given(program: Program, name: str, earlier: Values, rows: int, seed: int = 0) -> Limits:
    """Of a site, at each row of the causes before it."""
    runs = _retried(program, _asking(name, list(earlier)), earlier, rows, seed)
    if runs.errors:
        runs.errors[0].add_note(f"The model was run as far as {name!r}, to find its limits.")
        raise runs.errors[0]
    return Limits(**runs.values)


def _limits(
    program: Program, site: Site, earlier: Values, rows: int
) -> tuple[Limits, Limits | None]:
    """The limits at each row; and those that hold at every row, unless they follow the causes."""
    if kind_of(site) in JOINT:
        return (none := Limits(torch.zeros(()), torch.zeros(()))), none
    name = site["name"]
    request, some = _asking(name, list(earlier)), {k: x[:256] for k, x in earlier.items()}
    first, second = (_retried(program, request, some, min(rows, 256), seed) for seed in (1, 2))
    if not first.ended:
        raise first.errors[0]
    usual = Limits(**first.values)
    if all((end == end[0]).all() for end in usual):
        return (fixed := Limits(*(end[0].clone() for end in usual))), fixed
    if not first.errors and all(map(torch.equal, usual, second.values.values())):
        return limits_given(program, name, earlier, rows), None
    # They follow a latent that is summed out, so anything that it allows can happen.
    extreme = program.each(request._replace(choose=_extreme), {}, _EXTREME_RUNS, 3).values
    return (fixed := envelope(usual, Limits(**extreme or first.values))), fixed


def _retried(program: Program, request: Request, given: Values, rows: int, seed: int) -> Runs:
    """A simulator may fail at random before it reaches the site."""
    left, ended, parts = torch.arange(rows), [], []
    for attempt in range(_TRIES):
        some = {name: x[left] for name, x in given.items()}
        runs = program.many(request, some, len(left), seed * _TRIES + attempt)
        parts.append(runs.values)
        ended.append(left[runs.ended])
        if not len(left := left[~torch.isin(left, ended[-1])]):
            break
    done, order = torch.cat(ended).sort()
    return Runs({k: x[order] for k, x in joined(parts).items()}, done.tolist(), runs.errors)


def _asking(name: str, earlier: Sequence[str]) -> Request:
    return Request(partial(_read_limits, name), [*earlier, name], [name])


def _read_limits(name: str, sites: Sites) -> Values:
    return limits_of(sites[name])._asdict()


def _extreme(site: Site) -> Tensor | None:
    """A value at one end of its support or the other."""
    with suppress(NotImplementedError, AttributeError):
        if not support_of(site["fn"]).is_discrete:
            link = bijection(site["fn"])
            return link(_FAR * torch.randn(free_shape(link, site["fn"].shape())).sign())
    return None


def _with_coordinates(cause: Cause, values: Tensor, limits: Limits) -> Cause:
    columns, log_slope = cause.columns(values)
    lower, upper = flattened(cause.kind, limits, *columns.shape)
    coordinates, outside = [], log_slope.isinf().any(1)
    for each in zip(columns.unbind(1), lower.unbind(1), upper.unbind(1), strict=True):
        coordinates.append(fit_coordinate(cause.kind, *each))
        outside |= coordinates[-1].encode(*each).log_slope.isinf()
        if coordinates[-1].kind == "number" and (each[0] == each[0][0]).all():
            raise ValueError(
                f"The cause {cause.name!r} has an element that is the same in every pair, so it "
                "has no density. Name only what varies as a cause."
            )
    if outside.any():
        raise ValueError(
            f"In {int(outside.sum()):,} of the pairs, {cause.name!r} is outside its prior's "
            f"support, as in row {int(outside.nonzero()[0])}."
        )
    return replace(cause, coordinates=tuple(coordinates))
