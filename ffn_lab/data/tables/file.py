"""A CSV, TSV or Parquet file as named columns of text."""

import csv
import itertools
import re
from array import array
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

import charset_normalizer
import clevercsv
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import parquet

from ffn_lab.errors import InputError, first_line
from ffn_lab.records.spec import key

MAX_BYTES = 2**30
MAX_ROWS = 10_000_000
MAX_COLUMNS = 2000
MAX_CELLS = 200_000_000
_HEADER_WITHIN = 50  # Lines that are not empty.
_SAMPLE_CHARACTERS = 20_000
_CELLS_A_CHUNK = 50_000
_TOTALS = re.compile(r"((grand|sub) ?)?totals?:?|sum|summe|gesamt|average")

_Row = tuple[int, list[str]]  # With the line that it starts on.


@dataclass(frozen=True)
class Cells:
    """A column, as its distinct texts and each row's place among them."""

    name: str
    texts: pa.Array
    codes: np.ndarray

    @classmethod
    def of(cls, name: str, values: pa.ChunkedArray) -> "Cells":
        encoded = values.dictionary_encode(null_encoding="encode").combine_chunks()
        texts = pc.utf8_trim_whitespace(encoded.dictionary.cast(pa.large_string()).fill_null(""))
        return cls(name, texts, encoded.indices.to_numpy())

    def text(self, row: int) -> str:
        return str(self.texts[self.codes[row]].as_py())


@dataclass(frozen=True)
class TableFile:
    path: Path
    columns: list[Cells]
    lines: np.ndarray  # Each row's line or, in Parquet, its number.
    delimiter: str | None  # Parquet has none.
    notes: list[str]

    def place(self, row: int) -> str:
        return f"{'line' if self.delimiter else 'row'} {self.lines[row]}"

    def find(self, name: str) -> Cells | None:
        """Letter case, and spaces against underscores, matter only where they must."""
        for spelling in (key, _letters):
            matches = [cells for cells in self.columns if spelling(cells.name) == spelling(name)]
            if len(matches) == 1:
                return matches[0]
        return None

    def column(self, name: str, role: str) -> Cells:
        if cells := self.find(name):
            return cells
        raise InputError(f"{self.path} has no column {name}, {role}. {self.listing()}")

    def listing(self) -> str:
        names = [cells.name[:60] for cells in self.columns]
        return f"Its columns are: {', '.join(names[:100])}{', ...' * (len(names) > 100)}."


