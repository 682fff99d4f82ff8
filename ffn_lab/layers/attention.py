"""The transformer's own layers: self-attention, and the stem that reads token ids."""

from typing import Any

import keras
from keras import ops

from ffn_lab.layers import parts
from ffn_lab.layers.composite import Composite
from ffn_lab.layers.parts import Shape, Tensor, WeightRole


@parts.serializable
class SelfAttention(Composite):
    """Keras's multi-head attention of a sequence to itself (Vaswani et al. 2017).

    Args:
        heads: Their number. Each has width / heads values, rounded.
        causal: Let a token attend only to itself and to earlier ones.
        init: As for `FeedForward`.
    """

    def __init__(
        self,
        heads: int = 4,
        *,
        causal: bool = False,
        init: str = "glorot",
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.heads = heads
        self.causal = causal
        self.init = init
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
        return self.attention(x, x, use_causal_mask=self.causal)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape

    def multiply_adds(self, input_shape: Shape) -> int:
        """Four maps, the scores and the weighted sum. The masked half is computed too."""
        _, tokens, width = input_shape
        return int(tokens * self.heads * self.head_size * (4 * width + 2 * tokens))

    def get_config(self) -> dict[str, Any]:
        names = ("heads", "causal", "init")
        return super().get_config() | {name: getattr(self, name) for name in names}


@parts.serializable
class TokenEmbedding(keras.layers.Layer):
    """(batch, up to `context` token ids) → (batch, tokens, `width`).

    With `positions`, a learned embedding of each token's position is added.
    """

    def __init__(
        self, vocabulary: int, width: int, context: int, *, positions: bool = True, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.vocabulary = vocabulary
        self.width = width
        self.context = context
        self.positions = positions

    def build(self, input_shape: Shape) -> None:
        normal = parts.INITIALIZERS["normal"]
        self.table = self.add_weight((self.vocabulary, self.width), normal(), name="embeddings")
        if self.positions:
            shape = (self.context, self.width)
            self.position = self.add_weight(shape, normal(), name="position_embeddings")

    def call(self, ids: Tensor) -> Tensor:
        tokens = ops.take(self.table, ids, axis=0)
        return tokens + self.position[: ops.shape(ids)[1]] if self.positions else tokens

    def compute_output_spec(self, ids: Tensor) -> keras.KerasTensor:
        return keras.KerasTensor((*ids.shape, self.width), self.compute_dtype)

    def weight_roles(self) -> list[WeightRole]:
        return [WeightRole(weight, "embedding") for weight in self.weights]

    def multiply_adds(self, input_shape: Shape) -> int:
        return 0

    def get_config(self) -> dict[str, Any]:
        names = ("vocabulary", "width", "context", "positions")
        return super().get_config() | {name: getattr(self, name) for name in names}
