"""Every hidden unit: how often it fires, how large it is, and what the loss would be without it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from ffn_lab.probes import analysis, hidden, measures
from ffn_lab.probes.taps import Anatomy, Block, Tap

EXAMPLES = 8192  # As `Sampler.take` counts them: so many examples, or twice as many tokens.


@dataclass(frozen=True)
class Units:
    """Those of one block, with one value each."""

    block: Block
    firing_share: np.ndarray
    mean_size: np.ndarray
    loss_change: np.ndarray


@dataclass(frozen=True)
class Ranking:
    loss: float  # Of the whole model, on the same sample.
    labels: int
    blocks: list[Units]

    def importance(self) -> dict[int, np.ndarray]:
        """For each feedforward layer, by its place.

        A unit whose removal would lower the loss counts as important too. The estimate holds for
        one unit at a time, and removing thousands that each seem to help overshoots by far.
        """
        return {
            own.block.number - 1: np.abs(own.loss_change)
            for own in self.blocks
            if own.block.kind == "feedforward"
        }


def measure(
    anatomy: Anatomy, sample: analysis.Sample, progress: Callable[[int], None] = lambda _: None
) -> Ranking:
    """One forward and backward pass gives every unit's change in loss, to second order.

    Let s be the derivative of an example's summed loss with respect to a scale on the unit. Setting
    that scale to 0 changes the loss by about −s + s²/2, where s² stands in for the second
    derivative as in Fisher pruning (Theis et al. 2018).
    """
    sums: dict[int, np.ndarray] = {}
    total, done = 0.0, 0
    for x, labels in sample.batches():
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(stream := anatomy.stem(x))
            taps = list(anatomy.taps(stream))
            logits = anatomy.head(taps[-1].output if taps else stream)
            loss = tf.reduce_sum(analysis.losses(logits, labels))
        written = {index: tap.written for index, tap in enumerate(taps) if tap.hidden}
        for index, gradient in tape.gradient(loss, written, unconnected_gradients="zero").items():
            sums[index] = sums.get(index, 0) + _sums(anatomy, taps[index], gradient, len(x))
        total += float(loss)
        progress(done := done + len(x))
    count = sample.labels.size
    # The square stands for the curvature of a negative log-likelihood, which a squared error is
    # only once it is divided by twice its mean.
    curvature = count / (2 * total or 1) if sample.labels.dtype.kind == "f" else 1.0
    return Ranking(
        total / count,
        count,
        [
            Units(
                anatomy.blocks[index],
                fired / done,
                size / done,
                (curvature * square / 2 - slope) / count,
            )
            for index, (fired, size, slope, square) in sums.items()
        ],
    )


def kept(importance: Mapping[int, np.ndarray], share: float) -> dict[int, np.ndarray]:
    """Each layer's units, once the least important `share` of all has gone. One always stays."""
    scores = [
        np.where(np.arange(len(own)) == own.argmax(), np.inf, own) for own in importance.values()
    ]
    joined = np.concatenate(scores)
    stays = np.ones(len(joined), bool)
    removed = min(round(share * len(joined)), len(joined) - len(scores))
    stays[np.argsort(joined, kind="stable")[:removed]] = False
    parts = np.split(stays, np.cumsum([len(own) for own in scores])[:-1])
    return {layer: np.flatnonzero(own) for layer, own in zip(importance, parts, strict=True)}


def _sums(anatomy: Anatomy, tap: Tap, gradient: tf.Tensor, examples: int) -> np.ndarray:
    assert tap.hidden
    pre, post = (anatomy.typical(values, examples) for values in tap.hidden[:2])
    fires = pre > 0 if pre.shape == post.shape else np.abs(post) > measures.SILENT
    # Every token counts here, the first too: removing a unit removes it there as well.
    products = tap.hidden.post * hidden.gradient(tap.block.branch, tap.read, gradient)
    slopes = products.numpy().reshape(examples, -1, post.shape[-1]).sum(1, dtype=np.float64)
    return np.stack([fires.mean(1), np.abs(post).mean(1), slopes, np.square(slopes)]).sum(1)
