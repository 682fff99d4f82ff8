"""Blocks of the kinds that people bring, each written as a plug-in's author would."""

import keras
from keras import ops

from ffn_lab import layers
from ffn_lab.config import precedence
from ffn_lab.store.spec import DataSpec

TEXT = DataSpec(name="text", input_shape=(8,), classes=tuple("abcdefghijk"), tokens="characters")
SWIGLUS = ("as_dense", "as_numbered", "as_einsum", "as_fused", "as_bare", "as_conv")


def config(block, **changes):
    small = {"name": "llama", "depth": 1, "context": 8, "width": 16, "heads": 2, "block": block}
    return precedence.resolve({f"model.{k}": v for k, v in (small | changes).items()})


class Block(keras.layers.Layer):
    def __init__(self, hidden, **kwargs):
        super().__init__(**kwargs)
        self.hidden = hidden


class ThreeLayers(Block):
    def build(self, shape):
        self.gate, self.up, self.down = map(self.linear, (self.hidden, self.hidden, shape[-1]))

    def call(self, x):
        return self.down(ops.silu(self.gate(x)) * self.up(x))


@layers.register_block("as_dense")
class AsDense(ThreeLayers):
    def linear(self, units):
        return keras.layers.Dense(units)


@layers.register_block("as_numbered")
class AsNumbered(Block):
    def build(self, shape):
        self.w1, self.w3 = keras.layers.Dense(self.hidden), keras.layers.Dense(self.hidden)
        self.w2 = keras.layers.Dense(shape[-1])

    def call(self, x):
        return self.w2(self.w3(x) * ops.silu(self.w1(x)))


@layers.register_block("as_einsum")
class AsEinsum(ThreeLayers):
    def linear(self, units):
        return keras.layers.EinsumDense("btd,hd->bth", (None, units))


@layers.register_block("as_conv")
class AsConv(ThreeLayers):
    def linear(self, units):
        return keras.layers.Conv1D(units, 1)


@layers.register_block("as_fused")
class AsFused(Block):
    def build(self, shape):
        self.up = keras.layers.EinsumDense("btd,dhk->bthk", (None, self.hidden, 2))
        self.down = keras.layers.Dense(shape[-1])

    def call(self, x):
        gate, up = ops.unstack(self.up(x), axis=-1)
        return self.down(ops.silu(gate) * up)


@layers.register_block("as_bare")
class AsBare(Block):
    def build(self, shape):
        self.gate = self.add_weight((shape[-1], self.hidden))
        self.up = self.add_weight((self.hidden, shape[-1]))  # As PyTorch stores it.
        self.down = self.add_weight((self.hidden, shape[-1]))

    def call(self, x):
        return (ops.silu(x @ self.gate) * ops.matmul(x, ops.transpose(self.up))) @ self.down


@layers.register_block("short_conv")
class ShortConv(Block):
    def build(self, shape):
        self.up, self.down = keras.layers.Dense(self.hidden), keras.layers.Dense(shape[-1])
        self.taps = keras.layers.DepthwiseConv1D(4, name="taps")

    def call(self, x):
        padded = ops.pad(self.up(x), ((0, 0), (3, 0), (0, 0)))
        return self.down(ops.relu(self.taps(padded)))


@layers.register_block("diagonal")
class Diagonal(Block):
    def build(self, shape):
        sizes = shape[-1] // 4, self.hidden // 4
        self.first = self.add_weight((4, *sizes), name="first")
        self.second = self.add_weight((sizes[1], 4, sizes[0]), name="second")

    def call(self, x):
        groups = ops.reshape(x, (-1, 4, x.shape[-1] // 4))
        h = ops.relu(ops.einsum("ngi,gih->ngh", groups, self.first))
        return ops.reshape(ops.einsum("ngh,hgo->ngo", h, self.second), ops.shape(x))


@layers.register_block("memory")
class Memory(Block):
    """Each token reads two of `slots` values. `hidden` changes nothing."""

    def __init__(self, hidden, slots=64, **kwargs):
        super().__init__(hidden, **kwargs)
        self.slots = slots

    def build(self, shape):
        self.query = keras.layers.Dense(shape[-1])
        self.values = self.add_weight((self.slots, shape[-1]), name="values")
        self.keys = self.add_weight((16, shape[-1]), name="keys")

    def call(self, x):
        scores, chosen = ops.top_k(ops.einsum("btd,kd->btk", self.query(x), self.keys), 2)
        read = ops.take(self.values, chosen * (self.slots // 16), axis=0)
        return ops.einsum("btk,btkd->btd", ops.softmax(scores), read)

    def weight_roles(self):
        return [(self.keys, "embedding")]

    def rate_factors(self):
        return [(self.values, 4)]


@layers.register_block("by_token")
class ByToken(Block):
    def __init__(self, hidden, vocabulary, **kwargs):
        super().__init__(hidden, **kwargs)
        self.rows = keras.layers.Embedding(vocabulary, hidden, name="rows")

    def build(self, shape):
        self.up, self.down = keras.layers.Dense(self.hidden), keras.layers.Dense(shape[-1])

    def call(self, x, tokens):
        return self.down(ops.relu(self.up(x)) * self.rows(tokens))
