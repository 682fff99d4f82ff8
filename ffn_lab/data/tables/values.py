"""A column's texts as numbers, dates or categories. What could be read in two ways is refused."""

import datetime
import functools
import re
import warnings
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from dateutil import parser

from ffn_lab.config import DataConfig
from ffn_lab.data.tables.file import Cells, TableFile
from ffn_lab.errors import InputError
from ffn_lab.records.spec import MISSING, key

# A column with this share of numbers is one of numbers, and anything else in it is a slip.
_MOSTLY = 0.8
_PARTLY = 0.25
_ALSO_MISSING_NUMBERS = ("none", "-", "--", "–", "—", ".", "missing")
_ORNAMENTS = r"[$€£¥%()'’\s\x{a0}\x{202f}\x{2009}]"
_INFINITE = r"^[-+]?(inf|infinity|∞)$"
_SEPARATED_DATE = r"(\d{1,2})[-/.] ?(\d{1,2})[-/.] ?(\d{4}|\d\d)"
_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_DATE = (
    rf"^([a-z]+day,? |[a-z]{{3}},? )?(\d{{4}}[-/.]\d\d?[-/.]\d\d?|{_SEPARATED_DATE}"
    rf"|\d\d?[a-z.]*[- ]{_MONTH}[-., ]+\d{{2,4}}|{_MONTH}[. ]+\d\d?[a-z]*,? \d{{4}})(,? .*|t\d.*)?$"
)
_EPOCH = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)


def _number(decimal: str) -> str:
    point, group = (r"\.", ",") if decimal == "." else (",", r"\.")
    whole = rf"(\d+|[1-9]\d{{0,2}}({group}\d{{2,3}})*{group}\d{{3}})"
    return rf"^[-+]?({whole}({point}\d*)?|{point}\d+)(e[-+]?\d+)?$"


@dataclass(frozen=True)
class Values:
    """A column's rows: numbers with NaN for the missing, or places in `levels`."""

    name: str
    kind: str
    rows: np.ndarray
    levels: tuple[str, ...] = ()  # Keys, sorted. The empty one stands for a missing value.

    @property
    def is_missing(self) -> np.ndarray:
        if self.levels:
            return (self.rows == 0) & (self.levels[0] == "")
        return np.isnan(self.rows)

    def text(self, row: int) -> str:
        value = self.rows[row]
        if self.levels or np.isnan(value):
            return self.levels[value] if self.levels else ""
        if self.kind == "date":
            return f"{_EPOCH + datetime.timedelta(days=value):%Y-%m-%d}"
        return f"{value:.7g}"


class _Texts:
    """What each distinct text of a column could be."""

    def __init__(self, cells: Cells, markers: list[str]) -> None:
        self.cells = cells
        self.lower = pc.utf8_lower(cells.texts)
        self.is_missing = _array(
            pc.is_in(self.lower, pa.array([*markers, *_ALSO_MISSING_NUMBERS], pa.large_string()))
        )
        signed = pc.replace_substring_regex(
            self.lower, r"^\((.*)\)$|^[−–](.*)|^(.*\d)-$", r"-\1\2\3"
        )
        # A space inside a number must stand before three digits: "1 2" is no number.
        is_spaced = _matches(self.lower, r"\d\s+(\d{1,2}|\d{4,})(\D|$)|\d\s*[()%].*\d")
        self.bare = pc.replace_substring_regex(signed, _ORNAMENTS, "")
        self.fits = {mark: _matches(self.bare, _number(mark)) & ~is_spaced for mark in ".,"}
        self.is_infinite = _matches(self.bare, _INFINITE)
        self.is_number = self.fits["."] | self.fits[","] | self.is_infinite
        self._counts = np.bincount(cells.codes, minlength=len(cells.texts)) * ~self.is_missing

    @functools.cached_property
    def is_date(self) -> np.ndarray:
        return _matches(self.lower, _DATE)

    @property
    def share_of_numbers(self) -> float:
        return self._share(self.is_number)

    @functools.cached_property
    def kind(self) -> str:
        if self.share_of_numbers >= _MOSTLY:
            return "number"
        return "date" if self._share(self.is_date) >= _MOSTLY else "category"

    def _share(self, chosen: np.ndarray) -> float:
        """Of the rows that have a value."""
        return float(self._counts[chosen].sum() / self._counts.sum()) if self._counts.any() else 1.0

    @property
    def marks(self) -> set[str]:
        """The decimal marks that some number here can only be read with."""
        return {a for a, b in (".,", ",.") if (self.fits[a] & ~self.fits[b]).any()}


