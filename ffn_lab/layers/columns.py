"""The layers that read a table, whose row is a float32 a column: a value or a category's code."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from ffn_lab.backend.tensors import Shape, Tensor
from ffn_lab.layers import parts
from ffn_lab.layers.parts import WeightRole


@parts.serializable
class ColumnFeatures(keras.layers.Layer):
    """(batch, columns) → (batch, features): the numbers, their flags, and the categories' vectors.

    A missing number, NaN, becomes 0.

    Args:
        codes: For each column, how many codes it has, or 0 for a number.
        flagged: For each column, whether a feature says that it is missing.
        embedding: Width of a category's vector.
    """

    def __init__(
        self, codes: Sequence[int], flagged: Sequence[bool], embedding: int = 8, **kwargs: Any
    ) -> None:
        # bfloat16 cannot tell the code 256 from 257.
        super().__init__(**kwargs | {"autocast": False})
        self.codes = tuple(codes)
        self.flagged = tuple(flagged)
        self.embedding = embedding
        self.input_spec = keras.InputSpec(shape=(None, len(codes)))
        self._numbers = tuple(i for i, count in enumerate(codes) if not count)
        self._flags = tuple(i for i in self._numbers if flagged[i])
        self._categories = tuple(i for i, count in enumerate(codes) if count)
        self._owners = (*self._numbers, *self._flags, *np.repeat(self._categories, embedding))

    def build(self, input_shape: Shape) -> None:
        if self._categories:
            # Small, so that a rare level starts with next to no say.
            initializer = keras.initializers.RandomNormal(stddev=0.1)
            shape = (sum(self.codes), self.embedding)
            self.table = self.add_weight(shape, initializer, name="embeddings")

    def call(self, x: Tensor) -> Tensor:
        features = []
        if self._numbers:
            numbers = ops.take(x, self._numbers, axis=1)
            features.append(ops.where(ops.isnan(numbers), 0.0, numbers))
        if self._flags:
            features.append(ops.isnan(ops.take(x, self._flags, axis=1)))
        if self._categories:
            starts = (np.cumsum(self.codes) - self.codes)[list(self._categories)].astype("int32")
            # Standardising may leave 0.9999999 for 1, where a processor's rsqrt is approximate.
            rows = ops.cast(ops.round(ops.take(x, self._categories, axis=1)), "int32") + starts
            vectors = ops.take(self.table, rows, axis=0)
            features.append(ops.reshape(vectors, (-1, len(starts) * self.embedding)))
        return ops.concatenate([ops.cast(part, self.compute_dtype) for part in features], axis=1)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (input_shape[0], len(self._owners))

    def weight_roles(self) -> list[WeightRole]:
        return [WeightRole(self.table, "embedding")] if self._categories else []

    def multiply_adds(self, input_shape: Shape) -> int:
        return 0

    def get_config(self) -> dict[str, Any]:
        names = ("codes", "flagged", "embedding")
        return super().get_config() | {name: getattr(self, name) for name in names}


@parts.serializable
class ColumnTokens(ColumnFeatures):
    """(batch, columns) → (batch, columns, `width`): each column's features, by a map of its own,
    as a token (Gorishniy et al. 2021). The other arguments are those of `ColumnFeatures`."""

    def __init__(self, width: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.width = width
        self.grid = (len(self.codes),)

    def build(self, input_shape: Shape) -> None:
        super().build(input_shape)
        normal = keras.initializers.RandomNormal
        self.kernel = self.add_weight(
            (len(self._owners), self.width), normal(0, 0.3), name="kernel"
        )
        self.bias = self.add_weight((len(self.codes), self.width), normal(0, 0.3), name="bias")

    def call(self, x: Tensor) -> Tensor:
        kernel, bias = (ops.cast(weight, self.compute_dtype) for weight in (self.kernel, self.bias))
        terms = ops.swapaxes(super().call(x)[:, :, None] * kernel, 0, 1)
        sums = ops.segment_sum(terms, np.array(self._owners, "int32"), len(self.codes))
        return ops.swapaxes(sums, 0, 1) + bias

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (*input_shape, self.width)

    def weight_roles(self) -> list[WeightRole]:
        declared = [WeightRole(self.kernel, "matrix"), WeightRole(self.bias, "vector")]
        return super().weight_roles() + declared

    def multiply_adds(self, input_shape: Shape) -> int:
        return len(self._owners) * self.width

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"width": self.width}


@parts.serializable
class ColumnStack(keras.layers.Layer):
    """One tensor a column → (batch, columns) in float32.

    Args:
        recodings: For each column, the code of each place in its vocabulary; none for a number.
    """

    def __init__(self, recodings: Sequence[Sequence[int]], **kwargs: Any) -> None:
        super().__init__(**kwargs | {"dtype": "float32"})
        self.recodings = tuple(map(tuple, recodings))

    def call(self, columns: list[Tensor]) -> Tensor:
        values = [
            ops.take(np.array(codes, "float32"), column) if codes else column
            for codes, column in zip(self.recodings, columns, strict=True)
        ]
        return ops.stack([ops.reshape(column, (-1,)) for column in values], axis=1)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (input_shape[0][0], len(self.recodings))

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"recodings": self.recodings}
