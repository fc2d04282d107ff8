"""Arithmetic that decides a comparison, an index or a floor is done as the model wrote it.

Elsewhere a product and a sum may be fused, and a quotient may become a product, which rounds
differently. Here that would matter: x / x.max() must reach 1, and 49 / 49 must not floor to 0.
"""

import math

from .graph import Array, Exactness, Node
from .structure import Loop, enclose

_KEEP_SIGN = {"mul", "div", "neg", "abs", "sqrt", "where", "cast", "with_slopes", "embed", "take"}
_KEEP_SIGN |= {"relu"}


def decide_on(*operands: Array | float) -> None:
    """Make exact whatever these operands of one comparison or rounding are computed from."""
    arrays = [x for x in operands if isinstance(x, Array) and not x.is_constant]
    if len(arrays) == 2 and arrays[0] == arrays[1]:  # a test for NaN
        return
    is_about_sign = len(operands) == 2 and any(map(_is_zero_or_infinite, operands))
    for x in arrays:
        _raise_to(x.node, Exactness.SIGN if is_about_sign else Exactness.VALUE)


def _is_zero_or_infinite(x: Array | float) -> bool:
    if isinstance(x, Array):
        return x.is_constant and not x.node.shape and _is_zero_or_infinite(float(x.node.detail))
    return abs(x) in (0, math.inf)


def _raise_to(start: Node, wanted: Exactness) -> None:
    stack = [(start, wanted)]
    while stack:
        node, wanted = stack.pop()
        if node.exactness >= wanted or node.dtype == "bool" or node.op == "call":
            continue
        node.exactness = wanted
        if wanted == Exactness.SIGN and node.op == "exp":
            continue
        if wanted == Exactness.VALUE and node.as_written is not None:
            node.op, node.args, node.detail, node.term = "cast", (node.as_written(),), (), None
        if node.op == "scan":
            settle(node, [*node.detail.updates, *node.detail.emitted])
        else:
            keeps_sign = wanted == Exactness.SIGN and node.op in _KEEP_SIGN
            stack += [(x.node, wanted if keeps_sign else Exactness.VALUE) for x in node.args]


def settle(scan: Node, exact: list[Array]) -> None:
    """Make these values of a scan's body exact, and all that feeds a placeholder which is."""
    loop: Loop = scan.detail
    feeds = [*zip(loop.carries + loop.slices, scan.args, strict=False)]
    feeds += zip(loop.carries, loop.updates, strict=True)
    for x in exact:
        _raise_to(x.node, Exactness.VALUE)
    for _ in range(len(loop.carries) + 1):  # one carry may feed another
        for slot, source in feeds:
            _raise_to(source.node, slot.node.exactness)
    enclose(scan)
