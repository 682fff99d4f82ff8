"""Layers that move information between positions, for x of shape (batch, tokens, channels)."""

from typing import Any

import keras
from keras import ops

from ffn_lab.backend.tensors import Shape, Tensor, on_rows
from ffn_lab.layers import parts
from ffn_lab.layers.composite import Composite
from ffn_lab.layers.feedforward import FeedForward


def _transposed(shape: Shape) -> Shape:
    if len(shape) != 3 or shape[1] is None:
        raise ValueError(f"Token mixing needs (batch, a fixed number of tokens, channels): {shape}")
    return (shape[0], shape[2], shape[1])


def _across_tokens(layer: keras.Layer, x: Tensor) -> Tensor:
    return ops.swapaxes(on_rows(layer, ops.swapaxes(x, 1, 2)), 1, 2)


class _AcrossTokens(FeedForward):
    def __init__(self, hidden: int | None = None, **kwargs: Any) -> None:
        super().__init__(hidden, **kwargs)
        # Padding is mixed into the other tokens, so Keras should warn of a mask.
        self.supports_masking = False


@parts.serializable
class TokenMixing(_AcrossTokens):
    """An MLP across positions, shared by all channels (Tolstikhin et al. 2021).

    y = MLP(xᵀ)ᵀ, for x of shape (batch, tokens, channels).

    Args:
        hidden: Width of the MLP. It is independent of the number of tokens.
        **kwargs: As for `FeedForward`.
    """

    def build(self, input_shape: Shape) -> None:
        super().build(_transposed(input_shape))

    def call(self, x: Tensor, training: bool = False) -> Tensor:
        return ops.swapaxes(super().call(ops.swapaxes(x, 1, 2), training), 1, 2)

    def multiply_adds(self, input_shape: Shape) -> int:
        return super().multiply_adds(_transposed(input_shape))


@parts.serializable
class TokenLinear(parts.KeepsShape, Composite):
    """One linear map across positions, as in ResMLP (Touvron et al. 2021): y = (A·xᵀ + b)ᵀ."""

    def __init__(self, *, init: str = "glorot", **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.init = init

    def build(self, input_shape: Shape) -> None:
        tokens = _transposed(input_shape)[-1]
        self.spatial = parts.dense(self, "spatial", tokens, tokens, self.init)

    def call(self, x: Tensor) -> Tensor:
        return _across_tokens(self.spatial, x)

    def multiply_adds(self, input_shape: Shape) -> int:
        return input_shape[-1] * parts.kernel_size(self.spatial)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"init": self.init}


@parts.serializable
class SpatialGating(_AcrossTokens):
    """gMLP's block (Liu et al. 2021): half of the hidden channels gate the others across positions.

    u, v = split(act(W1·x + b1));  y = W2·(u ⊙ ((A·LN(v)ᵀ + b)ᵀ + 1)) + b2.

    `hidden` is the width of u and of v. A starts near zero, so the gate starts open.
    """

    def build(self, input_shape: Shape) -> None:
        _, width, tokens = _transposed(input_shape)
        self.units = self.hidden or parts.rounded(self.default_hidden(width), self.multiple_of)
        self.up = parts.dense(self, "up", width, 2 * self.units, self.init, self.use_bias)
        parts.build_activation(self, 2 * self.units)
        self.norm = parts.NORMS["layer"](epsilon=1e-6, dtype=self.dtype_policy, name="norm")
        self.norm.build((None, tokens, self.units))
        self.spatial = parts.dense(self, "spatial", tokens, tokens, "normal")
        output_init = "zeros" if self.zero_output else self.init
        self.down = parts.dense(self, "down", self.units, width, output_init, self.use_bias)

    def call(self, x: Tensor, training: bool = False) -> Tensor:
        u, v = ops.split(on_rows(self.hidden_units, x), 2, axis=-1)
        gated = u * (_across_tokens(self.spatial, self.norm(v)) + 1)
        return on_rows(self.down, self.drop(gated, training=training))

    def multiply_adds(self, input_shape: Shape) -> int:
        return super().multiply_adds(input_shape) + self.units * parts.kernel_size(self.spatial)


@parts.serializable
class TokenPooling(parts.KeepsShape, keras.layers.Layer):
    """Mixing without weights, after PoolFormer (Yu et al. 2022): y = mean over tokens of x, − x."""

    def call(self, x: Tensor) -> Tensor:
        return ops.mean(x, axis=1, keepdims=True) - x

    def multiply_adds(self, input_shape: Shape) -> int:
        return 0
