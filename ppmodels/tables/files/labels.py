"""Read the target's column as numbers or as labels."""

import pandas as pd

from ppmodels.tables.cells import (
    GAPS,
    listed,
    match_categories,
    merge_spellings,
    read_numbers,
    require_numbers,
)


def read_target(column: pd.Series, task: str | None, verbatim: bool) -> tuple[pd.Series, list[str]]:
    """Floats or text, with NaN where it is missing, and notes."""
    if verbatim:
        if task == "regress":
            raise ValueError("The target of --task regress cannot be --categorical.")
        return column.mask(column == ""), []
    numbers, words = read_numbers(column)
    if task == "regress":
        return require_numbers(column, "is not a number, as --task regress needs"), []
    is_coded = column.str.lower().isin(["true", "false"]) | column.str.fullmatch(r"0\d+")
    if (numbers.notna() & ~is_coded).any() and words.any() and task is None:
        problem = "is text among numbers. Correct it or, if all are classes, add --task classify"
        require_numbers(column, problem)
    whole = (numbers.dropna() % 1 == 0).all()
    if not words.any() and not (whole and is_coded.any()):
        notes = _note_gaps(column, numbers) if whole or task == "classify" else []
        return require_numbers(column, "is not a number"), notes
    labels, groups = merge_spellings(column.mask(column.isin(GAPS)))
    return labels, _note_gaps(column, labels) + [
        f"Labels {listed(names)} were taken as one class. To keep them apart, add --categorical "
        f"{column.name!r}."
        for names in groups[:5]
    ]


def _note_gaps(column: pd.Series, labels: pd.Series) -> list[str]:
    """A class may be spelt like a gap, as North America is."""
    spellings = column[labels.isna() & (column != "")].unique()
    if not len(spellings):
        return []
    return [
        f"In the target, {listed(spellings)} was taken as missing. If it is a class, add "
        f"--categorical {column.name!r}."
    ]


def read_target_like(column: pd.Series, training: pd.Series) -> pd.Series:
    if training.dtype == object:
        return match_categories(column, training.unique())
    return require_numbers(column, "is not a number, unlike the targets in training")


def drop_unlabelled(target: pd.Series, things: str) -> tuple[pd.Series, list[str]]:
    """The targets that are there, as integers if they are whole, and a note on the others."""
    known, lost = target.dropna(), target.index[target.isna()]
    if known.empty:
        raise ValueError(f"The target, column {target.name!r}, has no values (see --target).")
    if known.dtype == float and (known % 1 == 0).all() and known.abs().max() < 2**53:
        known = known.astype(int)
    if lost.empty:
        return known, []
    return known, [
        f"Dropped {len(lost)} of the {things}, for lack of a target: {target.index.name} "
        f"{listed(lost.tolist())}."
    ]
