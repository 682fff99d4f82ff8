"""What a backbone puts around its blocks. Most is `modern`'s, after modded-nanogpt and nanochat."""

from typing import Any

import keras
from keras import ops

from ffn_lab.backend import sharing
from ffn_lab.backend.tensors import Shape, Tensor
from ffn_lab.layers import parts
from ffn_lab.layers.parts import WeightRole


@parts.serializable
class SharingModel(keras.Model):
    """A functional model whose layers pass tensors to later ones."""

    def call(self, inputs: Tensor, training: bool | None = None, mask: Tensor = None) -> Tensor:
        with sharing.among(sharing.Passed()):
            return super().call(inputs, training=training, mask=mask)

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> keras.Model:
        with sharing.outlining():
            return super().from_config(config, custom_objects)


class _WithoutMatmuls(parts.KeepsShape, keras.layers.Layer):
    def multiply_adds(self, input_shape: Shape) -> int:
        return 0


@parts.serializable
class EmbeddingNorm(_WithoutMatmuls):
    """An RMS norm without gains: y = x / √(mean(x²) + epsilon)."""

    def __init__(self, epsilon: float = 1e-6, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.epsilon = epsilon

    def call(self, x: Tensor) -> Tensor:
        y = ops.cast(x, "float32")
        y *= ops.rsqrt(ops.mean(ops.square(y), -1, keepdims=True) + self.epsilon)
        return ops.cast(y, self.compute_dtype)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"epsilon": self.epsilon}


@parts.serializable
class EmbeddingShortcut(_WithoutMatmuls):
    """The stream that a block starts from: y = a·x + b·x₀, where a and b start at 1 and 0.

    Args:
        is_first: Whether its input is x₀, which it then shares with the later ones.
    """

    def __init__(self, *, is_first: bool, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.is_first = is_first

    def build(self, input_shape: Shape) -> None:
        self.stream = self.add_weight((), "ones", autocast=False, name="stream")
        self.embedding = self.add_weight((), "zeros", autocast=False, name="embedding")

    def call(self, x: Tensor) -> Tensor:
        first = sharing.of_first_block("embedding", x, self.is_first)
        return parts.weighted_sum((self.stream, x), (self.embedding, first))

    def weight_roles(self) -> list[WeightRole]:
        return [WeightRole(weight, "vector") for weight in self.weights]

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"is_first": self.is_first}


@parts.serializable
class CopyStreams(_WithoutMatmuls):
    """From (..., width) to (..., count, width), for a residual rule with several streams."""

    def __init__(self, count: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.count = count

    def call(self, x: Tensor) -> Tensor:
        return ops.stack([x] * self.count, -2)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (*input_shape[:-1], self.count, input_shape[-1])

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"count": self.count}


@parts.serializable
class SumStreams(_WithoutMatmuls):
    """From (..., count, width) to (..., width)."""

    def call(self, x: Tensor) -> Tensor:
        return ops.sum(x, -2)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (*input_shape[:-2], input_shape[-1])


@parts.serializable
class LogitCap(_WithoutMatmuls):
    """y = cap·tanh(z / cap), as in Gemma 2 (Gemma Team 2024)."""

    def __init__(self, cap: float, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.cap = cap

    def call(self, z: Tensor) -> Tensor:
        return self.cap * ops.tanh(z / self.cap)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"cap": self.cap}
