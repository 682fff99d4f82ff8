"""All that a model knows of its data."""

import re
import unicodedata
from collections.abc import Iterable
from typing import Literal

from ffn_lab.config import DataConfig
from ffn_lab.store.base import Omitted, Record
from ffn_lab.store.run import Metric

# How people write "no value", as `key` spells them.
MISSING = ("", "na", "n/a", "n.a.", "#n/a", "#na", "<na>", "nan", "nat", "null", "?", "\\n")
# The most that float32 may round off a number, in standard deviations of its column.
ROUNDING = 1e-3
# Why data may not have the fingerprint that was stored.
CHANGED_DATA = (
    "it has changed, or an earlier release of the lab misread it or let copies, "
    "row ids or its test files into training."
)


class Notation(Record):
    """How the training file wrote a column's numbers or dates. New files are read in that way."""

    decimal: Omitted[Literal[".", ","]] = None  # None if nothing in the file showed it.
    day_first: Omitted[bool] = None
    unit: str | None = ""  # Such as kg, $ or %. None if the column mixed several.


class Tones(Record):
    """How image files become bytes."""

    darkest: int = 0  # The values of a 16-bit image that become 0 and 255.
    brightest: int = 65535
    background: int = 255  # The grey behind transparent areas.


class Column(Record):
    """A column of a table. A category's code is its place in `levels` from 1, or 0 if unseen."""

    name: str
    kind: Literal["number", "date", "category"]
    levels: tuple[str, ...] = ()  # Keys. The empty one stands for a missing value.
    has_missing: bool = False  # In the training split.
    notation: Omitted[Notation] = None
    spellings: tuple[str, ...] = ()  # The file's texts that an export cannot make keys of itself.


class DataSpec(Record):
    """The shape of one example, the classes, and each channel's statistics on the training split.

    A regression has no classes, and its labels are standardised. A table's row is one number a
    column: a value, NaN if that is missing, or a category's code. `fingerprint` changes with the
    training data, so that a resume can tell.

    Where float32 would round a channel's values together, its entry in `offsets` is taken off
    first. `mean` is that of what remains.
    """

    name: str
    input_shape: tuple[int, ...]
    input_dtype: str = "uint8"
    classes: tuple[str, ...]
    unbalanced: bool = False
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    offsets: tuple[float, ...] = ()
    tones: Omitted[Tones] = None
    tokens: str | None = None  # How a text was cut. Its classes are then the vocabulary.
    separator: Omitted[int] = None  # The token between documents. It is never scored.
    columns: tuple[Column, ...] = ()
    target: str | None = None  # A table's column, or one of several labels in TFDS.
    target_notation: Omitted[Notation] = None
    target_mean: float = 0.0
    target_std: float = 1.0
    fingerprint: str = ""

    def on_data_of(self, other: "DataSpec") -> "DataSpec":
        """For a model that goes on with other data, which it reads as it read its own."""
        return self.model_copy(update={"name": other.name, "fingerprint": other.fingerprint})

    @property
    def outputs(self) -> int:
        return len(self.classes) or 1

    @property
    def metric(self) -> Metric:
        """The score that a model of this data is judged by."""
        return Metric.LOSS if self.tokens else Metric.ACCURACY if self.classes else Metric.RMSE

    @property
    def metrics(self) -> tuple[Metric, ...]:
        """All that it can be judged by."""
        if self.tokens:
            return Metric.LOSS, Metric.ACCURACY, Metric.BITS_PER_BYTE
        return Metric.LOSS, self.metric

    @property
    def input_names(self) -> list[str]:
        """Each column's name as Keras and TensorFlow accept it."""
        names: list[str] = []
        for column in self.columns:
            name = re.sub("[^a-z0-9]+", "_", column.name.lower()).strip("_")
            name = name if name[:1].isalpha() else f"column_{name}".rstrip("_")
            while name in names or name in _TAKEN_NAMES:
                name += "_"
            names.append(name)
        return names


_TAKEN_NAMES = ("core", "preprocess", "self", "columns", "units")


def key(name: str, case_sensitive: bool | None = False) -> str:
    """What two spellings of a column, a class or a category have in common."""
    name = unicodedata.normalize("NFKC", name)
    return " ".join((name if case_sensitive else name.lower()).split())


def places(wanted: Iterable[str], names: Iterable[str]) -> list[int | None]:
    """Where each wanted name is among `names`. Its spelling matters only where it must."""
    exact = {name: place for place, name in enumerate(names)}
    loose: dict[str, int | None] = {}
    for name, place in exact.items():
        loose[key(name)] = None if key(name) in loose else place
    return [exact.get(name, loose.get(key(name))) for name in wanted]


def missing_categories(config: DataConfig) -> set[str]:
    """The keys that stand for no value in a column of categories."""
    return {*MISSING, *map(key, config.missing)} - set(map(key, config.not_missing)) | {""}


def dimensions(shape: tuple[int, ...]) -> str:
    """`28×28×1`."""
    return "×".join(map(str, shape))
