"""Runs a model block by block, and keeps what passes through each."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from ffn_lab.backend import notes, sharing
from ffn_lab.backend.notes import Notes
from ffn_lab.backend.sharing import Passed
from ffn_lab.layers import Residual, registry
from ffn_lab.layers.backbone import EmbeddingShortcut, LogitCap, SumStreams
from ffn_lab.layers.tokens import TokenEmbedding
from ffn_lab.models import builder, params
from ffn_lab.probes import hidden
from ffn_lab.probes.hidden import Hidden
from ffn_lab.store.run import BlockKind


@dataclass(frozen=True, eq=False)
class Block:
    """One branch with its wrapper. A Mixer's block counts as two."""

    number: int
    kind: BlockKind
    layer: keras.Layer
    is_parallel: bool = False  # Whether it reads the input of the block before it.
    shortcut: EmbeddingShortcut | None = None  # It mixes the stream before the block reads it.

    @property
    def branch(self) -> keras.Layer:
        return self.layer.branch if isinstance(self.layer, Residual) else self.layer

    def entered(self, stream: tf.Tensor) -> tf.Tensor:
        return self.shortcut(stream) if self.shortcut else stream


@dataclass(frozen=True)
class Tap:
    """A block's tensors."""

    block: Block
    input: tf.Tensor
    output: tf.Tensor
    read: tf.Tensor  # By its branch, after any norm.
    written: tf.Tensor  # By its branch.
    added: tf.Tensor | None
    hidden: Hidden | None
    notes: Notes
    tokens: tf.Tensor | None  # Their ids.
    passed: Passed  # By the earlier layers, to its branch.

    def hidden_gradient(self, of_output: tf.Tensor) -> tf.Tensor:
        with sharing.among(self.passed.copy()):
            return hidden.gradient(self.block.branch, self.read, of_output, self.tokens)


class Anatomy:
    """A core as its stem, blocks and head."""

    def __init__(self, core: keras.Model) -> None:
        self.core = core
        self.reads_text = isinstance(core.layers[1], TokenEmbedding)
        self.tokens: tf.Tensor | None = None  # Those of the latest inputs, which a block may read.
        self._passed = {0: Passed()}  # To each block on those inputs, by the earlier ones.
        self._latest = Passed()  # By the blocks that ran last, to the head.
        self._stem, layers, self._head = (
            [layer for layer in core.layers[1:] if params.part_of(layer) == part]
            for part in ("stem", "blocks", "head")
        )
        self.blocks = [
            Block(
                builder.layer_index(layer.name) + 1,
                _kind(piece),
                piece,
                bool(half and layer.parallel),
                before if isinstance(before, EmbeddingShortcut) and not half else None,
            )
            for before, layer in itertools.pairwise([None, *layers])
            if layer and not isinstance(layer, EmbeddingShortcut)
            for half, piece in enumerate(builder.pieces(layer))
        ]

    def stem(self, x: np.ndarray) -> tf.Tensor:
        """The streams that are given to the other methods must come from the latest inputs."""
        inputs = tf.convert_to_tensor(x)
        self.tokens, self._passed = inputs if self.reads_text else None, {0: Passed()}
        return _through(self._stem, inputs)

    def merged(self, stream: tf.Tensor) -> tf.Tensor:
        """The mean of a residual rule's streams."""
        return tf.reduce_mean(stream, -2) if isinstance(self._head[0], SumStreams) else stream

    def typical(self, values: Any, examples: int) -> tf.Tensor:
        """As (example, row, channel), without a text's first token.

        Trained language models park their attention there. Its activations are many times the size
        of the others whatever the token is, and would swamp every measure of them.
        """
        rows = tf.reshape(values, (examples, -1, values.shape[-1]))
        return rows[:, 1:] if self.reads_text and rows.shape[1] > 1 else rows

    def streams(
        self, x: tf.Tensor, start: int = 0, without: int | None = None
    ) -> Iterator[tf.Tensor]:
        """The stream after each block from `blocks[start]` on.

        `blocks[without]` adds nothing to it, but still shares what later blocks read.
        """
        before, passed = x, self._passed[start].copy()
        for index, block in enumerate(self.blocks[start:], start):
            with sharing.among(passed):
                if block.is_parallel:
                    after = x + block.layer.contribution(before, tokens=self.tokens)
                else:
                    before = x = block.entered(x)
                    after = block.layer(x, **registry.tokens_for(block.layer, self.tokens))
            self._passed |= {index + 1: passed.copy()} if without is None else {}
            self._latest = passed
            yield (x := x if index == without else after)

    def every_stream(self, x: np.ndarray) -> Iterator[tf.Tensor]:
        """After the stem, and after each block."""
        yield (first := self.stem(x))
        yield from self.streams(first)

    def entering(self, x: np.ndarray, index: int) -> tf.Tensor:
        """The stream that `blocks[index]` reads, for these inputs of the model."""
        place = index - 1 if self.blocks[index].is_parallel else index
        stream = next(itertools.islice(self.every_stream(x), place, None))
        with sharing.among(self._passed[place].copy()):
            return self.blocks[place].entered(stream)

    def rest(self, x: tf.Tensor, start: int, without: int | None = None) -> tf.Tensor:
        """The logits, for a stream that enters at `blocks[start]`."""
        for stream in self.streams(x, start, without):
            x = stream
        return self.head(x)

    def head(self, x: tf.Tensor) -> tf.Tensor:
        with sharing.among(self._latest.copy()):
            return _through(self._head, x)

    def uncapped_head(self, x: tf.Tensor) -> tf.Tensor:
        """For one stream."""
        with sharing.among(self._latest.copy()):
            return _through([f for f in self._head if not isinstance(f, LogitCap | SumStreams)], x)

    def taps(self, x: tf.Tensor) -> Iterator[Tap]:
        """Each block in turn, from the stem's output."""
        before, passed = x, Passed()
        for index, block in enumerate(self.blocks):
            with sharing.among(passed):
                x = block.entered(x)
                tap = _tap(block, before if block.is_parallel else x, x, self.tokens, passed)
            self._passed[index + 1] = self._latest = passed.copy()
            before, x = x, tap.output
            yield tap


def _through(layers: list[keras.Layer], x: tf.Tensor) -> tf.Tensor:
    for layer in layers:
        x = layer(x)
    return x


def _kind(piece: keras.Layer) -> BlockKind:
    return "feedforward" if builder.is_feedforward(piece) else "token_mixing"


def _tap(
    block: Block, x: tf.Tensor, stream: tf.Tensor, tokens: tf.Tensor | None, passed: Passed
) -> Tap:
    layer, added = block.layer, None
    with notes.taking(Notes()) as noted:
        read = layer.branch_input(x) if isinstance(layer, Residual) else x
        passed = passed.copy()
        output = written = block.branch(read, **registry.tokens_for(block.branch, tokens))
        if isinstance(layer, Residual):
            added = layer.finish(written)
            output = stream + added if block.is_parallel else layer.join(x, added)
    with sharing.among(passed.copy()):
        units = hidden.of(block.branch, read, tokens)
    return Tap(block, x, output, read, written, added, units, noted, tokens, passed)
