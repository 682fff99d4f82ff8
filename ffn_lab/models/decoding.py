"""A language model's next-token logits, with a cache of the earlier tokens' keys and values."""

import keras
import numpy as np
import tensorflow as tf

from ffn_lab.backend import sharing
from ffn_lab.config import ModelConfig
from ffn_lab.layers import MixerBlock, Residual
from ffn_lab.layers.attention import Cache
from ffn_lab.models import builder


class Decoder:
    """Its answer is always that of a plain pass over the last `model.context` tokens.

    So the cache serves only until the context is full: when the window slides, every key above
    the first block changes. A plug-in may read earlier tokens in its own way, and gets no cache.
    Its window is filled up, since it may have a graph for each length.
    """

    def __init__(self, core: keras.Model, model: ModelConfig) -> None:
        self._core, self._context = core, model.context
        self._is_cached = model.token_mixing == "attention" and not model.plugin_parts
        mixers = [
            builder.pieces(layer)[0].branch for layer in core.layers[1:] if self._has_cache(layer)
        ]
        self._empty = [(tf.zeros((1, mixer.kv_heads, 0, mixer.head_size)),) * 2 for mixer in mixers]
        self._seen: list[int] = []
        self._caches = self._empty
        caches = tf.nest.map_structure(
            lambda x: tf.TensorSpec((1, x.shape[1], None, x.shape[3])), self._empty
        )
        signature = [tf.TensorSpec((1, None), tf.int32), tf.TensorSpec((), tf.int32), caches]
        self._step = tf.function(self._extend, input_signature=signature, autograph=False)
        self._whole = tf.function(lambda ids, at: core(ids)[0, at], autograph=False)

    def logits(self, ids: list[int]) -> np.ndarray:
        """For the token after these."""
        window, known = ids[-self._context :], len(self._seen)
        if not self._is_cached:
            filled = np.pad(np.array(window, np.int32), (0, self._context - len(window)))[None]
            return self._whole(filled, tf.constant(len(window) - 1)).numpy()
        if not (known < len(window) and window[:known] == self._seen):
            known, self._caches = 0, self._empty
        logits, self._caches = self._step(np.array([window[known:]], np.int32), known, self._caches)
        self._seen = window
        return logits.numpy()

    def _has_cache(self, layer: keras.Layer) -> bool:
        return self._is_cached and isinstance(layer, MixerBlock | Residual)

    def _extend(
        self, ids: tf.Tensor, start: tf.Tensor, caches: list[Cache]
    ) -> tuple[tf.Tensor, list[Cache]]:
        _, stem, *layers = self._core.layers
        x = stem.embed(ids, start)
        extended: list[Cache] = []
        with sharing.among(sharing.Passed()):
            for layer in layers:
                if not self._has_cache(layer):
                    x = x[:, -1:] if layer.name == "head" else x
                    x = layer(x)
                    continue
                tokens = builder.pieces(layer)[0]
                y, cache = tokens.branch.extend(tokens.branch_input(x), caches[len(extended)])
                extended.append(cache)
                mixed = tokens.join(x, tokens.finish(y))
                x = layer.after_mixing(x, mixed) if isinstance(layer, MixerBlock) else mixed
        return x[0, 0], extended
