"""Order the graph into loops: fused nests of pointwise work, and blocks of rows around them.

Rows go through in blocks wherever the graph proves them independent, so the workspace stays in
cache and neither it nor the code depends on how many rows there are.
"""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from ..ir.graph import LIBM, POINTWISE, SOURCES, Array, Node
from ..ir.indexing import Shape
from ..ir.structure import MANY_ROWS, REDUCTIONS

NODES_PER_NEST = 48  # LLVM's time grows faster than a block's length
_SHORT_DOT = 3
_USUAL_ITERATIONS = 16
_ELEMENTS_PER_BLOCK = 768
_FUNCTIONS, _FUNCTION_WORK = LIBM | {"exp", "expm1", "log", "log1p", "tanh", "lgamma"}, 16


@dataclass
class Stage:
    """One fused nest, or one operation with loops of its own, followed by any results it has."""

    nodes: list[Node]
    row_axis: int | None = None  # the loop axis that runs over a block only


@dataclass
class Blocks:
    """Stages that run together on one block of rows after another."""

    nodes: list[Node]
    rows: int
    block: int
    stages: list[Stage]
    row_axes: dict[Node, int] = field(repr=False)


def is_short_dot(node: Node) -> bool:
    """A dot with so few terms that it is written out, like a pointwise operation."""
    return node.op == "dot" and math.prod(node.args[0].shape[len(node.shape) :]) <= _SHORT_DOT


def is_fusable(node: Node) -> bool:
    return node.op in POINTWISE or node.op in REDUCTIONS or node.op == "take" or is_short_dot(node)


def loop_shape(node: Node) -> Shape:
    is_reduction = node.op in REDUCTIONS or (node.op == "dot" and not is_short_dot(node))
    return node.args[0].shape if is_reduction else node.shape


def work(nodes: Iterable[Node]) -> int:
    """Roughly, the arithmetic of computing these nodes."""

    def of(node: Node) -> int:
        if node.op == "scan":
            length = node.detail.length
            return (min(length, _USUAL_ITERATIONS) if node.detail.may_stop else length) * work(
                node.detail.body
            )
        shape = node.args[0].shape if node.op == "dot" else loop_shape(node)
        if node.op in ("cholesky", "invert_lower"):
            return math.prod(shape) * shape[-1] // 6
        return math.prod(shape) * (_FUNCTION_WORK if node.op in _FUNCTIONS else 1)

    return sum(of(node) for node in nodes if node.op not in SOURCES | {"result"})


def result_axis(node: Node, axis: int) -> int | None:
    """The axis of the result that a loop axis runs along. None: the loop adds up over it."""
    if node.op not in REDUCTIONS and node.op != "dot":
        return axis
    if axis in node.detail:
        return None
    return axis - sum(k < axis for k in node.detail) + (node.op == "scatter")


def operand_axes(node: Node, axis: int) -> Sequence[int | None]:
    """For each operand, the axis that a loop axis runs along."""
    if node.op == "embed":
        return [place.axis_over(axis, node.shape[axis]) for place in node.detail]
    return [axis, axis + 1] if node.op == "take" else [axis] * len(node.args)


def is_in_register(user: Node, arg: Array) -> bool:
    """Whether a node can take this operand from the same iteration of the same nest."""
    is_elementwise = arg.node.op not in REDUCTIONS and user.op not in ("take", "dot")
    return is_elementwise and arg.is_whole and not (user.op == "scatter" and arg == user.args[0])


def _can_split(node: Node) -> bool:
    return is_fusable(node) or node.op in ("dot", "embed")


def _row_axis(node: Node, rows: int, inside: dict[Node, int]) -> int | None:
    """A loop axis along which the node reads only its own rows of what the block computes."""
    for axis, extent in enumerate(loop_shape(node)):
        along = operand_axes(node, axis) if extent == rows else [None]
        if None in along:
            continue
        sources = (
            (arg, k, result_axis(arg.node, inside[arg.node]))
            for arg, k in zip(node.args, along, strict=True)
            if arg.node in inside
        )
        if all(
            own is not None and arg.indexing.axis_over(own, rows) == k for arg, k, own in sources
        ):
            return axis
    return None


