"""A CSV or TSV file, which may be gzipped."""

import csv
import io
import itertools
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import charset_normalizer
import clevercsv

from ffn_lab.config import DataConfig, table_size
from ffn_lab.data.tables import grid
from ffn_lab.data.tables.cells import TableFile, letters
from ffn_lab.errors import InputError
from ffn_lab.records.spec import DataSpec

_DELIMITERS = ",;\t|"
_SAMPLE_CHARACTERS = 20_000


def read(path: Path, config: DataConfig, known: DataSpec | None) -> TableFile:
    count = table_size.rows_of(path)
    encoding, cautions = (config.encoding, ()) if config.encoding else _encoding(path, config)
    with opened(path, encoding) as file:
        sample = file.read(_SAMPLE_CHARACTERS)
        if "\0" in sample:
            raise InputError(
                f"{path} is not text: it holds zero bytes. Remove them, or name its encoding, as "
                "in --set data.encoding=utf-16-le."
            )
        file.seek(0)
        delimiter = _delimiter(sample, known)
        reader = csv.reader(file, delimiter=delimiter, skipinitialspace=True, strict=True)
        table = grid.table(path, _rows(path, reader), config, known, count=count)
    return replace(table, delimiter=delimiter, cautions=(*cautions, *table.cautions))


def opened(path: Path, encoding: str) -> io.TextIOWrapper:
    encoding = "utf-8-sig" if encoding in ("utf_8", "utf-8") else encoding
    return io.TextIOWrapper(table_size.opened(path), encoding, newline="")


def undecodable(path: Path, config: DataConfig) -> InputError:
    return InputError(
        f"{path} is not text in {config.encoding or 'UTF-8'}. Name its encoding, as in "
        "--set data.encoding=shift_jis, or save it in UTF-8."
    )


def _encoding(path: Path, config: DataConfig) -> tuple[str, tuple[str, ...]]:
    """With a caution if it is Windows-1252, as which most other code pages also decode."""
    codecs = ["utf_8", "utf_16", "cp1252"]
    with table_size.opened(path) as file:
        matches = charset_normalizer.from_bytes(file.read(), cp_isolation=codecs, threshold=1)
    # In this order, since the library's own can take UTF-8 that is full of symbols for cp1252.
    match = min(matches, key=lambda match: codecs.index(match.encoding), default=None)
    # Without its mark, UTF-16 is known by the zeros in it. Most bytes decode as it otherwise.
    if match is None or (match.encoding == "utf_16" and b"\0" not in match.raw):
        raise undecodable(path, config)
    if match.encoding != "cp1252":
        return match.encoding, ()
    word = re.search(r"\w{0,20}[^\0-\x7f]\w{0,20}", str(match))
    return match.encoding, (
        f"{path.name} is not UTF-8, and is read as Windows-1252, which gives "
        f"“{word and word[0]}”. If that is wrong, name its encoding, as in "
        "--set data.encoding=cp1250.",
    )


def _delimiter(sample: str, known: DataSpec | None) -> str:
    lines = sample.splitlines()
    lines = list(filter(str.strip, lines[:-1] if lines[2:] else lines))
    names = {letters(column.name) for column in known.columns} if known else set()

    def fit(delimiter: str) -> tuple[int, int, int]:
        rows = (line.split(delimiter) for line in itertools.islice(lines, grid.HEADER_WITHIN))
        best = max(((len(names & {*map(letters, row)}), len(row)) for row in rows), default=(0, 0))
        return *best, -sample.count(delimiter)

    # The model's own columns tell it in a file of one row, where the detector has little to go by.
    if names and fit(best := max(_DELIMITERS, key=fit))[0] == len(names):
        return best
    dialect = clevercsv.Detector().detect("\n".join(lines) or ",", delimiters=list(_DELIMITERS))
    return dialect.delimiter if dialect and dialect.delimiter else ","


def _rows(path: Path, reader: "csv._reader") -> Iterator[grid.Row]:  # type: ignore[name-defined]
    """The rows that hold anything."""
    line = 1
    try:
        for cells in reader:
            if "".join(cells).strip():
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {line}: {error}. Check its quotation marks.") from None
