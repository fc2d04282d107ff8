"""What one fit says about rows that it has not seen."""

from dataclasses import dataclass, replace

import numpy as np

INTERVAL = (0.05, 0.95)
SMALLEST_PROBABILITY = float(np.finfo(float).eps)  # as in scikit-learn's log_loss


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Predictions:
    """Arrays with rows on the first axis; None where one does not apply.

    Attributes:
        row_losses: −log q(y|x), in nats.
        predictions: The most probable class's number, or the predictive mean.
        probabilities: (rows, classes).
        noise, ignorance: The members' mean entropy and the rest of the predictive entropy; or
            their mean variance and the variance of their means.
        lower, upper: The 5% and 95% quantiles of the predictive distribution.
        pit: Its distribution function at y, which is uniform if it is calibrated.
    """

    row_losses: np.ndarray
    predictions: np.ndarray
    probabilities: np.ndarray | None = None
    noise: np.ndarray | None = None
    ignorance: np.ndarray | None = None
    lower: np.ndarray | None = None
    upper: np.ndarray | None = None
    pit: np.ndarray | None = None
    _chain_losses: np.ndarray | None = None  # (rows, chains): of each chain's members alone
    _restart_losses: np.ndarray | None = None  # (rows, restarts): the MAP's, most probable first
    _shuffled_losses: np.ndarray | None = None  # of each target, given another row's inputs

    def _of_rows(self, rows: slice) -> "Predictions":
        return replace(self, **{k: v[rows] for k, v in vars(self).items() if v is not None})

    def _among(self, seen: np.ndarray, classes: int) -> "Predictions":
        """Those of a fit that had only the classes `seen`, and numbered them in turn."""
        probabilities = np.zeros((len(self.predictions), classes))
        probabilities[:, seen] = self.probabilities
        return replace(self, probabilities=probabilities, predictions=seen[self.predictions])


def class_predictions(log_q: np.ndarray, y: np.ndarray) -> Predictions:
    """From (rows, classes) log probabilities."""
    return Predictions(
        row_losses=-log_q[np.arange(len(y)), y],
        predictions=log_q.argmax(1),
        probabilities=np.exp(log_q),
    )


def floored(losses: np.ndarray) -> np.ndarray:
    """Count a probability of 0 as SMALLEST_PROBABILITY."""
    return np.where(np.isposinf(losses), -np.log(SMALLEST_PROBABILITY), losses)


def joined(parts: list[Predictions]) -> Predictions:
    """The rows of all the parts in turn, with as many chains or restarts as all of them have."""

    def join(name: str) -> np.ndarray | None:
        arrays = [getattr(part, name) for part in parts]
        if any(array is None for array in arrays):
            return None
        if arrays[0].ndim > 1:
            columns = min(array.shape[1] for array in arrays)
            arrays = [array[:, :columns] for array in arrays]
        return np.concatenate(arrays)

    return Predictions(**{name: join(name) for name in vars(parts[0])})  # type: ignore[arg-type]