def schedule(nodes: Iterable[Node]) -> list[Stage | Blocks]:
    """`nodes` come in dependency order. Whatever they need from elsewhere is already computed."""
    left = [node for node in nodes if node.op not in SOURCES]
    footprint: Counter[int] = Counter()
    for node in filter(_can_split, left):
        footprint.update({n: math.prod(node.shape) for n in loop_shape(node) if n >= MANY_ROWS})
    rank = {n: k for k, (n, _) in enumerate(reversed(footprint.most_common()))}
    rows_of = {}
    for node in filter(_can_split, left):
        long = [n for n in loop_shape(node) if n in rank and _row_axis(node, n, {}) is not None]
        if long:
            rows_of[node] = max(long, key=rank.__getitem__)

    plan: list[Stage | Blocks] = []
    waiting = set(left)
    while left:
        plain = []
        for node in left:
            if node not in rows_of and not any(arg.node in waiting for arg in node.args):
                plain.append(node)
                waiting.remove(node)
        plan += _fuse(plain, {})
        left = [node for node in left if node in waiting]
        ready = [rows_of[n] for n in left if not any(arg.node in waiting for arg in n.args)]
        if not ready:
            continue
        rows = min(ready, key=rank.__getitem__)  # the lesser first: the main rows then run once
        inside: dict[Node, int] = {}
        for node in left:
            if rows_of.get(node) == rows and not any(arg.node in waiting for arg in node.args):
                axis = _row_axis(node, rows, inside)
                if axis is not None:
                    inside[node] = axis
                    waiting.remove(node)
        by_row = (node for node, axis in inside.items() if result_axis(node, axis) is not None)
        widest = max((math.prod(node.shape) // rows for node in by_row), default=1)
        block = 12 * min(max(_ELEMENTS_PER_BLOCK // (12 * widest), 2), 8)
        plan.append(Blocks(list(inside), rows, block, _fuse(list(inside), inside), inside))
        left = [node for node in left if node in waiting]
    return plan


def _fuse(nodes: list[Node], row_axes: dict[Node, int]) -> list[Stage]:
    """List scheduling. Small nests go first, so that each large one gathers all that it can."""
    position = {node: k for k, node in enumerate(nodes)}
    users: dict[Node, list[Node]] = defaultdict(list)
    blockers = dict.fromkeys(nodes, 0)
    for node in nodes:
        for source in dict.fromkeys(arg.node for arg in node.args if arg.node in position):
            users[source].append(node)
            blockers[node] += 1

    def kind(node: Node) -> tuple[int, Shape, int]:
        if not is_fusable(node):
            return -1, (), 0
        shape, axis = loop_shape(node), row_axes.get(node, -1)
        return math.prod(n for k, n in enumerate(shape) if k != axis), shape, axis

    ready: dict[tuple[int, Shape, int], list[int]] = defaultdict(list)
    for node in nodes:
        if not blockers[node]:
            heapq.heappush(ready[kind(node)], position[node])
    stages = []
    while keys := [key for key, heap in ready.items() if heap]:
        key, later = min(keys), []
        members: dict[Node, None] = {}
        while ready[key] and len(members) < (1 if key[0] < 0 else NODES_PER_NEST):
            node = nodes[heapq.heappop(ready[key])]
            taken = [node, *users[node]] if node.op in ("scan", "call") else [node]
            members.update(dict.fromkeys(taken))
            for user in (user for done in taken for user in users[done] if user.op != "result"):
                blockers[user] -= 1
                if blockers[user]:
                    continue
                args = (arg for arg in user.args if arg.node in members)
                if kind(user) == key and all(is_in_register(user, arg) for arg in args):
                    heapq.heappush(ready[key], position[user])
                else:
                    later.append(user)
        for user in later:
            heapq.heappush(ready[kind(user)], position[user])
        stages.append(Stage(list(members), row_axes.get(next(iter(members)))))

    # A function of one value is cheaper to compute where it is needed than to store on the way.
    home = {node: k for k, stage in enumerate(stages) for node in stage.nodes}
    for node in reversed(nodes):
        homes = {home[user] for user in users[node]}
        varying = {arg.node for arg in node.args if arg.node.shape == node.shape}
        if node.op in POINTWISE and node.shape and len(homes) == 1 and len(varying) <= 1:
            reads = ((user, arg) for user in users[node] for arg in user.args if arg.node is node)
            fits = all(kind(u) == kind(node) and is_in_register(u, arg) for u, arg in reads)
            if fits and (target := homes.pop()) != home[node]:
                stages[home[node]].nodes.remove(node)
                stages[target].nodes.insert(0, node)
                home[node] = target
    return [stage for stage in stages if stage.nodes]
