"""When torch's own kernels are faster than the native code.

The rules read the graph. They cannot time the two, or a result would depend on more than the seed.
`benchmarks/layer_backends.py` is their measurement, on one core with 16 chains.
"""

import math
from collections.abc import Iterable, Iterator

import torch

from ..compiler.codegen.schedule import work
from ..compiler.ir.graph import Array, Node, ordered
from ..compiler.ir.terms import PRODUCT
from ..compiler.ir.windows import Role, leading_shape

# Dense, recurrent, attention and convolutional layers all draw level near this width.
_BLAS_SIDE, _BLAS_WORK = 256, 6e7
_LAPACK_SIDE = 200  # a Gaussian process is faster natively at 100 points, and in torch at 200
_WORK_OF_A_TURN = 5e7


def suits_torch(value: Array) -> bool:
    """Whether the graph has a large Cholesky factor, or most of its work is in large products."""
    nodes = ordered([value])
    if any(node.op == "scan" and node.detail.length >= _BLAS_SIDE for node in nodes):
        return False  # torch would unroll the loop
    if any(node.op == "cholesky" and node.shape[-1] >= _LAPACK_SIDE for node in nodes):
        return True
    return sum(_large_products(nodes)) >= max(_BLAS_WORK, work(nodes) / 2)


def suits_turns(value: Array, device: torch.device) -> bool:
    """Whether a chain is so much work that torch is faster on one at a time than by `vmap`."""
    return device.type == "cpu" and work(ordered([value])) >= _WORK_OF_A_TURN


def _large_products(nodes: Iterable[Node], steps: int = 1) -> Iterator[int]:
    """The work of each product that is long on all its three sides."""
    for node in nodes:
        if node.op == "scan":
            yield from _large_products(node.detail.body, steps * node.detail.length)
        elif _is_product(node) and min(_sides(node, steps)) >= _BLAS_SIDE:
            yield steps * work([node])


def _is_product(node: Node) -> bool:
    return node.term.kind == "product" if node.op == "window" else node.term == PRODUCT


def _sides(node: Node, steps: int) -> tuple[int, int, int]:
    """A product's rows, columns and terms. Steps of a loop and places of an image count as rows."""
    is_window = node.op == "window"
    shape = leading_shape(node) if is_window else node.args[0].shape
    kept = len(shape) - len(node.detail)
    weights, inputs = node.args if is_window else node.args[::-1]
    rows, columns = (
        math.prod(shape[k] for k in range(kept) if not x.varies_along(k)) for x in (weights, inputs)
    )
    places = math.prod(node.term.places(Role.OUTPUT)) if is_window else 1
    return rows * steps * places, columns, math.prod(shape[kept:])
