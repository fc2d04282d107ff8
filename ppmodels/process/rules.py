"""What a family's settings may be. Each rule takes a name and a value, and raises a ValueError."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np

from ppmodels.inference.options import check_choice, check_count

Rule = Callable[[str, Any], None]


def check_settings(process: Any, rules: Mapping[str, Rule]) -> None:
    for name, rule in rules.items():
        rule(name, getattr(process, name))


def must_be(wanted: str, test: Callable[[Any], bool]) -> Rule:
    def rule(name: str, value: Any) -> None:
        if not test(value):
            raise ValueError(f"{name} must be {wanted}, not {value!r}.")

    return rule


def one_of(choices: Collection[str]) -> Rule:
    return lambda name, value: check_choice(name, value, choices)


def optional(rule: Rule) -> Rule:
    return lambda name, value: None if value is None else rule(name, value)


def count(name: str, value: Any) -> None:
    check_count(name, value, 1)


def _is_finite(value: Any) -> bool:
    return isinstance(value, Real) and math.isfinite(value)


def _are_widths(value: Any) -> bool:
    listed = value if isinstance(value, Sequence) else (value,)
    return all(isinstance(width, Integral) and int(width) > 0 for width in listed)


flag = must_be("True or False", lambda value: isinstance(value, bool | np.bool_))
not_negative = must_be("a finite number, 0 or more", lambda value: _is_finite(value) and value >= 0)
scale = optional(
    must_be("None or a positive number", lambda value: _is_finite(value) and value > 0)
)
widths = optional(must_be("positive integers, such as (16,)", _are_widths))
