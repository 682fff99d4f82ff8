"""Every hidden unit: how often it fires, how large it is, and what the loss would be without it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import tensorflow as tf
from scipy.special import softmax

from ffn_lab.probes import analysis, measures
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
            layer.block.number - 1: np.abs(layer.loss_change)
            for layer in self.blocks
            if layer.block.kind == "feedforward"
        }


def measure(
    anatomy: Anatomy, sample: analysis.Sample, progress: Callable[[int], None] = lambda _: None
) -> Ranking:
    """One forward and two backward passes give every unit's change in loss, to second order.

    Let s be the derivative of an example's summed loss with respect to a scale on the unit, and r
    the same for labels that are drawn from the model's own predictions. Setting the scale to 0
    changes the loss by about −s + r²/2, since the mean of r² is the Gauss-Newton curvature (Martens
    2020). s² in its place, as in Fisher pruning, is many times too large for the units that matter.
    """
    sums: dict[int, np.ndarray] = {}
    random, total, done = np.random.default_rng(0), 0.0, 0
    for x, labels in sample.batches():
        with tf.GradientTape(persistent=True, watch_accessed_variables=False) as tape:
            tape.watch(stream := anatomy.stem(x))
            taps = list(anatomy.taps(stream))
            logits = anatomy.head(taps[-1].output if taps else stream)
            drawn = _drawn(logits.numpy(), labels, random)
            losses = [
                tf.reduce_sum(analysis.losses(logits, targets)) for targets in (labels, drawn)
            ]
        written = {index: tap.written for index, tap in enumerate(taps) if tap.hidden}
        gradients = [tape.gradient(loss, written, unconnected_gradients="zero") for loss in losses]
        for index in written:
            of_block = _sums(anatomy, taps[index], [each[index] for each in gradients], len(x))
            sums[index] = sums.get(index, 0) + of_block
        total += float(losses[0])
        progress(done := done + len(x))
    count = sample.labels.size
    blocks = [
        Units(anatomy.blocks[index], fired / done, size / done, change / count)
        for index, (fired, size, change) in sums.items()
    ]
    return Ranking(total / count, count, blocks)


def kept(importance: Mapping[int, np.ndarray], share: float) -> dict[int, np.ndarray]:
    """Each layer's units, once the least important `share` of all has gone. One always stays."""
    scores = [
        np.where(np.arange(len(values)) == values.argmax(), np.inf, values)
        for values in importance.values()
    ]
    joined = np.concatenate(scores)
    stays = np.ones(len(joined), bool)
    removed = min(round(share * len(joined)), len(joined) - len(scores))
    stays[np.argsort(joined, kind="stable")[:removed]] = False
    parts = np.split(stays, np.cumsum([len(values) for values in scores])[:-1])
    return {
        layer: np.flatnonzero(is_kept) for layer, is_kept in zip(importance, parts, strict=True)
    }


def _drawn(logits: np.ndarray, labels: np.ndarray, random: np.random.Generator) -> np.ndarray:
    if labels.dtype.kind == "f":  # The square of this error's slope is its second derivative, 2.
        return logits[:, 0] + np.float32(0.5**0.5)
    chances = softmax(logits.reshape(len(labels), -1), 1).cumsum(1)
    return (chances[:, :-1] < random.random((len(labels), 1)) * chances[:, -1:]).sum(1)


def _sums(anatomy: Anatomy, tap: Tap, gradients: list[tf.Tensor], examples: int) -> np.ndarray:
    assert tap.hidden
    pre, post = (anatomy.typical(values, examples).numpy() for values in tap.hidden[:2])
    fires = pre > 0 if pre.shape == post.shape else np.abs(post) > measures.SILENT
    # Every token counts here, the first too: removing a unit removes it there as well.
    products = (tap.hidden.post * tap.hidden_gradient(gradient) for gradient in gradients)
    slopes, drawn = (
        product.numpy().reshape(examples, -1, post.shape[-1]).sum(1, dtype=np.float64)
        for product in products
    )
    return np.stack([fires.mean(1), np.abs(post).mean(1), np.square(drawn) / 2 - slopes]).sum(1)
