"""Tries whether a model of text lets a token see a later one."""

import keras
import numpy as np

from ffn_lab.config import ModelConfig
from ffn_lab.models import builder
from ffn_lab.records.spec import DataSpec


def sees_the_future(model: ModelConfig, spec: DataSpec) -> bool:
    """Whether one block, at random weights and in training mode, reacts to a later token."""
    core = builder.build_core(model.model_copy(update={"depth": 1}), spec, seed=0)
    random = np.random.default_rng(0)
    # Weights that start at zero would hide a leak until training had moved them.
    weights = [v.numpy() + random.normal(0, 0.1, v.shape) for v in core.trainable_variables]
    state = [keras.ops.convert_to_tensor(v) for v in core.non_trainable_variables]
    (context,), vocabulary = spec.input_shape, len(spec.classes)
    ids = random.integers(vocabulary, size=(2, context), dtype=np.int32)

    def logits(ids: np.ndarray) -> np.ndarray:
        return np.asarray(core.stateless_call(weights, state, ids, training=True)[0])

    expected = logits(ids)
    for cut in {1, context // 2, context - 1} - {0}:
        changed = np.concatenate([ids[:, :cut], (ids[:, cut:] + 1) % vocabulary], 1)
        if not np.allclose(logits(changed)[:, :cut], expected[:, :cut], atol=1e-5, equal_nan=True):
            return True
    return False
