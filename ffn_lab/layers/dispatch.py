"""Sends rows to their experts with static shapes, which XLA needs, and without dropping any.

Each choice of an expert gets a slot, and each expert's slots are padded to whole blocks. A block
then belongs to one expert, so the experts run as batched matmuls whose size follows the number of
choices. Block i is expert i's first, and reads its weights in place. Any further block of an expert
comes after those, and needs a copy of its weights.
"""

from typing import Any, NamedTuple

from keras import ops

from ffn_lab.backend.tensors import Tensor

_TILE = 16  # Matmul kernels work best on multiples of this many rows.


class Slots(NamedTuple):
    of_choice: Tensor  # (choices,)
    rows: Tensor  # (blocks, rows a block): the row in each slot. An empty slot holds row 0.
    owners: Tensor  # The expert of each further block.


def assign(chosen: Tensor, experts: int) -> Slots:
    """`chosen` is (rows, k): the experts that each row goes to."""
    rows, k = ops.shape(chosen)
    size = _block_size(rows * k, experts)
    further = (rows * k + size - 1) // size  # Enough however the choices fall.
    flat = ops.reshape(chosen, (-1,))
    is_chosen = ops.cast(flat[:, None] == ops.arange(experts, dtype="int32"), "int32")
    rank = ops.sum(is_chosen * ops.cumsum(is_chosen, axis=0), axis=1) - 1
    used = ops.maximum(ops.sum(is_chosen, axis=0) - 1, 0) // size
    ends = ops.cumsum(used)
    slot = rank + size * ops.where(rank < size, flat, experts - 1 + ops.take(ends - used, flat))
    sources = ops.scatter(
        slot[:, None], ops.arange(rows * k, dtype="int32") // k, ((experts + further) * size,)
    )
    owners = ops.sum(ops.cast(ops.arange(further, dtype="int32")[:, None] >= ends, "int32"), axis=1)
    return Slots(slot, ops.reshape(sources, (-1, size)), ops.minimum(owners, experts - 1))


def _block_size(choices: Any, experts: int) -> int:
    """Small blocks waste few rows, and large ones copy few weights. The factor was measured."""
    if not isinstance(choices, int):
        return _TILE
    even_load = choices / experts
    size = min(5.7 * even_load**0.5, even_load / 2)  # So padding adds at most about half.
    return _TILE * round(size / _TILE) if size > _TILE else max(1, round(size))
