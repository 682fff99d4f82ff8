"""One part of a model, run alone on a made-up batch. Every check of a plug-in goes through this."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from ffn_lab.backend import sharing
from ffn_lab.backend.tensors import Shape, Tensor
from ffn_lab.config import Config
from ffn_lab.layers import parts, registry
from ffn_lab.models import alone, params, passes
from ffn_lab.store.spec import DataSpec
from ffn_lab.system import plugins
from ffn_lab.system.plugins import Line

Weights = list[tf.Tensor]


class Batch(NamedTuple):
    x: np.ndarray
    ids: np.ndarray


class Step(NamedTuple):
    """One operation of the user's code."""

    line: Line
    output: np.ndarray
    gradients: list[tf.Tensor]  # Of its inputs.


class _Stack(keras.layers.Layer):
    """A model's blocks together. Only they show what a rule or a shared tensor does."""

    def __init__(self, layers: list[keras.Layer]) -> None:
        super().__init__(name="stack")
        self.inner = layers
        self.wants_tokens = any(map(registry.reads_tokens, layers))
        self.built = True

    def call(self, x: Tensor, tokens: Tensor = None, training: bool = False) -> Tensor:
        with sharing.among(sharing.Passed()):
            for layer in self.inner:
                x = layer(x, **registry.tokens_for(layer, tokens))
        return x


@dataclass(frozen=True)
class Specimen:
    """A part of any kind, from Keras or PyTorch, with the weights that it has now.

    Running it changes none of its weights and buffers.
    """

    layer: keras.Layer
    shape: Shape  # Of one example.
    core: keras.Model
    config: Config
    spec: DataSpec
    number: int = 0  # Among its model's specimens.
    is_trained: bool = False

    @property
    def is_a_stack(self) -> bool:
        return isinstance(self.layer, _Stack)

    @property
    def from_pytorch(self) -> list[keras.Layer]:
        """It may be a module, or a block whose activation is one."""
        return [*filter(registry.is_from_pytorch, (self.layer, *parts.descendants(self.layer)))]

    @property
    def vocabulary(self) -> int:
        return len(self.spec.classes) if self.spec.tokens else 0

    def batch(self, examples: int, seed: int = 0, longest: int = 64) -> Batch:
        random = np.random.default_rng(seed)
        sizes = (min(self.shape[0], longest), *self.shape[1:]) if self.spec.tokens else self.shape
        x = random.normal(size=(examples, *sizes)).astype(np.float32)
        ids = random.integers(self.vocabulary or 1, size=x.shape[:-1], dtype=np.int32)
        ids.flat[0] = max(0, self.vocabulary - 1)  # A table that is too short for it then fails.
        return Batch(x, ids)

    def weights(self, noise: float = 0.0) -> Weights:
        """Without noise, a weight that is zero hides what lies behind it. Trained ones get none."""
        random, noise = np.random.default_rng(0), 0 if self.is_trained else noise
        return [
            tf.constant(weight.numpy() + random.normal(0, noise, weight.shape), weight.dtype)
            for weight in self.layer.trainable_variables
        ]

    def run(self, weights: Weights, batch: Batch, training: bool) -> tuple[tf.Tensor, list[Any]]:
        """Its output, and the losses that it adds."""
        done = self.whole_pass(weights, batch, training)
        return tf.cast(done.outputs, tf.float32), done.losses

    def whole_pass(self, weights: Weights, batch: Batch, training: bool) -> passes.Pass:
        x, ids = map(tf.convert_to_tensor, batch)
        state = [variable.value for variable in self.layer.non_trainable_variables]
        tokens = registry.tokens_for(self.layer, ids)
        with alone.running(self.layer, x.shape):
            return passes.run(self.layer, weights, state, x, training=training, **tokens)

    def loss(self, weights: Weights, batch: Batch, training: bool = True) -> tf.Tensor:
        y, losses = self.run(weights, batch, training)
        return tf.reduce_sum(y * y) + sum(losses)

    def gradients(self, weights: Weights, batch: Batch) -> list[tf.Tensor]:
        """For the input, and then for each weight."""
        sources = [tf.convert_to_tensor(batch.x), *weights]
        with tf.GradientTape() as tape:
            tape.watch(sources)
            loss = self.loss(weights, batch._replace(x=sources[0]))
        return [*map(tf.convert_to_tensor, tape.gradient(loss, sources, None, "zero"))]

    def steps(self, weights: Weights, batch: Batch, training: bool = True) -> list[Step]:
        lines: list[Line] = []

        @tf.function(autograph=False)
        def values(weights: Weights, batch: Batch) -> list[Any]:
            loss, found = self.loss(weights, batch, training), []
            for op in loss.graph.get_operations():
                is_numeric = op.inputs and op.outputs and op.outputs[0].dtype.is_floating
                if is_numeric and (line := in_plugin(op.traceback)):
                    lines.append(line)
                    gradients = tf.gradients(loss, [x for x in op.inputs if x.dtype.is_floating])
                    dense = [tf.convert_to_tensor(each) for each in gradients if each is not None]
                    found.append((tf.cast(op.outputs[0], tf.float32), dense))
            return found

        found = values(weights, batch)
        return [
            Step(line, y.numpy(), inputs) for line, (y, inputs) in zip(lines, found, strict=True)
        ]


def of(core: keras.Model, config: Config, spec: DataSpec) -> list[Specimen]:
    """The parts that run a user's code, or else the lab's own blocks."""
    kinds, found = {kind for kind, _ in config.model.plugin_parts}, []
    for layer in core.layers[2:]:
        for part, shape in params.parts_of(layer, params.input_shape(core, layer)):
            activates = any(hasattr(p, "activate") for p in (part, *parts.descendants(part)))
            if parts.holds_plugin(part) or (activates and (not kinds or "activation" in kinds)):
                found.append((part, shape))
    if "residual" in kinds or any(parts.shares(part) for part, _ in found):
        around = ("stem_streams", "head_streams", "head_norm")
        layers = [f for f in core.layers[1:] if params.part_of(f) == "blocks" or f.name in around]
        found.append((_Stack(layers), params.input_shape(core, layers[0])))
    return [
        Specimen(part, shape[1:], core, config, spec, number)
        for number, (part, shape) in enumerate(found)
    ]


def in_plugin(frames: Any) -> Line | None:
    return plugins.innermost((frame.filename, frame.lineno) for frame in frames)
