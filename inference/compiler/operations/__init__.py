"""The torch operations that can be lowered to the graph, in one table.

A key is ATen's name, such as "div", or that of one overload, such as "div.Tensor_mode". For an
operation that is not here, torch's own decomposition is tried.
"""

from .declaration import Operation
from .indexing import INDEXING
from .matrices import MATRICES
from .pointwise import POINTWISE
from .reductions import REDUCTIONS
from .rewrites import REWRITES
from .special import SPECIAL

OPERATIONS: dict[str, Operation] = POINTWISE | SPECIAL | REDUCTIONS | INDEXING | MATRICES | REWRITES
