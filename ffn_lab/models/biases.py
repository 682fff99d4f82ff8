"""`model.bias=false` for a plug-in, so that it has no biases where its rivals have none."""

import contextlib

import keras
import numpy as np

from ffn_lab.backend import keras_private
from ffn_lab.config import ModelConfig
from ffn_lab.layers import FeedForward, parts

_LINEAR = (
    *(keras.layers.Dense, keras.layers.Conv1D, keras.layers.Conv2D),
    *(keras.layers.DepthwiseConv1D, keras.layers.DepthwiseConv2D),
    *(keras.layers.SeparableConv1D, keras.layers.SeparableConv2D),
)


def noting_defaults(model: ModelConfig) -> contextlib.AbstractContextManager[None]:
    """Goes around the making of the layers that `drop_defaults` is for."""
    if model.bias or "keep_plugin_biases" in model.earlier_rules or not model.plugin_parts:
        return contextlib.nullcontext()
    return keras_private.noting_default_biases((*_LINEAR, FeedForward))


def drop_defaults(outer: keras.Layer) -> None:
    """A bias stays if the plug-in has asked for it, or has given it a first value."""
    for layer in parts.descendants(outer):
        if keras_private.has_default_bias(layer) and not np.any(layer.bias.value):
            parts.drop_bias(layer)
