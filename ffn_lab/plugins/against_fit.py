"""Finds what a Keras layer does that the lab's step would drop, by watching one call of it."""

import gc
import weakref
from collections.abc import Iterator
from typing import Any
from unittest import mock

import keras
import tensorflow as tf

from ffn_lab.backend import private
from ffn_lab.layers import parts
from ffn_lab.models.tracing import OF_SHAPES
from ffn_lab.plugins.specimen import Specimen
from ffn_lab.system import plugins
from ffn_lab.system.plugins import Line

_AS_A_WEIGHT = "Make it with add_weight, or in a layer that the block holds as an attribute"
_FOREIGN = f"it {{}} a variable that is none of the block's weights. {_AS_A_WEIGHT}"
_KEPT = (
    "it hands on a tensor with its gradient, as it would an auxiliary loss, and nothing would add "
    "that to the loss. Give a loss to self.add_loss, put a tensor for later use in the argument "
    "`shared`, or keep it with ops.stop_gradient"
)
_WRITING = ("Assign", "ResourceScatter", "ResourceStridedSliceAssign")


def faults(part: Specimen) -> Iterator[tuple[str, Line | None]]:
    for weight in part.layer.trainable_variables:
        if weight.overwrite_with_gradient:
            line = getattr(weight.value, "made_at", None)
            yield "the lab's optimizers do not support overwrite_with_gradient", line
    weights, batch = part.weights(), part.batch(2)
    x, own = tf.constant(batch.x), set(map(id, part.layer.variables))
    # By their ids, the tensors that a gradient would reach.
    moving = weakref.WeakValueDictionary({id(tensor): tensor for tensor in (x, *weights)})
    made: list[tuple[weakref.ref[tf.Tensor], Line]] = []
    found: list[tuple[str, Line | None]] = []
    read: dict[int, Line | None] = {}

    def see(kind: str, inputs: Any, outputs: Any) -> None:
        for handle in (t for t in inputs if getattr(t, "dtype", None) == tf.resource):
            read[id(handle)] = line = plugins.running()
            found.extend([(_FOREIGN.format("changes"), line)] if kind.startswith(_WRITING) else [])
        if kind not in (*OF_SHAPES, "StopGradient") and any(id(t) in moving for t in inputs):
            moving.update(floats := {id(y): y for y in outputs if y.dtype.is_floating})
            if line := plugins.running():
                made.extend((weakref.ref(y), line) for y in floats.values())

    def assign(scope: Any, update: Any, usual: Any = keras.StatelessScope.add_update) -> None:
        if id(update[0]) not in own:
            cause = _FOREIGN.format("changes") + ". To watch a number, give it to log_value"
            found.append((cause, plugins.running()))
        usual(scope, update)

    with (
        tf.GradientTape(persistent=True) as tape,
        private.watching_operations(see),
        mock.patch.object(keras.StatelessScope, "add_update", assign),
    ):
        tape.watch([x, *weights])
        loss = part.loss(weights, batch._replace(x=x))
    yield from found
    frozen = {id(variable.value) for variable in part.layer.variables}
    for variable in tape.watched_variables():
        if id(variable) not in frozen:
            line = read.get(id(variable.handle)) or getattr(variable, "made_at", None)
            yield _FOREIGN.format("would never train"), line
    for layer in (part.layer, *parts.descendants(part.layer)):
        vars(layer).update(_only_watched(layer, tape, loss))
    del tape, loss
    if any(ref() is not None for ref, _ in made):
        gc.collect()  # It is slow, and needed only if something seems to be kept.
        lines = [line for ref, line in made if ref() is not None]
        yield from ((_KEPT, line) for line in lines[-1:])


def _only_watched(layer: keras.Layer, tape: tf.GradientTape, loss: tf.Tensor) -> dict[str, Any]:
    """Without their gradients, the steps towards the loss that it keeps for a look."""
    return {
        name: tf.stop_gradient(value)
        for name, value in vars(layer).items()
        if isinstance(value, tf.Tensor) and not tf.is_symbolic_tensor(value)
        if value.dtype.is_floating and tape.gradient(loss, value) is not None
        if not plugins.is_read_by_a_method(layer, name, besides="call")
    }
