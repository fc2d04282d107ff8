"""The places in a graph where its value could jump: comparisons, floors and branch cuts.

Most are cleared here, by the graph's structure alone. Those that are left need a numerical test.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from enum import Enum, IntEnum
from typing import NamedTuple

from .graph import COMPARISONS, LOGIC, Array, Node, apply, whole
from .structure import Loop


class Switch(NamedTuple):
    setting: Array | None  # constant between jumps; None if only torch knows where those are
    loops: tuple[Node, ...]  # the scans around it, from the outermost
    may_be_idle: bool  # a guard or a test of equality, which need never change its setting
    is_equality: bool = False


class _Known(Enum):
    """What is known of one element of a node."""

    ZERO = 0  # or false
    POSITIVE = 1  # or true; the other elements are not negative
    INFINITE = 2  # or NaN


class _Reach(IntEnum):
    """How far a setting makes values infinite."""

    NOWHERE = 0
    PART = 1  # as with one component of a mixture
    RESULT = 2


def switches(value: Array) -> list[Switch]:
    """Every switch on which a scalar depends, but for kinks and for walls to −∞."""
    graph, found = _Dependence(value.node), []
    for node, loops in graph.loops.items():
        if node not in graph.varies:
            continue
        if node.op == "opaque" and not node.detail.is_continuous:
            found.append(Switch(None, loops, False))
        elif _is_step(node):
            found.append(Switch(whole(node), loops, False))
        elif node.op in ("fmod", "atan2", "div"):
            found += [Switch(x, loops, node.op == "div") for x in _branch_cuts(node)]
        elif (node.op in COMPARISONS or node.op in LOGIC) and not graph.is_kink(node):
            reach = max(graph.reach[node, _Known.ZERO], graph.reach[node, _Known.POSITIVE])
            is_equality = node.op in ("eq", "ne") and not all(map(graph.is_stepwise, node.args))
            if reach < _Reach.RESULT:
                may_be_idle = bool(reach) or graph.is_rare(node)
                found.append(Switch(whole(node), loops, may_be_idle, is_equality))
    return found


def _is_step(node: Node) -> bool:
    return node.op == "floor" or (node.op == "window" and node.term.kind == "first")


def _branch_cuts(node: Node) -> list[Array]:
    a, b = node.args
    if node.op == "div":  # x / |x|
        return [x.operands()[0] < 0 for x in (a, b) if x.node.op == "abs" and not b.is_constant]
    return [a < 0 if node.op == "atan2" else apply("floor", apply("div", a, b))]


def _operands(node: Node) -> Sequence[Array]:
    """A function with stated slopes is continuous, whatever branches compute it."""
    if node.op == "with_backward" and node.detail.is_continuous:
        return node.detail.inputs
    return [x for x, _ in node.detail] if node.op == "with_slopes" else node.args


class _Dependence:
    """The nodes that a result needs, and what a known element of each does to the result."""

    def __init__(self, result: Node) -> None:
        self.loops: dict[Node, tuple[Node, ...]] = {}  # each node comes after its operands
        self.users: dict[Node, list[Node]] = defaultdict(list)
        self.varies: set[Node] = set()
        self._visit([result], ())
        self.reach: dict[tuple[Node, _Known], _Reach] = defaultdict(lambda: _Reach.NOWHERE)
        self._stepwise: set[Node] = set()
        self._rare: set[Node] = set()
        self._follow_steps()
        self.reach[result, _Known.INFINITE] = _Reach.RESULT
        for node in reversed(self.loops):
            self._follow_walls(node)

    def _visit(self, outputs: Sequence[Node], around: tuple[Node, ...]) -> None:
        stack = [(node, False) for node in outputs]
        while stack:
            node, is_ready = stack.pop()
            if node in self.loops or node.op in ("data", "literal"):
                continue
            if not is_ready:
                stack += [(node, True), *((x.node, False) for x in _operands(node))]
                continue
            self.loops[node] = around
            if (node.op == "input" and not node.detail) or node.op == "scan" or self._varying(node):
                self.varies.add(node)
            for x in _operands(node):
                self.users[x.node].append(node)
            if node.op == "scan":
                loop: Loop = node.detail
                inner = [x.node for x in (*loop.updates, *loop.emitted)]
                self._visit(inner, (*around, node))
                for output in inner:
                    self.users[output].append(node)

    def _varying(self, node: Node) -> list[Array]:
        return [x for x in _operands(node) if x.node in self.varies]

    def _follow_steps(self) -> None:
        for node in self.loops:
            varying = self._varying(node)
            is_made_of_steps = bool(varying) and all(map(self.is_stepwise, varying))
            if node.dtype == "bool" or _is_step(node) or is_made_of_steps:
                self._stepwise.add(node)
            is_exceptional = not is_made_of_steps and (
                node.op in ("eq", "ne") or (node.op in COMPARISONS and _is_infinite(*node.args))
            )
            rare = [x.node in self._rare for x in varying]
            if is_exceptional or (is_made_of_steps and (any if node.op == "and" else all)(rare)):
                self._rare.add(node)

    def is_stepwise(self, x: Array) -> bool:
        return x.node not in self.varies or x.node in self._stepwise

    def is_rare(self, node: Node) -> bool:
        """Whether it tests for an exact value, NaN or ∞, which almost no point gives."""
        return node in self._rare

    def is_kink(self, node: Node) -> bool:
        """Whether it only chooses between the values that it compares, or tests for NaN."""
        if node.op not in COMPARISONS:
            return False
        compared = set(node.args)
        return len(compared) == 1 or (
            bool(self.users[node])
            and all(
                user.op == "where" and set(user.args[1:]) == set(user.args[0].operands())
                for user in self.users[node]
                if user.op != "where" or user.args[0].node is node
            )
            and node.op in ("lt", "le")
        )

    def _follow_walls(self, user: Node) -> None:
        for position, arg in enumerate(user.args):
            for known, outcome in _consequences(user, position):
                reach = self.reach[user, outcome]
                if outcome is _Known.INFINITE:
                    reach = max(reach, _Reach.PART)
                self.reach[arg.node, known] = max(self.reach[arg.node, known], reach)


def _is_infinite(*arrays: Array) -> bool:
    return any(x.is_constant and not (abs(x.node.detail) < math.inf).any() for x in arrays)


def _is_positive(x: Array) -> bool:
    return x.is_constant and (x.node.detail > 0).all()


def _is_zero(x: Array) -> bool:
    return x.is_constant and not x.node.detail.any()


def _consequences(user: Node, position: int) -> Iterator[tuple[_Known, _Known]]:
    """Pairs: if an element of this operand is the first, an element of the user is the second."""
    zero, positive, infinite = _Known
    op, args = user.op, user.args
    if op in ("add", "sub", "mul", "neg", "sum", "dot", "embed", "cast"):
        yield infinite, infinite
    if op in ("and", "mul", "cast", "embed"):
        yield zero, zero
    if op in ("or", "cast", "sum", "embed"):
        yield positive, positive
    if op == "mul" and _is_positive(args[1 - position]):
        yield positive, positive
    if op == "log":
        yield zero, infinite
    if op == "not" or (op == "eq" and _is_zero(args[1])):
        yield from ((zero, positive), (positive, zero))
    if (op == "ne" and _is_zero(args[1])) or (op == "lt" and _is_zero(args[0])):
        yield from ((zero, zero), (positive, positive))
    if op == "or" and args[1 - position].is_constant:  # a mask
        yield zero, zero
    if op == "where" and position == 0:
        branches = zip((positive, zero), args[1:], strict=True)
        yield from ((known, infinite) for known, x in branches if _is_infinite(x))
    if op == "where" and position and (args[0].is_constant or _is_infinite(args[3 - position])):
        yield infinite, infinite
