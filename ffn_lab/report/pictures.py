"""Weights, examples and counts as PNG images."""

import io
import math
from collections.abc import Sequence

import matplotlib
import numpy as np
from PIL import Image

from ffn_lab.report import figures

_WIDTH = 880  # Pixels, about.
_MAX_NAMED_CLASSES, _MAX_CELLS = 30, 250
_TOKEN_UNITS = 24


def filters(weights: np.ndarray, columns: int = 16) -> bytes:
    """(filter, height, width, channels), each on its own scale: red is positive, blue negative."""
    if weights.shape[-1] != 3:
        weights = weights.mean(-1, keepdims=True)
    weights = np.nan_to_num(weights)
    peak = np.abs(weights).max((1, 2, 3), keepdims=True)
    levels = 0.5 + 0.5 * weights / np.where(peak > 0, peak, 1)
    tiles = (
        levels if levels.shape[-1] == 3 else matplotlib.colormaps["RdBu_r"](levels[..., 0])[..., :3]
    )
    return _mosaic(tiles, columns, _WIDTH, figures.INK)


def token_mixing(by_block: dict[int, np.ndarray]) -> bytes:
    """One row a block, from the first, and one tile a unit, on the grid of patches."""
    rows = [units[:_TOKEN_UNITS] for units in by_block.values()]
    return filters(np.concatenate(rows), columns=len(rows[0]))


def examples(
    raw: np.ndarray, columns: int, width: int = _WIDTH, limits: tuple[float, float] | None = None
) -> bytes:
    """Inputs, (example, ..., channels), on one scale. A vector or signal is drawn as a strip."""
    raw = raw[..., None] if raw.ndim == 2 else raw
    raw = raw.reshape(len(raw), *(1, *raw.shape[1:])[-3:]).astype(np.float32)
    low, high = limits or (raw.min(), raw.max())
    levels = (raw - low) / (high - low or 1)
    tiles = levels if raw.shape[-1] == 3 else np.repeat(1 - levels.mean(-1, keepdims=True), 3, -1)
    return _mosaic(tiles, columns, width, "#e9ebef")


def patches(x: np.ndarray, grid: Sequence[int], chosen: Sequence[tuple[int, int]]) -> bytes:
    """Some patches of the examples, each given by example and position, on the examples' scale."""
    x = x[..., None] if x.ndim == 2 else x
    x, (rows, columns) = x.reshape(len(x), *(1, *x.shape[1:])[-3:]), (1, *grid)[-2:]
    cut = x.reshape(len(x), rows, x.shape[1] // rows, columns, x.shape[2] // columns, -1)
    tiles = np.stack([cut[example, at // columns, :, at % columns] for example, at in chosen])
    return examples(tiles, len(tiles), 30 * len(tiles), (x.min(), x.max()))


def shares(values: np.ndarray) -> bytes:
    """A grid of numbers from 0 (white) to 1 (dark blue)."""
    return _mosaic(
        matplotlib.colormaps["Blues"](np.atleast_2d(values))[None, ..., :3], 1, 60, "#e9ebef"
    )


@figures.style()
def confusion(counts: np.ndarray, classes: Sequence[str]) -> bytes:
    figure, (axes,) = figures.panels(1, 1, 5.6, 5)
    shown = counts[:_MAX_CELLS, :_MAX_CELLS]
    shares = shown / np.maximum(counts[:_MAX_CELLS].sum(1, keepdims=True), 1)
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    axes.grid(False)
    if len(classes) <= _MAX_NAMED_CLASSES:
        names = [name[:20] for name in classes]
        axes.set_xticks(range(len(names)), names, rotation=60, ha="right", rotation_mode="anchor")
        axes.set_yticks(range(len(names)), names)
        for row, column in np.argwhere(shown):
            shade = "white" if shares[row, column] > 0.5 else figures.INK
            axes.text(
                column,
                row,
                shown[row, column],
                ha="center",
                va="center",
                color=shade,
                size=7,
                in_layout=False,
            )
    axes.set(xlabel="predicted", ylabel="true", title=f"{counts.sum():,} examples")
    return figures.png(figure, dpi=100)


def _mosaic(tiles: np.ndarray, columns: int, total_width: int, gaps: str) -> bytes:
    """(tile, height, width, 3), with values from 0 to 1, in rows with gaps."""
    count, height, width, _ = tiles.shape
    wide = total_width // columns - 4
    high = min(4 * wide, max(12, round(wide * height / width)))
    sheet = Image.new("RGB", (columns * (wide + 4), math.ceil(count / columns) * (high + 4)), gaps)
    resampling = Image.Resampling.NEAREST if wide >= width else Image.Resampling.BOX
    for index, tile in enumerate((255 * tiles).astype(np.uint8)):
        corner = (index % columns * (wide + 4) + 2, index // columns * (high + 4) + 2)
        sheet.paste(Image.fromarray(tile).resize((wide, high), resampling), corner)
    buffer = io.BytesIO()
    sheet.save(buffer, "PNG", compress_level=3)
    return buffer.getvalue()
