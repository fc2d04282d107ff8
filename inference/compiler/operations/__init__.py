"""The torch operations that can be lowered to the graph, in one table.

A key is ATen's name, such as "div", or that of one overload, such as "div.Tensor_mode". For an
operation that is not here, torch's own decomposition is tried.
"""

from .bessel import BESSEL
from .declaration import Operation
from .factorisations import FACTORISATIONS
from .gamma import GAMMA
from .indexing import INDEXING
from .layers import LAYERS
from .matrices import MATRICES
from .ordering import ORDERING
from .pointwise import POINTWISE
from .recurrent import RECURRENT
from .reductions import REDUCTIONS
from .rewrites import REWRITES
from .special import SPECIAL
from .windows import WINDOWS

OPERATIONS: dict[str, Operation] = {
    **POINTWISE,
    **SPECIAL,
    **BESSEL,
    **GAMMA,
    **REDUCTIONS,
    **ORDERING,
    **INDEXING,
    **MATRICES,
    **FACTORISATIONS,
    **REWRITES,
    **WINDOWS,
    **LAYERS,
    **RECURRENT,
}
