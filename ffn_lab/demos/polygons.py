"""The regions of a ReLU network on the plane, by cutting polygons in exact rational arithmetic.

Within a region every unit is on or off throughout, so each unit's input is an affine function
there, and its zero is a straight line that cuts the region in at most two.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction

from ffn_lab.demos.options import Weights

Point = tuple[Fraction, Fraction]
Affine = tuple[Fraction, Fraction, Fraction]  # a·x + b·y + c

PLANE = 10**60  # Half the side of the square that stands for the whole plane.
_ZERO: Affine = (Fraction(0),) * 3


@dataclass(frozen=True)
class Region:
    corners: list[Point]
    units: list[Affine]  # The last layer's outputs, as functions of the input.


def regions(hidden: Weights, low: float = -PLANE, high: float = PLANE) -> list[list[Region]]:
    """The regions of a square after each hidden layer."""
    a, b, one, zero = map(Fraction, (low, high, 1, 0))
    current = [Region([(a, a), (b, a), (b, b), (a, b)], [(one, zero, zero), (zero, one, zero)])]
    layers = []
    for matrix, bias in hidden:
        rows = [
            [Fraction(float(w)) for w in (*row, c)] for row, c in zip(matrix, bias, strict=True)
        ]
        current = [piece for region in current for piece in _through_layer(region, rows)]
        layers.append(current)
    return layers


def one_layer_maximum(units: int) -> int:
    """The regions of lines in general position."""
    return sum(math.comb(units, j) for j in range(3))


def montufar_bound(width: int, layers: int) -> int:
    """What some weights reach with `layers` hidden layers of `width` ≥ 2 (Montúfar et al. 2014)."""
    return int((width // 2) ** (2 * (layers - 1))) * one_layer_maximum(width)


def _through_layer(region: Region, rows: list[list[Fraction]]) -> list[Region]:
    pieces = [Region(region.corners, [])]
    for *row, bias in rows:
        a, b, c = (
            sum((w * unit[i] for w, unit in zip(row, region.units, strict=True)), Fraction())
            for i in range(3)
        )
        pieces = [part for piece in pieces for part in _cut(piece, (a, b, c + bias))]
    return pieces


def _cut(region: Region, unit: Affine) -> Iterator[Region]:
    corners = region.corners
    heights = [unit[0] * x + unit[1] * y + unit[2] for x, y in corners]
    if min(heights) >= 0 or max(heights) <= 0:
        yield Region(corners, [*region.units, unit if max(heights) > 0 else _ZERO])
        return
    on, off = [], []
    for index, (p, h) in enumerate(zip(corners, heights, strict=True)):
        before, g = corners[index - 1], heights[index - 1]
        if g * h < 0:
            t = g / (g - h)
            crossing = (before[0] + t * (p[0] - before[0]), before[1] + t * (p[1] - before[1]))
            on.append(crossing)
            off.append(crossing)
        if h >= 0:
            on.append(p)
        if h <= 0:
            off.append(p)
    yield Region(on, [*region.units, unit])
    yield Region(off, [*region.units, _ZERO])
