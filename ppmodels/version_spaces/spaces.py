"""The version space as a committee of draws, with its volume and its rivals."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import special
from torch import Tensor

from ppmodels.inference.errors import ConvergenceWarning, warn
from ppmodels.inference.options import check_count
from ppmodels.inference.results.posterior import Posterior
from ppmodels.inference.version_space.chains import CHAINS, FEWEST_DRAWS, WARMUP, sample_cone
from ppmodels.inference.version_space.cone_volume import cone_volumes
from ppmodels.inference.version_space.network_training import train_networks
from ppmodels.inference.version_space.perceptron_rule import train_perceptrons
from ppmodels.inference.version_space.perceptrons import bayes_point, cone_of, posterior_of
from ppmodels.inference.version_space.slices import FEWEST_PARTICLES, sample_networks
from ppmodels.inference.version_space.smc import Volumes
from ppmodels.version_spaces.committees import (
    Committee,
    Family,
    Floats,
    NetworkCommittee,
    Perceptrons,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclass(frozen=True)
class Effort:
    members: int
    particles: int | None
    seed: int
    progress: bool


class VersionSpace(Committee):
    """Draws from the weights that classify every training row. Their vote is the Bayes vote."""

    _effort: Effort
    _posterior: Posterior
    _volumes: Volumes

    @property
    def diagnostics(self) -> dict[str, Any]:
        """Plain values; "converged" says whether the draws can be trusted."""
        return self._posterior.diagnostics

    def log_volume(self) -> float:
        """The log of the space's prior mass, which is the evidence."""
        return float(self._volumes.logs[-1])

    def log_volume_error(self) -> float:
        """The Monte Carlo standard error of `log_volume`, in nats."""
        return float(self._volumes.errors[-1])

    def log_volumes(self) -> pd.DataFrame:
        """The log volume and its standard error after 0, 1, …, p patterns."""
        columns = {"log_volume": self._volumes.logs, "error": self._volumes.errors}
        return pd.DataFrame(columns).rename_axis("patterns")

    def rank_queries(self, X: Any) -> NDArray[np.intp]:
        """Row numbers, from the query that splits the space most evenly: label that one next."""
        return np.argsort(-special.entr(self.shares(X)).sum(1), kind="stable")

    def gibbs(self, members: int = 1, seed: int = 0) -> Committee:
        """One draw, or a committee of several, taken at random from those held."""
        check_count("members", members, 1)
        if members > len(self):
            raise ValueError(f"members is {members}, but the space holds only {len(self)} draws.")
        chosen = np.random.default_rng(seed).choice(len(self), members, replace=False)
        return self._committee(self._points[chosen])

    def trained(self, members: int, seed: int = 0) -> Committee:
        """Opper and Haussler's committee: independent starts, each stopped at zero errors."""
        check_count("members", members, 1)
        check_count("seed", seed, 0)
        return self._committee(self._train(members, seed))

    def distances(
        self, X: Any, sizes: Sequence[int] = (1, 3, 7, 21, 101), seed: int = 0
    ) -> pd.DataFrame:
        """How far committees of each size are from the vote of the whole space, on the rows of X.

        "trained" and "drawn" are the shares of rows on which the majority of trained members, or
        of draws, differs from it. Each is a mean over as many separate committees as fit in the
        largest. The draws themselves differ from the whole space, by about 1/√len(self).
        """
        for size in sizes:
            check_count("Each size", size, 1)
        most, whole = max(sizes), self.predict(X)
        committees = {"trained": self.trained(most, seed), "drawn": self.gibbs(most, seed)}

        def distance(committee: Committee, size: int) -> float:
            groups = np.split(committee._points[: most - most % size], most // size)
            return float(np.mean([self._committee(group).predict(X) != whole for group in groups]))

        table = {name: [distance(c, size) for size in sizes] for name, c in committees.items()}
        return pd.DataFrame(table, index=pd.Index(sizes, name="members"))

    def to_arviz(self) -> Any:
        """The draws, chain by chain, as ArviZ's InferenceData or DataTree."""
        return self._posterior.to_arviz()

    def _committee(self, points: Floats) -> Committee:
        raise NotImplementedError

    def _train(self, members: int, seed: int) -> Floats:
        raise NotImplementedError


class PerceptronSpace(VersionSpace, Perceptrons):
    """Exact draws of N(0, I) inside the cone. The volume is estimated when first asked for."""

    def __init__(self, family: Family, x: Tensor, c: Tensor, effort: Effort) -> None:
        has_bias, noise = family.process.fit_intercept, family.process.noise
        self._cone, self._effort = cone_of(x.numpy(), c.numpy(), has_bias, noise), effort
        draws = max(-(-effort.members // CHAINS), FEWEST_DRAWS)
        path, found = sample_cone(self._cone, CHAINS, WARMUP, draws, effort.seed, effort.progress)
        self._posterior = posterior_of(path, has_bias, found)
        kept = np.linspace(CHAINS * draws - 1, 0, effort.members).round().astype(int)[::-1]
        super().__init__(family, path.reshape(CHAINS * draws, -1)[kept])

    def bayes_point(self) -> Perceptrons:
        """The mean of the normalised draws: one perceptron that votes much as they all do."""
        return self._committee(bayes_point(self._points)[None])

    def max_margin(self) -> Perceptrons:
        """The unit vector of widest margin, the bias counted as a weight. With noise, the MAP."""
        return self._committee(self._cone.best_point()[None])

    def plot(self, queries: Any = None, ax: "Axes | None" = None) -> "Axes":
        """Draw a space of two or three weights, the bias included, in the queries' cells."""
        from ppmodels.version_spaces.plots import plot_cells

        if self._cone.noise:
            raise ValueError("With noise the space has no walls, so it cannot be drawn.")
        rows = np.empty((0, self._points.shape[1]))
        if queries is not None:
            x = self._family.inputs(queries).numpy()
            has_bias = self._family.process.fit_intercept
            rows = cone_of(x, np.ones(len(x), dtype=np.intp), has_bias, 0.0).patterns
        return plot_cells(self._cone.patterns, rows, self._points, self.classes_, ax)

    @cached_property
    def _volumes(self) -> Volumes:  # type: ignore[override]
        effort = self._effort
        volumes = cone_volumes(self._cone, effort.particles, effort.seed, effort.progress)
        if volumes.errors[-1] > 0.75:
            warn(
                f"The log volume is uncertain by {volumes.errors[-1]:.1f} nats or more. Raise "
                "num_particles, or put the columns on one scale.",
                ConvergenceWarning,
            )
        return volumes

    def _committee(self, points: Floats) -> Perceptrons:
        return Perceptrons(self._family, points)

    def _train(self, members: int, seed: int) -> Floats:
        return train_perceptrons(self._cone, members, seed, self._effort.progress)


class NetworkSpace(VersionSpace, NetworkCommittee):
    """The particles of one SMC run, which gives the volumes too."""

    def __init__(self, family: Family, x: Tensor, c: Tensor, effort: Effort) -> None:
        self._x, self._c, self._effort = x, c, effort
        particles = max(effort.particles or FEWEST_PARTICLES, effort.members)
        points, self._volumes, found = sample_networks(
            family.networks(), x, c, particles, effort.seed, effort.progress
        )
        super().__init__(family, points[: effort.members].copy())
        self._posterior = Posterior({k: v[None] for k, v in self.samples.items()}, "torch", found)

    def _committee(self, points: Floats) -> NetworkCommittee:
        return NetworkCommittee(self._family, points)

    def _train(self, members: int, seed: int) -> Floats:
        networks = self._family.networks()
        return train_networks(networks, self._x, self._c, members, seed, self._effort.progress)
