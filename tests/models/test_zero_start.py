"""Under `model.zero_branch`, a block starts by adding nothing and can learn, or is known not to."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import ops

from ffn_lab import layers
from ffn_lab.config import Config
from ffn_lab.models import builder
from ffn_lab.plugins import checks
from ffn_lab.system.names import CATALOGUE
from tests.models.plugged import TEXT, Block, config


def _rms(z):
    return z * ops.rsqrt(ops.mean(z * z, -1, keepdims=True) + 1e-6)


def _rounded(w):
    return w + ops.stop_gradient(ops.round(9 * w) / 9 - w)


# What follows the hidden units h, and the weights that then start at zero.
ENDINGS = {
    "plain": (lambda b, x, h: b.a(h), {"a"}),
    "bias of one": (lambda b, x, h: b.biased(h), {"biased"}),
    "scaled": (lambda b, x, h: b.gain * b.a(h) / 2, {"a"}),
    "layer norm": (lambda b, x, h: b.layer_norm(b.a(h)), {"layer_norm"}),
    "own norm": (lambda b, x, h: _rms(b.a(h)) * b.gain, {"gain"}),
    "norm before": (lambda b, x, h: b.a(b.layer_norm(h)), {"a"}),
    "tanh": (lambda b, x, h: ops.tanh(b.a(h)), {"a"}),
    "silu": (lambda b, x, h: ops.silu(b.a(h)), {"a"}),
    "clipped": (lambda b, x, h: ops.clip(b.a(h), -1, 1), {"a"}),
    "gated": (lambda b, x, h: b.a(h) * ops.sigmoid(b.b(x)), {"a"}),
    "two paths": (lambda b, x, h: sum([b.a(h), b.b(x)]), {"a", "b"}),
    "two in a row": (lambda b, x, h: b.a(b.b(h)), {"a"}),
    "chosen": (lambda b, x, h: ops.where(x > 0, b.a(h), 0.0), {"a"}),
    "halves": (lambda b, x, h: ops.concatenate([b.a(h)[..., :8], b.b(h)[..., 8:]], -1), {"a", "b"}),
    "table": (lambda b, x, h: b.table(ops.argmax(x, -1)) * ops.softmax(b.a(h)), {"table"}),
    "gate at zero": (lambda b, x, h: b.shut * b.a(h), {"shut"}),
    "path at zero": (lambda b, x, h: b.a(h) + b.b(ops.tanh(b.zeroed(x))), {"a", "zeroed"}),
    "batch norm": (lambda b, x, h: b.batch_norm(b.a(h)), {"batch_norm"}),
    "weight norm": (lambda b, x, h: ops.matmul(h, _rms(b.matrix) * b.gain), {"gain"}),
    "rounded matrix": (lambda b, x, h: ops.matmul(h, _rounded(b.matrix)), {"matrix"}),
    "path not chosen": (lambda b, x, h: ops.where(x < 99, b.a(h), b.b(h)), {"a", "b"}),
    "norm without gain": (lambda b, x, h: _rms(b.a(h)), None),
    "relu": (lambda b, x, h: ops.relu(b.a(h)), None),
    "square": (lambda b, x, h: (z := b.a(h)) * z, None),
    "threshold": (lambda b, x, h: ops.where((z := b.a(h)) > 0, z, 0.0), None),
    "path with a threshold": (lambda b, x, h: b.a(h) + ops.hard_shrink(b.b(x)), None),
    "normed matrix": (lambda b, x, h: ops.matmul(h, _rms(b.matrix)), None),
    "own skip": (lambda b, x, h: x + b.a(h), None),
    "tied": (lambda b, x, h: ops.matmul(h, ops.transpose(b.up.kernel)), None),
}


@layers.register_block("ending")
class Ending(Block):
    def __init__(self, hidden, case, **kwargs):
        super().__init__(hidden, **kwargs)
        self.case = case

    def build(self, shape):
        width, used = shape[-1], ENDINGS[self.case][0].__code__.co_names
        self.up = keras.layers.Dense(self.hidden, "relu")
        makers = {
            "a": lambda: keras.layers.Dense(width),
            "b": lambda: keras.layers.Dense(width),
            "biased": lambda: keras.layers.Dense(width, bias_initializer="ones"),
            "zeroed": lambda: keras.layers.Dense(width, kernel_initializer="zeros"),
            "layer_norm": lambda: keras.layers.LayerNormalization(),
            "batch_norm": lambda: keras.layers.BatchNormalization(),
            "matrix": lambda: self.add_weight((self.hidden, width)),
            "table": lambda: keras.layers.Embedding(width, width),
            "gain": lambda: self.add_weight((width,), "ones"),
            "shut": lambda: self.add_weight((), "zeros"),
        }
        self.names = [name for name in makers if name in used]
        for name in self.names:
            setattr(self, name, makers[name]())

    def call(self, x):
        return ENDINGS[self.case][0](self, x, self.up(x))


def first_pass(model):
    """The block, its output, and whether any of its weights has a gradient."""
    block = builder.feedforwards(builder.build(model, TEXT, seed=0).core)[0].branch
    random = np.random.default_rng(0)
    x, direction = random.normal(size=(2, 2, 8, 16)).astype("float32")
    given = layers.registry.tokens_for(
        block, tf.constant(random.integers(11, size=(2, 8)), "int32")
    )
    with tf.GradientTape() as tape:
        y = block(tf.constant(x), training=True, **given)
    weights = [weight.value for weight in block.trainable_variables]
    gradients = tape.gradient(y, weights, tf.constant(direction), unconnected_gradients="zero")
    return block, y.numpy(), max(np.abs(tf.convert_to_tensor(g)).max() for g in gradients)


@pytest.mark.parametrize("case", ENDINGS)
def test_however_a_block_ends_it_adds_nothing_or_is_known_not_to(case):
    model, zeroed = (
        config("ending", name="modern", **{"block_args.case": case}).model,
        ENDINGS[case][1],
    )
    block, y, steepest = first_pass(model)
    assert 0 < steepest < 100  # A norm of zeros would have a slope of 1,000.
    is_causal = case != "batch norm"
    unreached = is_causal and checks.run(Config(model=model), TEXT).unreached
    assert np.any(y) == (zeroed is None) == bool(unreached)
    own = {name: getattr(block, name) for name in ("up", *block.names)}
    is_zero = {
        n: not any(map(np.any, getattr(p, "trainable_weights", [p]))) for n, p in own.items()
    }
    assert {name for name in own if is_zero[name]} == (zeroed or set())


@pytest.mark.parametrize("name", [*CATALOGUE, "moe", "diagonal", "memory"])
def test_every_published_block_starts_by_adding_nothing(name):
    _, y, steepest = first_pass(config(name, name="modern").model)
    assert not np.any(y) and steepest > 0


@pytest.mark.parametrize("name", ["swiglu", "as_dense"])
def test_a_layer_scale_of_zero_leaves_the_matrices_random(name):
    core = builder.build(config(name, name="modern", layer_scale=0).model, TEXT, seed=0).core
    halves = builder.pieces(core.get_layer("block_1"))
    assert [np.all(half.branch.down.kernel) for half in halves] == [True, True]
