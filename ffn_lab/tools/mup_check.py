"""The coordinate check on a block alone: under µP, its output and updates keep their size."""

import math

import numpy as np
import tensorflow as tf

from ffn_lab.config import ModelConfig, TrainConfig
from ffn_lab.layers import registry
from ffn_lab.models import builder, cost, params
from ffn_lab.store.spec import DataSpec
from ffn_lab.training import optimizers

# A missing or a needless √width gives a power of 0.5.
LARGEST_POWER = 0.35
_FACTORS, _MOST_PARAMS = (8, 4, 2), 2**25
_STEPS, _RATE, _ROWS = 3, 1e-3, 16


def fault(model: ModelConfig, spec: DataSpec, train: TrainConfig) -> str | None:
    """What changes with the width, in words, if anything does."""
    alone = {"depth": 1, "token_mixing": "none", "edits": (), "zero_branch": False}
    model = model.model_copy(update=alone)
    narrow = model.at_width(model.base_width)
    for factor in _FACTORS:
        wide = model.at_width(factor * model.base_width)
        layers = cost.measure(wide, spec).layers
        if sum(layer.feedforward_params for layer in layers) <= _MOST_PARAMS:
            break
    (first, moved, _), (wide_first, wide_moved, may_shrink) = (
        _sizes(each, train, spec) for each in (narrow, wide)
    )
    ratios = {"the change that training makes in its output": wide_moved / moved if moved else 1}
    if first and not (may_shrink and wide_first < first):
        ratios = {"its output": wide_first / first} | ratios
    for what, ratio in ratios.items():
        if not factor**-LARGEST_POWER <= ratio <= factor**LARGEST_POWER:
            change = f"grows {ratio:.1f}" if ratio > 1 else f"shrinks {1 / max(ratio, 1e-9):.1f}"
            return f"{what} {change} times from width {narrow.width} to {wide.width}"
    return None


def _sizes(model: ModelConfig, train: TrainConfig, spec: DataSpec) -> tuple[float, float, bool]:
    """The RMS of the block's first output, and of what a few steps change in it.

    Last comes whether it has a matrix of a fixed fan-out, whose first output µP itself shrinks.
    """
    core, base = builder.build(model, spec, seed=0)
    by_id = params.of(core, base, by_shape=model.guess_roles)
    infos = dict(zip(map(id, core.trainable_variables), by_id, strict=True))
    block = builder.feedforwards(core)[0].branch
    _, *tokens, width = params.input_shape(core, core.get_layer("block_1"))
    shape = (max(1, _ROWS // math.prod(tokens)), *tokens, width)
    random = np.random.default_rng(0)
    ids = random.integers(len(spec.classes) or 1, size=shape[:-1], dtype=np.int32)
    x, direction = (tf.constant(a, tf.float32) for a in random.normal(size=(2, *shape)))
    state = [variable.value for variable in block.non_trainable_variables]

    def output(weights: list[tf.Tensor]) -> tf.Tensor:
        given = registry.tokens_for(block, tf.constant(ids))
        return block.stateless_call(weights, state, x, training=True, **given)[0]

    own = [infos[id(variable)] for variable in block.trainable_variables]
    weights = [tf.convert_to_tensor(variable.value) for variable in block.trainable_variables]
    slots = [[tf.zeros_like(weight)] * 2 for weight in weights]
    first, train = output(weights), train.model_copy(update={"precision": "float32"})
    for count in range(1, _STEPS + 1):
        with tf.GradientTape() as tape:
            tape.watch(weights)
            loss = tf.reduce_sum(output(weights) * direction)
        gradients = tape.gradient(loss, weights, unconnected_gradients="zero")
        for at, gradient in enumerate(map(tf.convert_to_tensor, gradients)):
            weights[at], slots[at] = optimizers.update(
                train,
                own[at],
                weights[at],
                gradient,
                slots[at],
                count=float(count),
                rate=_RATE,
                decay=0.0,
            )
    may_shrink = any(1 < info.growth[0] > 1.5 * info.growth[1] for info in own)
    return _rms(first), _rms(output(weights) - first), may_shrink


def _rms(values: tf.Tensor) -> float:
    """That of the median row, since a row jumps if it comes to choose another key or expert."""
    return float(np.sqrt(np.median(np.mean(np.square(values), -1))))
