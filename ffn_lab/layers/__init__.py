"""The lab's Keras layers. They use `keras.ops` alone, so they run on any Keras backend."""

from ffn_lab.layers import attention, columns, inputs  # noqa: F401  (saved models need them)
from ffn_lab.layers.feedforward import FeedForward, GatedFeedForward
from ffn_lab.layers.mixer import MixerBlock
from ffn_lab.layers.patches import PatchEmbedding
from ffn_lab.layers.registry import register_block
from ffn_lab.layers.residual import Residual
from ffn_lab.layers.token_mixing import TokenMixing

__all__ = [
    "FeedForward",
    "GatedFeedForward",
    "MixerBlock",
    "PatchEmbedding",
    "Residual",
    "TokenMixing",
    "register_block",
]
