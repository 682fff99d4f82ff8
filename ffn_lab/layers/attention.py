"""Self-attention: Keras's own, and one with the options of today's language models."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from ffn_lab.backend import notes, sharing
from ffn_lab.backend.attention import Rotary, attend, rotated
from ffn_lab.backend.tensors import Shape, Tensor, on_rows
from ffn_lab.layers import parts
from ffn_lab.layers.composite import Composite
from ffn_lab.layers.parts import WeightRole

Cache = tuple[Tensor, Tensor]  # Keys and values, as (batch, heads, tokens, head size).


@parts.serializable
class SelfAttention(parts.KeepsShape, Composite):
    """Keras's multi-head attention of a sequence to itself (Vaswani et al. 2017).

    Args:
        heads: Their number. Each has width / heads values, rounded.
        causal: Let a token attend only to itself and to earlier ones.
        init: As for `FeedForward`.
        sharpness: A factor on the scores, beside the usual 1 / √(head size).
    """

    def __init__(
        self,
        heads: int = 4,
        *,
        causal: bool = False,
        init: str = "glorot",
        sharpness: float = 1.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.heads = self.kv_heads = heads
        self.causal = causal
        self.init = init
        self.sharpness = sharpness
        self.supports_masking = True

    def build(self, input_shape: Shape) -> None:
        self.head_size = max(1, round(input_shape[-1] / self.heads))
        self.attention = keras.layers.MultiHeadAttention(
            self.heads,
            self.head_size,
            kernel_initializer=parts.choose(parts.INITIALIZERS, self.init, "init")(),
            dtype=self.dtype_policy,
            name="attention",
        )
        self.attention.build(input_shape, input_shape)

    def call(self, x: Tensor) -> Tensor:
        if self.sharpness == 1 and not notes.fused_attention():
            return self.attention(x, x, use_causal_mask=self.causal)
        return self.down(ops.swapaxes(attend(*self._heads(x), self.causal), 1, 2))

    def extend(self, x: Tensor, cache: Cache) -> tuple[Tensor, Cache]:
        """The outputs for tokens that follow those in the cache, and the cache with them."""
        queries, *new = self._heads(x)
        cache = _appended(cache, new)
        return self.down(ops.swapaxes(attend(queries, *cache, causal=True), 1, 2)), cache

    def _heads(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        maps = self.attention.query_dense, self.attention.key_dense, self.attention.value_dense
        queries, keys, values = (ops.swapaxes(dense(x), 1, 2) for dense in maps)
        return queries * self.sharpness, keys, values

    @property
    def down(self) -> keras.Layer:
        return self.attention.output_dense

    def multiply_adds(self, input_shape: Shape) -> int:
        """Four maps, the scores and the weighted sum. The masked half is computed too."""
        _, tokens, width = input_shape
        return int(tokens * self.heads * self.head_size * (4 * width + 2 * tokens))

    def get_config(self) -> dict[str, Any]:
        names = ("heads", "causal", "init", "sharpness")
        return super().get_config() | {name: getattr(self, name) for name in names}


@parts.serializable
class GroupedAttention(parts.KeepsShape, Composite):
    """Self-attention with the options of Llama's (Touvron et al. 2023).

    Args:
        heads: The number of query heads.
        head_size: The values in each. By default it is width / heads, rounded.
        kv_heads: The number of key and value heads, which groups of query heads share (Ainslie et
            al. 2023). By default there are as many as query heads.
        rotary_base: The base of rotary positions (Su et al. 2021), or None for no rotation.
        rotary_stretch: What divides each of the rotation's speeds, fastest first, or all of them.
        window: A causal token sees only so many tokens, itself included (Jiang et al. 2023).
        output_bias: Whether the output's map has a bias, if that differs from `use_bias`.
        qk_norm: Apply an RMS norm to each head's queries and keys, with this `epsilon`.
        value_residual: After the first block, which `place` tells, the values are (1 − λ)·v + λ·v₁
            for the first block's v₁. λ is learned, and starts at ½ (Zhou et al. 2024).
        causal, init, sharpness, use_bias: As for `SelfAttention` and `FeedForward`.
    """

    def __init__(
        self,
        heads: int = 4,
        *,
        kv_heads: int | None = None,
        head_size: int | None = None,
        rotary_base: float | None = None,
        rotary_stretch: Sequence[float] = (),
        window: int | None = None,
        output_bias: bool | None = None,
        qk_norm: bool = False,
        epsilon: float = 1e-6,
        value_residual: bool = False,
        causal: bool = False,
        use_bias: bool = False,
        init: str = "glorot",
        sharpness: float = 1.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.heads = heads
        self.kv_heads = kv_heads or heads
        self.head_size = head_size or 0  # Until the width is known.
        self.rotary_base = rotary_base
        self.rotary_stretch = tuple(rotary_stretch)
        self.window = window
        self.output_bias = use_bias if output_bias is None else output_bias
        self.qk_norm = qk_norm
        self.epsilon = epsilon
        self.value_residual = value_residual
        self.is_first = not (self.place and self.place[0])
        self.causal = causal
        self.use_bias = use_bias
        self.init = init
        self.sharpness = sharpness
        self.supports_masking = True

    def build(self, input_shape: Shape) -> None:
        width = input_shape[-1]
        self.head_size = self.head_size or max(1, round(width / self.heads))
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        self.query = parts.dense(self, "query", width, queries, self.init, self.use_bias)
        self.key = parts.dense(self, "key", width, keys, self.init, self.use_bias)
        self.value = parts.dense(self, "value", width, keys, self.init, self.use_bias)
        self.down = parts.dense(self, "down", queries, width, self.init, self.output_bias)
        self.norms = [
            parts.norm("rms", self.epsilon, name, None, self.dtype_policy)
            for name in (("query_norm", "key_norm") if self.qk_norm else ())
        ]
        for norm in self.norms:
            norm.build((None, None, None, self.head_size))
        if self.value_residual and not self.is_first:
            half = keras.initializers.Constant(0.5)
            self.first_share = self.add_weight((), half, autocast=False, name="first_share")

    def call(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        return self._written(attend(*self._heads(x, 0), self.causal, mask, self.window))

    def extend(self, x: Tensor, cache: Cache) -> tuple[Tensor, Cache]:
        """The outputs for tokens that follow those in the cache, and the cache with them."""
        queries, *new = self._heads(x, ops.shape(cache[0])[2])
        cache = _appended(cache, new)
        return self._written(attend(queries, *cache, causal=True, window=self.window)), cache

    def _heads(self, x: Tensor, start: Any) -> tuple[Tensor, Tensor, Tensor]:
        def split(dense: keras.layers.Dense) -> Tensor:
            shape = (*ops.shape(x)[:2], dense.units // self.head_size, self.head_size)
            return ops.swapaxes(ops.reshape(on_rows(dense, x), shape), 1, 2)

        queries, keys = split(self.query), split(self.key)
        if self.qk_norm:
            queries, keys = self.norms[0](queries), self.norms[1](keys)
        if self.rotary_base:
            speeds = Rotary(self.rotary_base, self.rotary_stretch).speeds(self.head_size)
            queries, keys = (rotated(vectors, start, speeds) for vectors in (queries, keys))
        return queries * self.sharpness, keys, self._with_first(split(self.value))

    def _with_first(self, values: Tensor) -> Tensor:
        if not self.value_residual:
            return values
        first = sharing.of_first_block("values", values, self.is_first)
        if self.is_first:
            return values
        return parts.weighted_sum((1 - self.first_share, values), (self.first_share, first))

    def _written(self, y: Tensor) -> Tensor:
        batch, _, tokens, _ = ops.shape(y)
        y = ops.reshape(ops.swapaxes(y, 1, 2), (batch, tokens, self.heads * self.head_size))
        return on_rows(self.down, y)

    def weight_roles(self) -> list[WeightRole]:
        return [WeightRole(self.first_share, "vector")] if hasattr(self, "first_share") else []

    def multiply_adds(self, input_shape: Shape) -> int:
        tokens, maps = input_shape[1], (self.query, self.key, self.value, self.down)
        return int(tokens * (parts.kernel_size(*maps) + 2 * tokens * self.query.units))

    def get_config(self) -> dict[str, Any]:
        names = "heads kv_heads rotary_base qk_norm epsilon causal use_bias init sharpness"
        names += " head_size rotary_stretch window output_bias value_residual"
        return super().get_config() | {name: getattr(self, name) for name in names.split()}


def _appended(cache: Cache, new: list[Tensor]) -> Cache:
    return ops.concatenate([cache[0], new[0]], 2), ops.concatenate([cache[1], new[1]], 2)
