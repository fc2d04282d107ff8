"""Integers in a graph of floats. They are exact up to 2⁵³, and narrow types wrap round."""

import math

import numpy as np

from .graph import Array, Node, apply, ordered

EXACT_UP_TO = 2**53
_ASSUMED = 2.0**20  # the size of a latent, or of any value that the graph does not bound
_NO_LARGER = {"neg", "abs", "cast", "floor", "with_slopes", "maximum", "minimum", "max", "embed"}
_NO_LARGER |= {"relu"}


class Magnitudes:
    """Bounds on the size of the values of a graph's nodes."""

    def __init__(self) -> None:
        self._known: dict[Node, float] = {}

    def of(self, x: Array) -> float:
        for node in ordered([x], known=self._known):
            with np.errstate(over="ignore"):
                self._known[node] = self._of(
                    node, np.array([self._known[a.node] for a in node.args])
                )
        return self._known[x.node]

    def wrapped(self, x: Array, least: int, most: int) -> Array:
        """x, brought into a narrow type's range as the processor would."""
        span = most - least + 1
        result = x - span * apply("floor", (x - least) * (1 / span))
        self._known[result.node] = min(self.of(result), span)
        return result

    def _of(self, node: Node, args: np.ndarray) -> float:
        match node.op:
            case _ if node.dtype == "bool":
                return 1
            case _ if node.extremes is not None:
                return max(map(abs, node.extremes))
            case "data" | "literal":
                return float(abs(node.detail).max(initial=0, where=np.isfinite(node.detail)))
            case op if op in _NO_LARGER or op in ("where", "result"):
                return args.max(initial=0)
            case "take" | "fmod":
                return args[1]
            case "add" | "sub":
                return args.sum()
            case "mul":
                return np.maximum(args, 1e-300).prod()
            case "div":
                divisor = node.args[1]
                least = abs(divisor.node.detail).min() if divisor.is_constant else 1
                return args[0] / (least or 1)
            case "pow":
                return args[0] ** args[1]
            case "sum" | "scatter" | "dot":
                terms = math.prod(node.args[0].shape[k] for k in node.detail)
                return terms * (np.maximum(args, 1).prod() if node.op == "dot" else args[-1])
            case "scan":
                largest, length = args.max(initial=0), node.detail.length
                multiplies = any(step.op == "mul" for step in node.detail.body)
                return largest**length if multiplies else largest * (length + 1)
        return _ASSUMED
