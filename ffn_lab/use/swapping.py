"""Fits a block that was swapped in to what the old layer does on the training split."""

import math
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from ffn_lab.config import Config
from ffn_lab.data import splits
from ffn_lab.data.dataset import Dataset
from ffn_lab.layers import registry
from ffn_lab.models import builder
from ffn_lab.probes.taps import Anatomy
from ffn_lab.runs.trained import Trained
from ffn_lab.system.console import say
from ffn_lab.training import imitation
from ffn_lab.training.cluster import Cluster

_MAX_ROWS = 2**16  # Tokens, or examples that have none.
_MAX_VALUES = 2**26


class _WithTokens(keras.layers.Layer):
    """The last channel of its input holds the token ids, for a branch that reads them."""

    def __init__(self, branch: keras.Layer) -> None:
        super().__init__(name="with_tokens")
        self.branch = branch

    def call(self, x: Any) -> Any:
        return self.branch(x[..., :-1], tokens=keras.ops.cast(x[..., -1], "int32"))


def fit(
    before: Trained, after: Trained, layer: int, data: Dataset, config: Config, devices: Cluster
) -> float:
    """The error that is left. The inputs come from the edited model, as they will from now on."""
    old, new = (builder.feedforwards(trained.core)[layer] for trained in (before, after))
    anatomy, sampler = Anatomy(after.core), after.sampler()
    index = [block.layer for block in anatomy.blocks].index(new)
    shape = next(row.output_shape for row in sampler.cost.layers if row.part == "blocks")
    rows = min(_MAX_ROWS, (config.train.steps or 0) * config.train.batch_size)
    largest = max(math.prod(shape), math.prod(after.spec.input_shape))
    count = max(2, min(rows // math.prod(shape[:-1]), _MAX_VALUES // largest, data.epoch))

    def recorded() -> Iterator[tuple[np.ndarray, ...]]:
        for x, _ in sampler.all_of(splits.sample(data.train, count)).batches():
            stream = anatomy.entering(x, index)
            read = old.branch_input(stream)
            written = old.branch(read, **registry.tokens_for(old.branch, anatomy.tokens))
            if new.wants_tokens:
                read = keras.ops.concatenate([read, keras.ops.cast(x[..., None], "float32")], -1)
            # Later blocks read the stream through a norm, so an error counts against its token's
            # size. Otherwise a language model's outsized first token would take up the whole fit.
            size = np.sqrt(np.square(stream + old.finish(written)).mean(-1, keepdims=True))
            yield read.numpy(), written.numpy(), 1 / (size + 1e-6)

    say(f"Recording what layer {layer} does on the training split...")
    inputs, targets, weights = map(np.concatenate, zip(*recorded(), strict=True))
    label = f"Fitting layer {layer}"
    branch = _WithTokens(new.branch) if new.wants_tokens else new.branch
    return imitation.fit(branch, inputs, targets, weights, config, devices, label)
