"""A model's trainable weights, stacked by role and shape.

The optimizer then updates a dozen tensors whatever the depth, Muon orthogonalises all matrices of
one shape in one batched product, and a deep model compiles quickly.
"""

import enum
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from ffn_lab.layers.feedforward import HiddenLayer
from ffn_lab.models import builder


class Role(enum.Enum):
    HIDDEN = "a matrix inside a block: decays, and takes Muon"
    EDGE = "the stem's or the head's matrix: decays, never takes Muon"
    OTHER = "a bias, scale or embedding: neither"


@dataclass(frozen=True)
class Stack:
    role: Role
    shape: tuple[int, ...]
    matrix: tuple[int, int]  # The shape as inputs × outputs.
    members: tuple[int, ...]  # Places in the model's `trainable_variables`.


class Stacks:
    def __init__(self, core: keras.Model) -> None:
        layer_of = {id(v): layer for layer in core.layers for v in layer.trainable_variables}
        # The classic MLP has no stem: its first hidden layer reads the input.
        first = next(
            layer for layer in core.layers if any(v.name == "kernel" for v in layer.weights)
        )
        members: dict[tuple[Role, tuple[int, ...], tuple[int, int]], list[int]] = {}
        for place, variable in enumerate(core.trainable_variables):
            layer = layer_of[id(variable)]
            is_edge = builder.part_of(layer) != "blocks" or (
                layer is first and isinstance(layer, HiddenLayer)
            )
            key = (_role(variable, is_edge), tuple(variable.shape), _matrix(variable))
            members.setdefault(key, []).append(place)
        self.stacks = [Stack(*key, tuple(places)) for key, places in members.items()]

    def pack(self, weights: Sequence[Any]) -> list[Any]:
        stack = np.stack if isinstance(weights[0], np.ndarray) else tf.stack
        return [stack([weights[place] for place in group.members]) for group in self.stacks]

    def unpack(self, stacked: Sequence[Any]) -> list[Any]:
        unstack: Any = list if isinstance(stacked[0], np.ndarray) else tf.unstack
        weights: dict[int, Any] = {}
        for group, tensor in zip(self.stacks, stacked, strict=True):
            weights.update(zip(group.members, unstack(tensor), strict=True))
        return [weights[place] for place in range(len(weights))]


def _role(variable: keras.Variable, is_edge: bool) -> Role:
    # Attention's biases have two axes, so rank alone would not do.
    is_matrix = sum(size > 1 for size in variable.shape) >= 2 or variable.name == "kernel"
    if not is_matrix or any(
        word in variable.name for word in ("bias", "embedding", "gamma", "beta")
    ):
        return Role.OTHER
    return Role.EDGE if is_edge else Role.HIDDEN


def _matrix(variable: keras.Variable) -> tuple[int, int]:
    shape = tuple(variable.shape)
    # Attention's query, key and value kernels are (width, heads, head size).
    into_heads = variable.path.endswith(("query/kernel", "key/kernel", "value/kernel"))
    cut = 1 if into_heads else -1
    return math.prod(shape[:cut]), math.prod(shape[cut:])
