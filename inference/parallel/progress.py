"""A progress bar that appears only when the work turns out to be long."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from tqdm.auto import tqdm

_listener: ContextVar[tuple[str, Callable[[float], None]] | None] = ContextVar("bar", default=None)


def progress_bar(description: str, total: float, is_shown: bool) -> tqdm:
    listener = _listener.get()
    if listener is not None and listener[0] == description:
        return _Reporter(total, listener[1])
    return tqdm(
        desc=description,
        total=total,
        disable=not is_shown,
        delay=1.0,
        leave=False,
        bar_format="{l_bar}{bar}| {elapsed} spent, {remaining} left",
    )


@contextmanager
def reporting_to(description: str, report: Callable[[float], None]) -> Iterator[None]:
    """Bars of that description are not shown, but report their share done, as to an outer bar."""
    token = _listener.set((description, report))
    try:
        yield
    finally:
        _listener.reset(token)


class _Reporter(tqdm):
    def __init__(self, total: float, report: Callable[[float], None]) -> None:
        super().__init__(total=total, disable=True)
        self._report = report

    def update(self, n: float | None = 1) -> None:
        self.n += n or 0
        self._report(min(self.n / self.total, 1.0))
