"""Whether a fit takes minibatches, of what size, and how often it may pass through the table.

The rules count arithmetic and rows, and never seconds, so that a seed gives one result.
"""

import math
from collections.abc import Callable, Set
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ..compiler.codegen.schedule import work
from ..compiler.ir.graph import ordered
from ..compiler.trace import trace_paths
from ..density.backends import may_jump
from ..errors import BackendRefused, NotTraceable, held_warnings, warn
from ..methods.engine import Engine
from ..model.joint import LogJoint
from .batches import Batches, BatchJoint, Deal, dealt
from .evidence import Scales
from .row_model import CHAINS_IN_A_VECTOR, RowModel
from .rows import Weighted

# Minibatches pay on many rows, or on fewer that are each costly. Work is that of one value.
_MANY_ROWS, _MUCH_WORK = 5000, 4e6
_SOME_ROWS, _COSTLY_ROW = 512, 1.5e4
_SIZES, _LEAST_BATCHES = (128, 512), 8
_PASSES, _LEAST_PASSES = 140, 30
_LEAST_VISITS, _VERY_LONG = 1.2e6, 100_000  # visits are passes × rows
_USUAL_ROW, _READING_A_ROW, _LEAST_WORK = 2400, 150, 1.2e10  # work
_TRAINING_SHARE, _MOST_EPOCHS, _EPOCHS_OF_A_LINE, _AMPLE_VISITS = 0.7, 300, 60, 6_000_000
_SHRUNK = 0.3  # of a draw from the prior, which would saturate many units
_NETWORK_ROW = 400  # work; with less, a row has no hidden layer to speak of
_ROWS_TRIED, _ROWS_TO_START = 128, 2048


