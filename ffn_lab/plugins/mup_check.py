"""The coordinate check on a part alone: under µP, its output and updates keep their size."""

import math

import numpy as np
import tensorflow as tf

from ffn_lab.models import builder, params
from ffn_lab.plugins import specimen
from ffn_lab.plugins.specimen import Specimen
from ffn_lab.training import optimizers

# A missing or a needless √width gives a power of 0.5.
LARGEST_POWER = 0.35
_FACTORS, _MOST_PARAMS = (8, 4, 2), 2**25
_STEPS, _RATE, _ROWS = 3, 1e-3, 16


def fault(narrow: Specimen) -> str | None:
    """What changes from its base width to a greater one, in words, if anything does."""
    model, size = narrow.config.model, narrow.layer.count_params()
    factor = next((n for n in _FACTORS if size * n**2 <= _MOST_PARAMS), _FACTORS[-1])
    core, _ = builder.build(model.at_width(factor * model.width), narrow.spec, 0, narrow.core)
    wide = specimen.of(core, narrow.config, narrow.spec)[narrow.number]
    (first, moved, _), (wide_first, wide_moved, may_shrink) = (
        _sizes(each, narrow) for each in (narrow, wide)
    )
    ratios = {"the change that training makes in its output": wide_moved / moved if moved else 1}
    if first and not (may_shrink and wide_first < first):
        ratios = {"its output": wide_first / first} | ratios
    for what, ratio in ratios.items():
        if not factor**-LARGEST_POWER <= ratio <= factor**LARGEST_POWER:
            change = f"grows {ratio:.1f}" if ratio > 1 else f"shrinks {1 / max(ratio, 1e-9):.1f}"
            return f"{what} {change} times from width {model.width} to {factor * model.width}"
    return None


def _sizes(block: Specimen, narrow: Specimen) -> tuple[float, float, bool]:
    """The RMS of the block's first output, and of what a few steps change in it.

    Last comes whether it has a matrix of a fixed fan-out, whose first output µP itself shrinks.
    """
    infos = params.of(block.core, narrow.core, by_shape=block.config.model.guess_roles)
    by_id = dict(zip(map(id, block.core.trainable_variables), infos, strict=True))
    own = [by_id[id(variable)] for variable in block.layer.trainable_variables]
    batch = block.batch(max(1, _ROWS // math.prod(block.shape[:-1])))
    if block.layer.name == "mixing":  # Tokens with nothing in common would average out to zero.
        batch = batch._replace(x=(batch.x + block.batch(len(batch.x), seed=2).x[:, :1]) / 2**0.5)
    direction, weights = block.batch(len(batch.x), seed=1).x, block.weights()
    slots = [[tf.zeros_like(weight)] * 2 for weight in weights]
    train = block.config.train.model_copy(update={"precision": "float32"})
    first = block.run(weights, batch, training=True)[0]
    if block.layer.name != "feedforward":  # Noise alone would move its few scalars at random.
        direction = direction + first / (_rms(first) or 1)
    for count in range(1, _STEPS + 1) if weights else ():
        with tf.GradientTape() as tape:
            tape.watch(weights)
            loss = tf.reduce_sum(block.run(weights, batch, training=True)[0] * direction)
        gradients = tape.gradient(loss, weights, unconnected_gradients="zero")
        step = {"count": float(count), "rate": _RATE, "decay": 0.0}
        for at, gradient in enumerate(map(tf.convert_to_tensor, gradients)):
            weights[at], slots[at] = optimizers.update(
                train, own[at], weights[at], gradient, slots[at], **step
            )
    may_shrink = any(1 < info.growth[0] > 1.5 * info.growth[1] for info in own)
    return _rms(first), _rms(block.run(weights, batch, training=True)[0] - first), may_shrink


def _rms(values: tf.Tensor) -> float:
    """That of the median row, since a row jumps if it comes to choose another key or expert."""
    return float(np.sqrt(np.median(np.mean(np.square(values), -1))))
