import keras

import ffn_lab.layers


@ffn_lab.layers.register_token_mixer("scaled")
class Mixer(keras.layers.Layer):
    def __init__(self, scale=3.0, **kwargs):
        super().__init__(**kwargs)
        self.scale = scale

    def build(self, shape):
        self.down = keras.layers.Dense(shape[-1])

    def call(self, x):
        return self.down(keras.ops.sin(self.scale * keras.ops.cumsum(x, 1)))
