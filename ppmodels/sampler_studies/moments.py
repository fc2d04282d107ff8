"""Means and standard deviations of draws, and how far they are from the right ones."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from ppmodels.inference.results.diagnostics import standard_errors


def columns(draws: Mapping[str, Any]) -> tuple[list[str], np.ndarray]:
    """A label for each number in the sites, and their draws as (chain, draw, number)."""
    labels = [
        f"{name}[{', '.join(map(str, index))}]" if index else name
        for name, x in draws.items()
        for index in np.ndindex(*x.shape[2:])
    ]
    flat = [np.asarray(x).reshape(*x.shape[:2], -1) for x in draws.values()]
    return labels, np.concatenate(flat, -1, dtype=float)


def moments(draws: Mapping[str, Any]) -> pd.DataFrame:
    """Each number's mean and standard deviation, with their Monte Carlo standard errors."""
    labels, values = columns(draws)
    with np.errstate(all="ignore"):
        mean = values.mean((0, 1))
        squares = (values - mean) ** 2
        sd = np.sqrt(squares.mean((0, 1)))
        table = {
            "mean": mean,
            "sd": sd,
            "mean_error": standard_errors(values),
            "sd_error": np.where(sd > 0, standard_errors(squares) / (2 * sd), 0),
        }
    return pd.DataFrame(table, labels)


def errors(found: pd.DataFrame, right: pd.DataFrame) -> pd.DataFrame:
    """A row for each known moment. The errors are in units of the right standard deviation."""
    found, parts = found.loc[right.index], {}
    for moment in ("mean", "sd"):
        noise = np.hypot(found[f"{moment}_error"], right[f"{moment}_error"])
        parts[moment] = pd.DataFrame(
            {
                "estimate": found[moment],
                "reference": right[moment],
                "error": (found[moment] - right[moment]) / right["sd"],
                "monte_carlo_error": noise / right["sd"],
            }
        )
    table = pd.concat(parts, names=["moment", "quantity"])
    return table.assign(z=table["error"] / table["monte_carlo_error"])
