"""Runs a model block by block, uncompiled, and keeps what passes through each."""

from collections.abc import Iterator
from dataclasses import dataclass

import keras
import numpy as np
import tensorflow as tf

from ffn_lab.layers import MixerBlock, Residual
from ffn_lab.models import builder
from ffn_lab.probes import hidden
from ffn_lab.probes.hidden import Hidden
from ffn_lab.records.run import BlockKind


@dataclass(frozen=True)
class Block:
    """One branch with its wrapper. A Mixer's block counts as two."""

    number: int
    kind: BlockKind
    layer: keras.Layer

    @property
    def branch(self) -> keras.Layer:
        return self.layer.branch if isinstance(self.layer, Residual) else self.layer


@dataclass(frozen=True)
class Tap:
    """A block's tensors."""

    block: Block
    input: tf.Tensor
    output: tf.Tensor
    added: tf.Tensor | None
    hidden: Hidden | None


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


def _kind(piece: keras.Layer) -> BlockKind:
    return "feedforward" if builder.is_feedforward(piece) else "token_mixing"


def _tap(block: Block, x: tf.Tensor) -> Tap:
    layer = block.layer
    if not isinstance(layer, Residual):
        return Tap(block, x, layer(x), None, hidden.of(layer, x))
    added = layer.contribution(x)
    return Tap(
        block, x, layer.join(x, added), added, hidden.of(layer.branch, layer.branch_input(x))
    )
