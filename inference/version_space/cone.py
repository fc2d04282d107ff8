"""A perceptron's version space as a cone: its walls, a point inside it, and its widest margin."""

from dataclasses import dataclass

import numpy as np
from scipy import optimize, special

from .workers import Floats


class NotSeparable(ValueError):
    """No weights classify every pattern."""


@dataclass(frozen=True)
class Cone:
    """w ~ N(0, I) with patterns·w + noise × ε > 0, where a pattern is y x and ε ~ N(0, I)."""

    patterns: Floats
    noise: float = 0.0

    def unit_walls(self) -> tuple[Floats, Floats]:
        """The normals, and the share of each that lies along its own ε; empty without noise."""
        length = np.hypot(np.hypot.reduce(self.patterns, axis=1), self.noise)
        if not length.all():
            raise _not_separable(f"row {length.argmin()} is all zeros, and there is no bias")
        return self.patterns / length[:, None], self.noise / length if self.noise else length[:0]

    def inner_point(self) -> Floats:
        """Weights that classify every pattern. Raises NotSeparable if there are none."""
        normals, _ = self.unit_walls()
        # Separability survives any change of basis, so look in one where the cone is not thin.
        unit = np.abs(normals).max(0)
        unit[unit == 0] = 1
        _, spread, axes = np.linalg.svd(np.linalg.qr(normals / unit, mode="r"), full_matrices=False)
        kept = spread > 1e-13 * spread[0]
        basis = axes[kept].T / spread[kept] / unit[:, None]
        rounded = normals @ basis
        rounded /= np.linalg.norm(rounded, axis=1, keepdims=True)
        w = _widest(rounded)
        if w is None or not np.all(normals @ (w := basis @ w) > 0):
            raise _not_separable("no hyperplane has the two classes on opposite sides")
        w = w / np.hypot.reduce(w)
        # Without its last digits, the point is the same however many threads BLAS used.
        short = w.astype(np.float32).astype(np.float64)
        return short if np.all(normals @ short > 0) else w

    def best_point(self) -> Floats:
        """The probit MAP; without noise, its limit, the unit vector of maximum margin."""
        if self.noise:
            return _probit_mode(self.patterns / self.noise)
        self.inner_point()
        w = _widest(self.patterns / np.abs(self.patterns).max(), must_be_shortest=True)
        if w is None:
            raise ValueError(
                "The maximum margin is too thin beside the size of the inputs to be found. "
                "Standardise the columns, or use the noise model, Perceptron(noise=1.0)."
            )
        return w / np.hypot.reduce(w)


def _not_separable(reason: str) -> NotSeparable:
    return NotSeparable(
        f"The data are not separable: {reason}, so the version space is empty. Use the noise "
        "model, as in Perceptron(noise=1.0) or version_space(X, y, noise=1.0)."
    )


def _widest(rows: Floats, must_be_shortest: bool = False) -> Floats | None:
    """The shortest w with rows·w ≥ 1, or None. Rows join the problem only once they are violated.

    Where rounding defeats that, a linear programme finds some such w, or proves that there is none.
    """
    batch = 2 * rows.shape[1] + 64
    chosen = np.arange(min(batch, len(rows)))
    while True:
        w = _least_distance(rows[chosen])
        if w is None and not must_be_shortest:
            w = _linear_programme(rows[chosen])
        if w is None:
            return None
        margins = rows @ w
        margins[chosen] = np.inf
        worst = np.argsort(margins, kind="stable")[:batch]
        worst = worst[margins[worst] < 1 - 1e-9]
        if not len(worst):
            return w
        chosen = np.union1d(chosen, worst)


def _least_distance(rows: Floats) -> Floats | None:
    """Non-negative least squares finds the support vectors (Lawson and Hanson); they fix w."""
    target = np.r_[np.zeros(rows.shape[1]), 1.0]
    try:
        dual, _ = optimize.nnls(np.vstack([rows.T, np.ones(len(rows))]), target, maxiter=10**6)
    except RuntimeError:
        return None
    support = rows[dual > 0]
    w = np.linalg.lstsq(support, np.ones(len(support)), rcond=None)[0]
    return w if np.all(rows @ w > 1 - 1e-3) else None


def _linear_programme(rows: Floats) -> Floats | None:
    """Maximise t subject to rows·w ≥ t and |w| ≤ 1: the cone is empty if the answer is 0."""
    p, d = rows.shape
    result = optimize.linprog(
        np.r_[np.zeros(d), -1.0], np.c_[-rows, np.ones(p)], np.zeros(p), bounds=(-1, 1)
    )
    if not result.success:
        raise ValueError(f"Could not tell whether the data are separable: {result.message}")
    least = (rows @ result.x[:d]).min()
    return result.x[:d] / least if least > 1e-12 else None


def _probit_mode(patterns: Floats) -> Floats:
    """Newton's method on |w|²/2 − Σ log Φ(patterns·w), which is convex."""

    def energy(w: Floats) -> float:
        return float(w @ w / 2 - special.log_ndtr(patterns @ w).sum())

    w = np.zeros(patterns.shape[1])
    for _ in range(500):
        margins = patterns @ w
        pull = np.sqrt(2 / np.pi) / special.erfcx(-margins / np.sqrt(2))  # φ / Φ
        bend = np.clip(pull * (margins + pull), 0, 1)
        gradient = w - pull @ patterns
        hessian = np.eye(len(w)) + (patterns.T * bend) @ patterns
        unit = np.sqrt(hessian.diagonal())
        step = np.linalg.lstsq(hessian / np.outer(unit, unit), gradient / unit)[0] / unit
        before = energy(w)
        if gradient @ step < 1e-12 * (1 + before):
            return w - step
        while energy(w - step) > before:
            step /= 2
        w = w - step
    raise ValueError("The probit fit did not converge. Standardise the columns, or raise noise.")
