"""A pass forward and back through the blocks, cut down to a few numbers and samples for each.

It works on tensors alone, so it can be one compiled program. `health` reads what it gives.
"""

import functools
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from ffn_lab.probes import measures
from ffn_lab.probes.analysis import losses
from ffn_lab.probes.hidden import Hidden
from ffn_lab.probes.taps import Anatomy, Tap

Summary = dict[str, Any]
EDGES = np.arange(-4, 5, dtype=np.float32)  # Between the ranges of a unit's pre-activation.
_FAR = 30.0  # Where a bounded activation has levelled off.


def of(anatomy: Anatomy, x: Any, labels: Any) -> tuple[list[Summary], tf.Tensor]:
    """One for each block, and the class that the model predicts for each label."""
    variables = anatomy.core.trainable_variables
    with tf.GradientTape() as tape:
        stream = anatomy.stem(x)
        taps = list(anatomy.taps(stream))
        logits = anatomy.head(taps[-1].output if taps else stream)
        loss = tf.reduce_mean(losses(logits, labels))
    gradients = tape.gradient(loss, [v.value for v in variables], unconnected_gradients="zero")
    squares = {id(v): _squares(gradient) for v, gradient in zip(variables, gradients, strict=True)}
    found = []
    for tap in taps:
        found.append(_of_block(anatomy, tap, x.shape[0]))
        if own := [squares[id(variable)] for variable in tap.block.layer.trainable_variables]:
            found[-1]["gradient_norm"] = tf.sqrt(tf.add_n(own))
    return found, tf.zeros(0) if anatomy.reads_text else tf.argmax(logits, -1)


def flat(activate: Callable[[Any], Any], pre: Any) -> tf.Tensor:
    """Where a bounded activation has levelled off. One like ReLU is off, but never saturated."""
    # A layer may have a weight for each unit.
    units = pre.shape[-1] if isinstance(activate, keras.Layer) else 1
    line = tf.constant(np.linspace([-_FAR] * units, [_FAR] * units, 601), pre.dtype)
    slopes = tf.reduce_max(_slopes(activate, line), 1)
    threshold = measures.FLAT * tf.reduce_max(slopes)
    is_bounded = tf.maximum(slopes[0], slopes[-1]) < threshold
    return is_bounded & (_slopes(activate, tf.convert_to_tensor(pre)) < threshold)


def _of_block(anatomy: Anatomy, tap: Tap, examples: int) -> Summary:
    typical = functools.partial(anatomy.typical, examples=examples)
    entering, output = (typical(anatomy.merged(stream)) for stream in (tap.input, tap.output))
    found = {
        "stream_rms": _rms(output),
        "varying_rms": _rms(output - tf.reduce_mean(output, 0)),
        "rows": _sample(_rows(output), measures.MAX_ROWS),
        "logged": [{name: _mean(value)} for name, value in tap.notes.values],
    }
    if tap.added is not None:
        found |= {"added_rms": _rms(typical(tap.added)), "input_rms": _rms(entering)}
    if tap.hidden:
        pre, post = (_rows(typical(values)) for values in tap.hidden[:2])
        found |= _of_units(Hidden(pre, post, tap.hidden.activate))
    for routing in tap.notes.routings[:1]:
        entropies = -tf.reduce_sum(tf.math.xlogy(routing.chances, routing.chances), 1)
        found |= {"counts": routing.counts, "entropy": _mean(entropies)}
    return found


def _of_units(units: Hidden) -> Summary:
    pre, post, activate = units
    found = {
        "pre_activation": _sample(tf.reshape(pre, [-1]), measures.MAX_VALUES),
        "post_activation": _sample(tf.reshape(post, [-1]), measures.MAX_VALUES),
        "dead_share": _mean(tf.reduce_all(tf.abs(post) < measures.SILENT, 0)),
    }
    if activate:
        found["flat_shares"] = _mean(flat(activate, pre), 0)
    elif pre.shape == post.shape:
        found["shares_below"] = _mean(pre < EDGES[:, None, None], 1)
    return found


def _slopes(activate: Callable[[Any], Any], x: tf.Tensor) -> tf.Tensor:
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = activate(x)
    return tf.abs(tape.gradient(y, x, unconnected_gradients="zero"))


def _squares(x: Any) -> tf.Tensor:
    """In float64, since a model that has overflowed is measured too."""
    return tf.reduce_sum(tf.square(tf.cast(tf.convert_to_tensor(x), tf.float64)))


def _rms(x: tf.Tensor) -> tf.Tensor:
    return tf.sqrt(_squares(x) / x.shape.num_elements())


def _mean(x: Any, axis: int | None = None) -> tf.Tensor:
    return tf.reduce_mean(tf.cast(x, tf.float64), axis)


def _rows(x: tf.Tensor) -> tf.Tensor:
    return tf.reshape(x, (-1, x.shape[-1]))


def _sample(x: tf.Tensor, most: int) -> tf.Tensor:
    return tf.gather(x, measures.sampled(x.shape[0], most))
