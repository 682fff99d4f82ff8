"""Attention's arithmetic, for the lab's layers and for token mixers from either library."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from keras import ops

from ffn_lab.backend import notes
from ffn_lab.backend.tensors import Tensor

_MASKED = -1e30


@dataclass
class Rotary:
    """A model's rotary positions (Su et al. 2021)."""

    base: float
    stretch: Sequence[float] = ()
    is_used: bool = False  # Whether a plug-in has asked for them.

    def speeds(self, head_size: int) -> np.ndarray:
        """In radians a token, for each pair of a head's values."""
        plain = self.base ** -(np.arange(head_size // 2) / max(head_size // 2, 1))
        return np.asarray(plain / (tuple(self.stretch) or 1))


def rotated(x: Tensor, start: Any, speeds: np.ndarray) -> Tensor:
    """Value i turns with value i + half, as in transformers' Llama. An odd one out stays as it is.

    The angles are float32 in any precision: bfloat16 cannot tell positions past 256 apart.
    """
    half = x.shape[-1] // 2
    positions = ops.cast(start + ops.arange(ops.shape(x)[2], dtype="int32"), "float32")
    angles = positions[:, None] * speeds.astype("float32")
    cos, sin = ops.cast(ops.cos(angles), x.dtype), ops.cast(ops.sin(angles), x.dtype)
    first, second, *rest = ops.split(x, [half, 2 * half][: 1 + x.shape[-1] % 2], axis=-1)
    return ops.concatenate([first * cos - second * sin, second * cos + first * sin, *rest], -1)


def attend(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    causal: bool,
    mask: Tensor | None = None,
    window: int | None = None,
) -> Tensor:
    fused, tokens = notes.fused_attention(), queries.shape[2]
    if fused and mask is None and tokens and tokens == keys.shape[2] <= (window or tokens):
        y = fused(queries, keys, values, causal)
        if y is not None:
            return y
    return plain_attention(queries, keys, values, causal, mask, window)


def plain_attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    causal: bool,
    mask: Tensor | None = None,
    window: int | None = None,
) -> Tensor:
    """All are (batch, heads, tokens, head size). The queries belong to the last of the keys."""
    batch, heads, tokens, size = ops.shape(queries)
    groups, seen = keys.shape[1], ops.shape(keys)[2]
    grouped = ops.reshape(queries * size**-0.5, (batch, groups, heads // groups * tokens, size))
    scores = ops.cast(ops.matmul(grouped, ops.swapaxes(keys, 2, 3)), "float32")
    if causal:
        positions = ops.tile(ops.arange(tokens, dtype="int32") + (seen - tokens), [heads // groups])
        back = positions[:, None] - ops.arange(seen, dtype="int32")
        is_hidden = ops.logical_or(back < 0, back >= window) if window else back < 0
        scores += _MASKED * ops.cast(is_hidden, "float32")
    if mask is not None:
        scores += _MASKED * (1 - ops.cast(mask, "float32"))[:, None, None]
    y = ops.matmul(ops.cast(ops.softmax(scores), values.dtype), values)
    return ops.reshape(y, (batch, heads, tokens, size))


def suits(queries: Any, keys: Any, values: Any) -> bool:
    """Whether `attend` means the same as a library's own function, for tensors of these shapes."""
    if not len(queries.shape) == len(keys.shape) == len(values.shape) == 4:
        return False
    ours, theirs = tuple(queries.shape), tuple(keys.shape)
    return theirs == tuple(values.shape) and ours[:1] + ours[2:] == theirs[:1] + theirs[2:]


def scaled(queries: Tensor, scale: float | None) -> Tensor:
    """For `attend`, if the scores are to have this factor in place of 1 / √(head size)."""
    return queries if scale is None else queries * (scale * queries.shape[-1] ** 0.5)


def in_place_of_keras(
    usual: Callable[..., Tensor], query: Tensor, key: Tensor, value: Tensor, **options: Any
) -> Tensor:
    """`keras.ops.dot_product_attention`, with the fused kernel wherever that can serve."""
    has_more = any(options.get(k) is not None for k in ("bias", "mask", "attn_logits_soft_cap"))
    if (fused := notes.fused_attention()) and not has_more and len(query.shape) == 4:
        queries, keys, values = (ops.swapaxes(x, 1, 2) for x in (query, key, value))
        if suits(queries, keys, values) and not ops.is_tensor(options["scale"]):
            y = fused(scaled(queries, options["scale"]), keys, values, options["is_causal"])
            if y is not None:
                return ops.swapaxes(y, 1, 2)
    return usual(query, key, value, **options)