@dataclass(frozen=True)
class BatchPlan:
    model: RowModel
    sample: RowModel  # on a few rows, and with weights. It stands in for the table in eager runs.
    size: int
    row_work: float

    @property
    def is_network(self) -> bool:
        return self.row_work >= _NETWORK_ROW

    @property
    def passes(self) -> float:
        """What a whole fit may spend. A very long table repeats itself, and so needs fewer.

        Rows that are cheaper than the default network's get more. So does a table that is only
        just long, since a network takes many steps to find a fine pattern, whatever the rows.
        """
        rows, cost = len(self.model.rows[0]), self.row_work + _READING_A_ROW
        usual = _PASSES * math.sqrt(min(1, _VERY_LONG / rows))
        usual = max(usual, _LEAST_VISITS / rows, _LEAST_PASSES) * max(_USUAL_ROW / cost, 1)
        return max(usual, _LEAST_WORK / (rows * cost)) if rows >= _MANY_ROWS else usual

    @property
    def epochs(self) -> int:
        """The passes that training takes."""
        rows = len(self.model.rows[0])
        most = _MOST_EPOCHS if self.is_network else _EPOCHS_OF_A_LINE
        if rows >= _MANY_ROWS:
            most = max(most, _AMPLE_VISITS // rows)  # what looks like a line may be a small network
        return min(math.ceil(_TRAINING_SHARE * self.passes), most)

    def deal(self, *groups: Tensor) -> Deal:
        """Each group of row numbers gets batches of its own. Together they are all the rows."""
        x, _, *weights = self.model.rows
        counts = weights[0] if weights else None
        return dealt(groups or [torch.arange(len(x))], counts, self.size, self.model.seed)

    def small_points(self, scales: Scales, joint: LogJoint, count: int, held: Set[str]) -> Tensor:
        """Draws from the prior with smaller weights, and with the `held` sites at their medians."""
        sample, held = self.sample, {*held, *scales.names}
        proposed = sample.start(sample.seed) if sample.start else {}
        z = sample.prior_points(joint, count, held)
        centre = sample.prior_points(joint, 1, {*held, *scales.weights})
        return torch.where(scales.mask({*scales.weights} - {*proposed}), centre.lerp(z, _SHRUNK), z)

    def compile(
        self,
        engine: Engine,
        deal: Deal | None = None,
        objective: Callable[[LogJoint, Tensor], Tensor] = LogJoint.__call__,
        chains: int = CHAINS_IN_A_VECTOR,
    ) -> Batches | None:
        """None if only whole tables can be compiled, as when a model gives x to NumPy.

        The engine is that of a joint of `sample`.
        """
        deal, is_optional = deal or self.deal(), self.model.batch_size is None
        x, c, *_ = self.model.rows
        function = BatchJoint(engine.joint, objective, x, c, deal)
        try:
            with held_warnings() as held:
                density = engine.compile(function, len(deal.rows) - 1, chains)
        except BackendRefused:
            if is_optional:
                return None
            raise
        if density.backend == "eager" and is_optional:
            return None
        for warning in held:
            warn(*warning)
        # A batch's number, and a test of its data, would look like jumps.
        few = engine.joint.on_rows(slice(_ROWS_TRIED))
        density.looks_for_jump = partial(_may_jump, few, engine.points[0])
        return Batches(engine, density, deal)


def plan_batches(model: RowModel) -> BatchPlan | None:
    """None if every gradient is to read every row."""
    rows, size = len(model.rows[0]), model.batch_size
    if rows < _SOME_ROWS if size is None else size >= rows:
        return None
    sample = _sample(model, _ROWS_TRIED if model.is_standardised else _ROWS_TO_START)
    try:
        joint = sample.joint().on_rows(slice(_ROWS_TRIED))
        whole = _work(joint)
        if size is None and not _pays(rows, whole / _ROWS_TRIED):
            return None
        is_sum = _is_sum_over_rows(joint, sample.engine(joint).points)
    except (RuntimeError, ValueError, IndexError):
        model.engine(model.joint())  # which raises, if the fault is not that of the fewer rows
        is_sum = False
    if not is_sum:
        if size is None:
            return None
        raise ValueError(
            f"batch_size={size} needs a model that treats each row on its own, but this one's log "
            "density is not a sum over the rows. It may use a statistic of x, such as its mean, or "
            "have a latent or a factor for each row. Leave batch_size at None, to use every row."
        )
    half = len(joint.args[0]) // 2
    row_work = max(whole - _work(joint.on_rows(slice(half))), 1) / (len(joint.args[0]) - half)
    if size is None:
        usual = min(max(math.isqrt(rows) // 2, _SIZES[0]), _SIZES[1], rows // _LEAST_BATCHES)
        size = max(usual, round(whole / row_work) - _ROWS_TRIED)  # what no row needs is paid again
        if size > rows // _LEAST_BATCHES or not _pays(rows, row_work):
            return None
    return BatchPlan(model, sample, max(size, 2), row_work)


def _pays(rows: int, row_work: float) -> bool:
    return rows * row_work >= _MUCH_WORK and (rows >= _MANY_ROWS or row_work >= _COSTLY_ROW)


def _sample(model: RowModel, count: int) -> RowModel:
    generator = np.random.default_rng(model.seed)

    def some(x: Tensor, c: Tensor, weights: Tensor | None = None) -> tuple[Tensor, ...]:
        rows = torch.from_numpy(generator.choice(len(x), min(count, len(x)), replace=False))
        ones = torch.ones(len(rows), dtype=torch.float64)
        return x[rows], c[rows], ones if weights is None else weights[rows]

    return replace(
        model,
        model=model.model if len(model.rows) == 3 else Weighted(model.model),
        rows=some(*model.rows),
        first_rows=model.first_rows and some(*model.first_rows),
    )


def _work(joint: LogJoint) -> float:
    try:
        return work(ordered([trace_paths(joint, torch.zeros(joint.size, dtype=torch.float64))[0]]))
    except NotTraceable:
        return 0


def _may_jump(joint: LogJoint, example: Tensor) -> bool:
    try:
        return may_jump(joint, example)
    except NotTraceable:
        return True


def _is_sum_over_rows(joint: LogJoint, points: Tensor) -> bool:
    """Whether unequal parts of the rows, in another order, give the whole's density on average."""
    x, c, weights = joint.args
    order = torch.from_numpy(np.random.default_rng(0).permutation(len(x)))
    parts = [rows for rows in order.tensor_split([1, len(x) // 3 + 1]) if len(rows)]
    arguments = [(x[rows], c[rows], len(parts) * weights[rows]) for rows in parts]
    with torch.no_grad():
        for z in points[[0, -1]]:
            values = torch.stack([joint.with_arguments(a, joint.kwargs)(z) for a in arguments])
            if not (values.mean() - joint(z)).abs() <= 1e-9 * (1 + values.abs().sum()):
                return False
    return True
