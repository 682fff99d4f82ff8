"""Dynamic Tanh (Zhu et al. 2025) in place of a norm: --plugin=THIS_FILE --set model.norm=dyt"""

import keras

import ffn_lab.layers


@ffn_lab.layers.register_norm("dyt")
class DynamicTanh(keras.layers.Layer):
    def build(self, input_shape):
        self.alpha = self.add_weight((), "ones")
        self.gain = self.add_weight(input_shape[-1:], "ones")

    def call(self, x):
        return self.gain * keras.ops.tanh(self.alpha * x)
