"""Image files as arrays: upright, on white, and of one size."""

import contextlib
import os
import time
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from ffn_lab.errors import InputError, first_line
from ffn_lab.system.startup import usable_cores

MAX_PIXELS = 80_000_000
SUFFIXES: tuple[str, ...] = (".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".bmp", ".gif", ".tif")
SUFFIXES += (".tiff", ".webp", ".avif", ".pgm", ".ppm", ".pbm")
# By content, whatever the suffix. Some of Pillow's other formats start other programs.
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "PPM")
_GREY_MODES = ("1", "L", "LA", "I", "I;16", "I;16B", "I;16L", "F")
_MAX_THREADS, _MAX_QUEUED = 16, 1024
_SECONDS_WORTH_A_THREAD = 5e-4  # A quicker image is mostly Python, and threads would slow it down.

# Pillow warns of odd metadata. `catch_warnings` around each file would not be safe in threads.
warnings.filterwarnings("ignore", module=r"PIL\.")


def is_hidden(name: str) -> bool:
    """What an operating system or an editor leaves behind."""
    return name.startswith(".") or name.lower() in ("__macosx", "thumbs.db", "desktop.ini")


def under(folder: Path) -> tuple[list[Path], list[Path]]:
    """The images at any depth, in order of their names, and the other files."""

    def refuse(error: OSError) -> None:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.")

    images: list[Path] = []
    others: list[Path] = []
    for parent, folders, names in os.walk(folder, onerror=refuse):
        folders[:] = sorted(name for name in folders if not is_hidden(name))
        others += [Path(parent, name) for name in folders if os.path.islink(Path(parent, name))]
        for name in sorted(names):
            if not is_hidden(name):
                (images if name.lower().endswith(SUFFIXES) else others).append(Path(parent, name))
    return images, others


def skipped(others: list[Path]) -> tuple[str, ...]:
    """A caution on files that are not read, if there are any."""
    names = ", ".join(map(str, others[:3])) + ", ..." * (len(others) > 3)
    return (
        f"{len(others):,} file(s) are not images in a class's folder, and are skipped: {names}.",
    ) * bool(others)


def stored_shape(path: Path) -> tuple[int, int, int]:
    """Height, width and 1 or 3 channels, from the file's header."""
    with _opened(path) as image:
        # Asking a PNG for its EXIF would decode it.
        has_exif = image.format != "PNG" or "exif" in image.info
        is_turned = has_exif and image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        height, width = image.size if is_turned else image.size[::-1]
        return height, width, 1 if image.mode in _GREY_MODES else 3


def read_all(paths: Sequence[Path], shape: tuple[int, ...]) -> np.ndarray:
    """Pillow lets go of the interpreter while it decodes and resizes, so threads share the work."""
    images = np.empty((len(paths), *shape), np.uint8)

    def timed(place: int) -> float:
        began = time.perf_counter()
        images[place] = read(paths[place], shape)
        return time.perf_counter() - began

    first, rest = range(len(paths))[:2], range(len(paths))[2:]
    if min(map(timed, first), default=0) < _SECONDS_WORTH_A_THREAD:
        list(map(timed, rest))
    else:
        with ThreadPoolExecutor(min(usable_cores(), _MAX_THREADS)) as threads:
            for at in range(0, len(rest), _MAX_QUEUED):
                list(threads.map(timed, rest[at : at + _MAX_QUEUED]))
    return images


def read(path: Path, shape: tuple[int, ...]) -> np.ndarray:
    height, width, channels = shape
    with _opened(path) as file:
        file.draft(
            None, (2 * max(height, width),) * 2
        )  # A large JPEG decodes at a part of its size.
        image = ImageOps.exif_transpose(file)
        if image.mode.startswith("I"):
            image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
        elif image.mode == "F":
            raise ValueError("its values are floats of no known range; put them in a .npz file")
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        image = image.convert("L" if channels == 1 else "RGB")
        return np.asarray(image.resize((width, height), Image.Resampling.BILINEAR)).reshape(shape)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        if not path.is_file():
            raise ValueError("there is no such file")
        with Image.open(path, formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError:
        raise InputError(f"{path} has over {MAX_PIXELS:,} pixels, the limit. Shrink it.") from None
    except Exception as error:  # Pillow's decoders raise many kinds.
        raise InputError(
            f"The image {path} cannot be read: {first_line(error)}. Replace or remove it."
        ) from None
