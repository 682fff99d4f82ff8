"""Matrices that are fused in one weight, as a gate and an up projection often are."""

from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from ffn_lab.models.tracing import OF_SHAPES

SHIFTS = ("AddV2", "Add", "Sub", "BiasAdd")
_PASSING = (*SHIFTS, "Reshape", "Squeeze", "Identity", "Cast")
_CUTS = ("Split", "SplitV", "StridedSlice", "Slice", "Unpack")


class Cut(NamedTuple):
    """The pieces take turns along the outputs, and each has `run` of them in a row."""

    parts: int
    run: int


WHOLE = Cut(1, 0)


def of(product: tf.Tensor) -> Cut:
    """Its equal pieces, if cutting it up is all that happens to it."""
    way = way_from(product)
    is_turned = [each.type for each in readers(way[-1])] == ["Transpose"]
    if is_turned:  # As queries, keys and values often are.
        way += way_from(readers(way[-1])[0].outputs[0])
    cuts, total = readers(way[-1]), product.shape.num_elements()
    sizes = [piece.shape.num_elements() for each in cuts for piece in each.outputs]
    if any(each.type not in _CUTS for each in cuts) or len(set(sizes)) != 1 or None in sizes:
        return WHOLE
    if sum(sizes) != total or len(sizes) == 1 or (is_turned and len(sizes) != 3):
        return WHOLE
    places = np.arange(total).reshape(product.shape)
    for tensor in way[1:]:
        order = tf.get_static_value(tensor.op.inputs[1]) if tensor.op.type == "Transpose" else None
        places = places.reshape(tensor.shape) if order is None else places.transpose(order)
    return Cut(len(sizes), _second_piece(cuts[0], places, len(sizes)))


def apart(matrices: Any, cut: Cut) -> list[tf.Tensor]:
    """Each piece of (matrices, fan-in, fan-out)."""
    if cut == WHOLE:
        return [matrices]
    inputs, outputs = matrices.shape[1:]
    turns = tf.reshape(matrices, (-1, inputs, outputs // (cut.parts * cut.run), *cut))
    return [tf.reshape(x, (-1, inputs, outputs // cut.parts)) for x in tf.unstack(turns, axis=3)]


def joined(pieces: list[Any], cut: Cut) -> tf.Tensor:
    """The inverse of `apart`."""
    if cut == WHOLE:
        return pieces[0]
    inputs, outputs = pieces[0].shape[1:]
    turns = [tf.reshape(piece, (-1, inputs, outputs // cut.run, cut.run)) for piece in pieces]
    return tf.reshape(tf.stack(turns, 3), (-1, inputs, outputs * cut.parts))


def fitted(cut: Cut, outputs: int) -> Cut:
    """To a matrix with so many. Pieces whose order is unclear are taken to lie side by side."""
    if cut == WHOLE or outputs % cut.parts:
        return WHOLE
    fits = cut.run and outputs % (cut.parts * cut.run) == 0
    return cut if fits else Cut(cut.parts, outputs // cut.parts)


def readers(tensor: tf.Tensor) -> list[tf.Operation]:
    return [each for each in tensor.consumers() if each.type not in OF_SHAPES]


def way_from(tensor: tf.Tensor) -> list[tf.Tensor]:
    """A product, and what its bias and its changes of shape make of it."""
    found = readers(tensor)
    is_passed = len(found) == 1 and found[0].type in _PASSING
    return [tensor, *(way_from(found[0].outputs[0]) if is_passed else ())]


def _second_piece(cut: tf.Operation, places: np.ndarray, parts: int) -> int:
    """Where it starts. `places` has the first place of each value that is cut."""
    piece = [*cut.outputs[0].shape, None]
    axis = next(at for at, size in enumerate(places.shape) if size != piece[at])
    axis = cut.get_attr("axis") if cut.type == "Unpack" else axis
    steps = tf.get_static_value(cut.inputs[3]) if cut.type == "StridedSlice" else None
    is_strided = steps is not None and steps.max() > 1
    return int(places.take(1 if is_strided else places.shape[axis] // parts, axis).flat[0])
