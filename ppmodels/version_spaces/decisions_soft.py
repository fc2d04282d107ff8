"""Decisions by members that give probabilities. Given a member, the queries are independent."""

import math

import numpy as np

from ppmodels.inference.model.chunks import at_once
from ppmodels.inference.parallel.progress import progress_bar
from ppmodels.version_spaces.decisions_hard import MOST_LABELLINGS, TIE, Floats, Labels, first_best

_MOST_PRODUCTS = 5e10  # a few seconds of matrix products


class Beliefs:
    """q[member, query, class], with a mass for each member."""

    def __init__(self, q: Floats, mass: Floats) -> None:
        self.q, self.mass = q, mass
        _, self.queries, self.classes = q.shape

    def number_right(self, labels: Labels) -> Floats:
        table, log_scale = self._after(self._no_misses(self.queries), labels, range(self.queries))
        return table.sum(1)[::-1] * math.exp(log_scale)

    def marginal(self) -> Labels:
        return first_best(np.tensordot(self.mass, self.q, 1))

    def sequential(self) -> Labels:
        labels, mass = np.zeros(self.queries, dtype=np.intp), self.mass
        for query in range(self.queries):
            labels[query] = first_best(mass @ self.q[:, query])
            mass = mass * self.q[:, query, labels[query]]
            mass /= mass.max()
        return labels

    def best(self, misses: int, progress: bool) -> tuple[Labels, bool]:
        """The labelling most likely to miss at most `misses`, and whether that is proved."""
        if misses == self.queries:
            return np.zeros(self.queries, dtype=np.intp), True
        labellings = self.classes**self.queries
        terms = len(self.q) * (min(misses, self.queries // 2) + 1)
        if labellings <= MOST_LABELLINGS and labellings * terms <= _MOST_PRODUCTS:
            return self._search_all(misses, progress), True
        favourites = first_best(self.q)
        if np.all(favourites == favourites[0]):  # what is best for every member is best for all
            return favourites[0], True
        starts = [self.marginal(), self.sequential()]
        if misses:
            starts.append(self.best(0, progress)[0])
        else:
            starts.append(favourites[(np.log(self.mass) + np.log(self.q.max(2)).sum(1)).argmax()])
        found = []
        distinct = np.unique(starts, axis=0)
        with progress_bar("decide", len(distinct), progress) as bar:
            for labels in distinct:
                while self._sweep(self._no_misses(misses), labels, range(self.queries)):
                    bar.update(0)
                found.append(labels)
                bar.update()
        found.sort(key=tuple)
        logs = np.array([self._log_chance(labels, misses) for labels in found])
        return found[first_best(np.exp(logs - logs.max()))], False

    def is_too_small(self, labels: Labels, misses: int) -> bool:
        """Many members, of which one or two supply nearly all of the answer's probability."""
        shares = self._after(self._no_misses(misses), labels, range(self.queries))[0].sum(0)
        return bool(self.mass.max() < 0.1 and shares.sum() ** 2 < 2 * (shares @ shares))

    def _no_misses(self, most: int) -> Floats:
        """table[k, member]: the mass of that member with k misses so far, for k up to `most`."""
        table = np.zeros((most + 1, len(self.mass)))
        table[0] = self.mass
        return table

    def _after(self, table: Floats, labels: Labels, queries: range) -> tuple[Floats, float]:
        """The table after these queries too, rescaled against underflow, and the log scale."""
        log_scale = 0.0
        for query in queries:
            right = self.q[:, query, labels[query]]
            missed, table = table[:-1] * (1 - right), table * right
            table[1:] += missed
            if 0 < (top := table.max()) < 1e-50:
                table, log_scale = table / top, log_scale + math.log(top)
        return table, log_scale

    def _log_chance(self, labels: Labels, misses: int) -> float:
        table, log_scale = self._after(self._no_misses(misses), labels, range(self.queries))
        return math.log(table.sum()) + log_scale if table.any() else -math.inf

    def _sweep(self, others: Floats, labels: Labels, queries: range) -> bool:
        """Improve each of these labels in place, given the table of all other queries.

        Halving the range gives every query its table of the rest in n log n steps.
        """
        if len(queries) == 1:
            # This label matters only when the others have used up the misses allowed.
            gain = others[-1] @ self.q[:, queries[0]]
            is_better = bool(gain.max() > gain[labels[queries[0]]] * (1 + 1e3 * TIE))
            if is_better:
                labels[queries[0]] = gain.argmax()
            return is_better
        left, right = queries[: len(queries) // 2], queries[len(queries) // 2 :]
        changed = self._sweep(self._after(others, labels, right)[0], labels, left)
        return self._sweep(self._after(others, labels, left)[0], labels, right) or changed

    def _search_all(self, misses: int, progress: bool) -> Labels:
        """P(misses ≤ r) = Σ_k P(k in the first half) P(≤ r − k in the second): a matrix product."""
        half = self.queries // 2
        counts = np.arange(min(misses, half) + 1)
        chance = np.zeros((self.classes**half, self.classes ** (self.queries - half)))
        step = at_once(chance.shape[1] * (misses + 1))
        step = min(step, max(1, 2**31 // (chance.size * len(counts))))
        with progress_bar("decide", len(self.q), progress) as bar:
            for start in range(0, len(self.q), step):
                q, mass = self.q[start : start + step], self.mass[start : start + step]
                first = _every_labelling(q[:, :half], counts[-1]) * mass[:, None]
                second = _every_labelling(q[:, half:], misses).cumsum(0)[misses - counts]
                chance += np.tensordot(first, second, ((0, 1), (0, 1)))
                bar.update(len(q))
        place = first_best(chance.ravel())
        return np.array(np.unravel_index(place, (self.classes,) * self.queries))


def _every_labelling(q: Floats, most: int) -> Floats:
    """[k, member, labelling]: the chance of k misses, with labellings in dictionary order."""
    table = np.zeros((most + 1, len(q), 1))
    table[0] = 1
    for query in reversed(range(q.shape[1])):
        right, rest = q[:, query, :, None], table[:, :, None]
        table = rest * right
        table[1:] += rest[:-1] * (1 - right)
        table = table.reshape(most + 1, len(q), -1)
    return table
