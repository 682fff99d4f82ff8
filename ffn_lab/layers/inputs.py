"""The layers between raw values and the core of a saved model."""

import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from ffn_lab.backend.tensors import Tensor
from ffn_lab.layers import parts


@parts.serializable
class Standardize(parts.KeepsShape, keras.layers.Layer):
    """Raw values to float32: y = (x − mean) / std, for each channel.

    With `permute`, the positions are also put in one fixed random order. With `limits`, a channel
    levels off at its own, unless that is 0: y / √(1 + (y / limit)²) (Holzmüller et al. 2024).
    """

    def __init__(
        self,
        mean: Sequence[float],
        std: Sequence[float],
        *,
        permute: bool = False,
        limits: Sequence[float] = (),
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs | {"dtype": "float32"})
        self.mean = tuple(mean)
        self.std = tuple(std)
        self.permute = permute
        self.limits = tuple(limits)

    def call(self, x: Tensor) -> Tensor:
        mean, std = np.array([self.mean, self.std], "float32")
        x = (ops.cast(x, "float32") - mean) / std
        if any(self.limits):
            inverses = np.array([limit and 1 / limit for limit in self.limits], "float32")
            x = ops.where(ops.abs(x) > 1e15, ops.sign(x) * 1e15, x)  # Its square must be finite.
            x = x * ops.rsqrt(1 + ops.square(x * inverses))
        if not self.permute:
            return x
        positions = math.prod(x.shape[1:-1])
        # RandomState's stream is frozen, so a saved model keeps its order under any NumPy.
        order = np.random.RandomState(0).permutation(positions)
        permuted = ops.take(ops.reshape(x, (-1, positions, x.shape[-1])), order, axis=1)
        return ops.reshape(permuted, (-1, *x.shape[1:]))

    def get_config(self) -> dict[str, Any]:
        names = ("mean", "std", "permute", "limits")
        return super().get_config() | {name: getattr(self, name) for name in names}


@parts.serializable
class Shift(parts.KeepsShape, keras.layers.Layer):
    """y = x · scale + offset, worked out in float64 and returned in the layer's dtype.

    It takes numbers such as Unix times, which float32 would round together, to and from the model.
    """

    def __init__(self, offset: Sequence[float], scale: float = 1.0, **kwargs: Any) -> None:
        super().__init__(**{"dtype": "float32"} | kwargs | {"autocast": False})
        self.offset = tuple(offset)
        self.scale = scale

    def call(self, x: Tensor) -> Tensor:
        # Python's operators, since those of `keras.ops` turn float64 into float32.
        scale, offset = (
            ops.convert_to_tensor(np.array(value), "float64") for value in (self.scale, self.offset)
        )
        return ops.cast(ops.cast(x, "float64") * scale + offset, self.compute_dtype)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"offset": self.offset, "scale": self.scale}
