"""A line or a plane through a table's columns, on which a fit can be drawn."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pandas.api import types

from ppmodels.plots.style import plain
from ppmodels.tables.cells import read_numbers

Floats = NDArray[np.float64]

_MARGIN = 0.25  # of the data's range on each side: members part company where the data end
_FAR = 4  # times the span of the middle nine tenths
_ROWS_JUDGED = 400
_FAITHFUL = 0.9  # the share of rows that must keep their labels, or the plot says that they do not
_NAMED_AXES_BONUS = 0.02  # in mean probability: axes with names are easier to read


@dataclass(frozen=True, eq=False)
class Slice:
    """The rows `typical + (point − origin) @ directions`, in which only `moving` columns vary.

    `points` places the table's own rows on the slice; a row that lacks a named feature is NaN.
    """

    typical: pd.DataFrame
    moving: list[int]
    origin: Floats
    directions: Floats
    points: Floats
    labels: list[str]
    caption: str
    as_frame: bool

    @property
    def horizontal_label(self) -> str:
        return self.labels[0] + f"\n({self.caption})" * bool(self.caption)

    def rows(self, points: Floats) -> Any:
        """The rows at these points, in the form that the estimator was given."""
        frame = self.typical.iloc[np.zeros(len(points), dtype=int)].reset_index(drop=True)
        steps = (np.where(np.isnan(points), self.origin, points) - self.origin) @ self.directions
        for column, step in zip(self.moving, steps.T, strict=True):
            frame.isetitem(column, float(self.typical.iat[0, column]) + step)
        return frame if self.as_frame else frame.to_numpy()

    def ticks(self, count: int) -> list[Floats]:
        """Evenly spaced values on each axis, reaching beyond the data but not to far outliers."""
        low, high = np.nanquantile(self.points, [0.05, 0.95], axis=0)
        is_far = (np.abs(self.points - (low + high) / 2) > _FAR * (high - low)) & (high > low)
        near = np.where(is_far, np.nan, self.points)
        low, high = np.nanmin(near, axis=0), np.nanmax(near, axis=0)
        margin = _MARGIN * (high - low)
        return list(np.linspace(low - margin, high + margin, count).T)


def is_one_number(X: Any) -> bool:
    """Whether X is a table with one column, of numbers."""
    table = _table(X)
    return table.shape[1] == 1 and _continuous_columns(table) == [0]


def along(X: Any, features: Sequence[Any]) -> Slice:
    """Vary these columns, given by name or position, and hold the others at typical values."""
    table = _table(X)
    moving = [_position(table, feature) for feature in features]
    if len(set(moving)) < len(moving):
        raise ValueError(f"The features must differ, but they are {list(features)}.")
    for feature, column in zip(features, moving, strict=True):
        if not _is_number(table.iloc[:, column]) or table.iloc[:, column].nunique() < 2:
            raise ValueError(f"Feature {feature!r} cannot be an axis: it must be a varying number.")
    typical, others = _typical_row(table), table.shape[1] - len(moving)
    return Slice(
        typical=typical,
        moving=moving,
        origin=_numbers(typical, moving)[0],
        directions=np.eye(len(moving)),
        points=_numbers(table, moving),
        labels=[_name(table, column) for column in moving],
        caption="other features at typical values" if others else "",
        as_frame=isinstance(X, pd.DataFrame),
    )


def best_plane(X: Any, predict_proba: Callable[[Any], Floats]) -> Slice:
    """The two most telling features, unless a slanted plane keeps the rows' predictions better."""
    from sklearn.ensemble import ExtraTreesRegressor

    table = _table(X)
    moving = _continuous_columns(table)
    if len(moving) < 2:
        raise ValueError(
            f"Boundaries need two numeric features with more than two values; X has {len(moving)}."
        )
    if len(moving) == 2 == table.shape[1]:
        return along(X, list(table.columns))

    judged = spread_rows(len(table), _ROWS_JUDGED)
    q = predict_proba(take(X, judged))
    values = _numbers(table, moving)
    values = np.where(np.isnan(values), np.nanmedian(values, axis=0), values)
    forest = ExtraTreesRegressor(30, min_samples_leaf=3, random_state=0).fit(values[judged], q)
    telling = np.sort(np.argsort(-forest.feature_importances_, kind="stable")[:2])
    named = along(X, [table.columns[moving[k]] for k in telling])

    planes = [named, *filter(None, [_slanted_plane(named, moving, values, judged, q)])]
    flattened = np.array([predict_proba(plane.rows(plane.points[judged])) for plane in planes])
    distortions = np.abs(flattened - q).sum(-1).mean(-1) / 2
    distortions[0] -= _NAMED_AXES_BONUS
    best = int(distortions.argmin())
    if (kept := np.mean(flattened[best].argmax(1) == q.argmax(1))) >= _FAITHFUL:
        return planes[best]
    warning = f"only {kept:.0%} of the rows keep their predictions"
    return replace(planes[best], caption=f"{planes[best].caption};\n{warning}")