class Reader:
    def __init__(self, table: TableFile, config: DataConfig) -> None:
        self._table, self._config = table, config
        self._markers = [*MISSING, *map(key, config.missing)]
        self.cautions: list[str] = []

    def is_all_numbers(self, cells: Cells) -> bool:
        texts = _Texts(cells, self._markers)
        return bool((texts.is_number | texts.is_missing).all())

    def values(self, cells: Cells, kind: str | None = None) -> Values:
        """`kind` is worked out from the texts, unless it is given."""
        texts = None if kind == "category" else _Texts(cells, self._markers)
        kind = kind or (texts.kind if texts else None)
        if texts is None or kind == "category":
            if texts and texts.share_of_numbers >= _PARTLY:
                row = int((~texts.is_number & ~texts.is_missing)[cells.codes].argmax())
                self.cautions.append(
                    f"{cells.name} is {texts.share_of_numbers:.0%} numbers, but is read as "
                    f"categories for texts such as “{cells.text(row)[:60]}”, in "
                    f"{self._table.place(row)}. If that marks a missing value, "
                    "set data.missing to it."
                )
            keys = [key(text) for text in cells.texts.to_pylist()]
            keys = ["" if text in self._markers else text for text in keys]
            levels = {level: place for place, level in enumerate(sorted(set(keys)))}
            places = np.array([levels[text] for text in keys], np.int32)
            return Values(cells.name, "category", places[cells.codes], tuple(levels))
        numbers = self._numbers(texts) if kind == "number" else self._days(texts)
        return Values(cells.name, str(kind), numbers[cells.codes])

    def _numbers(self, texts: _Texts) -> np.ndarray:
        self._refuse_strays(texts, texts.is_number, "a number")
        present = ~texts.is_missing & ~texts.is_infinite
        mark = self._decimal_mark(texts, present)
        self._refuse(
            texts,
            present & ~texts.fits[mark],
            f"does not have the decimal mark of the others, “{mark}”. Write them all one way.",
        )
        plain = pc.replace_substring(texts.bare, "," if mark == "." else ".", "")
        plain = pc.if_else(present, pc.replace_substring(plain, ",", "."), "nan")
        numbers = _array(pc.cast(plain, pa.float64())) / np.where(
            _matches(texts.lower, "%"), 100, 1
        )
        self._refuse(
            texts,
            (texts.is_infinite & ~texts.is_missing) | (np.abs(numbers) > 1e30),
            "is infinite, or past 1e30. Mend it, or name it in --set data.missing=TEXT.",
        )
        return numbers

    def _decimal_mark(self, texts: _Texts, present: np.ndarray) -> str:
        if self._table.delimiter is None and "," not in texts.marks:
            return "."
        if self._config.decimal != "auto":
            return "." if self._config.decimal == "point" else ","
        if texts.marks:
            return max(".,", key=lambda mark: (mark in texts.marks, texts.fits[mark].sum()))
        is_open = present & _matches(texts.bare, "[.,]")
        if not is_open.any():
            return "."
        if len(self._marks_of_the_file) == 1:
            return min(self._marks_of_the_file)
        # Semicolons come from countries that write 1.234 for 1234.
        if self._table.delimiter == ";" or (is_open & _matches(texts.bare, ",")).any():
            self._refuse(
                texts,
                is_open,
                "could have a decimal mark or a thousands mark. Name the decimal one, with "
                "--set data.decimal=point or --set data.decimal=comma.",
            )
        return "."

    @functools.cached_property
    def _marks_of_the_file(self) -> set[str]:
        columns = (_Texts(cells, self._markers) for cells in self._table.columns)
        return {mark for texts in columns if texts.kind == "number" for mark in texts.marks}

    def _days(self, texts: _Texts) -> np.ndarray:
        """Days since 1970. A time with no zone is taken as UTC."""
        self._refuse_strays(texts, texts.is_date, "a date")
        strings = texts.cells.texts.to_pylist()
        day_first = self._day_first(texts, strings)
        days = np.full(len(strings), np.nan)
        with warnings.catch_warnings(action="ignore"):  # Of time zones that it does not know.
            for index in np.flatnonzero(~texts.is_missing).tolist():
                days[index] = _day(strings[index], day_first)
        self._refuse_strays(texts, ~np.isnan(days), "a date")
        return days

    def _day_first(self, texts: _Texts, strings: list[str]) -> bool:
        found = [re.search(rf"(?<![\d:.+-]){_SEPARATED_DATE}(?!\d)", text) for text in strings]
        first, second = np.array([(int(m[1]), int(m[2])) if m else (0, 0) for m in found]).T
        day_first = self._config.day_first
        if day_first is None:
            day_first = bool((first > 12).sum() > (second > 12).sum())
            if max(first.max(), second.max()) <= 12:
                self._refuse(
                    texts,
                    first != second,
                    "could have its day or month first. Add --set data.day_first=true or false.",
                )
        self._refuse(
            texts,
            (second if day_first else first) > 12,
            f"does not have its {'day' if day_first else 'month'} first, as the others do.",
        )
        return day_first

    def _refuse_strays(self, texts: _Texts, fits: np.ndarray, what: str) -> None:
        self._refuse(
            texts,
            ~fits & ~texts.is_missing,
            f"is not {what}. Mend it; or name it in --set data.missing=TEXT if it means no value, "
            "or the column in --set data.categorical=NAME if it holds categories.",
        )

    def _refuse(self, texts: _Texts, is_wrong: np.ndarray, cause: str) -> None:
        if is_wrong.any():
            cells = texts.cells
            row = int(is_wrong[cells.codes].argmax())
            raise InputError(
                f"{self._table.path}, {self._table.place(row)}, column {cells.name}: "
                f"“{cells.text(row)[:60]}” {cause}"
            )


def _day(text: str, day_first: bool) -> float:
    try:
        if re.match(r"\d{4}-\d\d-\d\d([T ]\d\d:[\d:.]+(Z|[-+][\d:]+)?)?$", text):
            moment = datetime.datetime.fromisoformat(text)
        else:
            moment = parser.parse(text, dayfirst=day_first and not re.match(r"\d{4}", text))
        return (
            moment.replace(tzinfo=moment.tzinfo or datetime.UTC) - _EPOCH
        ).total_seconds() / 86400
    except (ValueError, OverflowError):
        return np.nan


def _matches(texts: pa.Array, pattern: str) -> np.ndarray:
    return _array(pc.match_substring_regex(texts, pattern))


def _array(values: pa.Array) -> np.ndarray:
    return np.asarray(values.to_numpy(zero_copy_only=False))