def read(path: Path, wanted: Collection[str] = (), ignored: Collection[str] = ()) -> TableFile:
    """`wanted` are names that the header should hold. `ignored` columns may be of any type."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise _too_large(path)
        is_parquet = path.suffix.lower() in (".parquet", ".pq")
        table = _parquet(path, ignored) if is_parquet else _delimited(path, wanted)
    except (OSError, UnicodeError, pa.ArrowException) as error:
        cause = getattr(error, "strerror", None) or first_line(error)
        raise InputError(f"Cannot read {path}: {cause}.") from None
    names = [key(cells.name) for cells in table.columns]
    if twice := [name for name in names if names.count(name) > 1]:
        raise InputError(f"{path} has two columns named {twice[0]}. Rename one.")
    if not len(table.lines):
        raise InputError(f"{path} has no rows below its header.")
    return table


def _letters(name: str) -> str:
    return re.sub(r"[\W_]+", "", key(name))


def _too_large(path: Path) -> InputError:
    return InputError(
        f"{path} is past the limits for a table: {MAX_BYTES // 2**30} GiB, {MAX_ROWS:,} rows, "
        f"{MAX_COLUMNS:,} columns and {MAX_CELLS:,} cells."
    )


def _check_size(path: Path, rows: int, columns: int) -> None:
    if rows > MAX_ROWS or columns > MAX_COLUMNS or rows * columns > MAX_CELLS:
        raise _too_large(path)


def _parquet(path: Path, ignored: Collection[str]) -> TableFile:
    facts = parquet.read_metadata(path)
    _check_size(path, facts.num_rows, facts.num_columns)
    if sum(facts.row_group(n).total_byte_size for n in range(facts.num_row_groups)) > 4 * MAX_BYTES:
        raise _too_large(path)
    # As dictionaries, a long text that repeats is held once.
    with parquet.ParquetFile(path, read_dictionary=range(facts.num_columns)) as file:
        table = file.read()
    columns = []
    for name, values in zip(table.column_names, table.columns, strict=True):
        if _letters(name) in map(_letters, ignored):
            values = pa.chunked_array([pa.nulls(len(values), pa.string())])
        try:
            columns.append(Cells.of(name.strip(), values))
        except pa.ArrowException:
            raise InputError(
                f"The column {name} of {path} holds {values.type}, and not numbers, dates or "
                f"categories. Leave it out with --set data.ignore={name}."
            ) from None
    return TableFile(path, columns, np.arange(1, len(table) + 1), None, [])


def _delimited(path: Path, wanted: Collection[str]) -> TableFile:
    codecs = ["utf_8", "utf_16", "cp1252"]
    matches = charset_normalizer.from_path(path, cp_isolation=codecs, threshold=1)
    # In this order, since the library's own can take UTF-8 that is full of symbols for cp1252.
    match = min(matches, key=lambda match: codecs.index(match.encoding), default=None)
    if match is None or "\0" in str(match)[:_SAMPLE_CHARACTERS]:
        raise InputError(f"{path} is not text. Save it as CSV, in UTF-8.")
    delimiter, encoding = _delimiter(str(match)), match.encoding.replace("utf_8", "utf_8_sig")
    del match, matches
    with path.open(encoding=encoding, newline="") as file:
        rows = _rows(
            path, csv.reader(file, delimiter=delimiter, skipinitialspace=True, strict=True)
        )
        first = list(itertools.islice(rows, _HEADER_WITHIN))
        if not first:
            raise InputError(f"{path} is empty.")
        at = _header_place(first, wanted)
        notes = [f"The header is line {first[at][0]}; what is above it is not read."] * bool(at)
        names = [" ".join(name.split()) for name in first[at][1]]
        body = _body(path, names, itertools.chain(first[at + 1 :], rows), notes)
        lines, chunks = array("q"), []
        while chunk := list(itertools.islice(body, 1 + _CELLS_A_CHUNK // len(names))):
            numbers, cells = zip(*chunk, strict=True)
            lines.extend(numbers)
            _check_size(path, len(lines), len(names))
            chunks.append([pa.array(texts, pa.string()) for texts in zip(*cells, strict=True)])
    columns = []
    for index, name in enumerate(names):
        values = pa.chunked_array([chunk[index] for chunk in chunks], pa.string())
        column = Cells.of(name or f"column {index + 1}", values)
        if name or pc.any(pc.not_equal(column.texts, "")).as_py():
            columns.append(column)
    return TableFile(path, columns, np.array(lines), delimiter, notes)


def _delimiter(text: str) -> str:
    lines = text[:_SAMPLE_CHARACTERS].splitlines()
    sample = "\n".join(filter(str.strip, lines[:-1] if lines[2:] else lines))
    dialect = clevercsv.Detector().detect(sample or ",", delimiters=list(",;\t|"))
    return dialect.delimiter if dialect and dialect.delimiter else ","


def _rows(path: Path, reader: "csv._reader") -> Iterator[_Row]:  # type: ignore[name-defined]
    """The rows that hold anything."""
    line = 1
    try:
        for cells in reader:
            if "".join(cells).strip():
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {line}: {error}. Check its quotation marks.") from None


def _header_place(rows: list[_Row], wanted: Collection[str]) -> int:
    """Of the rows that are too full to be a title, the first to hold most of the wanted names."""
    filled = [sum(bool(cell.strip()) for cell in cells) for _, cells in rows]
    names = set(map(_letters, wanted))
    full = [at for at, count in enumerate(filled) if 2 * count > np.median(filled[-5:])]
    return max(full, key=lambda at: len(names.intersection(map(_letters, rows[at][1]))))


def _body(path: Path, names: list[str], rows: Iterator[_Row], notes: list[str]) -> Iterator[_Row]:
    """The rows, each as wide as the header."""
    width, last = len(names), None
    named = max(index for index, name in enumerate(names) if name) + 1
    for line, cells in rows:
        if len(cells) != width:
            if len(cells) < named or "".join(cells[width:]).strip():
                raise InputError(
                    f"{path}, line {line} has {len(cells)} value(s), and the header has {named}. "
                    "Mend or remove that line; a value that holds the separator needs quotes."
                )
            cells = (cells + [""] * width)[:width]
        if cells[named - 1].strip() == names[named - 1] and list(map(str.strip, cells)) == names:
            notes.append(f"Line {line} repeats the header, and is not read.")
            continue
        if last:
            yield last
        last = line, cells
    if last:
        first = next(cell for cell in last[1] if cell.strip())
        if _TOTALS.fullmatch(key(first)) and not all(cell.strip() for cell in last[1][:named]):
            notes.append(f"Line {last[0]} is a line of totals, and is not read.")
        elif _TOTALS.fullmatch(key(first)):
            raise InputError(
                f"{path}, line {last[0]} looks like a line of totals. Remove it or, if it is an "
                "example, move it up."
            )
        else:
            yield last
