"""PyTorch's operations that select, move and write values, for the table."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import keras
from keras import ops

from ffn_lab.backend.tensors import Shape, Tensor
from ffn_lab.torch_blocks.norms import Axes


def top_k(x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    """The values are read again, since a read's gradient can be vectorised and top_k's cannot."""
    last = ops.stop_gradient(ops.moveaxis(x, dim, -1))
    places = ops.moveaxis(ops.top_k(last if largest else -last, k)[1], -1, dim)
    return gather(x, dim, places), places


def kth_value(x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> list[Tensor]:
    last = [sliced(each, dim, k - 1) for each in top_k(x, k, dim, largest=False)]
    return last if keepdim else [ops.squeeze(each, dim) for each in last]


def extreme(largest: bool) -> Callable[..., Any]:
    def value_and_place(x: Tensor, dim: int, keepdim: bool = False) -> Any:
        found = top_k(x, 1, dim, largest)
        return [each if keepdim else ops.squeeze(each, dim) for each in found]

    return value_and_place


def sliced(x: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Tensor:
    end = None if _is_open(end) else end
    return x[(*[slice(None)] * (dim % len(x.shape)), slice(start, end, step))]


def slice_scatter(
    x: Tensor, part: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Tensor:
    if step == 1 and part.shape[dim] != 0:
        after = [] if _is_open(end) else [sliced(x, dim, end)]
        return ops.concatenate(
            [sliced(x, dim, 0, 0 if start is None else start), part, *after], dim
        )
    places = sliced(ops.arange(ops.shape(x)[dim]), 0, start, end, step)
    return index_put(x, [*[None] * (dim % len(x.shape)), places], part)


def _is_open(end: Any) -> bool:
    """PyTorch ends an open slice at the largest int64."""
    return end is None or (isinstance(end, int) and end >= 2**62)


def split(x: Tensor, sizes: Sequence[int], dim: int = 0) -> list[Tensor]:
    return [sliced(x, dim, sum(sizes[:at]), sum(sizes[: at + 1])) for at in range(len(sizes))]


def unfold(x: Tensor, dim: int, size: int, step: int) -> Tensor:
    last = ops.shape(x)[dim] - size + 1
    return ops.stack([sliced(x, dim, at, at + last, step) for at in range(size)], -1)


def squeeze(x: Tensor, dim: Axes = None) -> Tensor:
    named = range(len(x.shape)) if dim is None else [dim] if isinstance(dim, int) else dim
    axes = tuple(axis for axis in named if x.shape and x.shape[axis] == 1)
    return ops.squeeze(x, axes) if axes else x


def expand(x: Tensor, sizes: Shape, implicit: bool = False) -> Tensor:
    kept = [1] * (len(sizes) - len(x.shape)) + list(ops.shape(x))
    pairs = zip(sizes, kept, strict=True)
    return ops.broadcast_to(x, [old if isinstance(n, int) and n < 0 else n for n, old in pairs])


def pad(x: Tensor, sizes: Sequence[int], value: float = 0) -> Tensor:
    """The sizes start with the last axis, and a negative one cuts."""
    pairs = [(0, 0)] * len(x.shape)
    for back, (before, after) in enumerate(zip(sizes[::2], sizes[1::2], strict=True), 1):
        pairs[-back] = max(before, 0), max(after, 0)
    x = ops.pad(x, pairs, constant_values=value)
    for back, (before, after) in enumerate(zip(sizes[::2], sizes[1::2], strict=True), 1):
        if min(before, after) < 0:
            x = sliced(x, -back, max(-before, 0), after if after < 0 else None)
    return x


def _grid(index: Tensor, dim: int) -> list[Tensor]:
    """For each axis, the places that `gather` and `scatter` read or write."""
    rank = len(index.shape)
    places = [
        ops.reshape(ops.arange(size), [-1 if other == axis else 1 for other in range(rank)])
        for axis, size in enumerate(ops.shape(index))
    ]
    places[dim] = index
    return places


def gather(x: Tensor, dim: int, index: Tensor, sparse_grad: bool = False) -> Tensor:
    return indexed(x, _grid(index, dim))


def scatter(accumulate: bool) -> Callable[..., Tensor]:
    def scatter(x: Tensor, dim: int, index: Tensor, values: Any) -> Tensor:
        if getattr(values, "shape", ()):
            values = values[tuple(slice(size) for size in ops.shape(index))]
        return index_put(x, _grid(index, dim), values, accumulate)

    return scatter


def indexed(x: Tensor, indices: Sequence[Tensor]) -> Tensor:
    """x[indices], where None stands for a whole axis. The indexed axes are read as one."""
    axes = [axis for axis, index in enumerate(indices) if index is not None]
    sizes, flat = ops.shape(x), 0
    for axis in axes:
        size, index = (ops.cast(each, "int32") for each in (sizes[axis], indices[axis]))
        flat = flat * size + ops.where(index < 0, index + size, index)
    # As in NumPy, the indices' axes go first unless they were next to each other.
    first = axes[0] if axes[-1] - axes[0] < len(axes) else 0
    if len(axes) > 1:
        rest = [size for axis, size in enumerate(sizes) if axis not in axes]
        x = ops.moveaxis(x, axes, list(range(first, first + len(axes))))
        x = ops.reshape(x, [*rest[:first], -1, *rest[first:]])
    return ops.take(x, flat, axis=first)


def index_put(
    x: Tensor, indices: Sequence[Tensor], values: Any, accumulate: bool = False
) -> Tensor:
    values = ops.cast(values, x.dtype)
    if indices[0] is not None and keras.backend.standardize_dtype(indices[0].dtype) == "bool":
        (mask,) = indices
        mask = mask[(..., *[None] * (len(x.shape) - len(mask.shape)))]
        return ops.where(mask, x + values if accumulate else values, x)
    size = math.prod(ops.shape(x))
    places = indexed(ops.reshape(ops.arange(size), ops.shape(x)), indices)
    flat = ops.reshape(places, [-1])

    def summed(each: Tensor) -> Tensor:
        each = ops.reshape(ops.broadcast_to(each, ops.shape(places)), [-1])
        return ops.reshape(ops.segment_sum(each, flat, size), ops.shape(x))

    if keras.backend.standardize_dtype(x.dtype) == "bool":
        values = ops.cast(values, "int32")
    if accumulate:
        return x + summed(values)
    counts = summed(ops.ones((), values.dtype))
    divide = ops.divide if keras.backend.is_float_dtype(values.dtype) else ops.floor_divide
    return ops.where(counts > 0, divide(summed(values), ops.maximum(counts, 1)), x)


def embedding(
    table: Tensor,
    ids: Tensor,
    padding_idx: int = -1,
    by_frequency: bool = False,
    sparse: bool = False,
) -> Tensor:
    rows = ops.take(table, ids, axis=0)
    if padding_idx < 0:
        return rows
    return ops.where(ops.expand_dims(ids == padding_idx, -1), ops.stop_gradient(rows), rows)


def embedding_bag(
    table: Tensor,
    ids: Tensor,
    offsets: Tensor,
    by_frequency: bool = False,
    mode: int = 0,
    sparse: bool = False,
    weights: Tensor = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> list[Tensor]:
    """Bags of equal size, as PyTorch makes them of a matrix of ids."""
    bags = (ops.shape(offsets)[0] - include_last_offset, -1)
    rows = ops.take(table, ops.reshape(ids, bags), axis=0)
    if weights is None:
        return [(ops.sum, ops.mean, ops.max)[mode](rows, axis=1)]
    return [ops.einsum("nk,nkv->nv", ops.reshape(weights, bags), rows)]
