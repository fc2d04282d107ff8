"""A picture of a version space."""

from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from ppmodels.plots.style import COLOURS, GREY, axes, plain

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Floats = NDArray[np.float64]

_PIXELS = 500
_WALL: dict[str, Any] = {"color": "0.55", "lw": 0.6}
_QUERY: dict[str, Any] = {"color": "black", "lw": 0.8, "ls": "--"}
_BAYES_POINT: dict[str, Any] = {
    "marker": "*",
    "ms": 12,
    "color": "white",
    "mec": "black",
    "ls": "",
    "label": "Bayes point",
}


def plot_cells(
    patterns: Floats, queries: Floats, draws: Floats, classes: NDArray[Any], ax: "Axes | None"
) -> "Axes":
    """The directions w with patterns·w > 0, coloured by the labels that they give the queries."""
    if (size := patterns.shape[1]) not in (2, 3):
        raise ValueError(f"Only 2 or 3 weights, the bias included, can be drawn, not {size}.")
    ax = axes(ax)
    directions = draws / np.linalg.norm(draws, axis=1, keepdims=True)
    (_plot_arc if size == 2 else _plot_patch)(ax, patterns, queries, directions, classes)
    ax.set_aspect("equal")
    ax.legend(title="labels: share", loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    return ax


def _cells(ax: "Axes", w: Floats, queries: Floats, classes: NDArray[Any]) -> NDArray[np.intp]:
    """Each of these evenly spread points' colour number, by its cell. Adds the legend's entries."""
    signs = np.c_[np.zeros(len(w)), w @ queries.T] > 0
    packed = np.packbits(signs, axis=1)
    keys = np.ascontiguousarray(packed).view(f"V{packed.shape[1]}").ravel()
    _, first, cell, counts = np.unique(keys, True, True, True)
    order = np.argsort(-counts, kind="stable")
    for colour, k in zip(COLOURS, order, strict=False):
        labels = " ".join(map(plain, classes[signs[first[k], 1:].astype(int)])) or "version space"
        ax.fill([], [], color=colour, label=f"{labels}: {counts[k] / len(w):.0%}")
    if len(rest := order[len(COLOURS) :]):
        ax.fill([], [], color=GREY, label=f"{len(rest)} more: {counts[rest].sum() / len(w):.0%}")
    return np.minimum(np.argsort(order)[cell], len(COLOURS))


def _plot_arc(
    ax: "Axes", patterns: Floats, queries: Floats, draws: Floats, classes: NDArray[Any]
) -> None:
    centre = complex(*draws.mean(0))
    turns = np.angle((patterns @ [1, 1j]) / centre)
    ends = np.angle(centre) + np.array([turns.max() - np.pi / 2, turns.min() + np.pi / 2])
    edges = np.exp(1j * np.linspace(ends[0], ends[1], 2001))
    middles = edges[1:] + edges[:-1]
    colours = _cells(ax, np.c_[middles.real, middles.imag], queries, classes)
    cuts = np.r_[0, np.flatnonzero(np.diff(colours)) + 1, len(colours)]
    for start, stop in pairwise(cuts):
        wedge = np.r_[0, edges[start : stop + 1]]
        ax.fill(wedge.real, wedge.imag, color=[*COLOURS, GREY][colours[start]], lw=0)
    circle = np.exp(1j * np.linspace(0, 2 * np.pi, 200))
    ax.plot(circle.real, circle.imag, color="black", lw=0.8)
    for rows, style in ((patterns, _WALL), (queries, _QUERY)):
        for along in np.exp(1j * (np.angle(rows[rows.any(1)] @ [1, 1j]) + np.pi / 2)):
            ax.plot([-along.real, along.real], [-along.imag, along.imag], **style)
    ax.plot(centre.real / abs(centre), centre.imag / abs(centre), **_BAYES_POINT)
    ax.set(xlabel="first weight", ylabel="second weight", xlim=(-1.1, 1.1), ylim=(-1.1, 1.1))


def _plot_patch(
    ax: "Axes", patterns: Floats, queries: Floats, draws: Floats, classes: NDArray[Any]
) -> None:
    """Lambert's projection about the Bayes point keeps areas, so a cell's area is its volume."""
    from matplotlib.colors import ListedColormap

    centre = draws.mean(0) / np.linalg.norm(draws.mean(0))
    frame = np.vstack([np.linalg.svd(centre[None])[2][1:], centre])
    reach = 1.3 * np.linalg.norm(draws - centre, axis=1).max() + 1e-9
    while True:
        u, v = np.meshgrid(*[np.linspace(-reach, reach, _PIXELS)] * 2)
        square = np.where(u**2 + v**2 < 4, u**2 + v**2, np.nan)
        shrink = np.sqrt(1 - square / 4)
        w = np.stack([u * shrink, v * shrink, 1 - square / 2], axis=-1) @ frame
        least = np.full(u.shape, np.inf)
        for pattern in patterns:
            least = np.minimum(least, w @ pattern / np.linalg.norm(pattern))
        inside = least > 0
        if inside.any() and not (inside[[0, -1]].any() or inside[:, [0, -1]].any()):
            break
        if reach > 2:
            raise ValueError("The space is too thin to draw. Put the columns on one scale.")
        reach *= 1.5
    image = np.full(u.shape, np.nan)
    image[inside] = _cells(ax, w[inside], queries, classes)
    colours = ListedColormap([*COLOURS, GREY])
    extent = (-reach, reach, -reach, reach)
    ax.imshow(
        image, colours, vmin=-0.5, vmax=7.5, extent=extent, origin="lower", interpolation="none"
    )
    turn = np.linspace(0, 2 * np.pi, 2000)
    for rows, style in ((patterns, _WALL), (queries, _QUERY)):
        for row in rows[np.abs(rows @ centre) < 1.5 * reach * np.linalg.norm(rows, axis=1)]:
            x, y, z = frame @ np.linalg.svd(row[None])[2][1:].T @ [np.cos(turn), np.sin(turn)]
            stretch = np.sqrt(2 / np.where(z > -0.9, 1 + z, np.nan))
            ax.plot(x * stretch, y * stretch, **style)
    ax.plot(0, 0, **_BAYES_POINT)
    ax.set(
        xlim=extent[:2], ylim=extent[2:], xlabel="about the Bayes point, in equal-area projection"
    )
