"""A model's trainable weights, stacked by role and shape.

The optimizer then updates a dozen tensors whatever the depth, Muon orthogonalises all matrices of
one shape in one batched product, and a deep model compiles quickly. Checkpoints store the
weights one by one, so they do not depend on the stacking.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from ffn_lab.models.params import ParamInfo


@dataclass(frozen=True)
class Stack:
    info: ParamInfo  # The first member's. The others are updated in the same way.
    members: tuple[int, ...]  # Places in the model's `trainable_variables`.


class Stacks:
    """The packed form of the weights is the `stacks`, and then each frozen weight as it is."""

    def __init__(self, infos: Sequence[ParamInfo], frozen: Sequence[int] = ()) -> None:
        members: dict[object, list[int]] = {}
        for place, info in enumerate(infos):
            if place not in frozen:
                kind = info.role, info.shape, info.matrix, info.cut, info.base_matrix, info.is_input
                update = info.layout.is_in_order or info.layout, info.is_multiplied, info.own_rate
                members.setdefault((kind, update), []).append(place)
        self.stacks = [Stack(infos[places[0]], tuple(places)) for places in members.values()]
        self.trained = [place for group in self.stacks for place in group.members]
        self._frozen = frozen

    def pack(self, weights: Sequence[Any]) -> list[Any]:
        return self.stacked(dict(enumerate(weights))) + [weights[place] for place in self._frozen]

    def stacked(self, weights: Mapping[int, Any]) -> list[Any]:
        """The stacks alone, from a value for each of the places that are `trained`."""
        stack = np.stack if isinstance(weights[self.trained[0]], np.ndarray) else tf.stack
        return [stack([weights[place] for place in group.members]) for group in self.stacks]

    def unpack(self, packed: Sequence[Any]) -> list[Any]:
        unstack: Any = list if isinstance(packed[0], np.ndarray) else tf.unstack
        weights = dict(zip(self._frozen, packed[len(self.stacks) :], strict=True))
        for group, tensor in zip(self.stacks, packed, strict=False):
            weights.update(zip(group.members, unstack(tensor), strict=True))
        return [weights[place] for place in range(len(weights))]
