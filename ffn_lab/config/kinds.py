"""Tells the kind of a data set from its name or its first bytes, before any of it is loaded.

The kind chooses the defaults in configs/. Nothing is refused here: the loader does that.
"""

import contextlib
import os
import zipfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ffn_lab.errors import InputError

TABLE_SUFFIXES = (".csv", ".tsv", ".tab", ".parquet", ".pq")
ARRAY_SUFFIXES = (".npz", ".npy")
_MAX_CHANNELS = 4
_MIN_IMAGE_SIDE = 8


class Header(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype


def is_text(dataset: object) -> bool:
    name = str(dataset).strip().lower()
    return name.endswith((".txt", ".text", ".md")) or name.replace("-", "_") == "tiny_shakespeare"


def is_table(dataset: object) -> bool:
    return str(dataset).strip().lower().endswith(TABLE_SUFFIXES)


def is_arrays(dataset: object) -> bool:
    return str(dataset).strip().lower().endswith(ARRAY_SUFFIXES)


def kind_of(dataset: object) -> str:
    """text, table, vectors, signals, colour or images."""
    if is_text(dataset):
        return "text"
    if is_table(dataset):
        return "table"
    if is_arrays(dataset):
        with contextlib.suppress(InputError, StopIteration):
            found = headers(Path(os.path.expanduser(str(dataset))))
            x = next(header for name, header in found.items() if name.lower() in ("x", "x_train"))
            shape = example_shape(x)[0]
            if len(shape) < 3:
                return "vectors" if len(shape) < 2 else "signals"
            return "colour" if shape[2] == 3 and min(shape[:2]) >= 32 else "images"
    return "colour" if str(dataset).strip().lower().startswith("cifar") else "images"


def headers(path: Path) -> dict[str, Header]:
    """The shape and type of each array in a .npz file, or of the one in a .npy file as `x`."""

    def header(file: object) -> Header:
        is_first = np.lib.format.read_magic(file) == (1, 0)  # type: ignore[arg-type]
        read = np.lib.format.read_array_header_1_0 if is_first else _LATER_HEADER
        shape, _, dtype = read(file)  # type: ignore[arg-type]
        return Header(shape, dtype)

    try:
        if path.suffix.lower() == ".npy":
            with path.open("rb") as file:
                return {"x": header(file)}
        with zipfile.ZipFile(path) as archive:
            names = [name for name in archive.namelist() if name.endswith(".npy")]
            return {name.removesuffix(".npy"): header(archive.open(name)) for name in names}
    except Exception as error:  # NumPy's parser and zlib raise many kinds.
        raise InputError(f"Cannot read {path} as NumPy arrays: {error}.") from None


_LATER_HEADER = np.lib.format.read_array_header_2_0


def example_shape(x: Header) -> tuple[tuple[int, ...], bool]:
    """One example as a vector, a signal or an image, and whether its channels were stored first."""
    shape = x.shape[1:] or (1,)
    if len(shape) > 1 and shape[0] <= _MAX_CHANNELS < shape[-1]:
        return (*shape[1:], shape[0]), True
    is_grey_image = (
        len(shape) == 2
        and min(shape) >= _MIN_IMAGE_SIDE
        and (x.dtype == np.uint8 or shape[0] == shape[1])
    )
    return ((*shape, 1) if is_grey_image else shape), False
