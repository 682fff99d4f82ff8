"""Whether a block's active size is right, by the weights that one token's output depends on."""

import numpy as np
import tensorflow as tf

from ffn_lab.layers import parts
from ffn_lab.models import builder, cost, declared, params, uses
from ffn_lab.plugins.specimen import Batch, Specimen, Weights

_TOLERANCE = 0.02  # As near as sizes are matched.
_LEAST_SIDE = 4  # All units of a smaller matrix may be off by chance.
_DECLARE = (
    "so it would be matched as if a token used them all. Add a method active_parameters(self) that "
    "returns how many of its parameters one token uses, as examples/torch_mixture.py does"
)


def fault(block: Specimen, weights: Weights) -> str | None:
    layer, shape, batch = block.layer, (1, *block.shape), block.batch(2)
    if (active := declared.active_parameters(layer)) is not None:
        # With all tokens alike, a block that mixes them still chooses one set of experts.
        x, ids = (values.reshape(-1, *values.shape[batch.ids.ndim :])[0] for values in batch)
        alike = Batch(np.zeros_like(batch.x) + x, np.zeros_like(batch.ids) + ids)
        count = sum(int(each.sum()) for each in _used(block, weights, alike, training=False))
        if count > (1 + _TOLERANCE) * active:
            return (
                f"its active_parameters() returns {active:,}, but one token's output depends on "
                f"{count:,} parameters. Count its router and its shared experts too"
            )
        return None
    if cost.hides_experts(layer, shape):
        return f"it has experts and does not say how many are active, {_DECLARE}"
    if parts.shares(layer) or builder.mixtures(layer):
        return None
    infos, reading = params.of_layer(layer, shape), uses.of(layer, shape)
    idle: list[np.ndarray] = []
    for weight, used in zip(
        layer.trainable_variables, _used(block, weights, batch, training=True), strict=True
    ):
        if infos[id(weight)].is_matrix and id(weight) not in reading.looked_up:
            is_a_stack = reading.chooses and used.ndim == 3 and min(used.shape[1:]) >= _LEAST_SIDE
            idle += [matrix for matrix in (used if is_a_stack else [used]) if not matrix.any()]
    if sum(matrix.size for matrix in idle) > _TOLERANCE * layer.count_params():
        return f"a token does without {len(idle)} of its matrices, as in a mixture, {_DECLARE}"
    return None


def _used(block: Specimen, weights: Weights, batch: Batch, *, training: bool) -> list[np.ndarray]:
    """For each value of each weight, whether the last token's output depends on it."""
    with tf.GradientTape() as tape:
        tape.watch(weights)
        y, losses = block.run(weights, batch, training)
        total = tf.reduce_sum(tf.sin(tf.reshape(y, (-1, y.shape[-1]))[-1]))
        total += sum(losses) if training else 0
    gradients = tape.gradient(total, weights, unconnected_gradients="zero")
    return [np.asarray(tf.convert_to_tensor(each) != 0) for each in gradients]
