"""The lab's Keras layers. They use `keras.ops` alone, so they run on any Keras backend.

    import keras
    from ffn_lab.layers import FeedForward, Residual

    model = keras.Sequential([keras.Input((None, 64)), Residual(FeedForward())])

They behave as Keras's own layers do. You can freeze them whole or in part, share them, quantize
them to int8 or int4, and save and load the result. Import `ffn_lab.layers` before you load it.

`FeedForward`, `GatedFeedForward`, `MixtureOfExperts` and `Residual` pass a padding mask on.
`TokenMixing`, and so the default `MixerBlock`, mixes padded positions into the others, and Keras
warns if it gets a mask. Quantizing leaves routed experts as they are.
"""

# Saved models need the first five.
from ffn_lab.backend.notes import log_value
from ffn_lab.layers import attention, backbone, columns, inputs, tokens  # noqa: F401
from ffn_lab.layers.calls import add_loss, rotate
from ffn_lab.layers.experts import MixtureOfExperts
from ffn_lab.layers.feedforward import FeedForward, GatedFeedForward
from ffn_lab.layers.mixer import MixerBlock
from ffn_lab.layers.patches import PatchEmbedding
from ffn_lab.layers.registry import (
    register_activation,
    register_block,
    register_norm,
    register_residual,
    register_token_mixer,
)
from ffn_lab.layers.residual import Residual
from ffn_lab.layers.retrieval import top_pairs
from ffn_lab.layers.token_mixing import TokenMixing

__all__ = [
    "FeedForward",
    "GatedFeedForward",
    "MixerBlock",
    "MixtureOfExperts",
    "PatchEmbedding",
    "Residual",
    "TokenMixing",
    "add_loss",
    "log_value",
    "register_activation",
    "register_block",
    "register_norm",
    "register_residual",
    "register_token_mixer",
    "rotate",
    "top_pairs",
]
