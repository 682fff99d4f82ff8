"""Tells the kind of a data set from its name or its first bytes, before any of it is loaded.

The kind chooses the defaults in configs/. Nothing is refused here: the loader does that.
"""

import contextlib
import itertools
import os
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ffn_lab.errors import InputError

TABLE_SUFFIXES = (".csv", ".tsv", ".tab", ".parquet", ".pq")
ARRAY_SUFFIXES = (".npz", ".npy")
DEFAULT_TEXT = "tiny_shakespeare"
_TEXT_FORMS = {
    "plain": (".txt", ".text", ".md", ".rst"),
    "lines": (".jsonl", ".ndjson"),
    "parquet": (".parquet", ".pq"),
}
_MAX_CHANNELS = 4
_MIN_IMAGE_SIDE = 8


class Header(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype


def text_form(path: object) -> str | None:
    """plain, lines (of JSON) or parquet, by a file's name. None for any other name."""
    name = str(path).strip().lower().removesuffix(".gz")
    return next((form for form, ends in _TEXT_FORMS.items() if name.endswith(ends)), None)


def names_a_text(dataset: object) -> bool:
    is_shakespeare = str(dataset).strip().lower().replace("-", "_") == DEFAULT_TEXT
    return is_shakespeare or text_form(dataset) in ("plain", "lines")


def visible_files(folder: Path) -> Iterator[Path]:
    """All files under a folder but the hidden ones, in a fixed order."""
    for parent, folders, files in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__MACOSX")))
        yield from (Path(parent, name) for name in sorted(files) if not name.startswith("."))


def _holds_texts(dataset: object) -> bool:
    """A folder of images may have a README, or a caption for each image."""
    if dataset in (None, "digits", "fashion_mnist"):
        return False
    first = list(itertools.islice(visible_files(Path(os.path.expanduser(str(dataset)))), 1000))
    return sum(map(names_a_text, first)) > 2 / 3 * len(first)


def is_parquet(dataset: object) -> bool:
    return text_form(dataset) == "parquet"


def is_table(dataset: object) -> bool:
    return str(dataset).strip().lower().endswith(TABLE_SUFFIXES)


def is_arrays(dataset: object) -> bool:
    return str(dataset).strip().lower().endswith(ARRAY_SUFFIXES)


def kind_of(dataset: object) -> str:
    """text, table, vectors, signals, colour or images."""
    if names_a_text(dataset) or _holds_texts(dataset):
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
