"""The prior of a table that each class has its own version of."""

from dataclasses import dataclass

from torch import Tensor

from ppmodels.process.sites import normal, spread
from ppmodels.process.sizes import Theta


@dataclass(frozen=True)
class ClassTable:
    """table[c, …, state, k] = shared[…, state, k] + offset[c, …, state, k] + shift[c, …, k].

    Each part is normal. The numbers are the standard deviation of the shared part, and the medians
    of those of the other two, which the data set. A table need not have a shift.
    """

    shape: tuple[int, ...]
    shared: float
    offset: float
    shift: float | None = None

    def draw(self, name: str, relevance: Tensor | float = 1.0) -> Tensor:
        """`relevance` multiplies the spreads of the parts in which the classes differ."""
        table = normal(f"{name}_shared", self.shared, *self.shape[1:])
        for site, (median, shape) in self.offsets(name).items():
            table = table + normal(site, relevance * spread(f"{site}_spread", median), *shape)
        return table

    def offsets(self, name: str) -> dict[str, tuple[float, tuple[int, ...]]]:
        """The sites in which the classes differ, each with its median spread and its shape."""
        sites = {f"{name}_offset": (self.offset, self.shape)}
        if self.shift is not None:
            sites[f"{name}_shift"] = self.shift, (*self.shape[:-2], 1, self.shape[-1])
        return sites

    @staticmethod
    def split(name: str, table: Tensor) -> Theta:
        """Values of the three sites that add up to `table`."""
        shared = table.mean(0)
        shift = (table - shared).mean(-2, keepdim=True)
        offset = table - shared - shift
        return {f"{name}_shared": shared, f"{name}_shift": shift, f"{name}_offset": offset}
