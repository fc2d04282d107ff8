"""A loop over time that compiles to a real loop."""

from collections.abc import Callable
from typing import Any, Self

import torch
from pyro.poutine.messenger import Messenger
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map, tree_unflatten

from ..model.counting import is_inside_scan
from .ir import structure
from .ir.exactness import settle
from .ir.graph import literal, placeholder
from .trace import Tracer, active_tracer

Step = Callable[[Any, Any], tuple[Any, Any]]


class _NoSites(Messenger):
    def __enter__(self) -> Self:
        self._token = is_inside_scan.set(True)
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        is_inside_scan.reset(self._token)
        super().__exit__(*error)

    def _pyro_sample(self, msg: Any) -> None:
        raise ValueError(
            f"The site {msg['name']!r} is inside the step of a scan. Sample before the scan, "
            "and observe what it returns after it."
        )


def scan(step: Step, init: Any, xs: Any) -> tuple[Any, Any]:
    """Run `carry, y = step(carry, x)` along the first axis of `xs`; return (carry, stacked ys).

    The carry, `xs` and `y` are tensors or tuples of tensors, and `y` may be None. The carry keeps
    its shapes. `step` must be a pure function, since it is traced once, and holds no Pyro sites.
    The time to compile does not grow with the number of steps.

    Returns:
        The last carry, and the outputs of all the steps, stacked along a new first axis.

    Example:
        def step(total, x):
            return total + x, total + x

        total, running = pp.scan(step, torch.tensor(0.0), torch.ones(3))  # 3, and [1, 2, 3]
    """
    sequences, layout = tree_flatten(xs)
    lengths = {len(x) if isinstance(x, Tensor) and x.ndim else 0 for x in sequences}
    if len(lengths) != 1 or 0 in lengths:
        raise ValueError("scan needs xs to be tensors with a common, non-empty first axis.")
    length = lengths.pop()
    carry = tree_map(torch.as_tensor, init)
    tracer = active_tracer.get()
    with _NoSites():
        if tracer is not None:
            return _traced(tracer, step, carry, xs, length)
        emitted: list[Any] = []
        for parts in zip(*(x.unbind() for x in sequences), strict=True):
            update, y = step(carry, tree_unflatten(parts, layout))
            if not emitted:
                _check_carry(carry, update)
            carry = update
            emitted.append(y)
    return carry, tree_map(lambda *ys: None if ys[0] is None else torch.stack(ys), *emitted)


def _check_carry(carry: Any, update: Any) -> None:
    before, after = (tree_map(lambda x: tuple(x.shape), tree) for tree in (carry, update))
    if tree_flatten(before) != tree_flatten(after):
        raise ValueError(f"The step of a scan changed the carry's shape from {before} to {after}.")


def _traced(tracer: Tracer, step: Step, init: Any, xs: Any, length: int) -> tuple[Any, Any]:
    (starts, carry_layout), (sequences, x_layout) = tree_flatten(init), tree_flatten(xs)
    sequences = [x[:] for x in sequences]  # any torch call promotes a model's own tensors
    arrays = [tracer.read(x) for x in sequences]
    slices = [
        tracer.variable(x[0], is_shared=array.is_shared)
        for x, array in zip(sequences, arrays, strict=True)
    ]
    for (_, slot), array in zip(slices, arrays, strict=True):
        if array.is_constant:  # so that the loop need not check an index
            slot.node.extremes = array.node.detail.min(), array.node.detail.max()
    x = tree_unflatten([tensor for tensor, _ in slices], x_layout)
    requirements = tracer.lowering.requirements
    earlier = len(requirements)
    while True:  # a carry that starts as an integer may become real
        del requirements[earlier:]
        carries = [tracer.variable(start) for start in starts]
        tracer.scans += 1
        try:
            update, y = step(tree_unflatten([tensor for tensor, _ in carries], carry_layout), x)
        finally:
            tracer.scans -= 1
        _check_carry(init, update)
        updates = tree_flatten(update)[0]
        pairs = list(zip(starts, updates, strict=True))
        widened = [start.to(torch.promote_types(start.dtype, new.dtype)) for start, new in pairs]
        if [start.dtype for start in starts] == [start.dtype for start in widened]:
            break
        starts = widened
    leaves, y_layout = tree_flatten(y)
    ys = [leaf for leaf in leaves if leaf is not None]
    carried = [
        (slot, tracer.read(start), tracer.read(new))
        for (_, slot), (start, new) in zip(carries, pairs, strict=True)
    ]
    if inner := requirements[earlier:]:  # a last carry says whether they have held at every step
        held = placeholder((), "bool")
        carried.append((held, literal(1, "bool"), held & structure.everywhere(inner)))
    finals, stacked = structure.scan(
        length,
        carried,
        [(slot, steps) for (_, slot), steps in zip(slices, arrays, strict=True)],
        [tracer.read(leaf) for leaf in ys],
    )
    for result in [*finals, *stacked][:1]:
        settle(result.node.args[0].node, [])
    requirements[earlier:] = finals[len(updates) :]
    final = [tracer.stand_in(*pair) for pair in zip(updates, finals, strict=False)]
    outputs = (
        tracer.stand_in(leaf.expand(length, *leaf.shape), value)
        for leaf, value in zip(ys, stacked, strict=True)
    )
    emitted = [None if leaf is None else next(outputs) for leaf in leaves]
    return tree_unflatten(final, carry_layout), tree_unflatten(emitted, y_layout)
