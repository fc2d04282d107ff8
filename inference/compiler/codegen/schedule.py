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
from ..ir.windows import leading_shape

NODES_PER_NEST = 48  # LLVM's time grows faster than a block's length
_SHORT_DOT = 3
_USUAL_ITERATIONS = 16
_ELEMENTS_PER_BLOCK = 768
_WIDE_ROW, _ELEMENTS_PER_WIDE_BLOCK = 256, 3072
_CACHED_WEIGHTS = 2**14
_FEW_ROWS, _BEYOND_CACHE = 6, 2**17  # the second in elements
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


def _rows_of_loop(node: Node) -> int:
    """The independent rows of a scan, or of the scan that this is a result of, if it has any."""
    scan = node.args[0].node if node.op == "result" else node
    return scan.detail.rows if scan.op == "scan" and scan.detail.rows >= _FEW_ROWS else 0


def loop_shape(node: Node) -> Shape:
    if node.op == "scan":
        return (node.detail.rows,)
    if node.op == "window":
        return leading_shape(node)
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
        if node.op == "window":
            return math.prod(shape) * node.term.terms()
        if node.op in ("cholesky", "invert_lower"):
            return math.prod(shape) * shape[-1] // 6
        return math.prod(shape) * (_FUNCTION_WORK if node.op in _FUNCTIONS else 1)

    return sum(of(node) for node in nodes if node.op not in SOURCES | {"result"})


def result_axis(node: Node, axis: int) -> int | None:
    """The axis of the result that a loop axis runs along. None: the loop adds up over it."""
    if node.op not in REDUCTIONS and node.op not in ("dot", "window"):
        return axis
    if axis in node.detail:
        return None
    return axis - sum(k < axis for k in node.detail) + (node.op == "scatter")


def operand_axes(node: Node, axis: int) -> Sequence[int | None]:
    """For each operand, the axis that a loop axis runs along."""
    if node.op == "embed":
        return [place.axis_over(axis, node.shape[axis]) for place in node.detail]
    if node.op == "scan":  # the starts and the sequences; outer values have no rows
        given = [0] * len(node.detail.carries) + [1] * len(node.detail.slices)
        return given + [-1] * (len(node.args) - len(given))
    return [axis, axis + 1] if node.op == "take" else [axis] * len(node.args)


def is_in_register(user: Node, arg: Array) -> bool:
    """Whether a node can take this operand from the same iteration of the same nest."""
    is_elementwise = arg.node.op not in REDUCTIONS and user.op not in ("take", "dot")
    return is_elementwise and arg.is_whole and not (user.op == "scatter" and arg == user.args[0])


def _can_split(node: Node) -> bool:
    return is_fusable(node) or node.op in ("dot", "embed", "window") or _rows_of_loop(node) > 0


def _row_axis(node: Node, rows: int, inside: dict[Node, int]) -> int | None:
    """A loop axis along which the node reads only its own rows of what the block computes."""
    if node.op == "result":
        loop = node.args[0].node.detail
        return int(node.detail >= len(loop.carries) and loop.length > 1)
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
        footprint.update({n: math.prod(node.shape) for n in loop_shape(node) if n >= _FEW_ROWS})
    lengths = [n for n, _ in reversed(footprint.most_common())]
    long = [n for n in lengths if n >= MANY_ROWS]
    plan = _plan(left, long)
    if (stored := _stored(plan)) < _BEYOND_CACHE:
        return plan
    # A small batch of images has few rows, but blocks of them save most of the memory.
    others = [_plan(left, [*long, n]) for n in lengths[-3:]]
    return min((x for x in others if _stored(x) < stored / 2), key=_stored, default=plan)


def _stored(plan: Sequence[Stage | Blocks]) -> int:
    """The elements that are kept whole, because a later part of the plan reads them."""
    kept: set[Node] = set()
    for part in plan:
        kept |= {arg.node for node in part.nodes for arg in node.args} - set(part.nodes)
    return sum(math.prod(node.shape) for node in kept if node.op not in SOURCES)


def _plan(left: list[Node], lengths: Sequence[int]) -> list[Stage | Blocks]:
    """Axes of these lengths may go in blocks. A node prefers those that come later."""
    rank = {n: k for k, n in enumerate(lengths)}
    rows_of = {}
    for node in filter(_can_split, left):
        if node.op == "result":
            own = [_rows_of_loop(node)]
        else:
            own = [n for n in loop_shape(node) if n in rank and _row_axis(node, n, {}) is not None]
        if own := [n for n in own if n in rank]:
            rows_of[node] = max(own, key=rank.__getitem__)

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
        block = _block_size(inside, rows)
        plan.append(Blocks(list(inside), rows, block, _fuse(list(inside), inside), inside))
        left = [node for node in left if node in waiting]
    return plan


def in_same_blocks(nodes: Iterable[Node], blocks: Blocks, slots: Iterable[Node]) -> Blocks:
    """The body of a scan whose rows are those of the current block."""
    left, inside = [node for node in nodes if node.op not in SOURCES], dict.fromkeys(slots, 0)
    for node in left:
        axis = _row_axis(node, blocks.rows, inside)
        assert axis is not None and result_axis(node, axis) is not None
        inside[node] = axis
    return Blocks(left, blocks.rows, blocks.block, _fuse(left, inside), inside)


def _block_size(inside: dict[Node, int], rows: int) -> int:
    """Tiles divide 12. Wide rows, such as images, go fewer at a time, so as to stay in cache."""
    sizes = [(math.prod(node.shape), result_axis(node, axis)) for node, axis in inside.items()]
    widest = max((size // rows for size, axis in sizes if axis is not None), default=1)
    if widest <= _WIDE_ROW:
        return 12 * min(max(_ELEMENTS_PER_BLOCK // (12 * widest), 2), 8)
    # Each block reads all the weights, so it should not be much smaller than they are.
    room = max(_ELEMENTS_PER_WIDE_BLOCK, *(_weights(node, axis) for node, axis in inside.items()))
    return next((block for block in (24, 12, 6) if block * widest <= room), 3)


def _weights(node: Node, axis: int) -> int:
    """The size of what a node reads again for every block."""
    if node.op == "scan":  # each step reads them, but holds only its own share of the row
        size = sum(_weights(inner, 0) for inner in node.detail.body)
        return size * node.detail.length if size > _CACHED_WEIGHTS else size
    shared = [x for x in node.args if node.op in ("dot", "window") and not x.varies_along(axis)]
    return sum(math.prod(n for k, n in enumerate(x.shape) if x.varies_along(k)) for x in shared)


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
