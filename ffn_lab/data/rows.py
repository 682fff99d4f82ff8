"""Examples that can be read by index, from memory or from disk.

A step's batch is a function of the seed and the step, so every source must be able to seek.
"""

import functools
import hashlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
import psutil
import tensorflow as tf

from ffn_lab.errors import RunError
from ffn_lab.records.spec import DataSpec, Notation, Tones

if TYPE_CHECKING:
    from ffn_lab.data.tables.columns import Features
    from ffn_lab.data.text.tokenizers import Tokenizer

DEFAULT_IMAGE_SIZE = 64  # For images that differ in size.
MAX_PARTS = 200
_DIGESTED = 2000


class Rows(Protocol):
    def read(self, batches: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        """For each array of indices, those examples."""


@dataclass(frozen=True)
class InMemory:
    array: np.ndarray

    def read(self, batches: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        return (self.array[indices] for indices in batches)


@dataclass(frozen=True)
class Streamed:
    """Records that are fetched by index, and decoded ahead of the trainer by `tf.data`."""

    fetch: Callable[[np.ndarray], list[bytes]]
    decode: Callable[[tf.Tensor], Any]

    def read(self, batches: Iterable[np.ndarray]) -> Iterator[Any]:
        failures: list[OSError] = []

        def records() -> Iterator[np.ndarray]:
            try:
                # As objects, since NumPy's own strings lose their trailing zero bytes.
                yield from (np.array(self.fetch(indices), object) for indices in batches)
            except OSError as error:  # `tf.data` would bury it in an error of its own.
                failures.append(error)

        def decoded(batch: tf.Tensor) -> tf.data.Dataset:
            examples = tf.data.Dataset.from_tensor_slices(batch).map(self.decode, tf.data.AUTOTUNE)
            return examples.batch(tf.size(batch, tf.int64))

        signature = tf.TensorSpec([None], tf.string)
        dataset = tf.data.Dataset.from_generator(records, output_signature=signature)
        yield from dataset.flat_map(decoded).prefetch(1).as_numpy_iterator()
        for error in failures:
            raise RunError(
                f"Cannot read {error.filename or 'the data'}: {error.strerror}. "
                "Restore it; a run can then go on with --resume."
            ) from error


@dataclass(frozen=True)
class Split:
    """Some of a source's rows, with their labels."""

    rows: Rows
    index: np.ndarray
    labels: np.ndarray
    token_bytes: np.ndarray | None = None  # For a text, the size of each token of its vocabulary.
    hashes: np.ndarray | None = None  # Of each of the source's rows, if they are streamed.

    @classmethod
    def whole(cls, rows: Rows, labels: np.ndarray, index: np.ndarray | None = None) -> "Split":
        """Whole numbers are classes, and floats the targets of a regression."""
        labels = labels if labels.dtype.kind == "f" else labels.astype(np.int32)
        return cls(rows, np.arange(len(labels)) if index is None else index, labels)

    def __len__(self) -> int:
        return len(self.index)

    def subset(self, positions: np.ndarray) -> "Split":
        return replace(self, index=self.index[positions], labels=self.labels[positions])

    def inputs(self, batches: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        """For each array of positions in this split, those examples."""
        return self.rows.read(self.index[positions] for positions in batches)

    def labels_at(self, positions: np.ndarray) -> np.ndarray:
        return self.labels[positions]

    def text_bytes(self) -> np.ndarray | None:
        """For each window of a text, the bytes that its labels stand for."""
        if self.token_bytes is None:
            return None
        return (self.token_bytes[self.labels] * (self.labels >= 0)).sum(1)

    def take(self, positions: np.ndarray) -> np.ndarray:
        return next(self.inputs([positions]))


@dataclass(frozen=True)
class Source:
    """A data set as its publisher split it."""

    name: str
    origin: str
    classes: tuple[str, ...]
    train: Split
    validation: Split | None = None
    test: Split | None = None
    features: "Features | None" = None  # A table's.
    target: str | None = None
    target_notation: Notation | None = None
    offsets: tuple[float, ...] = ()  # What has been taken off each channel of an array.
    tones: Tones | None = None
    is_nameless: bool = False  # Whether its format has no place for the classes' names.
    units: np.ndarray | None = None  # Each row's group or time.
    notes: tuple[str, ...] = ()
    cautions: tuple[str, ...] = ()


@dataclass(frozen=True)
class Dataset:
    spec: DataSpec
    origin: str
    train: Split
    validation: Split
    test: Split
    epoch: int  # Training examples in one pass. A text's windows overlap, so it has more.
    counts: np.ndarray  # Of each class, in the training split.
    notes: tuple[str, ...] = ()
    cautions: tuple[str, ...] = ()
    features: "Features | None" = None
    units: np.ndarray | None = None  # Each of the source's rows' group or time.
    is_ordered: bool = False  # Whether neighbours are alike, as in a text or a series in time.
    tokenizer: "Tokenizer | None" = None

    def parts(self, split: Split) -> np.ndarray:
        """For each example, which of up to MAX_PARTS independent parts of its split it is in."""
        units = np.arange(len(split))
        if self.units is not None:
            found, places = np.unique(self.units[split.index], return_inverse=True)
            if len(found) > 1:  # One part would show no luck at all in the choice of rows.
                units = places
        count = int(units.max()) + 1
        return units * min(count, MAX_PARTS) // count if self.is_ordered else units % MAX_PARTS

    @functools.cached_property
    def digest(self) -> str:
        """A hash of all three splits. Of streamed examples it reads a sample, and every label."""
        spec = self.spec  # A regression's labels are standardised, so they do not show its unit.
        facts = spec.fingerprint, spec.classes, spec.target_mean, spec.target_std
        digest = hashlib.sha256(repr(facts).encode())
        # A text's fingerprint already covers all of its tokens.
        for split in () if spec.tokens else (self.train, self.validation, self.test):
            places = np.arange(0, len(split), 1 + self.is_streamed * len(split) // _DIGESTED)
            digest.update(split.labels.tobytes())
            for examples in split.inputs(np.array_split(places, 1 + len(places) // 256)):
                digest.update(examples.tobytes())
        return digest.hexdigest()[:24]

    @property
    def is_streamed(self) -> bool:
        return not isinstance(self.train.rows, InMemory)

    @functools.cached_property
    def bytes_a_token(self) -> float | None:
        """In a text's training split."""
        sizes = self.train.token_bytes
        return None if sizes is None else float(self.counts @ sizes / self.counts.sum())

    @property
    def learned_loss(self) -> float:
        """A loss below this is clearly better than guessing the mean, or the classes' shares."""
        shares = self.counts[self.counts > 0] / self.counts.sum()
        return 0.9 * (float(-shares @ np.log(shares)) if self.spec.classes else 1.0)


@dataclass(frozen=True)
class Readers:
    """The workers that load a data set together: this one's place, and a sum over all of them."""

    index: int = 0
    count: int = 1
    total: Callable[[np.ndarray], np.ndarray] = np.asarray

    def should_stream(self, choice: bool | None, size: int) -> bool:
        """Unless the user chose: whether `size` bytes pass a quarter of any worker's memory."""
        if choice is not None:
            return choice
        return bool(self.total(np.array([size > psutil.virtual_memory().total / 4], np.int64))[0])
