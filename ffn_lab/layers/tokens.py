"""The two ends of a language model: from token ids to vectors, and back through the same table."""

import functools
from typing import Any, Self

import keras
from keras import ops

from ffn_lab.backend.tensors import Shape, Tensor, on_rows
from ffn_lab.layers import parts
from ffn_lab.layers.composite import Composite, serialize_shared
from ffn_lab.layers.parts import WeightRole


@parts.serializable
class TokenEmbedding(keras.layers.Layer):
    """(batch, up to `context` token ids) → (batch, tokens, `width`).

    With `positions`, a learned embedding of each token's position is added. Both tables start
    with this standard `deviation`.
    """

    def __init__(
        self,
        vocabulary: int,
        width: int,
        context: int,
        *,
        positions: bool = True,
        deviation: float = 0.02,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.vocabulary = vocabulary
        self.width = width
        self.context = context
        self.positions = positions
        self.deviation = deviation

    def build(self, input_shape: Shape) -> None:
        normal = functools.partial(keras.initializers.RandomNormal, stddev=self.deviation)
        # It is read in float32, or the gradients of a frequent token would be summed in 16 bits.
        self.table = self.add_weight(
            (self.vocabulary, self.width), normal(), autocast=False, name="embeddings"
        )
        if self.positions:
            shape = (self.context, self.width)
            self.position = self.add_weight(shape, normal(), name="position_embeddings")

    def call(self, ids: Tensor) -> Tensor:
        length = ops.shape(ids)[1]
        if isinstance(length, int) and length > self.context:
            raise ValueError(
                f"The model has a context of {self.context} tokens, and got {length}. "
                f"Give it the last {self.context}."
            )
        if not isinstance(length, int):  # A graph cannot raise, but these shapes will not match.
            ids *= ops.cast(ops.arange(self.context)[:length] >= 0, ids.dtype)
        return self.embed(ids, 0)

    def embed(self, ids: Tensor, start: Any) -> Tensor:
        """For tokens that follow `start` earlier ones."""
        tokens = ops.cast(ops.take(self.table, ids, axis=0), self.compute_dtype)
        if not self.positions:
            return tokens
        return tokens + self.position[start : start + ops.shape(ids)[1]]

    def compute_output_spec(self, ids: Tensor) -> keras.KerasTensor:
        return keras.KerasTensor((*ids.shape, self.width), self.compute_dtype)

    def weight_roles(self) -> list[WeightRole]:
        return [WeightRole(weight, "embedding") for weight in self.weights]

    def multiply_adds(self, input_shape: Shape) -> int:
        return 0

    def get_config(self) -> dict[str, Any]:
        names = ("vocabulary", "width", "context", "positions", "deviation")
        return super().get_config() | {name: getattr(self, name) for name in names}


@parts.serializable
class TiedHead(Composite):
    """Logits from the embedding's own table (Press and Wolf 2017): y = x·Eᵀ."""

    def __init__(self, embedding: TokenEmbedding, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.embedding = embedding

    def call(self, x: Tensor) -> Tensor:
        table = ops.cast(self.embedding.table, self.compute_dtype)
        return on_rows(lambda rows: ops.matmul(rows, ops.transpose(table)), x)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (*input_shape[:-1], self.embedding.vocabulary)

    def multiply_adds(self, input_shape: Shape) -> int:
        return parts.rows(input_shape) * self.embedding.vocabulary * self.embedding.width

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"embedding": serialize_shared(self.embedding)}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        embedding = keras.saving.deserialize_keras_object(config["embedding"])
        return cls(**config | {"embedding": embedding})
