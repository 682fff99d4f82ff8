"""The limits of a table. They are checked before it is parsed, and before TensorFlow loads."""

import contextlib
import functools
import gzip
import zlib
from pathlib import Path
from typing import IO, cast

import numpy as np

from ffn_lab.config.kinds import table_form
from ffn_lab.errors import InputError

MAX_BYTES = 2**30
MAX_ROWS = 10_000_000
MAX_COLUMNS = 2000
MAX_CELLS = 200_000_000
UNREADABLE = (OSError, EOFError, zlib.error)


def check(path: Path, *, rows: int = 0, columns: int = 0, size: int = 0) -> None:
    if size > MAX_BYTES or rows > MAX_ROWS or columns > MAX_COLUMNS or rows * columns > MAX_CELLS:
        raise InputError(
            f"{path} is past the limits for a table: {MAX_BYTES // 2**30} GiB when unpacked, "
            f"{MAX_ROWS:,} rows, {MAX_COLUMNS:,} columns and {MAX_CELLS:,} cells. "
            "Use a part of it."
        )


def check_early(path: Path) -> None:
    """Refuse a text file with too many rows. Any other fault is left for its reader to name."""
    if table_form(path) in ("delimited", "lines"):
        with contextlib.suppress(*UNREADABLE):
            rows_of(path)


def opened(path: Path) -> IO[bytes]:
    return cast(IO[bytes], gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb"))


def rows_of(path: Path) -> int:
    """About how many rows a text file has below its first. One past the limits is refused."""
    facts = path.stat()
    check(path, size=facts.st_size)
    return _counted(path.absolute(), (facts.st_size, facts.st_mtime_ns))


@functools.lru_cache(maxsize=8)  # A study resolves its settings once for each arm.
def _counted(path: Path, version: object) -> int:
    rows, size, is_quoted, last = 0, 0, False, b"\n"
    has_quoting = table_form(path) == "delimited"
    with opened(path) as file:
        while chunk := file.read(2**18):
            size += len(chunk)
            chunk = last + chunk.replace(b"\0", b"")  # UTF-16 pads its line ends with zeros.
            codes, last = np.frombuffer(chunk, np.uint8), chunk[-1:]
            is_break = (codes == ord("\n")) | (codes == ord("\r"))
            ends_a_row = is_break[1:] > is_break[:-1]
            if has_quoting and (is_quoted or b'"' in chunk):
                quotes = np.flatnonzero(codes[1:] == ord('"'))
                before = np.searchsorted(quotes, np.flatnonzero(ends_a_row))
                ends_a_row = before % 2 == is_quoted
                is_quoted ^= bool(len(quotes) % 2)
            rows += int(np.count_nonzero(ends_a_row))
            check(path, rows=rows - 1, size=size)
    return max(0, rows - 1)
