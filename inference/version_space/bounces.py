"""Exact Hamiltonian dynamics for N(0, I) inside a cone (Pakman and Paninski, 2014).

A particle follows w cos t + v sin t, and v is mirrored in each wall that it hits. The margins
a = A w and b = A v follow the same law, so a bounce needs one row of A Aᵀ and costs O(p + d).
"""

import math
from typing import NamedTuple

import numpy as np

from .workers import DONE, STOP, Floats, Signals, compiled

MOST_WALLS_IN_GRAM = 4096  # 134 MB
_ON_THE_WALL = 1e-100  # a margin of zero that can be divided by


class Walls(NamedTuple):
    """The cone normals·w + noise∘ε > 0. Each row, with its noise, has length 1.

    A point is w followed by ε, one for each wall; without noise it is w alone.
    """

    normals: Floats  # (p, d)
    noise: Floats  # (p,), or empty
    columns: Floats  # the normals, transposed
    gram: Floats  # (p, p), or empty if its rows are computed as needed
    distant: Floats  # further walls, which only the end of a flight is checked against


class Tally(NamedTuple):
    bounces: int
    time: float
    refused: int


def walls_of(normals: Floats, noise: Floats | None = None, distant: Floats | None = None) -> Walls:
    normals, columns = np.ascontiguousarray(normals), np.ascontiguousarray(normals.T)
    size = len(normals) if len(normals) <= MOST_WALLS_IN_GRAM else 0
    gram = np.empty((size, size))
    # Not by BLAS, whose rounding varies with its threads: the dynamics are chaotic.
    for start in range(0, size, 64):
        _fill_gram(normals, columns, gram, start, min(start + 64, size))
    noise = np.empty(0) if noise is None else noise
    return Walls(normals, noise, columns, gram, normals[:0] if distant is None else distant)


def travel(
    walls: Walls,
    points: Floats,
    path: Floats,
    duration: float,
    most_bounces: int,
    generator: np.random.Generator,
    signals: Signals,
    strays: Floats | None = None,
) -> Tally:
    """Move each point in place, and record w after each flight in `path`, (points, flights, d).

    A flight that bounces too often, or ends beyond a wall, is refused: the point stays. Both tests
    give the same answer for the reversed flight, so the distribution is still exact. `strays`
    receives each point's last w that ended beyond a wall.
    """
    strays = np.empty((len(points), path.shape[2])) if strays is None else strays
    return Tally(*_travel(*walls, points, path, strays, duration, most_bounces, generator, signals))


@compiled
def _combine(columns: Floats, weights: Floats, out: Floats) -> None:
    """out = Σ weights[i] columns[i], four columns to a pass."""
    out[:] = 0.0
    whole = len(columns) - len(columns) % 4
    for i in range(0, whole, 4):
        c0, c1, c2, c3 = columns[i], columns[i + 1], columns[i + 2], columns[i + 3]
        w0, w1, w2, w3 = weights[i], weights[i + 1], weights[i + 2], weights[i + 3]
        for n in range(len(out)):
            out[n] += w0 * c0[n] + w1 * c1[n] + w2 * c2[n] + w3 * c3[n]
    for i in range(whole, len(columns)):
        column, weight = columns[i], weights[i]
        for n in range(len(out)):
            out[n] += weight * column[n]


@compiled
def _fill_gram(normals: Floats, columns: Floats, gram: Floats, start: int, stop: int) -> None:
    for k in range(start, stop):
        _combine(columns, normals[k], gram[k])
        gram[k, k] = 1.0


@compiled
def _advance(a: Floats, b: Floats, cos: float, sin: float, kick: float, row: Floats) -> int:
    """Turn the margins, add kick × row to b, and return the wall with the least b / a < 0, or -1.

    Positive floats sort as their bits do. With the wall's number in the lowest bits, the search is
    a maximum of integers, which vectorises.
    """
    mask = 255
    while mask < len(a):
        mask = 2 * mask + 1
    best = -1
    for n in range(len(a)):
        margin = a[n] * cos + b[n] * sin
        margin = margin if margin > _ON_THE_WALL else _ON_THE_WALL  # or rounding leaks through
        speed = b[n] * cos - a[n] * sin + kick * row[n]
        a[n], b[n] = margin, speed
        best = max(best, int(np.float64(-speed / margin).view(np.int64)) & ~mask | n)
    return best & mask if best >= 0 else -1


