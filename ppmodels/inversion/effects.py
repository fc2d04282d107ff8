"""The effects as the networks' inputs, and whether an observation is like those simulated."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ppmodels.inference.errors import warn
from ppmodels.inference.model.chunks import at_once
from ppmodels.inference.options import check_choice
from ppmodels.inversion.pooling import SHORT, SHORTEST_SERIES, Pooling, fit_pooling, is_exchangeable
from ppmodels.inversion.programs import Values, as_tensor
from ppmodels.inversion.warps import Warp, fit_warp

Summary = str | Callable[[Tensor], Any]
FORMS = ("auto", "vector", "series", "rows")
_REMEMBERED = 2000  # simulations
_FLATTEST = 0.01  # variance, so that no direction is stretched without end
_MARGIN = 1.25


class Group(NamedTuple):
    """Effects that are summarised together, step by step. With no pooling they pass as they are."""

    axes: dict[str, int]  # of each one's steps
    pooling: Pooling | None

    def steps(self, values: Values) -> Tensor:
        """(simulations, steps, channels)."""
        moved = [values[name].movedim(1 + axis, 1) for name, axis in self.axes.items()]
        return torch.cat([x.reshape(*x.shape[:2], -1) for x in moved], 2)


class Familiar(NamedTuple):
    """Some simulated inputs, whitened; and a distance beyond which none is from its neighbour."""

    whitening: Tensor
    points: Tensor
    reach: float

    def distances(self, inputs: Tensor) -> Tensor:
        parts = (inputs @ self.whitening).split(at_once(len(self.points)))
        return torch.cat([torch.cdist(part, self.points.double()).amin(1) for part in parts])


@dataclass(frozen=True)
class Effects:
    shapes: dict[str, tuple[int, ...]]
    classes: dict[str, int]  # of the effects that are labels, and so become indicators
    functions: Mapping[str, Callable[[Tensor], Any]]  # the user's own summaries
    groups: tuple[Group, ...] = ()
    warp: Any = None
    familiar: Any = None

    def inputs(self, values: Values) -> Tensor:
        """(rows, inputs), with a warning if they are unlike anything simulated."""
        values = self.prepared(values)
        steps = [(group.pooling, group.steps(values)) for group in self.groups]
        inputs = self.warp.inputs(torch.cat([f(x) if f else x.flatten(1) for f, x in steps], 1))
        is_far = self.familiar.distances(inputs) > self.familiar.reach
        # Among many rows, a few are bound to be far by chance.
        if (count := int(is_far.sum())) > 10 * len(inputs) // len(self.familiar.points) + (
            len(inputs) >= 50
        ):
            which = f"{count} of the observations are" if len(inputs) > 1 else "The observation is"
            warn(
                f"{which} unlike anything that was simulated, so the guide's answer is not to be "
                "trusted. Check the data's units, widen the prior, or mend the simulator."
            )
        return inputs

    def prepared(self, values: Values) -> Values:
        """In float64 and with at least one axis, after any function of the user's."""
        found = {}
        for name in self.shapes:
            x = values[name]
            if name in self.functions:
                x = torch.stack([as_tensor(self.functions[name](row.clone())) for row in x])
                if not x.isfinite().all():
                    raise ValueError(f"The summary of {name!r} gave NaN or infinity.")
            elif name in self.classes:
                x = x[..., None] == torch.arange(self.classes[name])
            found[name] = x.double() if x.ndim > 1 else x.double()[:, None]
        return found


def summaries(summary: Summary | Mapping[str, Summary], names: list[str]) -> dict[str, Summary]:
    """One for each effect."""
    given = dict(summary) if isinstance(summary, Mapping) else dict.fromkeys(names, summary)
    for name, each in given.items():
        check_choice("A key of summary", name, names)
        if not callable(each):
            check_choice("A summary that is not a function", each, FORMS)
    return dict.fromkeys(names, "auto") | given


def fit_effects(
    values: Values, causes: Tensor, forms: dict[str, Summary], classes: dict[str, int]
) -> tuple[Effects, Tensor]:
    """How to prepare the effects, and the inputs of these pairs. `causes` are standardised."""
    shapes = {name: tuple(values[name].shape[1:]) for name in forms}
    functions = {name: form for name, form in forms.items() if callable(form)}
    effects = Effects(shapes, classes, functions)
    prepared = effects.prepared(values)
    members: dict[tuple[Any, Any], dict[str, int]] = {}
    for name, form in forms.items():
        lengths, form = shapes[name] or (1,), "vector" if callable(form) else form
        axis = int(np.argmax(lengths)) if form == "auto" else 0
        if (
            lengths[axis] < (least := SHORTEST_SERIES if form == "series" else 2)
            and form in FORMS[2:]
        ):
            raise ValueError(
                f"As {form}, {name!r} needs a first axis of at least {least}, but has the shape "
                f"{shapes[name]}. Use 'vector'."
            )
        is_alone = form == "vector" or (form == "auto" and lengths[axis] < 3)
        key = ("vector", name) if is_alone else (form, lengths[axis])
        members.setdefault(key, {})[name] = axis
    groups, columns = [], []
    for (form, _), axes in members.items():
        steps = Group(axes, None).steps(prepared)
        if form == "auto" and is_exchangeable(steps, causes):
            form = "rows"
        is_long = steps.shape[1] >= SHORTEST_SERIES * (2 if steps[0].numel() <= SHORT else 1)
        is_pooled = form in ("rows", "series") or (form == "auto" and is_long)
        pooling, found = fit_pooling(steps, causes, form != "rows") if is_pooled else (None, steps)
        groups.append(Group(axes, pooling))
        columns.append(found.flatten(1))
    warp: Warp = fit_warp(table := torch.cat(columns, 1))
    inputs = warp.inputs(table)
    return replace(effects, groups=tuple(groups), warp=warp, familiar=_familiar(inputs)), inputs


def _familiar(inputs: Tensor) -> Familiar:
    variances, directions = torch.linalg.eigh(inputs.T @ inputs / len(inputs))
    whitening = directions / variances.clamp(min=_FLATTEST).sqrt()
    points = inputs[:: -(-len(inputs) // _REMEMBERED)] @ whitening
    nearest = torch.cdist(points, points).fill_diagonal_(torch.inf).amin(1)
    return Familiar(whitening, points.float(), max(_MARGIN * float(nearest.max()), 0.1))
