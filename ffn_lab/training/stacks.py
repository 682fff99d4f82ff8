"""A model's trainable weights, stacked by role and shape.

The optimizer then updates a dozen tensors whatever the depth, Muon orthogonalises all matrices of
one shape in one batched product, and a deep model compiles quickly.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from ffn_lab.models.params import ParamInfo


@dataclass(frozen=True)
class Stack:
    info: ParamInfo  # The first member's. The others differ from it in their paths alone.
    members: tuple[int, ...]  # Places in the model's `trainable_variables`.


class Stacks:
    def __init__(self, infos: Sequence[ParamInfo]) -> None:
        members: dict[object, list[int]] = {}
        for place, info in enumerate(infos):
            kind = info.role, info.shape, info.matrix, info.base_matrix
            members.setdefault(kind, []).append(place)
        self.stacks = [Stack(infos[places[0]], tuple(places)) for places in members.values()]

    def pack(self, weights: Sequence[Any]) -> list[Any]:
        stack = np.stack if isinstance(weights[0], np.ndarray) else tf.stack
        return [stack([weights[place] for place in group.members]) for group in self.stacks]

    def unpack(self, stacked: Sequence[Any]) -> list[Any]:
        unstack: Any = list if isinstance(stacked[0], np.ndarray) else tf.unstack
        weights: dict[int, Any] = {}
        for group, tensor in zip(self.stacks, stacked, strict=True):
            weights.update(zip(group.members, unstack(tensor), strict=True))
        return [weights[place] for place in range(len(weights))]