def spread_rows(count: int, most: int) -> NDArray[np.intp]:
    """All positions, or a fixed random choice of them: a regular one could follow a pattern."""
    if count <= most:
        return np.arange(count)
    return np.sort(np.random.default_rng(0).choice(count, most, replace=False))


def take(X: Any, positions: NDArray[np.intp]) -> Any:
    """Some of the rows, or sequences, of X."""
    if isinstance(X, pd.DataFrame | pd.Series):
        return X.iloc[positions]
    return [X[k] for k in positions] if isinstance(X, list | tuple) else X[positions]


def _slanted_plane(
    named: Slice, moving: list[int], values: Floats, judged: NDArray[np.intp], q: Floats
) -> Slice | None:
    """Axes that best predict the log odds; each point stands for the mean row that falls on it."""
    mean, scale = values.mean(0), values.std(0)
    z = (values - mean) / np.where(scale > 0, scale, 1)
    log_odds = np.log(q + 1e-6)
    log_odds -= log_odds.mean(1, keepdims=True)
    ridge = z[judged].T @ z[judged] + 0.01 * len(judged) * np.eye(len(moving))
    slopes = np.linalg.solve(ridge, z[judged].T @ (log_odds - log_odds.mean(0)))
    points = _principal_components(z @ slopes)[:, : min(2, q.shape[1] - 1)]
    labels = ["direction that best parts the classes", "next best direction"]
    if points.shape[1] == 1:
        rest = _principal_components(z - points @ (points.T @ z) / len(z))[:, :1]
        points, labels[1] = np.hstack([points, rest]), "main direction of the rest"
    if points.shape[1] < 2:
        return None
    typical = named.typical.copy()
    for column, value in zip(moving, mean, strict=True):
        typical.isetitem(column, [value])
    directions = points.T @ (values - mean) / len(z)  # least squares: the axes are orthonormal
    caption = f"a plane through {len(moving)} features"
    return Slice(typical, moving, np.zeros(2), directions, points, labels, caption, named.as_frame)


def _principal_components(centred: Floats) -> Floats:
    """Those that are more than rounding error, each with unit variance."""
    left, sizes, _ = np.linalg.svd(centred, full_matrices=False)
    return left[:, sizes > 1e-8 * np.sqrt(len(centred))] * np.sqrt(len(centred))


def _table(X: Any) -> pd.DataFrame:
    """X with its own column names, and with numbers wherever the estimators would read them."""
    table = X.copy() if isinstance(X, pd.DataFrame) else pd.DataFrame(_as_numpy(X))
    for place, (_, column) in enumerate(list(table.items())):
        if types.is_object_dtype(column) or isinstance(column.dtype, pd.StringDtype):
            numbers, words = read_numbers(column)
            if not words.any():
                table.isetitem(place, numbers.to_numpy())
    return table


def _as_numpy(X: Any) -> Any:
    return X.numpy(force=True) if hasattr(X, "detach") else X


def _position(table: pd.DataFrame, feature: Any) -> int:
    names = list(table.columns)
    if feature in names:
        return names.index(feature)
    if isinstance(feature, Integral) and 0 <= int(feature) < len(names):
        return int(feature)
    raise ValueError(f"X has no feature {feature!r}. Its columns are {names}.")


def _name(table: pd.DataFrame, column: int) -> str:
    name = table.columns[column]
    return f"feature {column}" if str(name) == str(column) else plain(name)


def _is_number(column: pd.Series) -> bool:
    return types.is_numeric_dtype(column) and not types.is_bool_dtype(column)


def _continuous_columns(table: pd.DataFrame) -> list[int]:
    columns = (column for _, column in table.items())
    return [k for k, column in enumerate(columns) if _is_number(column) and column.nunique() > 2]


def _numbers(table: pd.DataFrame, columns: list[int]) -> Floats:
    return table.iloc[:, columns].to_numpy(dtype=float, na_value=np.nan)


def _typical_row(table: pd.DataFrame) -> pd.DataFrame:
    """Each column's median or commonest value: one that it holds, so that its type is kept."""
    cells = []
    for _, column in table.items():
        known = column.dropna() if column.notna().any() else column
        if _is_number(known):
            cell = known.sort_values().iloc[[len(known) // 2]]
        else:
            codes = pd.factorize(known, use_na_sentinel=False)[0]
            cell = known.iloc[[int(np.argmax(codes == np.bincount(codes).argmax()))]]
        cells.append(cell.reset_index(drop=True))
    return pd.concat(cells, axis=1)
