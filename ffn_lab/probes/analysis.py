"""What a trained model's blocks do: the measurements behind `inspect`."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import tensorflow as tf
from scipy.special import log_softmax
from sklearn.linear_model import RidgeClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from ffn_lab.probes.taps import Anatomy


@dataclass(frozen=True)
class Sample:
    """Standardised examples, to be run `batch_size` at a time."""

    x: np.ndarray
    labels: np.ndarray
    batch_size: int

    def batches(self) -> Iterator[np.ndarray]:
        return (self.x[at : at + self.batch_size] for at in range(0, len(self.x), self.batch_size))


@dataclass(frozen=True)
class Trace:
    """One row an example. Streams are means over tokens, which is what the head reads."""

    streams: list[np.ndarray]  # After the stem, and after each block.
    peaks: list[np.ndarray | None]  # Each block's hidden units, at their highest in the example.
    logits: np.ndarray


def logits(anatomy: Anatomy, sample: Sample) -> np.ndarray:
    return np.concatenate([anatomy.rest(anatomy.stem(x), 0) for x in sample.batches()])


def trace(anatomy: Anatomy, sample: Sample) -> Trace:
    def pooled(stream: tf.Tensor) -> np.ndarray:
        return stream.numpy().reshape(len(stream), -1, stream.shape[-1]).mean(1)

    streams, peaks, outputs = [], [], []
    for x in sample.batches():
        stream = anatomy.stem(x)
        own_streams, own_peaks = [pooled(stream)], []
        for tap in anatomy.taps(stream):
            stream, post = tap.output, tap.post
            own_streams.append(pooled(stream))
            own_peaks.append(
                None if post is None else post.numpy().reshape(len(x), -1, post.shape[-1]).max(1)
            )
        streams.append(own_streams)
        peaks.append(own_peaks)
        outputs.append(anatomy.head(stream))
    return Trace(
        [np.concatenate(parts) for parts in zip(*streams, strict=True)],
        [None if parts[0] is None else np.concatenate(parts) for parts in zip(*peaks, strict=True)],
        np.concatenate(outputs),
    )


def losses(outputs: np.ndarray, labels: np.ndarray) -> np.ndarray:
    return -log_softmax(outputs, -1)[np.arange(len(labels)), labels]


def linear_probe(
    fit_x: np.ndarray, fit_labels: np.ndarray, x: np.ndarray, labels: np.ndarray
) -> float | None:
    """The accuracy of a ridge classifier on a frozen stream (Alain and Bengio 2016)."""
    if not (np.isfinite(fit_x).all() and np.isfinite(x).all()):
        return None
    probe = make_pipeline(StandardScaler(), RidgeClassifier(alpha=0.01 * len(fit_x)))
    return float(
        probe.fit(fit_x.astype(np.float64), fit_labels).score(x.astype(np.float64), labels)
    )


def loss_without_each(anatomy: Anatomy, sample: Sample) -> list[float | None]:
    """The loss when the stream goes past one block. None for a block that changes the width."""
    outputs: list[list[np.ndarray]] = [[] for _ in anatomy.blocks]
    for x in sample.batches():
        stream = anatomy.stem(x)
        for index, block in enumerate(anatomy.blocks):
            after = block.layer(stream)
            if after.shape == stream.shape:
                outputs[index].append(anatomy.rest(stream, index + 1).numpy())
            stream = after
    return [float(losses(np.concatenate(o), sample.labels).mean()) if o else None for o in outputs]


def top_examples(peaks: np.ndarray, units: int, examples: int) -> dict[int, list[int]]:
    """For the units that vary most between examples, the examples that excite them most."""
    chosen = np.argsort(-peaks.std(0), kind="stable")[:units]
    return {int(u): np.argsort(-peaks[:, u], kind="stable")[:examples].tolist() for u in chosen}


def confusion(outputs: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Counts, as true class × predicted class."""
    counts = np.zeros((outputs.shape[-1],) * 2, np.int32)
    np.add.at(counts, (labels, outputs.argmax(-1)), 1)
    return counts
