"""Recognise a column that says which subject each row is from, where subjects have several rows."""

import re
from typing import Any

import numpy as np
import pandas as pd

from ppmodels.tables.cells import read_numbers
from ppmodels.tables.indexes import ID_NAME

_SUBJECT = (
    r"(subj(ect)?|pat(ient)?|participant|person|individual|respondent|volunteer|donor|child"
    r"|student|pupil|customer|client|user|member|employee|household|speaker|player|athlete"
    r"|animal|mouse|rat|chick|cow|pig|dog|bird)"
)
_SUBJECT_ID = re.compile(
    rf"(.*[ _.-])?{_SUBJECT}[ _.-]?(uu)?id|id([ _.-]?{_SUBJECT})?|uuid|usubjid", re.IGNORECASE
)
# These may also be counts or categories, as "child_num" is, so they need more values.
_SUBJECT_NAME = re.compile(
    rf"{_SUBJECT}|(.*[ _.-])?{_SUBJECT}[ _.-]?(key|no|nr|nbr|num|number|code|name|#)\.?|[pu]id|mrn",
    re.IGNORECASE,
)
_LARGEST_SHARE = 0.3  # of the rows, for one subject
_FEWEST_SUBJECTS = 5
_MANY_SUBJECTS = 10
_MOST_CATEGORIES = 20  # a "subject" with no more words than this may be one taught at school


def find_subjects(table: pd.DataFrame, target: Any) -> tuple[str | None, list[str]]:
    """The column that plainly identifies subjects, if any, and others that only might.

    Values alone never decide it, since a category with many levels looks just the same.
    """
    targets = pd.util.hash_pandas_object(pd.DataFrame(target), index=False).to_numpy()
    named, by_target, possible = [], [], []
    for name, column in table.items():
        patterns = (_SUBJECT_ID, _SUBJECT_NAME, ID_NAME)
        is_subject_id, is_subject, is_id = (each.fullmatch(str(name)) for each in patterns)
        if not (is_subject_id or is_subject or is_id) or not _holds_repeated_labels(column):
            continue
        count = column.nunique()
        if is_subject_id or (is_subject and count >= _MANY_SUBJECTS and _are_names(column)):
            named.append((count, str(name)))
        elif is_id and count >= _MANY_SUBJECTS and _settles(column, targets):
            by_target.append((count, str(name)))
        else:
            possible.append(str(name))
    plain = named or by_target
    return (min(plain)[1], []) if plain else (None, possible)


def _holds_repeated_labels(column: pd.Series) -> bool:
    known = column.dropna()
    if (read_numbers(known)[0] % 1 > 0).any():
        return False
    is_mostly_known = len(known) >= 0.8 * len(column)
    if not (is_mostly_known and _FEWEST_SUBJECTS <= known.nunique() < 0.9 * len(known)):
        return False
    return bool(known.value_counts().max() <= _LARGEST_SHARE * len(known))


def _are_names(column: pd.Series) -> bool:
    values = pd.Series(column.dropna().unique()).astype(str)
    return len(values) > _MOST_CATEGORIES or bool(values.str.contains(r"\d").all())


def _settles(column: pd.Series, targets: np.ndarray) -> bool:
    """Whether the rows of each value share their target, as they would hardly do by chance."""
    codes, known = pd.factorize(column)[0], column.notna().to_numpy()
    each = pd.Series(targets[known]).groupby(codes[known]).nunique()
    agreement = np.square(pd.Series(targets).value_counts(normalize=True)).sum()
    return bool((each == 1).all() and agreement ** (known.sum() - len(each)) < 1e-6)
