"""What a trained model's blocks do: the measurements behind `inspect`."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from ffn_lab.probes.taps import Anatomy


@dataclass(frozen=True)
class Sample:
    """Standardised examples, to be run `batch_size` at a time."""

    x: np.ndarray
    labels: np.ndarray
    batch_size: int

    def batches(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Inputs, and their labels in a row."""
        for at in range(0, len(self.x), self.batch_size):
            yield self.x[at : at + self.batch_size], self.labels[at : at + self.batch_size].ravel()


@dataclass(frozen=True)
class Outcomes:
    """One value a label: an image, or a token of a text."""

    losses: np.ndarray
    predicted: np.ndarray
    confidence: np.ndarray

    @classmethod
    def of(cls, logits: tf.Tensor, labels: np.ndarray) -> "Outcomes":
        if labels.dtype.kind == "f":  # A regression.
            values = logits.numpy()[:, 0]
            return cls(np.square(values - labels), values, np.ones_like(values))
        scores = tf.nn.log_softmax(tf.reshape(logits, (len(labels), -1))).numpy()
        return cls(-scores[np.arange(len(labels)), labels], scores.argmax(1), np.exp(scores.max(1)))

    @classmethod
    def joined(cls, parts: list["Outcomes"]) -> "Outcomes":
        return cls(*map(np.concatenate, zip(*(vars(part).values() for part in parts), strict=True)))


@dataclass(frozen=True)
class Trace:
    """One row a label. An image's stream is the mean over its tokens, as the head reads it."""

    streams: list[np.ndarray]  # After the stem, and after each block.
    peaks: list[np.ndarray | None]  # Each block's hidden units, at their highest in the row.
    sparsity: list[float | None]  # The share of hidden values whose pre-activation is not positive.
    outcomes: Outcomes


def outcomes(anatomy: Anatomy, sample: Sample) -> Outcomes:
    return Outcomes.joined(
        [Outcomes.of(anatomy.rest(anatomy.stem(x), 0), y) for x, y in sample.batches()]
    )


def trace(anatomy: Anatomy, sample: Sample) -> Trace:
    streams: list[list[np.ndarray]] = [[] for _ in range(len(anatomy.blocks) + 1)]
    peaks: list[list[np.ndarray]] = [[] for _ in anatomy.blocks]
    off, parts = np.zeros(len(anatomy.blocks)), []
    for x, labels in sample.batches():
        stream = anatomy.stem(x)
        streams[0].append(_by_label(stream, labels).mean(1))
        for index, tap in enumerate(anatomy.taps(stream)):
            stream = tap.output
            streams[index + 1].append(_by_label(stream, labels).mean(1))
            if tap.hidden:
                peaks[index].append(_by_label(tap.hidden.post, labels).max(1))
                off[index] += (tap.hidden.pre.numpy() <= 0).mean() * len(x) / len(sample.x)
        parts.append(Outcomes.of(anatomy.head(stream), labels))
    return Trace(
        [np.concatenate(own) for own in streams],
        [np.concatenate(own) if own else None for own in peaks],
        [float(share) if own else None for share, own in zip(off, peaks, strict=True)],
        Outcomes.joined(parts),
    )


def _by_label(values: tf.Tensor, labels: np.ndarray) -> np.ndarray:
    return values.numpy().reshape(len(labels), -1, values.shape[-1])


def linear_probe(
    fit_x: np.ndarray, fit_labels: np.ndarray, x: np.ndarray, labels: np.ndarray
) -> float | None:
    """A ridge model's accuracy, or its R², on a frozen stream (Alain and Bengio 2016)."""
    # Imported here, since training uses this module and would start a second later.
    from sklearn.linear_model import Ridge, RidgeClassifier
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    if not (np.isfinite(fit_x).all() and np.isfinite(x).all()):
        return None
    if len(np.unique(fit_labels)) < 2:
        return None
    ridge = Ridge if labels.dtype.kind == "f" else RidgeClassifier
    probe = make_pipeline(StandardScaler(), ridge(alpha=0.01 * len(fit_x)))
    with warnings.catch_warnings(action="ignore"):  # A vocabulary has many rare classes.
        return float(
            probe.fit(fit_x.astype(np.float64), fit_labels).score(x.astype(np.float64), labels)
        )


def loss_without_each(anatomy: Anatomy, sample: Sample) -> list[float | None]:
    """The loss when the stream goes past one block. None for a block that changes the width."""
    losses: list[list[np.ndarray]] = [[] for _ in anatomy.blocks]
    for x, labels in sample.batches():
        before = stream = anatomy.stem(x)
        for index, after in enumerate(anatomy.streams(stream)):
            if after.shape == stream.shape:
                is_parallel = anatomy.blocks[index].is_parallel
                logits = anatomy.rest(before if is_parallel else stream, index - is_parallel, index)
                losses[index].append(Outcomes.of(logits, labels).losses)
            before, stream = stream, after
    return [float(np.concatenate(own).mean()) if own else None for own in losses]


def top_examples(peaks: np.ndarray, units: int, examples: int) -> dict[int, list[int]]:
    """For the units that vary most between examples, the examples that excite them most."""
    chosen = np.argsort(-peaks.std(0), kind="stable")[:units]
    return {int(u): np.argsort(-peaks[:, u], kind="stable")[:examples].tolist() for u in chosen}


def confusion(predicted: np.ndarray, labels: np.ndarray, classes: int) -> np.ndarray:
    """Counts, as true class × predicted class."""
    counts = np.zeros((classes, classes), np.int32)
    np.add.at(counts, (labels, predicted), 1)
    return counts
