"""Tries whether a model of text lets a token see a later one."""

import keras
import numpy as np

from ffn_lab.config import ModelConfig
from ffn_lab.layers import parts, registry
from ffn_lab.models import builder
from ffn_lab.records.spec import DataSpec


def sees_the_future(model: ModelConfig, spec: DataSpec) -> bool:
    """Whether any block, at random weights and in training mode, reacts to a later token."""
    core = builder.build_core(model, spec.model_copy(update={"classes": ("a", "b")}), seed=0)
    has_function = any(key == "activation" for key, _ in model.plugin_parts)
    return any(
        leaks(piece, (2, model.context, model.width))
        for layer in core.layers[2:-1]
        for piece in builder.pieces(layer)
        if has_function or any(map(registry.is_plugin, [piece, *parts.descendants(piece)]))
    )


def leaks(layer: keras.Layer, shape: tuple[int, int, int]) -> bool:
    random, context = np.random.default_rng(0), shape[1]
    # Weights that start at zero would hide a leak until training had moved them.
    weights = [v.numpy() + random.normal(0, 0.1, v.shape) for v in layer.trainable_variables]
    state = [keras.ops.convert_to_tensor(v) for v in layer.non_trainable_variables]
    x, other = random.normal(size=(2, *shape)).astype(np.float32)

    def output(x: np.ndarray) -> np.ndarray:
        with keras.StatelessScope(
            [
                *zip(
                    layer.trainable_variables + layer.non_trainable_variables,
                    weights + state,
                    strict=True,
                )
            ]
        ):
            return np.asarray(layer(x, training=True))

    expected = output(x)
    for cut in {1, context // 2, context - 1} - {0}:
        changed = output(np.concatenate([x[:, :cut], other[:, cut:]], 1))
        if not np.allclose(changed[:, :cut], expected[:, :cut], 1e-5, 1e-5, equal_nan=True):
            return True
    return False