@compiled
def _fly(
    normals: Floats,
    columns: Floats,
    gram: Floats,
    w: Floats,
    v: Floats,
    a: Floats,
    b: Floats,
    row: Floats,
    duration: float,
    most_bounces: int,
    signals: Signals,
) -> tuple[int, float]:
    """Follow one flight in place. Returns its bounces, and the time that it fell short by."""
    cos_left, sin_left = math.cos(duration), math.sin(duration)
    wall, bounces = _advance(a, b, 1.0, 0.0, 0.0, row), 0
    while wall >= 0 and a[wall] * cos_left < -b[wall] * sin_left:
        if bounces == most_bounces or signals[STOP]:
            return bounces, math.atan2(sin_left, cos_left)
        speed = math.sqrt(a[wall] ** 2 + b[wall] ** 2)
        cos, sin = -b[wall] / speed, a[wall] / speed
        cos_left, sin_left = cos_left * cos + sin_left * sin, sin_left * cos - cos_left * sin
        for i in range(len(w)):
            w[i], v[i] = (
                w[i] * cos + v[i] * sin,
                v[i] * cos - w[i] * sin + 2 * speed * normals[wall, i],
            )
        if len(gram):
            following = _advance(a, b, cos, sin, 2 * speed, gram[wall])
        else:
            _combine(columns, normals[wall], row)
            row[wall] = 1.0
            following = _advance(a, b, cos, sin, 2 * speed, row)
        a[wall], b[wall] = _ON_THE_WALL, speed
        wall, bounces = following, bounces + 1
    for i in range(len(w)):
        w[i] = w[i] * cos_left + v[i] * sin_left
    for n in range(len(a)):
        a[n] = a[n] * cos_left + b[n] * sin_left
    return bounces, 0.0


@compiled
def _is_inside(normals: Floats, w: Floats) -> bool:
    for n in range(len(normals)):
        margin = 0.0
        for i in range(len(w)):
            margin += normals[n, i] * w[i]
        if not margin > 0:
            return False
    return True


@compiled
def _travel(
    normals: Floats,
    noise: Floats,
    columns: Floats,
    gram: Floats,
    distant: Floats,
    points: Floats,
    path: Floats,
    strays: Floats,
    duration: float,
    most_bounces: int,
    generator: np.random.Generator,
    signals: Signals,
) -> tuple[int, float, int]:
    p, d = normals.shape
    w, v, a, b, row = np.empty(d), np.empty(d), np.empty(p), np.empty(p), np.zeros(p)
    bounces, time, refused = 0, 0.0, 0
    for k in range(len(points)):
        point = points[k]
        for flight in range(path.shape[1]):
            if signals[STOP]:
                return bounces, time, refused
            for i in range(d):
                w[i], v[i] = point[i], generator.standard_normal()
            _combine(columns, w, a)
            _combine(columns, v, b)
            for n in range(len(noise)):
                a[n] += noise[n] * point[d + n]
                b[n] += noise[n] * generator.standard_normal()
            count, short = _fly(
                normals, columns, gram, w, v, a, b, row, duration, most_bounces, signals
            )
            bounces, time = bounces + count, time + duration - short
            if short != 0:
                refused += 1
            elif len(noise) or (_is_inside(normals, w) and _is_inside(distant, w)):
                for i in range(d):
                    point[i] = w[i]
                if len(noise):
                    _combine(columns, w, b)
                    for n in range(p):
                        point[d + n] = (a[n] - b[n]) / noise[n]
            else:
                refused += 1
                for i in range(d):
                    strays[k, i] = w[i]
            for i in range(d):
                path[k, flight, i] = point[i]
            signals[DONE] += 1
    return bounces, time, refused
