"""A progress bar that appears only when the work turns out to be long."""

from tqdm.auto import tqdm


def progress_bar(description: str, total: float, is_shown: bool) -> tqdm:
    return tqdm(
        desc=description,
        total=total,
        disable=not is_shown,
        delay=1.0,
        leave=False,
        bar_format="{l_bar}{bar}| {elapsed} spent, {remaining} left",
    )
