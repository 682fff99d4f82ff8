import keras

import ffn_lab.layers


@ffn_lab.layers.register_block("moe")
class Block(keras.layers.Layer):
    def __init__(self, hidden, **kwargs):
        super().__init__(**kwargs)
        self.hidden = hidden

    def build(self, shape):
        self.up, self.down = keras.layers.Dense(self.hidden), keras.layers.Dense(shape[-1])

    def call(self, x):
        return self.down(keras.ops.sin(self.up(x)))
