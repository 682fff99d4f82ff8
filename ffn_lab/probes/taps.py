"""Runs a model block by block, uncompiled, and keeps what passes through each."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import keras
import numpy as np
import tensorflow as tf

from ffn_lab.layers import MixerBlock, Residual
from ffn_lab.layers.feedforward import HiddenLayer
from ffn_lab.models import builder


@dataclass(frozen=True)
class Block:
    """One branch with its wrapper. A Mixer's block counts as two."""

    number: int
    kind: str  # feedforward or token_mixing
    layer: keras.Layer

    @property
    def branch(self) -> keras.Layer:
        return self.layer.branch if isinstance(self.layer, Residual) else self.layer


@dataclass(frozen=True)
class Tap:
    """A block's tensors. Hidden ones are (examples × rows, units), or None if it has none."""

    block: Block
    input: tf.Tensor
    output: tf.Tensor
    added: tf.Tensor | None
    pre: tf.Tensor | None
    post: tf.Tensor | None
    activate: Callable[[Any], Any] | None


class Anatomy:
    """A core as its stem, blocks and head."""

    def __init__(self, core: keras.Model) -> None:
        self.core = core
        self._stem, layers, self._head = (
            [layer for layer in core.layers[1:] if builder.part_of(layer) == part]
            for part in ("stem", "blocks", "head")
        )
        self.blocks = [
            Block(number, _kind(piece), piece)
            for number, layer in enumerate(layers, 1)
            for piece in (
                [layer.tokens, layer.channels] if isinstance(layer, MixerBlock) else [layer]
            )
        ]

    def stem(self, x: np.ndarray) -> tf.Tensor:
        return _through(self._stem, tf.convert_to_tensor(x))

    def rest(self, x: tf.Tensor, start: int) -> tf.Tensor:
        """The logits, for a stream that enters at `blocks[start]`."""
        return _through([*(block.layer for block in self.blocks[start:]), *self._head], x)

    def head(self, x: tf.Tensor) -> tf.Tensor:
        return self.rest(x, len(self.blocks))

    def taps(self, x: tf.Tensor) -> Iterator[Tap]:
        """Each block in turn, from the stem's output."""
        for block in self.blocks:
            tap = _tap(block, x)
            x = tap.output
            yield tap


def _through(layers: list[keras.Layer], x: tf.Tensor) -> tf.Tensor:
    for layer in layers:
        x = layer(x)
    return x


def _kind(piece: keras.Layer) -> str:
    return "feedforward" if builder.is_feedforward(piece) else "token_mixing"


def _tap(block: Block, x: tf.Tensor) -> Tap:
    """The hidden units are what the first Dense layer gives and the last one takes.

    That holds for the lab's blocks, and lets a user's be probed with no help from it.
    """
    dense_calls: list[tuple[Any, tf.Tensor, tf.Tensor]] = []
    branch_calls: list[tuple[Any, tf.Tensor, tf.Tensor]] = []
    with contextlib.ExitStack() as stack:
        for layer in block.branch._flatten_layers():
            if isinstance(layer, keras.layers.Dense):
                stack.enter_context(_recording(layer, "call", dense_calls))
        if isinstance(block.layer, Residual):
            stack.enter_context(_recording(block.layer, "contribution", branch_calls))
        output = block.layer(x)
    pre = post = activate = None
    if len(dense_calls) > 1 or isinstance(block.layer, HiddenLayer):
        first, entering, pre = dense_calls[0]
        post = output if isinstance(block.layer, HiddenLayer) else dense_calls[-1][1]
        activate = getattr(block.branch, "activate", None)
        if first.activation is not keras.activations.linear:
            pre = tf.matmul(entering, first.kernel) + (first.bias if first.use_bias else 0)
            activate = first.activation
        pre, post = (tf.reshape(hidden, (-1, hidden.shape[-1])) for hidden in (pre, post))
    added = branch_calls[0][2] if branch_calls else None
    return Tap(block, x, output, added, pre, post, activate)


def _recording(layer: keras.Layer, method: str, calls: list[Any]) -> Any:
    original = getattr(layer, method)

    def recorded(x: tf.Tensor, *args: Any, **kwargs: Any) -> tf.Tensor:
        y = original(x, *args, **kwargs)
        calls.append((layer, x, y))
        return y

    return mock.patch.dict(layer.__dict__, {method: recorded})
