"""The stem that turns an image or a signal into tokens."""

import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from ffn_lab.backend.tensors import Shape, Tensor, on_rows
from ffn_lab.layers import parts
from ffn_lab.layers.composite import Composite
from ffn_lab.layers.parts import WeightRole


def divisors(size: int) -> list[int]:
    return [divisor for divisor in range(1, size + 1) if size % divisor == 0]


def fitting_patch(sizes: Sequence[int], count: int = 16) -> tuple[int, ...]:
    """For each axis the divisor that gives about `count` tokens; of an image, 2 to 16 pixels."""
    sides = [min(max(n / count**0.5, 2), 16) for n in sizes]
    wanted = [sizes[0] / count] if len(sizes) == 1 else sides
    return tuple(
        min(divisors(size), key=lambda divisor: abs(math.log(divisor / aim)))
        for size, aim in zip(sizes, wanted, strict=True)
    )


@parts.serializable
class PatchEmbedding(Composite):
    """Cuts the input into patches and maps each to a token (Dosovitskiy et al. 2021).

    (batch, height, width, channels) or (batch, length, channels) → (batch, tokens, `width`), with
    the tokens in reading order.

    Args:
        width: Width of a token.
        patch: Size of a patch, or one size per axis. It must divide the input. By default a size
            that fits is picked.
        overlap: How far a patch reaches into its neighbours on each side. The border is padded
            with zeros, so the number of tokens stays the same.
        positions: Add a learned embedding of each token's position.
        init, use_bias: As for `FeedForward`.
    """

    def __init__(
        self,
        width: int,
        patch: int | Sequence[int] | None = None,
        *,
        overlap: int = 0,
        positions: bool = False,
        init: str = "glorot",
        use_bias: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.width = width
        self.patch = patch if patch is None or isinstance(patch, int) else tuple(patch)
        self.overlap = overlap
        self.positions = positions
        self.init = init
        self.use_bias = use_bias

    def strides(self, input_shape: Shape) -> tuple[int, ...]:
        sizes = tuple(input_shape[1:-1])
        if len(sizes) not in (1, 2) or None in sizes:
            raise ValueError(f"Patches need an image or a signal of a fixed size: {input_shape}")
        patch = fitting_patch(sizes) if self.patch is None else self.patch
        strides = (patch,) * len(sizes) if isinstance(patch, int) else tuple(patch)
        if len(strides) != len(sizes) or any(np.mod(sizes, strides)):
            raise ValueError(f"patch={self.patch} does not divide the input's size, {sizes}.")
        return strides

    def build(self, input_shape: Shape) -> None:
        strides = self.strides(input_shape)
        self.input_spec = keras.InputSpec(shape=(None, *input_shape[1:]))
        self.grid = tuple(n // stride for n, stride in zip(input_shape[1:], strides, strict=False))
        self.window = tuple(stride + 2 * self.overlap for stride in strides)
        values = math.prod(self.window) * input_shape[-1]
        self.project = parts.dense(self, "project", values, self.width, self.init, self.use_bias)
        if self.positions:
            shape = (math.prod(self.grid), self.width)
            initializer = parts.INITIALIZERS["normal"]()
            self.position = self.add_weight(shape, initializer, name="position_embeddings")

    def call(self, x: Tensor) -> Tensor:
        batch, channels, axes = ops.shape(x)[0], x.shape[-1], len(self.grid)
        if self.overlap:
            x = ops.pad(x, [(0, 0), *[(self.overlap, self.overlap)] * axes, (0, 0)])
            for axis, (count, window) in enumerate(zip(self.grid, self.window, strict=True), 1):
                starts = np.arange(count)[:, None] * (window - 2 * self.overlap)
                x = ops.take(x, (starts + np.arange(window)).ravel(), axis=axis)
        if axes == 2:
            x = ops.reshape(
                x, (-1, self.grid[0], self.window[0], self.grid[1], self.window[1] * channels)
            )
            x = ops.swapaxes(x, 2, 3)
        x = ops.reshape(x, (batch, math.prod(self.grid), math.prod(self.window) * channels))
        tokens = on_rows(self.project, x)
        return tokens + self.position if self.positions else tokens

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        tokens = math.prod(input_shape[1:-1]) // math.prod(self.strides(input_shape))
        return (input_shape[0], tokens, self.width)

    def weight_roles(self) -> list[WeightRole]:
        return [WeightRole(self.position, "embedding")] if self.positions else []

    def multiply_adds(self, input_shape: Shape) -> int:
        return math.prod(self.grid) * parts.kernel_size(self.project)

    def get_config(self) -> dict[str, Any]:
        names = ("width", "patch", "overlap", "positions", "init", "use_bias")
        return super().get_config() | {name: getattr(self, name) for name in names}
