"""Mitchell's version space of conjunctions. Values are indices, and ANY matches every value."""

from collections import Counter
from collections.abc import Iterable, Sequence

Row = tuple[int, ...]
ANY = -1
_MOST_CASES = 1_000_000


class Inconsistent(ValueError):
    """No conjunction covers the positive rows without covering this negative one."""

    def __init__(self, row: int) -> None:
        super().__init__(f"No conjunction excludes row {row}.")
        self.row = row


def covers(concept: Row, row: Row) -> bool:
    """Also whether `concept` is at least as general as another concept."""
    return all(wanted in (ANY, value) for wanted, value in zip(concept, row, strict=True))


class Conjunctions:
    """S is one concept: the tightest around the positive rows, or None, which covers nothing."""

    def __init__(self, rows: Sequence[Row], positive: Sequence[bool], sizes: Sequence[int]) -> None:
        self.specific: Row | None = None
        for row in (row for row, is_positive in zip(rows, positive, strict=True) if is_positive):
            old = self.specific or row
            self.specific = tuple(a if a == b else ANY for a, b in zip(old, row, strict=True))
        negatives = {n: row for n, row in enumerate(rows) if not positive[n]}
        for n, row in negatives.items():
            if self.specific is not None and covers(self.specific, row):
                raise Inconsistent(n)
        # The values that a concept between S and G may ask of each attribute.
        self.options = [list(range(size)) for size in sizes]
        if self.specific is not None:
            self.options = [[] if value == ANY else [value] for value in self.specific]
        self.negatives = sorted(set(negatives.values()))
        # For each attribute and value, a bit for every negative row that has it.
        self._holders = [
            {v: sum(1 << n for n, row in enumerate(self.negatives) if row[j] == v) for v in values}
            for j, values in enumerate(self.options)
        ]
        self.general = self._general_boundary()
        self.size = self._count(self.options) + (self.specific is None)

    def covering(self, row: Row) -> int:
        """How many consistent concepts cover this row."""
        return self._count(
            [[v] if v in own else [] for v, own in zip(row, self.options, strict=True)]
        )

    def _general_boundary(self) -> list[Row]:
        """Specialise, as little as possible, each concept that covers a negative row.

        Here a concept is a set of bits, one for each test that it makes.
        """
        tests = [(j, value) for j, values in enumerate(self.options) for value in values]
        asks = [0] * len(self.options)
        for bit, (j, _) in enumerate(tests):
            asks[j] |= 1 << bit
        boundary = [0]
        for row in self.negatives:
            failed = {1 << bit: asks[j] for bit, (j, value) in enumerate(tests) if value != row[j]}
            any_failed = sum(failed)
            kept = [concept for concept in boundary if concept & any_failed]
            covering = [concept for concept in boundary if not concept & any_failed]
            _check_effort(len(covering) * len(failed) * (1 + len(kept) // 1000))
            boundary = kept.copy()
            for test, its_attribute in failed.items():
                rivals = [concept for concept in kept if concept & any_failed == test]
                narrowed = (concept | test for concept in covering if not concept & its_attribute)
                boundary += [new for new in narrowed if all(old & ~new for old in rivals)]
        chosen = (dict(t for bit, t in enumerate(tests) if c >> bit & 1) for c in boundary)
        return sorted(
            (tuple(c.get(j, ANY) for j in range(len(asks))) for c in chosen), reverse=True
        )

    def _count(self, options: Iterable[Sequence[int]]) -> int:
        """Choose attribute by attribute, merging concepts that still cover the same negatives."""
        ways = Counter({(1 << len(self.negatives)) - 1: 1})
        for values, holders in zip(options, self._holders, strict=True):
            before = ways.copy() if values else ways
            for value in values:
                for covered, count in before.items():
                    ways[covered & holders[value]] += count
            _check_effort(len(ways))
        return ways[0]


def _check_effort(cases: int) -> None:
    if cases > _MOST_CASES:
        raise ValueError(
            "This version space is too intricate to hold exactly: its size grows exponentially "
            "with the attributes left open. Give more positive examples, or fewer attributes."
        )
